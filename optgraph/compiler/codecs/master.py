"""A 16-bit weight beside a float32 master copy, which starts as the weight."""

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler.codecs.definition import Codec, RoundArray, RoundSymbol
from optgraph.format.contract import WEIGHTS
from optgraph.language.symbolic import Symbol, equal, where


class Master(Codec):
    name, is_exact = "master", True
    parts = {"master": "float32"}

    def decode(self, weight: Symbol, master: Symbol) -> Symbol:
        """The master, except where the weight is no longer its rounding and so was edited."""
        wide = weight.astype(master.dtype)
        rounded = master.astype(weight.dtype).astype(master.dtype)
        return where(equal(rounded, wide), master, wide)

    def encode(self, value: Symbol, dtype: str, stochastic: RoundSymbol) -> tuple[Symbol, Symbol]:
        return value, value

    def decode_array(self, weight: Array, master: Array) -> Array:
        return np.where(master.astype(weight.dtype) == weight, master, weight.astype(master.dtype))

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array, Array]:
        master = np.asarray(value, np.float32)
        return master, master

    def beside(self, slot: str) -> dict[str, str]:
        return self.parts if slot in (role.value for role in WEIGHTS) else {}
