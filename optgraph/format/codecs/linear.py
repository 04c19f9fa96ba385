"""A direction in one byte, in equal steps up to its block's largest.

An orthogonalised momentum needs digits and not range: its rounding noise is raised to full size,
and no second moment divides it.
"""

from collections.abc import Callable

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.codecs import blocks
from optgraph.format.codecs.definition import Codec, RoundArray
from optgraph.format.codecs.eight_bit import EightBit

# The binary digits of a scale's levels, and the number of equal steps up to its second.
DIGITS = 7
STEPS = 126
_BFLOAT16 = dtypes.NUMPY["bfloat16"]


class Linear(Codec):
    """The format that `moments: 8bit` chooses for a slot that holds a direction."""

    name, dtype, is_random = "linear8", "int8", True
    parts = {"linear.scales": "int32"}
    least_size, is_coarse = EightBit.least_size, True
    reads_old = True
    # One step, and the last place of the scale.
    tolerance = 1 / STEPS + 2.0**-DIGITS

    def decode_array(self, codes: Array, scales: Array) -> Array:
        rows = blocks.in_blocks(codes).astype(np.float32)
        top, second = map(_number, blocks.parted(scales))
        size = np.where(np.abs(rows) > STEPS, top, np.minimum(np.abs(rows) / STEPS, 1) * second)
        return blocks.as_elements(np.where(rows < 0, -size, size), codes)

    def encode_array(
        self, value: Array, dtype: str, stochastic: RoundArray, old: Array | int = 0
    ) -> tuple[Array, Array]:
        def to_whole(places: Array) -> Array:
            return np.where(
                np.abs(places - old) < 0.5, stochastic(places, "whole"), np.floor(places + 0.5)
            )

        return _packed(stochastic(value, "bfloat16"), to_whole)

    def nearest(self, value: Array, dtype: str) -> tuple[Array, Array]:
        return _packed(value.astype(_BFLOAT16), np.rint)


def _number(levels: Array) -> Array:
    """The float32 numbers that have these bfloat16 levels."""
    return levels.view(_BFLOAT16).astype(np.float32)


def _packed(x: Array, to_whole: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The codes and the scales of bfloat16 values. `to_whole` rounds places to codes."""
    levels = blocks.in_blocks(blocks.magnitudes(x))
    top, second = blocks.top_and_second(levels, DIGITS)
    shares = _number(np.minimum(levels, second)) / np.where(second > 0, _number(second), 1)
    places = blocks.as_elements(np.where(levels <= second, shares * STEPS, STEPS + 1), x)
    codes = to_whole(np.where(x.astype(np.float32) < 0, -places, places))
    return codes.astype(np.int8), blocks.joined(top, second)
