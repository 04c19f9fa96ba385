"""Wrap an optimizer's rule for the step: reshape a matrix rule's tensors, and split off scalars."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from optgraph import optimizers
from optgraph.base.errors import OptgraphError
from optgraph.compiler.graph.builder import empty_graph
from optgraph.compiler.graph.products import order_products
from optgraph.format.contract import CUSTOM_SLOT
from optgraph.format.matrices import ELEMENT, Extent
from optgraph.format.spec import Parameter, Rule
from optgraph.language.definition import Definition
from optgraph.language.graphs.splitting import Split, SplitError
from optgraph.language.symbolic import Symbol, apply, concat


def argument_name(rule: Rule, key: str) -> str:
    """The name of the rule's argument for a state or a hyperparameter.

    A custom rule's get a prefix, so that they cannot clash with `p`, `g` or `t`.
    """
    word = key.removeprefix(CUSTOM_SLOT)
    return CUSTOM_SLOT + word if rule.graph else word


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


@dataclass(frozen=True)
class InPieces:
    """A rule for a tensor whose first axis holds several matrices. It steps each by itself."""

    pieces: tuple["_Piece", ...]

    @classmethod
    def of(cls, definition: Definition, rule: Rule, parameter: Parameter) -> "InPieces":
        pieces = []
        for piece in definition.pieces_of(rule, parameter):
            states = {argument_name(rule, x): piece.shape_of(x) for x in piece.moments(rule)}
            shapes = {"p": piece.shape, "g": piece.shape} | states
            update = OnMatrices.of(definition.update, rule, piece)
            pieces.append(_Piece(update, definition.rule_for(rule, piece), tuple(shapes.items())))
        return cls(tuple(pieces))

    @property
    def __name__(self) -> str:
        return self.pieces[0].update.__name__

    def __call__(self, rule: Rule, **given: Symbol) -> dict[str, Symbol]:
        def numbers(*values: int) -> Symbol:
            return given["p"].constant(values, "int64")

        def flat(x: Symbol) -> Symbol:
            return apply("Reshape", replace(x, extent=None), numbers(-1))

        starts = collections.Counter[str]()
        results = collections.defaultdict[str, list[Symbol]](list)
        for update, own_rule, shapes in self.pieces:
            own = dict(given)
            for key, shape in shapes:
                start, starts[key] = starts[key], starts[key] + math.prod(shape)
                elements = apply("Slice", flat(given[key]), numbers(start), numbers(starts[key]))
                own[key] = apply("Reshape", elements, numbers(*shape))
            for key, result in update(own_rule, **own).items():
                results[key].append(flat(result))
        return {
            key: apply("Reshape", concat(parts), apply("Shape", given[key], dtype="int64"))
            for key, parts in results.items()
        }


class _Piece(NamedTuple):
    update: OnMatrices
    rule: Rule
    # The shape that each tensor argument has in this piece.
    shapes: tuple[tuple[str, tuple[int, ...]], ...]


class SplitRule:
    """A rule with scalar states or sums over all tensors, in the three parts of its `Split`.

    Each part is a copy of some nodes of one trace.
    """

    def __init__(self, rule: Rule, likes: Mapping[str, Symbol]) -> None:
        """Trace the rule on symbols like `likes`, and refuse it if it cannot be split."""
        update = optimizers.of_rule(rule).update
        self.__name__, body = update.__name__, empty_graph("rule")
        formals = {
            key: replace(x, graph=body, value=ir.Value(name=key)) for key, x in likes.items()
        }
        body.inputs.extend(x.value for x in formals.values())
        self._results = update(rule, **formals)
        words = [argument_name(rule, word) for word in (*rule.scalars, *rule.overall)]
        states = {word: self._results.pop(word) for word in words}
        try:
            self._split = Split(formals, formals["t"], states, words[len(rule.scalars) :])
        except SplitError as error:
            raise OptgraphError(f"the graph of the rule {rule.kind}: {error.problem}") from None
        self._named = {str(value.name): value for value in body.inputs} | self._split.sums

    @property
    def sums(self) -> list[str]:
        """The names of the sums of one tensor that the scalar part needs."""
        return list(self._split.sums)

    def sum(self, name: str, given: Mapping[str, Symbol]) -> Symbol:
        """The first part: one of those sums, from the arguments `given`."""
        return self._scalars({name: self._split.sums[name]}, given)[name]

    def terms(self, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """Each tensor's terms of the sums over all tensors, by the names of those sums."""
        return self._scalars(self._split.terms, given)

    def states(self, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """The second part: the next value of each scalar state."""
        return self._scalars(self._split.states, given)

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
        for node in self._split.nodes_for(roots, set(copies))[0]:
            inputs = [copies[value] for value in node.inputs]
            attributes, count = list(node.attributes.values()), len(node.outputs)
            copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
            given["t"].graph.append(copy)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return copies
