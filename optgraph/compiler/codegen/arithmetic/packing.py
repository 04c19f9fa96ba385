"""The packing primitives of `compiler/ir/primitives.py`, as operations on bits."""

from collections.abc import Sequence

from tvm import tirx

from optgraph.compiler.codegen.lowering.emitter import (
    Emitter,
    Expr,
    Value,
    literal,
    machine_type,
    spread,
)
from optgraph.compiler.codegen.lowering.operators import cast
from optgraph.compiler.ir import blocks, halves, linear_blocks
from optgraph.compiler.ir.bits import infinite_level
from optgraph.compiler.ir.primitives import PACKINGS

_MAGNITUDE, _SIGN, _NAN = 0x7FFF, -0x8000, 0x7FC00000
# The bits of a bfloat16 below a level.
_SPARE = 7 - blocks.DIGITS


def emit_packing(emitter: Emitter, name: str, operands: Sequence[Value], lanes: int) -> Value:
    """Any but those that give scales, which are no functions of one element."""
    work, switches, _, dtype = PACKINGS[name]
    first, *others = operands
    form = getattr(Packer(emitter, lanes), work.__name__)
    return Value(emitter.opaque(form(*switches, spread(first, lanes), *others)), dtype, lanes)


class Packer:
    """No operation here may wrap, since TVM tells LLVM that none does."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes = emitter, lanes
        # A vector holds twice as many of them, but C computes in no type under int.
        self._short = "int16" if lanes > 1 else "int32"

    def upper_half(self, x: Value) -> Expr:
        raised = tirx.Add(self._bits(x), self._number(0x8000, "uint32"))
        return self._emitter.high_halves(raised, self._lanes)

    def lower_half(self, dtype: str, x: Value) -> Expr:
        shift = self._number(halves.UNITS[dtype].bit_length() - 1, "uint32")
        return self._as(dtype, tirx.RShift(self._bits(x), shift))

    def join_halves(self, upper: Value, rest: Value) -> Expr:
        size = self._emitter.opaque(self._magnitude(upper))
        is_finite = tirx.LT(size, self._number(infinite_level(7)))
        takes_rest = tirx.And(tirx.GT(size, self._number(0)), is_finite)
        given = self._as(self._short, spread(rest, self._lanes).expr)
        units = tirx.Mul(given, self._number(halves.UNITS[rest.dtype]))
        added = self._as("int32", tirx.Select(takes_rest, units, self._number(0)))
        wide = tirx.LShift(self._as("uint32", upper.expr), self._number(16, "uint32"))
        bits = tirx.Add(self._as("int32", self._emitter.opaque(wide)), added)
        return tirx.reinterpret(machine_type("float32", self._lanes), self._emitter.opaque(bits))

    def block_codes(self, dtype: str, x: Value, scale: Value) -> Expr:
        above = tirx.Sub(self.levels(x, blocks.DIGITS), self._base(scale, dtype))
        largest = self._number(blocks.LARGEST[dtype])
        code = self._emitter.opaque(tirx.Min(tirx.Max(above, self._number(0)), largest))
        if dtype == "int8":
            code = self._negated(code, self._as(self._short, self._as("int16", x.expr)))
        return self._as(dtype, code)

    def block_values(self, codes: Value, scale: Value) -> Expr:
        given, is_signed = self._as(self._short, codes.expr), codes.dtype == "int8"
        code = self._emitter.opaque(self._emitter.absolute(given) if is_signed else given)
        top = self._each(tirx.RShift(scale.expr, tirx.const(16, "int32")))
        is_top = tirx.GE(code, self._number(blocks.LARGEST[codes.dtype]))
        level = tirx.Select(is_top, top, tirx.Add(code, self._base(scale, codes.dtype)))
        if is_signed:
            level = tirx.Select(tirx.EQ(code, self._number(0)), code, level)
        bits = tirx.LShift(level, self._number(_SPARE))
        if is_signed:
            bits = tirx.BitwiseOr(bits, tirx.BitwiseAnd(given, self._number(_SIGN)))
        return self._as("uint16", bits)

    def linear_places(self, x: Value, scale: Value, old: Value) -> Expr:
        wide = self._emitter.opaque(cast(self._emitter, x, "float32").expr)
        size = self._emitter.opaque(self._emitter.math("fabs", wide))
        second = self._top_and_second(scale)[1]
        divisor = tirx.Select(tirx.GT(second, self._single(0)), second, self._single(1))
        scaled = tirx.Mul(tirx.Div(size, divisor), self._single(linear_blocks.STEPS))
        within = self._emitter.math("fence", scaled)
        place = tirx.Select(tirx.LE(size, second), within, self._single(linear_blocks.STEPS + 1))
        place, half = self._emitter.opaque(self._with_sign_of(wide, place)), self._single(0.5)
        change = tirx.Sub(place, self._as("float32", self._as("int32", old.expr)))
        is_small = tirx.LT(self._emitter.math("fabs", change), half)
        return tirx.Select(is_small, place, self._emitter.math("floor", tirx.Add(place, half)))

    def linear_values(self, codes: Value, scale: Value) -> Expr:
        given = self._emitter.opaque(self._as("float32", self._as("int32", codes.expr)))
        code = self._emitter.opaque(self._emitter.math("fabs", given))
        (top, second), steps = self._top_and_second(scale), self._single(linear_blocks.STEPS)
        within = self._emitter.math("fence", tirx.Mul(tirx.Div(code, steps), second))
        return self._with_sign_of(given, tirx.Select(tirx.GT(code, steps), top, within))

    def levels(self, x: Value, digits: int) -> Expr:
        return self._emitter.opaque(tirx.RShift(self._magnitude(x), self._number(7 - digits)))

    def second_level(self, levels: list[Expr], top: Expr, digits: int) -> Expr:
        """The largest finite level under `top`, or 0."""
        limit = self._each(tirx.Min(top, tirx.const(infinite_level(digits), "int32")))
        return self._emitter.largest_below(levels, limit)

    def _base(self, scale: Value, dtype: str) -> Expr:
        second = tirx.BitwiseAnd(scale.expr, tirx.const(blocks.TOP - 1, "int32"))
        base = tirx.Sub(second, tirx.const(blocks.LARGEST[dtype] - 1, "int32"))
        return self._each(tirx.Max(base, tirx.const(0, "int32")))

    def _top_and_second(self, scale: Value) -> list[Expr]:
        """As float32s. Each half of a linear code's scale is a bfloat16."""
        top = tirx.RShift(scale.expr, tirx.const(16, "int32"))
        halves = (Value(tirx.Cast("uint16", x), "bfloat16") for x in (top, scale.expr))
        numbers = (self._emitter.opaque(cast(self._emitter, x, "float32").expr) for x in halves)
        return [spread(Value(x, "float32"), self._lanes).expr for x in numbers]

    def _with_sign_of(self, x: Expr, size: Expr) -> Expr:
        size = self._emitter.opaque(size)
        return tirx.Select(tirx.LT(x, self._single(0)), tirx.Mul(size, self._single(-1)), size)

    def _single(self, number: float) -> Expr:
        return literal(number, "float32", self._lanes).expr

    def _negated(self, x: Expr, sign: Expr) -> Expr:
        zero = self._number(0)
        return tirx.Select(tirx.LT(sign, zero), tirx.Sub(zero, x), x)

    def _bits(self, x: Value) -> Expr:
        """A NaN is kept apart: the carry could turn it into a number."""
        value = self._emitter.opaque(x.expr)
        bits = tirx.reinterpret(machine_type("uint32", self._lanes), value)
        if x.rounded:
            return bits
        return tirx.Select(tirx.isnan(value), self._number(_NAN, "uint32"), bits)

    def _magnitude(self, x: Value) -> Expr:
        return tirx.BitwiseAnd(self._as(self._short, x.expr), self._number(_MAGNITUDE))

    def _each(self, number: Expr) -> Expr:
        short = self._emitter.opaque(tirx.Cast(self._short, number))
        return spread(Value(short, self._short), self._lanes).expr

    def _as(self, dtype: str, x: Expr) -> Expr:
        return tirx.Cast(machine_type(dtype, self._lanes), x)

    def _number(self, number: int, dtype: str | None = None) -> Expr:
        return literal(number, dtype or self._short, self._lanes).expr
