"""Read and write the safetensors layout in pieces.

The safetensors library is not used for this, since it wants every tensor's bytes in memory at once.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.files import read_part
from optgraph.format import values
from optgraph.format.spec import Tensor

# Small enough to stay in a core's cache between being copied and being hashed.
PIECE_BYTES = 1 << 18
_MAX_HEADER_BYTES = 100_000_000
# The safetensors code of each dtype, with those that only an exported model's buffers have.
CODES = {name: code for code, name in dtypes.SAFETENSORS.items()} | {
    **{f"uint{bits}": f"U{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "complex64": "C64",
}
# Those that a record may have, by their codes. A snapshot has its model's masks too.
READABLE = dtypes.SAFETENSORS | {"BOOL": "bool"}


@dataclass(frozen=True)
class StoredTensor(Tensor):
    # In bytes from the start of the file.
    offset: int

    @property
    def length(self) -> int:
        """Its size in bytes."""
        return self.size * dtypes.itemsize(self.dtype)


def with_floats_as(tensors: Iterable[Tensor], dtype: str | None) -> list[Tensor]:
    """The tensors, of which the floating-point ones get `dtype` if that is given."""
    return [replace(x, dtype=dtype) if dtype and x.dtype in dtypes.FLOATS else x for x in tensors]


def overflowing(values: Array, dtype: str) -> Array:
    """Those of these values that are finite, and would not be in `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        lost: Array = values[np.isinf(values.astype(dtype)) & np.isfinite(values)]
    return lost


def rounded(piece: Array, tensor: Tensor) -> Array:
    """Some of a tensor's values in the dtype that it is to be stored in. It may be `piece`."""
    if piece.dtype == tensor.dtype:
        return piece
    # A mask of the lowest number may become one of -inf, as it does in torch.
    if (overflowing(piece, tensor.dtype) != dtypes.LIMITS[piece.dtype.name].min).any():
        raise OptgraphError(f"{tensor.name!r} has values too large for {tensor.dtype}")
    with np.errstate(over="ignore"):
        return piece.astype(tensor.dtype)


def in_file_order(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors with the widest dtypes first, which keeps each of them aligned."""
    return sorted(tensors, key=lambda tensor: -np.dtype(tensor.dtype).itemsize)


def encode_header(tensors: list[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The bytes that precede the data, for tensors that follow each other in this order."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.size * np.dtype(tensor.dtype).itemsize
        entry = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        header[tensor.name] = entry
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise OSError(0, "its names and metadata exceed the 100 MB that safetensors allows")
    return struct.pack("<Q", len(text)) + text


def read_header(descriptor: int) -> tuple[dict[str, Any], dict[str, str], int]:
    """A file's entries, its metadata, and the offset of its data.

    Raises `ValueError` with the cause if the header is not valid.
    """
    size, start = os.fstat(descriptor).st_size, read_part(descriptor, 0, 9)
    if len(start) < 9 or start[8:] != b"{":
        raise ValueError("not a safetensors file, or truncated at its very start")
    length = struct.unpack("<Q", start[:8])[0]
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("truncated or damaged: its header is longer than the file")
    try:
        entries = json.loads(read_part(descriptor, 8, length).decode())
        metadata = entries.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("damaged: its header cannot be parsed") from None
    return entries, metadata, 8 + length


def locate(entries: Mapping[str, Any], start: int, file_size: int) -> dict[str, StoredTensor]:
    """The tensors that a header's entries describe.

    Raises `ValueError` with the cause unless they cover the file exactly.
    """
    tensors, end = {}, start
    try:
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            dtype = READABLE[entry["dtype"]]
            tensors[name] = tensor = StoredTensor(name, values.shape(entry["shape"]), dtype, end)
            if entry["data_offsets"] != [end - start, end - start + tensor.length]:
                raise ValueError
            end += tensor.length
    except (ValueError, LookupError, TypeError):
        raise ValueError("damaged: its header does not describe its tensors") from None
    if end != file_size:
        cause = "truncated" if end > file_size else "damaged"
        raise ValueError(f"{cause}: it has {file_size:,} bytes and should have {end:,}")
    return tensors


def pieces(array: Array, most_bytes: int = PIECE_BYTES) -> Iterator[Array]:
    """Small views that cover `array` in row-major order, whatever its strides."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.size == 0:
        return
    rows = most_bytes // (array.nbytes // len(array))
    for first in range(0, len(array), max(rows, 1)):
        if rows:
            yield array[first : first + rows]
        else:  # One row alone is too large.
            yield from pieces(array[first], most_bytes)


def raw(piece: Array) -> Array:
    """The row-major bytes of a piece: a view of them if it is contiguous."""
    return np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
