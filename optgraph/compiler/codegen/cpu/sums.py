"""The CPU schedules of the kernels that add up partial sums."""

from optgraph.compiler.codegen.emitter import Accumulator, Emitter, Memory, i64, quotient
from optgraph.format.plan import CallRow, Task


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
