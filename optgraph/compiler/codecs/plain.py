"""A value that is stored as it is."""

from typing import Any

from optgraph.compiler.codecs.definition import Codec


class Plain(Codec):
    name, is_exact = "plain", True

    def decode(self, stored: Any) -> Any:
        return stored

    def encode(self, value: Any, dtype: str, stochastic: Any) -> tuple[Any]:
        return (value,)

    decode_array, encode_array = decode, encode
