"""The launches and library calls of a step on a GPU, or of a part of one.

A launch runs neighbouring tasks of one kernel. So within each phase the tasks are sorted by
kernel, and a whole step is one launch for each kernel of each phase, however many tensors it has.
"""

import bisect
import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.plan import CUDA_THREADS, LIBRARY_PRODUCT, Plan, Task
from optgraph.runtime.arrays import cuda_driver
from optgraph.runtime.arrays.cuda_driver import Function, KernelParameter
from optgraph.runtime.backends.backend import Part
from optgraph.runtime.backends.cuda_products import LibraryProducts
from optgraph.runtime.backends.tables import Tables, owners_in

_TASK_BYTES = 8 * len(Task)


@dataclass(frozen=True, slots=True)
class Launch:
    """One launch of a kernel, with a block of threads for each task."""

    function: Function
    blocks: int
    threads: int
    # The address of its first task.
    parameter: KernelParameter

    def __call__(self, stream: int) -> None:
        cuda_driver.launch(self.function, self.blocks, self.threads, stream, self.parameter)


@dataclass
class Stretch:
    """Work that needs no word from other ranks or devices, after the calls that wait for one."""

    pauses: list[Callable[[], None]]
    # Each is given the current stream.
    launches: list[Callable[[int], object]] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class _Run:
    """Neighbouring tasks of one phase that have one kernel."""

    first: int
    end: int
    phase: int
    kernel: str


class Launches:
    """Sorts a step's tasks by kernel, and lists the launches for all of them or for a part."""

    def __init__(
        self,
        plan: Plan,
        tables: Tables,
        address: int,
        functions: Mapping[str, Function],
        sweep_threads: int,
        products: LibraryProducts | None,
    ) -> None:
        """`address` is that of the tables on the device, whose tasks must be put in `order`."""
        self._plan, self._tables, self._functions = plan, tables, functions
        self._first_task, self._sweep_threads = address + tables.tasks_offset, sweep_threads
        self._products = products

        phases = np.repeat(np.arange(len(tables.phases) - 1), np.diff(tables.phases))
        self.order: Array = np.lexsort((tables.task_kernels, phases))
        keys = np.stack([phases, tables.task_kernels[self.order], tables.task_tensors[self.order]])
        firsts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0)).tolist()
        names, ends = list(plan.kernels), [*firsts[1:], len(phases)]
        self._runs_of = collections.defaultdict[int, list[_Run]](list)
        for first, end in zip(firsts, ends, strict=True):
            phase, kernel, tensor = keys[:, first].tolist()
            self._runs_of[tensor].append(_Run(first, end, phase, names[kernel]))

    def of(
        self,
        part: Part | None,
        widened: Iterable[int],
        pauses: Mapping[int, list[Callable[[], None]]],
    ) -> list[Stretch]:
        """The launches of a part, or with None of the whole step, cut at the tables' `pauses`.

        `widened` are the tensors whose gradients are float32 sums.
        """
        tensors = owners_in(part) if part else list(self._runs_of)
        wide = set(widened)
        runs = [
            replace(run, kernel=self._plan.kernels[run.kernel].wide or run.kernel)
            if tensor in wide
            else run
            for tensor in tensors
            for run in self._runs_of[tensor]
        ]
        # The first stretch has no pause, so that the upload precedes even one at the first task.
        firsts = [-1, *sorted(pauses)]
        stretches = [Stretch(pauses.get(first, [])) for first in firsts]
        for run in _joined(sorted(runs)):
            stretches[bisect.bisect(firsts, run.first) - 1].launches += self._launches_of(run)
        return stretches

    def _launches_of(self, run: _Run) -> list[Callable[[int], object]]:
        kernel, tables = self._plan.kernels[run.kernel], self._tables
        if kernel.kind != LIBRARY_PRODUCT:
            threads = self._sweep_threads if kernel.kind == "sweep" else CUDA_THREADS
            tasks = KernelParameter(self._first_task + _TASK_BYTES * run.first)
            return [Launch(self._functions[kernel.name], run.end - run.first, threads, tasks)]
        assert self._products
        calls = tables.tasks_in(tables.image)[self.order[run.first : run.end], Task.CALL]
        stages = [tables.library_products[call] for call in calls.tolist()]
        return [functools.partial(_call_library, x) for x in self._products.calls(kernel, stages)]


def _call_library(call: Callable[[], object], stream: int) -> None:
    """Make a call of torch or CuPy, whose current stream is `stream` already."""
    call()


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    """Join the runs that follow each other and have one phase and one kernel."""
    joined: list[_Run] = []
    for run in runs:
        last = joined[-1] if joined else None
        if last and (last.end, last.phase, last.kernel) == (run.first, run.phase, run.kernel):
            joined[-1] = replace(last, end=run.end)
        else:
            joined.append(run)
    return joined
