"""Stochastic rounding, as operations on the bits of a float32.

These give the same results as the functions of `compiler/ir/rounding.py`. Random bits are added
below the last place that is kept, and the sum is truncated: 1.25 plus a draw from [0, 1) truncates
to 2 one time in four.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Value,
    broadcast_lanes,
    literal,
    machine_type,
)
from optgraph.compiler.ir import rounding

_MAGNITUDE = 0x7FFFFFFF
# As the bits of a float32: float16's smallest normal number, and the difference of their biases.
_HALF_NORMAL, _HALF_REBIAS = 113 << 23, 112 << 23
_HALF_INFINITY, _HALF_NAN, _NAN = 0x7C00, 0x7E00, 0x7FC00000


class Key(NamedTuple):
    """The part of the random bits that is the same for all elements of a tensor's slot."""

    # The hash of the seed, the tensor and the step, which all slots share.
    shared: Expr
    # 16 bits that are the slot's own.
    mask: Expr


def emit_key(emitter: Emitter, operands: Sequence[Value]) -> Key:
    """Hash the seed, the tensor, the step and the slot, which are the `operands`."""
    words = _Words(emitter, 1)
    keys = [words.constant(0)]
    for operand in operands:
        word = words.wrapping(tirx.Add, keys[-1], tirx.Cast("uint32", emitter.opaque(operand.expr)))
        keys.append(words.scrambled(word, rounding.MIX))
    return Key(keys[-2], emitter.opaque(words.shift_right(keys[-1], 16)))


def emit_rounding(emitter: Emitter, x: Value, grid: str, key: Key, element: Expr) -> Value:
    """Round a float32 stochastically to one of `rounding.GRIDS`.

    `element` is the index of the first lane in its tensor. The draws of a tensor's slots have most
    of their work in common, which the compiler merges.
    """
    lanes, (digits, _, dtype) = x.lanes, rounding.GRIDS[grid]
    words, word = _Words(emitter, lanes), _Words(emitter, 1)
    offset = word.wrapping(tirx.Mul, tirx.Cast("uint32", element), word.constant(rounding.STRIDE))
    counter = words.broadcast_lanes(word.wrapping(tirx.Add, key.shared, offset))
    if lanes > 1:
        offsets = [word.constant(lane * rounding.STRIDE % 2**32) for lane in range(lanes)]
        counter = words.wrapping(tirx.Add, counter, tirx.Shuffle(offsets, list(range(lanes))))
    shared = words.shift_right(words.scrambled(counter, rounding.SCRAMBLE), 16)
    draw = emitter.opaque(tirx.BitwiseXor(shared, words.broadcast_lanes(key.mask)))

    value = emitter.opaque(x.expr)
    bits = emitter.let(tirx.reinterpret(machine_type("uint32", lanes), value))
    if grid == "whole":
        return Value(emitter.opaque(_round_to_whole(emitter, words, bits, draw)), dtype, lanes)
    # A NaN is kept apart: the carry could turn it into a number.
    if dtype != "float16":
        lost = 23 - digits
        if lost > 16:
            draw = tirx.LShift(draw, words.constant(lost - 16))
        elif lost < 16:
            draw = tirx.RShift(draw, words.constant(16 - lost))
        raised = tirx.Select(tirx.isnan(value), words.constant(_NAN), tirx.Add(bits, draw))
        if lost != 16:
            raised = tirx.BitwiseAnd(raised, words.constant(2**32 - 2**lost))
        if dtype == "float32":
            single = tirx.reinterpret(machine_type(dtype, lanes), emitter.opaque(raised))
            return Value(emitter.opaque(single), dtype, lanes, rounded=True)
        return Value(emitter.opaque(emitter.high_halves(raised, lanes)), dtype, lanes)
    half = tirx.Select(
        tirx.isnan(value), words.constant(_HALF_NAN), _round_to_float16(emitter, words, bits, draw)
    )
    return Value(emitter.opaque(tirx.Cast(machine_type(dtype, lanes), half)), dtype, lanes)


def _round_to_whole(emitter: Emitter, words: "_Words", bits: Expr, draw: Expr) -> Expr:
    """Round the float32 with these bits to a whole number, by a draw of 16 bits."""
    single, integer, word = (machine_type(x, words.lanes) for x in ("float32", "int32", "uint32"))
    size = emitter.opaque(tirx.BitwiseAnd(bits, words.constant(_MAGNITUDE)))
    # With 16 bits after the point, as the draw has.
    scaled = tirx.Mul(tirx.reinterpret(single, size), literal(2.0**16, "float32", words.lanes).expr)
    whole = words.shift_right(tirx.Add(tirx.Cast(word, tirx.Cast(integer, scaled)), draw), 16)
    rounded = tirx.reinterpret(word, emitter.opaque(tirx.Cast(single, tirx.Cast(integer, whole))))
    signed = tirx.BitwiseOr(rounded, tirx.BitwiseXor(bits, size))
    return tirx.reinterpret(single, emitter.opaque(signed))


def _round_to_float16(emitter: Emitter, words: "_Words", bits: Expr, draw: Expr) -> Expr:
    """Round the float32 with these bits by a draw of 16 bits. Returns a float16's bits."""
    word, lanes = words.constant, words.lanes
    size = emitter.opaque(tirx.BitwiseAnd(bits, word(_MAGNITUDE)))
    normal = words.shift_right(
        tirx.Add(tirx.Sub(size, word(_HALF_REBIAS)), words.shift_right(draw, 3)), 13
    )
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
        words.shift_right(tirx.Add(fixed, draw), 16),
        tirx.Min(normal, word(_HALF_INFINITY)),
    )
    return tirx.BitwiseOr(magnitude, tirx.BitwiseAnd(words.shift_right(bits, 16), word(0x8000)))


class _Words:
    """Arithmetic on vectors of `lanes` uint32s."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self.lanes = emitter, lanes

    def constant(self, number: int) -> Expr:
        return literal(number, "uint32", self.lanes).expr

    def broadcast_lanes(self, word: Expr) -> Expr:
        return broadcast_lanes(Value(word, "uint32"), self.lanes).expr

    def shift_right(self, x: Expr, shift: int) -> Expr:
        return tirx.RShift(x, self.constant(shift))

    def wrapping(self, operator: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        """An operation modulo 2^32.

        It is done in 64 bits, since TVM tells LLVM that unsigned arithmetic never wraps. LLVM
        narrows it again.
        """
        wide = (tirx.Cast(machine_type("uint64", self.lanes), x) for x in (a, b))
        return self._emitter.opaque(tirx.Cast(machine_type("uint32", self.lanes), operator(*wide)))

    def scrambled(self, x: Expr, rounds: Sequence[tuple[int, int]]) -> Expr:
        """A hash of `x`. Each round is a shift for an xor, and a factor."""
        for shift, factor in rounds:
            folded = tirx.BitwiseXor(x, self.shift_right(x, shift))
            x = self.wrapping(tirx.Mul, folded, self.constant(factor))
        return x
