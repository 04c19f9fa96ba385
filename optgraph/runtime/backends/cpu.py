"""Run generated CPU kernels on a state's memory."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import summing
from optgraph.format.plan import (
    CHUNK,
    LARGEST_CHUNK,
    SPARSE_REDUCE,
    SPARSE_SWEEP,
    Kernel,
    Plan,
    Schedule,
    Task,
)
from optgraph.format.spec import Spec, Tensor
from optgraph.native import runtime
from optgraph.runtime.arrays.layout import allocate
from optgraph.runtime.backends.backend import (
    MOST_PARTS_KEPT,
    Batch,
    OpenMp,
    Part,
    Ranks,
    RowAddition,
    Stages,
)
from optgraph.runtime.backends.cpu_batches import BatchWriter
from optgraph.runtime.backends.cpu_sums import CpuSums, row_tasks
from optgraph.runtime.backends.division import Division, count_of
from optgraph.runtime.backends.library import load_kernel
from optgraph.runtime.backends.library_stages import NUMPY, LibraryStages
from optgraph.runtime.backends.tables import BLOCK, KERNEL, SCRATCH, ZEROS, Tables

# Below this, waking a thread takes longer than the work that it would do.
ELEMENTS_PER_THREAD = 2 * CHUNK
# For each thread: about its share of the last cache.
_WAVE_BYTES = 6 << 20
_ZEROS = np.zeros(LARGEST_CHUNK)


class Launch(NamedTuple):
    """Some tasks and the threads for them, as the arguments of `runtime.run`."""

    address: int
    tasks: int
    threads: int = 1
    # A host's GOMP_parallel, or 0 to use our own threads. Its team's size limits those too.
    parallel: int = 0
    team: int = 0


class _NativeCall(NamedTuple):
    """Neighbouring tasks that run without a return to Python."""

    address: int
    tasks: int
    # What ranks must do together, or a library, before them.
    pauses: list[Callable[[], None]]


def chunk_for(elements: int, tasks: int) -> int:
    """The length of chunk that cuts these elements into about this many tasks.

    Each chunk restarts the CPU's own prefetching, but threads need many to finish together.
    """
    share = elements // tasks
    return CHUNK * min(max(share // CHUNK, 1), LARGEST_CHUNK // CHUNK)


@dataclass
class _Team:
    """The threads that a back end may use."""

    most: int
    openmp: OpenMp | None = None

    def launch(self, address: int, count: int, elements: int) -> Launch:
        """Give the `count` tasks at an address as many threads as their elements are worth."""
        useful, openmp = elements // ELEMENTS_PER_THREAD, self.openmp
        if useful < 2:
            return Launch(address, count)
        hosts_threads = openmp.threads() if openmp else 0
        parallel = openmp.parallel if openmp and hosts_threads else 0
        return Launch(address, count, min(self.most, useful), parallel, hosts_threads)

    def run_all(self, tasks: Array, elements: int) -> None:
        runtime.run(*self.launch(tasks.ctypes.data, len(tasks), elements))


@dataclass
class _Selection:
    """A part's own copy of its tasks, and the rows of the table that they come from."""

    rows: Array
    tasks: Array
    calls: list[_NativeCall]
    elements: int
    # The `BatchWriter.forms` that its tasks' kernels were copied under.
    forms: bytes


def _cut_at_pauses(
    tasks: Array, after: Array, pauses: Mapping[int, list[Callable[[], None]]]
) -> list[_NativeCall]:
    """Cut tasks into native calls. Each task then counts those before it from its call's start.

    `after` has, for each task, how many of all these tasks must have finished before it starts.
    """
    calls = []
    for first, end in itertools.pairwise([*sorted({0, *pauses}), len(tasks)]):
        own = tasks[first:end]
        own[:, Task.AFTER] = after[first:end] - first
        calls.append(_NativeCall(own.ctypes.data, len(own), pauses.get(first, [])))
    return calls


class CpuBackend:
    """The back end for a CPU. It builds its tables once, and a step writes only new addresses."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        library: Callable[[Kernel], bytes],
        schedule: Schedule,
        arrays: Mapping[str, Array],
        threads: int,
    ) -> None:
        """`library` gives a kernel's machine code."""
        self._arrays, self._library = dict(arrays), library
        self.has_reductions = plan.has_reductions
        threads = min(threads, schedule.threads or threads)
        chunk = schedule.chunk or chunk_for(sum(p.size for p in spec.parameters), 32 * threads)
        division = Division(chunk, wave_bytes=_WAVE_BYTES * threads)
        self._tables = tables = Tables(spec, plan, division)
        (self._scratch,) = allocate([Tensor("", (tables.scratch_bytes,), "uint8")], [[0]])
        self._block = block = tables.image.copy()
        functions = {name: self._load(kernel) for name, kernel in plan.kernels.items()}
        tables.link_arrays(block, arrays)
        tables.link(block, {KERNEL + name: address for name, address in functions.items()})
        tables.link(block, {BLOCK: block.ctypes.data, ZEROS: _ZEROS.ctypes.data})
        tables.link(block, {SCRATCH: self._scratch.ctypes.data})
        self._write = BatchWriter(spec, plan, tables, block, arrays, functions)

        self._tasks = tasks = tables.tasks_in(block)
        kinds = np.array([x.kind for x in plan.kernels.values()])
        self._is_sweep = (kinds == "sweep")[tables.task_kernels]
        # A stage's tasks count bands or tiles, and a table's count rows. Each is a fraction of a
        # chunk's work.
        is_stage = np.isin(kinds, ("rows", "product", SPARSE_SWEEP, SPARSE_REDUCE))[
            tables.task_kernels
        ]
        self._elements = np.where(is_stage, CHUNK // 8, tasks[:, Task.COUNT])
        self._all_elements, self._team = int(self._elements.sum()), _Team(threads)
        self._ranks: Ranks | None = None
        self._selections: dict[Part, _Selection] = {}
        # What `known_launches` gives, and the host's count of threads that those are for.
        self._launches: dict[tuple[int, ...], Launch] = {}
        self._launches_team = 0
        self._takes_addends = False
        # The addresses of the kernels that sum rows, by the dtype of their values.
        self._row_kernels: dict[str, int] = {}
        self._floats, stages = block.view(np.float64), tables.library_stages
        self._linear_algebra = None
        if stages:
            self._linear_algebra = LibraryStages(NUMPY, self._floats, self._scratch, stages)
        self._cut_whole_step()

    def step(self, batch: Batch) -> None:
        for pause in self.stages(batch):
            pause()

    def stages(self, batch: Batch) -> Stages:
        if self._linear_algebra:
            self._linear_algebra.begin_step(batch.has_scalars)
        self._write(batch)
        calls, elements = self._calls_of(batch.part)
        for address, count, pauses in calls:
            yield from pauses
            runtime.run(*self._team.launch(address, count, elements))
        return None

    def cells(self) -> tuple[Array, Array, Array]:
        """For a caller that writes its batches itself, what `BatchWriter.cells` gives."""
        return self._write.cells()

    def launch(self, part: Part | None = None) -> Launch:
        """What such a caller runs. It needs `is_one_call`, and gradients without sums."""
        self._write.choose_plain_forms()
        ((address, count, _),), elements = self._calls_of(part)
        return self._team.launch(address, count, elements)

    def known_launches(self) -> dict[tuple[int, ...], Launch]:
        """Where such a caller may keep parts' launches. It is emptied when one is out of date."""
        team = self._team.openmp.threads() if self._team.openmp else 0
        if team != self._launches_team:
            self._launches.clear()
            self._launches_team = team
        return self._launches

    def adder(self, sizes: Sequence[int], kinds: Sequence[tuple[str, str]]) -> CpuSums:
        return CpuSums(sizes, kinds, self._load, self._team.run_all)

    def prepare_rows(self, dtype: str) -> None:
        if dtype not in self._row_kernels:
            self._row_kernels[dtype] = self._load(summing.sum_rows(dtype))

    def sum_rows(self, addition: RowAddition) -> None:
        tasks = row_tasks(self._row_kernels[addition.dtype], addition)
        self._team.run_all(tasks, addition.elements)

    def partial_sums(self, tensors: Sequence[int]) -> list[Array]:
        return self._tables.partial_sums(self._floats, tensors)

    def prepare_addends(self) -> bool:
        if not self._takes_addends:
            self._write.allow_addends(self._load)
            self._takes_addends = True
        return True

    def relocate(self, addresses: Mapping[str, int]) -> None:
        self._tables.link(self._block, addresses)

    def borrow(self, openmp: OpenMp | None, library: str) -> None:
        self._team.openmp = openmp
        if self._linear_algebra:
            self._linear_algebra.library = library

    def join(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._cut_whole_step()

    def _cut_whole_step(self) -> None:
        pauses = self._pauses(None)
        after = self._tables.tasks_in(self._tables.image)[:, Task.AFTER]
        self._calls, self.is_one_call = _cut_at_pauses(self._tasks, after, pauses), not pauses

    def _load(self, kernel: Kernel) -> int:
        return load_kernel(self._library(kernel), kernel.symbol)

    def _pauses(self, part: Part | None) -> dict[int, list[Callable[[], None]]]:
        ranks, library = self._ranks, self._linear_algebra
        return self._tables.pauses(self._floats, self._scratch, ranks, library, part)

    def _calls_of(self, part: Part | None) -> tuple[list[_NativeCall], int]:
        """The calls of a part or of the whole step, and how many elements they work on."""
        if part is None:
            return self._calls, self._all_elements
        chosen = self._selections.get(part) or self._select(part)
        if chosen.forms != self._write.forms:
            self._launches.clear()
            chosen.forms = b""  # So that an interrupt leaves them to be copied again.
            chosen.tasks[:, Task.FUNCTION] = self._tasks[chosen.rows, Task.FUNCTION]
            chosen.forms = self._write.forms
        return chosen.calls, chosen.elements

    def _select(self, part: Part) -> _Selection:
        """Copy a part's tasks out of the table, and keep them for later steps."""
        rows = self._tables.rows_of(part)
        elements = int(self._elements[rows].sum())
        # The whole step's chunks would be too few for the threads, so sweeps are cut finer.
        chunk = chunk_for(elements, 8 * self._team.most)
        pieces = np.where(self._is_sweep[rows], count_of(self._tasks[rows, Task.COUNT], chunk), 1)
        rows = np.repeat(rows, pieces)
        tasks, is_cut = self._tasks[rows], self._is_sweep[rows]
        offsets = (np.arange(len(rows)) - np.searchsorted(rows, rows))[is_cut] * chunk
        tasks[is_cut, Task.START] += offsets
        tasks[is_cut, Task.COUNT] = np.minimum(tasks[is_cut, Task.COUNT] - offsets, chunk)
        # A task waits for all the chosen tasks of earlier phases.
        phases = np.array(self._tables.phases)
        phase_starts = phases[phases.searchsorted(rows, "right") - 1]
        after = rows.searchsorted(phase_starts)

        pauses: dict[int, list[Callable[[], None]]] = {}
        for first, calls in self._pauses(part).items():
            pauses.setdefault(int(rows.searchsorted(first)), []).extend(calls)
        if len(self._selections) >= MOST_PARTS_KEPT:
            self._launches.clear()
            self._selections.clear()
        native_calls = _cut_at_pauses(tasks, after, pauses)
        self._selections[part] = _Selection(rows, tasks, native_calls, elements, self._write.forms)
        return self._selections[part]
