"""Emit any kind of kernel, with the loops that a target supplies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from optgraph.compiler.codegen.emitter import Emitter, Expr, Memory
from optgraph.compiler.codegen.lowering.elements import Operands, find_operands
from optgraph.compiler.codegen.lowering.grid import Grid
from optgraph.compiler.codegen.lowering.scalars import emit_scalars
from optgraph.compiler.codegen.lowering.table import Table
from optgraph.compiler.codegen.planning.function import Body
from optgraph.format.plan import FOLD, SPARSE_REDUCE, SPARSE_SWEEP, TOTAL, Kernel, Task


class Walk(Protocol):
    """How a schedule goes through the elements of one task."""

    def sweep(self, body: Body, kernel: Kernel) -> None:
        """Update the task's elements in place."""

    def sweep_table(self, table: Table) -> None:
        """Update a task's rows of a table in place. Its elements are those of one row."""

    def reduce(self, body: Body, kernel: Kernel) -> None:
        """Sum a value over the task's elements, into the task's result."""


@dataclass(frozen=True)
class Schedules:
    """How a target runs each kind of kernel."""

    # It is given the number of elements too.
    walk: Callable[[Operands, Expr], Walk]
    rows: Callable[[Grid], None]
    product: Callable[[Grid], None]
    # It is given the task's call.
    fold: Callable[[Memory], None]
    total: Callable[[], None]


def emit_kernel(
    emitter: Emitter, body: Body, kernel: Kernel, task: Memory, schedules: Schedules
) -> None:
    """Emit the statements that run one task of `kernel`, whose function is `body`."""
    call = Memory(emitter, task[Task.CALL], "int64", "call")
    if kernel.kind == "scalars":
        emit_scalars(emitter, body, kernel, call)
    elif kernel.kind == TOTAL:
        schedules.total()
    elif kernel.kind == FOLD:
        schedules.fold(call)
    elif kernel.kind == "rows":
        schedules.rows(Grid(emitter, body, kernel, task, call))
    elif kernel.kind == "product":
        schedules.product(Grid(emitter, body, kernel, task, call))
    elif kernel.kind in (SPARSE_SWEEP, SPARSE_REDUCE):
        operands = find_operands(emitter, body, kernel, task, call)
        table = Table(emitter, body, kernel, task, call)
        if kernel.kind == SPARSE_SWEEP:
            schedules.walk(operands, table.row_length).sweep_table(table)
        else:
            # Only the gradient is reduced, and the task's sums of rows lie side by side.
            sums = replace(operands, tensors=table.sums_from(table.first_position))
            count = emitter.let(table.position_count * table.row_length)
            schedules.walk(sums, count).reduce(body, kernel)
    else:
        walk = schedules.walk(find_operands(emitter, body, kernel, task, call), task[Task.COUNT])
        if kernel.kind == "sweep":
            walk.sweep(body, kernel)
        else:
            walk.reduce(body, kernel)
