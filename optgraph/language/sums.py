"""Sums of a tensor, along a matrix's axes, and over all tensors. Each is taken in float64."""

from dataclasses import replace
from typing import TypeAlias

from optgraph.format.contract import OVERALL, TERM
from optgraph.format.matrices import ONE
from optgraph.language.symbolic import Operand, Symbol, apply, filled, sqrt, total

# 0 runs down a column and 1 along a row, whatever axes count matrices before them.
Axes: TypeAlias = int | tuple[int, ...]


def _onnx_axes(x: Symbol, axis: Axes) -> list[int]:
    """A matrix's axes as ONNX must be given them: -2 for the rows and -1 for the columns."""
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    if not getattr(x, "extent", None):
        raise TypeError("only a matrix has axes; trace the rule with matrix=True")
    if not axes or not all(type(axis) is int and -2 <= axis < 2 for axis in axes):
        raise TypeError(f"a matrix has the axes 0 and 1, not {axis!r}")
    return sorted({axis % 2 - 2 for axis in axes})


def length(x: Symbol, axis: int) -> Symbol:
    """A matrix's count of rows or of columns, as a float64 scalar."""
    (place,) = _onnx_axes(x, axis)
    shape = apply("Shape", x, dtype="int64", is_tensor=False)
    return apply("Gather", shape, shape.constant(place)).astype("float64")


def wide_total(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The sum in float64: a scalar, or a matrix that keeps `axis` with the length 1."""
    if axis is None:
        return total(x.astype("float64"))
    places = _onnx_axes(x, axis)
    assert x.extent
    rows, columns = (ONE if n in places else x.extent[n] for n in (-2, -1))
    result = apply("ReduceSum", x.astype("float64"), x.constant(places, "int64"), keepdims=1)
    return replace(result, extent=(rows, columns))


def count(x: Symbol, axis: Axes | None = None) -> Symbol:
    """How many elements a sum has, with those of all shards."""
    if axis is not None:
        first, *others = (length(x, place) for place in _onnx_axes(x, axis))
        return first * others[0] if others else first
    if x.extent:
        return apply("Size", x, dtype="int64", is_tensor=False).astype("float64")
    return wide_total(filled(x, 1))


def mean(x: Symbol, axis: Axes | None = None, *, like: Symbol | None = None) -> Symbol:
    """The mean of all elements, or along `axis`.

    `like` is a tensor of the same shape whose elements cost less to count.
    """
    return _in_dtype_of(wide_total(x, axis) / count(x if like is None else like, axis), x)


def norm(x: Symbol, axis: Axes | None = None) -> Symbol:
    """The Euclidean norm, taken in float64 so that no square overflows."""
    wide = x.astype("float64")
    return _in_dtype_of(sqrt(wide_total(wide * wide, axis)), x)


def _in_dtype_of(result: Symbol, x: Symbol) -> Symbol:
    return result.astype(x.dtype) if result.is_tensor else result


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
