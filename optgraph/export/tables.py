"""`step.h`: a step's tables and the layout of its state, as native/library_tables.h declares them.

All that the library owns lies in one allocation, and a place is an offset in that.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.export.c_text import array, braced, defines, string, table
from optgraph.export.modes import mode_changes
from optgraph.export.setting_tables import LOSS_SCALE, setting_tables
from optgraph.format import contract, summing
from optgraph.format.contract import (
    HAS_GRAD,
    WEIGHTS,
    Count,
    Hyper,
    Norms,
    Role,
    role_of,
    tensor_name,
)
from optgraph.format.plan import CHUNK, CallRow, Kernel, Plan, RowSum, Task
from optgraph.format.spec import Parameter, Running, Spec, Tensor
from optgraph.native.runtime import NO_PLACE
from optgraph.runtime.arrays.layout import ALIGNMENT, tensor_of
from optgraph.runtime.backends.cpu import ELEMENTS_PER_THREAD, chunk_for
from optgraph.runtime.backends.division import Division, count_of
from optgraph.runtime.backends.tables import BLOCK, IS_EARLY, ROWS, SCRATCH, ZEROS, Tables
from optgraph.runtime.records import library_buffers
from optgraph.runtime.records.info import describe
from optgraph.runtime.records.tensor_file import CODES
from optgraph.runtime.state.open_step import refuse_needing_all_gradients

# A tensor that steps alone must still have a task for each thread.
_LARGEST_CHUNK = 4 * CHUNK
_USUAL_TASKS = 64
_MOST_THREADS = 4096
# About how much longer a matrix rule takes for an element than a sweep does.
_COST_OF_STAGES = 8
_NO_KERNEL = _NO_TABLE = -1
_INDICES_AT_A_TIME = 1 << 16
# The macros that give the place of one array each.
_NAMED_PLACES = {
    "HAS_GRAD": HAS_GRAD,
    "GRAD_SCALE": Hyper.GRAD_SCALE,
    "LOSS_SCALE": LOSS_SCALE,
    "LR_FACTOR": Hyper.LR_FACTOR,
    "LOSS": Hyper.LOSS,
    "APPLIED": "applied",
    "GRAD_NORM": "grad_norm",
    "GRAD_NORMS": Norms.GRAD,
    "UPDATE_NORMS": Norms.UPDATE,
    "PARAM_NORMS": Norms.PARAM,
    "ZEROS": ZEROS,
    "STEP_COUNTS": Count.STEPS,
    "TENSOR_IDS": library_buffers.TENSORS,
    "CHANGES": library_buffers.SETTINGS,
}
# The fields of one struct.
_Row: TypeAlias = tuple[object, ...]


def _bytes(tensor: Tensor) -> int:
    return tensor.size * np.dtype(tensor.dtype).itemsize


def _laid_end_to_end(tensors: Iterable[Tensor]) -> tuple[dict[str, int], int]:
    """Each tensor's aligned offset, and the bytes that they take together."""
    offsets, end = {}, 0
    for tensor in tensors:
        offsets[tensor.name] = end
        end += count_of(_bytes(tensor), ALIGNMENT) * ALIGNMENT
    return offsets, end


def _arrays_of_table(table: Parameter) -> list[Tensor]:
    """Room for a sparse gradient that names every row. Only the pages that it uses are touched."""
    rows, wide = table.shape[0], dtypes.arithmetic_type(table.grad_dtype or table.dtype)
    return [
        Tensor(f"row sum of {table.name}", (len(RowSum),), "int64"),
        Tensor(f"listed rows of {table.name}", (rows,), "int64"),
        Tensor(f"sums of {table.name}", table.shape, wide),
        Tensor(f"positions of {table.name}", (rows,), "int32"),
        Tensor(f"bounds of {table.name}", (rows + 2,), "int64"),
    ]


class StepTables:
    """All that an exported library knows of one step."""

    def __init__(self, spec: Spec, plan: Plan) -> None:
        self._spec, self._plan = spec, plan
        self.ties = spec.ties
        #: What a host binds, in the order of their indices.
        self.tensors: tuple[Parameter | Running, ...] = (*spec.parameters, *spec.running)
        self._sparse = [p for p in spec.parameters if p.is_sparse]
        chunk = min(chunk_for(sum(x.size for x in self.tensors), _USUAL_TASKS), _LARGEST_CHUNK)
        self._tables = Tables(spec, plan, Division(chunk))
        self._lay_out_memory(chunk)
        self._list_kernels()

        # The library spells the tasks out itself, so its block has only the words before them.
        self._block_words = self._tables.tasks_offset // 8
        self._cells: list[int] = []
        self._symbols: dict[str, tuple[int, int]] = {}
        for name, cells in self._tables.links.items():
            first = len(self._cells)
            self._cells += cells[cells < self._block_words].tolist()
            if len(self._cells) > first:
                self._symbols[name] = first, len(self._cells)

    def text(self) -> str:
        """The C of all the tables but that of the kernels' addresses."""
        indices = self._spec.with_ties({tensor.name: n for n, tensor in enumerate(self.tensors)})
        linked = (name for name in self._places if name in self._symbols)
        mode_rows, mode_places = self._mode_tables()
        tables: dict[str, Iterable[_Row]] = {
            "Buffer buffers": self._buffer_rows(),
            "Tensor tensors": map(self._tensor_row, self.tensors),
            "Table tables": map(self._table_row, self._sparse),
            "Link links": ((self._places[name], self._symbol(name)) for name in linked),
            "Name names": ((string(name), index) for name, index in indices.items()),
            "Run runs": self._runs(),
            "Vector vectors": self._vectors(),
            "Twins twins": map(self._twins, self.kernels),
            "ModeChange mode_changes": mode_rows,
        }
        numbers: dict[str, Iterable[object]] = {
            "int64_t shapes": (length for x in self.buffers for length in x.shape),
            "int64_t tensor_ids": self._own_buffers[library_buffers.TENSORS].tolist(),
            "int32_t cells": self._cells,
            "int64_t mode_places": mode_places,
            "uint64_t image": map(hex, self._tables.image[: self._block_words].view("u8").tolist()),
        }
        return "\n".join(
            [
                defines(self._constants()),
                f"static const Symbol block_symbol = {self._symbol(BLOCK)};",
                f"static const Symbol is_early_symbol = {self._symbol(IS_EARLY)};",
                *(table(declaration, rows) for declaration, rows in tables.items()),
                *(array(f"const {name}[]", [*items, 0]) for name, items in numbers.items()),
                setting_tables(self._spec, self._places),
            ]
        )

    def _lay_out_memory(self, chunk: int) -> None:
        """List the buffers, and give a place to each array that the library owns."""
        spec = self._spec
        state = list(contract.state_tensors(spec))
        weights = [x for x in state if role_of(x.name) in WEIGHTS]
        slots = [x for x in state if role_of(x.name) not in WEIGHTS]
        # Slot by slot, so that a sweep walks each of them from one end to the other.
        slots.sort(key=lambda tensor: contract.slot_of(tensor.name))
        self._counters = [tensor_of(name, x) for name, x in contract.counters(spec).items()]
        self._counter_bytes = _laid_end_to_end(self._counters)[1]
        self._own_buffers = library_buffers.buffers_of(describe(spec))
        own_buffers = [tensor_of(name, x) for name, x in self._own_buffers.items()]
        #: What a host saves, in the order of their numbers.
        self.buffers = [*weights, *slots, *self._counters, *own_buffers]

        small = contract.options(spec) | contract.reports(spec)
        self._places, self._memory_bytes = _laid_end_to_end(
            [
                *slots,
                *self._counters,
                Tensor("room to reorder loaded counters", (self._counter_bytes,), "uint8"),
                *(tensor_of(name, x) for name, x in small.items()),
                Tensor(LOSS_SCALE, (), "float64"),
                *own_buffers,
                Tensor(ZEROS, (max(chunk, CHUNK),), "float64"),
                Tensor(SCRATCH, (self._tables.scratch_bytes,), "uint8"),
                *(x for table in self._sparse for x in _arrays_of_table(table)),
            ]
        )
        self._sums, self._sum_bytes = _laid_end_to_end(
            Tensor(p.name, p.shape, dtypes.arithmetic_type(p.grad_dtype))
            for p in spec.parameters
            if p.grad_dtype and not p.is_sparse
        )

    def _list_kernels(self) -> None:
        """Number the plan's kernels and those that the library needs beside them."""
        spec = self._spec
        # By the name of an average: its parameter's index, and the kernel that starts it.
        self._averages = {
            tensor_name(ema.slot, p.name): (index, summing.gather(p.dtype, p.slots[ema.slot]))
            for index, p in enumerate(spec.parameters)
            for ema in spec.emas
        }
        self._mode_changes = mode_changes(spec)
        for_modes = [x for change in self._mode_changes for x in (change.to_train, change.to_eval)]
        kernels = [
            *self._plan.kernels.values(),
            *summing.all_for(spec, self._plan),
            *filter(None, map(self._master_kernel, self.tensors)),
            *(kernel for _, kernel in self._averages.values()),
            *(x.kernel for x in for_modes),
        ]
        self.kernels = list({kernel.name: kernel for kernel in kernels}.values())
        #: For each kernel whose function is not in the step's graph, the model that has it.
        self.other_graphs = {x.kernel.name: x.graph for x in for_modes}
        self._numbers = {kernel.name: number for number, kernel in enumerate(self.kernels)}

    def _constants(self) -> dict[str, object]:
        places, sizes = self._places, [tensor.size for tensor in self.tensors]
        try:
            refuse_needing_all_gradients(self._spec)
            not_in_parts = ""
        except OptgraphError as error:
            not_in_parts = str(error)
        work = sum(sizes) * (_COST_OF_STAGES if self._plan.pipelines else 1)
        named = {macro: places.get(name, NO_PLACE) for macro, name in _NAMED_PLACES.items()}
        named["LR"] = places["lr"] + 8 * self._spec.default_group if "lr" in places else NO_PLACE
        return {macro: f"({place})" for macro, place in named.items()} | {
            "COUNTERS": places[self._counters[0].name],
            "COUNTER_BYTES": self._counter_bytes,
            "MOST_CHANGES": len(self._own_buffers[library_buffers.SETTINGS]),
            "MEMORY_BYTES": self._memory_bytes,
            "SUM_BYTES": self._sum_bytes,
            "TASKS": self._tables.phases[-1],
            "WHOLE_TENSOR_CHUNK": _LARGEST_CHUNK,
            "WHOLE_TENSOR_TASKS": sum(count_of(size, _LARGEST_CHUNK) for size in sizes),
            "INDICES_AT_A_TIME": _INDICES_AT_A_TIME if self._sparse else 1,
            "USEFUL_THREADS": min(max(work // ELEMENTS_PER_THREAD, 1), _MOST_THREADS),
            "HAS_REDUCTIONS": int(self._plan.has_reductions),
            "HAS_MODES": int(bool(self._mode_changes)),
            "NOT_IN_PARTS": string(not_in_parts),
        }

    def _master_kernel(self, tensor: Tensor) -> Kernel | None:
        """The kernel that starts a tensor's master, if it has one."""
        has_master = tensor_name("master", tensor.name) in self._places
        return summing.gather(tensor.dtype, "float32") if has_master else None

    def _number(self, kernel: Kernel | None) -> int:
        return self._numbers[kernel.name] if kernel else _NO_KERNEL

    def _symbol(self, name: str) -> str:
        return braced(self._symbols.get(name, (0, 0)))

    def _twins(self, kernel: Kernel) -> _Row:
        """The numbers of a kernel's wide and summed forms. It stands in for one that it lacks."""
        summed = summing.summed(kernel) if kernel.gradients else kernel
        own = self._number(kernel)
        return self._numbers[kernel.wide or kernel.name], self._numbers.get(summed.name, own)

    def _buffer_rows(self) -> Iterator[_Row]:
        first_length = 0
        for x in self.buffers:
            described = string(x.name), string(CODES[x.dtype]), len(x.shape), first_length
            averaged, start = self._averages.get(x.name, (-1, None))
            place = self._places.get(x.name, NO_PLACE)
            updates = (
                self._places[contract.updates_of(contract.slot_of(x.name))] if start else NO_PLACE
            )
            yield *described, _bytes(x), place, updates, averaged, self._number(start)
            first_length += len(x.shape)

    def _vectors(self) -> Iterator[_Row]:
        """The counters that have an entry for each parameter, or for each running state."""
        for x in self._counters:
            if x.size and (contract.is_by_parameter(x.name) or x.name == Count.RUNNING):
                first = len(self._spec.parameters) if x.name == Count.RUNNING else 0
                yield x.size, first, self._places[x.name]

    def _tensor_row(self, tensor: Parameter | Running) -> _Row:
        if isinstance(tensor, Parameter):
            own, given, grad_dtype = Role.PARAM, Role.GRAD, tensor.grad_dtype
        else:
            own, given, grad_dtype = Role.RUNNING, Role.STAT, None
        adder = (
            summing.gather(grad_dtype, dtypes.arithmetic_type(grad_dtype)) if grad_dtype else None
        )
        return (
            tensor.size,
            tensor.size * dtypes.itemsize(grad_dtype or tensor.dtype),
            self._places.get(tensor_name("master", tensor.name), NO_PLACE),
            self._sums.get(tensor.name, NO_PLACE),
            self._number(adder),
            self._number(self._master_kernel(tensor)),
            next((n for n, x in enumerate(self._sparse) if x is tensor), _NO_TABLE),
            self._symbol(own.of(tensor.name)),
            self._symbol(given.of(tensor.name)),
            self._symbol(ROWS + given.of(tensor.name)),
        )

    def _table_row(self, table: Parameter) -> _Row:
        assert table.grad_dtype
        row_bytes = table.row_length * dtypes.itemsize(table.grad_dtype)
        places = (self._places[x.name] for x in _arrays_of_table(table))
        kernel = self._number(summing.sum_rows(table.grad_dtype))
        return table.shape[0], table.row_length, row_bytes, *places, kernel

    def _mode_tables(self) -> tuple[list[_Row], list[int]]:
        """The rows of `mode_changes`, and the places that their calls have after the weight."""
        rows: list[_Row] = []
        places: list[int] = []
        for change in self._mode_changes:
            first, group = len(places), self._spec.parameters[change.index].group
            # The library fills in the words up to the weight's address.
            places += [NO_PLACE] * (CallRow.ADDRESSES + 1)
            places += [self._places[name] for name in change.tensors[1:]]
            places += [self._places[Role.HYPER.of(key)] + 8 * group for key in change.keys]
            kernels = self._number(change.to_train.kernel), self._number(change.to_eval.kernel)
            rows.append((change.index, *kernels, first, len(places)))
        return rows, places

    def _runs(self) -> Iterator[_Row]:
        """The tasks, compressed: a run's tasks advance their starts and results by equal steps."""
        tables = self._tables
        tasks = tables.tasks_in(tables.image)
        own = tasks[:, [Task.AFTER, Task.CALL, Task.COUNT]]
        fixed = np.column_stack([tables.task_kernels, tables.task_tensors, own]).tolist()
        moving = tasks[:, [Task.START, Task.RESULT]]
        steps = [*np.diff(moving, axis=0).tolist(), [0, 0]]
        first = 0
        while first < len(tasks):
            end = first + 1
            while end < len(tasks) and (fixed[end], steps[end - 1]) == (fixed[first], steps[first]):
                end += 1
            start, result = moving[first].tolist()
            start_step, result_step = steps[first] if end > first + 1 else (0, 0)
            yield end - first, *fixed[first], result, start_step, result_step, start
            first = end
