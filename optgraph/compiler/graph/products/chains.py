"""Bracket each chain of products in the cheapest way.

A chain is a tree of products whose partial results nothing else reads. It may pass through
transposes and scalings. With a vector `v`, the chain `0.5 * (x @ x.T) @ v` has the factors `x`,
`x.T` and `v`, and becomes `0.5 * (x @ (x.T @ v))`. The best order comes from the textbook's dynamic
program, on lengths that stand for those of any tall tensor, or of any wide one.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from optgraph.compiler.graph.products.trace import (
    Scaling,
    Trace,
    extent_of,
    is_transpose,
    matmul,
    transposed,
)
from optgraph.language.symbolic import Symbol

# The lengths that stand for a tensor's shorter and longer axes.
_SHORT, _LONG = 1024, 8192
# The search takes cubic time, so a deeper tree is cut into several chains.
_DEEPEST = 64


class _Factor(NamedTuple):
    matrix: Symbol
    is_transposed: bool


class _Order(NamedTuple):
    """The cheapest way to multiply some neighbouring factors."""

    multiplications: int
    # The first factor on the right of the last product.
    split: int


def reorder_chains(trace: Trace) -> None:
    """Rewrite each chain that has a cheaper order than the one in which it is written."""
    taken: set[ir.Node] = set()
    for node in reversed(trace.nodes):
        if node.op_type == "MatMul" and node not in taken:
            chain = _Chain(trace, node)
            taken.update(chain.products)
            if chain.can_be_cheaper:
                trace.replace(trace.result(node), chain.in_best_order())


class _Chain:
    """The factors of the chain that ends in one product, and the scalings among them."""

    def __init__(self, trace: Trace, last: ir.Node) -> None:
        self._trace = trace
        self.products: list[ir.Node] = []
        self._factors: list[_Factor] = []
        # Each with the range of the factors whose product it scales, innermost first.
        self._scalings: list[tuple[range, Scaling]] = []
        self._open(last, is_transposed=False, depth=0)
        self._orders = self._search()

    @property
    def can_be_cheaper(self) -> bool:
        as_written = 0
        for node in self.products:
            left, right = map(extent_of, self._trace.operands(node))
            as_written += math.prod(map(self._length, (*left, right[1])))
        return self._orders[range(len(self._factors))].multiplications < as_written

    def in_best_order(self) -> Symbol:
        """Add the nodes of the cheapest order to the graph, and return the chain's value."""
        return self._multiply(range(len(self._factors)))

    def _open(self, node: ir.Node, is_transposed: bool, depth: int) -> None:
        """Add the factors of a product, or of a transpose or a scaling of one."""
        first, operands = len(self._factors), self._trace.operands(node)
        scaling = self._trace.scaling(node)
        if scaling:
            operands = [scaling.matrix]
        elif is_transpose(node):
            is_transposed = not is_transposed
        else:
            self.products.append(node)
        for operand in reversed(operands) if is_transposed else operands:
            inner = operand.value.producer()
            if inner is not None and depth < _DEEPEST and self._is_partial_product(inner):
                self._open(inner, is_transposed, depth + 1)
            else:
                self._factors.append(_Factor(operand, is_transposed))
        if scaling:
            self._scalings.append((range(first, len(self._factors)), scaling))

    def _is_partial_product(self, node: ir.Node | None) -> bool:
        """Whether a node makes a product, perhaps transposed or scaled, with a single reader."""
        while node is not None and node in self._trace:
            value = node.outputs[0]
            if len(self._trace.readers(value)) > 1 or self._trace.is_output(value):
                return False
            if node.op_type == "MatMul":
                return True
            scaling = self._trace.scaling(node)
            if not (scaling or is_transpose(node)):
                return False
            operand = scaling.matrix if scaling else self._trace.operands(node)[0]
            node = operand.value.producer()
        return False

    def _length(self, axis: str) -> int:
        if axis.isdigit():
            return int(axis)
        return _LONG if axis == self._trace.long_axis else _SHORT

    def _search(self) -> dict[range, _Order]:
        """The cheapest order of each run of neighbouring factors."""
        extents = [
            extent_of(matrix)[::-1] if is_transposed else extent_of(matrix)
            for matrix, is_transposed in self._factors
        ]
        lengths = [self._length(extents[0][0]), *(self._length(x[1]) for x in extents)]
        count = len(extents)
        orders = {range(start, start + 1): _Order(0, start) for start in range(count)}
        for size in range(2, count + 1):
            for start in range(count - size + 1):
                stop = start + size
                orders[range(start, stop)] = min(
                    _Order(
                        orders[range(start, split)].multiplications
                        + orders[range(split, stop)].multiplications
                        + lengths[start] * lengths[split] * lengths[stop],
                        split,
                    )
                    for split in range(start + 1, stop)
                )
        return orders

    def _multiply(self, run: range) -> Symbol:
        if len(run) == 1:
            matrix, is_transposed = self._factors[run.start]
            return transposed(matrix) if is_transposed else matrix
        split = self._orders[run].split
        left, right = range(run.start, split), range(split, run.stop)
        product = matmul(self._multiply(left), self._multiply(right))
        # A scaling may be there to keep numbers in range, so it goes on the first product that has
        # all of its factors.
        for scaled, scaling in self._scalings:
            if run.start <= scaled.start < split < scaled.stop <= run.stop:
                product = scaling.applied_to(product)
        return product
