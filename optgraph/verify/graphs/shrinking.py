"""Make a copy of a step graph with smaller tensors, and with the work for only some of them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx

from optgraph import optimizers
from optgraph.compiler.graph.rows import without_front
from optgraph.format.contract import NEXT, Role, is_tensor, matrices_in, owner_of, role_of
from optgraph.format.matrices import Matrices, Pieces
from optgraph.format.plan import CHUNK, CPU_TILE
from optgraph.format.spec import Parameter, Spec, Tensor
from optgraph.verify.graphs.interface import owner_and_slot, resized

# Neither size is a whole number of vectors, and the first is more than one task.
_SIZES = (CHUNK + 37, 53)
_SHORTEST = 3
# The limits on a matrix's rows, on its next axis and on the others. A large one keeps a whole tile
# and a part of one each way.
_LARGE, _SMALL, _TINY = (CPU_TILE + 5, CPU_TILE + 19, 2), (7, 21, 2), (7, 11, 1)


def small_shapes(
    kinds: Iterable[list[Tensor]], are_matrices_tiny: bool = False
) -> dict[str, tuple[int, ...]]:
    """Small shapes for the largest and the last tensor of each kind. The others become empty."""
    shapes: dict[str, tuple[int, ...]] = {}
    for tensors in kinds:
        shapes |= {tensor.name: (0,) * max(len(tensor.shape), 1) for tensor in tensors}
        largest = max(tensors, key=lambda tensor: tensor.size)
        for tensor, size in reversed(list(zip((largest, tensors[-1]), _SIZES, strict=True))):
            if isinstance(tensor, Parameter) and tensor.matrices and are_matrices_tiny:
                shapes[tensor.name] = _cut_matrices(tensor.shape, tensor.matrices, _TINY)
            elif tensor.size <= size:
                shapes[tensor.name] = tensor.shape
            elif isinstance(tensor, Parameter) and tensor.matrices:
                limits = _LARGE if size > CHUNK else _SMALL
                shapes[tensor.name] = _cut_matrices(tensor.shape, tensor.matrices, limits)
            elif isinstance(tensor, Parameter) and tensor.is_sparse:
                shapes[tensor.name] = cut_table(tensor, size)
            else:
                shapes[tensor.name] = (*[1] * (len(tensor.shape) - 1), size)
    return shapes


def cut_table(table: Parameter, elements: int) -> tuple[int, ...]:
    """The table's shape with fewer rows: about this many elements, but at least two rows."""
    rows = max(elements // max(table.row_length, 1), 2)
    return (min(rows, table.shape[0]), *table.shape[1:])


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
                cut = in_proportion(tensor.shape, CHUNK)
                shapes[tensor.name] = seen_alike(tensor.shape, cut, tensor.matrices)
    return shapes


def _aspect(parameter: Parameter) -> float:
    assert parameter.matrices
    *_, rows, columns = parameter.matrices.seen(parameter.shape)
    return rows / columns


def _cut_matrices(
    shape: tuple[int, ...], matrices: Matrices, limits: tuple[int, int, int]
) -> tuple[int, ...]:
    rows, columns, others = limits
    by_axis = [*[2] * matrices.batch_axes, rows, columns, *[others] * len(shape)]
    return seen_alike(shape, tuple(map(min, shape, by_axis)), matrices)


def seen_alike(
    shape: tuple[int, ...], cut: tuple[int, ...], matrices: Matrices | None
) -> tuple[int, ...]:
    """The shape nearest to `cut` that the graph of a tensor with `shape` can take.

    A tall matrix has a graph of its own, and the lengths of pieces are constants in theirs.
    """
    if matrices is None or 0 in cut:
        return cut
    if matrices.pieces:
        return shape
    if matrices.is_tall(cut) == matrices.is_tall(shape):
        return cut
    axis, columns = matrices.batch_axes, matrices.seen(cut)[-1]
    rows = columns + 1 if matrices.is_tall(shape) else columns
    return (*cut[:axis], rows, *cut[axis + 1 :])


def with_small_pieces(spec: Spec) -> Spec:
    """The step with each split tensor made small. Its lengths keep their order."""

    def small(parameter: Parameter) -> Parameter:
        rule = spec.groups[parameter.group].rule
        if not (rule and parameter.matrices and parameter.matrices.pieces):
            return parameter
        pieces = _small_pieces(parameter.matrices.pieces)
        return optimizers.of_rule(rule).with_pieces(rule, parameter, pieces)

    return replace(spec, parameters=tuple(map(small, spec.parameters)))


def _small_pieces(pieces: Pieces) -> Pieces:
    lengths = sorted({length for piece in pieces for length in piece})
    small = {length: min(length, 11 + 8 * place) for place, length in enumerate(lengths)}
    return tuple((small[rows], small[columns]) for rows, columns in pieces)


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
    small.CopyFrom(without_front(model))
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
