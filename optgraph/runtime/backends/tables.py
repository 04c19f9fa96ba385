"""A plan laid out for given shapes: its calls, tasks and small arrays, in one block of words.

Like an object file, the block knows no addresses. A cell that will hold one holds an offset, and
is listed under the symbol whose address is to be added.

For example, a sweep over a tensor "w" of 70,000 elements has one call and three tasks:

    call    [70000, 0, param/w + 0, grad/w + 0, block + the offset of its rate, ...]
    tasks   [kernel/sweep0, after, block + the call's offset, 0, 32768, ...]
            [kernel/sweep0, after, block + the call's offset, 32768, 32768, ...]
            [kernel/sweep0, after, block + the call's offset, 65536, 4464, ...]

Tasks come in phases, and `after` counts the tasks of all earlier phases. The reductions of the
gradients come first, then the scalars, then a rule's own sums and stages, and last the sweeps.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.plan import CHUNK, LIBRARY_PRODUCT, TOTAL, Call, CallRow, Plan, Task
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Part, Ranks, Sums, Transfer
from optgraph.runtime.backends.division import Division, count_of
from optgraph.runtime.backends.pipelines import Placed, lay_out

# The symbols besides the graph's inputs and reports. A row count is added like an address.
BLOCK, ZEROS, SCRATCH, KERNEL, ROWS = "block", "zeros", "scratch", "kernel/", "rows/"
# A symbol whose "address" is 1 in an early part of a step, so that the scalars write no counter.
IS_EARLY = "is early"
# In the place of a tensor's number, for the tasks of the scalars.
NO_TENSOR = -1
_WORD = 8
# While tasks are being made, each has one more column, for its tensor's number.
_OWNER = len(Task)
# A word of a call: a symbol or None, and the number that is added to its address.
_Word: TypeAlias = tuple[str | None, int]


def owners_in(part: Part) -> list[int]:
    """The entries of `Tables.task_tensors` whose tasks a part runs."""
    return [*part.tensors, NO_TENSOR] if part.has_scalars else list(part.tensors)


class _SmallArray(NamedTuple):
    """Where a small array of the scalars lies: at an offset in bytes from a symbol."""

    symbol: str
    offset: int
    itemsize: int


class _Work(NamedTuple):
    """A call, to be divided into tasks. A unit is an element, or a stage's band or tile."""

    units: int
    units_in_a_task: int
    row: int
    kernel: int
    tensor: int


class Tables:
    """The block of words for one step, as an `image` and the `links` to fill in."""

    def __init__(self, spec: Spec, plan: Plan, division: Division) -> None:
        self._plan, self._division = plan, division
        self._sizes = {tensor.name: tensor.size for tensor in (*spec.parameters, *spec.running)}
        self._kernels = {name: number for number, name in enumerate(plan.kernels)}
        self._owners = {name: number for number, name in enumerate(self._sizes)}
        self._pieces: list[Array] = []
        self._length = 0
        self._links: dict[str, list[Array]] = {}
        self._small: dict[str, _SmallArray] = {}
        # For each array of sums, where each tensor's chunks start in it.
        self._bounds: dict[str, Array] = {}
        self._phases: list[Array] = []
        # What ranks must do together before a phase, by its number: the sums, then the transfers.
        self._sums_before: dict[int, dict[str, Sequence[Call]]] = {}
        self._transfers_before: dict[int, list[Transfer]] = {}
        #: The stages that a library runs, by the offset of their call in `image`.
        self.library_products: dict[int, Placed] = {}

        outside = contract.counters(spec) | contract.options(spec) | contract.reports(spec)
        for kernel in plan.scalar_arrays:
            self._add_scalars(kernel, outside)
        for name, calls in plan.rounds.items():
            self._add_sums(name, calls)
        for name in plan.rounds:
            self._add_round(name)
        parameters = {p.name: p for p in spec.parameters}
        staged = [
            (parameters[owner_of(x.tensors[0])], x, plan.pipelines[x.kernel]) for x in plan.staged
        ]
        phases, self.scratch_bytes = lay_out(staged, division)
        for phase in phases:
            self._transfers_before[len(self._phases)] = phase.transfers
            works = [work for placed in phase.stages for work in self._stage(placed)]
            self._phases.append(self._divided(works))
        self._phases.append(self._tasks(plan.sweeps, chunk=division.sweep_chunk))
        #: The number of each phase's first task, then the count of tasks.
        self.phases: list[int] = np.cumsum([0, *map(len, self._phases)]).tolist()
        for first, tasks in zip(self.phases, self._phases, strict=False):
            tasks[:, Task.AFTER] = first
        self._add_tasks(np.concatenate(self._phases))

        self.image = np.concatenate(self._pieces)
        #: For each symbol, the cells of `image` to which its address is added.
        self.links = {symbol: np.concatenate(cells) for symbol, cells in self._links.items()}
        del self._pieces, self._links, self._phases

    def link(self, block: Array, addresses: Mapping[str, int]) -> None:
        """Fill in, in a copy of `image`, the cells of these symbols."""
        for symbol, address in addresses.items():
            cells = self.links.get(symbol)
            if cells is not None:
                block[cells] = self.image[cells] + address

    def tasks_in(self, block: Array) -> Array:
        """A view of a block's tasks, with a row for each."""
        return block[self.tasks_offset // _WORD :].reshape(-1, len(Task))

    def gradient_cells(self, spec: Spec, state: Container[str]) -> tuple[Array, Array]:
        """The words that take a batch's addresses, and for each the number of its parameter."""
        # The gradients or, for an average with no state, the parameters.
        role = Role.GRAD if spec.optimizer else Role.PARAM
        names = (role.of(parameter.name) for parameter in spec.parameters)
        pairs = [
            (cell, number)
            for number, name in enumerate(names)
            if name not in state
            for cell in self.links.get(name, ())
        ]
        cells, owners = np.array(pairs, np.intp).reshape(-1, 2).T.copy()
        return cells, owners

    def rows_of(self, part: Part) -> Array:
        """The numbers of a part's tasks."""
        return np.flatnonzero(np.isin(self.task_tensors, owners_in(part)))

    def pauses(
        self, floats: Array, scratch: Array, ranks: Ranks, part: Part | None = None
    ) -> dict[int, list[Callable[[], None]]]:
        """What ranks must do together, by the number of the task that it precedes.

        `floats` is a block, read as float64.
        """
        pauses: dict[int, list[Callable[[], None]]] = {}
        names = list(self._owners)
        chosen = set(names) if part is None else {names[number] for number in part.tensors}
        for phase, first in enumerate(self.phases):
            reductions = self._sums_before.get(phase, {}).items()
            sums = [x for item in reductions for x in self._sums(floats, *item, chosen)]
            if sums:
                pauses.setdefault(first, []).append(ranks.combine(sums))
            transfers = [x for x in self._transfers_before.get(phase, ()) if x.tensor in chosen]
            if transfers:
                pauses.setdefault(first, []).append(ranks.exchange(scratch, transfers))
        return pauses

    def _sums(
        self, floats: Array, name: str, calls: Sequence[Call], chosen: set[str]
    ) -> Iterator[Sums]:
        """Views of a reduction's chunk sums, one for each run of neighbouring chosen tensors."""
        first, end = self._small[name].offset // _WORD, 0
        role, *others = map(role_of, calls[0].tensors)
        of = role if role in contract.GIVEN and not others and not calls[0].scalars else None
        for is_chosen, run in itertools.groupby(calls, lambda x: owner_of(x.tensors[0]) in chosen):
            names = [owner_of(call.tensors[0]) for call in run]
            bounds = self._bounds[name][end : end + len(names) + 1]
            end += len(names)
            chunks = floats[first + bounds[0] : first + bounds[-1]]
            if is_chosen:
                are_empty = [not self._sizes[x] for x in names]
                yield Sums(names, chunks, bounds - bounds[0], are_empty, of)

    def _append(self, array: Array) -> int:
        """Add an array to the image, in whole words. Returns its offset in bytes."""
        data = array.tobytes()
        self._pieces.append(np.frombuffer(data + bytes(-len(data) % _WORD), np.int64))
        offset = _WORD * self._length
        self._length += len(self._pieces[-1])
        return offset

    def _append_row(self, words: list[_Word]) -> int:
        """Add words to the image, and list their cells under their symbols. Returns the offset."""
        for place, (symbol, _) in enumerate(words):
            if symbol:
                self._links.setdefault(symbol, []).append(np.array([self._length + place]))
        return self._append(np.array([offset for _, offset in words], np.int64))

    def _size(self, call: Call) -> int:
        return self._sizes[owner_of(call.tensors[0])]

    def _add_scalars(self, kernel: str, outside: Mapping[str, Array]) -> None:
        """Add a kernel of scalars: its arrays, the reductions that it reads, and its own phase.

        `outside` has the arrays that lie outside the block: counters, options and reports.
        """
        plan = self._plan
        row: list[_Word] = []
        sums: dict[str, Sequence[Call]] = {}
        chunk_sums: list[int] = []
        for name, argument in zip(
            plan.scalar_arrays[kernel], plan.kernels[kernel].arguments, strict=True
        ):
            dtype, symbol, offset, bounds_offset = dtypes.NUMPY[argument.dtype], BLOCK, 0, 0
            if name in outside:
                symbol = name
            elif name in self._small:
                offset = self._small[name].offset
                if name in plan.sums:  # An earlier kernel has added them up, in this place.
                    bounds_offset = self._append(np.arange((argument.length or 0) + 1))
            elif name in plan.sums:
                sums[name] = [plan.reductions[member] for member in plan.sums[name]]
                offset, bounds = self._add_sums(name, sums[name])
                is_added_up = self._division.has_tasks_for_totals
                bounds_offset = self._append(np.arange(len(bounds)) if is_added_up else bounds)
                chunk_sums += (offset + _WORD * bounds[:-1]).tolist()
            elif name in plan.row_counts:
                offset = self._append_row([(ROWS + stat, 0) for stat in plan.row_counts[name]])
            else:
                values = plan.constants.get(name, [0] * (argument.length or 1))
                offset = self._append(np.array(values, dtype))
            self._small[name] = _SmallArray(symbol, offset, dtype.itemsize)
            row += [(symbol, offset), (BLOCK, bounds_offset)]
        self._add_reductions(sums, np.array(chunk_sums, np.int64))
        scalars = np.zeros((1, len(Task) + 1), np.int64)
        scalars[0, Task.FUNCTION], scalars[0, _OWNER] = self._kernels[kernel], NO_TENSOR
        scalars[0, Task.CALL] = self._append_row([*row, (IS_EARLY, 0)])
        self._phases.append(scalars)

    def _add_reductions(self, sums: dict[str, Sequence[Call]], results: Array) -> None:
        """Add the phases that make these sums. `results` has each call's first chunk's offset."""
        tasks = self._tasks(list(itertools.chain(*sums.values())), results)
        # A chunk's sums go together, and backwards, so that what follows starts on what is cached.
        self._phases.append(tasks[np.lexsort((tasks[:, Task.START], tasks[:, _OWNER]))[::-1]])
        self._sums_before[len(self._phases)] = sums
        if sums and self._division.has_tasks_for_totals:
            self._phases.append(np.concatenate([self._totals(*item) for item in sums.items()]))

    def _add_sums(self, name: str, calls: Sequence[Call]) -> tuple[int, Array]:
        """Add room for each call's total and then their chunks. Returns its offset and bounds."""
        chunks = [max(1, count_of(self._size(call), CHUNK)) for call in calls]
        bounds = self._bounds[name] = np.cumsum([len(calls), *chunks], dtype=np.int64)
        offset = self._append(np.zeros(bounds[-1]))
        self._small[name] = _SmallArray(BLOCK, offset, _WORD)
        return offset, bounds

    def _add_round(self, name: str) -> None:
        """Add a round of a rule's own sums: a phase that sums chunks, and one that totals them."""
        calls = self._plan.rounds[name]
        totals = self._totals(name, calls)
        self._phases += [self._tasks(calls, totals[:, Task.CALL]), totals]
        self._sums_before[len(self._phases) - 1] = {name: calls}

    def _totals(self, name: str, calls: Sequence[Call]) -> Array:
        """For each call, a task that adds up the sums of its chunks."""
        offset, bounds = self._small[name].offset, self._bounds[name]
        totals = np.zeros((len(calls), len(Task) + 1), np.int64)
        totals[:, Task.FUNCTION] = self._kernels[TOTAL]
        totals[:, Task.CALL], totals[:, Task.COUNT] = offset + _WORD * bounds[:-1], np.diff(bounds)
        totals[:, Task.RESULT] = offset + _WORD * np.arange(len(calls))
        totals[:, _OWNER] = [self._owners[owner_of(call.tensors[0])] for call in calls]
        return totals

    def _add_call(self, call: Call) -> int:
        """Add the row of a sweep's or a reduction's call. Returns its offset."""
        stacked = next((name for name in call.tensors if role_of(name) is Role.STAT), None)
        words: list[_Word] = [(None, 0)] * CallRow.ADDRESSES
        words[CallRow.SIZE] = None, self._size(call)
        if stacked:
            words[CallRow.ROWS] = ROWS + stacked, 0
        words += [(name, 0) for name in call.tensors]
        return self._append_row(words + list(itertools.starmap(self._scalar, call.scalars)))

    def _scalar(self, name: str, index: int) -> _Word:
        """The address of one entry of a small array."""
        symbol, offset, itemsize = self._small.get(name, (name, 0, _WORD))
        return symbol, offset + index * itemsize

    def _stage(self, placed: Placed) -> Iterator[_Work]:
        """Add the calls of one tensor's stage of a matrix rule, and yield their work."""
        stage, call, shape, numbers = placed
        _, rows, columns, _ = shape
        words: list[_Word] = [(None, 0)] * CallRow.ADDRESSES
        words[CallRow.SIZE], words[CallRow.ROWS] = (None, columns), (None, rows)
        for operand, number in zip(stage.operands, numbers, strict=True):
            if operand.kind == "tensor":
                words.append((call.tensors[operand.index], 0))
            elif operand.kind == "scalar":
                words.append(self._scalar(*call.scalars[operand.index]))
            elif operand.kind == "buffer":
                words.append((SCRATCH, number))
            else:
                words.append((BLOCK, self._append(np.array([number], np.int64))))
        kernel, owner = self._plan.kernels[stage.kernel], self._owners[owner_of(call.tensors[0])]
        for units, each, last_word in self._division.shares(kernel, shape):
            row = self._append_row([*words, (None, last_word)])
            if kernel.kind == LIBRARY_PRODUCT:
                self.library_products[row] = placed
            yield _Work(units, each, row, self._kernels[stage.kernel], owner)

    def _tasks(
        self, calls: Sequence[Call], results: Array | None = None, chunk: int = CHUNK
    ) -> Array:
        """Add these calls, and return their tasks. `results` is as for `_divided`."""
        works = [
            _Work(
                self._size(x),
                chunk,
                self._add_call(x),
                self._kernels[x.kernel],
                self._owners[owner_of(x.tensors[0])],
            )
            for x in calls
        ]
        return self._divided(works, results)

    def _divided(self, works: Sequence[_Work], results: Array | None = None) -> Array:
        """Cut calls into tasks, each with its kernel's number in the place of the address.

        For reductions, `results` has the offset at which each call leaves its chunks' sums.
        """
        sizes, each, offsets, functions, tensors = np.array(works, np.int64).reshape(-1, 5).T
        chunks = count_of(sizes, each)
        # For each task: its call, its number among that call's tasks, and their length.
        call_of = np.repeat(np.arange(len(works)), chunks)
        number = np.arange(len(call_of)) - (np.cumsum(chunks) - chunks)[call_of]
        chunk = each[call_of]

        tasks = np.zeros((len(call_of), len(Task) + 1), np.int64)
        tasks[:, Task.FUNCTION], tasks[:, Task.CALL] = functions[call_of], offsets[call_of]
        tasks[:, Task.START] = number * chunk
        tasks[:, Task.COUNT] = np.minimum(chunk, sizes[call_of] - number * chunk)
        tasks[:, _OWNER] = tensors[call_of]
        if results is not None:
            tasks[:, Task.RESULT] = results[call_of] + _WORD * number
        return tasks

    def _add_tasks(self, rows: Array) -> None:
        """End the image with all the tasks, and list their cells under their symbols."""
        tasks = rows[:, :_OWNER].copy()
        #: For each task: its tensor's number among the parameters and running states, or
        #: NO_TENSOR, and its kernel's among the plan's.
        self.task_tensors: Array = rows[:, _OWNER].copy()
        self.task_kernels: Array = rows[:, Task.FUNCTION].copy()
        tasks[:, Task.FUNCTION] = 0
        starts = self._length + len(Task) * np.arange(len(tasks))
        for number, name in enumerate(self._plan.kernels):
            self._links[KERNEL + name] = [starts[self.task_kernels == number] + Task.FUNCTION]
        self._links[ZEROS] = [starts + Task.ZEROS]
        self._links[BLOCK] += [starts + Task.CALL, starts + Task.RESULT]
        self.tasks_offset = self._append(tasks)
