"""Sums of gradients on the CPU, by generated kernels."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import summing
from optgraph.format.plan import CHUNK, Kernel, Task
from optgraph.format.summing import GatherRow
from optgraph.runtime.arrays.layout import axis_order
from optgraph.runtime.backends.backend import RowAddition
from optgraph.runtime.backends.division import count_of

_CHUNK = 8 * CHUNK
# So that a transposed source's cache lines are used whole.
_FEWEST_ROWS = 16


class CpuSums:
    """The CPU's `Adder`."""

    def __init__(
        self,
        sizes: Sequence[int],
        kinds: Sequence[tuple[str, str]],
        load: Callable[[Kernel], int],
        run: Callable[[Array, int], None],
    ) -> None:
        """`sizes` and `kinds` have each gradient's size, and the dtypes of it and of its sum.

        `load` gives a kernel's address. `run` takes tasks, and their count of elements.
        """
        self._run, self._elements = run, sum(sizes)
        functions = {kind: load(summing.gather(*kind)) for kind in set(kinds)}
        self._functions = [functions[kind] for kind in kinds]
        self._calls = np.zeros((len(sizes), GatherRow.AXES), np.int64)
        self._tasks = np.concatenate(list(map(_tasks, self._functions, self._calls, sizes)))

    def add(self, targets: Array, sources: Array, adds: Array) -> None:
        self._calls.T[: GatherRow.COLUMNS] = targets, sources, adds
        self._run(self._tasks, self._elements)

    def gather(self, index: int, target: Array, source: Array, add: bool) -> None:
        if not source.size:
            return
        (columns, stride), *outer = reversed(_merged_axes(source, axis_order(target)))
        if not outer and stride == source.itemsize:  # It is dense, and a task counts elements.
            columns, units, each = 0, source.size, _CHUNK
        else:
            units, each = source.size // columns, max(_CHUNK // columns, _FEWEST_ROWS)
        head = target.ctypes.data, source.ctypes.data, add, columns, stride, len(outer)
        call = np.array([*head, *itertools.chain(*outer)], np.int64)
        self._run(_tasks(self._functions[index], call, units, each), source.size)


def row_tasks(function: int, addition: RowAddition) -> Array:
    """The tasks that sum a sparse gradient's rows, with the kernel at the address `function`."""
    each = count_of(addition.rows, count_of(addition.elements, CHUNK))
    return _tasks(function, addition.call, addition.rows, each)


def _merged_axes(array: Array, order: Sequence[int]) -> list[tuple[int, int]]:
    """The length and stride of each axis in this order. Those that one stride walks are joined."""
    axes = [(1, 0)]
    for axis in order:
        length, stride = array.shape[axis], array.strides[axis]
        outer_length, outer_stride = axes[-1]
        if outer_length == 1 or outer_stride == length * stride:
            axes[-1] = outer_length * length, stride
        elif length > 1:
            axes.append((length, stride))
    return axes


def _tasks(function: int, call: Array, units: int, each: int = _CHUNK) -> Array:
    """The tasks of one call, which take `each` of its elements or rows at a time."""
    starts = np.arange(0, units, each)
    tasks = np.zeros((len(starts), len(Task)), np.int64)
    tasks[:, Task.FUNCTION], tasks[:, Task.CALL] = function, call.ctypes.data
    tasks[:, Task.START], tasks[:, Task.COUNT] = starts, np.minimum(each, units - starts)
    return tasks
