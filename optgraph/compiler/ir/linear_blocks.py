"""Signed bytes that divide a block's range into equal steps.

A scale holds the block's `top` and `second` as in `blocks.py`, but with all of bfloat16's digits.
A number's *place* is its code before that is rounded to a whole number. Both have its sign:

    place = STEPS |x| / second      if |x| <= second, and else STEPS + 1
    value = second |code| / STEPS   if |code| <= STEPS, and else top

In a block of [8, -2, 0.5], the top is 8 and the second 2, so the places are [127, -126, 31.5].

Stochastic rounding has twice the variance of rounding to nearest, but without it a small change
would be lost at every step. So a place is rounded to nearest here, unless that would leave its old
code as it was. Only such a place keeps a fraction, to be rounded stochastically.
"""

from optgraph.compiler.ir.bits import value_of, with_sign_of
from optgraph.compiler.ir.blocks import top_and_second
from optgraph.format.codecs.linear import DIGITS, STEPS
from optgraph.language.symbolic import Symbol, floor, where


def linear_places(x: Symbol, scales: Symbol, old: Symbol) -> Symbol:
    """The place of each element. It is whole, unless it is within a half of its `old` code."""
    second = value_of(top_and_second(scales, x)[1], DIGITS)
    size = abs(x.astype("float32"))
    share = size / where(second > 0, second, 1)
    place = with_sign_of(x, where(size <= second, share * STEPS, STEPS + 1))
    return where(abs(place - old.astype("float32")) < 0.5, place, floor(place + 0.5))


def linear_values(codes: Symbol, scales: Symbol) -> Symbol:
    """The float32 number that each code stands for."""
    top, second = (value_of(level, DIGITS) for level in top_and_second(scales, codes))
    code = abs(codes.astype("float32"))
    return with_sign_of(codes, where(code > STEPS, top, code / STEPS * second))
