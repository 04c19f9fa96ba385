"""Evaluate expressions on many cases at once, with bounds on their rounding errors.

Each interval holds both the exact result and what the graph's own arithmetic would give. So two
results are apart only if no order of operations explains it, and no tolerance has to be guessed.

Arrays broadcast to [cases, replicas, 2]. The last axis is one element, then all the others of
its tensor, which share a value. A matrix has further places in the middle axis; see `grids.py`.

Packed state counts as the value that it holds, so packing and unpacking change nothing here.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import LIMITS, Array
from optgraph.compiler.ir import primitives
from optgraph.reference.stochastic import fractions, rounded
from optgraph.verify.symbolic import grids
from optgraph.verify.symbolic.expressions import Expr, dependencies
from optgraph.verify.tolerances import TOLERANCES, rounding_error

# The lengths of the first two axes of the arrays here.
CASE_COUNT = 2048
MOST_REPLICAS = 3
# A factor whose bounds are wider than this share of its largest value has no usable centre.
_WIDEST_FACTOR = 0.05
# A product's bounds, in tolerances of its dtype. They also cover its factors' earlier rounding.
_PRODUCT_MARGIN = 8

_EXACT: dict[str, Callable[..., Any]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Max": np.maximum,
    "Min": np.minimum,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}
_ROUNDED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
PREDICATES: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Equal": np.equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
}
FUNCTIONS = _EXACT | _ROUNDED | PREDICATES


class Interval(NamedTuple):
    """Bounds on a value in each case.

    Both ends are NaN for a NaN. From -inf to inf means that nothing is known.
    """

    low: Array
    high: Array

    @property
    def middle(self) -> Array:
        with np.errstate(all="ignore"):
            return np.where(self.low == self.high, self.low, self.low / 2 + self.high / 2)


_UNKNOWN = Interval(np.full((1, 1, 1), -np.inf), np.full((1, 1, 1), np.inf))


def apart(a: Interval, b: Interval) -> Array:
    """Where two results certainly differ. Infinities and NaNs count as one value."""
    finite = [np.isfinite(x.low) & np.isfinite(x.high) for x in (a, b)]
    lost = [np.isnan(x.low) | (np.isinf(x.low) & (x.low == x.high)) for x in (a, b)]
    disjoint = ((a.high < b.low) | (b.high < a.low)) & ~(lost[0] & lost[1])
    result: Array = disjoint | (finite[0] & lost[1]) | (lost[0] & finite[1])
    return result


def is_packing(expr: Expr) -> bool:
    """Whether an expression turns a value into codes, or back. Its first operand is that value."""
    if expr.op == "Cast" and expr.is_tensor and expr.dtype in dtypes.PACKED:
        return expr.args[0].op in primitives.NAMES or expr.args[0].dtype in dtypes.PACKED
    return expr.op in primitives.NAMES


class Evaluation:
    """Computes the intervals of expressions, with the leaves' values from `draw`."""

    def __init__(self, draw: Callable[[Expr], Array], precision: str) -> None:
        """Rounding to a type narrower than `precision` is part of the meaning, not an error."""
        self._draw, self._precision = draw, precision
        #: The values that the last call used. Those that all tensors share thus stay, and memory
        #: does not grow with the number of tensors.
        self.values: dict[Expr, Interval] = {}

    def __call__(self, roots: Sequence[Expr]) -> list[Interval]:
        earlier, self.values = self.values, {}
        with np.errstate(all="ignore"):
            for expr in dependencies(roots, earlier):
                self.values[expr] = earlier.get(expr) or self._compute(expr)
        return [self.values[root] for root in roots]

    def _compute(self, expr: Expr) -> Interval:
        if not expr.args:
            given = self._draw(expr) if expr.op == "Leaf" else np.full((1, 1, 1), expr.payload)
            point = given.astype(np.float64)
            return Interval(point, point)
        args = [self.values[arg] for arg in expr.args]
        if expr.op == "Where":
            return _where(*args)
        if is_packing(expr):
            return args[0]
        if any(arg.is_tensor and arg.dtype in dtypes.PACKED for arg in expr.args):
            return _UNKNOWN  # arithmetic on codes
        if expr.op == "Across":
            return self._across(expr.payload, args, expr.dtype)
        if expr.op == "Cast":
            return self._cast(expr, args[0])
        if expr.op == "Stochastic":
            return _stochastic(expr.dtype, *args)
        if expr.op in ("Sum", "Total", "Rows"):
            return self._sum(_terms(expr, args), expr.dtype)
        return self._apply(expr.op, args, expr.dtype)

    def _sum(self, terms: list[Interval], dtype: str) -> Interval:
        return functools.reduce(lambda a, b: self._apply("Add", [a, b], dtype), terms)

    def _across(self, work: grids.Across, args: list[Interval], dtype: str) -> Interval:
        """Work that moves values between the places of a matrix."""
        x, grid = args[0], work.operands[0]
        if work.op == "MatMul":
            return self._product(x, args[1], grid[-1], dtype)
        if work.op == "ReduceSum":
            axes = [axis for axis in grids.EVERY_AXIS if work.result[axis] == 1]
            return self._sum(_terms_along(x, grid, axes), dtype)
        if work.op == "Transpose":
            return Interval(*map(grids.transposed, x))
        if work.op == grids.PIECE:
            return Interval(*(grids.piece(end, work) for end in x))
        if work.op == grids.JOINED:
            ends = zip(x, (-np.inf, np.inf), strict=True)
            return Interval(*(grids.joined(end, others, work.result) for end, others in ends))
        # In a basis or an identity, no two rows are alike, so a grid cannot hold it.
        return x if work.op == "Expand" else _UNKNOWN

    def _product(self, a: Interval, b: Interval, depth: int, dtype: str) -> Interval:
        """A matrix product, from the centres of its factors and with a fixed margin.

        Strict bounds would grow too wide over a chain of products.
        """
        left, right = a.middle, b.middle
        centre = grids.product(left, right, depth)
        margin = grids.product(np.abs(left), np.abs(right), depth)
        margin = margin * _PRODUCT_MARGIN * TOLERANCES.get(dtype, 0)
        is_known = _has_a_centre(a) & _has_a_centre(b) & np.isfinite(margin)
        result = Interval(centre - margin, centre + margin)
        low, high = self._rounded(result, dtype, margin == 0) if dtype in LIMITS else _UNKNOWN
        return Interval(np.where(is_known, low, -np.inf), np.where(is_known, high, np.inf))

    def _apply(self, op: str, args: list[Interval], dtype: str) -> Interval:
        low, high = result = _bounds(op, args)
        if op not in _ROUNDED:
            return result
        if dtype not in dtypes.FLOATS:
            return Interval(np.trunc(low), np.trunc(high))
        return self._rounded(result, dtype, _is_exact(op, args, result))

    def _cast(self, expr: Expr, x: Interval) -> Interval:
        source = expr.args[0].dtype
        if expr.dtype in dtypes.PACKED and expr.dtype != "int32":  # it may wrap
            return _UNKNOWN
        if expr.dtype not in dtypes.FLOATS:
            return Interval(np.trunc(x.low), np.trunc(x.high))
        if expr.dtype == "float64" or (expr.dtype == "float32" and dtypes.is_narrow(source)):
            return x
        if expr.is_tensor and source == "float64":  # part of the meaning, as a store is
            return _narrowed(x, expr.dtype)
        return self._rounded(x, expr.dtype, _is_exact_float32(x))

    def _rounded(self, x: Interval, dtype: str, exact: Array) -> Interval:
        """`x`, widened by one rounding to `dtype` except where the result is `exact`."""
        if dtypes.itemsize(dtype) < dtypes.itemsize(self._precision):
            return _narrowed(x, dtype)
        relative, absolute = rounding_error(dtype)
        ends = []
        for end, outwards in zip(x, (-1, 1), strict=True):
            margin = outwards * (relative * np.abs(end) + absolute)
            moved = np.where(exact | np.isinf(end), end, end + margin)
            ends.append(np.where(np.abs(moved) > LIMITS[dtype].max, moved * np.inf, moved))
        return Interval(*ends)


def _has_a_centre(x: Interval) -> Array:
    """In which cases a matrix's bounds are narrow enough for their centre to stand for it."""
    width, size = (y.max((1, 2), keepdims=True) for y in (x.high - x.low, np.abs(x.middle)))
    result: Array = width <= _WIDEST_FACTOR * size
    return result


def _narrowed(x: Interval, dtype: str) -> Interval:
    """Both ends, rounded to nearest in `dtype`."""
    return Interval(*(end.astype(dtypes.NUMPY[dtype]).astype(np.float64) for end in x))


def _stochastic(dtype: str, x: Interval, *key: Interval) -> Interval:
    """A stochastic rounding, with the random bits that a tensor's first elements draw.

    Where the key is not known exactly, the bounds cover any bits.
    """
    seed, tensor, step, slot = (np.nan_to_num(part.low, posinf=0, neginf=0) for part in key)
    drawn = fractions(seed, tensor, step, slot, np.arange(x.low.shape[-1]))
    is_sure = functools.reduce(np.logical_and, (part.low == part.high for part in key))
    outwards = (x.low < 0, x.high > 0)
    ends = (
        rounded(end, dtype, np.where(is_sure, drawn, up))
        for end, up in zip(x, outwards, strict=True)
    )
    return Interval(*(end.astype(np.float64) for end in ends))


def _bounds(op: str, args: list[Interval]) -> Interval:
    """The operator at each corner, which bounds it wherever it is monotonic."""
    corners = itertools.product(*([x.low] if x.low is x.high else x for x in args))
    results = [np.asarray(FUNCTIONS[op](*corner), np.float64) for corner in corners]
    if len(results) == 1:
        return Interval(results[0], results[0])
    low, high = functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)
    unknown = np.isnan(low) & ~np.isnan(functools.reduce(np.fmin, results))
    for arg in args:
        unknown |= (arg.low == -np.inf) & (arg.high == np.inf)
    x, y = args[0], args[-1]
    if op == "Abs":
        low = np.where(_spans_zero(x), 0, low)
    elif op in ("Div", "Pow"):
        unknown |= _spans_zero(y if op == "Div" else x)
    elif op == "Equal":
        high = ((x.low <= y.high) & (y.low <= x.high)).astype(np.float64)
    elif op in ("Sin", "Cos"):
        low, high = low - (x.high - x.low) ** 2, high + (x.high - x.low) ** 2
    least, most = (0, 1) if op in PREDICATES else (-np.inf, np.inf)
    return Interval(np.where(unknown, least, low), np.where(unknown, most, high))


def _is_exact_float32(x: Interval) -> Array:
    """Where `x` is a single float32 number. float64 multiplies two of those exactly."""
    result: Array = (x.low == x.high) & (x.low == x.low.astype(np.float32))
    return result


def _is_exact(op: str, args: list[Interval], result: Interval) -> Array:
    """Where an operation is certain to have no rounding error.

    Without this, no comparison could be decided at its boundary, such as that of two equal counts.
    """
    x, y = args[0], args[-1]
    is_zero = (result.low == 0) & (result.high == 0)
    if op in ("Mul", "Div", "Pow"):  # unless it underflowed
        is_zero &= ((x.low == 0) & (x.high == 0)) | ((y.low == 0) & (y.high == 0))
    exact: Array = _is_exact_float32(x) & _is_exact_float32(y) & _is_exact_float32(result)
    if op in ("Add", "Sub"):  # unless one was lost in the other
        size = np.abs(result.low)
        both_show = (size != np.abs(x.low)) & (size != np.abs(y.low))
        exact &= both_show | (x.low * y.low == 0)
    exact &= op in ("Add", "Sub", "Mul", "Div", "Sqrt")
    exact |= is_zero
    return exact


def _spans_zero(x: Interval) -> Array:
    result: Array = (x.low <= 0) & (x.high >= 0) & (x.low < x.high)
    return result


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    """The chosen branch, or bounds that cover both where the condition is uncertain."""
    mixed = np.isnan(a.low) != np.isnan(b.low)
    either = (
        np.where(mixed, -np.inf, np.minimum(a.low, b.low)),
        np.where(mixed, np.inf, np.maximum(a.high, b.high)),
    )
    is_true, is_false = condition.low == 1, condition.high == 0
    ends = zip(a, b, either, strict=True)
    return Interval(*(np.where(is_true, x, np.where(is_false, y, z)) for x, y, z in ends))


def _terms_along(x: Interval, grid: grids.Grid, axes: Sequence[int]) -> list[Interval]:
    return list(map(Interval, *(grids.terms(end, grid, axes) for end in x)))


def _terms(expr: Expr, args: list[Interval]) -> list[Interval]:
    """The terms of a sum over a tensor's elements, over replicas, or of scalars."""
    if expr.op == "Total":
        return _terms_along(args[0], expr.payload, grids.EVERY_AXIS)
    if expr.op == "Rows":
        present = np.arange(MOST_REPLICAS)[:, None] < args[1].low
        low, high = (np.where(present, end, 0) for end in args[0])
        return [Interval(low[:, [row]], high[:, [row]]) for row in range(MOST_REPLICAS)]
    return args
