"""Read burn's Adam and AdamW files: NamedMpk up to burn 0.21, and burnpack after it."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cbor2
import msgpack
import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.convert.adam_state import AdamState, Moments
from optgraph.format import values
from optgraph.format.spec import DEFAULT_GROUP, Group

BURNPACK_MAGIC = b"NRUB"
_SLOTS = {"moment_1": "m", "moment_2": "v", "max_moment_2": "vmax"}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, struct.error, RecursionError)


def read_burnpack(path: Path) -> AdamState:
    """The state in a burnpack file: a header of CBOR, and then the data, aligned to 256."""
    data = path.read_bytes()
    try:
        version, length = struct.unpack_from("<HI", data, len(BURNPACK_MAGIC))
        if version != 1:
            raise OptgraphError(f"{path}: is burnpack version {version}; only 1 is known")
        header = cbor2.loads(data[10 : 10 + length])
        body = memoryview(data)[-(-(10 + length) // 256) * 256 :]
        slots: dict[str, dict[str, Array]] = {}
        for key, entry in header["tensors"].items():
            identifier, _, field = key.partition(".momentum.")
            start, end = entry["data_offsets"]
            slots.setdefault(identifier, {})[_SLOTS[field]] = _array(entry, body[start:end])
        tensors = {
            header["metadata"][identifier]: _moments(
                header["scalars"][f"{identifier}.momentum.time"]["UInt"], arrays
            )
            for identifier, arrays in slots.items()
        }
        return _state(path, tensors)
    except (*_MALFORMED, cbor2.CBORError):
        raise OptgraphError(f"{path}: not a whole burnpack file of Adam or AdamW") from None


def read_named_mpk(path: Path, model: Path | None) -> AdamState:
    """The state in a NamedMpk file. The file of its `model` has the parameters' names."""
    item, metadata = _unpacked(path)
    try:
        by_identifier = {}
        for identifier, versions in item.items():
            (adaptor,) = versions["V1"].values()
            fields = adaptor["momentum"]
            entries = {slot: fields.get(field) for field, slot in _SLOTS.items()}
            arrays = {slot: _mpk_array(x, metadata) for slot, x in entries.items() if x}
            by_identifier[identifier] = _moments(fields["time"], arrays)
    except _MALFORMED:
        raise OptgraphError(
            f"{path}: {_maker(metadata)}, but not one of Adam or AdamW in a layout that is known"
        ) from None
    if model is None:
        raise OptgraphError(
            f"{path}: names its parameters by id; give the model's file with --model"
        )
    item, metadata = _unpacked(model)
    try:
        names = dict(_identifiers(item, ()))
        if unnamed := [identifier for identifier in by_identifier if identifier not in names]:
            raise OptgraphError(f"{model}: has no parameter with the id {listing(unnamed)}")
        return _state(path, {names[identifier]: x for identifier, x in by_identifier.items()})
    except _MALFORMED:
        raise OptgraphError(f"{model}: {_maker(metadata)}, but not one of a model") from None


def _maker(metadata: dict[str, Any]) -> str:
    version = metadata.get("version")
    return f"is a record of burn {version}" if version else "is a record of burn"


def _unpacked(path: Path) -> tuple[Any, dict[str, Any]]:
    """The item and the metadata in a NamedMpk file, which may be compressed."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        content = msgpack.unpackb(data, strict_map_key=False)
        return content["item"], dict(content.get("metadata", {}))
    except (*_MALFORMED, msgpack.UnpackException, gzip.BadGzipFile, EOFError, zlib.error):
        raise OptgraphError(f"{path}: not a whole NamedMpk file of burn") from None


def _identifiers(module: object, path: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    """The id and the dotted name of each parameter in a saved module."""
    if isinstance(module, dict) and module.keys() == {"id", "param"}:
        yield module["id"], ".".join(path)
    elif isinstance(module, dict | list):
        for key, child in module.items() if isinstance(module, dict) else enumerate(module):
            yield from _identifiers(child, (*path, str(key)))


def _mpk_array(entry: Any, metadata: dict[str, Any]) -> Array:
    """A tensor of a NamedMpk file.

    Before burn 0.14 it was a list of numbers, or of the bits of 16-bit ones.
    """
    if "value" not in entry:
        return _array(entry, bytes(entry["bytes"]))
    # The metadata names the Rust type of the floats.
    dtype = dtypes.FLOATS[values.dtype(metadata["float"].rpartition("::")[2])]
    numbers = np.array(entry["value"])
    if dtype.itemsize == 2 and numbers.dtype.kind == "i":
        numbers = numbers.astype(np.uint16).view(dtype)
    elif numbers.dtype.kind != "f":
        raise ValueError("not numbers")
    return numbers.astype(dtype).reshape(values.shape(entry["shape"]))


def _array(entry: Any, data: bytes | memoryview) -> Array:
    dtype = dtypes.FLOATS[dtypes.SAFETENSORS[entry["dtype"]]]
    return np.frombuffer(data, dtype).reshape(values.shape(entry["shape"]))


def _moments(time: object, slots: dict[str, Array]) -> Moments:
    if len({array.shape for array in (slots["m"], slots["v"], *slots.values())}) > 1:
        raise ValueError("the moments differ in shape")
    return Moments(int(values.COUNT(time)), slots)


def _state(path: Path, tensors: dict[str, Moments]) -> AdamState:
    if not tensors:
        raise OptgraphError(f"{path}: holds no optimizer state")
    if any(moments.slots["v"].dtype == np.float16 for moments in tensors.values()):
        warn(
            f"{path}: its moments are float16, in which a v below 3e-8 has become 0; "
            "the first steps may be too large"
        )
    # burn keeps its hyperparameters in the program, not in the file.
    named = {values.name(name): moments for name, moments in tensors.items()}
    return AdamState(named, (Group(DEFAULT_GROUP, None, {}),))
