"""The operands of a stage that goes by rows and columns, whatever the schedule."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from tvm import tirx

from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Memory,
    Value,
    ceil_div,
    i64,
    minimum,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import (
    Case,
    Operands,
    Storage,
    Summed,
    guarded_cases,
    with_rounding_keys,
)
from optgraph.compiler.codegen.planning.function import Body
from optgraph.compiler.codegen.planning.terms import BAND_SUMS, ROW_SUMS
from optgraph.format.plan import BAND, CallRow, Kernel, Task


@dataclass(frozen=True)
class _Column:
    """A matrix's column, read as a row of its transpose."""

    memory: Memory
    stride: Expr

    def load(self, index: Expr, lanes: int = 1) -> Value:
        each = [self.memory.load((index + lane) * self.stride).expr for lane in range(lanes)]
        vector = tirx.Shuffle(each, list(range(lanes))) if lanes > 1 else each[0]
        return Value(vector, self.memory.dtype, lanes)

    def store(self, index: Expr, value: Value) -> None:
        raise TypeError("a transpose is only read")


class Product(Protocol):
    """A schedule's work on one tile of a product."""

    def multiply(self, matrix: Expr, top: Expr, left: Expr) -> None:
        """Sum the tile whose first row is `top` and whose first column is `left`."""

    def finish(self, case: Case, matrix: Expr, top: Expr, left: Expr) -> None:
        """Do the element-wise work on that tile, and store the results."""


class Grid:
    """The operands of a stage, whose tensors are batches of matrices with `rows` and `columns`."""

    def __init__(
        self, emitter: Emitter, body: Body, kernel: Kernel, task: Memory, call: Memory
    ) -> None:
        self.emitter, self.body, self.kernel, self._task = emitter, body, kernel, task
        self.rows, self.columns = call[CallRow.ROWS], call[CallRow.SIZE]
        self.arguments = dict(zip(body.inputs, kernel.arguments, strict=True))
        held = [(name, x) for name, x in self.arguments.items() if x.role != "product"]
        memories = {
            name: Memory(emitter, call[place], argument.dtype)
            for place, (name, argument) in enumerate(held, CallRow.ADDRESSES)
        }
        self._summed = {
            name: Summed.at(emitter, memories[name].address, x) for name, x in held if x.addend
        }
        # A product's last word is the length of its sums. On a GPU, another stage's is its team.
        self.depth = self.team = call[CallRow.ADDRESSES + len(held)]
        self.tensors = {n: x for n, x in memories.items() if self.arguments[n].role == "tensor"}
        scalars = {n: x.load(i64(0)) for n, x in memories.items() if n not in self.tensors}
        self.shared = with_rounding_keys(
            emitter, body, kernel, Operands({}, scalars, i64(0), i64(0), i64(0))
        )

    def with_layout(self, *layouts: str) -> list[str]:
        """The names of the inputs that have one of these values of `Argument.layout`."""
        return [name for name, x in self.arguments.items() if x.layout in layouts]

    def split(self, case: Case) -> tuple[Case, dict[str, str], dict[str, str]]:
        """A case's plain stores, its sums along rows, and its sums down bands.

        Each dict of sums maps a target to the value that is summed into it.
        """
        stores = case.stores()
        along, down = (
            {name: stores.pop(name) for name in self.with_layout(x)} for x in (ROW_SUMS, BAND_SUMS)
        )
        return replace(case, only=stores), along, down

    @contextlib.contextmanager
    def each_band(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over the task's bands of rows.

        It gives each band's number, its matrix, its first row and its count of rows.
        """
        let, bands = self.emitter.let, self.emitter.let(ceil_div(self.rows, BAND))
        with self._each_in_task() as number:
            matrix = let(quotient(number, bands))
            first = let((number - matrix * bands) * BAND)
            yield number, matrix, first, let(minimum(self.rows - first, BAND))

    def multiply_in_tiles(self, side: int, make: Callable[[], Product]) -> None:
        """Emit a product's loop over the task's square tiles. `make` gives the work on one."""
        for case in guarded_cases(self.emitter, self.body, self.kernel, self.shared):
            product = make()
            with self._each_tile(side) as (matrix, top, left):
                product.multiply(matrix, top, left)
                product.finish(case, matrix, top, left)

    @contextlib.contextmanager
    def _each_tile(self, side: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the task's tiles, giving each one's matrix, first row and first column.

        A symmetric product skips the tiles above the diagonal.
        """
        let = self.emitter.let
        down, across = let(ceil_div(self.rows, side)), let(ceil_div(self.columns, side))
        with self._each_in_task() as number:
            strip = let(quotient(number, across))
            matrix = let(quotient(strip, down))
            top, left = let((strip - matrix * down) * side), let((number - strip * across) * side)
            with self.emitter.when(left <= top) if self.is_symmetric else contextlib.nullcontext():
                yield matrix, top, left

    @property
    def product_dtype(self) -> str:
        (name,) = self.with_layout("general", "symmetric")
        return self.arguments[name].dtype

    @property
    def is_symmetric(self) -> bool:
        return bool(self.with_layout("symmetric"))

    def factor(self, side: str, matrix: Expr) -> tuple[Memory, bool]:
        """The "left" or the "right" factor of one product, and whether it is stored transposed."""
        (name,) = self.with_layout(side, f"{side} transposed")
        size = self.depth * (self.rows if side == "left" else self.columns)
        return self._tensor_from(name, matrix * size), self.arguments[name].layout != side

    def row_operands(self, matrix: Expr, row: Expr, product: Storage | None = None) -> Operands:
        """One row of every operand, to be indexed by column. `product` holds the product's."""
        number = self.emitter.let(matrix * self.rows + row)
        start = self.emitter.let(number * self.columns)
        tensors: dict[str, Storage] = {
            name: self._tensor_from(name, start)
            for name in self.with_layout("whole")
            if name in self.tensors
        }
        tensors |= {name: x.shifted(start) for name, x in self._summed.items()}
        tensors |= {
            x: self._tensor_from(x, matrix * self.columns) for x in self.with_layout("by column")
        }
        for name in self.with_layout("transposed"):
            tensors[name] = _Column(
                self._tensor_from(name, matrix * self.rows * self.columns + row), self.rows
            )
        if product:
            tensors |= dict.fromkeys(self.with_layout("general", "symmetric"), product)
        scalars = {name: self.tensors[name].load(number) for name in self.with_layout("by row")}
        scalars |= {name: self.tensors[name].load(matrix) for name in self.with_layout("by matrix")}
        return replace(
            self.shared, tensors=tensors, scalars=self.shared.scalars | scalars, start=start
        )

    def _tensor_from(self, name: str, index: Expr) -> Memory:
        return self.tensors[name].shifted(index)

    @contextlib.contextmanager
    def _each_in_task(self) -> Iterator[Expr]:
        """Loop over the numbers of the bands or tiles that the task covers."""
        start = self._task[Task.START]
        with self.emitter.loop(self._task[Task.COUNT]) as number:
            yield self.emitter.let(start + number)
