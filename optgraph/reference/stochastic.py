"""Stochastic rounding in NumPy, from the equations in `compiler/ir/rounding.py`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler.ir import rounding

_WORDS = 2**32


def _scrambled(x: Array, rounds: Sequence[tuple[int, int]]) -> Array:
    x = x % _WORDS
    for shift, factor in rounds:
        x = (x ^ (x >> shift)) * factor % _WORDS
    return x


def fractions(
    seed: ArrayLike, tensor: ArrayLike, step: ArrayLike, slot: ArrayLike, element: Array
) -> Array:
    """What each element draws, from 0 to just under 1."""
    key: Array = np.zeros((), np.int64)
    for part in (seed, tensor, step):
        key = _scrambled(key + np.asarray(part).astype(np.int64), rounding.MIX)
    bits: Array = _scrambled(key + element % _WORDS * rounding.STRIDE, rounding.SCRAMBLE)
    mask: Array = _scrambled(key + np.asarray(slot).astype(np.int64), rounding.MIX)
    return ((bits ^ mask) >> 16) / 2**16


@np.errstate(all="ignore")
def rounded(x: Array, grid: str, fraction: Array | float) -> Array:
    """`x` as a float32, rounded to a grid: away from 0 if `fraction` carries it that far."""
    x = np.asarray(x, np.float32).astype(np.float64)
    digits, least_exponent, dtype = rounding.GRIDS[grid]
    exponent = np.maximum(np.frexp(x)[1] - 1, least_exponent)
    gap = np.ldexp(1.0, exponent - digits)
    return np.asarray(np.sign(x) * gap * np.floor(np.abs(x) / gap + fraction)).astype(
        dtypes.FLOATS[dtype]
    )
