"""Wrap an optimizer's rule for the step: reshape a matrix rule's tensors, and split off scalars."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import onnx_ir as ir

from optgraph import optimizers
from optgraph.base.errors import OptgraphError
from optgraph.compiler.graph.builder import empty_graph
from optgraph.compiler.graph.products import order_products
from optgraph.format.contract import CUSTOM_SLOT, OVERALL, TERM
from optgraph.format.matrices import ELEMENT, Extent
from optgraph.format.spec import Parameter, Rule
from optgraph.language.symbolic import Symbol, apply


def argument_name(rule: Rule, key: str) -> str:
    """The name of the rule's argument for a state or a hyperparameter.

    A custom rule's get a prefix, so that they cannot clash with `p`, `g` or `t`.
    """
    word = key.removeprefix(CUSTOM_SLOT)
    return CUSTOM_SLOT + word if rule.graph else word


def rule_for(rule: Rule, parameter: Parameter) -> Rule:
    """The rule with the switch `is_tall` added, by which a matrix rule picks its cheaper form."""
    if not parameter.matrices:
        return rule
    is_tall = parameter.matrices.is_tall(parameter.shape)
    return replace(rule, switches=rule.switches | {"is_tall": is_tall})


def extents_of(rule: Rule, parameter: Parameter) -> dict[str, Extent]:
    """The extent of each tensor argument of a matrix rule. Empty for a flat rule."""
    matrices = parameter.matrices
    if matrices is None:
        return {}
    states = {
        argument_name(rule, slot): matrices.extent_of(slot) for slot in parameter.moments(rule)
    }
    return {"p": ELEMENT, "g": ELEMENT} | states


@dataclass(frozen=True)
class OnMatrices:
    """A rule whose tensors are reshaped on their way in and out."""

    update: Callable[..., dict[str, Symbol]]
    extents: tuple[tuple[str, Extent], ...]
    # The shape of the matrices as Reshape takes it, or None if the tensors have it already.
    shape: tuple[int, ...] | None

    @classmethod
    def of(
        cls, update: Callable[..., dict[str, Symbol]], rule: Rule, parameter: Parameter
    ) -> "OnMatrices":
        assert parameter.matrices
        kept, rank = parameter.matrices.batch_axes + 1, len(parameter.shape)
        shape: tuple[int, ...] | None = None
        if rank == 0:
            shape = (1, 1)
        elif rank != kept + 1:
            shape = (*[0] * kept, -1)  # To Reshape, 0 keeps an axis and -1 takes the rest.
        return cls(update, tuple(extents_of(rule, parameter).items()), shape)

    @property
    def __name__(self) -> str:
        return self.update.__name__

    def __call__(self, rule: Rule, **given: Symbol) -> dict[str, Symbol]:
        p, extents = given["p"], dict(self.extents)
        for key, extent in extents.items():
            if self.shape and extent == ELEMENT:
                given[key] = apply("Reshape", given[key], p.constant(self.shape, "int64"))
            given[key] = replace(given[key], extent=extent)
        results = order_products(self.update(rule, **given), given.values(), rule["is_tall"])
        for key in results:
            if self.shape and extents[key] == ELEMENT:
                results[key] = apply("Reshape", results[key], apply("Shape", p, dtype="int64"))
        return results


class SplitRule:
    """A rule with scalar states or sums over all tensors, in the three parts that run in turn.

    First come the sums of each tensor that those need. Then they are computed, for all tensors at
    once. Last the tensors are updated. Each part is a copy of some nodes of one trace.
    """

    def __init__(self, rule: Rule, likes: Mapping[str, Symbol]) -> None:
        """Trace the rule on symbols like `likes`, and refuse it if it cannot be split."""
        update = optimizers.find(rule.kind).update
        self.__name__, self._body = update.__name__, empty_graph("rule")
        formals = {
            key: replace(x, graph=self._body, value=ir.Value(name=key)) for key, x in likes.items()
        }
        self._body.inputs.extend(x.value for x in formals.values())
        self._results = update(rule, **formals)
        self._terms = {str(x.name).removeprefix(TERM): x for x in self._body.outputs}
        self._named = {str(value.name): value for value in self._body.inputs}

        states = (argument_name(rule, word) for word in (*rule.scalars, *rule.overall))
        self._states = {word: self._results.pop(word).value for word in states}
        roots = [*self._terms.values(), *self._states.values()]
        totals = {node.outputs[0] for node in self._body if _is_total(node)}
        nodes, leaves = self._nodes_for(roots, totals)
        tensors: dict[ir.Value | None, Symbol] = {
            x.value: x for x in formals.values() if x.is_tensor
        }
        if leaves & tensors.keys():
            _refuse(
                "a scalar state or a sum over all tensors can use a tensor only by its sums; "
                "for its number of elements, write total(0 * param + 1)"
            )
        self._sums = {
            f"sum.{number}": value
            for number, value in enumerate(
                x.outputs[0] for x in self._body if x.outputs[0] in leaves
            )
        }
        self._named |= self._sums
        overall = {self._named[OVERALL + number] for number in self._terms}
        for value in self._sums.values():
            nodes, leaves = self._nodes_for([value], set())
            is_factored = any(tensors[x].extent not in (None, ELEMENT) for x in leaves & {*tensors})
            if is_factored or leaves & overall or any(map(_mixes_elements, nodes[:-1])):
                _refuse(
                    "a sum that a scalar state or a sum over all tensors needs must be of "
                    "element-wise values, with no other sum, product or row or column state in it"
                )
        _, term_leaves = self._nodes_for(self._terms.values(), totals)
        if term_leaves & overall:
            _refuse("one sum over all tensors cannot depend on another")
        own = {*self._sums.values(), *(self._named[argument_name(rule, x)] for x in rule.scalars)}
        for word in rule.overall:
            _, leaves = self._nodes_for([self._states[argument_name(rule, word)]], totals)
            if leaves & own or formals["t"].value in leaves:
                _refuse(
                    f"{word!r} is one number for all tensors, so it can use a tensor's own step, "
                    "sums and scalar states only through a sum over all of them"
                )

    @property
    def sums(self) -> list[str]:
        """The names of the sums of one tensor that the scalar part needs."""
        return list(self._sums)

    def sum(self, name: str, given: Mapping[str, Symbol]) -> Symbol:
        """The first part: one of those sums, from the arguments `given`."""
        return self._scalars({name: self._sums[name]}, given)[name]

    def terms(self, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """Each tensor's terms of the sums over all tensors, by the names of those sums."""
        return self._scalars({OVERALL + key: x for key, x in self._terms.items()}, given)

    def states(self, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """The second part: the next value of each scalar state."""
        return self._scalars(self._states, given)

    def __call__(self, rule: Rule, **given: Symbol) -> dict[str, Symbol]:
        """The last part: the next value of the parameter and of each tensor of state."""
        graph = given["p"].graph
        copies = self._copy((x.value for x in self._results.values()), given)
        return {k: replace(x, graph=graph, value=copies[x.value]) for k, x in self._results.items()}

    def _scalars(
        self, values: Mapping[str, ir.Value], given: Mapping[str, Symbol]
    ) -> dict[str, Symbol]:
        """These values of the trace, computed from `given` in its graph."""
        copies = self._copy(values.values(), given)
        return {key: replace(given["t"], value=copies[value]) for key, value in values.items()}

    def _copy(
        self, roots: Iterable[ir.Value], given: Mapping[str, Symbol]
    ) -> dict[ir.Value | None, ir.Value]:
        """Copy the nodes that make `roots` into the graph of `given`. Returns each value's copy."""
        copies: dict[ir.Value | None, ir.Value] = {
            self._named[k]: x.value for k, x in given.items()
        }
        for node in self._nodes_for(roots, set(copies))[0]:
            inputs = [copies[value] for value in node.inputs]
            copy = ir.Node("", node.op_type, inputs, list(node.attributes.values()))
            given["t"].graph.append(copy)
            copies[node.outputs[0]] = copy.outputs[0]
        return copies

    def _nodes_for(
        self, roots: Iterable[ir.Value], known: set[ir.Value] | set[ir.Value | None]
    ) -> tuple[list[ir.Node], set[ir.Value | None]]:
        """The nodes that make `roots`, and the inputs and known values from which they start."""
        needed, nodes = set[ir.Value | None](roots), []
        for node in reversed(self._body):
            if node.outputs[0] in needed and node.outputs[0] not in known:
                needed.remove(node.outputs[0])
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1], needed


def _is_total(node: ir.Node) -> bool:
    return node.op_type == "ReduceSum" and len(node.inputs) == 1


def _mixes_elements(node: ir.Node) -> bool:
    return node.op_type in ("ReduceSum", "MatMul", "Transpose", "Einsum", "Shape", "Size")


def _refuse(reason: str) -> NoReturn:
    raise OptgraphError(f"the rule cannot be lowered: {reason}")
