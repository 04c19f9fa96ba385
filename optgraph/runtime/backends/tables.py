"""A plan laid out for given shapes: its calls, tasks and small arrays, in one block of words.

Like an object file, the block knows no addresses. A cell that will hold one holds an offset, and
is listed under the symbol whose address is to be added.

For example, a sweep over a tensor "w" of 70,000 elements has one call and three tasks:

    call    [70000, 0, param/w + 0, grad/w + 0, block + the offset of its rate, ...]
    tasks   [kernel/sweep0, after, block + the call's offset, 0, 32768, ...]
            [kernel/sweep0, after, block + the call's offset, 32768, 32768, ...]
            [kernel/sweep0, after, block + the call's offset, 65536, 4464, ...]

Tasks come in phases, and `after` counts the tasks of all earlier phases. The reductions of the
gradients come first, then the scalars, then a rule's own sums and stages, and then the sweeps.
The scalars that read any reported sums come last. The plan has each call once for a kind of tensor,
and the rows of that kind are made together.
"""

import collections
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, tensor_name
from optgraph.format.plan import (
    CHUNK,
    LIBRARY_PRODUCT,
    SPARSE_REDUCE,
    SPARSE_SWEEP,
    TOTAL,
    Call,
    CallRow,
    Entry,
    Plan,
    ScalarsRow,
    Task,
    TensorValue,
)
from optgraph.format.spec import Parameter, Spec
from optgraph.runtime.backends.backend import Part, Ranks, Sums, Transfer
from optgraph.runtime.backends.division import Division, count_of
from optgraph.runtime.backends.image import WORD, Image, OfEachTensor, Word
from optgraph.runtime.backends.library_stages import Flag, LibraryStage, LibraryStages
from optgraph.runtime.backends.pipelines import Layout, Placed, lay_out

# The symbols besides the graph's inputs and reports. A row count is added like an address.
BLOCK, ZEROS, SCRATCH, KERNEL, ROWS = "block", "zeros", "scratch", "kernel/", "rows/"
# A symbol whose "address" is 1 in an early part of a step, so that the scalars write no counter.
IS_EARLY = "is early"
# In the place of a tensor's number, for the tasks of the scalars.
NO_TENSOR = -1
# While tasks are being made, each has one more column, for its tensor's number.
_OWNER = len(Task)
# Calls that are yet to be divided into tasks. A unit is an element, or a stage's band or tile, and
# the row is an offset in the block. A stage also has its phase, and its `Member`'s place.
_WORK_FIELDS = ("units", "units_in_a_task", "row", "kernel", "tensor", "phase", "place")
_WORK = np.dtype([(name, np.int64) for name in _WORK_FIELDS])
# The symbol of the number of replicas in a running state's statistic.
_REPLICAS = OfEachTensor(ROWS + Role.STAT.of(""))


def owners_in(part: Part) -> list[int]:
    """The entries of `Tables.task_tensors` whose tasks a part runs."""
    return [*part.tensors, NO_TENSOR] if part.has_scalars else list(part.tensors)


class _SmallArray(NamedTuple):
    """Where a small array of the scalars lies: at an offset in bytes from a symbol."""

    symbol: str
    offset: int
    itemsize: int
    length: int


class _Calls(NamedTuple):
    """A list of calls in the order of their tensors, such as the reductions of one vector."""

    # For each call, its tensor's number. For each tensor, the place of its first call.
    tensors: Array
    firsts: Array
    # Each call of the plan that is among them, with the places that it takes in the list.
    places: list[tuple[Call, Array]]


class _Sums(NamedTuple):
    """Reductions and their room in the block: a total for each, and then their chunks' sums.

    Reported sums have no calls of their own, so theirs only list the tensors.
    """

    calls: _Calls
    offset: int
    # In words from the offset: where each call's chunks start, and then where the last end.
    bounds: Array

    @property
    def of(self) -> Role | None:
        """As `Sums.of`."""
        for call, _ in self.calls.places[:1]:
            is_plain = len(call.tensors) == 1 and not call.scalars and not call.totals
            if is_plain and call.tensors[0].role in contract.GIVEN:
                return call.tensors[0].role
        return None

    @property
    def chunk_offsets(self) -> Array:
        """For each call, the offset in the block of its first chunk's sum."""
        offsets: Array = self.offset + WORD * self.bounds[:-1]
        return offsets


class Tables:
    """The block of words for one step, as an `image` and the `links` to fill in."""

    def __init__(self, spec: Spec, plan: Plan, division: Division) -> None:
        if plan.reported and not division.has_tasks_for_totals:
            # A CPU's chunk depends on its threads, which no sum may. A GPU's does not.
            division = replace(division, sweep_chunk=CHUNK)
        self._plan, self._division = plan, division
        tensors = (*spec.parameters, *spec.running)
        self._names = [tensor.name for tensor in tensors]
        self._sizes = np.array([tensor.size for tensor in tensors], np.int64)
        # A task counts a tensor's elements, or a table's rows. Only a table has a fixed number of
        # them in a task, and a length of row.
        self._units = self._sizes.copy()
        self._rows_in_a_task, self._row_lengths = np.zeros((2, len(tensors)), np.int64)
        for index in spec.sparse:
            table = spec.parameters[index]
            self._units[index], self._rows_in_a_task[index], _ = division.table_rows(table)
            self._row_lengths[index] = table.row_length
        self._running = np.arange(len(spec.parameters), len(tensors))
        # For each tensor, its entry in the small vectors. Running states have vectors of their own.
        self._entries = np.concatenate([np.arange(len(x)) for x in (spec.parameters, spec.running)])
        self._tensor_kinds = np.array(plan.tensor_kinds, np.intp)
        if len(self._tensor_kinds) != len(tensors):
            raise OptgraphError("the step's graph is not for the tensors of its manifest")
        self._members = _members_of_kinds(self._tensor_kinds, len(plan.kinds))
        self._kernels = {name: number for number, name in enumerate(plan.kernels)}
        self._image = Image(self._names)
        outside = contract.counters(spec) | contract.options(spec) | contract.reports(spec)
        self._small = {n: _SmallArray(n, 0, x.itemsize, x.size) for n, x in outside.items()}
        self._sums: dict[str, _Sums] = {}
        # Those whose chunks a kernel of scalars has added up so far.
        self._added_up: set[str] = set()
        self._phases: list[Array] = []
        # What ranks must do together before a phase, by its number: the sums, then the transfers.
        self._sums_before: dict[int, list[_Sums]] = {}
        self._transfers_before: dict[int, list[Transfer]] = {}
        #: The stages that a library runs, by the offset of their call in `image`.
        self.library_products: dict[int, Placed] = {}
        # The stages that call a routine, by the number of their phase.
        self._routines_of = collections.defaultdict[int, list[LibraryStage]](list)

        reported = set(plan.reported)
        closing = [name for name, arrays in plan.scalar_arrays.items() if reported & {*arrays}]
        for kernel in plan.scalar_arrays:
            if kernel not in closing:
                self._add_scalars(kernel)
        # Each round's calls have the addresses of the totals of all rounds.
        for name in plan.rounds:
            self._add_sums(name, [kind.rounds.get(name, ()) for kind in plan.kinds])
        for name in plan.rounds:
            self._add_round(self._sums[name])
        self._add_reported_sums(spec)
        self.scratch_bytes = self._add_pipelines(spec)
        self._add_sweeps()
        for kernel in closing:
            self._add_scalars(kernel)
        #: The number of each phase's first task, then the count of tasks.
        self.phases: list[int] = np.cumsum([0, *map(len, self._phases)]).tolist()
        for first, tasks in zip(self.phases, self._phases, strict=False):
            tasks[:, Task.AFTER] = first
        self._add_tasks(np.concatenate(self._phases))

        self.image = self._image.words()
        #: For each symbol, the cells of `image` to which its address is added.
        self.links = self._image.links()
        del self._image, self._phases

    def link(self, block: Array, addresses: Mapping[str, int]) -> None:
        """Fill in, in a copy of `image`, the cells of these symbols."""
        for symbol, address in addresses.items():
            cells = self.links.get(symbol)
            if cells is not None:
                block[cells] = self.image[cells] + address

    def link_arrays(self, block: Array, arrays: Mapping[str, Array]) -> None:
        """`link` for the addresses of a whole state's arrays, all at once."""
        linked = [name for name in arrays if name in self.links]
        cells = [self.links[name] for name in linked]
        addresses = np.array([arrays[name].ctypes.data for name in linked], np.int64)
        all_cells = np.concatenate([np.zeros(0, np.intp), *cells])
        block[all_cells] = self.image[all_cells] + np.repeat(addresses, list(map(len, cells)))

    def tasks_in(self, block: Array) -> Array:
        """A view of a block's tasks, with a row for each."""
        return block[self.tasks_offset // WORD :].reshape(-1, len(Task))

    def gradient_cells(self, spec: Spec, state: Container[str]) -> tuple[Array, Array]:
        """The words that take a batch's addresses, and for each the number of its parameter."""
        # The gradients or, for an average with no state, the parameters.
        role = Role.GRAD if spec.optimizer else Role.PARAM
        names = (role.of(parameter.name) for parameter in spec.parameters)
        no_cells = np.zeros(0, np.intp)
        cells = [no_cells if name in state else self.links.get(name, no_cells) for name in names]
        owners = np.repeat(np.arange(len(cells)), [len(own) for own in cells])
        return np.concatenate([no_cells, *cells]), owners

    def partial_sums(self, floats: Array, tensors: Sequence[int]) -> list[Array]:
        """Views of a block's totals and chunk sums of these tensors, in a fixed order."""
        views: list[Array] = []
        for sums in self._sums.values():
            own = floats[sums.offset // WORD :]
            for place in np.flatnonzero(np.isin(sums.calls.tensors, tensors)).tolist():
                views += own[place : place + 1], own[sums.bounds[place] : sums.bounds[place + 1]]
        return views

    def rows_of(self, part: Part) -> Array:
        """The numbers of a part's tasks."""
        return np.flatnonzero(np.isin(self.task_tensors, owners_in(part)))

    @property
    def library_stages(self) -> list[LibraryStage]:
        return list(itertools.chain(*self._routines_of.values()))

    def pauses(
        self,
        floats: Array,
        scratch: Array,
        ranks: Ranks | None,
        library: LibraryStages | None,
        part: Part | None = None,
    ) -> dict[int, list[Callable[[], None]]]:
        """What ranks must do together or a library must do, by the number of the task after it.

        `floats` is a block, read as float64.
        """
        pauses: dict[int, list[Callable[[], None]]] = {}
        if ranks is None and library is None:
            return pauses
        chosen = set(self._names) if part is None else {self._names[n] for n in part.tensors}
        for phase, first in enumerate(self.phases):
            reductions = self._sums_before.get(phase, ()) if ranks else ()
            sums = [x for each in reductions for x in self._views(floats, each, chosen)]
            if ranks and sums:
                pauses.setdefault(first, []).append(ranks.combine(sums))
            transfers = [x for x in self._transfers_before.get(phase, ()) if x.tensor in chosen]
            if ranks and transfers:
                pauses.setdefault(first, []).append(ranks.exchange(scratch, transfers))
            stages = [x for x in self._routines_of.get(phase, ()) if x.tensor in chosen]
            if library and stages:
                pauses.setdefault(first, []).append(library.pause(stages))
        return pauses

    def _views(self, floats: Array, sums: _Sums, chosen: set[str]) -> Iterator[Sums]:
        """Views of a reduction's chunk sums, one for each run of neighbouring chosen tensors."""
        first, end = sums.offset // WORD, 0
        tensors = sums.calls.tensors.tolist()
        for is_chosen, run in itertools.groupby(tensors, lambda n: self._names[n] in chosen):
            numbers = list(run)
            bounds = sums.bounds[end : end + len(numbers) + 1]
            end += len(numbers)
            if is_chosen:
                chunks = floats[first + bounds[0] : first + bounds[-1]]
                names = [self._names[number] for number in numbers]
                are_empty = (self._sizes[numbers] == 0).tolist()
                yield Sums(names, chunks, bounds - bounds[0], are_empty, sums.of)

    def _repeated(self, by_kind: Sequence[Sequence[Call]]) -> _Calls:
        """The calls of all tensors, given those of each kind."""
        counts = np.array([len(calls) for calls in by_kind], np.intp)[self._tensor_kinds]
        firsts = np.cumsum(counts) - counts
        places = [
            (call, firsts[members] + number)
            for calls, members in zip(by_kind, self._members, strict=True)
            for number, call in enumerate(calls)
        ]
        return _Calls(np.repeat(np.arange(len(counts)), counts), firsts, places)

    def _add_scalars(self, kernel: str) -> None:
        """Add a kernel of scalars: its arrays, the reductions that it reads, and its own phase."""
        plan, image = self._plan, self._image
        names, arguments = plan.scalar_arrays[kernel], plan.kernels[kernel].arguments
        row: list[Word] = []
        new_sums: list[_Sums] = []
        for name, argument in zip(names, arguments, strict=True):
            dtype, bounds_offset = dtypes.NUMPY[argument.dtype], 0
            like = None if argument.as_long_as is None else names[argument.as_long_as]
            if argument.role == "sums":
                # An earlier kernel that read them has left their totals.
                is_added_up = name in self._added_up or self._division.has_tasks_for_totals
                if name not in self._sums:
                    own = (kind.reductions.get(name) for kind in plan.kinds)
                    self._add_sums(name, [[x] if x else [] for x in own])
                if name not in self._added_up:
                    new_sums.append(self._sums[name])
                    self._added_up.add(name)
                bounds = self._sums[name].bounds
                bounds_offset = image.append(np.arange(len(bounds)) if is_added_up else bounds)
            elif name not in self._small:
                self._add_small_array(name, dtype, like)
            small = self._small[name]
            # The kernel would otherwise read or write past the end of one.
            if small.length != (self._small[like].length if like else 1):
                raise OptgraphError(f"{name!r} does not have the length that {kernel!r} needs")
            words = {
                ScalarsRow.DATA: (small.symbol, small.offset),
                ScalarsRow.BOUNDS: (BLOCK, bounds_offset),
                ScalarsRow.LENGTH: (None, small.length),
            }
            row += [words[position] for position in ScalarsRow]
        self._add_reductions(new_sums)
        scalars = np.zeros((1, len(Task) + 1), np.int64)
        scalars[:, Task.FUNCTION], scalars[:, _OWNER] = self._kernels[kernel], NO_TENSOR
        scalars[:, Task.CALL] = image.append_rows([*row, (IS_EARLY, 0)], scalars[:, _OWNER])
        self._phases.append(scalars)

    def _add_small_array(self, name: str, dtype: np.dtype[np.generic], like: str | None) -> None:
        """Add a constant, the counts of replicas, or room for a result as long as `like`."""
        if name in self._plan.row_counts:
            offset = int(self._image.append_rows([(_REPLICAS, 0)], self._running)[0])
            length = len(self._running)
        elif name in self._plan.constants:
            offset = self._image.append(np.array(self._plan.constants[name], dtype))
            length = len(self._plan.constants[name])
        else:
            length = self._small[like].length if like else 1
            offset = self._image.append(np.zeros(length, dtype))
        self._small[name] = _SmallArray(BLOCK, offset, dtype.itemsize, length)

    def _add_reductions(self, all_sums: list[_Sums]) -> None:
        """Add the phases that make the sums for a kernel of scalars."""
        no_tasks = np.zeros((0, len(Task) + 1), np.int64)
        reductions = (sums for sums in all_sums if sums.calls.places)
        tasks = np.concatenate([no_tasks, *map(self._chunk_tasks, reductions)])
        # A chunk's sums go together, and backwards, so that what follows starts on what is cached.
        self._phases.append(tasks[np.lexsort((tasks[:, Task.START], tasks[:, _OWNER]))[::-1]])
        self._sums_before[len(self._phases)] = all_sums
        if all_sums and self._division.has_tasks_for_totals:
            self._phases.append(np.concatenate([self._total_tasks(sums) for sums in all_sums]))

    def _add_sums(self, name: str, by_kind: Sequence[Sequence[Call]]) -> None:
        """Add room for the sums of these reductions, which go by this name."""
        calls = self._repeated(by_kind)
        self._add_room(name, calls, self._task_counts(calls.tensors, CHUNK))

    def _add_reported_sums(self, spec: Spec) -> None:
        """Add room for each vector of them. A task leaves one part, or one for each of its rows."""
        plan, tensors = self._plan, np.arange(len(spec.parameters))
        parts = self._task_counts(tensors, self._division.sweep_chunk)
        for kind, members in zip(plan.kinds, self._members, strict=True):
            stages = (x for call in kind.staged for x in plan.pipelines[call.kernel].phases[-1])
            if any(operand.kind == "row sums" for stage in stages for operand in stage.operands):
                parts[members] = [_rows_of(spec.parameters[number]) for number in members]
        for name in plan.reported:
            self._add_room(name, _Calls(tensors, tensors, []), parts)

    def _units_in_a_task(self, tensors: Array, chunk: int) -> Array:
        return np.where(self._rows_in_a_task[tensors], self._rows_in_a_task[tensors], chunk)

    def _task_counts(self, tensors: Array, chunk: int) -> Array:
        return count_of(self._units[tensors], self._units_in_a_task(tensors, chunk))

    def _add_room(self, name: str, calls: _Calls, chunks: Array) -> None:
        """Add room for the calls' totals, and for this many chunks' sums of each."""
        count = len(calls.tensors)
        bounds = np.cumsum(np.concatenate([[count], np.maximum(chunks, 1)]), dtype=np.int64)
        offset = self._image.append(np.zeros(bounds[-1]))
        self._small[name] = _SmallArray(BLOCK, offset, WORD, count)
        self._sums[name] = _Sums(calls, offset, bounds)

    def _add_round(self, sums: _Sums) -> None:
        """Add a round of a rule's own sums: a phase that sums chunks, and one that totals them."""
        self._phases += [self._chunk_tasks(sums), self._total_tasks(sums)]
        self._sums_before[len(self._phases) - 1] = [sums]

    def _chunk_tasks(self, sums: _Sums) -> Array:
        """Add the calls of these reductions, and return the tasks that sum their chunks."""
        return _divided(self._add_calls(sums.calls, CHUNK), sums.chunk_offsets)

    def _total_tasks(self, sums: _Sums) -> Array:
        """For each call, a task that adds up the sums of its chunks."""
        tasks = np.zeros((len(sums.calls.tensors), len(Task) + 1), np.int64)
        tasks[:, Task.FUNCTION] = self._kernels[TOTAL]
        tasks[:, Task.CALL], tasks[:, Task.COUNT] = sums.chunk_offsets, np.diff(sums.bounds)
        tasks[:, Task.RESULT] = sums.offset + WORD * np.arange(len(tasks))
        tasks[:, _OWNER] = sums.calls.tensors
        return tasks

    def _add_sweeps(self) -> None:
        """Add the last phase, in which the calls of each kernel go together."""
        calls = self._repeated([kind.sweeps for kind in self._plan.kinds])
        work = self._add_calls(calls, self._division.sweep_chunk)
        self._phases.append(_divided(work[np.argsort(work["kernel"], kind="stable")]))

    def _add_calls(self, calls: _Calls, chunk: int) -> Array:
        """Add the rows of sweeps or reductions, and return their `_WORK`."""
        work = np.zeros(len(calls.tensors), _WORK)
        work["units"] = self._units[calls.tensors]
        work["units_in_a_task"] = self._units_in_a_task(calls.tensors, chunk)
        work["tensor"] = calls.tensors
        for call, places in calls.places:
            tensors = calls.tensors[places]
            words: list[Word] = [(None, 0)] * CallRow.ADDRESSES
            words[CallRow.SIZE] = None, self._sizes[tensors]
            if self._plan.kernels[call.kernel].kind in (SPARSE_SWEEP, SPARSE_REDUCE):
                words[CallRow.SIZE] = None, self._row_lengths[tensors]
                words[CallRow.ROWS] = None, self._units[tensors]
            if any(value.role is Role.STAT for value in call.tensors):
                words[CallRow.ROWS] = _REPLICAS, 0
            words += map(_address_of, call.tensors)
            words += [self._entry(entry, tensors) for entry in call.scalars]
            for name, place in call.totals:
                sums = self._sums[name]
                words.append((BLOCK, sums.offset + WORD * (sums.calls.firsts[tensors] + place)))
            words += [(None, self._sums[name].chunk_offsets[tensors]) for name in call.reported]
            work["row"][places] = self._image.append_rows(words, tensors)
            work["kernel"][places] = self._kernels[call.kernel]
        return work

    def _entry(self, entry: Entry, tensors: Array) -> Word:
        """The address of an entry of a small array, in the calls of these tensors."""
        symbol, offset, itemsize, _ = self._small[entry.array]
        row = self._entries[tensors] if entry.row is None else entry.row
        return symbol, offset + row * itemsize

    def _add_pipelines(self, spec: Spec) -> int:
        """Add the phases of the matrix rules. Returns the bytes of scratch memory that they use."""
        plan = self._plan
        staged = (
            (number, parameter, call, plan.pipelines[call.kernel])
            for number, parameter in enumerate(spec.parameters)
            for call in plan.kinds[plan.tensor_kinds[number]].staged
        )
        waves = lay_out(staged, self._division)
        stages = (work for layout in waves.layouts for work in self._add_stages(layout))
        work = np.concatenate([np.zeros(0, _WORK), *stages], dtype=_WORK)
        work = work[np.lexsort((work["place"], work["phase"]))]
        bounds = np.searchsorted(work["phase"], np.arange(len(waves.transfers) + 1))
        for phase, transfers in enumerate(waves.transfers):
            self._transfers_before[len(self._phases)] = transfers
            self._phases.append(_divided(work[bounds[phase] : bounds[phase + 1]]))
        return waves.scratch_bytes

    def _add_stages(self, layout: Layout) -> Iterator[Array]:
        """Add the calls of a layout's stages for all its members, and yield their `_WORK`."""
        tensors, places, first_phases, starts = np.array(layout.members, np.int64).T
        values = list(map(_address_of, layout.call.tensors))
        scalars = [self._entry(entry, tensors) for entry in layout.call.scalars]
        for phase, placed in layout.stages:
            if placed.stage.routine:
                self._add_library_stages(layout, phase, placed)
                continue
            batch, rows, columns, _ = placed.shape
            words: list[Word] = [(None, 0)] * CallRow.ADDRESSES
            words[CallRow.SIZE], words[CallRow.ROWS] = (None, columns), (None, rows)
            for operand, number in zip(placed.stage.operands, placed.numbers, strict=True):
                if operand.kind == "tensor":
                    words.append(values[operand.index])
                elif operand.kind == "scalar":
                    words.append(scalars[operand.index])
                elif operand.kind == "buffer":
                    words.append((SCRATCH, starts + number))
                elif operand.kind in ("chunk sums", "row sums"):
                    room = self._sums[layout.call.reported[operand.index]].chunk_offsets[tensors]
                    words.append((BLOCK if operand.kind == "row sums" else None, room))
                elif operand.kind == "positions":
                    positions = np.tile(np.arange(number, dtype=np.float64), batch)
                    words.append((BLOCK, self._image.append(positions)))
                else:
                    words.append((BLOCK, self._image.append(np.array([number], np.int64))))
            kernel = self._plan.kernels[placed.stage.kernel]
            for units, units_in_a_task, last_word in self._division.shares(kernel, placed.shape):
                work = np.empty(len(tensors), _WORK)
                work["units"], work["units_in_a_task"] = units, units_in_a_task
                work["row"] = self._image.append_rows([*words, (None, last_word)], tensors)
                work["kernel"], work["tensor"] = self._kernels[kernel.name], tensors
                work["phase"], work["place"] = first_phases + phase, places
                if kernel.kind == LIBRARY_PRODUCT:
                    products = map(placed.moved, starts.tolist())
                    self.library_products.update(zip(work["row"].tolist(), products, strict=True))
                yield work

    def _add_library_stages(self, layout: Layout, phase: int, placed: Placed) -> None:
        """Note a stage that calls a routine, for all of a layout's members."""
        routine = placed.stage.routine
        assert routine
        count = len(placed.numbers) - len(routine.flags)
        for member in layout.members if placed.shape[0] else ():
            numbers, flags = placed.moved(member.start).numbers, []
            for operand, number in zip(placed.stage.operands[count:], numbers[count:], strict=True):
                if operand.kind == "buffer":
                    flags.append(Flag(True, number))
                else:
                    entry = layout.call.scalars[operand.index]
                    symbol, offset = self._entry(entry, np.array(member.tensor))
                    assert symbol == BLOCK, "a flag is a result of the scalars"
                    flags.append(Flag(False, int(offset)))
            name, shape = self._names[member.tensor], placed.shape[:3]
            stage = LibraryStage(name, routine, shape, numbers[:count], tuple(flags))
            self._routines_of[len(self._phases) + member.first_phase + phase].append(stage)

    def _add_tasks(self, rows: Array) -> None:
        """End the image with all the tasks, and list their cells under their symbols."""
        image, tasks = self._image, rows[:, :_OWNER].copy()
        #: For each task: its tensor's number among the parameters and running states, or
        #: NO_TENSOR, and its kernel's among the plan's.
        self.task_tensors: Array = rows[:, _OWNER].copy()
        self.task_kernels: Array = rows[:, Task.FUNCTION].copy()
        tasks[:, Task.FUNCTION] = 0
        starts = image.length + len(Task) * np.arange(len(tasks))
        for number, name in enumerate(self._plan.kernels):
            image.list_cells(KERNEL + name, starts[self.task_kernels == number] + Task.FUNCTION)
        image.list_cells(ZEROS, starts + Task.ZEROS)
        image.list_cells(BLOCK, starts + Task.CALL)
        image.list_cells(BLOCK, starts + Task.RESULT)
        self.tasks_offset = image.append(tasks)


def _members_of_kinds(tensor_kinds: Array, count: int) -> list[Array]:
    """For each of `count` kinds, the rising numbers of its tensors."""
    order = np.argsort(tensor_kinds, kind="stable")
    bounds = np.searchsorted(tensor_kinds[order], np.arange(count + 1))
    return [order[first:end] for first, end in itertools.pairwise(bounds)]


def _rows_of(parameter: Parameter) -> int:
    """How many rows all the matrices of a matrix rule's tensor have, if it has elements."""
    assert parameter.matrices
    return math.prod(parameter.matrices.seen(parameter.shape)[:-1]) if parameter.size else 0


def _address_of(value: TensorValue) -> Word:
    """The word of a call that takes the address of this value of the call's tensor."""
    return OfEachTensor(tensor_name(value.slot, "")), 0


def _divided(work: Array, results: Array | None = None) -> Array:
    """Cut `_WORK` into tasks, each with its kernel's number in the place of the address.

    For reductions, `results` has the offset at which each call leaves its chunks' sums. A sweep
    finds the offset of each reported sum in its call.
    """
    chunks = count_of(work["units"], work["units_in_a_task"])
    # For each task: its call, its number among that call's tasks, and their length.
    call_of = np.repeat(np.arange(len(work)), chunks)
    number = np.arange(len(call_of)) - (np.cumsum(chunks) - chunks)[call_of]
    chunk = work["units_in_a_task"][call_of]

    tasks = np.zeros((len(call_of), len(Task) + 1), np.int64)
    tasks[:, Task.FUNCTION], tasks[:, Task.CALL] = work["kernel"][call_of], work["row"][call_of]
    tasks[:, Task.START] = number * chunk
    tasks[:, Task.COUNT] = np.minimum(chunk, work["units"][call_of] - number * chunk)
    tasks[:, _OWNER] = work["tensor"][call_of]
    tasks[:, Task.RESULT] = WORD * number + (0 if results is None else results[call_of])
    return tasks
