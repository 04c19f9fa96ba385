"""The loops that the CPU's schedules share."""

import contextlib
from collections.abc import Callable, Iterator

from optgraph.base import dtypes
from optgraph.compiler.codegen.lowering.emitter import Emitter, Expr, Memory, i64
from optgraph.compiler.codegen.lowering.grid import quotient

# In bytes. The second is how far a loop prefetches where no schedule chooses that.
CACHE_LINE, AHEAD = 64, 1024


@contextlib.contextmanager
def stepping(emitter: Emitter, first: Expr, end: Expr, lanes: int) -> Iterator[Expr]:
    with emitter.loop(emitter.let(quotient(end - first, lanes))) as number:
        yield emitter.let(first + number * lanes)


def in_vectors(
    emitter: Emitter, count: Expr, lanes: int, work: Callable[[Expr, int], None]
) -> None:
    """Whole vectors, then single elements."""
    whole = emitter.let(quotient(count, lanes) * lanes)
    for first, end, width in ((i64(0), whole, lanes), (whole, count, 1)):
        with stepping(emitter, first, end, width) as index:
            work(index, width)


def prefetch_lines(emitter: Emitter, memory: Memory, index: Expr, count: int, ahead: int) -> None:
    for offset in range(0, count * dtypes.itemsize(memory.dtype), CACHE_LINE):
        emitter.prefetch(memory.address_of(index) + (ahead + offset))
