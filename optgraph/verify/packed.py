"""Judge lossy storage by its values, since parts can differ widely where a value hardly does."""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler import codecs
from optgraph.compiler.ir.blocks import DIGITS, LARGEST
from optgraph.format.contract import NEXT, Role, is_tensor, owner_of, slot_of
from optgraph.format.spec import BLOCK, Tensor
from optgraph.verify.tolerances import MOST_BLOCKS_APART, MOST_ROUNDED_APART


class Lossy:
    """The values of a step whose codecs have a tolerance of their own."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        found = {n: codecs.storage(n, x.dtype, inputs) for n, x in inputs.items() if is_tensor(n)}
        self._storages = {name: x for name, x in found.items() if x.codec.tolerance}

    def decoded(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """By the inputs' names, with these values in the place of their tensors."""
        found = {name.removeprefix(NEXT): x for name, x in arrays.items()}
        for name, (codec, names) in self._storages.items():
            if name in found:
                found[name] = codec.decode_array(*map(found.pop, names))
        return found

    def format_of(self, name: str) -> str | None:
        return self._storages[name].codec.name if name in self._storages else None

    def tolerance(self, name: str) -> float:
        """0 for any other value. An average is no finer than the weights that it follows."""
        name = Role.PARAM.of(owner_of(name)) if slot_of(name) == "ema" else name
        return self._storages[name].codec.tolerance if name in self._storages else 0

    def sharpened(self, name: str, error: Array, actual: Array, expected: Array) -> Array:
        """Another way of rounding stays within the last place, but differs there too often."""
        codec = self._storages[name].codec if name in self._storages else None
        if codec is None or not codec.is_random or actual.shape != expected.shape:
            return error
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        if codec.has_blocks:
            error = np.where(np.isinf(error), error, _in_levels(actual, expected))
            blocks = _in_blocks(differs).any(1)
            is_often = np.count_nonzero(blocks) > 1 + blocks.size * MOST_BLOCKS_APART
        else:
            is_often = np.count_nonzero(differs) > 2 + differs.size * MOST_ROUNDED_APART
        return np.where(differs & is_often, np.inf, error)


@np.errstate(all="ignore")
def _in_levels(actual: Array, expected: Array) -> Array:
    """Relative to each element, so that small ones count. A block's least may have become 0."""
    x, y = (np.nan_to_num(z.astype(np.float64), posinf=0, neginf=0) for z in (actual, expected))
    second = np.sort(_in_blocks(np.abs(y)))[:, -2]
    least = np.repeat(second, BLOCK)[: y.size].reshape(y.shape) / 2 ** (LARGEST["int8"] >> DIGITS)
    is_lost = (np.minimum(np.abs(x), np.abs(y)) == 0) & (np.abs(x - y) <= least)
    relative = np.abs(x - y) / np.maximum(np.abs(x), np.abs(y))
    return np.where(is_lost | (x == y), 0, relative)


def _in_blocks(x: Array) -> Array:
    return np.pad(x.ravel(), (0, -x.size % BLOCK)).reshape(-1, BLOCK)
