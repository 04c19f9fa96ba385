"""Make a copy of a step graph with smaller tensors, and with the work for only some of them."""

import math
from collections.abc import Iterable, Mapping

import onnx

from optgraph.format.contract import NEXT, Role, is_tensor, matrices_in, owner_of, role_of
from optgraph.format.plan import CHUNK, CPU_TILE
from optgraph.format.spec import Parameter, Tensor
from optgraph.verify.graphs.interface import owner_and_slot, resized

# Neither size is a whole number of vectors, and the first is more than one task.
_SIZES = (CHUNK + 37, 53)
_SHORTEST = 3


def small_shapes(kinds: Iterable[list[Tensor]]) -> dict[str, tuple[int, ...]]:
    """Small shapes for the largest and the last tensor of each kind. The others become empty."""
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
    """Small shapes, in proportion, for the tallest and the widest matrix of each kind.

    The other tensors become empty.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for tensors in kinds:
        shapes |= {tensor.name: (0,) * max(len(tensor.shape), 1) for tensor in tensors}
        matrices = [x for x in tensors if isinstance(x, Parameter) and x.matrices and x.size]
        if matrices:
            for tensor in (min(matrices, key=_aspect), max(matrices, key=_aspect)):
                shapes[tensor.name] = in_proportion(tensor.shape, CHUNK)
    return shapes


def _aspect(parameter: Parameter) -> float:
    assert parameter.matrices
    *_, rows, columns = parameter.matrices.seen(parameter.shape)
    return rows / columns


def _cut_matrices(shape: tuple[int, ...], batch_axes: int, is_large: bool) -> tuple[int, ...]:
    """A small shape for a matrix. A large one keeps a whole tile and a part of one each way."""
    side = CPU_TILE + 5 if is_large else 7
    limits = [*[2] * batch_axes, side, side + 14, *[2] * len(shape)]
    return tuple(map(min, shape, limits))


def in_proportion(shape: tuple[int, ...], elements: int) -> tuple[int, ...]:
    """A shape of about this many elements, in which the long axes keep their ratios.

    Unequal lengths stay unequal.
    """
    if math.prod(shape) <= elements:
        return shape
    long_axes = sum(n > _SHORTEST for n in shape)
    factor = (math.prod(shape) / elements) ** (1 / max(long_axes, 1))
    lengths, last = {}, 0
    for n in sorted(set(shape)):
        last = lengths[n] = min(n, max(round(n / factor), _SHORTEST, last + 1))
    return tuple(lengths[n] for n in shape)


def shrink(
    model: onnx.ModelProto,
    real: Mapping[str, tuple[int, ...]],
    shapes: Mapping[str, tuple[int, ...]],
) -> onnx.ModelProto:
    """A copy of the graph with `shapes` in the place of `real`. Empty tensors get no outputs."""
    small = onnx.ModelProto()
    small.CopyFrom(model)
    graph = small.graph
    del graph.value_info[:]

    def is_empty(name: str) -> bool:
        owner, _ = owner_and_slot(name)
        return owner is not None and 0 in shapes[owner]

    matrices = matrices_in({entry.key: entry.value for entry in model.metadata_props})
    for value in (*graph.input, *graph.output):
        name = value.name.removeprefix(NEXT)
        if is_tensor(name):
            dims = value.type.tensor_type.shape.dim
            old = tuple(dim.dim_param or dim.dim_value for dim in dims)
            del dims[:]
            for length in resized(name, old, real, shapes, matrices):
                dims.add(**{"dim_param" if isinstance(length, str) else "dim_value": length})
    for tensor in graph.initializer:
        if role_of(tensor.name) is Role.STAT:
            tensor.dims[1:] = shapes[owner_of(tensor.name)]

    outputs = [value for value in graph.output if not is_empty(value.name)]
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
