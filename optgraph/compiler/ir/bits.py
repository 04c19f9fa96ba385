"""The bits of a float as a whole number, in arithmetic: ONNX has no operator that reinterprets.

The formats here have float32's exponent, and `digits` bits after the point: 23 in float32 itself,
and 7 in bfloat16. A number's *level* is its bits without the sign, so it counts the format's
numbers from 0 upwards. Levels are held in float64, which is exact for them.
"""

import math

from optgraph.format.codecs.blocks import infinite_level
from optgraph.language.symbolic import Symbol, floor, log, maximum, where

_SMALLEST_NORMAL, _BEYOND = 2.0**-126, 2.0**128
# It keeps a power of two from falling short of its exponent.
_NUDGE = 1e-9


def level_of(x: Symbol, digits: int) -> Symbol:
    """The level of `x`, rounded towards zero if it has more digits."""
    size = abs(x.astype("float64"))
    capped = where(size < _BEYOND, size, _BEYOND)
    exponent = floor(log(maximum(capped, _SMALLEST_NORMAL)) / math.log(2) + _NUDGE)
    level = (exponent + 126) * 2**digits + floor(capped / 2 ** (exponent - digits))
    return where(size == size, level, infinite_level(digits) + 2 ** (digits - 1))


def value_of(level: Symbol, digits: int) -> Symbol:
    """The float32 number that has this level. The infinite level overflows to infinity."""
    octave = maximum(floor(level / 2**digits), 1)
    size = (level - (octave - 1) * 2**digits) * 2 ** (octave - (127 + digits))
    return where(level > infinite_level(digits), math.nan, size).astype("float32")


def with_sign_of(x: Symbol, size: Symbol) -> Symbol:
    return where(x.astype("float32") < 0, -size, size)
