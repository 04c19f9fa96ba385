"""What only sparse gradients need on a CPU: summing repeated rows, and fetching rows ahead."""

from collections.abc import Iterator

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.cpu.loops import CACHE_LINE, range_loop
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    ceil_div,
    i64,
    minimum,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import Case, Operands
from optgraph.compiler.codegen.lowering.table import Table
from optgraph.format.plan import Kernel, RowSum, Task
from optgraph.format.summing import SumRowsCall

# The count of a row's repeats is hard to predict, so each walk through them takes much of the row.
_LANES = (64, 16, 1)
_ROWS_AHEAD = 8
# The CPU's own prefetching takes over within a longer row.
_MOST_LINES_AHEAD = 16


def prefetch_row(
    emitter: Emitter, table: Table, case: Case, whole: Operands, position: Expr
) -> None:
    """Prefetch what a case writes in the named row that comes a few positions later."""
    row = table.row_at(minimum(position + _ROWS_AHEAD, table.end_position - 1))
    for name in case.stores():
        if isinstance(memory := whole.tensors[name], Memory):
            _prefetch(emitter, memory, row, table.row_length)


def _prefetch(emitter: Emitter, memory: Memory, row: Expr, row_length: Expr) -> None:
    address = emitter.let(memory.address_of(row * row_length))
    lines = ceil_div(row_length * dtypes.itemsize(memory.dtype), CACHE_LINE)
    with emitter.loop(minimum(lines, _MOST_LINES_AHEAD)) as line:
        emitter.prefetch(address + line * CACHE_LINE)


def emit_sum_rows(emitter: Emitter, kernel: Kernel, task: Memory) -> None:
    """Emit the kernel whose call `SumRowsCall` describes."""
    call, (given, wide) = Memory(emitter, task[Task.CALL], "int64", "call"), kernel.arguments
    values = Memory(emitter, call[SumRowsCall.VALUES], given.dtype)
    bounds, order, row_sum = (
        Memory(emitter, call[word], "int64")
        for word in (SumRowsCall.BOUNDS, SumRowsCall.ORDER, SumRowsCall.ROW_SUM)
    )
    sums = Memory(emitter, row_sum[RowSum.SUMS], wide.dtype)
    row_length, kept = call[SumRowsCall.ROW_LENGTH], call[SumRowsCall.KEPT]
    last_position = emitter.let(task[Task.START] + task[Task.COUNT])
    last_bound = bounds.load(last_position).expr

    with emitter.loop(task[Task.COUNT]) as number:
        position = emitter.let(task[Task.START] + number)
        first, end = (bounds.load(position + n).expr for n in (0, 1))
        target = sums.shifted(position * row_length)
        # A row's first values lie anywhere in the gradient.
        ahead = bounds.load(minimum(position + _ROWS_AHEAD, last_position)).expr
        with emitter.when(ahead < last_bound):
            _prefetch(emitter, values, order.load(ahead).expr, row_length)

        with emitter.when(tirx.LT(first, end)):
            for lanes, index in _in_ever_smaller_vectors(emitter, row_length):
                total = Accumulator(emitter, wide.dtype, lanes)
                with emitter.when(position < kept):
                    total.add(target.load(index, lanes))
                with emitter.loop(end - first) as repeat:
                    start = order.load(first + repeat).expr * row_length
                    total.add(cast(emitter, values.load(start + index, lanes), wide.dtype))
                target.store(index, total.value())


def _in_ever_smaller_vectors(emitter: Emitter, count: Expr) -> Iterator[tuple[int, Expr]]:
    """Cover `count` elements by a loop for each of `_LANES`. Yields its lanes and its index."""
    first = i64(0)
    for lanes in _LANES:
        with range_loop(emitter, first, count, lanes) as index:
            yield lanes, index
        first = emitter.let(quotient(count, lanes) * lanes)
