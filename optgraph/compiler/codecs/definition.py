"""The base class of a storage format's part in a step's graph."""

from collections.abc import Callable
from typing import TypeAlias

from optgraph.language.symbolic import Symbol

# A function that rounds a value stochastically to one of `rounding.GRIDS`, which is named.
RoundSymbol: TypeAlias = Callable[[Symbol, str], Symbol]


class SymbolicCodec:
    """A `Codec`'s `decode_array` and `encode_array`, with symbols in the place of arrays."""

    decode: Callable[..., Symbol]
    encode: Callable[..., tuple[Symbol, ...]]
