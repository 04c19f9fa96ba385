"""The loops that the CPU's schedules share."""

import contextlib
from collections.abc import Callable, Iterator

from optgraph.base import dtypes
from optgraph.compiler.codegen.emitter import Emitter, Expr, Memory, i64, quotient

CACHE_LINE = 64
# How many bytes ahead a loop prefetches, where no schedule chooses that.
AHEAD = 1024


@contextlib.contextmanager
def range_loop(emitter: Emitter, first: Expr, end: Expr, lanes: int) -> Iterator[Expr]:
    """Loop over the start of each whole vector of `lanes` between `first` and `end`."""
    with emitter.loop(emitter.let(quotient(end - first, lanes))) as number:
        yield emitter.let(first + number * lanes)


def in_vectors(
    emitter: Emitter, count: Expr, lanes: int, work: Callable[[Expr, int], None]
) -> None:
    """Cover `count` elements by `work(index, lanes)`: in whole vectors, and then one by one."""
    whole = emitter.let(quotient(count, lanes) * lanes)
    for first, end, width in ((i64(0), whole, lanes), (whole, count, 1)):
        with range_loop(emitter, first, end, width) as index:
            work(index, width)


def prefetch_lines(emitter: Emitter, memory: Memory, index: Expr, count: int, ahead: int) -> None:
    """Prefetch the cache lines that lie `ahead` bytes past `count` elements from `index`."""
    for offset in range(0, count * dtypes.itemsize(memory.dtype), CACHE_LINE):
        emitter.prefetch(memory.address_of(index) + (ahead + offset))
