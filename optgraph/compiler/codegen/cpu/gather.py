"""The kernel that copies or adds a gradient of any strides into a dense sum."""

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.cpu.loops import AHEAD, in_vectors, prefetch_lines
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    ceil_div,
    i64,
    minimum,
    quotient,
)
from optgraph.format.plan import Kernel, Task
from optgraph.format.summing import GatherRow

_LANES = 32
# A transposed source is read in strips of so few columns that their cache lines serve the next row.
_STRIP = 32


def emit_gather(emitter: Emitter, kernel: Kernel, task: Memory) -> None:
    """Emit that kernel. `GatherRow` describes its call."""
    call = Memory(emitter, task[Task.CALL], "int64", "call")
    for adds in (True, False):
        is_chosen = tirx.EQ(call[GatherRow.ADDS], i64(adds))
        with emitter.when(tirx.And(is_chosen, tirx.NE(call[GatherRow.SOURCE], i64(0)))):
            _Gather(emitter, kernel, call, adds).run(task[Task.START], task[Task.COUNT])


class _Gather:
    def __init__(self, emitter: Emitter, kernel: Kernel, call: Memory, adds: bool) -> None:
        self._emitter, self._call, self._adds = emitter, call, adds
        self._dtype, wide = (argument.dtype for argument in kernel.arguments)
        self._target = Memory(emitter, call[GatherRow.TARGET], wide)

    def run(self, start: Expr, count: Expr) -> None:
        """Emit the loops for a dense source, for one with dense rows, and for any other."""
        emitter, call, size = self._emitter, self._call, dtypes.itemsize(self._dtype)
        columns, stride = call[GatherRow.COLUMNS], call[GatherRow.STRIDE]
        with emitter.when(tirx.EQ(columns, i64(0))):
            self._dense(call[GatherRow.SOURCE] + start * size, start, count)
        is_run = emitter.let(tirx.EQ(stride, i64(size)))
        with emitter.when(tirx.And(columns > 0, is_run)), emitter.loop(count) as row:
            self._dense(self._row_address(start + row), (start + row) * columns, columns)
        with (
            emitter.when(tirx.Not(is_run)),
            emitter.loop(ceil_div(columns, _STRIP)) as strip,
            emitter.loop(count) as row,
        ):
            first = emitter.let(strip * _STRIP)
            address = emitter.let(self._row_address(start + row) + first * stride)
            with emitter.loop(minimum(columns - first, _STRIP)) as column:
                value = Memory(emitter, address + column * stride, self._dtype).load(i64(0))
                self._put(self._target, (start + row) * columns + first + column, value)

    def _dense(self, address: Expr, start: Expr, count: Expr) -> None:
        """Take `count` neighbouring elements from `address` into the target, from `start`."""
        source, target = Memory(self._emitter, address, self._dtype), self._target.shifted(start)

        def work(index: Expr, lanes: int) -> None:
            self._put(target, index, source.load(index, lanes))
            if lanes > 1:
                for memory in (source, target):
                    prefetch_lines(self._emitter, memory, index, lanes, AHEAD)

        in_vectors(self._emitter, count, _LANES, work)

    def _put(self, target: Memory, index: Expr, value: Value) -> None:
        value = cast(self._emitter, value, target.dtype)
        if self._adds and not dtypes.is_narrow(target.dtype):  # A 16-bit target is only copied to.
            total = tirx.Add(target.load(index, value.lanes).expr, value.expr)
            value = Value(total, target.dtype, value.lanes)
        target.store(index, value)

    def _row_address(self, row: Expr) -> Expr:
        """The address of the source's row with this number, from its lengths and strides."""
        emitter, call = self._emitter, self._call
        rest, address = Accumulator(emitter, "int64"), Accumulator(emitter, "int64")
        rest.add(Value(row, "int64", 1))
        with emitter.loop(call[GatherRow.RANK]) as axis:
            length, stride = (call.load(2 * axis + (GatherRow.AXES + n)).expr for n in (0, 1))
            number = rest.value().expr
            outer = emitter.let(quotient(number, length))
            address.add(Value((number - outer * length) * stride, "int64", 1))
            rest.add(Value(outer - number, "int64", 1))
        return call[GatherRow.SOURCE] + address.value().expr
