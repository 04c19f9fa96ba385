"""A traced matrix rule, read back as linear algebra: its products, transposes and scalings."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from optgraph.format import matrices
from optgraph.format.matrices import COLUMNS, ONE, ROWS, Extent
from optgraph.language.linear_algebra import FUNCTIONS, result_extents
from optgraph.language.symbolic import Symbol, apply

_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Max", "Floor", "Where", "Identity", "Cast"),
    *("Sqrt", "Sin", "Exp", "Log", "Tanh", "Sigmoid", "And", "Or", "Not", *_COMPARISONS),
}


class Scaling(NamedTuple):
    """A matrix times, or divided by, one number. In a stack each matrix may have its own."""

    matrix: Symbol
    number: Symbol | float
    divides: bool = False

    def applied_to(self, x: Symbol) -> Symbol:
        return x / self.number if self.divides else self.number * x


class Trace:
    """The nodes that a rule's results need, and the symbol that each of them makes.

    A node of an unknown operator is left out, and so is all that comes of it, since their shapes
    are unknown. They still count as readers.
    """

    def __init__(
        self, results: Mapping[str, Symbol], arguments: Sequence[Symbol], is_tall: bool
    ) -> None:
        self.long_axis = ROWS if is_tall else COLUMNS
        self._graph, self._results, self._has_changed = arguments[0].graph, dict(results), False
        self._outputs = {*(x.value for x in results.values()), *self._graph.outputs}
        self._readers: dict[ir.Value | None, list[ir.Node]] = collections.defaultdict(list)
        live = []
        for node in reversed(self._graph):
            if any(x in self._outputs or x in self._readers for x in node.outputs):
                live.append(node)
                for value in node.inputs:
                    self._readers[value].append(node)

        self._symbols: dict[ir.Value | None, Symbol] = {x.value: x for x in arguments}
        # Operands come before their readers.
        self.nodes: list[ir.Node] = []
        for node in reversed(live):
            if not all(value in self._symbols for value in node.inputs):
                continue
            if node.op_type in FUNCTIONS:
                # Nothing rewrites a decomposition, but the products after it have known shapes.
                x = self.operands(node)[0]
                extents = result_extents(FUNCTIONS[node.op_type][0], extent_of(x))
                for value, extent in zip(node.outputs, extents, strict=True):
                    self._symbols[value] = replace(x, value=value, extent=extent)
            else:
                symbol = self._infer(node)
                if symbol is not None:
                    self._symbols[symbol.value] = symbol
                    self.nodes.append(node)
        self._known = set(self.nodes)

    def __contains__(self, node: ir.Node | None) -> bool:
        return node in self._known

    def operands(self, node: ir.Node) -> list[Symbol]:
        return [self._symbols[value] for value in node.inputs]

    def result(self, node: ir.Node) -> Symbol:
        return self._symbols[node.outputs[0]]

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """The nodes that read a value, once for each of their inputs that it is."""
        return self._readers[value]

    def is_output(self, value: ir.Value) -> bool:
        return value in self._outputs

    def scaling(self, node: ir.Node) -> Scaling | None:
        """What a node scales, and by how much, or None if it does something else."""
        if node.op_type == "Neg":
            return Scaling(self.operands(node)[0], -1.0)
        if node.op_type in ("Mul", "Div"):
            left, right = self.operands(node)
            if _is_one_number(right):
                return Scaling(left, right, divides=node.op_type == "Div")
            if _is_one_number(left) and node.op_type == "Mul":
                return Scaling(right, left)
        return None

    def replace(self, old: Symbol, new: Symbol) -> None:
        """Give `new` to every reader of `old`, which has the same value."""
        for node, place in list(old.value.uses()):
            node.replace_input_with(place, new.value)
        self._results = {k: new if x.value is old.value else x for k, x in self._results.items()}
        self._symbols[new.value], self._has_changed = new, True

    def redirect(self, node: ir.Node, new: Symbol) -> None:
        """Make `new` every operand of one node."""
        for place in range(len(node.inputs)):
            node.replace_input_with(place, new.value)
        self._symbols[new.value], self._has_changed = new, True

    def finish(self) -> dict[str, Symbol]:
        """Put new nodes before their readers, and return the rule's results."""
        if self._has_changed:
            self._graph.sort()
        return self._results

    def _infer(self, node: ir.Node) -> Symbol | None:
        """The symbol that a node makes, or None if its operator is unknown."""
        op, operands = node.op_type, self.operands(node)
        extent: Extent | None = None
        if op == "Constant":
            dtype = node.attributes["value"].as_tensor().dtype.numpy().name
        elif op in ("Shape", "Size"):
            dtype = "int64"
        elif op == "Gather" and not operands[0].is_tensor:
            dtype = operands[0].dtype
        elif op == "ReduceSum":
            dtype, extent = operands[0].dtype, _summed(*operands)
        elif op == "MatMul":
            dtype, extent = operands[0].dtype, matrices.product(*map(extent_of, operands))
        elif is_transpose(node):
            rows, columns = extent_of(operands[0])
            dtype, extent = operands[0].dtype, (columns, rows)
        elif op in _ELEMENTWISE:
            dtype = "bool" if op in _COMPARISONS else operands[-1].dtype
            if op == "Cast":
                dtype = ir.DataType(node.attributes["to"].as_int()).numpy().name
            extent = matrices.broadcast(*(x.extent for x in operands))
        else:
            return None
        return Symbol(self._graph, node.outputs[0], dtype, extent is not None, extent)


def extent_of(matrix: Symbol) -> Extent:
    assert matrix.extent
    return matrix.extent


def is_transpose(node: ir.Node) -> bool:
    return node.op_type == "Einsum" and node.attributes["equation"].value == "...ij->...ji"


def matmul(left: Symbol, right: Symbol) -> Symbol:
    """The product of two of the graph's values.

    A rule's own `@` cannot serve: it swaps its factors if the rule sees matrices transposed.
    """
    extent = matrices.product(extent_of(left), extent_of(right))
    product = apply("MatMul", replace(left, extent=None), replace(right, extent=None))
    return replace(product, extent=extent)


def transposed(x: Symbol) -> Symbol:
    """`x.T`, or the matrix of which `x` is itself the transpose."""
    node, (rows, columns) = x.value.producer(), extent_of(x)
    if node is None or not is_transpose(node):
        return x.T
    assert node.inputs[0]
    return replace(x, value=node.inputs[0], extent=(columns, rows))


def identity_of(x: Symbol) -> tuple[ir.Value, bool]:
    """The value under the transposes of `x`, and whether it is transposed.

    A rule makes a new node each time that it writes `x.T`, and these are the same for all of them.
    """
    node = x.value.producer()
    if node is None or not is_transpose(node):
        return x.value, False
    value, is_transposed = identity_of(transposed(x))
    return value, not is_transposed


def _is_one_number(x: Symbol) -> bool:
    return x.extent in (None, (ONE, ONE))


def _summed(x: Symbol, axes: Symbol | None = None) -> Extent | None:
    """The extent of a sum along `axes`, a constant with -2, -1 or both. A total has none."""
    if axes is None:
        return None
    constant = axes.value.producer()
    assert constant
    listed, (rows, columns) = constant.attributes["value"].as_tensor().numpy(), extent_of(x)
    return ONE if -2 in listed else rows, ONE if -1 in listed else columns
