"""The packing primitives of `compiler/ir/primitives.py`, as operations on bits.

`docs/reference/formats.md` defines the formats, and the words level, scale, code and rest.
"""

from collections.abc import Sequence

from tvm import tirx

from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Value,
    broadcast_lanes,
    literal,
    machine_type,
)
from optgraph.compiler.ir.primitives import PACKINGS
from optgraph.format.codecs import eight_bit, linear, split
from optgraph.format.codecs.blocks import TOP, infinite_level

_MAGNITUDE, _SIGN, _NAN = 0x7FFF, -0x8000, 0x7FC00000
# How many low bits of a bfloat16 are not part of its level.
_SPARE = 7 - eight_bit.DIGITS


def emit_packing(emitter: Emitter, name: str, operands: Sequence[Value], lanes: int) -> Value:
    """Emit the packing primitive `name`, by the method of `Packer` that stands for it.

    Those that give scales are not functions of one element, and `lowering/blocks.py` emits them.
    """
    work, switches, _, dtype = PACKINGS[name]
    first, *others = operands
    form = getattr(Packer(emitter, lanes), work.__name__)
    return Value(
        emitter.opaque(form(*switches, broadcast_lanes(first, lanes), *others)), dtype, lanes
    )


class Packer:
    """Emits the packing primitives for vectors of `lanes` elements.

    No operation here may overflow, since TVM tells LLVM that none does.
    """

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes = emitter, lanes
        # A vector holds twice as many int16s as int32s, but scalar C computes in int anyway.
        self._integer_type = "int16" if lanes > 1 else "int32"

    def upper_half(self, x: Value) -> Expr:
        """The bfloat16 weight of a float32 master, rounded with ties away from zero."""
        raised = tirx.Add(self._bits(x), self._number(0x8000, "uint32"))
        return self._emitter.high_halves(raised, self._lanes)

    def lower_half(self, dtype: str, x: Value) -> Expr:
        """The rest of a float32 master that its weight lacks, as an int8 or an int16."""
        shift = self._number(split.UNITS[dtype].bit_length() - 1, "uint32")
        return self._cast(dtype, tirx.RShift(self._bits(x), shift))

    def join_halves(self, upper: Value, rest: Value) -> Expr:
        """The float32 master of a weight and its rest. A zero or non-finite weight takes none."""
        size = self._emitter.opaque(self._magnitude(upper))
        is_finite = tirx.LT(size, self._number(infinite_level(7)))
        takes_rest = tirx.And(tirx.GT(size, self._number(0)), is_finite)
        given = self._cast(self._integer_type, broadcast_lanes(rest, self._lanes).expr)
        units = tirx.Mul(given, self._number(split.UNITS[rest.dtype]))
        added = self._cast("int32", tirx.Select(takes_rest, units, self._number(0)))
        wide = tirx.LShift(self._cast("uint32", upper.expr), self._number(16, "uint32"))
        bits = tirx.Add(self._cast("int32", self._emitter.opaque(wide)), added)
        return tirx.reinterpret(machine_type("float32", self._lanes), self._emitter.opaque(bits))

    def block_codes(self, dtype: str, x: Value, scale: Value) -> Expr:
        """The 8-bit code of a moment that has been rounded to a level."""
        above = tirx.Sub(self.levels(x, eight_bit.DIGITS), self._base_level(scale, dtype))
        largest = self._number(eight_bit.LARGEST[dtype])
        code = self._emitter.opaque(tirx.Min(tirx.Max(above, self._number(0)), largest))
        if dtype == "int8":
            code = self._negated_if_negative(
                code, self._cast(self._integer_type, self._cast("int16", x.expr))
            )
        return self._cast(dtype, code)

    def block_values(self, codes: Value, scale: Value) -> Expr:
        """The moment that an 8-bit code stands for, as the bits of a bfloat16."""
        given, is_signed = self._cast(self._integer_type, codes.expr), codes.dtype == "int8"
        code = self._emitter.opaque(self._emitter.absolute(given) if is_signed else given)
        top = self._in_each_lane(tirx.RShift(scale.expr, tirx.const(16, "int32")))
        is_top = tirx.GE(code, self._number(eight_bit.LARGEST[codes.dtype]))
        level = tirx.Select(is_top, top, tirx.Add(code, self._base_level(scale, codes.dtype)))
        if is_signed:
            level = tirx.Select(tirx.EQ(code, self._number(0)), code, level)
        bits = tirx.LShift(level, self._number(_SPARE))
        if is_signed:
            bits = tirx.BitwiseOr(bits, tirx.BitwiseAnd(given, self._number(_SIGN)))
        return self._cast("uint16", bits)

    def linear_places(self, x: Value, scale: Value, old: Value) -> Expr:
        """A value's place among the linear codes.

        It is rounded to nearest, unless it is within half a code of `old`. That small change is
        left for stochastic rounding.
        """
        wide = self._emitter.opaque(cast(self._emitter, x, "float32").expr)
        size = self._emitter.opaque(self._emitter.math("fabs", wide))
        second = self._top_and_second(scale)[1]
        divisor = tirx.Select(tirx.GT(second, self._float32(0)), second, self._float32(1))
        scaled = tirx.Mul(tirx.Div(size, divisor), self._float32(linear.STEPS))
        within = self._emitter.math("fence", scaled)
        place = tirx.Select(tirx.LE(size, second), within, self._float32(linear.STEPS + 1))
        place, half = self._emitter.opaque(self._with_sign_of(wide, place)), self._float32(0.5)
        change = tirx.Sub(place, self._cast("float32", self._cast("int32", old.expr)))
        is_small = tirx.LT(self._emitter.math("fabs", change), half)
        return tirx.Select(is_small, place, self._emitter.math("floor", tirx.Add(place, half)))

    def linear_values(self, codes: Value, scale: Value) -> Expr:
        """The float32 that a linear code stands for."""
        given = self._emitter.opaque(self._cast("float32", self._cast("int32", codes.expr)))
        code = self._emitter.opaque(self._emitter.math("fabs", given))
        (top, second), steps = self._top_and_second(scale), self._float32(linear.STEPS)
        within = self._emitter.math("fence", tirx.Mul(tirx.Div(code, steps), second))
        return self._with_sign_of(given, tirx.Select(tirx.GT(code, steps), top, within))

    def levels(self, x: Value, digits: int) -> Expr:
        """The levels of bfloat16s: their bits without the sign, with `digits` of the mantissa."""
        return self._emitter.opaque(tirx.RShift(self._magnitude(x), self._number(7 - digits)))

    def second_level(self, levels: list[Expr], top: Expr, digits: int) -> Expr:
        """The largest finite level under `top`, or 0."""
        limit = self._in_each_lane(tirx.Min(top, tirx.const(infinite_level(digits), "int32")))
        return self._emitter.largest_below(levels, limit)

    def _base_level(self, scale: Value, dtype: str) -> Expr:
        """The level that the code 0 has in a block with this scale."""
        second = tirx.BitwiseAnd(scale.expr, tirx.const(TOP - 1, "int32"))
        base = tirx.Sub(second, tirx.const(eight_bit.LARGEST[dtype] - 1, "int32"))
        return self._in_each_lane(tirx.Max(base, tirx.const(0, "int32")))

    def _top_and_second(self, scale: Value) -> list[Expr]:
        """The two bfloat16 halves of a linear code's scale, as float32s."""
        top = tirx.RShift(scale.expr, tirx.const(16, "int32"))
        halves = (Value(tirx.Cast("uint16", x), "bfloat16") for x in (top, scale.expr))
        numbers = (self._emitter.opaque(cast(self._emitter, x, "float32").expr) for x in halves)
        return [broadcast_lanes(Value(x, "float32"), self._lanes).expr for x in numbers]

    def _with_sign_of(self, x: Expr, size: Expr) -> Expr:
        size = self._emitter.opaque(size)
        return tirx.Select(tirx.LT(x, self._float32(0)), tirx.Mul(size, self._float32(-1)), size)

    def _float32(self, number: float) -> Expr:
        return literal(number, "float32", self._lanes).expr

    def _negated_if_negative(self, x: Expr, sign: Expr) -> Expr:
        zero = self._number(0)
        return tirx.Select(tirx.LT(sign, zero), tirx.Sub(zero, x), x)

    def _bits(self, x: Value) -> Expr:
        """The bits of a float32. Any NaN becomes the canonical one, which a carry cannot spoil."""
        value = self._emitter.opaque(x.expr)
        bits = tirx.reinterpret(machine_type("uint32", self._lanes), value)
        if x.rounded:
            return bits
        return tirx.Select(tirx.isnan(value), self._number(_NAN, "uint32"), bits)

    def _magnitude(self, x: Value) -> Expr:
        return tirx.BitwiseAnd(self._cast(self._integer_type, x.expr), self._number(_MAGNITUDE))

    def _in_each_lane(self, number: Expr) -> Expr:
        """An int32 scalar as a vector of the integer type that codes are worked on in."""
        short = self._emitter.opaque(tirx.Cast(self._integer_type, number))
        return broadcast_lanes(Value(short, self._integer_type), self._lanes).expr

    def _cast(self, dtype: str, x: Expr) -> Expr:
        return tirx.Cast(machine_type(dtype, self._lanes), x)

    def _number(self, number: int, dtype: str | None = None) -> Expr:
        return literal(number, dtype or self._integer_type, self._lanes).expr
