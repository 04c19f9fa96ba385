"""Finds the hidden layers' matrices in a model file, as `optgraph.torch.matrix_groups` does.

A file has no modules, so the tensors' names stand in for their types and their nesting. For
example, "h.3.mlp.fc.weight" lies in a block, because a part of its own follows the number.
"""

import glob
import re
from collections.abc import Mapping

from optgraph.language.definition import Definition
from optgraph.manifest import patterns

_INSIDE_BLOCK = re.compile(r"(?:^|\.)\d+\.([^.\d][^.]*\..+)")
_TABLE = re.compile(r"emb(?:ed|\b|_)|\bw[tp]e\b|\bshared\.|bias|norm", re.IGNORECASE)
_HEAD = re.compile(r"head|classifier|\bscore\b", re.IGNORECASE)


def is_for_hidden_layers(rule: Definition) -> bool:
    """Whether it leaves the other tensors to AdamW. Adafactor and CAME are meant for all."""
    return rule.matrix in (True, "wide")


def hidden_matrices(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Returns the `batch_axes` of each hidden matrix, by its name."""
    matrices = [name for name, shape in shapes.items() if len(shape) >= 2 and min(shape[:2]) > 1]
    inside = {name: match[1] for name in matrices if (match := _INSIDE_BLOCK.search(name))}
    layers = [name for name in matrices if not _TABLE.search(inside.get(name, name))]
    inner = [name for name in layers if name in inside]
    if 2 * len(inner) < len(layers):
        # There is no stack of blocks, so every layer is hidden but the heads.
        heads = [x for x in layers if _HEAD.search(x)] or [max(layers, key=_by_numbers)]
        return {name: 0 for name in layers if name not in heads}
    found = {}
    for name in inner:
        if "weight" in name.rpartition(".")[2]:
            found[name] = 0
        elif len(shapes[name]) == 3:
            found[name] = 1  # These are stacked experts.
    return found


def short_patterns(chosen: list[str], everything: list[str]) -> list[str]:
    """Returns patterns for just the chosen names. One serves all blocks where that is exact."""
    names, wanted = patterns.Names(everything), set(chosen)
    found: dict[str, None] = {}
    for literal in map(glob.escape, chosen):
        general = re.sub(r"(?<=\.)\d+(?=\.)", "*", literal)
        is_exact = general in found or names.matching(general) <= wanted
        found[general if is_exact else literal] = None
    return list(found)


def _by_numbers(name: str) -> list[tuple[int, str]]:
    """Orders names so that "fc10" follows "fc9"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
