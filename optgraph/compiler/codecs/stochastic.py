"""16 bits, rounded stochastically, so that a change under the last place counts in the mean."""

from typing import Any

from optgraph.compiler.codecs.definition import Codec


class Stochastic(Codec):
    name, is_random = "stochastic", True

    def decode(self, stored: Any) -> Any:
        return stored.astype("float32")

    def encode(self, value: Any, dtype: str, stochastic: Any) -> tuple[Any]:
        return (stochastic(value, dtype),)

    decode_array, encode_array = decode, encode
