"""onnxruntime-training's checkpoint file: a FlatBuffer with the identifier ODTC.

Its own bindings ship only in its wheel, so the few tables are read here by their field numbers:

    checkpoint   0 version, 1 module, 2 optimizer groups, 3 properties
    module       0 trainable tensors, 1 frozen tensors, 2 is nominal, 3 has a second file
    tensor       0 name, 1 doc string, 2 shape, 3 dtype, 4 bytes, 5 strings, 6 offset in that file
    group        0 name, 1 step, 2 rate, 3 states, each with 0 a parameter's name and 1 its moments
    properties   0 whole numbers, 1 floats, 2 texts, each with 0 its name and 1 its value
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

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
# The fields of a table to write. Each is absent, the offset of an object, or a number with the
# builder's method that adds it.
_Field: TypeAlias = int | tuple[Callable[..., None], object] | None


@dataclass
class StockState:
    """The state of onnxruntime's own optimizer."""

    step: int
    lr: float
    # For each parameter, `momentum0` and `momentum1`.
    moments: dict[str, dict[str, Array]]


@dataclass
class Checkpoint:
    """All that a checkpoint file holds, with its tensors by name."""

    trainable: dict[str, Array]
    frozen: dict[str, Array] = field(default_factory=dict)
    optimizer: StockState | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)


class _Table:
    """Reads the fields of one table of a FlatBuffer, by their numbers."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._table = data, Table(data, position)

    def _at(self, number: int) -> int:
        """The field's offset in the table, or 0 if it is absent."""
        return int(self._table.Offset(4 + 2 * number))

    def number(self, number: int, kind: type, default: float = 0) -> Any:
        """An int, a float or a bool, as `kind` from `flatbuffers.number_types` says."""
        return self._table.GetSlot(4 + 2 * number, default, kind)

    def text(self, number: int) -> str:
        return str(self._table.String(self._table.Pos + self._at(number)).decode())

    def child(self, number: int) -> "_Table | None":
        at = self._at(number)
        return _Table(self._data, self._table.Indirect(self._table.Pos + at)) if at else None

    def children(self, number: int) -> Iterator["_Table"]:
        at = self._at(number)
        count = self._table.VectorLen(at) if at else 0
        for index in range(count):
            yield _Table(self._data, self._table.Indirect(self._table.Vector(at) + 4 * index))

    def array(self, number: int, dtype: type[np.generic]) -> Array:
        at = self._at(number)
        if not at:
            return np.zeros(0, dtype)
        return np.frombuffer(self._data, dtype, self._table.VectorLen(at), self._table.Vector(at))


def _second_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, and its second file if it has one."""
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
    external = (
        np.fromfile(_second_file(path), np.uint8) if has_second_file else np.zeros(0, np.uint8)
    )

    def tensors(table: _Table, number: int) -> dict[str, Array]:
        found = {}
        for tensor in table.children(number):
            shape = tensor.array(2, np.int64).tolist()
            dtype = helper.tensor_dtype_to_np_dtype(tensor.number(3, number_types.Int32Flags))
            start, length = tensor.number(6, number_types.Int64Flags, -1), int(np.prod(shape))
            if start < 0:
                raw = tensor.array(4, np.uint8)
            else:
                raw = external[start : start + length * dtype.itemsize]
            found[tensor.text(0)] = raw.view(dtype).reshape(shape)
        return found

    checkpoint = Checkpoint(tensors(module, 0), tensors(module, 1))
    for group in root.children(2):
        checkpoint.optimizer = StockState(
            group.number(1, number_types.Int64Flags),
            group.number(2, number_types.Float32Flags),
            {state.text(0): tensors(state, 1) for state in group.children(3)},
        )
    if properties := root.child(3):
        for entry in properties.children(0):
            checkpoint.properties[entry.text(0)] = int(entry.number(1, number_types.Int64Flags))
        for entry in properties.children(1):
            checkpoint.properties[entry.text(0)] = float(entry.number(1, number_types.Float32Flags))
        for entry in properties.children(2):
            checkpoint.properties[entry.text(0)] = entry.text(1)
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint, with its tensors in a second file if they are too large for one."""
    with contextlib.ExitStack() as moves:
        stage_checkpoint(path, checkpoint, moves)


def stage_checkpoint(path: Path, checkpoint: Checkpoint, moves: contextlib.ExitStack) -> None:
    """Write a checkpoint's files beside their places, into which they move when `moves` closes."""
    moments = checkpoint.optimizer.moments.values() if checkpoint.optimizer else ()
    tensors = [x for d in (checkpoint.trainable, checkpoint.frozen, *moments) for x in d.items()]
    if narrow := [name for name, x in tensors if is_narrow(x.dtype.name)]:
        raise OptgraphError(
            f"onnxruntime cannot load 16-bit floats from a checkpoint, and so not {listing(narrow)}"
        )
    size = sum(x.nbytes for _, x in tensors)
    file = moves.enter_context(writing(path))
    if size <= MOST_INLINE_BYTES:
        file.write(_Writer(size, None).finish(checkpoint))
    else:
        second = moves.enter_context(writing(_second_file(path)))
        file.write(_Writer(0, second).finish(checkpoint))
        second.flush()
    file.flush()


class _Writer:
    """Builds the FlatBuffer. Each private method adds an object to it and returns the offset."""

    def __init__(self, size: int, external: BinaryIO | None) -> None:
        """`size` counts the tensors' bytes that go inside. With `external`, they all go there."""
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
        bags = [self._properties(checkpoint.properties, kind) for kind in (int, float, str)]
        version = (b.PrependInt32Slot, _VERSION)
        b.Finish(self._table(version, module, self._vector(groups), self._table(*bags)), IDENTIFIER)
        return bytes(b.Output())

    def _properties(self, properties: Mapping[str, object], kind: type) -> int:
        """Add the list of those properties whose values have this type."""
        b, entries = self._builder, []
        add_number = b.PrependInt64Slot if kind is int else b.PrependFloat32Slot
        for key, value in properties.items():
            if type(value) is kind:
                name = b.CreateString(key)
                held: _Field = b.CreateString(value) if kind is str else (add_number, value)
                entries.append(self._table(name, held))
        return self._vector(entries)

    def _table(self, *fields: _Field) -> int:
        self._builder.StartObject(len(fields))
        for number, value in enumerate(fields):
            if isinstance(value, tuple):
                add, content = value
                add(number, content, None)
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
