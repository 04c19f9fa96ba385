"""The base class of the storage formats. A rule sees float values, and never a format."""

from collections.abc import Callable
from typing import ClassVar, TypeAlias

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.contract import CUSTOM_SLOT
from optgraph.format.spec import SCALES

# A function that rounds a value stochastically to a named grid of numbers, such as "bfloat16".
RoundArray: TypeAlias = Callable[[Array, str], Array]


class Codec:
    """A storage format, which stores a value as its *own* tensor and some `parts` beside it.

    Functions take and give those tensors in that order. For example, an 8-bit moment's own tensor
    holds its codes, and its one part their scales.

    The functions here work on NumPy's arrays, for records of another precision and for the
    reference. A step's graph gets the same two from the format's `SymbolicCodec`.
    """

    # Its word in a manifest, the keys of `precision` that take it, and the own tensor's dtype.
    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()
    dtype: ClassVar[str | None] = None
    # The parts' dtypes, by name. A file's codec is known by these names, so they are unique. Parts
    # start as zeros, with which the value must be that of its own tensor.
    parts: ClassVar[dict[str, str]] = {}
    # Smaller tensors are not worth it, and keep their usual storage.
    least_size: ClassVar[int] = 0
    # Whether it is sound only for a slot that `fits_a_byte`.
    is_coarse: ClassVar[bool] = False
    # Whether decoding gives back just what was encoded, and whether encoding draws random bits.
    is_exact: ClassVar[bool] = False
    is_random: ClassVar[bool] = False
    # Whether encoding also takes the own tensor as it was before the step.
    reads_old: ClassVar[bool] = False
    # How far `verify` lets a decoded value be off, relative to its tensor's largest. With 0, each
    # stored tensor is held to its dtype's tolerance instead.
    tolerance: ClassVar[float] = 0

    # From the stored tensors to a value of float32 or wider.
    decode_array: Callable[..., Array]
    # From a value, its own tensor's dtype, and a function that rounds stochastically to a grid,
    # to the stored tensors. Each may be left wider, to be rounded to nearest.
    encode_array: Callable[..., tuple[Array, ...]]

    @property
    def is_packed(self) -> bool:
        """Whether its tensors mean nothing until they are decoded."""
        return not dtypes.PACKED.keys().isdisjoint(self.parts.values())

    @property
    def has_blocks(self) -> bool:
        """Whether it has a scale for each block.

        Its NumPy functions then take the elements in memory order, from the start of a block.
        """
        return any(f".{part}".endswith(SCALES) for part in self.parts)

    def dtype_for(self, holds: str) -> str | None:
        """The dtype of the own tensor of a rule's slot, whose `Slot.holds` is given."""
        return self.dtype

    def nearest(self, value: Array, dtype: str) -> tuple[Array, ...]:
        """Encode an array by rounding to nearest, for a change of precision."""
        return self.encode_array(value, dtype, lambda x, grid: x.astype(dtypes.NUMPY[grid]))

    def widened(self, *stored: Array) -> Array:
        """Decode for a change of precision, so that a cast of the result gives the same weight."""
        return self.decode_array(*stored)

    def beside(self, slot: str) -> dict[str, str]:
        """The slots of the parts, with their dtypes, where this codec stores `slot`.

        Their names have a dot, which no state of a rule has.
        """
        word = slot.removeprefix(CUSTOM_SLOT)
        return {f"{CUSTOM_SLOT}{word}.{part}": dtype for part, dtype in self.parts.items()}
