"""ONNX's element-wise operators on symbols, written with the few that kernels have."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from optgraph.base import dtypes
from optgraph.compiler.ir import symbolic as s
from optgraph.compiler.ir.symbolic import Symbol


def _divide(a: Symbol, b: Symbol) -> Symbol:
    return s.quotient(a, b) if a.dtype == b.dtype == "int64" else a / b


def _power(a: Symbol, b: Symbol) -> Symbol:
    return (a ** s.floating(b)).astype("int64") if a.dtype == "int64" else a ** s.floating(b)


def _modulo(a: Symbol, b: Symbol, fmod: int = 0) -> Symbol:
    if not a.dtype == b.dtype == "int64":
        raise NotImplementedError("it is supported for whole numbers only")
    rest = a - s.quotient(a, b) * b
    return rest if fmod else s.where((rest * b) < 0, rest + b, rest)


def _softplus(x: Symbol) -> Symbol:
    small = s.exp(-abs(x))
    kept = (1 + small) - 1
    # log(1 + small), corrected for what the sum rounded away.
    return s.maximum(x, 0) + s.where(s.equal(kept, 0), small, s.log(1 + small) * (small / kept))


def _folded(function: Callable[[Symbol, Symbol], Symbol]) -> Callable[..., Symbol]:
    return lambda *operands: functools.reduce(function, operands)


_FUNCTIONS: dict[str, Callable[..., Symbol]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": _power,
    "Mod": _modulo,
    "Neg": operator.neg,
    "Abs": abs,
    "Reciprocal": lambda x: 1 / x,
    "Sum": _folded(operator.add),
    "Mean": lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    "Max": _folded(s.maximum),
    "Min": _folded(s.minimum),
    "Sign": s.sign,
    "Floor": s.floor,
    "Ceil": lambda x: -s.floor(-x),
    "Sqrt": s.sqrt,
    "Exp": s.exp,
    "Log": s.log,
    "Sin": s.sin,
    "Cos": lambda x: s.sin(x.astype("float64") + math.pi / 2).astype(x.dtype),
    "Tanh": s.tanh,
    "Sigmoid": s.sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Relu": lambda x: s.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: s.where(x < 0, alpha * x, x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": s.equal,
    "IsNaN": lambda x: ~s.equal(x, x),
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": lambda a, b: ~s.equal(a, b),
    "Not": operator.invert,
    "Where": s.where,
}


def elementwise(op: str, operands: Sequence[Any], attributes: dict[str, Any], like: Symbol) -> Any:
    """On symbols or numbers. Tensors compute in the type of `like`, scalars in float64."""
    if op not in _FUNCTIONS and op != "Cast":
        raise NotImplementedError("this operator cannot be lowered")
    if not any(isinstance(x, Symbol) for x in operands):
        if op != "Where" and any(isinstance(x, float) for x in operands):
            operands = list(map(float, operands))
        feeds = {f"x{place}": np.array(x) for place, x in enumerate(operands)}
        results: Any = ReferenceEvaluator(
            helper.make_node(op, list(feeds), ["y"], **attributes)
        ).run(None, feeds)
        return results[0].item()
    x, last = operands[0], operands[-1]
    if op == "Cast":
        return _cast(x, helper.tensor_dtype_to_np_dtype(attributes["to"]), like)
    if op == "Pow" and not isinstance(last, Symbol) and last in (0.5, 2, 3) and x.dtype != "int64":
        return s.sqrt(x) if last == 0.5 else functools.reduce(operator.mul, [x] * int(last))
    kinds = {bool: "bool", int: "int64", float: "float64"}
    symbols = [x if isinstance(x, Symbol) else like.constant(x, kinds[type(x)]) for x in operands]
    result = _FUNCTIONS[op](*symbols, **attributes)
    return (
        result.astype(like.dtype) if result.is_tensor and result.dtype in dtypes.FLOATS else result
    )


def kind_of(value: Any) -> int:
    """The ONNX type that stands for a symbol's or a number's."""
    dtype = value.dtype if isinstance(value, Symbol) else np.array(value).dtype.name
    return int(s.onnx_type("float64" if dtype in dtypes.FLOATS else dtype))


def _cast(x: Symbol, dtype: np.dtype[Any], like: Symbol) -> Symbol:
    if dtype.name == "bool":
        return x if x.dtype == "bool" else ~s.equal(x, 0)
    if dtype.kind in "iu":
        if dtype.name not in ("int32", "int64"):
            raise NotImplementedError("of the integer types, only int32 and int64 are supported")
        return x.astype("int64")
    rounded = x.astype(dtype.name) if dtypes.is_narrow(dtype.name) else x
    return rounded.astype(like.dtype if x.is_tensor else "float64")
