"""Write an optimizer's rule as a plain function, in the way that the built-in rules are."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from optgraph.base.errors import OptgraphError
from optgraph.compiler.graph.builder import Builder
from optgraph.format.contract import DOMAIN
from optgraph.format.matrices import COLUMN, ELEMENT, ONE, ROW, broadcast, shown
from optgraph.language import mistakes, sums, symbolic
from optgraph.language.sums import Axes, overall
from optgraph.language.symbolic import (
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
    where,
)

__all__ = [
    "clamp",
    "equal",
    "exp",
    "length",
    "log",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "overall",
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
    *,
    matrix: bool = False,
    row_states: Sequence[str] = (),
    column_states: Sequence[str] = (),
    param_states: Sequence[str] = (),
    scalar_states: Sequence[str] = (),
    overall_states: Sequence[str] = (),
) -> onnx.ModelProto:
    """Turn a Python function into the graph of a rule, for a manifest's `graph`.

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
    builder, rows, arguments = Builder(), dict(memory_buffers or {}), dict[str, Any]()
    tensors = ["param", "grad", *_names(hidden_states), *_names(param_states)]
    extents = dict.fromkeys(tensors if matrix else (), ELEMENT)
    extents |= dict.fromkeys(_names(row_states), ROW) | dict.fromkeys(_names(column_states), COLUMN)
    if (matrix and rows) or (extents and not matrix):
        raise OptgraphError(
            "row and column states need matrix=True, and memory buffers matrix=False"
        )
    shapes: dict[str, list[int | str]] = {name: ["N"] for name in tensors}
    shapes |= {name: [count, "N"] for name, count in rows.items()}
    shapes |= {name: [1 if x == ONE else x for x in extent] for name, extent in extents.items()}
    shapes |= {name: [] for name in (*_names(scalar_states), *_names(overall_states))}
    taken = inspect.signature(rule).parameters
    for name in dict.fromkeys(["param", *taken, *extents]):
        given = builder.input(name, "float64", shapes.get(name, []))
        symbol = replace(given, is_tensor=bool(shapes.get(name)), extent=extents.get(name))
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
            fit = _as_tensor if shapes[name] else _as_scalar
            parts = [fit(x, like) for x in (result if name in rows else [result])]
        except (TypeError, ValueError) as error:
            raise OptgraphError(f"the rule's result {name!r}: {error}") from None
        builder.output(
            f"next_{name}", symbolic.stack(parts) if name in rows else parts[0], shapes[name]
        )
    # So that a manifest which lists one as another kind of state is refused.
    lists = {"row": row_states, "column": column_states, "param": param_states}
    lists |= {"scalar": scalar_states, "overall": overall_states}
    metadata = {f"{DOMAIN}.{key}_states": " ".join(_names(x)) for key, x in lists.items() if x}
    model: onnx.ModelProto = ir.to_proto(builder.model(metadata))
    return model


def _names(given: Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


def _as_float64(x: Symbol | float, like: Symbol) -> Symbol:
    if not isinstance(x, Symbol):
        symbolic.require_number(x)
        x = like.constant(x, "float64")
    return x.astype("float64")


def _as_scalar(x: Symbol | float, like: Symbol) -> Symbol:
    if (x := _as_float64(x, like)).is_tensor:
        raise ValueError("expected a scalar, such as total(x), and got a tensor")
    return x


def _as_tensor(x: Symbol | float, like: Symbol) -> Symbol:
    """A result as a tensor with the shape of `like`. A scalar or a number fills it."""
    x = _as_float64(x, like)
    if x.extent and like.extent and broadcast(x.extent, like.extent) != like.extent:
        raise ValueError(f"it has the shape {shown(x.extent)}, expected {shown(like.extent)}")
    if x.is_tensor and x.extent == like.extent:
        return x
    return symbolic.apply("Expand", x, symbolic.apply("Shape", like, dtype="int64"))


def total(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The sum of a whole tensor as a scalar, or a matrix's sums along `axis`.

    That axis stays, with the length 1.
    """
    return symbolic.total(x) if axis is None else sums.wide_total(x, axis)


def norm(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The root of the `total` of squares."""
    return sqrt(total(x * x, axis))


def mean(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The mean of a whole tensor as a scalar, or a matrix's means along `axis`."""
    if axis is not None:
        return total(x, axis) / sums.count(x, axis)
    return symbolic.apply("ReduceMean", x.astype("float64"), is_tensor=False, keepdims=0)


def length(x: Symbol, axis: int) -> Symbol:
    """A matrix's count of rows or of columns, as a scalar."""
    return sums.length(x, axis)


def matmul(weights: npt.ArrayLike, features: Sequence[Symbol | float]) -> list[Symbol]:
    """A constant matrix [outputs, features] times each element's features, scalars among them."""
    matrix = np.asarray(weights, np.float64)
    like = next((x for x in features if isinstance(x, Symbol) and x.is_tensor), None)
    if getattr(like, "extent", None):
        raise OptgraphError("matmul is for a flat rule's features; multiply matrices with @")
    if like is None or matrix.shape[1:] != (len(features),):
        raise OptgraphError(
            f"matmul needs a feature for each column of {list(matrix.shape)}, and one tensor"
        )
    spread = [_as_tensor(x, like) for x in features]
    product = symbolic.apply("MatMul", like.constant(matrix, "float64"), symbolic.stack(spread))
    return symbolic.unstack(product, len(matrix))
