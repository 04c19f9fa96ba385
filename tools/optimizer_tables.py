"""Write the docs' tables of optimizers and conventions, and their equations, from the registry."""

import json
import math
import sys
import textwrap
from pathlib import Path

from optgraph import OptgraphError
from optgraph.base.dtypes import NUMPY
from optgraph.format.torch_optim import NAMES, state_key
from optgraph.manifest.resolve import read_manifest
from optgraph.optimizers import OPTIMIZERS
from optgraph.torch.algorithm import BUILT_IN as ALGORITHMS

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/optimizers.md"
BUILT_IN = {kind: OPTIMIZERS[kind] for kind in NAMES}
ONLY = {None: "", "matrices": " for a matrix", "others": " for a vector"}
MOMENTS = ("float32", "bfloat16", "8bit")


def shown(value):
    """A setting's value as a manifest would have it."""
    text = value if isinstance(value, str) else json.dumps(value)
    return text.replace("e-0", "e-").replace("0.0001", "1e-4").replace("Infinity", ".inf")


def state_bytes(kind, moments):
    """The bytes of state for each parameter under the default settings, or "refused"."""
    manifest = {
        "parameters": {"w": [4096, 4096]},
        "optimizer": kind,
        "precision": {"moments": moments},
    }
    try:
        (w,) = read_manifest(manifest).parameters
    except OptgraphError:
        return "refused"
    held = sum(math.prod(w.shape_of(slot)) * NUMPY[x].itemsize for slot, x in w.slots.items())
    return f"{held / w.size:.4g}"


def overview():
    """The lines of the table of all optimizers."""
    yield "| `kind` | In `optgraph.torch` | Follows | float32 | bfloat16 | `8bit` |"
    yield "|---|---|---|--:|--:|--:|"
    for kind, names in NAMES.items():
        sizes = " | ".join(state_bytes(kind, moments) for moments in MOMENTS)
        yield f"| [`{kind}`](#{kind}) | `{names.ours}` | `{names.followed}` | {sizes} |"


def rules():
    """The lines of each optimizer's section: its module's docstring, its settings and state."""
    for kind, x in BUILT_IN.items():
        yield from (f"### {kind}", "")
        if kind == x.formula:
            title, equations, *rest = sys.modules[x.__module__].__doc__.strip().split("\n\n")
            for paragraph in (title, textwrap.indent(textwrap.dedent(equations), "    "), *rest):
                yield from (paragraph, "")
        settings = [f"`{key}` {shown(value)}" for key, value in x.defaults().items()]
        others = [
            (
                f"Settings of `convention: {name}`",
                [f"`{k}` {shown(v)}" for k, v in x.defaults(name).items()],
            )
            for name in x.conventions
            if name != "torch" and name in x.only_in.values()
        ]
        state = [
            f"`{name}` (`{state_key(x.formula, name)}`)"
            + (f" with `{slot.needs}`" if slot.needs else "")
            + ONLY[slot.only]
            for name, slot in x.slots.items()
        ]
        state += [
            f"the {'overall' if scalar.is_overall else 'scalar'} `{name}`"
            for name, scalar in x.scalars.items()
        ]
        refused = [f"`{key}` ({remedy})" for key, remedy in ALGORITHMS[kind].refused.items()]
        for label, items in (
            ("Settings", settings),
            *others,
            ("State", state),
            ("Refused", refused),
        ):
            if items:
                text = f"- {label}: {', '.join(items)}."
                yield textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)
        yield ""


def conventions():
    """The lines of the table of other libraries' defaults for Adam."""
    yield "| Convention | `eps` | `eps_mode` | Decay of `adam` | Decay of `adamw` |"
    yield "|---|---|---|---|---|"
    for name in OPTIMIZERS["adam"].conventions:
        adam, adamw = (OPTIMIZERS[kind].defaults(name) for kind in ("adam", "adamw"))
        decays = " | ".join(f"{x['decay']}, {shown(x['weight_decay'])}" for x in (adam, adamw))
        yield f"| `{name}` | {shown(adam['eps'])} | {adam['eps_mode']} | {decays} |"


def updated(text):
    """The page's text, with each generated part written anew."""
    for part in (overview, rules, conventions):
        before, start, rest = text.partition(f"<!-- generated: {part.__name__} -->\n")
        assert start, f"the page has lost its {part.__name__}"
        lines = "\n".join(part()).rstrip()
        text = f"{before}{start}{lines}\n\n{rest[rest.index('<!-- end -->') :]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
