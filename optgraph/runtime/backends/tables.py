"""A plan laid out for given shapes: its calls, tasks and small arrays, in one block of words.

Like an object file, the block knows no addresses. A cell that will hold one holds an offset, and
is listed under the symbol whose address is to be added.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.plan import CHUNK, SCALARS, TOTAL, Call, CallRow, Plan, Task
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch, Sums

# The symbols besides the graph's inputs and reports. A row count is added like an address.
BLOCK, ZEROS, KERNEL, ROWS = "block", "zeros", "kernel/", "rows/"
_WORD = 8


class Tables:
    def __init__(self, spec: Spec, plan: Plan, sweep_chunk: int = CHUNK) -> None:
        self._plan = plan
        self._sizes = {tensor.name: tensor.size for tensor in (*spec.parameters, *spec.running)}
        self._parts: list[Array] = []
        self._length = 0
        self._links: dict[str, list[Array]] = {}
        # Each small array's symbol, offset and item size.
        self._small: dict[str, tuple[str, int, int]] = {}

        outside = contract.counters(spec) | contract.options(spec) | contract.reports(spec)
        self._bounds: dict[str, Array] = {}
        scalars_call, results = self._add_small_arrays(outside)
        for name, calls in plan.rounds.items():
            self._add_sums(name, calls)
        # Backwards, so that the sweep starts on the gradients that are still in the cache.
        reductions = self._tasks(plan.reductions, results)[::-1]
        scalars = np.zeros((1, len(Task) + 1), np.int64)
        scalars[0, [Task.FUNCTION, Task.CALL]] = list(plan.kernels).index(SCALARS), scalars_call
        rounds = [phase for name in plan.rounds for phase in self._add_round(name)]
        phases = [reductions, scalars, *rounds, self._tasks(plan.sweeps, chunk=sweep_chunk)]
        #: The number of each phase's first task, then the count of tasks.
        self.phases: list[int] = np.cumsum([0, *map(len, phases)]).tolist()
        for first, phase in zip(self.phases, phases, strict=False):
            phase[:, Task.AFTER] = first
        self._add_tasks(np.concatenate(phases))

        self.image = np.concatenate(self._parts)
        self.links = {symbol: np.concatenate(cells) for symbol, cells in self._links.items()}
        del self._parts, self._links

    def link(self, block: Array, addresses: Mapping[str, int]) -> None:
        """Fill in, in a copy of `image`, the cells of these symbols."""
        for symbol, address in addresses.items():
            if (cells := self.links.get(symbol)) is not None:
                block[cells] = self.image[cells] + address

    def tasks_in(self, block: Array) -> Array:
        return block[self.tasks_offset // _WORD :].reshape(-1, len(Task))

    def parameter_sums(self, floats: Array) -> dict[int, list[Sums]]:
        """By the number of the first task that needs them. `floats` is a block, read as float64."""
        plan = self._plan
        first = {name: [plan.reductions[m] for m in members] for name, members in plan.sums.items()}
        phases = [
            {
                name: calls
                for name, calls in first.items()
                if role_of(calls[0].tensors[0]) is not Role.STAT
            },
            *({name: list(calls)} for name, calls in plan.rounds.items()),
        ]
        # Each of these phases is followed by one that takes its totals.
        return {
            after: [self._sums(floats, name, calls) for name, calls in phase.items()]
            for after, phase in zip(self.phases[1::2], phases, strict=False)
            if phase
        }

    def _sums(self, floats: Array, name: str, calls: list[Call]) -> Sums:
        bounds, first = self._bounds[name], self._small[name][1] // _WORD
        names = [owner_of(call.tensors[0]) for call in calls]
        chunks = floats[first + bounds[0] : first + bounds[-1]]
        return Sums(names, chunks, bounds - bounds[0], [not self._size(call) for call in calls])

    def _append(self, array: Array) -> int:
        """Returns its offset in bytes."""
        data = array.tobytes()
        self._parts.append(np.frombuffer(data + bytes(-len(data) % _WORD), np.int64))
        offset, self._length = _WORD * self._length, self._length + len(self._parts[-1])
        return offset

    def _append_row(self, words: list[tuple[str | None, int]]) -> int:
        for place, (symbol, _) in enumerate(words):
            if symbol:
                self._links.setdefault(symbol, []).append(np.array([self._length + place]))
        return self._append(np.array([offset for _, offset in words], np.int64))

    def _size(self, call: Call) -> int:
        return self._sizes[owner_of(call.tensors[0])]

    def _add_small_arrays(self, outside: Mapping[str, Array]) -> tuple[int, Array]:
        """Returns the offsets of the scalars' call, and of each reduction's chunk sums."""
        plan, row = self._plan, []
        results = np.zeros(len(plan.reductions), np.int64)
        for name, argument in zip(plan.scalar_arrays, plan.kernels[SCALARS].arguments, strict=True):
            dtype, symbol, offset, bounds_offset = dtypes.NUMPY[argument.dtype], BLOCK, 0, 0
            if name in outside:
                symbol = name
            elif name in plan.sums:
                members = list(plan.sums[name])
                offset, bounds = self._add_sums(
                    name, [plan.reductions[member] for member in members]
                )
                bounds_offset = self._append(bounds)
                results[members] = offset + _WORD * bounds[:-1]
            elif name in plan.row_counts:
                offset = self._append_row([(ROWS + stat, 0) for stat in plan.row_counts[name]])
            else:
                values = plan.constants.get(name, [0] * (argument.length or 1))
                offset = self._append(np.array(values, dtype))
            self._small[name] = symbol, offset, dtype.itemsize
            row += [(symbol, offset), (BLOCK, bounds_offset)]
        return self._append_row(list(row)), results

    def _add_sums(self, name: str, calls: Sequence[Call]) -> tuple[int, Array]:
        """Room for each call's total, then for its chunks. Returns its offset, and their bounds."""
        chunks = [max(1, -(-self._size(call) // CHUNK)) for call in calls]
        bounds = self._bounds[name] = np.cumsum([len(calls), *chunks], dtype=np.int64)
        self._small[name] = BLOCK, (offset := self._append(np.zeros(bounds[-1]))), _WORD
        return offset, bounds

    def _add_round(self, name: str) -> tuple[Array, Array]:
        """The tasks that sum each chunk, and those that add up each tensor's."""
        offset, bounds, calls = self._small[name][1], self._bounds[name], self._plan.rounds[name]
        totals = np.zeros((len(calls), len(Task) + 1), np.int64)
        totals[:, Task.FUNCTION] = list(self._plan.kernels).index(TOTAL)
        totals[:, Task.CALL], totals[:, Task.COUNT] = offset + _WORD * bounds[:-1], np.diff(bounds)
        totals[:, Task.RESULT] = offset + _WORD * np.arange(len(calls))
        return self._tasks(calls, totals[:, Task.CALL]), totals

    def _add_call(self, call: Call) -> int:
        stacked = next((name for name in call.tensors if role_of(name) is Role.STAT), None)
        words: list[tuple[str | None, int]] = [(None, 0)] * CallRow.ADDRESSES
        words[CallRow.SIZE], words[CallRow.ROWS] = (
            (None, self._size(call)),
            (stacked and ROWS + stacked, 0),
        )
        words += [(name, 0) for name in call.tensors]
        for name, index in call.scalars:
            symbol, offset, itemsize = self._small.get(name, (name, 0, _WORD))
            words.append((symbol, offset + index * itemsize))
        return self._append_row(words)

    def _tasks(
        self, calls: tuple[Call, ...], results: Array | None = None, chunk: int = CHUNK
    ) -> Array:
        """Rows with the kernel's number for its address, and the tensor's number at the end."""
        kernels, owners = (
            {n: i for i, n in enumerate(x)} for x in (self._plan.kernels, self._sizes)
        )
        described = [
            (
                self._size(c),
                self._add_call(c),
                kernels[c.kernel],
                owners[owner_of(c.tensors[0])],
            )
            for c in calls
        ]
        sizes, offsets, functions, tensors = np.array(described, np.int64).reshape(-1, 4).T
        chunks = -(-sizes // chunk)
        call_of = np.repeat(np.arange(len(calls)), chunks)
        number = np.arange(len(call_of)) - (np.cumsum(chunks) - chunks)[call_of]

        tasks = np.zeros((len(call_of), len(Task) + 1), np.int64)
        tasks[:, Task.FUNCTION], tasks[:, Task.CALL] = functions[call_of], offsets[call_of]
        tasks[:, Task.START] = number * chunk
        tasks[:, Task.COUNT] = np.minimum(chunk, sizes[call_of] - number * chunk)
        tasks[:, -1] = tensors[call_of]
        if results is not None:
            tasks[:, Task.RESULT] = results[call_of] + _WORD * number
        return tasks

    def _add_tasks(self, rows: Array) -> None:
        tasks = rows[:, :-1].copy()
        #: For each task: its tensor's number among the parameters and running states, and its
        #: kernel's among the plan's.
        self.task_tensors: Array = rows[:, -1].copy()
        self.task_kernels: Array = rows[:, Task.FUNCTION].copy()
        tasks[:, Task.FUNCTION] = 0
        starts = self._length + len(Task) * np.arange(len(tasks))
        for number, name in enumerate(self._plan.kernels):
            self._links[KERNEL + name] = [starts[self.task_kernels == number] + Task.FUNCTION]
        self._links[ZEROS] = [starts + Task.ZEROS]
        self._links[BLOCK] += [starts + Task.CALL, starts + Task.RESULT]
        self.tasks_offset = self._append(tasks)


class BatchWriter:
    """Writes into a block what changes from step to step."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        tables: Tables,
        block: Array,
        state: Mapping[str, object],
        functions: Mapping[str, int],
    ) -> None:
        self._tables, self._block = tables, block
        self._stats: set[str] = set()
        # The gradients or, for an average with no state, the parameters.
        role = Role.GRAD if spec.optimizer else Role.PARAM
        names = (role.of(parameter.name) for parameter in spec.parameters)
        pairs = [
            (cell, number)
            for number, name in enumerate(names)
            if name not in state
            for cell in tables.links.get(name, ())
        ]
        self._cells, self._owners = np.array(pairs, np.intp).reshape(-1, 2).T.copy()

        kernels = plan.kernels.values()
        self._functions = tables.tasks_in(block)[:, Task.FUNCTION]
        self._choices = None
        if any(kernel.wide for kernel in kernels):
            both = [(functions[k.wide or k.name], functions[k.name]) for k in kernels]
            self._choices = np.array(both, np.int64)[tables.task_kernels].T.copy()

    def __call__(self, batch: Batch) -> None:
        self._block.put(self._cells, batch.addresses.take(self._owners))
        if self._choices is not None:
            widened = batch.widened.take(self._tables.task_tensors, mode="clip")
            self._functions[:] = np.where(widened, *self._choices)
        self._stats.update(batch.stats)  # first, so that an interrupt leaves no address unlisted
        for name in self._stats:
            stat = batch.stats.get(name)
            address, rows = (0, 0) if stat is None else (stat.ctypes.data, len(stat))
            self._tables.link(self._block, {name: address, ROWS + name: rows})
        self._stats = set(batch.stats)
