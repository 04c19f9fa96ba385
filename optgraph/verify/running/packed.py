"""Judge lossy storage by its values, since parts can differ widely where a value hardly does."""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import LIMITS, Array
from optgraph.compiler import codecs
from optgraph.format.contract import NEXT, is_tensor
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
        """0 for any other value."""
        return self._storages[name].codec.tolerance if name in self._storages else 0

    @np.errstate(all="ignore")
    def sharpened(self, name: str, error: Array, actual: Array, expected: Array) -> Array:
        """Another way of rounding stays within the tolerance, but differs too often.

        Small elements count here as much as large ones, down to where float32 underflows.
        """
        codec = self._storages[name].codec if name in self._storages else None
        if codec is None or not codec.is_random or actual.shape != expected.shape:
            return error
        differs = np.abs(actual - expected) > LIMITS["float32"].smallest_normal
        if codec.has_blocks:
            blocks = np.logical_or.reduceat(differs.ravel(), np.arange(0, differs.size, BLOCK))
            is_often = np.count_nonzero(blocks) > 1 + blocks.size * MOST_BLOCKS_APART
        else:
            is_often = np.count_nonzero(differs) > 2 + differs.size * MOST_ROUNDED_APART
        return np.where(differs & is_often, np.inf, error)
