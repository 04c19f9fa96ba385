"""Sums of a tensor, along a matrix's axes, and over all tensors. Each is taken in float64."""

from dataclasses import replace
from typing import TypeAlias

from optgraph.base import dtypes
from optgraph.format.contract import OVERALL, TERM
from optgraph.format.matrices import ONE
from optgraph.language.symbolic import Operand, Symbol, Tracing, apply, filled, floating, sqrt

# 0 runs down a column and 1 along a row, whatever axes count matrices before them.
Axes: TypeAlias = int | tuple[int, ...]


def _onnx_axes(x: Symbol, axis: Axes) -> list[int]:
    """A matrix's axes as ONNX must be given them: -2 for the rows and -1 for the columns."""
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    if not getattr(x, "extent", None):
        raise TypeError("only a matrix has axes; give the rule matrix=True")
    if not axes or not all(type(axis) is int and -2 <= axis < 2 for axis in axes):
        raise TypeError(f"a matrix has the axes 0 and 1, not {axis!r}")
    shift = 1 if Tracing.of(x).is_transposed else 0
    return sorted({(axis + shift) % 2 - 2 for axis in axes})


def length(x: Symbol, axis: int) -> Symbol:
    """A matrix's count of rows (`axis` 0) or of columns (`axis` 1), as a scalar."""
    (place,) = _onnx_axes(x, axis)
    return _length_at(x, place)


def _length_at(x: Symbol, place: int) -> Symbol:
    shape = apply("Shape", x, dtype="int64", is_tensor=False)
    return apply("Gather", shape, shape.constant(place)).astype("float64")


def _reduce(op: str, x: Symbol, axis: Axes | None) -> Symbol:
    """One of ONNX's reductions in float64: a scalar, or a matrix in which `axis` has length 1."""
    if axis is None:
        return apply(op, x.astype("float64"), is_tensor=False, keepdims=0)
    places = _onnx_axes(x, axis)
    assert x.extent
    rows, columns = (ONE if n in places else x.extent[n] for n in (-2, -1))
    result = apply(op, x.astype("float64"), x.constant(places, "int64"), keepdims=1)
    return replace(result, extent=(rows, columns))


def wide_total(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The sum in float64: a scalar, or a matrix that keeps `axis` with the length 1."""
    return _reduce("ReduceSum", x, axis)


def total(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The sum of a whole tensor as a scalar, or a matrix's sums along `axis`.

    That axis stays, with the length 1.
    """
    _require_tensor(x)
    return _in_dtype_of(wide_total(x, axis), x)


def count(x: Symbol, axis: Axes | None = None) -> Symbol:
    """How many elements a sum has, with those of all shards."""
    if axis is not None:
        first, *others = (_length_at(x, place) for place in _onnx_axes(x, axis))
        return first * others[0] if others else first
    # A scalar state sees a tensor only through its sums.
    if x.extent and not Tracing.of(x).counts_by_sums:
        return apply("Size", x, dtype="int64", is_tensor=False).astype("float64")
    return wide_total(filled(floating(x), 1))


def mean(x: Symbol, axis: Axes | None = None, *, like: Symbol | None = None) -> Symbol:
    """The mean of a whole tensor as a scalar, or a matrix's means along `axis`.

    `like` is a tensor of the same shape whose elements cost less to count.
    """
    _require_tensor(x)
    purpose = Tracing.of(x).purpose
    if purpose == "rule" or (purpose == "trace" and axis is None):
        return _reduce("ReduceMean", x, axis)
    return _in_dtype_of(wide_total(x, axis) / count(x if like is None else like, axis), x)


def norm(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The Euclidean norm of a whole tensor as a scalar, or a matrix's norms along `axis`.

    It is taken in float64, so that no square overflows. Only `trace` squares in the step's type.
    """
    _require_tensor(x)
    if Tracing.of(x).purpose == "rule":
        return _reduce("ReduceL2", x, axis)
    wide = x.astype("float64")
    return _in_dtype_of(sqrt(wide_total(wide * wide, axis)), x)


def _require_tensor(x: Symbol) -> None:
    if Tracing.of(x).purpose != "trace" and not x.is_tensor:
        raise TypeError("only a tensor can be summed, and this is a scalar already")


def _in_dtype_of(result: Symbol, x: Symbol) -> Symbol:
    is_narrower = result.is_tensor and x.dtype in dtypes.FLOATS
    return result.astype(x.dtype) if is_narrower else result


def overall(x: Symbol) -> Symbol:
    """The sum of a scalar over all the tensors that this rule steps.

    To the rule's graph it is one more input, and `x` one more output.
    """
    if not isinstance(x, Symbol) or x.is_tensor:
        raise TypeError("overall takes a scalar, such as total(x)")
    number = sum(str(value.name).startswith(OVERALL) for value in x.graph.inputs)
    give_term(number, x, x)
    return overall_sum(number, x)


def overall_sum(number: int, like: Symbol) -> Symbol:
    """Add the input that takes the sum over all tensors with this number."""
    import onnx_ir as ir

    kind = ir.TensorType(ir.DataType.DOUBLE)
    like.graph.inputs.append(value := ir.Value(name=f"{OVERALL}{number}", type=kind))
    value.shape = ir.Shape([])
    return Symbol(like.graph, value, "float64", is_tensor=False)


def give_term(number: int, x: Operand, like: Symbol) -> None:
    """Add the output that is this tensor's term of the sum with this number."""
    import onnx_ir as ir

    term = x.astype("float64") if isinstance(x, Symbol) else like.constant(x, "float64")
    value = apply("Identity", term).value
    value.name, value.type = f"{TERM}{number}", ir.TensorType(ir.DataType.DOUBLE)
    value.shape = ir.Shape([])
    like.graph.outputs.append(value)
