"""An ONNX model under construction, whose rules become local functions."""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from optgraph.base.dtypes import Array
from optgraph.compiler.graph.listings import Listing, Listings
from optgraph.compiler.ir import primitives
from optgraph.format import contract
from optgraph.format.spec import Rule
from optgraph.language.graphs import functions
from optgraph.language.linear_algebra import FUNCTIONS
from optgraph.language.symbolic import Symbol, apply, constant, declare_output, onnx_type

_Rule = Callable[..., dict[str, Symbol]]


@dataclass(frozen=True)
class _Traced:
    """A rule as a local function, and the symbols that it gave while it was traced."""

    function: ir.Function
    results: dict[str, Symbol]


class Builder:
    """Collects a graph's inputs, outputs and calls.

    Args:
        listings: Those of the manifest, if the graph is a step's.
        for_any_count: Make each listing an input, and not a constant.
    """

    def __init__(self, listings: Listings | None = None, for_any_count: bool = False) -> None:
        self._listings, self._for_any_count = listings, for_any_count
        self._listing_inputs: dict[str, Symbol] = {}
        self.graph = empty_graph("step")
        self.graph.opset_imports[contract.DOMAIN] = 1
        self._traced: dict[Hashable, _Traced] = {}
        self._name_uses: collections.Counter[str] = collections.Counter()

    def input(
        self, name: str, dtype: str, shape: Sequence[int | str], default: Array | None = None
    ) -> Symbol:
        """Declare an input. With a `default` it is optional."""
        value = ir.Value(name=name, type=ir.TensorType(onnx_type(dtype)), shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        if default is not None:
            value.const_value = ir.tensor(default, name=name)
            self.graph.register_initializer(value)
        return Symbol(self.graph, value, dtype, contract.is_tensor(name))

    def listing(self, listing: Listing, rule: Rule | None = None) -> Symbol:
        """A small array that follows from the list of tensors, such as the group of each.

        Nothing else in the graph's scalar work may depend on that list.
        """
        assert self._listings
        array = self._listings.array(listing, rule)
        if not self._for_any_count:
            return constant(self.graph, array, array.dtype.name)
        name = self._listings.name(listing, rule)
        if name not in self._listing_inputs:
            self._listing_inputs[name] = self.input(name, array.dtype.name, array.shape)
        return self._listing_inputs[name]

    def output(self, name: str, symbol: Symbol, shape: Sequence[int | str]) -> None:
        declare_output(name, symbol, shape)

    def call(self, rule: _Rule, *switches: Hashable, **given: Symbol | None) -> dict[str, Symbol]:
        """Add a call of `rule(*switches, **given)`, and return its results by name.

        The rule is traced into a local function once for each combination of switches and input
        types. An input that is None is left out.
        """
        inputs = {name: symbol for name, symbol in given.items() if symbol is not None}
        key = (rule, switches, tuple((n, s.dtype, s.is_tensor) for n, s in inputs.items()))
        if key not in self._traced:
            self._traced[key] = self._trace(rule, switches, inputs)
        traced = self._traced[key]
        node = ir.Node(
            contract.DOMAIN,
            traced.function.name,
            [symbol.value for symbol in inputs.values()],
            num_outputs=len(traced.results),
            graph=self.graph,
        )
        return {
            name: Symbol(self.graph, value, result.dtype, result.is_tensor)
            for (name, result), value in zip(traced.results.items(), node.outputs, strict=True)
        }

    def model(self, metadata: dict[str, str]) -> ir.Model:
        called = {node.op_type for node in self.graph}
        in_rules = {node.op_type for traced in self._traced.values() for node in traced.function}
        linear_algebra = sorted(in_rules & FUNCTIONS.keys())
        return ir.Model(
            self.graph,
            ir_version=contract.IR_VERSION,
            producer_name="optgraph",
            functions=[
                *map(_primitive, sorted(called.intersection(primitives.NAMES))),
                *(ir.serde.deserialize_function(functions.definition(x)) for x in linear_algebra),
                *(traced.function for traced in self._traced.values()),
            ],
            metadata_props=metadata,
        )

    def _trace(
        self, rule: _Rule, switches: tuple[Hashable, ...], inputs: dict[str, Symbol]
    ) -> _Traced:
        """Run a rule on new symbols like `inputs`, and keep its nodes as a function."""
        self._name_uses[rule.__name__] += 1
        uses = self._name_uses[rule.__name__]
        name = rule.__name__ if uses == 1 else f"{rule.__name__}_{uses}"
        body = empty_graph(name)
        formals = {
            key: replace(symbol, graph=body, value=ir.Value(name=key))
            for key, symbol in inputs.items()
        }
        body.inputs.extend(symbol.value for symbol in formals.values())
        results = rule(*switches, **formals)
        for key, symbol in results.items():
            if symbol.value.is_graph_input() or symbol.value.is_graph_output():
                symbol = apply("Identity", symbol)
            symbol.value.name = contract.NEXT + key
            body.outputs.append(symbol.value)
        if any(node.domain for node in body):
            body.opset_imports[contract.DOMAIN] = 1
        return _Traced(ir.Function(contract.DOMAIN, name, graph=body, attributes=[]), results)


def restore_primitives(model: ir.Model) -> None:
    """Put the packing primitives' original bodies back after the passes have tidied them.

    Kernels and `verify` recognise a primitive only by its exact body.
    """
    for key, function in list(model.functions.items()):
        if function.name in primitives.PACKINGS:
            model.functions[key] = _primitive(function.name)


def _primitive(name: str) -> ir.Function:
    return ir.serde.deserialize_function(primitives.definition(name))


def empty_graph(name: str) -> ir.Graph:
    return ir.Graph([], [], nodes=[], opset_imports={"": contract.OPSET}, name=name)
