"""What only sparse gradients need on a CPU: summing repeated rows, and fetching rows ahead."""

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.cpu.loops import CACHE_LINE, in_vectors
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    ceil_div,
    minimum,
)
from optgraph.compiler.codegen.lowering.elements import Case, Operands
from optgraph.compiler.codegen.lowering.table import Table
from optgraph.format.plan import Kernel, RowSum, Task
from optgraph.format.summing import SumRowsCall

_LANES = 16
_ROWS_AHEAD = 4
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

    with emitter.loop(task[Task.COUNT]) as number:
        position = emitter.let(task[Task.START] + number)
        first, end = (bounds.load(position + n).expr for n in (0, 1))
        target = sums.shifted(position * row_length)

        def add(index: Expr, lanes: int) -> None:
            total = Accumulator(emitter, wide.dtype, lanes)
            with emitter.when(position < kept):
                total.add(target.load(index, lanes))
            with emitter.loop(end - first) as repeat:
                start = order.load(first + repeat).expr * row_length
                total.add(cast(emitter, values.load(start + index, lanes), wide.dtype))
            target.store(index, total.value())

        with emitter.when(tirx.LT(first, end)):
            in_vectors(emitter, row_length, _LANES, add)
