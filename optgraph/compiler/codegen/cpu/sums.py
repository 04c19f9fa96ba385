"""The CPU schedules of the sums that a sweep reports, and of adding up partial sums."""

from tvm import tirx

from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    i64,
    literal,
    quotient,
    span,
)
from optgraph.format.plan import CallRow, Task

# This fixes the order of a reported sum. A sweep's vectors have a multiple of it.
_LANES = 8


class LaneSums:
    """A sweep's reported sum. An element's lane depends on its index, and on no schedule."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self._sums = emitter, Accumulator(emitter, "float64", _LANES)

    def load(self, index: Expr, lanes: int = 1) -> Value:
        raise TypeError("a reported sum is only added to")

    def store(self, index: Expr, value: Value) -> None:
        if value.lanes == 1:
            lane = tirx.Broadcast(tirx.BitwiseAnd(index, i64(_LANES - 1)), _LANES)
            is_own, zeros = tirx.EQ(span(i64(0), _LANES), lane), literal(0, "float64", _LANES)
            parts = [tirx.Select(is_own, tirx.Broadcast(value.expr, _LANES), zeros.expr)]
        else:
            firsts = range(0, value.lanes, _LANES)
            parts = [tirx.Shuffle([value.expr], list(range(n, n + _LANES))) for n in firsts]
        for part in parts:
            self._sums.add(Value(part, "float64", _LANES))

    def total(self) -> Value:
        return self._sums.total()


def emit_fold(emitter: Emitter, task: Memory, call: Memory) -> None:
    """Emit `plan.FOLD`, which sums [batch, parts, width] to [batch, width].

    A task computes a run of the results.
    """
    count, width, start = call[CallRow.ROWS], call[CallRow.SIZE], task[Task.START]
    source, target = (Memory(emitter, call[CallRow.ADDRESSES + n], "float64") for n in (0, 1))
    with emitter.loop(task[Task.COUNT]) as number:
        index, total = emitter.let(start + number), Accumulator(emitter, "float64")
        first = emitter.let(index + quotient(index, width) * (count - 1) * width)
        with emitter.loop(count) as part:
            total.add(source.load(first + part * width))
        target.store(index, total.value())


def emit_total(emitter: Emitter, task: Memory) -> None:
    """Emit `plan.TOTAL`, which adds up the sums of a tensor's chunks."""
    chunks, total = Memory(emitter, task[Task.CALL], "float64"), Accumulator(emitter, "float64")
    with emitter.loop(task[Task.COUNT]) as chunk:
        total.add(chunks.load(chunk))
    Memory(emitter, task[Task.RESULT], "float64").store(i64(0), total.value())
