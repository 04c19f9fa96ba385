"""A moment in one byte, rounded stochastically, with a scale for each block. See `ir/blocks.py`."""

from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler.codecs.record import Codec
from optgraph.compiler.ir import primitives
from optgraph.compiler.ir.bits import infinite_level
from optgraph.compiler.ir.blocks import DIGITS, LARGEST, TOP
from optgraph.compiler.ir.symbolic import Symbol
from optgraph.format.spec import BLOCK

SMALLEST = 2.0 ** -(126 + DIGITS)
_BFLOAT16 = dtypes.NUMPY["bfloat16"]
# The bits of a bfloat16 below a level.
_SPARE = 7 - DIGITS
_INFINITE = infinite_level(DIGITS)
_NAN = _INFINITE + 2 ** (DIGITS - 1)


class EightBit(Codec):
    name, keys, is_random = "8bit", ("moments",), True
    parts = {"scales": "int32"}
    least_size, is_coarse = 4096, True
    tolerance = 2.0**-DIGITS

    def dtype_for(self, holds: str) -> str:
        return "uint8" if holds == "square" else "int8"

    def decode(self, codes: Symbol, scales: Symbol) -> Symbol:
        return primitives.call(f"block_values_{codes.dtype}", codes, scales).astype("float32")

    def encode(self, value: Symbol, dtype: str, stochastic: Any) -> tuple[Symbol, Symbol]:
        x = stochastic(value, "4_bits")
        scales = primitives.call("block_scales", x)
        return primitives.call(f"block_codes_{dtype}", x, scales), scales

    def decode_array(self, codes: Array, scales: Array) -> Array:
        rows, largest = _in_blocks(codes), LARGEST[codes.dtype.name]
        top, second = (x.astype(np.int16)[:, None] for x in np.divmod(scales, TOP))
        code = np.abs(rows)
        levels = np.where(code >= largest, top, _base(second, largest) + code)
        if codes.dtype == np.int8:
            levels = (levels * (code > 0)) | (rows & np.int16(-1 << (15 - _SPARE)))
        values = (levels << _SPARE).view(_BFLOAT16)
        return np.asarray(_as_elements(values, codes), np.float32)

    def encode_array(self, value: Array, dtype: str, stochastic: Any) -> tuple[Array, Array]:
        x = stochastic(value, "4_bits")
        return _packed(x, _magnitudes(x) >> _SPARE, dtype)

    def nearest(self, value: Array, dtype: str) -> tuple[Array, Array]:
        x = value.astype(_BFLOAT16)
        levels = (_magnitudes(x) + (1 << _SPARE - 1)) >> _SPARE
        levels = np.where(np.isfinite(x), np.minimum(levels, _INFINITE - 1), levels)
        if dtype == "uint8":  # a square of 0 would leave its m to be divided by eps alone
            levels = np.maximum(levels, value > 0)
        return _packed(x, levels, dtype)


def _magnitudes(x: Array) -> Array:
    return np.where(np.isnan(x), np.int16(_NAN << _SPARE), x.view(np.int16) & 0x7FFF)


def _packed(x: Array, levels: Array, dtype: str) -> tuple[Array, Array]:
    rows = _in_blocks(levels)
    top = rows.max(1, keepdims=True)
    second = (rows * (rows < np.minimum(top, _INFINITE))).max(1, keepdims=True)
    codes = _as_elements(np.clip(rows - _base(second, LARGEST[dtype]), 0, LARGEST[dtype]), x)
    if dtype == "int8":
        codes = np.where(x.view(np.int16) < 0, -codes, codes)
    return codes.astype(dtype), (top.astype(np.int32) * TOP + second).ravel()


def _base(second: Array, largest: int) -> Array:
    result: Array = np.maximum(second - (largest - 1), 0)
    return result


def _in_blocks(x: Array) -> Array:
    return np.pad(x.astype(np.int16).ravel(), (0, -x.size % BLOCK)).reshape(-1, BLOCK)


def _as_elements(rows: Array, like: Array) -> Array:
    return rows.ravel()[: like.size].reshape(like.shape)
