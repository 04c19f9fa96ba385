"""One task of a table whose gradient names rows, whatever the schedule.

A task has a run of the table's rows, and the same share of the list of named rows. It steps the
latter. Of the former it visits those that are not named, and only in a case that stores something
there, such as an average that is due. So no two tasks meet in a row:

    table    0 1 2 3 | 4 5 6 7        the first task visits 0, 2 and 3, and the second 4 and 7
    named    6 | 1 5                  the first steps 6, and the second 1 and 5
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from optgraph.compiler.codegen.emitter import Emitter, Expr, Memory, Value, i64, literal, quotient
from optgraph.compiler.codegen.lowering.elements import (
    Case,
    Operands,
    Scales,
    Storage,
    guarded_cases,
)
from optgraph.compiler.codegen.planning.function import Body
from optgraph.format.plan import SPARSE, CallRow, Kernel, RowSum, Task


@dataclass(frozen=True)
class _Zeros:
    """The gradient of a row that is not named."""

    dtype: str

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return literal(0, self.dtype, lanes)

    def store(self, index: Expr, value: Value) -> None:
        raise TypeError("a gradient is only read")


class Table:
    """Finds a task's rows. A *position* is a place in the list of named rows."""

    def __init__(
        self, emitter: Emitter, body: Body, kernel: Kernel, task: Memory, call: Memory
    ) -> None:
        self._emitter, self._body, self._kernel = emitter, body, kernel
        large = [
            x for x in zip(body.inputs, kernel.arguments, strict=True) if x[1].role == "tensor"
        ]
        sparse = {name: x.dtype for name, x in large if x.layout == SPARSE}
        self._masks = [name for name, dtype in sparse.items() if dtype == "bool"]
        self._gradients = {name: dtype for name, dtype in sparse.items() if dtype != "bool"}

        # An absent gradient has the address 0, and is read as one that names no row.
        self._zeros = task[Task.ZEROS]
        address = call[CallRow.ADDRESSES + [x.layout for _, x in large].index(SPARSE)]
        address = tirx.Select(tirx.EQ(address, i64(0)), self._zeros, address)
        self._row_sum = Memory(emitter, address, "int64", "row_sum")
        self._count = self._row_sum[RowSum.COUNT]
        self._rows = Memory(emitter, self._unless_empty(self._row_sum[RowSum.ROWS]), "int64")

        self.row_length = call[CallRow.SIZE]
        self.first_row, self.row_count = task[Task.START], task[Task.COUNT]
        self.first_position, self.end_position = (
            emitter.let(quotient(self._count * row, call[CallRow.ROWS]))
            for row in (self.first_row, self.first_row + self.row_count)
        )
        self.position_count = emitter.let(self.end_position - self.first_position)

    def cases(self, operands: Operands, are_named: bool) -> Iterator[Case]:
        """The `guarded_cases` of the rows that are named, or of the others."""
        masks = dict.fromkeys(self._masks, are_named)
        return guarded_cases(self._emitter, self._body, self._kernel, operands, masks=masks)

    def row_at(self, position: Expr) -> Expr:
        return self._rows.load(position).expr

    def is_named(self, row: Expr) -> Expr:
        address = self._unless_empty(self._row_sum[RowSum.POSITIONS] + row * 4)
        position = tirx.Cast("int64", Memory(self._emitter, address, "int32")[0])
        is_listed = self._emitter.let(position < self._count)
        listed = self.row_at(tirx.Select(is_listed, position, i64(0)))
        return tirx.And(is_listed, tirx.EQ(listed, row))

    def sums_from(self, position: Expr) -> dict[str, Storage]:
        """The gradient, with the first element of this position's sum as its first."""
        address, start = self._row_sum[RowSum.SUMS], position * self.row_length
        return {
            name: Memory(self._emitter, address, dtype).shifted(start)
            for name, dtype in self._gradients.items()
        }

    def named_row(self, operands: Operands, position: Expr) -> Operands:
        """The operands of the named row at a position."""
        return self._in_row(operands, self.row_at(position), self.sums_from(position))

    def other_row(self, operands: Operands, row: Expr) -> Operands:
        """The operands of a row that is not named."""
        return self._in_row(operands, row, {n: _Zeros(x) for n, x in self._gradients.items()})

    def _in_row(self, operands: Operands, row: Expr, gradients: dict[str, Storage]) -> Operands:
        start = self._emitter.let(row * self.row_length)
        tensors = {
            name: x.shifted(start) if isinstance(x, Memory | Scales) else x
            for name, x in operands.tensors.items()
        }
        return replace(operands, tensors=tensors | gradients, start=start)

    def _unless_empty(self, address: Expr) -> Expr:
        """The address, or that of zeros if no row is named."""
        return tirx.Select(self._count > 0, address, self._zeros)
