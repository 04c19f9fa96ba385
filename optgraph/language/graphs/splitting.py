"""Divide a rule with scalar states or sums over all tensors into the three parts that run in turn.

First come the sums of each tensor that the scalars need. Then the scalars are computed, for all
tensors at once. Last the tensors are updated. In

    v = 0.9 * v + total(grad * grad)
    param = param - lr * grad / sqrt(v)

with a scalar state `v`, the first part is `total(grad * grad)`, the second is the next `v`, and the
last is the next `param`, which computes `v` again from its old value and that sum.
"""

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from optgraph.base.errors import OptgraphError
from optgraph.format.contract import OVERALL, TERM
from optgraph.format.matrices import ELEMENT
from optgraph.language.symbolic import Symbol


class SplitError(OptgraphError):
    """A rule cannot be divided. `node` is where that shows, if it does at one node."""

    def __init__(self, problem: str, node: ir.Node | None = None) -> None:
        super().__init__(problem)
        self.problem, self.node = problem, node


class Split:
    """The parts of one trace of a rule, as values of its graph."""

    def __init__(
        self,
        inputs: Mapping[str, Symbol],
        step: Symbol,
        states: Mapping[str, Symbol],
        overall: Collection[str],
    ) -> None:
        """Divide a trace, or raise `SplitError`.

        Args:
            inputs: The rule's arguments.
            step: The one of them that is the step's number.
            states: The next value of each scalar state, under its name in `inputs`.
            overall: Those of the states that are one number for all tensors.
        """
        self.body = step.graph
        #: Each tensor's term of each sum over all tensors, by the name of that sum.
        self.terms = {OVERALL + str(x.name).removeprefix(TERM): x for x in self.body.outputs}
        self.states = {word: x.value for word, x in states.items()}
        self._tensors = {x.value: x for x in inputs.values() if x.is_tensor}
        self._totals = {node.outputs[0] for node in self.body if _is_total(node)}
        self._overall_sums = {x for x in self.body.inputs if x.name in self.terms}

        roots = [*self.terms.values(), *self.states.values()]
        self._forbid(
            roots,
            self._tensors,
            "a scalar state or a sum over all tensors can use a tensor only by its sums; "
            "for its number of elements, write custom.total(0 * param + 1)",
        )
        _, leaves = self.nodes_for(roots, self._totals)
        needed = [node.outputs[0] for node in self.body if node.outputs[0] in leaves]
        #: The sums of one tensor that the scalar part needs.
        self.sums = {f"sum.{number}": value for number, value in enumerate(needed)}
        for value in needed:
            self._require_elementwise(value)
        self._forbid(
            self.terms.values(),
            self._overall_sums,
            "one sum over all tensors cannot depend on another; keep the first in a state, "
            "and use it at the next step",
        )
        own = [*needed, step.value, *(inputs[x].value for x in states if x not in overall)]
        for word in overall:
            self._forbid(
                [self.states[word]],
                own,
                f"{word.rpartition('/')[2]!r} is one number for all tensors, so it can use a "
                "tensor's own step, sums and scalar states only through a sum over all of them; "
                "write custom.overall(x)",
            )

    def nodes_for(
        self, roots: Iterable[ir.Value], known: Collection[ir.Value | None]
    ) -> tuple[list[ir.Node], set[ir.Value | None]]:
        """The nodes that make `roots`, and the inputs and known values from which they start."""
        needed, nodes = set[ir.Value | None](roots), []
        for node in reversed(self.body):
            if node.outputs[0] in needed and node.outputs[0] not in known:
                needed.remove(node.outputs[0])
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1], needed

    def _forbid(
        self, roots: Iterable[ir.Value], forbidden: Iterable[ir.Value], problem: str
    ) -> None:
        """Raise if the scalar work for `roots` starts from any of the forbidden values."""
        nodes, leaves = self.nodes_for(roots, self._totals)
        found = leaves.intersection(forbidden)
        if found:
            readers = (node for node in nodes if found.intersection(node.inputs))
            makers = (value.producer() for value in found if value)
            raise SplitError(problem, next(readers, None) or next(makers))

    def _require_elementwise(self, total: ir.Value) -> None:
        nodes, leaves = self.nodes_for([total], ())
        tensors = (x for value, x in self._tensors.items() if value in leaves)
        is_factored = any(x.extent not in (None, ELEMENT) for x in tensors)
        if is_factored or leaves & self._overall_sums or any(map(_mixes_elements, nodes[:-1])):
            raise SplitError(
                "a sum that a scalar state or a sum over all tensors needs must be of element-wise "
                "values, with no other sum, product or row or column state in it; take the sums "
                "apart, and combine them as scalars",
                nodes[-1],
            )


def _is_total(node: ir.Node) -> bool:
    return node.op_type == "ReduceSum" and len(node.inputs) == 1


def _mixes_elements(node: ir.Node) -> bool:
    mixing = ("ReduceSum", "MatMul", "Transpose", "Einsum", "Shape", "Size")
    return node.op_type in mixing or bool(node.domain)
