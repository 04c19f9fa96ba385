"""A moment in one byte, rounded stochastically, with a scale for each block."""

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.codecs import blocks
from optgraph.format.codecs.definition import Codec, RoundArray

# The binary digits that a number keeps after the point, and the largest code of each dtype.
DIGITS = 3
LARGEST = {"int8": 127, "uint8": 255}
# The least positive number that has a level.
SMALLEST = 2.0 ** -(126 + DIGITS)
_BFLOAT16 = dtypes.NUMPY["bfloat16"]
# How many low bits of a bfloat16 are not part of its level.
_SPARE = 7 - DIGITS
_INFINITE = blocks.infinite_level(DIGITS)


class EightBit(Codec):
    name, keys, is_random = "8bit", ("moments",), True
    parts = {"scales": "int32"}
    least_size, is_coarse = 4096, True
    tolerance = 2.0**-DIGITS

    def dtype_for(self, holds: str) -> str:
        return "uint8" if holds == "square" else "int8"

    def decode_array(self, codes: Array, scales: Array) -> Array:
        rows, largest = blocks.in_blocks(codes), LARGEST[codes.dtype.name]
        top, second = blocks.parted(scales)
        code = np.abs(rows)
        levels = np.where(code >= largest, top, _base(second, largest) + code)
        if codes.dtype == np.int8:
            levels = (levels * (code > 0)) | (rows & np.int16(-1 << (15 - _SPARE)))
        values = (levels << _SPARE).view(_BFLOAT16)
        return np.asarray(blocks.as_elements(values, codes), np.float32)

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array, Array]:
        x = stochastic(value, "4_bits")
        return _packed(x, blocks.magnitudes(x) >> _SPARE, dtype)

    def nearest(self, value: Array, dtype: str) -> tuple[Array, Array]:
        x = value.astype(_BFLOAT16)
        levels = (blocks.magnitudes(x) + (1 << _SPARE - 1)) >> _SPARE
        levels = np.where(np.isfinite(x), np.minimum(levels, _INFINITE - 1), levels)
        if dtype == "uint8":  # a square of 0 would leave its m to be divided by eps alone
            levels = np.maximum(levels, value > 0)
        return _packed(x, levels, dtype)


def _packed(x: Array, levels: Array, dtype: str) -> tuple[Array, Array]:
    """The codes and the scales of the values `x`, which have been rounded to `levels`."""
    rows = blocks.in_blocks(levels)
    top, second = blocks.top_and_second(rows, DIGITS)
    codes = blocks.as_elements(np.clip(rows - _base(second, LARGEST[dtype]), 0, LARGEST[dtype]), x)
    if dtype == "int8":
        codes = np.where(x.view(np.int16) < 0, -codes, codes)
    return codes.astype(dtype), blocks.joined(top, second)


def _base(second: Array, largest: int) -> Array:
    """The level that the code 0 has in each block."""
    result: Array = np.maximum(second - (largest - 1), 0)
    return result
