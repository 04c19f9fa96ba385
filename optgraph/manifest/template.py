"""A first manifest for a model file."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, warn
from optgraph.language.definition import Definition
from optgraph.manifest import stored_layers
from optgraph.manifest.model_files import VARIANCE_NAMES, StoredTensor, read_all
from optgraph.optimizers import OPTIMIZERS

# Constants that transformers saves among the weights: causal masks and rotary frequencies.
_BUFFERS = ("attn.bias", "attn.masked_bias", "attention.masked_bias", "rotary_emb.inv_freq")
_QUANTISED = ("i8", "u8", "int8", "uint8", "int4", "uint4")
_RATE, _DECAY = "1e-4", "0.01"


def write_template(model: Path, folder: Path, shapes: bool = False, kind: str = "adamw") -> str:
    """The text of a manifest that will be saved in `folder`. With `shapes` it needs no model."""
    rule = optimizers.find(kind.lower())
    everything = read_all(model)
    stored = {name: tensor for name, tensor in everything.items() if not tensor.is_integer}
    if any(t.dtype.lower() in _QUANTISED and len(t.shape) == 2 for t in everything.values()):
        warn(
            f"{model}: looks quantised. Its integer weights are left out, and their scales "
            "count as parameters unless you `exclude` them"
        )
    buffers = {
        name: f"*.{suffix}"
        for name, tensor in stored.items()
        for suffix in _BUFFERS
        if name.endswith(f".{suffix}") and (suffix != "attn.bias" or len(tensor.shape) == 4)
    }
    untrainable = [name for name, tensor in stored.items() if tensor.dtype not in dtypes.FLOATS]
    kept = {n: t for n, t in stored.items() if n not in buffers and n not in untrainable}
    trained = {name: tensor.shape for name, tensor in kept.items() if tensor.momentum is None}
    if not trained:
        raise OptgraphError(f"{model}: holds no floating-point parameters")
    exclude = [*dict.fromkeys(buffers.values()), *untrainable]

    statistics = len(kept) - len(trained)
    found = f"{len(trained)} parameters"
    if statistics:
        found += f" and {statistics} running statistics"
    tensors = _listed(kept, found) if shapes else _from_file(folder, model, exclude, found)
    is_split = stored_layers.is_for_hidden_layers(rule)
    groups = _matrix_groups(model, trained) if is_split else _plain_groups(trained)
    return f"""\
# An optgraph manifest. `optgraph inspect` shows what it resolves to.

{tensors}

{_optimizer(rule)}

groups:                       # the first match wins; the rest form the group "default"
  # - {{match: "embeddings.*", frozen: true}}
{groups}

clip: {{norm: 1.0}}             # also skips a step whose gradients are not finite

# schedule: {{kind: cosine, warmup_steps: 100, total_steps: 10000}}   # or wsd, linear, ...
# ema: {{decay: 0.999}}
# precision: {{moments: bfloat16, ema: bfloat16}}   # less memory; `moments: 8bit` is less still
"""


def _optimizer(rule: Definition) -> str:
    """The `optimizer` section. A rule for hidden layers shares its rate and decay with AdamW."""
    lines = ["optimizer:", f"  {f'kind: {rule.name}':<27} # {' | '.join(OPTIMIZERS)}"]
    if len(rule.conventions) > 1:
        lines.append(f"  convention: torch           # {' | '.join(rule.conventions)}")
    defaults = rule.defaults()
    is_like_adamw = rule.name == "adamw" or stored_layers.is_for_hidden_layers(rule)
    lines.append(f"  lr: {_RATE if is_like_adamw else defaults['lr']}")
    if "betas" in defaults:
        lines.append(f"  betas: {list(defaults['betas'])}")
    if "adjust_lr_fn" in defaults:
        lines.append("  adjust_lr_fn: match_rms_adamw   # so that AdamW's rate serves")
    lines.append(f"  weight_decay: {_DECAY if is_like_adamw else defaults['weight_decay']}")
    return "\n".join(lines)


def _plain_groups(shapes: Mapping[str, tuple[int, ...]]) -> str:
    comment = "" if any(len(shape) < 2 for shape in shapes.values()) else "# "
    return f"  {comment}- {{name: no_decay, ndim: [0, 1], weight_decay: 0}}  # biases and norms"


def _matrix_groups(model: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The groups that leave the hidden layers to the manifest's rule, and the rest to AdamW."""
    hidden = stored_layers.hidden_matrices(shapes)
    if not hidden:
        raise OptgraphError(
            f"{model}: has no hidden layer for a matrix rule; use another optimizer"
        )
    others = [name for name, shape in shapes.items() if len(shape) >= 2 and name not in hidden]
    stacks = [name for name, batch_axes in hidden.items() if batch_axes]

    def matching(names: list[str]) -> list[str]:
        found = stored_layers.short_patterns(names, list(shapes))
        return ["    match:", *(f"      - {_quoted(pattern)}" for pattern in found)]

    lines, adamw = [], ["    kind: adamw", f"    lr: {_RATE}"]
    if any(len(shape) < 2 for shape in shapes.values()):
        lines += ["  - name: vectors             # biases and norms", *adamw]
        lines += ["    weight_decay: 0", "    ndim: [0, 1]"]
    if others:
        lines += ["  - name: embeddings_and_heads    # found by their names, so check this list"]
        lines += [*adamw, f"    weight_decay: {_DECAY}", *matching(others)]
    if stacks:
        lines += ["  - name: experts", "    batch_axes: 1", *matching(stacks)]
    return "\n".join(lines)


def _from_file(folder: Path, model: Path, exclude: list[str], found: str) -> str:
    """The `model` section, which takes the tensors from the file. `found` counts them."""
    path = _path_from(folder, model)
    if re.search("[\ud800-\udfff]", path):
        raise OptgraphError(f"{path!r} is not UTF-8, as a manifest is; rename it, or use --shapes")
    excluded = (
        f"exclude: [{', '.join(map(_quoted, exclude))}]  # not trainable"
        if exclude
        else '# exclude: ["pooler.*"]     # tensors of the file that are not parameters'
    )
    return f"""\
model:                        # {found}
  path: {_quoted(path)}
  {excluded}
  # prefix: "transformer."    # put before every name of the file

# parameters:                 # more tensors, or changes to the file's
#   lm_head.weight: {{tied_to: embed.weight}}"""


def _listed(tensors: dict[str, StoredTensor], found: str) -> str:
    """The sections that list every tensor with its shape. `found` counts them."""
    lines = [f"parameters:                   # {found}, not always in the model's order"]
    lines += [_entry(name, x) for name, x in tensors.items() if x.momentum is None]
    if statistics := [_entry(name, x) for name, x in tensors.items() if x.momentum is not None]:
        lines += ["", "running_state:", *statistics]
    return "\n".join(lines)


def _entry(name: str, tensor: StoredTensor) -> str:
    more = "" if tensor.dtype == "float32" else f", dtype: {tensor.dtype}"
    if tensor.momentum is not None:
        more += f", momentum: {tensor.momentum}"
        if tensor.is_variance and not name.endswith(VARIANCE_NAMES):
            more += ", initial: 1"
    # Braces would expand.
    literal = re.sub(r"[\\{}]", r"\\\g<0>", name) if "{" in name else name
    shape = list(tensor.shape)
    return f"  {_quoted(literal)}: " + (f"{{shape: {shape}{more}}}" if more else f"{shape}")


def _path_from(folder: Path, model: Path) -> str:
    """The model's path for a manifest in `folder`: relative, if the two would move together.

    A link to the file is not resolved, since its own name has the suffix.
    """
    absolute = model.parent.resolve() / model.name
    folder = folder.resolve()
    is_elsewhere = model.is_absolute() and not absolute.is_relative_to(folder)
    if is_elsewhere or absolute.drive != folder.drive:
        return absolute.as_posix()
    # Every system reads forward slashes.
    return Path(os.path.relpath(absolute, folder)).as_posix()


def _quoted(text: str) -> str:
    """Text as a YAML string, with the characters escaped that YAML would not read back."""
    escaped = json.dumps(text, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", _escape, escaped)


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
