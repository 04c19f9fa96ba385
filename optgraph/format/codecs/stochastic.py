"""16 bits, rounded stochastically, so that a change under the last place counts in the mean."""

from optgraph.base.dtypes import Array
from optgraph.format.codecs.definition import Codec, RoundArray


class Stochastic(Codec):
    name, is_random = "stochastic", True

    def decode_array(self, stored: Array) -> Array:
        return stored.astype("float32")

    def encode_array(self, value: Array, dtype: str, stochastic: RoundArray) -> tuple[Array]:
        return (stochastic(value, dtype),)
