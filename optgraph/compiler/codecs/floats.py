"""The storage formats whose tensors are ordinary floats, in symbols."""

from optgraph.compiler.codecs.definition import RoundSymbol, SymbolicCodec
from optgraph.language.symbolic import Symbol, equal, where


class Plain(SymbolicCodec):
    """A value that is stored as it is."""

    def decode(self, stored: Symbol) -> Symbol:
        return stored

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol]:
        return (value,)


class Stochastic(SymbolicCodec):
    """A value in 16 bits, rounded stochastically."""

    def decode(self, stored: Symbol) -> Symbol:
        return stored.astype("float32")

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol]:
        return (stochastic(value, dtype),)


class Master(SymbolicCodec):
    """A 16-bit weight beside a float32 master copy."""

    def decode(self, weight: Symbol, master: Symbol) -> Symbol:
        """The master, except where the weight is no longer its rounding and so was edited."""
        wide = weight.astype(master.dtype)
        rounded = master.astype(weight.dtype).astype(master.dtype)
        return where(equal(rounded, wide), master, wide)

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol, Symbol]:
        return value, value
