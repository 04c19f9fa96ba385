"""A first manifest for a model file."""

import json
import os
import re
from pathlib import Path

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, warn
from optgraph.manifest.model_files import VARIANCE_NAMES, StoredTensor, read_all
from optgraph.optimizers import OPTIMIZERS

# Constants that transformers saves among the weights: causal masks and rotary frequencies.
_BUFFERS = ("attn.bias", "attn.masked_bias", "attention.masked_bias", "rotary_emb.inv_freq")
_QUANTISED = ("i8", "u8", "int8", "uint8", "int4", "uint4")


def write_template(model: Path, folder: Path, shapes: bool = False) -> str:
    """The text of a manifest that will be saved in `folder`. With `shapes` it needs no model."""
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
    ranks = [len(tensor.shape) for tensor in kept.values() if tensor.momentum is None]
    if not ranks:
        raise OptgraphError(f"{model}: holds no floating-point parameters")
    exclude = [*dict.fromkeys(buffers.values()), *untrainable]

    statistics = len(kept) - len(ranks)
    found = f"{len(ranks)} parameters"
    if statistics:
        found += f" and {statistics} running statistics"
    tensors = _listed(kept, found) if shapes else _from_file(folder, model, exclude, found)
    no_decay = "- {name: no_decay, ndim: [0, 1], weight_decay: 0}  # biases and norms"
    return f"""\
# An optgraph manifest. `optgraph inspect` shows what it resolves to.

{tensors}

optimizer:
  kind: adamw                 # {" | ".join(OPTIMIZERS)}
  convention: torch           # {" | ".join(OPTIMIZERS["adamw"].conventions)}
  lr: 1e-4
  betas: [0.9, 0.999]
  weight_decay: 0.01

groups:                       # the first match wins; the rest form the group "default"
  # - {{match: "embeddings.*", frozen: true}}
  {"" if min(ranks) < 2 else "# "}{no_decay}

clip: {{norm: 1.0}}             # also skips a step whose gradients are not finite

# schedule: {{kind: cosine, warmup_steps: 100, total_steps: 10000}}   # or wsd, linear, ...
# ema: {{decay: 0.999}}
# precision: {{moments: bfloat16, ema: bfloat16}}   # less memory; `moments: 8bit` is less still
"""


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
    if model.is_absolute() and not absolute.is_relative_to(folder.resolve()):
        return str(absolute)
    return os.path.relpath(absolute, folder.resolve())


def _quoted(text: str) -> str:
    """Text as a YAML string, with the characters escaped that YAML would not read back."""
    escaped = json.dumps(text, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", _escape, escaped)


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
