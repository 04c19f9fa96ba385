"""ONNX's element-wise operators as TVM expressions, with IEEE results at any lane count."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic import float64
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.arithmetic.exponentials import Exponentials
from optgraph.compiler.codegen.arithmetic.logarithms import Logarithms
from optgraph.compiler.codegen.arithmetic.pairs import Real
from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Value,
    broadcast_lanes,
    literal,
)
from optgraph.compiler.codegen.planning.function import COMPARISONS, Body, Node


def _maximum(a: Expr, b: Expr) -> Expr:
    # ONNX passes a NaN on from either side; TVM's Max does from one.
    return tirx.Select(tirx.Or(tirx.GT(a, b), tirx.isnan(a)), a, b)


# These are TVM's node classes, since its Python operators simplify floats as real numbers.
_OPERATORS: dict[str, Callable[..., Expr]] = {
    "Add": tirx.Add,
    "Sub": tirx.Sub,
    "Mul": tirx.Mul,
    "Div": tirx.Div,
    "Max": _maximum,
    "Equal": tirx.EQ,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "And": tirx.And,
    "Or": tirx.Or,
    "Not": tirx.Not,
    "Where": tirx.Select,
}
# The operators that each target supplies, with their names in C.
_MATH_FUNCTIONS = {"Abs": "fabs", "Sqrt": "sqrt", "Floor": "floor"}


def lower(emitter: Emitter, body: Body, node: Node, operands: Sequence[Value]) -> Value:
    """Emit one element-wise node of `body`. Raises `OptgraphError` if it is not supported."""
    if node.op == "Constant" and node.payload.size == 1:
        return literal(node.payload.item(), node.payload.dtype.name)
    if node.op == "Identity":
        return operands[0]
    if node.op == "Cast":
        converted = cast(emitter, operands[0], node.payload)
        uses_of_operand = 4 if node.payload == "bfloat16" else 1
        return emitter.bind(replace(converted, size=operands[0].size * uses_of_operand))
    if node.op not in (*_OPERATORS, *_MATH_FUNCTIONS, *float64.FUNCTIONS, "Neg"):
        raise body.refusal(node, "this operator is not supported")
    if any(dtypes.is_narrow(operand.dtype) for operand in operands):
        raise body.refusal(node, "16-bit values must be cast to float32 first")

    lanes = max(operand.lanes for operand in operands)
    exprs = [broadcast_lanes(operand, lanes).expr for operand in operands]
    dtype = operands[-1].dtype
    if node.op == "Neg":
        expr = tirx.Mul(exprs[0], literal(-1, dtype, lanes).expr)
    elif node.op == "Equal" and dtype == "bool":
        expr = tirx.Select(exprs[0], exprs[1], tirx.Not(exprs[1]))  # TVM compares them as floats
    elif node.op in ("Exp", "Tanh", "Sigmoid") and dtype == "float32":
        expr = getattr(Exponentials(emitter, lanes), node.op.lower())(exprs[0])
        expr = emitter.opaque(expr)
    elif node.op in ("Log", "Pow", "Sin") and dtype == "float32":
        expr = emitter.opaque(getattr(Logarithms(emitter, lanes), node.op.lower())(*exprs))
    elif node.op in float64.FUNCTIONS:
        reals = [Real(emitter, Value(emitter.opaque(x), dtype, lanes)) for x in exprs]
        expr = emitter.opaque(float64.FUNCTIONS[node.op](*reals).expr)
    elif node.op == "Abs" and dtype == "int64":
        expr = tirx.Max(exprs[0], tirx.Sub(literal(0, dtype, lanes).expr, exprs[0]))
    elif node.op == "Div" and dtype == "int64":
        # A division by zero would end the process.
        zero, one = (literal(x, dtype, lanes).expr for x in (0, 1))
        expr = tirx.Div(exprs[0], tirx.Select(tirx.EQ(exprs[1], zero), one, exprs[1]))
    elif node.op in _MATH_FUNCTIONS:
        expr = emitter.math(_MATH_FUNCTIONS[node.op], *exprs)
    else:
        expr = _OPERATORS[node.op](*exprs)
    if node.op == "Mul" and dtype in dtypes.FLOATS and not all(x.widened for x in operands):
        # Fused into a later add, it would round differently from one CPU or loop to the next.
        expr = emitter.math("fence", expr)
    uses_of_operands = 3 if node.op == "Max" else 1
    size = 1 + uses_of_operands * sum(operand.size for operand in operands)
    return emitter.bind(Value(expr, "bool" if node.op in COMPARISONS else dtype, lanes, size=size))
