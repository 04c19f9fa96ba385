"""Write the tables of optimizers and conventions in docs/manifest.md, from the registry."""

import json
import re
from pathlib import Path

from optgraph.compiler.optimizers import OPTIMIZERS

PAGE = Path(__file__).resolve().parent.parent / "docs/manifest.md"


def shown(value):
    text = value if isinstance(value, str) else json.dumps(value)
    return text.replace("e-0", "e-").replace("0.0001", "1e-4")


def optimizers():
    for kind, x in OPTIMIZERS.items():
        settings = (f"`{key}` {shown(value)}" for key, value in x.defaults().items())
        slots = (
            f"`{name}` (`{slot.torch_name}`)" + f" with `{slot.needs}`" * bool(slot.needs)
            for name, slot in x.slots.items()
        )
        yield f"`{kind}`", f"`{x.torch_name or 'Optimizer'}`", ", ".join(settings), ", ".join(slots)


def conventions():
    for name in OPTIMIZERS["adam"].conventions:
        adam, adamw = (OPTIMIZERS[kind].defaults(name) for kind in ("adam", "adamw"))
        decays = (f"{x['decay']}, {shown(x['weight_decay'])}" for x in (adam, adamw))
        yield f"`{name}`", shown(adam["eps"]), adam["eps_mode"], *decays


def updated(text):
    for heading, rows in (("`kind` | In", optimizers()), ("Convention", conventions())):
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        pattern = rf"^(\| {re.escape(heading)} .*\n\|-.*\n)(\|.*\n)*"
        text, count = re.subn(pattern, rf"\1{table}", text, flags=re.M)
        assert count == 1, f"the page has lost its table {heading}"
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
