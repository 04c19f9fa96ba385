"""Run generated CPU kernels on a state's memory."""

from collections.abc import Callable, Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.plan import CHUNK, ENTRY, LARGEST_CHUNK, SCALARS, Plan, Schedule, Task
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch, Combiner
from optgraph.runtime.backends.library import load_function, target_of
from optgraph.runtime.backends.pool import Pool, Team
from optgraph.runtime.backends.tables import BLOCK, KERNEL, ZEROS, Supply, Tables

# Below this, waking a thread takes longer than the work that it would do.
_ELEMENTS_PER_THREAD = 2 * CHUNK
_ZEROS = np.zeros(LARGEST_CHUNK)


def _sweep_chunk(spec: Spec, threads: int) -> int:
    """Each chunk restarts the CPU's own prefetching, but threads need many to finish together."""
    share = sum(parameter.size for parameter in spec.parameters) // (32 * threads)
    return CHUNK * min(max(share // CHUNK, 1), LARGEST_CHUNK // CHUNK)


class CpuBackend:
    """Builds its tables once. A step then writes only the addresses that it was given."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        sources: Mapping[str, str],
        schedule: Schedule,
        arrays: Mapping[str, Array],
        threads: int,
    ) -> None:
        self.target = target_of(sources[SCALARS])
        self._functions = {name: load_function(source, ENTRY) for name, source in sources.items()}
        self._arrays = dict(arrays)
        threads = min(threads, schedule.threads or threads)
        self._tables = tables = Tables(spec, plan, schedule.chunk or _sweep_chunk(spec, threads))
        self._block = block = tables.image.copy()
        handles = {name: function.__chandle__() for name, function in self._functions.items()}
        tables.link(block, {name: array.ctypes.data for name, array in arrays.items()})
        tables.link(block, {KERNEL + name: handle for name, handle in handles.items()})
        tables.link(block, {BLOCK: block.ctypes.data, ZEROS: _ZEROS.ctypes.data})
        self._supply = Supply(spec, plan, tables, block, arrays, handles)

        tasks = tables.tasks_in(block)
        # Each stretch of tasks is one native call: its address, its count, and what precedes it.
        self._stretches: list[tuple[int, int, Callable[[], None] | None]]
        self._stretches = [(tasks.ctypes.data, len(tasks), None)]
        self._useful_threads = int(tasks[:, Task.COUNT].sum()) // _ELEMENTS_PER_THREAD
        self._pool = Pool(self.target, min(threads, self._useful_threads))

    def step(self, batch: Batch) -> None:
        self._supply(batch)
        for address, count, combine in self._stretches:
            if combine:
                combine()
            self._pool.run(address, count)

    def relocate(self, addresses: Mapping[str, int]) -> None:
        self._tables.link(self._block, addresses)

    def borrow(self, team: Team | None) -> None:
        """Run on these threads instead of our own."""
        self._pool.team = team if self._useful_threads > 1 else None

    def combine_sums(self, combiner: Combiner) -> None:
        tasks = self._tables.tasks_in(self._block)
        pauses = self._tables.parameter_sums(self._block.view(np.float64))
        self._stretches = []
        for first, end, sums in zip(
            [0, *pauses], [*pauses, len(tasks)], [None, *pauses.values()], strict=True
        ):
            stretch = tasks[first:end]
            stretch[:, Task.AFTER] -= first
            self._stretches.append(
                (stretch.ctypes.data, len(stretch), combiner(sums) if sums else None)
            )
