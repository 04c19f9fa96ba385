"""Trace a Python function into a rule's ONNX graph, in float64. ONNX is imported only then."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optgraph.base.errors import OptgraphError
from optgraph.format.contract import DOMAIN, IR_VERSION, NEXT, OPSET
from optgraph.format.matrices import COLUMN, ELEMENT, ROW, Extent
from optgraph.language import mistakes, symbolic
from optgraph.language.definition import Definition
from optgraph.language.function import as_scalar, as_tensor
from optgraph.language.symbolic import Symbol, Tracing

if TYPE_CHECKING:
    import onnx

Shape = Sequence[int | str]


class RuleGraph:
    """A rule's graph under construction."""

    def __init__(self) -> None:
        import onnx_ir as ir

        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, DOMAIN: 1}, name="step")

    def input(
        self, name: str, shape: Shape, extent: Extent | None = None, dtype: str = "float64"
    ) -> Symbol:
        import onnx_ir as ir

        kind = ir.TensorType(symbolic.onnx_type(dtype))
        value = ir.Value(name=name, type=kind, shape=ir.Shape(shape))
        self.graph.inputs.append(value)
        return Symbol(self.graph, value, dtype, bool(shape), extent)

    def output(self, name: str, symbol: Symbol, shape: Shape) -> None:
        """Declare the next value of the input `name`."""
        symbolic.declare_output(NEXT + name, symbol, shape)

    def model(self, metadata: dict[str, str] | None = None) -> onnx.ModelProto:
        import onnx_ir as ir

        from optgraph.language.graphs import functions  # needs ONNX

        model = ir.Model(
            self.graph, ir_version=IR_VERSION, producer_name="optgraph", metadata_props=metadata
        )
        proto: onnx.ModelProto = ir.to_proto(model)
        proto.functions.extend(map(functions.definition, functions.called_by(proto.graph.node)))
        return proto


def shape_of(extent: Extent) -> Shape:
    """An extent as the shape that a graph declares."""
    return [int(length) if length.isdigit() else length for length in extent]


def trace(
    rule: Callable[..., Mapping[str, Any]],
    hidden_states: Sequence[str] = (),
    memory_buffers: Mapping[str, int] | None = None,
    *,
    matrix: bool = False,
    row_states: Sequence[str] = (),
    column_states: Sequence[str] = (),
    param_states: Sequence[str] = (),
    scalar_states: Sequence[str] = (),
    overall_states: Sequence[str] = (),
) -> onnx.ModelProto:
    """Turn a Python function into the graph of a rule, for a manifest's `graph`.

    The manifest must then list the states and the hyperparameters. `rule` needs no such lists.

    Args:
        rule: The function. It takes its arguments by name: `param`, `grad` and each state as a
            tensor, each memory buffer as a list of rows, and all others as scalars. It returns a
            dict with the next `param` and the next value of each state.
        hidden_states: The states that have the parameter's shape and start as zeros.
        memory_buffers: The states that hold several such tensors, each with their number.
        matrix: Whether a tensor is [first axis, the rest] to the rule, and not flat.
        row_states: The states of a matrix that have the shape [rows, 1].
        column_states: The states of a matrix that have the shape [1, columns].
        param_states: The states that start as a copy of the parameter.
        scalar_states: The states with one number for each tensor.
        overall_states: The states with one number for all tensors.
    """
    if isinstance(rule, Definition):
        raise OptgraphError(f"{rule.name} is a rule already; give it as a manifest's `kind`")
    builder, rows, arguments = RuleGraph(), dict(memory_buffers or {}), dict[str, Any]()
    Tracing("trace").begin(builder.graph)
    tensors = ["param", "grad", *_names(hidden_states), *_names(param_states)]
    extents = dict.fromkeys(tensors if matrix else (), ELEMENT)
    extents |= dict.fromkeys(_names(row_states), ROW) | dict.fromkeys(_names(column_states), COLUMN)
    if (matrix and rows) or (extents and not matrix):
        raise OptgraphError(
            "row and column states need matrix=True, and memory buffers matrix=False"
        )
    shapes: dict[str, Shape] = {name: ["N"] for name in tensors}
    shapes |= {name: [count, "N"] for name, count in rows.items()}
    shapes |= {name: shape_of(extent) for name, extent in extents.items()}
    shapes |= {name: [] for name in (*_names(scalar_states), *_names(overall_states))}
    taken = inspect.signature(rule).parameters
    for name in dict.fromkeys(["param", *taken, *extents]):
        symbol = builder.input(name, shapes.get(name, []), extents.get(name))
        arguments[name] = symbolic.unstack(symbol, rows[name]) if name in rows else symbol
    with mistakes.explained():
        results = rule(**{name: arguments[name] for name in taken})
    if not isinstance(results, Mapping) or results.keys() != shapes.keys() - {"grad"}:
        wanted = ", ".join(name for name in shapes if name != "grad")
        raise OptgraphError(
            f"the rule must return a dict with the keys {wanted}; "
            "any other state must be named in hidden_states= or another list of states"
        )
    for name, result in results.items():
        if name in rows and not (isinstance(result, list | tuple) and len(result) == rows[name]):
            raise OptgraphError(f"the rule must return a list of {rows[name]} rows for {name!r}")
        try:
            like = arguments[name if name in extents else "param"]
            fit = as_tensor if shapes[name] else as_scalar
            parts = [fit(x, like) for x in (result if name in rows else [result])]
        except (TypeError, ValueError) as error:
            raise OptgraphError(f"the rule's result {name!r}: {error}") from None
        builder.output(name, symbolic.stack(parts) if name in rows else parts[0], shapes[name])
    # So that a manifest which lists one as another kind of state is refused.
    lists = {"row": row_states, "column": column_states, "param": param_states}
    lists |= {"scalar": scalar_states, "overall": overall_states}
    metadata = {f"{DOMAIN}.{key}_states": " ".join(_names(x)) for key, x in lists.items() if x}
    return builder.model(metadata)


def _names(given: Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
