"""Arithmetic that adds ONNX nodes to a graph, so that a rule can be written as its equations read.

A symbol is either a tensor, with a value for each element, or a scalar. Scalars compute in float64.
Where one meets a tensor it is rounded, once, to the tensor's type. So the way a rule brackets its
scalars decides what is computed in float64: `(lr / c) * m` divides in float64, and `lr * m / c` in
the type of `m`.

ONNX is imported only once a node is made, since a training process reads the rules' files without
it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Literal, NoReturn, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.format import matrices

if TYPE_CHECKING:
    import numpy.typing as npt
    import onnx_ir as ir

Operand: TypeAlias = "Symbol | float"


def onnx_type(dtype: str) -> ir.DataType:
    from onnx_ir import DataType

    return DataType.from_numpy(dtypes.NUMPY[dtype])


@dataclass(frozen=True)
class Tracing:
    """How the rule of a graph is being traced. The graph keeps it, so each symbol can find it."""

    # "step" writes what kernels compute. The others write a rule's own graph, which is in float64
    # and is retraced for a step later: "rule" for `custom.rule`, and "trace" for `custom.trace`.
    purpose: Literal["step", "rule", "trace"] = "step"
    # Whether the parameter has more rows than columns.
    is_tall: bool = False
    # Whether the rule sees every matrix transposed. No data is moved for that: each symbol holds
    # the transpose of what the rule sees, so products swap their factors, and sums their axes.
    is_transposed: bool = False
    # Whether a matrix's elements are counted by a sum, as scalar states need.
    counts_by_sums: bool = False
    # Whether each node keeps the stack of calls that made it, for an error's message.
    keeps_stacks: bool = False

    def begin(self, graph: ir.Graph) -> None:
        graph.meta["tracing"] = self

    @staticmethod
    def of(x: Symbol) -> Tracing:
        if not isinstance(x, Symbol):
            raise TypeError(f"expected a symbol, got a value of the type {type(x).__name__}")
        tracing: Tracing = x.graph.meta.get("tracing", _FOR_A_STEP)
        return tracing

    def sees_as_tall(self, x: Symbol) -> bool:
        """Whether a matrix has more rows than columns, as the rule sees it."""
        has_long_columns = self.is_tall == (x.extent == matrices.ELEMENT)
        return has_long_columns != self.is_transposed


_FOR_A_STEP = Tracing()


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value in a graph under construction. Each operator on it adds a node."""

    graph: ir.Graph
    value: ir.Value
    dtype: str
    is_tensor: bool
    # The names of the rows and columns of a tensor in a matrix rule.
    extent: matrices.Extent | None = None
    # So that a NumPy number on the left of an operator leaves it to us.
    __array_ufunc__ = None

    def __add__(self, other: Operand) -> Symbol:
        return _binary("Add", self, other)

    def __radd__(self, other: float) -> Symbol:
        return _binary("Add", other, self)

    def __sub__(self, other: Operand) -> Symbol:
        return _binary("Sub", self, other)

    def __rsub__(self, other: float) -> Symbol:
        return _binary("Sub", other, self)

    def __mul__(self, other: Operand) -> Symbol:
        return _binary("Mul", self, other)

    def __rmul__(self, other: float) -> Symbol:
        return _binary("Mul", other, self)

    def __truediv__(self, other: Operand) -> Symbol:
        if self.is_tensor and Tracing.of(self).purpose == "rule" and _is_bias_correction(other):
            return (1 / other) * self
        return _binary("Div", floating(self), other)

    def __rtruediv__(self, other: float) -> Symbol:
        return _binary("Div", other, floating(self))

    def __pow__(self, other: Operand) -> Symbol:
        return _binary("Pow", floating(self), other)

    def __rpow__(self, other: float) -> Symbol:
        return _binary("Pow", other, floating(self))

    def __matmul__(self, other: Symbol) -> Symbol:
        if not (self.extent and isinstance(other, Symbol) and other.extent):
            raise TypeError("@ takes two symbols that are matrices, as with matrix=True")
        left, right = (other, self) if Tracing.of(self).is_transposed else (self, other)
        assert left.extent and right.extent
        extent = matrices.product(left.extent, right.extent)
        factors = (replace(x, extent=None) for x in _promote(_as_number(left), _as_number(right)))
        return replace(apply("MatMul", *factors), extent=extent)

    @property
    def T(self) -> Symbol:
        if not self.extent:
            raise AttributeError("only a matrix can be transposed", name="T", obj=self)
        # Transpose would have to know how many axes count matrices.
        swapped = apply("Einsum", _as_number(self), equation="...ij->...ji")
        return replace(swapped, extent=(self.extent[1], self.extent[0]))

    def __neg__(self) -> Symbol:
        return apply("Neg", _as_number(self))

    def __pos__(self) -> Symbol:
        return self

    def __floordiv__(self, other: Operand) -> Symbol:
        return floor(self / other)

    def __mod__(self, other: Operand) -> Symbol:
        return self - (self // other) * other

    def __abs__(self) -> Symbol:
        return apply("Abs", _as_number(self))

    def __eq__(self, other: Operand) -> Symbol:  # type: ignore[override]
        return equal(self, other)

    def __ne__(self, other: Operand) -> Symbol:  # type: ignore[override]
        return ~equal(self, other)

    __hash__ = object.__hash__

    def __lt__(self, other: Operand) -> Symbol:
        return _binary("Less", self, other, dtype="bool")

    def __le__(self, other: Operand) -> Symbol:
        return _binary("LessOrEqual", self, other, dtype="bool")

    def __gt__(self, other: Operand) -> Symbol:
        return _binary("Greater", self, other, dtype="bool")

    def __ge__(self, other: Operand) -> Symbol:
        return _binary("GreaterOrEqual", self, other, dtype="bool")

    def __and__(self, other: Symbol) -> Symbol:
        return apply("And", _condition(self), _condition(other))

    def __or__(self, other: Symbol) -> Symbol:
        return apply("Or", _condition(self), _condition(other))

    def __invert__(self) -> Symbol:
        return apply("Not", _condition(self))

    def __bool__(self) -> bool:
        remedy = "write custom.where(condition, a, b)"
        if not self.is_tensor:
            remedy += ", or declare the argument as a switch, with a bool or custom.fixed(value)"
        raise TypeError(f"a symbol has no value yet, so Python cannot branch on it; {remedy}")

    def __index__(self) -> NoReturn:
        raise TypeError(
            "a symbol has no value yet, so it is no Python number; if it is an argument, such as "
            "a loop's count, declare it as a switch with custom.fixed(value)"
        )

    def __array_function__(self, function: Callable[..., object], *_: object) -> NoReturn:
        """Refuse NumPy's functions, or `numpy.sum(x)` would take a symbol for one number."""
        name = function.__name__
        raise AttributeError(f"numpy.{name} cannot take a symbol", name=name, obj=self)

    def astype(self, dtype: str) -> Symbol:
        if dtype == self.dtype:
            return self
        if {dtype, self.dtype} & {"float16", "bfloat16"} and "float32" not in (dtype, self.dtype):
            # Runtimes disagree on the direct conversion, but not on these two.
            return self.astype("float32").astype(dtype)
        return apply("Cast", self, dtype=dtype, to=int(onnx_type(dtype)))

    def constant(self, value: npt.ArrayLike, dtype: str | None = None) -> Symbol:
        """A constant in the same graph, by default of the same type."""
        return constant(self.graph, value, dtype or self.dtype)


def _condition(x: object) -> Symbol:
    """An operand of `&`, `|` or `~`, which must be the result of a comparison."""
    if isinstance(x, bool):
        raise TypeError("a Python bool cannot join a symbol's condition; test it with `if` instead")
    if not isinstance(x, Symbol) or x.dtype != "bool":
        raise TypeError("&, | and ~ take conditions, such as `grad > 0`; for a product, write *")
    return x


def _is_bias_correction(x: Operand) -> bool:
    """Whether a value is a scalar of the form `1 - beta**step`, or the root of one.

    A division of each element is the slowest part of a step like Adam's. Unlike that of a norm,
    the reciprocal of this scalar cannot overflow, so a multiplication can safely take its place.
    """
    if not isinstance(x, Symbol) or x.is_tensor:
        return False
    node = x.value.producer()
    if node is not None and node.op_type == "Sqrt":
        node = _makers_of(node)[0]
    if node is None or node.op_type != "Sub":
        return False
    one, power = _makers_of(node)
    if one is None or power is None or (one.op_type, power.op_type) != ("Constant", "Pow"):
        return False
    return bool(one.attributes["value"].as_tensor().numpy() == 1)


def _makers_of(node: ir.Node) -> list[ir.Node | None]:
    """The node that makes each input, or None for an argument of the rule."""
    return [None if value is None else value.producer() for value in node.inputs]


def floating(x: Symbol) -> Symbol:
    """`x` itself if it is floating-point, and else `x` as a float64."""
    return x if x.dtype in dtypes.FLOATS else x.astype("float64")


def constant(graph: ir.Graph, value: npt.ArrayLike, dtype: str) -> Symbol:
    import onnx_ir as ir

    array = np.asarray(value, dtypes.NUMPY[dtype]).copy()
    node = ir.node("Constant", [], {"value": ir.tensor(array)})
    graph.append(node)
    return Symbol(graph, node.outputs[0], dtype, False)


def apply(
    op: str,
    *inputs: Symbol,
    dtype: str | None = None,
    is_tensor: bool | None = None,
    **attributes: int | str,
) -> Symbol:
    """One ONNX operator. The result is like the first input unless told otherwise."""
    import onnx_ir as ir

    graph = inputs[0].graph
    if any(symbol.graph is not graph for symbol in inputs):
        raise TypeError("a symbol of an earlier call cannot be used; keep it in a custom.state()")
    node = ir.node(op, [symbol.value for symbol in inputs], attributes)
    graph.append(node)
    if Tracing.of(inputs[0]).keeps_stacks:
        node.meta["stack"] = traceback.extract_stack()
    if is_tensor is None:
        is_tensor = any(symbol.is_tensor for symbol in inputs)
    extent = matrices.broadcast(*(symbol.extent for symbol in inputs)) if is_tensor else None
    return Symbol(graph, node.outputs[0], dtype or inputs[0].dtype, is_tensor, extent)


def declare_output(name: str, symbol: Symbol, shape: Sequence[int | str]) -> None:
    """Make a symbol an output of its graph."""
    import onnx_ir as ir

    if symbol.value.is_graph_input() or symbol.value.is_graph_output():
        symbol = apply("Identity", symbol)
    value = symbol.value
    value.name, value.shape = name, ir.Shape(shape)
    value.type = ir.TensorType(onnx_type(symbol.dtype))
    symbol.graph.outputs.append(value)


def require_number(value: object) -> None:
    """Raise `TypeError` unless `value` is one real number."""
    array = np.asarray(value)
    is_real = isinstance(value, Real | Decimal) or np.can_cast(array.dtype, "f8", "same_kind")
    if array.size != 1 or not is_real:
        kind = type(value).__name__
        raise TypeError(f"expected a symbol or one number, got a value of the type {kind}")


def _promote(*operands: Operand) -> list[Symbol]:
    """The operands as symbols of one dtype. If any are tensors, those decide it."""
    for operand in operands:
        if not isinstance(operand, Symbol):
            require_number(operand)
    symbols = [operand for operand in operands if isinstance(operand, Symbol)]
    if not symbols:
        raise TypeError("expected a symbol; for numbers alone, use Python's own functions")
    deciding = [symbol for symbol in symbols if symbol.is_tensor] or symbols
    types = {symbol.dtype for symbol in deciding}
    kinds = {x.dtype if isinstance(x, Symbol) else np.asarray(x).dtype.name for x in operands}
    # A whole number or a condition must not make one of what it meets.
    is_mixed = kinds & dtypes.FLOATS.keys() or (types == {"bool"} and kinds != {"bool"})
    if is_mixed and not types & dtypes.FLOATS.keys():
        types.add("float64")
    dtype = max(types, key=["bool", *dtypes.PACKED, "int64", *dtypes.FLOATS].index)
    return [
        operand.astype(dtype)
        if isinstance(operand, Symbol)
        else symbols[0].constant(operand, dtype)
        for operand in operands
    ]


def _as_number(x: Symbol) -> Symbol:
    """`x` for arithmetic, in which a condition counts as 1 or 0."""
    return x.astype("float64") if x.dtype == "bool" else x


def _binary(op: str, a: Operand, b: Operand, dtype: str | None = None) -> Symbol:
    operands = _promote(a, b)
    return apply(op, *(operands if op == "Equal" else map(_as_number, operands)), dtype=dtype)


def _unary(op: str, x: Symbol) -> Symbol:
    if not isinstance(x, Symbol):
        raise TypeError(f"{op.lower()} takes a symbol; for the number {x!r}, use the math module")
    return apply(op, floating(x))


def where(condition: Symbol, a: Operand, b: Operand) -> Symbol:
    """`a` where the condition holds, and `b` elsewhere."""
    if getattr(condition, "dtype", None) != "bool" or not isinstance(condition, Symbol):
        raise TypeError("where takes a comparison of symbols as its condition")
    if not isinstance(a, Symbol) and not isinstance(b, Symbol):
        a = condition.constant(a, "float64")
    chosen, other = _promote(a, b)
    return apply("Where", condition, chosen, other, dtype=chosen.dtype)


def equal(a: Symbol, b: Operand) -> Symbol:
    return _binary("Equal", a, b, dtype="bool")


def maximum(a: Symbol, b: Operand) -> Symbol:
    """The larger of two values, for each element."""
    return _binary("Max", a, b)


def minimum(a: Symbol, b: Operand) -> Symbol:
    """The smaller of two values, for each element."""
    return -maximum(-a, -b)


def clamp(x: Symbol, low: Operand | None = None, high: Operand | None = None) -> Symbol:
    """Limit `x`. A NaN stays a NaN, which not every runtime's Min and Max ensure."""
    if low is not None:
        x = where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def quotient(a: Symbol, b: Symbol) -> Symbol:
    """Whole-number division, towards zero."""
    return apply("Div", a.astype("int64"), b.astype("int64"))


def sqrt(x: Symbol) -> Symbol:
    return _unary("Sqrt", x)


def sin(x: Symbol) -> Symbol:
    return _unary("Sin", x)


def exp(x: Symbol) -> Symbol:
    return _unary("Exp", x)


def log(x: Symbol) -> Symbol:
    return _unary("Log", x)


def tanh(x: Symbol) -> Symbol:
    return _unary("Tanh", x)


def sigmoid(x: Symbol) -> Symbol:
    return _unary("Sigmoid", x)


def floor(x: Symbol) -> Symbol:
    return _unary("Floor", x)


def sign(x: Symbol) -> Symbol:
    """1, -1 or 0 by the sign of `x`. A NaN stays a NaN."""
    return where(x > 0, 1, where(x < 0, -1, x))


def is_finite(x: Symbol) -> Symbol:
    return abs(x) < np.inf


def total(x: Symbol) -> Symbol:
    """The sum of all elements, as a scalar."""
    return apply("ReduceSum", _as_number(x), is_tensor=False, keepdims=0)


def filled(like: Symbol, value: Operand) -> Symbol:
    """A tensor with this value in every element."""
    scalar = value if isinstance(value, Symbol) else like.constant(value)
    return where(like > 0, scalar, scalar)


def sum_rows(x: Symbol) -> Symbol:
    """The sum along the first axis."""
    return apply("ReduceSum", x, x.constant([0], "int64"), keepdims=0)


def count_rows(x: Symbol) -> Symbol:
    """The length of the first axis, as a vector of one."""
    return apply("Shape", x, dtype="int64", is_tensor=False, end=1)


def as_vector(x: Symbol) -> Symbol:
    return apply("Unsqueeze", x, x.constant([0], "int64"))


def concat(vectors: list[Symbol]) -> Symbol:
    return apply("Concat", *vectors, axis=0)


def gather(vector: Symbol, index: Symbol) -> Symbol:
    return apply("Gather", vector, index)


def stack(rows: Sequence[Symbol]) -> Symbol:
    return concat([as_vector(row) for row in rows])


def unstack(x: Symbol, rows: int) -> list[Symbol]:
    return [gather(x, x.constant(row, "int64")) for row in range(rows)]
