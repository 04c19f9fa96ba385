"""A 16-bit weight beside a float32 master copy, which starts as the weight."""

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.codecs.definition import Codec, RoundArray
from optgraph.format.contract import WEIGHTS


class Master(Codec):
    name, is_exact = "master", True
    parts = {"master": "float32"}

    def decode_array(self, weight: Array, master: Array) -> Array:
        """The master, except where the weight is no longer its rounding and so was edited."""
        return np.where(master.astype(weight.dtype) == weight, master, weight.astype(master.dtype))

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array, Array]:
        master = np.asarray(value, np.float32)
        return master, master

    def beside(self, slot: str) -> dict[str, str]:
        return self.parts if slot in (role.value for role in WEIGHTS) else {}
