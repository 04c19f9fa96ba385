"""Keep a square matrix of the tensor's longer axis in factors, where only products read it.

For a tall `x`, such a *large square* is `a = x @ x.T`. It is held as `left @ core @ right`, here
`x @ I @ x.T`, and sums, scalings and products of large squares change only the small core:

    b * a + c * a @ a         =  x @ (b * I + c * G) @ x.T        with G = x.T @ x
    (b * a + c * a @ a) @ x   =  x @ (b * G + c * G @ G)

The second line has no large square left. It is what the rule's author would have written for a tall
matrix, and its small products are again polynomials in a Gram matrix, so they are symmetric.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import onnx_ir as ir

from optgraph.compiler.graph.products.trace import (
    Scaling,
    Trace,
    extent_of,
    identity_of,
    is_transpose,
    matmul,
    transposed,
)
from optgraph.format.matrices import ONE
from optgraph.language.symbolic import Symbol

_Part = TypeVar("_Part", bound=Symbol | float)


@dataclass(frozen=True, eq=False)
class _Core:
    """A small matrix as `diagonal * I + rest`, since a graph has no identity matrix.

    A part that is zero is None.
    """

    diagonal: Symbol | float | None = 1.0
    rest: Symbol | None = None

    def __add__(self, other: "_Core") -> "_Core":
        return _Core(_sum([self.diagonal, other.diagonal]), _sum([self.rest, other.rest]))

    def scaled(self, scaling: Scaling) -> "_Core":
        scale = operator.truediv if scaling.divides else operator.mul
        diagonal = None if self.diagonal is None else scale(self.diagonal, scaling.number)
        return _Core(diagonal, None if self.rest is None else scaling.applied_to(self.rest))

    def before(self, x: Symbol) -> Symbol:
        """The core times `x`."""
        return self._plus_diagonal(x, None if self.rest is None else matmul(self.rest, x))

    def after(self, x: Symbol) -> Symbol:
        """`x` times the core."""
        return self._plus_diagonal(x, None if self.rest is None else matmul(x, self.rest))

    def _plus_diagonal(self, x: Symbol, product: Symbol | None) -> Symbol:
        if self.diagonal is None:
            assert product is not None
            return product
        is_one = isinstance(self.diagonal, float) and self.diagonal == 1
        scaled = x if is_one else self.diagonal * x
        return scaled if product is None else scaled + product


@dataclass(frozen=True, eq=False)
class _Term:
    """The large square `left @ core @ right`."""

    left: Symbol
    core: _Core
    right: Symbol

    def transposed(self) -> "_Term":
        rest = None if self.core.rest is None else transposed(self.core.rest)
        return _Term(transposed(self.right), replace(self.core, rest=rest), transposed(self.left))

    def __matmul__(self, other: "_Term") -> "_Term":
        middle = other.core.after(self.core.before(matmul(self.right, other.left)))
        return _Term(self.left, _Core(None, middle), other.right)


# A large square is the sum of these terms.
_Factored: TypeAlias = list[_Term]


def avoid_large_squares(trace: Trace) -> None:
    """Rewrite the readers of each large square that the rule does not need as it is."""
    avoidable = _avoidable(trace)
    factored: dict[ir.Value, _Factored] = {}
    for node in trace.nodes:
        result, operands = trace.result(node), trace.operands(node)
        if result.value in avoidable:
            factored[result.value] = _merged(_factor(trace, node, factored))
        elif any(x.value in factored for x in operands):
            if node.op_type == "MatMul":
                left, right = operands
                trace.replace(result, _small_product(left, right, factored))
            else:
                _square_the_small_twin(trace, node, factored)


def _avoidable(trace: Trace) -> set[ir.Value]:
    """The large squares that can be held in factors, and whose readers can all take them so."""
    large = trace.long_axis, trace.long_axis
    found = {node.outputs[0] for node in trace.nodes if trace.result(node).extent == large}
    products = {x for x in trace.nodes if x.op_type == "MatMul" and x.outputs[0] not in found}
    polynomials = _gram_polynomials(trace)

    def can_be_factored(node: ir.Node) -> bool:
        operands, scaling = trace.operands(node), trace.scaling(node)
        if node.op_type == "MatMul":
            is_thin = extent_of(operands[0])[1] != trace.long_axis
            return is_thin or any(x.value in found for x in operands)
        if scaling:
            return scaling.matrix.value in found
        is_linear = node.op_type in ("Add", "Sub") or is_transpose(node)
        return is_linear and all(x.value in found for x in operands)

    def is_needed(value: ir.Value) -> bool:
        others = [x for x in trace.readers(value) if x not in products]
        others = [x for x in others if x.outputs[0] not in found]
        if value in polynomials:
            others = [x for x in others if not _starts_sum_of_squares(trace, x)]
        return trace.is_output(value) or bool(others)

    # Each square that must be computed may make its operands needed, and its readers unfactorable.
    while True:
        nodes = [node for node in trace.nodes if node.outputs[0] in found]
        lost = {x.outputs[0] for x in nodes if not can_be_factored(x)}
        lost = lost or {value for value in found if is_needed(value)}
        if not lost:
            return found
        found -= lost


def _factor(trace: Trace, node: ir.Node, factored: Mapping[ir.Value, _Factored]) -> _Factored:
    """The terms of a node's large square, from those of its operands."""
    operands, scaling = trace.operands(node), trace.scaling(node)
    if scaling:
        return _scaled(factored[scaling.matrix.value], scaling)
    if is_transpose(node):
        return [term.transposed() for term in factored[operands[0].value]]
    a, b = operands
    if node.op_type == "Add":
        return factored[a.value] + factored[b.value]
    if node.op_type == "Sub":
        return factored[a.value] + _scaled(factored[b.value], Scaling(b, -1.0))
    if a.value in factored and b.value in factored:
        return [first @ second for first in factored[a.value] for second in factored[b.value]]
    if a.value in factored:
        return [replace(term, right=matmul(term.right, b)) for term in factored[a.value]]
    if b.value in factored:
        return [replace(term, left=matmul(a, term.left)) for term in factored[b.value]]
    return [_Term(a, _Core(), b)]


def _scaled(terms: _Factored, scaling: Scaling) -> _Factored:
    return [replace(term, core=term.core.scaled(scaling)) for term in terms]


def _merged(terms: _Factored) -> _Factored:
    """The same sum, with one term for each pair of outer factors."""
    merged: dict[object, _Term] = {}
    for term in terms:
        key = identity_of(term.left), identity_of(term.right)
        merged[key] = replace(term, core=merged[key].core + term.core) if key in merged else term
    return list(merged.values())


def _small_product(a: Symbol, b: Symbol, factored: Mapping[ir.Value, _Factored]) -> Symbol:
    """`a @ b`, where one of the two is a large square and the other is not."""
    if a.value in factored:
        products = [matmul(x.left, x.core.before(matmul(x.right, b))) for x in factored[a.value]]
    else:
        products = [matmul(x.core.after(matmul(a, x.left)), x.right) for x in factored[b.value]]
    return functools.reduce(operator.add, products)


def _sum(parts: Iterable[_Part | None]) -> _Part | None:
    present = [part for part in parts if part is not None]
    return functools.reduce(operator.add, present) if present else None


def _gram_polynomials(trace: Trace) -> set[ir.Value]:
    """The values that are a polynomial, with no constant term, in one large `x @ x.T`."""
    # The `x` of each.
    roots: dict[ir.Value, object] = {}
    for node in trace.nodes:
        result, operands, scaling = trace.result(node), trace.operands(node), trace.scaling(node)
        if result.extent != (trace.long_axis, trace.long_axis):
            continue
        if node.op_type == "MatMul" and extent_of(operands[0])[1] != trace.long_axis:
            (left, is_left_transposed), right = map(identity_of, operands)
            if right == (left, not is_left_transposed):
                roots[result.value] = left, is_left_transposed
        elif scaling or is_transpose(node) or node.op_type in ("MatMul", "Add", "Sub"):
            first, *others = (
                roots.get(x.value) for x in ([scaling.matrix] if scaling else operands)
            )
            if first is not None and all(root == first for root in others):
                roots[result.value] = first
    return set(roots)


def _starts_sum_of_squares(trace: Trace, node: ir.Node) -> bool:
    """Whether a node leads only to the sum of the squares of all its operand's elements."""
    path = [node]
    while path[-1].op_type in ("Cast", "Mul"):
        value = path[-1].outputs[0]
        if len(set(trace.readers(value))) != 1 or trace.is_output(value):
            return False
        path.append(trace.readers(value)[0])
    *steps, last = path
    if last.op_type != "ReduceSum" or last not in trace:
        return False
    # A cast to 16 bits or to whole numbers would change the elements.
    keeps_elements = all(trace.result(x).dtype in ("float32", "float64") for x in steps)
    products = [x for x in steps if x.op_type == "Mul"]
    is_square = len(products) == 1 and products[0].inputs[0] is products[0].inputs[1]
    return keeps_elements and is_square and trace.result(last).extent in (None, (ONE, ONE))


def _square_the_small_twin(
    trace: Trace, node: ir.Node, factored: Mapping[ir.Value, _Factored]
) -> None:
    """Start a sum of squares from p(x.T @ x) in the place of p(x @ x.T).

    The two have the same eigenvalues but for zeros, and so the same Frobenius norm.
    """
    twins = [
        x.core.before(matmul(x.right, x.left)) for x in factored[trace.operands(node)[0].value]
    ]
    trace.redirect(node, functools.reduce(operator.add, twins))
