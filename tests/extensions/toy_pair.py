"""A whole storage format in one file: a value in bfloat16, and what that lost in another."""

import numpy as np

from optgraph.compiler.codecs import SymbolicCodec, register
from optgraph.format.codecs import Codec


class ToyPair(Codec, SymbolicCodec):
    name, keys, dtype = "toy_pair", ("master", "moments"), "bfloat16"
    parts = {"rest": "bfloat16"}
    tolerance = 2**-15

    def decode(self, high, rest):
        return high.astype("float32") + rest.astype("float32")

    def encode(self, value, dtype, stochastic):
        high = value.astype(dtype).astype(value.dtype)
        return high, value - high

    def decode_array(self, high, rest):
        return np.add(high, rest, dtype=np.float32)

    def encode_array(self, value, dtype, stochastic):
        value = np.asarray(value, np.float32)
        return value, value - value.astype(dtype).astype(np.float32)


register(ToyPair)
