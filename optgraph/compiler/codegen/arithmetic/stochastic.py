"""The functions of `compiler/ir/rounding.py`, as operations on the bits of a float32."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from optgraph.compiler.codegen.lowering.emitter import (
    Emitter,
    Expr,
    Value,
    literal,
    machine_type,
    spread,
)
from optgraph.compiler.ir import rounding

_MAGNITUDE = 0x7FFFFFFF
# As the bits of a float32: float16's smallest normal number, and the difference of their biases.
_HALF_NORMAL, _HALF_REBIAS = 113 << 23, 112 << 23
_HALF_INFINITY, _HALF_NAN, _NAN = 0x7C00, 0x7E00, 0x7FC00000


class Key(NamedTuple):
    shared: Expr
    # The slot's own 16 bits.
    mask: Expr


def emit_key(emitter: Emitter, operands: Sequence[Value]) -> Key:
    """From the seed, the tensor, the step and the slot."""
    words = _Words(emitter, 1)
    keys = [words.constant(0)]
    for operand in operands:
        word = words.wrapping(tirx.Add, keys[-1], tirx.Cast("uint32", emitter.opaque(operand.expr)))
        keys.append(words.scrambled(word, rounding.MIX))
    return Key(keys[-2], emitter.opaque(words.down(keys[-1], 16)))


def emit_rounding(emitter: Emitter, x: Value, grid: str, key: Key, element: Expr) -> Value:
    """`element` is the number of the first lane's. Compilers merge what the slots share."""
    lanes, (digits, _, dtype) = x.lanes, rounding.GRIDS[grid]
    words, word = _Words(emitter, lanes), _Words(emitter, 1)
    offset = word.wrapping(tirx.Mul, tirx.Cast("uint32", element), word.constant(rounding.STRIDE))
    counter = words.spread(word.wrapping(tirx.Add, key.shared, offset))
    if lanes > 1:
        offsets = [word.constant(lane * rounding.STRIDE % 2**32) for lane in range(lanes)]
        counter = words.wrapping(tirx.Add, counter, tirx.Shuffle(offsets, list(range(lanes))))
    shared = words.down(words.scrambled(counter, rounding.SCRAMBLE), 16)
    draw = emitter.opaque(tirx.BitwiseXor(shared, words.spread(key.mask)))

    value = emitter.opaque(x.expr)
    bits = emitter.let(tirx.reinterpret(machine_type("uint32", lanes), value))
    if grid == "whole":
        return Value(emitter.opaque(_whole(emitter, words, bits, draw)), dtype, lanes)
    # A NaN is kept apart: the carry could turn it into a number.
    if dtype != "float16":
        lost = 23 - digits
        if lost != 16:
            draw = (tirx.LShift if lost > 16 else tirx.RShift)(draw, words.constant(abs(lost - 16)))
        raised = tirx.Select(tirx.isnan(value), words.constant(_NAN), tirx.Add(bits, draw))
        if lost != 16:
            raised = tirx.BitwiseAnd(raised, words.constant(2**32 - 2**lost))
        if dtype == "float32":
            single = tirx.reinterpret(machine_type(dtype, lanes), emitter.opaque(raised))
            return Value(emitter.opaque(single), dtype, lanes, rounded=True)
        return Value(emitter.opaque(emitter.high_halves(raised, lanes)), dtype, lanes)
    half = tirx.Select(
        tirx.isnan(value), words.constant(_HALF_NAN), _half(emitter, words, bits, draw)
    )
    return Value(emitter.opaque(tirx.Cast(machine_type(dtype, lanes), half)), dtype, lanes)


def _whole(emitter: Emitter, words: "_Words", bits: Expr, draw: Expr) -> Expr:
    single, integer, word = (machine_type(x, words.lanes) for x in ("float32", "int32", "uint32"))
    size = emitter.opaque(tirx.BitwiseAnd(bits, words.constant(_MAGNITUDE)))
    # With 16 bits after the point, as the draw has.
    scaled = tirx.Mul(tirx.reinterpret(single, size), literal(2.0**16, "float32", words.lanes).expr)
    whole = words.down(tirx.Add(tirx.Cast(word, tirx.Cast(integer, scaled)), draw), 16)
    rounded = tirx.reinterpret(word, emitter.opaque(tirx.Cast(single, tirx.Cast(integer, whole))))
    signed = tirx.BitwiseOr(rounded, tirx.BitwiseXor(bits, size))
    return tirx.reinterpret(single, emitter.opaque(signed))


def _half(emitter: Emitter, words: "_Words", bits: Expr, draw: Expr) -> Expr:
    word, lanes = words.constant, words.lanes
    size = emitter.opaque(tirx.BitwiseAnd(bits, word(_MAGNITUDE)))
    normal = words.down(tirx.Add(tirx.Sub(size, word(_HALF_REBIAS)), words.down(draw, 3)), 13)
    # A subnormal result counts gaps of 2^-24. Scaled by 2^40, it has 16 bits after the point.
    small = tirx.reinterpret(
        machine_type("float32", lanes), emitter.let(tirx.Min(size, word(_HALF_NORMAL)))
    )
    scaled = tirx.Mul(small, literal(2.0**40, "float32", lanes).expr)
    fixed = tirx.Cast(
        machine_type("uint32", lanes), tirx.Cast(machine_type("int32", lanes), scaled)
    )
    magnitude = tirx.Select(
        tirx.LT(size, word(_HALF_NORMAL)),
        words.down(tirx.Add(fixed, draw), 16),
        tirx.Min(normal, word(_HALF_INFINITY)),
    )
    return tirx.BitwiseOr(magnitude, tirx.BitwiseAnd(words.down(bits, 16), word(0x8000)))


class _Words:
    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self.lanes = emitter, lanes

    def constant(self, number: int) -> Expr:
        return literal(number, "uint32", self.lanes).expr

    def spread(self, word: Expr) -> Expr:
        return spread(Value(word, "uint32"), self.lanes).expr

    def down(self, x: Expr, shift: int) -> Expr:
        return tirx.RShift(x, self.constant(shift))

    def wrapping(self, operator: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        """TVM tells LLVM that unsigned arithmetic never wraps. LLVM narrows this again."""
        wide = (tirx.Cast(machine_type("uint64", self.lanes), x) for x in (a, b))
        return self._emitter.opaque(tirx.Cast(machine_type("uint32", self.lanes), operator(*wide)))

    def scrambled(self, x: Expr, rounds: Sequence[tuple[int, int]]) -> Expr:
        for shift, factor in rounds:
            folded = tirx.BitwiseXor(x, self.down(x, shift))
            x = self.wrapping(tirx.Mul, folded, self.constant(factor))
        return x
