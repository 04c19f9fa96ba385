"""A float32 as its nearest bfloat16 and a signed rest, in units of its last 16 or 8 bits.

level(x) = 65536 level(upper) + unit rest
"""

from optgraph.compiler.ir.bits import level_of, value_of, with_sign_of
from optgraph.format.codecs.blocks import infinite_level
from optgraph.format.codecs.split import UNITS
from optgraph.language.symbolic import Symbol, floor, where

_GAP = 1 << 16


def _upper_level(level: Symbol) -> Symbol:
    """The level of the nearest bfloat16, from that of a float32.

    A tie goes away from zero, since the rest cannot reach half a gap upwards.
    """
    return floor((level + _GAP // 2) / _GAP)


def upper_half(x: Symbol) -> Symbol:
    """The bfloat16 weight of a float32 master."""
    return with_sign_of(x, value_of(_upper_level(level_of(x, 23)), 7)).astype("bfloat16")


def lower_half(dtype: str, x: Symbol) -> Symbol:
    """The rest of a master that its weight lacks, as an int16 or an int8."""
    level = level_of(x, 23)
    return floor((level - _GAP * _upper_level(level)) / UNITS[dtype]).astype(dtype)


def join_halves(upper: Symbol, rest: Symbol) -> Symbol:
    """The master of a weight and its rest. A pruned or non-finite weight takes no rest."""
    level = level_of(upper, 7)
    takes_rest = (level > 0) & (level < infinite_level(7))
    added = where(takes_rest, rest.astype("float64") * UNITS[rest.dtype], 0)
    return with_sign_of(upper, value_of(_GAP * level + added, 23))
