"""Questions that several passes ask of a graph."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy.typing as npt
import onnx_ir as ir

IsTensor: TypeAlias = Callable[[str], bool]

ELEMENTWISE = frozenset(
    {"Abs", "Add", "And", "Cast", "Div", "Equal", "Greater", "GreaterOrEqual", "Identity"}
    | {"Less", "LessOrEqual", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Sin", "Sqrt"}
    | {"Exp", "Floor", "Log", "Sigmoid", "Sub", "Tanh", "Where"}
)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def constant_value(value: ir.Value) -> npt.NDArray[Any] | None:
    """What `value` always is. An input's default is not constant: a caller may replace it."""
    node = value.producer()
    if node is None:
        if value.const_value is None or value.is_graph_input():
            return None
        return value.const_value.numpy()
    if is_op(node, "Constant") and "value" in node.attributes:
        return node.attributes["value"].as_tensor().numpy()
    return None


def bodies(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and the body of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


class Tensors:
    """Which values have an entry for each element of a tensor of the model.

    Shapes cannot tell, since a parameter may itself be a scalar; the flow of data does.
    """

    def __init__(self, model: ir.Model, is_tensor: IsTensor) -> None:
        self._functions = model.functions
        self._results: dict[Hashable, list[bool]] = {}
        roots = (value for value in model.graph.inputs if is_tensor(value.name or ""))
        self.values = self.spread(model.graph, roots)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value in self.values

    def spread(self, graph: ir.Graph, roots: Iterable[ir.Value]) -> set[ir.Value]:
        """`roots`, and the values of `graph` that are tensors if those are."""
        values = set(roots)
        for node in graph:
            taken = tuple(value in values for value in node.inputs)
            if any(taken):
                made = self._made(node, taken)
                values.update(v for v, is_made in zip(node.outputs, made, strict=True) if is_made)
        return values

    def _made(self, node: ir.Node, taken: tuple[bool, ...]) -> list[bool]:
        """Which outputs of a node are tensors, given which of its inputs are."""
        function = self._functions.get(node.op_identifier())
        if function is None:
            collapses = is_op(node, "Shape", "Size") or (
                is_op(node, "ReduceSum") and len(taken) == 1
            )
            return [not collapses] * len(node.outputs)
        key = (node.op_identifier(), taken)
        if key not in self._results:
            roots = (v for v, is_taken in zip(function.inputs, taken, strict=True) if is_taken)
            inner = self.spread(function.graph, roots)
            self._results[key] = [value in inner for value in function.outputs]
        return self._results[key]


def downstream(graph: ir.Graph, work: set[ir.Node]) -> set[ir.Node]:
    """The other nodes that cannot run until some of `work` has."""
    waiting: set[ir.Node] = set()
    for node in graph:
        sources = (value.producer() for value in inputs_of(node))
        if node not in work and any(source in work or source in waiting for source in sources):
            waiting.add(node)
    return waiting


def upstream(graph: ir.Graph, nodes: set[ir.Node]) -> set[ir.Node]:
    """All that must run before some of `nodes` can."""
    needed: set[ir.Node] = set()
    for node in reversed(graph):
        if node in nodes or node in needed:
            needed.update(filter(None, (value.producer() for value in inputs_of(node))))
    return needed


def closing_work(graph: ir.Graph, tensors: Tensors) -> set[ir.Node]:
    """The nodes that depend on work that makes tensors, and that no such work depends on."""
    workers = {node for node in graph if any(value in tensors for value in node.outputs)}
    return downstream(graph, workers) - upstream(graph, workers)


def operation(node: ir.Node) -> Hashable:
    """A key that is equal for nodes with the same operator and attributes."""
    attributes = tuple(sorted(map(_attribute_key, node.attributes.values())))
    return node.op_identifier(), attributes, len(node.outputs)


def wiring(nodes: Iterable[ir.Node], numbers: dict[ir.Value | None, int]) -> Hashable:
    """A key that is equal for nodes that do the same, whatever their names. Extends `numbers`."""
    key = []
    for node in nodes:
        operands = tuple(numbers.setdefault(value, len(numbers)) for value in node.inputs)
        key.append((operation(node), operands))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return tuple(key)


def _attribute_key(attribute: ir.Attr) -> tuple[str, str]:
    if attribute.type != ir.AttributeType.TENSOR:
        return attribute.name, repr(attribute.value)
    tensor = attribute.as_tensor()
    return attribute.name, repr((tensor.dtype, tuple(tensor.shape), tensor.tobytes()))
