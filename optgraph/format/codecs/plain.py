"""A value that is stored as it is."""

from optgraph.base.dtypes import Array
from optgraph.format.codecs.definition import Codec, RoundArray


class Plain(Codec):
    name, is_exact = "plain", True

    def decode_array(self, stored: Array) -> Array:
        return stored

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array]:
        return (value,)
