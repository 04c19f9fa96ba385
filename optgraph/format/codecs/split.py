"""A bfloat16 weight and 16 or 8 more bits, which together are its master."""

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.codecs.definition import Codec, RoundArray

# What a rest of 1 adds to the bits of a float32, by the rest's dtype.
UNITS = {"int16": 1, "int8": 256}
_BFLOAT16 = dtypes.NUMPY["bfloat16"]
_HALF_GAP = 1 << 15


class Split16(Codec):
    name, keys, dtype = "split16", ("master",), "bfloat16"
    parts = {"low16": "int16"}
    # It holds a whole float32, so it has that tolerance.
    tolerance = 4e-6

    @property
    def _rest(self) -> str:
        """The dtype of the rest."""
        return next(iter(self.parts.values()))

    def decode_array(self, upper: Array, rest: Array) -> Array:
        wide = upper.astype(np.float32)
        added = np.where(_takes_rest(wide), rest.astype(np.int32) * UNITS[self._rest], 0)
        return np.asarray(wide.view(np.int32) + added, np.int32).view(np.float32)

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array, Array]:
        x = self._rounded(np.asarray(value, np.float32), stochastic)
        bits = np.where(np.isnan(x), np.float32("nan"), x).view(np.int32)
        upper = np.asarray((bits + _HALF_GAP) >> 16, np.int32).astype(np.int16).view(_BFLOAT16)
        rest = bits.astype(np.int16) // UNITS[self._rest]
        return upper, np.asarray(rest).astype(self._rest)

    def nearest(self, value: Array, dtype: str) -> tuple[Array, Array]:
        """Split a master so that the weight is what a cast to bfloat16 gives, even at a tie.

        Users cast their own weights, and those must fit the rests.
        """
        x = np.asarray(value, np.float32)
        upper, limits = x.astype(_BFLOAT16), np.iinfo(self._rest)
        wide = upper.astype(np.float32)
        rest = np.where(_takes_rest(wide), x.view(np.int32) - wide.view(np.int32), 0)
        units = np.rint(rest / UNITS[self._rest])
        return upper, np.clip(units, limits.min, limits.max).astype(self._rest)

    def widened(self, *stored: Array) -> Array:
        """The float32 master.

        At a tie it moves by one ulp, so that a cast gives the weight back.
        """
        value, upper = self.decode_array(*stored), stored[0]
        nearer = np.nextafter(value, upper.astype(np.float32))
        return np.where(value.astype(_BFLOAT16) == upper, value, nearer)

    def _rounded(self, x: Array, stochastic: RoundArray) -> Array:
        return x


class Split8(Split16):
    """Only 8 more bits, rounded stochastically, since a weight decay is often smaller still."""

    name, is_random = "split8", True
    parts = {"low8": "int8"}
    tolerance = 2**-15

    def _rounded(self, x: Array, stochastic: RoundArray) -> Array:
        return stochastic(x, "16_bits")


def _takes_rest(weight: Array) -> Array:
    result: Array = np.isfinite(weight) & (weight != 0)
    return result
