"""Decompositions of a matrix, and work that is done only on some steps.

A decomposition always gives finite, orthonormal vectors. It takes a matrix with an entry that is
not finite for a matrix of zeros, whose vectors are those of the identity.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from optgraph.base.linear_algebra import ROUTINES
from optgraph.format.contract import DOMAIN
from optgraph.format.matrices import COLUMNS, ONE, ROWS, Extent, of_transpose, shown
from optgraph.language.symbolic import Symbol, Tracing, floating, where

Choice = TypeVar("Choice")

IDENTITY = "identity_like"
# By its name in a graph, the routine and the dtype of each function of `graphs/functions.py`.
FUNCTIONS = {
    f"{routine}_{dtype}": (routine, dtype)
    for routine in (IDENTITY, *ROUTINES)
    for dtype in ("float32", "float64")
}


def result_extents(routine: str, extent: Extent) -> list[Extent]:
    """The extent of each result of a routine, whose first input has this one."""
    are_rows = (False,) if routine == IDENTITY else ROUTINES[routine].results
    return [(ONE, extent[1]) if is_row else extent for is_row in are_rows]


def call(routine: str, x: Symbol, *others: Symbol) -> list[Symbol]:
    """Add a call of a routine to the graph, on values as they are held there."""
    import onnx_ir as ir

    assert x.extent
    extents = result_extents(routine, x.extent)
    inputs = [operand.astype(x.dtype).value for operand in (x, *others)]
    node = ir.Node(DOMAIN, f"{routine}_{x.dtype}", inputs, num_outputs=len(extents), graph=x.graph)
    pairs = zip(node.outputs, extents, strict=True)
    return [replace(x, value=value, extent=extent) for value, extent in pairs]


def identity_like(x: Symbol) -> Symbol:
    """A matrix of the shape of `x`, with ones on its diagonal and zeros elsewhere."""
    return call(IDENTITY, _matrix(IDENTITY, x))[0]


def qr(x: Symbol) -> Symbol:
    """Q of the reduced decomposition x = Q R in which R's diagonal is not negative.

    Where one length of `x` is a number, as in [rows, 8], Q has the shape of `x` for every tensor.
    If there are fewer rows than columns, its further columns are 0.
    """
    x = _matrix("qr", x)
    (q,) = _as_seen("qr", x)
    is_wide = not Tracing.of(x).sees_as_tall(x) if x.extent in _OBLONG else _is_wide(x)
    return q @ identity_like(x.T) if is_wide else q


def eigh(x: Symbol) -> tuple[Symbol, Symbol]:
    """The eigenvalues of a symmetric matrix as one row, rising, and its eigenvectors as columns.

    It reads the lower triangle, as NumPy does. The largest entry of each vector is positive.
    """
    x = _matrix("eigh", x)
    rows, columns = _seen_extent(x)
    if rows != columns:
        raise TypeError(f"eigh takes a square matrix, such as x @ x.T, not {_shown_as_seen(x)}")
    vectors, values = _as_seen("eigh", x)
    return values, vectors


def sort_columns(x: Symbol, keys: Symbol) -> Symbol:
    """The columns of `x`, from that with the highest key to that with the lowest.

    `keys` is one row. Columns with equal keys keep their order.
    """
    x, keys = _matrix("sort_columns", x), _matrix("sort_columns", keys)
    if _seen_extent(keys) != (ONE, _seen_extent(x)[1]):
        shapes = f"{_shown_as_seen(x)} cannot be sorted by {_shown_as_seen(keys)}"
        raise TypeError(f"{shapes}; give one row, with a key for each column")
    return _as_seen("sort_columns", x, keys)[0]


def when(condition: Symbol, function: Callable[[], Choice], otherwise: Choice) -> Choice:
    """`function()` on the steps where a scalar condition holds, and `otherwise` on the others.

    The products and decompositions that only one of the two needs are skipped on the other's steps.
    Both may be tuples, in which a None, as for a state that is not kept, stays None.
    """
    if getattr(condition, "dtype", None) != "bool" or getattr(condition, "is_tensor", True):
        raise TypeError(
            "when takes a comparison of scalars, such as `step % 10 == 0` or `custom.norm(x) > 1`; "
            "to choose for each element, use custom.where"
        )
    if not callable(function):
        raise TypeError("when takes a function as its second argument; write `lambda: ...`")
    chosen: Choice = _choose(condition, function(), otherwise)
    return chosen


def _choose(condition: Symbol, chosen: Any, other: Any) -> Any:
    are_tuples = [isinstance(x, tuple | list) for x in (chosen, other)]
    if all(are_tuples) and len(chosen) == len(other):
        return tuple(_choose(condition, *pair) for pair in zip(chosen, other, strict=True))
    if any(are_tuples):
        raise TypeError("the function of `when` must return as many values as `otherwise` has")
    return None if chosen is None and other is None else where(condition, chosen, other)


_OBLONG = ((ROWS, COLUMNS), (COLUMNS, ROWS))


def _is_wide(x: Symbol) -> bool:
    """Whether both lengths of a matrix are numbers, and the first is the smaller."""
    rows, columns = _seen_extent(x)
    return rows.isdigit() and columns.isdigit() and int(rows) < int(columns)


def _matrix(routine: str, x: object) -> Symbol:
    if not isinstance(x, Symbol) or not x.extent:
        raise TypeError(f"{routine} takes a matrix; give the rule matrix=True")
    return floating(x)


def _seen_extent(x: Symbol) -> Extent:
    """The lengths of a matrix, in the order in which the rule sees them."""
    assert x.extent
    return x.extent[::-1] if Tracing.of(x).is_transposed else x.extent


def _shown_as_seen(x: Symbol) -> str:
    assert x.extent
    return shown(of_transpose(x.extent) if Tracing.of(x).is_transposed else x.extent)


def _as_seen(routine: str, *operands: Symbol) -> list[Symbol]:
    """`call`, for a rule whose symbols may hold the transposes of what it sees."""
    if not Tracing.of(operands[0]).is_transposed:
        return call(routine, *operands)
    return [result.T for result in call(routine, *(x.T for x in operands))]
