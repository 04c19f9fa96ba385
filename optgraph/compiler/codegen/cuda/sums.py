"""The CUDA schedules of the stages that go by rows and columns, and of adding up partial sums.

`runtime/backends/cuda_division.py` divides these into tasks. It chooses the size of a team from the
shape alone, so the order of each sum is fixed, and puts it in the last word of the call.
"""

from collections.abc import Iterator

from tvm import tirx

from optgraph.compiler.codegen.cuda.packets import Packets
from optgraph.compiler.codegen.cuda.sweeps import store_block_sum
from optgraph.compiler.codegen.cuda.threads import Threads
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Expr,
    Local,
    Memory,
    Value,
    ceil_div,
    i64,
    minimum,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import Case, Elements, guarded_cases
from optgraph.compiler.codegen.lowering.grid import Grid
from optgraph.format.plan import BAND, CUDA_ROW_LANES, CUDA_THREADS, NO_TEAM, CallRow, Task


def emit_rows(threads: Threads, task: Memory, grid: Grid) -> None:
    """Emit a stage that goes by rows. A task goes along rows or, with no team, down bands."""
    team = grid.team
    for case in guarded_cases(threads, grid.body, grid.kernel, grid.shared):
        stores, along, down = grid.split(case)
        if along or stores.stores():
            with threads.when(tirx.NE(team, i64(NO_TEAM))):
                _along_rows(threads, task, grid, stores, along, team)
        if down:
            with threads.when(tirx.EQ(team, i64(NO_TEAM))):
                _down_bands(threads, task, grid, stores, down)


def _along_rows(
    threads: Threads, task: Memory, grid: Grid, case: Case, sums: dict[str, str], team: Expr
) -> None:
    """Emit the stores and the sums along rows, with a team of threads for each row.

    The task counts the rows of all matrices.
    """
    let, start, count = threads.let, task[Task.START], task[Task.COUNT]
    own_team, teams = let(quotient(threads.thread, team)), let(quotient(threads.count, team))
    member = let(threads.thread - own_team * team)
    with threads.stride(i64(0), count, teams) as first:
        number, has_row = let(start + first + own_team), let(first + own_team < count)
        totals = {name: Accumulator(threads, "float64") for name in sums}
        with threads.when(has_row):
            matrix = let(quotient(number, grid.rows))
            row_operands = grid.row_operands(matrix, number - matrix * grid.rows)
            packets = Packets(threads, case, row_operands, CUDA_ROW_LANES)
            for elements in packets.in_fixed_order(grid.columns, member, team):
                for name, summand in sums.items():
                    totals[name].add(elements[summand])
                elements.store()
        for name, own in totals.items():
            total = threads.team_sum(own.value(), team)
            with threads.when(tirx.And(has_row, member < 1)):
                grid.tensors[name].store(number, total)


def _down_bands(
    threads: Threads, task: Memory, grid: Grid, case: Case, sums: dict[str, str]
) -> None:
    """Emit the sums down bands, with a thread for each packet of columns in each band.

    The task counts those packets.
    """
    let, lanes, start = threads.let, CUDA_ROW_LANES, task[Task.START]
    across, bands = let(ceil_div(grid.columns, lanes)), let(ceil_div(grid.rows, BAND))
    with threads.share(task[Task.COUNT]) as number:
        band = let(quotient(start + number, across))
        column = let((start + number - band * across) * lanes)
        matrix = let(quotient(band, bands))
        top = let((band - matrix * bands) * BAND)
        height = let(minimum(grid.rows - top, BAND))
        totals = [{name: Accumulator(threads, "float64") for name in sums} for _ in range(lanes)]

        def in_row(row: Expr) -> Packets:
            return Packets(threads, case, grid.row_operands(matrix, top + row), lanes)

        def add(packet: Iterator[Elements]) -> None:
            for lane, elements in enumerate(packet):
                for name, summand in sums.items():
                    totals[lane][name].add(elements[summand])

        has_whole_packets = tirx.EQ(across * lanes, grid.columns)
        is_whole = let(tirx.And(in_row(i64(0)).are_aligned(), has_whole_packets))
        with threads.when(is_whole), threads.loop(height) as row:
            add(in_row(row).whole(column))
        with threads.when(tirx.Not(is_whole)), threads.loop(height) as row:
            add(in_row(row).guarded(column, grid.columns))
        for lane, own in enumerate(totals):
            with threads.when(column + lane < grid.columns):
                for name, total in own.items():
                    grid.tensors[name].store(band * grid.columns + column + lane, total.value())


def emit_fold(threads: Threads, task: Memory, call: Memory) -> None:
    """Emit `plan.FOLD`, which sums [batch, parts, width] to [batch, width].

    Neighbouring threads take neighbouring results, so here the members of a team lie apart.
    """
    let, count, width = threads.let, call[CallRow.ROWS], call[CallRow.SIZE]
    source, target = (Memory(threads, call[CallRow.ADDRESSES + n], "float64") for n in (0, 1))
    team = call[CallRow.ADDRESSES + 2]
    teams = let(quotient(threads.count, team))
    member = let(quotient(threads.thread, teams))
    own_team = let(threads.thread - member * teams)
    index, has_result = let(task[Task.START] + own_team), let(own_team < task[Task.COUNT])

    own = Accumulator(threads, "float64")
    with threads.when(has_result):
        first = let(index + quotient(index, width) * (count - 1) * width)
        with threads.stride(member, count, team) as part:
            own.add(source.load(first + part * width))
    sums = Local(threads, "float64", CUDA_THREADS, "shared")
    sums.store(threads.thread, own.value())
    for level in range(1, CUDA_THREADS.bit_length()):
        half = CUDA_THREADS >> level
        with threads.when(teams <= half):
            threads.barrier()
            with threads.when(threads.thread < half):
                pair = (sums.load(threads.thread + offset).expr for offset in (0, half))
                sums.store(threads.thread, Value(tirx.Add(*pair), "float64"))
    with threads.when(tirx.And(has_result, member < 1)):
        target.store(index, sums.load(threads.thread))


def emit_total(threads: Threads, task: Memory) -> None:
    """Emit `plan.TOTAL`, which adds up the sums of a tensor's chunks."""
    chunks, own = Memory(threads, task[Task.CALL], "float64"), Accumulator(threads, "float64")
    with threads.share(task[Task.COUNT]) as chunk:
        own.add(chunks.load(chunk))
    store_block_sum(threads, task, own)
