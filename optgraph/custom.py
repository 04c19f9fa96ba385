"""Write an optimizer's rule as a plain function, in the way that the built-in rules are."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from optgraph.base.errors import OptgraphError
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.ir import mistakes, symbolic
from optgraph.compiler.ir.symbolic import (
    Symbol,
    clamp,
    equal,
    exp,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sqrt,
    tanh,
    total,
    where,
)

__all__ = [
    "clamp",
    "equal",
    "exp",
    "log",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "sigmoid",
    "sign",
    "sqrt",
    "tanh",
    "total",
    "trace",
    "where",
]


def trace(
    rule: Callable[..., Mapping[str, Any]],
    hidden_states: Sequence[str] = (),
    memory_buffers: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """The graph of a rule, for a manifest's `graph`.

    `rule` takes its arguments by name: `param`, `grad` and each hidden state as a tensor, each
    memory buffer as a list of rows, and all others as scalars. It returns the next `param` and
    the next value of each state, by the same names.
    """
    builder, rows, arguments = Builder(), dict(memory_buffers or {}), dict[str, Any]()
    hidden_states = [hidden_states] if isinstance(hidden_states, str) else hidden_states
    shapes: dict[str, list[Any]] = {name: ["N"] for name in ("param", "grad", *hidden_states)}
    shapes |= {name: [count, "N"] for name, count in rows.items()}
    taken = inspect.signature(rule).parameters
    for name in dict.fromkeys(["param", *taken]):
        given = builder.input(name, "float64", shapes.get(name, []))
        symbol = Symbol(given.graph, given.value, given.dtype, name in shapes)
        arguments[name] = symbolic.unstack(symbol, rows[name]) if name in rows else symbol
    with mistakes.explained():
        results = rule(**{name: arguments[name] for name in taken})
    if not isinstance(results, Mapping) or results.keys() != shapes.keys() - {"grad"}:
        wanted = ", ".join(name for name in shapes if name != "grad")
        raise OptgraphError(
            f"the rule must return a dict with the keys {wanted}; "
            "any other state must be named in hidden_states= or memory_buffers="
        )
    for name, result in results.items():
        if name in rows and not (isinstance(result, list | tuple) and len(result) == rows[name]):
            raise OptgraphError(f"the rule must return a list of {rows[name]} rows for {name!r}")
        try:
            parts = [_spread(x, arguments["param"]) for x in (result if name in rows else [result])]
        except (TypeError, ValueError) as error:
            raise OptgraphError(f"the rule's result {name!r}: {error}") from None
        builder.output(
            f"next_{name}", symbolic.stack(parts) if name in rows else parts[0], shapes[name]
        )
    model: onnx.ModelProto = ir.to_proto(builder.model({}))
    return model


def _spread(x: Symbol | float, like: Symbol) -> Symbol:
    """A tensor, from a scalar or a number too."""
    if not isinstance(x, Symbol):
        symbolic.require_number(x)
        x = like.constant(x, "float64")
    x = x.astype("float64")
    if x.is_tensor:
        return x
    return symbolic.apply("Expand", x, symbolic.apply("Shape", like, dtype="int64"))


def norm(x: Symbol) -> Symbol:
    """Of a whole tensor, as a scalar."""
    return sqrt(total(x * x))


def mean(x: Symbol) -> Symbol:
    """Of a whole tensor, as a scalar."""
    return symbolic.apply("ReduceMean", x.astype("float64"), is_tensor=False, keepdims=0)


def matmul(weights: Any, features: Sequence[Symbol | float]) -> list[Symbol]:
    """A constant matrix [outputs, features] times each element's features, scalars among them."""
    matrix = np.asarray(weights, np.float64)
    like = next((x for x in features if isinstance(x, Symbol) and x.is_tensor), None)
    if like is None or matrix.shape[1:] != (len(features),):
        raise OptgraphError(
            f"matmul needs a feature for each column of {list(matrix.shape)}, and one tensor"
        )
    spread = [_spread(x, like) for x in features]
    product = symbolic.apply("MatMul", like.constant(matrix, "float64"), symbolic.stack(spread))
    return symbolic.unstack(product, len(matrix))
