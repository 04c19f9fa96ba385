"""Judge lossy storage by its decoded values, since codes can differ where values hardly do."""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import LIMITS, Array
from optgraph.format import codecs
from optgraph.format.contract import NEXT, is_tensor
from optgraph.format.spec import BLOCK, Tensor
from optgraph.verify.tolerances import MOST_BLOCKS_APART, MOST_ROUNDED_APART, tolerance


class LossyValues:
    """The values of a step that are stored by a codec with a tolerance of its own."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        found = {n: codecs.storage(n, x.dtype, inputs) for n, x in inputs.items() if is_tensor(n)}
        self._storages = {name: x for name, x in found.items() if x.codec.tolerance}

    def decoded(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays by their inputs' names, with each lossy value in the place of its parts."""
        found = {name.removeprefix(NEXT): x for name, x in arrays.items()}
        for name, (codec, names) in self._storages.items():
            if name in found:
                found[name] = codec.decode_array(*map(found.pop, names))
        return found

    def format_of(self, name: str) -> str | None:
        """The name of a lossy value's codec, and None for any other value."""
        return self._storages[name].codec.name if name in self._storages else None

    def tolerance(self, name: str, is_magnified: bool = False) -> float:
        """The tolerance of a lossy value's codec, and 0 for any other value.

        Such a value is computed in float32, so it is held no closer than a float32 would be.
        """
        if name not in self._storages:
            return 0
        return max(self._storages[name].codec.tolerance, tolerance("float32", is_magnified))

    @np.errstate(all="ignore")
    def flag_other_rounding(self, name: str, error: Array, actual: Array, expected: Array) -> Array:
        """`error`, made infinite where a randomly rounded value differs in too many elements.

        Another way of rounding would stay within the tolerance, so it shows only in how often the
        values differ. Small elements count as much as large ones, down to where float32 underflows.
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
