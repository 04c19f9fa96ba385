"""Tensors of their real shapes, held in a few numbers.

A tensor is seen as a grid of [matrices, rows, columns], and a flat one as a single row. Along each
axis the first place has values of its own, and all later places share theirs. So the matrix

    a b b b
    c d d d     is held as     a b     and a sum along a row is a + 3 b.
    c d d d                    c d

Element-wise work, sums along an axis, transposes and products all keep that form. A graph is thus
evaluated with its true lengths, at a cost that does not depend on them.

The arrays of `intervals.py` have the axes [cases, places, columns]. There are four places, two
matrices of two rows, or just one if all four are alike.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of
from optgraph.verify.graphs.interface import Interface

Grid: TypeAlias = tuple[int, int, int]
PLACES = 4
EVERY_AXIS = (0, 1, 2)
# Under `split_rows`: one of a tensor's matrices, and a tensor that is made of such matrices.
PIECE, JOINED = "Piece", "Joined"


class Across(NamedTuple):
    """Work that moves values between the places of a matrix."""

    # MatMul | Transpose | Expand | ReduceSum, PIECE or JOINED, or a routine of linear algebra.
    op: str
    operands: tuple[Grid, ...]
    result: Grid
    # For a piece, the number of elements before it. For a routine, the place among its results.
    offset: int = 0


def grid_of(shape: tuple[int, ...]) -> Grid:
    """The numbers of matrices, rows and columns of a tensor with this shape."""
    *batch, rows, columns = (1, 1, *shape)
    return math.prod(batch), rows, columns


def input_grids(interfaces: Sequence[Interface]) -> dict[str, Grid]:
    """The grid of each tensor input. A block's scale has that of the values that it scales."""
    matrices = {name: x for one in interfaces for name, x in one.matrices.items()}
    grids: dict[str, Grid] = {}
    for one in interfaces:
        for name in filter(contract.is_tensor, one.inputs):
            owner = owner_of(name)
            size = one.inputs[name].size // max(one.rows(name), 1)
            weight = one.inputs.get(Role.PARAM.of(owner))
            if weight and contract.is_scales(name):
                size = weight.size
            grids[name] = (1, 1, size)
            if weight and (view := matrices.get(owner)):
                grid = grid_of(view.seen(weight.shape, view.extent_of(contract.key_of(name))))
                if math.prod(grid) == size:
                    grids[name] = grid
    return grids


def fit_to_grid(x: Array, grid: Grid) -> Array:
    """`x` without the second value of each axis along which the grid has only one place."""
    return _folded(_unfolded(x)[(slice(None), *(slice(max(n, 1)) for n in grid))])


def element_counts(grid: Grid) -> Array:
    """How many of the real tensor's elements each held value stands for."""
    weights = np.ones((1, 1, 1, 1))
    for axis, length in enumerate(grid):
        weights = weights * np.reshape([1, max(length - 1, 1)], [-1] + [1] * (2 - axis))
    return fit_to_grid(_folded(weights), grid)


def terms(x: Array, grid: Grid, axes: Sequence[int]) -> list[Array]:
    """The terms of a sum along these axes, each times the count of elements it stands for."""
    choices = (_parts(n) if axis in axes else [(slice(None), 1)] for axis, n in enumerate(grid))
    return [
        _folded(_unfolded(x)[:, matrices, rows, columns] * float(a * b * c))
        for (matrices, a), (rows, b), (columns, c) in itertools.product(*choices)
    ]


def transposed(x: Array) -> Array:
    return _folded(_unfolded(x).swapaxes(2, 3))


def piece(x: Array, work: Across) -> Array:
    """Some whole rows of a matrix, or a run of one column's elements in the shape of a matrix."""
    held = _unfolded(x)
    if work.operands[0][-1] == work.result[-1]:
        return fit_to_grid(_folded(held[:, :, -1:] if work.offset else held), work.result)
    result = np.tile(held[:, :, -1:, :1], (1, 1, 2, 2))
    if not work.offset:
        result[:, :, 0, 0] = held[:, :, 0, 0]
    return fit_to_grid(_folded(result), work.result)


def joined(first: Array, others: float, grid: Grid) -> Array:
    """A matrix that begins as its `first` piece does, and has the value `others` in later rows."""
    top = _unfolded(first)[:, :, :1, : grid[-1]]
    return fit_to_grid(_folded(np.concatenate([top, np.full_like(top, others)], axis=2)), grid)


def product(left: Array, right: Array, depth: int) -> Array:
    """The matrix product, where `depth` is the real length of its sums."""
    a, b = _unfolded(left), _unfolded(right)
    summands = [a[..., part] * b[..., part, :] * count for part, count in _parts(depth)]
    return _folded(sum(summands[1:], summands[0]))


def _parts(length: int) -> Iterator[tuple[slice, int]]:
    """The slices of an axis's first value and of its shared one, each with its count."""
    yield slice(1), 1
    if length > 1:
        yield slice(-1, None), length - 1


def _unfolded(x: Array) -> Array:
    """From [cases, places, columns] to [cases, matrices, rows, columns]."""
    return x.reshape(len(x), 2, 2, -1) if x.shape[1] == PLACES else x[:, None]


def _folded(x: Array) -> Array:
    """From [cases, matrices, rows, columns] to [cases, places, columns]."""
    if x.shape[1:3] == (1, 1):
        return x[:, 0]
    return np.broadcast_to(x, (len(x), 2, 2, x.shape[3])).reshape(len(x), PLACES, -1)
