"""onnxruntime-training's checkpoint file: a FlatBuffer with the identifier ODTC.

Its own bindings ship only in its wheel, so the few tables are read here by their field numbers.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table
from onnx import helper

from optgraph.base.dtypes import Array, is_narrow
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.files import writing

IDENTIFIER = b"ODTC"
# Past this a FlatBuffer cannot grow, and the tensors go to a second file.
MOST_INLINE_BYTES = 1800 << 20
_VERSION = 2
_GROUP = "group0"
_PROPERTY_TYPES = (int, float, str)


@dataclass
class StockState:
    """The state of onnxruntime's own optimizer."""

    step: int
    lr: float
    # For each parameter, `momentum0` and `momentum1`.
    moments: dict[str, dict[str, Array]]


@dataclass
class Checkpoint:
    trainable: dict[str, Array]
    frozen: dict[str, Array] = field(default_factory=dict)
    optimizer: StockState | None = None
    properties: dict[str, Any] = field(default_factory=dict)


class _Table:
    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._table = data, Table(data, position)

    def _at(self, number: int) -> int:
        return int(self._table.Offset(4 + 2 * number))

    def number(self, number: int, kind: Any, default: Any = 0) -> Any:
        return self._table.GetSlot(4 + 2 * number, default, kind)

    def text(self, number: int) -> str:
        return str(self._table.String(self._table.Pos + self._at(number)).decode())

    def child(self, number: int) -> "_Table | None":
        at = self._at(number)
        return _Table(self._data, self._table.Indirect(self._table.Pos + at)) if at else None

    def children(self, number: int) -> Iterator["_Table"]:
        for index in range(self._table.VectorLen(at) if (at := self._at(number)) else 0):
            yield _Table(self._data, self._table.Indirect(self._table.Vector(at) + 4 * index))

    def array(self, number: int, dtype: Any) -> Array:
        if not (at := self._at(number)):
            return np.zeros(0, dtype)
        return np.frombuffer(self._data, dtype, self._table.VectorLen(at), self._table.Vector(at))


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        data = path.read_bytes()
        if data[4:8] != IDENTIFIER:
            raise OptgraphError(f"{path}: not a checkpoint of onnxruntime-training")
        return _parse(path, _Table(data, struct.unpack_from("<I", data)[0]))
    except OSError as error:
        raise OptgraphError(f"{error.filename}: cannot read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise OptgraphError(f"{path}: the checkpoint is truncated or damaged") from None


def _parse(path: Path, root: _Table) -> Checkpoint:
    if (version := root.number(0, number_types.Int32Flags)) > _VERSION:
        raise OptgraphError(f"{path}: has version {version}, and only {_VERSION} is known")
    module = root.child(1)
    if module is None or module.number(2, number_types.BoolFlags, False):
        raise OptgraphError(f"{path}: is a nominal checkpoint, which holds no weights")
    has_second_file = module.number(3, number_types.BoolFlags, False)
    external = np.fromfile(_beside(path), np.uint8) if has_second_file else np.zeros(0, np.uint8)

    def tensors(table: _Table, number: int) -> dict[str, Array]:
        found = {}
        for tensor in table.children(number):
            shape = tensor.array(2, np.int64).tolist()
            dtype = helper.tensor_dtype_to_np_dtype(tensor.number(3, number_types.Int32Flags))
            start, length = tensor.number(6, number_types.Int64Flags, -1), int(np.prod(shape))
            raw = (
                tensor.array(4, np.uint8)
                if start < 0
                else external[start:][: length * dtype.itemsize]
            )
            found[tensor.text(0)] = raw.view(dtype).reshape(shape)
        return found

    checkpoint = Checkpoint(tensors(module, 0), tensors(module, 1))
    for group in root.children(2):
        checkpoint.optimizer = StockState(
            group.number(1, number_types.Int64Flags),
            group.number(2, number_types.Float32Flags),
            {state.text(0): tensors(state, 1) for state in group.children(3)},
        )
    if bag := root.child(3):
        for number, kind in enumerate((number_types.Int64Flags, number_types.Float32Flags, None)):
            for entry in bag.children(number):
                value = _PROPERTY_TYPES[number](entry.number(1, kind) if kind else entry.text(1))
                checkpoint.properties[entry.text(0)] = value
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    moments = checkpoint.optimizer.moments.values() if checkpoint.optimizer else ()
    tensors = [x for d in (checkpoint.trainable, checkpoint.frozen, *moments) for x in d.items()]
    if narrow := [name for name, x in tensors if is_narrow(x.dtype.name)]:
        raise OptgraphError(
            f"onnxruntime cannot load 16-bit floats from a checkpoint, and so not {listing(narrow)}"
        )
    size = sum(x.nbytes for _, x in tensors)
    if size <= MOST_INLINE_BYTES:
        data = _Writer(size, None).finish(checkpoint)
    else:
        with writing(_beside(path)) as second:
            data = _Writer(0, second).finish(checkpoint)
    with writing(path) as file:
        file.write(data)


class _Writer:
    def __init__(self, size: int, external: Any) -> None:
        self._builder, self._external = flatbuffers.Builder(size + (1 << 20)), external

    def finish(self, checkpoint: Checkpoint) -> bytes:
        b, groups = self._builder, []
        if state := checkpoint.optimizer:
            states = [
                self._table(b.CreateString(n), self._tensors(x)) for n, x in state.moments.items()
            ]
            numbers = (b.PrependInt64Slot, state.step), (b.PrependFloat32Slot, state.lr)
            groups.append(self._table(b.CreateString(_GROUP), *numbers, self._vector(states)))
        module = self._table(
            self._tensors(checkpoint.trainable),
            self._tensors(checkpoint.frozen),
            None,
            (b.PrependBoolSlot, self._external is not None),
        )
        bags = [
            self._vector(
                [
                    self._table(b.CreateString(key), (add, value) if add else b.CreateString(value))
                    for key, value in checkpoint.properties.items()
                    if type(value) is kind
                ]
            )
            for kind, add in zip(
                _PROPERTY_TYPES, (b.PrependInt64Slot, b.PrependFloat32Slot, None), strict=True
            )
        ]
        version = (b.PrependInt32Slot, _VERSION)
        b.Finish(self._table(version, module, self._vector(groups), self._table(*bags)), IDENTIFIER)
        return bytes(b.Output())

    def _table(self, *fields: int | tuple[Callable[..., None], Any] | None) -> int:
        """Each field is the offset of an object, or a number with the method that adds it."""
        self._builder.StartObject(len(fields))
        for number, value in enumerate(fields):
            if isinstance(value, tuple):
                value[0](number, value[1], None)
            elif value is not None:
                self._builder.PrependUOffsetTRelativeSlot(number, value, 0)
        return int(self._builder.EndObject())

    def _vector(self, offsets: list[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _tensors(self, arrays: Mapping[str, Array]) -> int:
        b, tensors = self._builder, []
        for name, array in arrays.items():
            raw, start = None, None
            if self._external:
                self._external.write(bytes(-self._external.tell() % 8))
                start = (b.PrependInt64Slot, self._external.tell())
                self._external.write(array.tobytes())
            else:
                raw = b.CreateByteVector(array.tobytes())
            shape = b.CreateNumpyVector(np.array(array.shape, np.int64))
            dtype = (b.PrependInt32Slot, helper.np_dtype_to_tensor_dtype(array.dtype))
            texts = b.CreateString(name), b.CreateString("")
            tensors.append(self._table(*texts, shape, dtype, raw, None, start))
        return self._vector(tensors)
