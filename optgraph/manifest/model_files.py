"""Names, shapes and dtypes from a model file, without reading its weights."""

import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing
from optgraph.format import limits
from optgraph.format.folder import GRAPH

DEFAULT_MOMENTUM = 0.1
VARIANCE_NAMES = ("running_var", "moving_variance")
_STATISTIC_NAMES = ("running_mean", "moving_mean", *VARIANCE_NAMES)


@dataclass(frozen=True)
class StoredTensor:
    """What a model file says about one tensor."""

    shape: tuple[int, ...]
    dtype: str
    # Only a BatchNorm statistic has a momentum.
    momentum: float | None = None
    is_variance: bool = False

    @property
    def is_integer(self) -> bool:
        """Whether it holds integers, or anything else that is not a floating-point number."""
        return self.dtype.lower().startswith(("i", "u", "bool", "string"))


class _AbsentError(OptgraphError):
    """The weights are not there, or something else is, such as a pointer of Git LFS."""


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """The floating-point tensors of a model file. Their dtypes may be ones we cannot train."""
    try:
        return {name: tensor for name, tensor in read_all(path).items() if not tensor.is_integer}
    except _AbsentError as error:
        raise OptgraphError(
            f"{error}. To do without the weights, run `optgraph init MODEL --shapes` where they "
            "are, and put the tensors that it lists in the place of `model`"
        ) from None


def model_files_in(folder: Path) -> list[Path]:
    """The model files in a folder, in the first form that it has.

    An index stands for its shards.
    """
    forms = ("*.safetensors.index.json", "*.safetensors", "*.onnx")
    found = next(filter(None, (sorted(folder.glob(form)) for form in forms)), [])
    # transformers' own name wins, since an adapter or a second copy may lie beside that file.
    usual = [x for x in found if x.name.startswith(("model.safetensors", "model.onnx"))]
    return usual or found


def model_file(path: Path) -> Path:
    """`path` itself, or the one model in it if it is a folder."""
    found = model_files_in(path) if path.is_dir() else [path]
    if not found:
        raise OptgraphError(
            f"{path}: holds no .safetensors or .onnx file; name a folder that does, or save the "
            "model in one of these forms"
        )
    if len(found) > 1:
        names = listing([x.name for x in found])
        raise OptgraphError(f"{path}: holds several models, {names}; name one of them")
    return found[0]


def not_a_manifest(model: Path) -> OptgraphError:
    """The error for a model that was given in the place of a manifest."""
    return OptgraphError(f"{model}: is a model, not a manifest; `optgraph init {model}` writes one")


def refuse_model_folder(path: Path) -> None:
    """Raise `not_a_manifest` if `path` is a model's folder, and not a compiled one."""
    if path.is_dir() and not (path / GRAPH).exists() and model_files_in(path):
        raise not_a_manifest(path)


def read_all(path: Path) -> dict[str, StoredTensor]:
    """All the tensors of a model file, integer ones too."""
    readers = {".safetensors": _read_safetensors, ".json": _read_shards, ".onnx": _read_onnx}
    try:
        if path.is_dir():
            found = listing([x.name for x in model_files_in(path)])
            hint = f", such as {found}" if found else ""
            raise OptgraphError(f"{path}: is a folder; name the model file inside it{hint}")
        if path.suffix.lower() not in readers:
            raise OptgraphError(
                f"{path}: expected a .safetensors, its index.json, or an .onnx file"
            )
        if path.stat().st_size == 0:
            raise OptgraphError(f"{path}: the model file is empty")
        return readers[path.suffix.lower()](path)
    except OSError as error:
        raise _AbsentError(f"{path}: cannot read the model: {error.strerror or error}") from None


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    try:
        with safe_open(path, framework="numpy") as file:
            for name in sorted(file.keys()):
                view = file.get_slice(name)
                code = view.get_dtype()
                tensors[name] = StoredTensor(
                    tuple(view.get_shape()),
                    dtypes.SAFETENSORS.get(code, code),
                    DEFAULT_MOMENTUM if name.endswith(_STATISTIC_NAMES) else None,
                    name.endswith(VARIANCE_NAMES),
                )
    except SafetensorError as error:
        raise _AbsentError(f"{path}: not a whole safetensors file ({error})") from None
    return tensors


def _read_shards(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a sharded safetensors model, from its index."""
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        shards = {name: path.parent / name for name in weight_map.values()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OptgraphError(f"{path}: not a safetensors index: it has no weight_map") from None
    if len(weight_map) > limits.MAX_TENSORS:
        raise OptgraphError(f"{path}: {limits.TOO_MANY_TENSORS}")
    tensors: dict[str, StoredTensor] = {}
    for shard_name, shard in shards.items():
        if shard.suffix != ".safetensors":
            raise OptgraphError(f"{path}: the shard {shard_name!r} is not a .safetensors file")
        tensors |= {
            name: tensor
            for name, tensor in read_all(shard).items()
            if weight_map.get(name) == shard_name
        }
    if absent := [name for name in weight_map if name not in tensors]:
        raise OptgraphError(f"{path}: lists {listing(absent)}, which the shards do not hold")
    return dict(sorted(tensors.items()))


def _read_onnx(path: Path) -> dict[str, StoredTensor]:
    """The initializers of an ONNX model, with the momentum of each BatchNorm statistic.

    `onnx.load` would read the embedded weights, so this steps over them in the protobuf encoding.
    """
    import onnx
    from google.protobuf.message import DecodeError

    model, graph, tensor, node = onnx.ModelProto, onnx.GraphProto, onnx.TensorProto, onnx.NodeProto
    described = (tensor.DIMS_FIELD_NUMBER, tensor.DATA_TYPE_FIELD_NUMBER, tensor.NAME_FIELD_NUMBER)
    initializers = []
    statistics: dict[str, tuple[float, bool]] = {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            top = _fields(data, slice(0, len(data)))
            (body,) = (field.value for field in top if field.number == model.GRAPH_FIELD_NUMBER)
            for field in _fields(data, body):
                if field.number == graph.INITIALIZER_FIELD_NUMBER:
                    parts = (
                        part for part in _fields(data, field.value) if part.number in described
                    )
                    initializers.append(tensor.FromString(b"".join(data[p.whole] for p in parts)))
                elif field.number == graph.NODE_FIELD_NUMBER and any(
                    part.number == node.OP_TYPE_FIELD_NUMBER
                    and data[part.value] == b"BatchNormalization"
                    for part in _fields(data, field.value)
                ):
                    norm = node.FromString(data[field.value])
                    kept = next((a.f for a in norm.attribute if a.name == "momentum"), 0.9)
                    # ONNX's momentum weighs the old value, and is stored as a float32.
                    momentum = round(1 - kept, 7)
                    statistics |= {
                        norm.input[3]: (momentum, False),
                        norm.input[4]: (momentum, True),
                    }
            types = [tensor.DataType.Name(stored.data_type) for stored in initializers]
        except (ValueError, IndexError, DecodeError):
            raise _AbsentError(f"{path}: not a whole ONNX model") from None
    names = {"FLOAT": "float32", "DOUBLE": "float64"}
    return {
        stored.name: StoredTensor(
            tuple(stored.dims), names.get(kind, kind.lower()), *statistics.get(stored.name, ())
        )
        for stored, kind in zip(initializers, types, strict=True)
    }


@dataclass(frozen=True)
class _Field:
    """Where a field of a protobuf message lies: `whole` with its tag, and its `value` alone."""

    number: int
    whole: slice
    value: slice


def _fields(data: mmap.mmap, message: slice) -> Iterator[_Field]:
    """The fields of the protobuf message in this range of the file."""
    position = message.start
    while position < message.stop:
        tag, start = _varint(data, position)
        match tag & 7:
            case 0:
                _, end = _varint(data, start)
            case 1 | 5 as wire_type:
                end = start + (8 if wire_type == 1 else 4)
            case 2:
                length, start = _varint(data, start)
                end = start + length
            case _:
                raise ValueError("unknown wire type")
        if end > message.stop:
            raise ValueError("truncated")
        yield _Field(tag >> 3, slice(position, end), slice(start, end))
        position = end


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    """The protobuf integer at a position, and the position after it."""
    value = 0
    for offset in range(10):
        byte = data[position + offset]
        value |= (byte & 0x7F) << (7 * offset)
        if byte < 0x80:
            return value, position + offset + 1
    raise ValueError("overlong integer")
