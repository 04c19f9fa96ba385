"""A step graph with smaller tensors, and with the work for only some of them."""

import math
from collections.abc import Iterable, Mapping

import onnx

from optgraph.format.contract import NEXT, Role, is_tensor, matrices_in, owner_of, role_of
from optgraph.format.plan import CHUNK, CPU_TILE
from optgraph.format.spec import Parameter, Tensor
from optgraph.verify.graphs.interface import owner_and_slot, resized

# Each ends in a tail, and the first has more than one chunk.
_SIZES = (CHUNK + 37, 53)
_SHORTEST = 3


def small_shapes(kinds: Iterable[list[Tensor]]) -> dict[str, tuple[int, ...]]:
    """The largest and the last tensor of each kind, each cut down. The others get no elements."""
    shapes: dict[str, tuple[int, ...]] = {}
    for tensors in kinds:
        shapes |= {tensor.name: (0,) * max(len(tensor.shape), 1) for tensor in tensors}
        largest = max(tensors, key=lambda tensor: tensor.size)
        for tensor, size in reversed(list(zip((largest, tensors[-1]), _SIZES, strict=True))):
            cut = (*[1] * (len(tensor.shape) - 1), size)
            if isinstance(tensor, Parameter) and tensor.matrices:
                cut = _cut_matrices(tensor.shape, tensor.matrices.batch_axes, size > CHUNK)
            shapes[tensor.name] = tensor.shape if tensor.size <= size else cut
    return shapes


def proportional_shapes(kinds: Iterable[list[Tensor]]) -> dict[str, tuple[int, ...]]:
    """Each kind's most upright and flattest matrices, in their proportions. The rest are empty."""
    shapes: dict[str, tuple[int, ...]] = {}
    for tensors in kinds:
        shapes |= {tensor.name: (0,) * max(len(tensor.shape), 1) for tensor in tensors}
        matrices = [x for x in tensors if isinstance(x, Parameter) and x.matrices and x.size]
        for tensor in (pick(matrices, key=_aspect) for pick in (min, max) if matrices):
            shapes[tensor.name] = in_proportion(tensor.shape, CHUNK)
    return shapes


def _aspect(parameter: Parameter) -> float:
    assert parameter.matrices
    *_, rows, columns = parameter.matrices.seen(parameter.shape)
    return rows / columns


def _cut_matrices(shape: tuple[int, ...], batch_axes: int, is_large: bool) -> tuple[int, ...]:
    """A large one has more than one tile each way, and each ends in a tail."""
    side = CPU_TILE + 5 if is_large else 7
    limits = [*[2] * batch_axes, side, side + 14, *[2] * len(shape)]
    return tuple(map(min, shape, limits))


def in_proportion(shape: tuple[int, ...], elements: int) -> tuple[int, ...]:
    """Of about this size, with the ratios of its long axes. Unequal lengths stay unequal."""
    if math.prod(shape) <= elements:
        return shape
    long_axes = sum(n > _SHORTEST for n in shape)
    factor = (math.prod(shape) / elements) ** (1 / max(long_axes, 1))
    lengths, last = {}, 0
    for n in sorted(set(shape)):
        last = lengths[n] = min(n, max(round(n / factor), _SHORTEST, last + 1))
    return tuple(map(lengths.__getitem__, shape))


def shrink(
    model: onnx.ModelProto,
    real: Mapping[str, tuple[int, ...]],
    shapes: Mapping[str, tuple[int, ...]],
) -> onnx.ModelProto:
    """A copy in which each tensor has its new shape. Those with no elements have no outputs."""
    small = onnx.ModelProto()
    small.CopyFrom(model)
    graph = small.graph
    del graph.value_info[:]

    def owner(name: str) -> str | None:
        return owner_and_slot(name)[0]

    matrices = matrices_in({entry.key: entry.value for entry in model.metadata_props})
    for value in (*graph.input, *graph.output):
        if owner(value.name) is not None and is_tensor(name := value.name.removeprefix(NEXT)):
            dims = value.type.tensor_type.shape.dim
            old = tuple(dim.dim_param or dim.dim_value for dim in dims)
            del dims[:]
            for length in resized(name, old, real, shapes, matrices):
                dims.add(**{"dim_param" if isinstance(length, str) else "dim_value": length})
    for tensor in graph.initializer:
        if role_of(tensor.name) is Role.STAT:
            tensor.dims[1:] = shapes[owner_of(tensor.name)]

    outputs = [x for x in graph.output if (name := owner(x.name)) is None or 0 not in shapes[name]]
    needed, nodes = {value.name for value in outputs}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(node.input)
    # A subgraph reads values without naming them as inputs.
    if not any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
        for field, kept in ((graph.node, nodes[::-1]), (graph.output, outputs)):
            del field[:]
            field.extend(kept)
    return small
