"""The storage formats that pack a value into integers, as calls of the graph's primitives."""

from optgraph.compiler.codecs.definition import RoundSymbol, SymbolicCodec
from optgraph.compiler.ir import primitives
from optgraph.language.symbolic import Symbol


class Split16(SymbolicCodec):
    """A bfloat16 weight and 16 more bits, which together are its master."""

    def decode(self, upper: Symbol, rest: Symbol) -> Symbol:
        return primitives.call(f"join_halves_{rest.dtype}", upper, rest)

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol, Symbol]:
        return _halves(value.astype("float32"), "int16")


class Split8(Split16):
    """A bfloat16 weight and 8 more bits, which are rounded stochastically."""

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol, Symbol]:
        return _halves(stochastic(value.astype("float32"), "16_bits"), "int8")


def _halves(master: Symbol, rest_dtype: str) -> tuple[Symbol, Symbol]:
    upper = primitives.call("upper_half", master)
    return upper, primitives.call(f"lower_half_{rest_dtype}", master)


class EightBit(SymbolicCodec):
    """A moment in one byte of 4 significant bits, with a scale for each block."""

    def decode(self, codes: Symbol, scales: Symbol) -> Symbol:
        return primitives.call(f"block_values_{codes.dtype}", codes, scales).astype("float32")

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol, Symbol]:
        x = stochastic(value, "4_bits")
        scales = primitives.call("block_scales", x)
        return primitives.call(f"block_codes_{dtype}", x, scales), scales


class Linear(SymbolicCodec):
    """A direction in one byte, in equal steps up to its block's largest."""

    def decode(self, codes: Symbol, scales: Symbol) -> Symbol:
        return primitives.call("linear_values", codes, scales)

    def encode(
        self, value: Symbol, dtype: str, stochastic: RoundSymbol, old: Symbol
    ) -> tuple[Symbol, Symbol]:
        x = stochastic(value, "bfloat16")
        scales = primitives.call("linear_scales", x)
        places = primitives.call("linear_places", x, scales, old)
        return stochastic(places, "whole").astype("int8"), scales
