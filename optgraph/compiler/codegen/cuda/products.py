"""The CUDA schedule of a product in float32 or float64: a block of threads for each tile."""

from dataclasses import dataclass

from tvm import tirx

from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Expr,
    Local,
    Memory,
    Value,
    ceil_div,
    i64,
    literal,
    minimum,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import Case, Elements
from optgraph.compiler.codegen.lowering.grid import Grid
from optgraph.format.plan import CUDA_THREADS, CUDA_TILE, PRODUCT_BLOCK

# The threads stand in a square, and each has every sixteenth row and column of the tile.
_SIDE = int(CUDA_THREADS**0.5)
# How many terms of the sums are in shared memory at a time.
_STEP = 8


@dataclass(frozen=True)
class _OneValue:
    """An element of the product that a thread has already loaded, as an operand."""

    value: Value

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return self.value

    def store(self, index: Expr, value: Value) -> None:
        raise TypeError("a product is only read")


def emit_product(grid: Grid, thread: Expr) -> None:
    grid.multiply_in_tiles(CUDA_TILE, lambda: _Product(grid, thread))


class _Product:
    """Emits the work on one tile, as `grid.Product` describes it.

    Each sum has its terms in the order that it has on a CPU.
    """

    def __init__(self, grid: Grid, thread: Expr) -> None:
        emitter = grid.emitter
        self._grid, self._emitter = grid, emitter
        self._dtype = dtype = grid.product_dtype
        self._tile = Local(emitter, dtype, CUDA_TILE * CUDA_TILE, "shared")
        self._factors = [Local(emitter, dtype, _STEP * CUDA_TILE, "shared") for _ in range(2)]
        self._row = emitter.let(quotient(thread, _SIDE))
        self._column = emitter.let(thread - self._row * _SIDE)

    def multiply(self, matrix: Expr, top: Expr, left: Expr) -> None:
        grid, emitter, let = self._grid, self._emitter, self._emitter.let
        (a, a_is_transposed), (b, b_is_transposed) = (
            grid.factor(x, matrix) for x in ("left", "right")
        )
        offsets = range(0, CUDA_TILE, _SIDE)
        has_work = let(tirx.And(top + self._row < grid.rows, left + self._column < grid.columns))
        with emitter.loop(let(ceil_div(grid.depth, PRODUCT_BLOCK))) as block:
            sums = {(r, c): Accumulator(emitter, self._dtype) for r in offsets for c in offsets}
            depth = let(minimum(grid.depth - block * PRODUCT_BLOCK, PRODUCT_BLOCK))
            with emitter.loop(let(ceil_div(depth, _STEP))) as step:
                first = let(block * PRODUCT_BLOCK + step * _STEP)
                # Wait until all have read the last step's factors, and the last tile.
                emitter.barrier()
                self._fetch(self._factors[0], a, not a_is_transposed, top, grid.rows, first)
                self._fetch(self._factors[1], b, b_is_transposed, left, grid.columns, first)
                emitter.barrier()
                with emitter.when(has_work), emitter.loop(minimum(grid.depth - first, _STEP)) as k:
                    rows, columns = (
                        {n: factor.load(k * CUDA_TILE + own + n) for n in offsets}
                        for factor, own in zip(
                            self._factors, (self._row, self._column), strict=True
                        )
                    )
                    for (r, c), total in sums.items():
                        total.add_product(rows[r], columns[c])
            with emitter.when(has_work):
                for (r, c), total in sums.items():
                    place = let((self._row + r) * CUDA_TILE + self._column + c)
                    with emitter.when(block > 0):
                        total.add(self._tile.load(place))
                    self._tile.store(place, total.value())
        emitter.barrier()

    def finish(self, case: Case, matrix: Expr, top: Expr, left: Expr) -> None:
        """The element-wise work on the tile, and on its mirror image."""
        grid, emitter, let = self._grid, self._emitter, self._emitter.let
        has_mirror = tirx.NE(top, left) if grid.is_symmetric else tirx.const(False, "bool")
        with emitter.loop(tirx.Select(has_mirror, i64(2), i64(1))) as side:
            first, start = (let(tirx.Select(side > 0, *x)) for x in ((left, top), (top, left)))
            width = let(minimum(grid.columns - start, CUDA_TILE))
            with emitter.share(let(minimum(grid.rows - first, CUDA_TILE) * width)) as index:
                i = let(quotient(index, width))
                j = let(index - i * width)
                place = i * CUDA_TILE + j
                if grid.is_symmetric:
                    place = tirx.Select(start + j > first + i, j * CUDA_TILE + i, place)
                row_operands = grid.row_operands(
                    matrix, first + i, _OneValue(self._tile.load(place))
                )
                Elements(emitter, case, row_operands, let(start + j), 1).store()

    def _fetch(
        self, target: Local, source: Memory, is_along: bool, origin: Expr, length: Expr, first: Expr
    ) -> None:
        """Copy some terms of a factor to shared memory, as [terms, tile], with 0 past its edges.

        With `is_along`, the terms of a sum are neighbours in the source.
        """
        emitter, depth, run = self._emitter, self._grid.depth, _STEP if is_along else CUDA_TILE
        with emitter.share(i64(_STEP * CUDA_TILE)) as index:
            slow = emitter.let(quotient(index, run))
            own, k = (slow, index - slow * run) if is_along else (index - slow * run, slow)
            target.store(k * CUDA_TILE + own, literal(0, self._dtype))
            with emitter.when(tirx.And(origin + own < length, first + k < depth)):
                place = (
                    (origin + own) * depth + first + k
                    if is_along
                    else (first + k) * length + origin + own
                )
                target.store(k * CUDA_TILE + own, source.load(place))
