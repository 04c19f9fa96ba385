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
from optgraph.language import symbolic
from optgraph.language.symbolic import Symbol


def _divide(a: Symbol, b: Symbol) -> Symbol:
    return symbolic.quotient(a, b) if a.dtype == b.dtype == "int64" else a / b


def _power(a: Symbol, b: Symbol) -> Symbol:
    return (
        (a ** symbolic.floating(b)).astype("int64")
        if a.dtype == "int64"
        else a ** symbolic.floating(b)
    )


def _modulo(a: Symbol, b: Symbol, fmod: int = 0) -> Symbol:
    if not a.dtype == b.dtype == "int64":
        raise NotImplementedError("it is supported for whole numbers only")
    rest = a - symbolic.quotient(a, b) * b
    return rest if fmod else symbolic.where((rest * b) < 0, rest + b, rest)


def _softplus(x: Symbol) -> Symbol:
    small = symbolic.exp(-abs(x))
    kept = (1 + small) - 1
    # log(1 + small), corrected for what the sum rounded away.
    return symbolic.maximum(x, 0) + symbolic.where(
        symbolic.equal(kept, 0), small, symbolic.log(1 + small) * (small / kept)
    )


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
    "Max": _folded(symbolic.maximum),
    "Min": _folded(symbolic.minimum),
    "Sign": symbolic.sign,
    "Floor": symbolic.floor,
    "Ceil": lambda x: -symbolic.floor(-x),
    "Sqrt": symbolic.sqrt,
    "Exp": symbolic.exp,
    "Log": symbolic.log,
    "Sin": symbolic.sin,
    "Cos": lambda x: symbolic.sin(x.astype("float64") + math.pi / 2).astype(x.dtype),
    "Tanh": symbolic.tanh,
    "Sigmoid": symbolic.sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Relu": lambda x: symbolic.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: symbolic.where(x < 0, alpha * x, x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": symbolic.equal,
    "IsNaN": lambda x: ~symbolic.equal(x, x),
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": lambda a, b: ~symbolic.equal(a, b),
    "Not": operator.invert,
    "Where": symbolic.where,
}


def elementwise(op: str, operands: Sequence[Any], attributes: dict[str, Any], like: Symbol) -> Any:
    """Apply an ONNX operator to symbols or numbers.

    Tensors compute in the dtype of `like`, and scalars in float64. Numbers alone give a number.
    """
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
        return symbolic.sqrt(x) if last == 0.5 else functools.reduce(operator.mul, [x] * int(last))
    kinds = {bool: "bool", int: "int64", float: "float64"}
    symbols = [x if isinstance(x, Symbol) else like.constant(x, kinds[type(x)]) for x in operands]
    result = _FUNCTIONS[op](*symbols, **attributes)
    return (
        result.astype(like.dtype) if result.is_tensor and result.dtype in dtypes.FLOATS else result
    )


def kind_of(value: Any) -> int:
    """The ONNX type that stands for a symbol's or a number's."""
    dtype = value.dtype if isinstance(value, Symbol) else np.array(value).dtype.name
    return int(symbolic.onnx_type("float64" if dtype in dtypes.FLOATS else dtype))


def _cast(x: Symbol, dtype: np.dtype[Any], like: Symbol) -> Symbol:
    if dtype.name == "bool":
        return x if x.dtype == "bool" else ~symbolic.equal(x, 0)
    if dtype.kind in "iu":
        if dtype.name not in ("int32", "int64"):
            raise NotImplementedError("of the integer types, only int32 and int64 are supported")
        return x.astype("int64")
    rounded = x.astype(dtype.name) if dtypes.is_narrow(dtype.name) else x
    return rounded.astype(like.dtype if x.is_tensor else "float64")
