"""A bfloat16 weight and 16 or 8 more bits, which together are its master. See `ir/halves.py`."""

from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler.codecs.definition import Codec
from optgraph.compiler.ir import halves, primitives
from optgraph.compiler.ir.symbolic import Symbol

_BFLOAT16 = dtypes.NUMPY["bfloat16"]
_HALF_GAP = 1 << 15


class Split16(Codec):
    name, keys, dtype = "split16", ("master",), "bfloat16"
    parts = {"low16": "int16"}
    # That of float32.
    tolerance = 4e-6

    @property
    def _rest(self) -> str:
        return next(iter(self.parts.values()))

    def decode(self, upper: Symbol, rest: Symbol) -> Symbol:
        return primitives.call(f"join_halves_{rest.dtype}", upper, rest)

    def encode(self, value: Symbol, dtype: str, stochastic: Any) -> tuple[Symbol, Symbol]:
        x = self._rounded(value.astype("float32"), stochastic)
        return primitives.call("upper_half", x), primitives.call(f"lower_half_{self._rest}", x)

    def decode_array(self, upper: Array, rest: Array) -> Array:
        wide = upper.astype(np.float32)
        added = np.where(_takes_rest(wide), rest.astype(np.int32) * halves.UNITS[self._rest], 0)
        return np.asarray(wide.view(np.int32) + added, np.int32).view(np.float32)

    def encode_array(self, value: Array, dtype: str, stochastic: Any) -> tuple[Array, Array]:
        x = self._rounded(np.asarray(value, np.float32), stochastic)
        bits = np.where(np.isnan(x), np.float32("nan"), x).view(np.int32)
        upper = np.asarray((bits + _HALF_GAP) >> 16, np.int32).astype(np.int16).view(_BFLOAT16)
        rest = bits.astype(np.int16) // halves.UNITS[self._rest]
        return upper, np.asarray(rest).astype(self._rest)

    def nearest(self, value: Array, dtype: str) -> tuple[Array, Array]:
        """With the weight that any cast gives, also at a tie, since users cast their own."""
        x = np.asarray(value, np.float32)
        upper, limits = x.astype(_BFLOAT16), np.iinfo(self._rest)
        wide = upper.astype(np.float32)
        rest = np.where(_takes_rest(wide), x.view(np.int32) - wide.view(np.int32), 0)
        units = np.rint(rest / halves.UNITS[self._rest])
        return upper, np.clip(units, limits.min, limits.max).astype(self._rest)

    def widened(self, *stored: Array) -> Array:
        """A tie that a cast would give to the other neighbour moves by float32's last place."""
        value, upper = self.decode_array(*stored), stored[0]
        nearer = np.nextafter(value, upper.astype(np.float32))
        return np.where(value.astype(_BFLOAT16) == upper, value, nearer)

    def _rounded(self, x: Any, stochastic: Any) -> Any:
        return x


class Split8(Split16):
    """Rounded stochastically, since a weight decay is often under even this last place."""

    name, is_random = "split8", True
    parts = {"low8": "int8"}
    tolerance = 2**-15

    def _rounded(self, x: Any, stochastic: Any) -> Any:
        return stochastic(x, "16_bits")


def _takes_rest(weight: Array) -> Array:
    result: Array = np.isfinite(weight) & (weight != 0)
    return result
