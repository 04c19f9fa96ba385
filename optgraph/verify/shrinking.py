"""A step graph with smaller tensors, and with the work for only some of them."""

from collections.abc import Iterable, Mapping

import onnx

from optgraph.format.contract import NEXT, Role, is_scales, owner_of, role_of
from optgraph.format.plan import CHUNK
from optgraph.format.spec import Tensor, scales_shape
from optgraph.verify.interface import owner_and_slot

# Each ends in a tail, and the first has more than one chunk.
_SIZES = (CHUNK + 37, 53)


def small_shapes(kinds: Iterable[list[Tensor]]) -> dict[str, tuple[int, ...]]:
    """The largest and the last tensor of each kind, each cut down. The others get no elements."""
    shapes: dict[str, tuple[int, ...]] = {}
    for tensors in kinds:
        shapes |= {tensor.name: (0,) * max(len(tensor.shape), 1) for tensor in tensors}
        largest = max(tensors, key=lambda tensor: tensor.size)
        for tensor, size in reversed(list(zip((largest, tensors[-1]), _SIZES, strict=True))):
            cut = (*[1] * (len(tensor.shape) - 1), size)
            shapes[tensor.name] = tensor.shape if tensor.size <= size else cut
    return shapes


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

    for value in (*graph.input, *graph.output):
        if (name := owner(value.name)) is not None:
            dims = value.type.tensor_type.shape.dim
            old, new = real[name], shapes[name]
            if is_scales(value.name.removeprefix(NEXT)):
                old, new = scales_shape(old), scales_shape(new)
            del dims[len(dims) - len(old) :]
            dims.extend(onnx.TensorShapeProto.Dimension(dim_value=n) for n in new)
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
