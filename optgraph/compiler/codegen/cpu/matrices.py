"""The CPU schedules of a matrix rule's stages: bands of rows, and products in tiles.

A product is computed a tile at a time, so that its sums stay in the cache. For each block of terms,
both factors are first copied to the stack in the order in which they will be read. The innermost
loop then holds a *strip* of rows by a *panel* of two vectors in registers: with AVX2 and float32,
that is 6 rows by 16 columns.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.cpu.loops import (
    AHEAD,
    CACHE_LINE,
    in_vectors,
    prefetch_lines,
    range_loop,
)
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    broadcast_lanes,
    ceil_div,
    i64,
    literal,
    minimum,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import Case, Elements, guarded_cases
from optgraph.compiler.codegen.lowering.grid import Grid
from optgraph.format.plan import CPU_TILE, PRODUCT_BLOCK, Cpu

# This fixes the order in which a row is summed, so it is the same on every CPU.
_ROW_LANES = 16
# This many rows of a transposed left factor are copied at once. One strip would use a small part of
# each cache line, and the lines lie too far apart to stay in the cache until the next strip.
_TRANSPOSED_ROWS = 48


def emit_rows(grid: Grid) -> None:
    """Emit a stage that goes row by row, and may sum along rows and down bands."""
    emitter = grid.emitter
    for case in guarded_cases(emitter, grid.body, grid.kernel, grid.shared):
        with grid.each_band() as (band, matrix, first, count):
            _band(grid, case, band, matrix, first, count)


def _band(grid: Grid, case: Case, band: Expr, matrix: Expr, first: Expr, count: Expr) -> None:
    """Emit the work on one band, which is `count` rows of a matrix from the row `first`."""
    emitter = grid.emitter
    stores, along, down = grid.split(case)
    origin = emitter.let(band * grid.columns)
    for name in down:
        with emitter.loop(grid.columns) as column:
            grid.tensors[name].store(origin + column, literal(0, "float64"))

    with range_loop(emitter, first, first + count, 1) as row:
        row_operands = grid.row_operands(matrix, row)
        sums = {(x, n): Accumulator(emitter, "float64", n) for x in along for n in (_ROW_LANES, 1)}

        def work(column: Expr, lanes: int) -> None:
            elements = Elements(emitter, stores, row_operands, column, lanes)
            for name, summand in along.items():
                sums[name, lanes].add(broadcast_lanes(elements[summand], lanes))
            for name, summand in down.items():
                memory, value = grid.tensors[name], broadcast_lanes(elements[summand], lanes)
                total = tirx.Add(memory.load(origin + column, lanes).expr, value.expr)
                memory.store(origin + column, Value(total, "float64", lanes))
            elements.store()
            if lanes > 1:
                for memory in elements.tensors_read:
                    prefetch_lines(emitter, memory, column, lanes, AHEAD)

        in_vectors(emitter, grid.columns, _ROW_LANES, work)
        for name in along:
            sums[name, 1].add(sums[name, _ROW_LANES].total())
            grid.tensors[name].store(matrix * grid.rows + row, sums[name, 1].value())


def _on_stack(emitter: Emitter, dtype: str, length: int) -> Memory:
    """Memory on the stack that starts at a cache line.

    TVM aligns to just 16 bytes, and every vector would then lie in two lines.
    """
    room = emitter.register(dtype, "room", length + CACHE_LINE)
    address = tirx.reinterpret("int64", room.data) + (CACHE_LINE - 1)
    return Memory(emitter, tirx.BitwiseAnd(address, i64(-CACHE_LINE)), dtype)


@dataclass(frozen=True)
class _TileRow:
    """One row of a finished tile, indexed by the columns of the whole matrix."""

    tile: Memory
    origin: Expr

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return self.tile.load(self.origin + index, lanes)

    def store(self, index: Expr, value: Value) -> None:
        raise TypeError("a product is only read")


def emit_product(grid: Grid, cpu: Cpu) -> None:
    grid.multiply_in_tiles(CPU_TILE, lambda: _Product(grid, cpu))


def _vector_bytes(cpu: Cpu) -> int:
    if "avx512f" in cpu.features:
        return 64
    return 32 if "avx" in cpu.features else 16


class _Product:
    """Emits the work on one tile of a product, as `grid.Product` describes it."""

    def __init__(self, grid: Grid, cpu: Cpu) -> None:
        emitter = grid.emitter
        self._grid, self._emitter = grid, emitter
        self._dtype = dtype = grid.product_dtype
        vector = _vector_bytes(cpu)
        self._lanes = lanes = vector // dtypes.itemsize(dtype)
        has_32_registers = vector == 64 or not cpu.platform.startswith("x86_64")
        self._strip, self._panel = 12 if has_32_registers else 6, 2 * lanes
        self._tile = _on_stack(emitter, dtype, CPU_TILE * CPU_TILE)
        self._left_rows = _TRANSPOSED_ROWS if grid.with_layout("left transposed") else self._strip
        self._left = _on_stack(emitter, dtype, self._left_rows * PRODUCT_BLOCK)
        self._right = _on_stack(emitter, dtype, PRODUCT_BLOCK * CPU_TILE)
        # What lies beyond an edge is multiplied too, and a subnormal number there would be slow.
        for block, width in ((self._left, self._left_rows), (self._right, CPU_TILE)):
            with range_loop(emitter, i64(0), i64(width * PRODUCT_BLOCK), lanes) as index:
                block.store(index, literal(0, dtype, lanes))

    def multiply(self, matrix: Expr, top: Expr, left: Expr) -> None:
        grid, emitter, let = self._grid, self._emitter, self._emitter.let
        height, width = (
            let(minimum(grid.rows - top, CPU_TILE)),
            let(minimum(grid.columns - left, CPU_TILE)),
        )
        a, b = grid.factor("left", matrix), grid.factor("right", matrix)
        with emitter.loop(let(ceil_div(grid.depth, PRODUCT_BLOCK))) as block:
            first = let(block * PRODUCT_BLOCK)
            depth = let(minimum(grid.depth - first, PRODUCT_BLOCK))
            self._copy_right(*b, first, depth, left, width)
            with emitter.loop(let(ceil_div(height, self._strip))) as strip:
                row = let(strip * self._strip)
                # The strip's first row among those that are on the stack.
                held = let(row - quotient(row, self._left_rows) * self._left_rows)
                with emitter.when(held < 1):
                    count = let(minimum(height - row, self._left_rows))
                    self._copy_left(*a, first, depth, top + row, count)
                needed = (
                    minimum(width, top + row + self._strip - left) if grid.is_symmetric else width
                )
                with emitter.loop(let(ceil_div(needed, self._panel))) as panel:
                    self._multiply_panel(a[1], depth, row, held, panel, first > 0)

    def finish(self, case: Case, matrix: Expr, top: Expr, left: Expr) -> None:
        """The element-wise work on the tile, and on its mirror image."""
        grid, emitter, let = self._grid, self._emitter, self._emitter.let
        is_off_diagonal = (
            let(tirx.NE(top, left)) if grid.is_symmetric else tirx.const(False, "bool")
        )
        with emitter.loop(tirx.Select(is_off_diagonal, i64(2), i64(1))) as side:
            is_mirror = side > 0
            if grid.is_symmetric:
                with emitter.when(tirx.Or(is_mirror, tirx.Not(is_off_diagonal))):
                    self._mirror(let(minimum(grid.columns - left, CPU_TILE)), is_off_diagonal)
            first, start = (let(tirx.Select(is_mirror, *x)) for x in ((left, top), (top, left)))
            with emitter.loop(minimum(grid.rows - first, CPU_TILE)) as row:
                row_operands = grid.row_operands(
                    matrix, first + row, _TileRow(self._tile, row * CPU_TILE - start)
                )
                in_vectors(
                    emitter,
                    let(minimum(grid.columns - start, CPU_TILE)),
                    self._lanes,
                    lambda x, lanes: Elements(
                        emitter, case, row_operands, let(start + x), lanes
                    ).store(),
                )

    def _multiply_panel(
        self, is_transposed: bool, depth: Expr, row: Expr, held: Expr, panel: Expr, adds: Expr
    ) -> None:
        """Sum `depth` terms for one strip and panel, into the tile.

        With `adds`, the tile already holds the sums of earlier blocks.
        """
        emitter, lanes, strip = self._emitter, self._lanes, self._strip
        cells = [(r, c) for r in range(strip) for c in range(0, self._panel, lanes)]
        sums = {cell: Accumulator(emitter, self._dtype, lanes) for cell in cells}
        with emitter.loop(depth) as k:
            origin = emitter.let((panel * PRODUCT_BLOCK + k) * self._panel)
            b = {c: self._right.load(origin + c, lanes) for c in range(0, self._panel, lanes)}
            for r in range(strip):
                a = self._left.load(
                    k * self._left_rows + held + r if is_transposed else k + r * PRODUCT_BLOCK
                )
                for c, vector in b.items():
                    sums[r, c].add_product(broadcast_lanes(a, lanes), vector)
            for c in b:
                emitter.prefetch(self._right.address_of(origin + c) + AHEAD)
        origin = emitter.let(row * CPU_TILE + panel * self._panel)
        with emitter.when(adds):
            for r, c in cells:
                sums[r, c].add(self._tile.load(origin + (r * CPU_TILE + c), lanes))
        for r, c in cells:
            self._tile.store(origin + (r * CPU_TILE + c), sums[r, c].value())

    def _copy_left(
        self, source: Memory, is_transposed: bool, first: Expr, depth: Expr, row: Expr, count: Expr
    ) -> None:
        """Copy `depth` terms from `first`, of `count` rows of the left factor, to the stack."""
        grid, lanes = self._grid, self._lanes
        if is_transposed:
            shape = depth, count
            self._copy(
                source,
                first * grid.rows + row,
                grid.rows,
                shape,
                lanes,
                self._left,
                lambda k, r: k * self._left_rows + r,
            )
        else:
            shape = count, depth
            self._copy(
                source,
                row * grid.depth + first,
                grid.depth,
                shape,
                lanes,
                self._left,
                lambda r, k: r * PRODUCT_BLOCK + k,
            )

    def _copy_right(
        self, source: Memory, is_transposed: bool, first: Expr, depth: Expr, left: Expr, width: Expr
    ) -> None:
        """Copy `depth` terms from `first`, of `width` columns of the right factor, by panel."""
        grid, emitter, lanes = self._grid, self._emitter, self._lanes

        def place(k: Expr, column: Expr) -> Expr:
            panel = tirx.RShift(column, i64(self._panel.bit_length() - 1))
            return (panel * (PRODUCT_BLOCK - 1) + k) * self._panel + column

        if not is_transposed:
            origin = first * grid.columns + left
            self._copy(source, origin, grid.columns, (depth, width), lanes, self._right, place)
            return

        def load(column: Expr, k: Expr, lanes: int) -> Value:
            return source.load((left + column) * grid.depth + first + k, lanes)

        def copy_columns(column: Expr, count: int) -> None:
            def copy(k: Expr, length: int) -> None:
                if count == length == lanes:
                    square = _transposed(
                        emitter, [load(column + n, k, lanes) for n in range(lanes)]
                    )
                    for n, vector in enumerate(square):
                        self._right.store(place(k + n, column), vector)
                    return
                with emitter.loop(i64(count)) as n:
                    self._right.store(place(k, column + n), load(column + n, k, 1))

            if count == lanes:
                in_vectors(emitter, depth, lanes, copy)
            else:
                with emitter.loop(depth) as k:
                    copy(k, 1)

        in_vectors(emitter, width, lanes, copy_columns)

    def _copy(
        self,
        source: Memory,
        origin: Expr,
        stride: Expr,
        shape: tuple[Expr, Expr],
        lanes: int,
        target: Memory,
        place: Callable[[Expr, Expr], Expr],
    ) -> None:
        """Copy a rectangle whose rows are `stride` apart. `place(i, j)` says where each goes."""
        with self._emitter.loop(shape[0]) as i:
            start = self._emitter.let(origin + i * stride)
            in_vectors(
                self._emitter,
                shape[1],
                lanes,
                lambda j, count: target.store(place(i, j), source.load(start + j, count)),
            )

    def _mirror(self, side: Expr, is_whole: Expr) -> None:
        """Transpose the tile if `is_whole`, and else copy its lower triangle to the upper."""
        emitter, lanes, tile = self._emitter, self._lanes, self._tile

        def load(i: Expr, j: Expr) -> list[Value]:
            return [tile.load((i + n) * CPU_TILE + j, lanes) for n in range(lanes)]

        def store(i: Expr, j: Expr, rows: list[Value]) -> None:
            for n, row in enumerate(rows):
                tile.store((i + n) * CPU_TILE + j, row)

        end = side + (lanes - 1)
        with (
            range_loop(emitter, i64(0), end, lanes) as i,
            range_loop(emitter, i64(0), i + lanes, lanes) as j,
        ):
            lower, upper = load(i, j), load(j, i)
            mirrored = _transposed(emitter, lower)
            store(j, i, mirrored)
            with emitter.when(tirx.And(is_whole, j < i)):
                store(i, j, _transposed(emitter, upper))
            with emitter.when(tirx.And(tirx.Not(is_whole), tirx.EQ(i, j))):
                picks = ([c + lanes if c > n else c for c in range(lanes)] for n in range(lanes))
                store(i, j, list(map(_shuffled, lower, mirrored, picks)))


def _shuffled(a: Value, b: Value, picks: list[int]) -> Value:
    """A vector of the lanes `picks`, counted through `a` and then `b`."""
    return Value(tirx.Shuffle([a.expr, b.expr], picks), a.dtype, a.lanes)


def _transposed(emitter: Emitter, rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by interleaving its halves once for each index bit."""
    lanes, half = len(rows), len(rows) // 2
    picks = [[first + n // 2 + lanes * (n % 2) for n in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        mixed = (_shuffled(rows[n], rows[n + half], x) for n in range(half) for x in picks)
        rows = [Value(emitter.opaque(x.expr), x.dtype, lanes) for x in mixed]
    return rows
