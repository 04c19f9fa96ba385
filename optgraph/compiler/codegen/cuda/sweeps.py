"""The CUDA schedules of a sweep and of a reduction: a block of threads for each task."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from tvm import tirx

from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.cuda.packets import Packets, lanes_for
from optgraph.compiler.codegen.cuda.threads import Threads
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Expr,
    Memory,
    Value,
    ceil_div,
    i64,
    quotient,
)
from optgraph.compiler.codegen.lowering.blocks import Block, block_scale_sources
from optgraph.compiler.codegen.lowering.elements import (
    Case,
    Elements,
    Operands,
    guarded_cases,
    summand,
    with_running_sums,
)
from optgraph.compiler.codegen.lowering.table import Table
from optgraph.compiler.codegen.planning.function import Body
from optgraph.format.plan import WARP, Kernel, Task
from optgraph.format.spec import BLOCK


class _ThreadSum(Accumulator):
    """One thread's part of a sweep's reported sum."""

    def load(self, index: Expr, lanes: int = 1) -> Value:
        raise TypeError("a reported sum is only added to")

    def store(self, index: Expr, value: Value) -> None:
        self.add(value)


class Chunk:
    """The loops over the elements of one task, as `kernel.Walk` describes them."""

    def __init__(self, threads: Threads, task: Memory, operands: Operands, count: Expr) -> None:
        self._threads, self._task, self._operands = threads, task, operands
        self._count, self._lanes = count, lanes_for(operands)

    def sweep(self, body: Body, kernel: Kernel) -> None:
        """Emit a sweep: first the packets that fill whole warps, and then the rest.

        The threads of a warp thus never take different branches in the first part.
        """
        threads, lanes = self._threads, self._lanes
        operands, sums = with_running_sums(self._operands, lambda: _ThreadSum(threads, "float64"))
        guarded = functools.partial(Packets.guarded, count=self._count)
        for case in guarded_cases(threads, body, kernel, operands):
            store = functools.partial(self._store, case, operands)
            are_aligned = Packets(threads, case, operands, lanes).are_aligned()
            whole = quotient(self._count, WARP * lanes) * WARP
            whole = threads.let(tirx.Select(are_aligned, whole, i64(0)))
            with threads.share(whole) as number:
                store(threads.let(number * lanes), lanes, Packets.whole)

            if sums:
                # Each thread goes on with its own packets, so no sum depends on the alignment.
                following = (
                    threads.thread
                    + threads.turns(threads.thread, whole, threads.count) * threads.count
                )
                end = ceil_div(self._count, WARP * lanes) * WARP
                with threads.stride(following, end, threads.count) as number:
                    store(threads.let(number * lanes), lanes, guarded)
                continue
            tail_lanes, start = _fewest_lanes(case), threads.let(whole * lanes)
            with threads.share(ceil_div(self._count - start, WARP * tail_lanes) * WARP) as number:
                store(threads.let(start + number * tail_lanes), tail_lanes, guarded)
        for own, result in sums:
            _store_sum(threads, result, own)

    def sweep_table(self, table: Table) -> None:
        """Emit a table's sweep. Neighbouring threads take neighbouring elements of a row."""
        threads = self._threads
        whole, sums = with_running_sums(self._operands, lambda: _ThreadSum(threads, "float64"))
        guarded = functools.partial(Packets.guarded, count=self._count)
        for case in table.cases(whole, are_named=False):
            lanes = _fewest_lanes(case)
            with self._share_rows(table.first_row, table.row_count, lanes) as (row, column):
                is_other = tirx.Not(table.is_named(row))
                with threads.when(is_other):
                    self._store(case, table.other_row(whole, row), column, lanes, guarded)
        for case in table.cases(whole, are_named=True):
            lanes, first = _fewest_lanes(case), table.first_position
            with self._share_rows(first, table.position_count, lanes) as (position, column):
                self._store(case, table.named_row(whole, position), column, lanes, guarded)
        for own, result in sums:
            _store_sum(threads, result, own)

    @contextlib.contextmanager
    def _share_rows(self, first: Expr, rows: Expr, lanes: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop that gives each thread a row's number, and the first of its `lanes` columns."""
        threads, row_length = self._threads, self._count
        with threads.share(threads.let(quotient(rows * row_length, lanes))) as number:
            row = threads.let(quotient(number * lanes, row_length))
            yield threads.let(first + row), threads.let(number * lanes - row * row_length)

    def reduce(self, body: Body, kernel: Kernel) -> None:
        threads, name, case = self._threads, summand(body, kernel), Case(body, kernel)
        own = Accumulator(threads, case.types[name].dtype)
        packets = Packets(threads, case, self._operands, self._lanes)
        for elements in packets.in_fixed_order(self._count, threads.thread, threads.count):
            own.add(elements[name])
        store_block_sum(threads, self._task, own)

    def _store(
        self,
        case: Case,
        operands: Operands,
        first: Expr,
        lanes: int,
        walk: Callable[[Packets, Expr], Iterator[Elements]],
    ) -> None:
        """Emit the stores of one thread's packet, whose elements `walk` goes through.

        With 8-bit state, neighbouring threads hold a block between them.
        """
        threads = self._threads

        def store(case: Case, operands: Operands) -> None:
            for elements in walk(Packets(threads, case, operands, lanes), first):
                elements.store()

        if not block_scale_sources(case):
            store(case, operands)
            return
        over_team = functools.partial(threads.team_maximum, team=BLOCK // lanes)
        block = Block(threads, case, operands, first, lanes, over_team)
        block.clear(1)
        store(*block.first_pass())
        store(*block.second_pass(1))


def _fewest_lanes(case: Case) -> int:
    """The fewest elements that a thread can take. Where there are scales, a warp takes a block."""
    return BLOCK // WARP if block_scale_sources(case) else 1


def store_block_sum(threads: Threads, task: Memory, own: Accumulator) -> None:
    """Add up what each thread has summed, and store that as the task's result."""
    _store_sum(threads, Memory(threads, task[Task.RESULT], "float64"), own)


def _store_sum(threads: Threads, result: Memory, own: Accumulator) -> None:
    total = threads.team_sum(cast(threads, own.value(), "float64"), threads.count)
    with threads.when(threads.thread < 1):
        result.store(i64(0), total)
