"""What a sweep or a reduction does at one position of its tensors, whatever the schedule.

A schedule finds a function's `Operands`, splits it into a `Case` for each outcome of its scalar
conditions, and makes an `Elements` at each position of its own loops:

    for case in guarded_cases(emitter, body, kernel, operands):
        with emitter.loop(count) as index:
            Elements(emitter, case, operands, index, 1).store()
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.arithmetic.packing import emit_packing
from optgraph.compiler.codegen.arithmetic.stochastic import Key, emit_key, emit_rounding
from optgraph.compiler.codegen.arithmetic.subnormal import emit_update
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    broadcast_lanes,
    i64,
)
from optgraph.compiler.codegen.lowering import operators
from optgraph.compiler.codegen.planning.function import STOCHASTIC, Body
from optgraph.compiler.ir.primitives import PACKINGS, SCALE_DIGITS
from optgraph.format.plan import (
    SPARSE,
    SPARSE_REDUCE,
    SPARSE_SWEEP,
    Argument,
    CallRow,
    Kernel,
    Task,
)


class Storage(Protocol):
    """Where a schedule keeps a tensor's elements: memory, or registers."""

    def load(self, index: Expr, lanes: int = 1) -> Value: ...
    def store(self, index: Expr, value: Value) -> None: ...


RunningSum = TypeVar("RunningSum", bound=Storage)


@dataclass(frozen=True)
class Scales:
    """One entry for each block of elements. No vector lies in two blocks."""

    memory: Memory
    block: int

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return self.memory.load(_block_of(index, self.block))

    def store(self, index: Expr, value: Value) -> None:
        self.memory.store(_block_of(index, self.block), value)

    def shifted(self, index: Expr) -> "Scales":
        return Scales(self.memory.shifted(_block_of(index, self.block)), self.block)


@dataclass(frozen=True)
class Summed:
    """A gradient in two parts, added as it is read: the earlier micro-batches, and the last."""

    emitter: Emitter
    total: Memory
    last: Memory

    @classmethod
    def at(cls, emitter: Emitter, pair: Expr, argument: Argument) -> "Summed":
        """The gradient whose two addresses are stored at the address `pair`."""
        assert argument.addend
        addresses, types = Memory(emitter, pair, "int64"), (argument.dtype, argument.addend)
        return cls(emitter, *(Memory(emitter, addresses[n], x) for n, x in enumerate(types)))

    def shifted(self, index: Expr) -> "Summed":
        return Summed(self.emitter, self.total.shifted(index), self.last.shifted(index))

    def load(self, index: Expr, lanes: int = 1) -> Value:
        total = self.total.load(index, lanes)
        last = cast(self.emitter, self.last.load(index, lanes), total.dtype)
        return self.emitter.bind(Value(tirx.Add(total.expr, last.expr), total.dtype, lanes))

    def store(self, index: Expr, value: Value) -> None:
        raise TypeError("a gradient is only read")


def _block_of(index: Expr, block: int) -> Expr:
    return tirx.RShift(index, i64(block.bit_length() - 1))


@dataclass(frozen=True)
class Operands:
    """A function's inputs, as a schedule has found them in memory."""

    tensors: dict[str, Storage]
    scalars: dict[str, Value]
    # A stacked tensor has this many rows, this many elements apart.
    rows: Expr
    row_length: Expr
    # The index of the task's first element in its tensor.
    start: Expr
    # The key of each stochastic rounding, by the name of its result.
    keys: dict[str, Key] = field(default_factory=dict)
    # Where the task leaves its part of each reported sum, by the name of that output.
    results: dict[str, Memory] = field(default_factory=dict)


def _row_name(name: str, row: int) -> str:
    """The name of a memory buffer's row, which counts as a tensor of its own."""
    return f"{name} row {row}"


def find_operands(
    emitter: Emitter, body: Body, kernel: Kernel, task: Memory, call: Memory
) -> Operands:
    """Emit the code that finds a task's tensors and scalars, from the row of its call.

    A table's tensors are found whole, and without its gradient and its masks.
    """
    arguments = list(zip(body.inputs, kernel.arguments, strict=True))
    large = [(name, arg) for name, arg in arguments if arg.role in ("tensor", "stacked")]
    small = [(name, arg) for name, arg in arguments if arg.role == "scalar"]
    small += [(name, Argument("scalar", "float64")) for name in body.sums][: kernel.totals]
    start, zeros, size = task[Task.START], task[Task.ZEROS], call[CallRow.SIZE]
    if kernel.kind in (SPARSE_SWEEP, SPARSE_REDUCE):
        start, size = i64(0), size * call[CallRow.ROWS]
    tensors: dict[str, Storage] = {}
    scalars: dict[str, Value] = {}
    for place, (name, argument) in enumerate([*large, *small], CallRow.ADDRESSES):
        address = call[place]
        if argument.role == "scalar":
            scalars[name] = Memory(emitter, address, argument.dtype).load(i64(0))
        elif argument.layout == SPARSE:
            continue
        elif argument.addend:
            tensors[name] = Summed.at(emitter, address, argument).shifted(start)
        elif argument.block > 1:
            chunk = address + _block_of(start, argument.block) * dtypes.itemsize(argument.dtype)
            tensors[name] = Scales(Memory(emitter, chunk, argument.dtype), argument.block)
        else:
            chunk = address + start * dtypes.itemsize(argument.dtype)
            # An absent gradient has the address 0, and is read as zeros.
            chunk = tirx.Select(tirx.EQ(address, i64(0)), zeros, chunk)
            for row in range(argument.length or 0):
                offset = size * (row * dtypes.itemsize(argument.dtype))
                tensors[_row_name(name, row)] = Memory(
                    emitter, chunk + offset, argument.dtype, "row"
                )
            if not argument.length:
                tensors[name] = Memory(emitter, chunk, argument.dtype, f"tensor{place}")
    operands = Operands(tensors, scalars, call[CallRow.ROWS], call[CallRow.SIZE], start)
    reported = body.reported if kernel.kind in ("sweep", SPARSE_SWEEP) else ()
    for place, name in enumerate(reported, CallRow.ADDRESSES + len(large) + len(small)):
        operands.results[name] = Memory(emitter, task[Task.RESULT] + call[place], "float64")
    return with_rounding_keys(emitter, body, kernel, operands)


def with_running_sums(
    operands: Operands, make: Callable[[], RunningSum]
) -> tuple[Operands, list[tuple[RunningSum, Memory]]]:
    """Give each reported sum a storage that adds up whatever is stored in it.

    Returns those too, each with the memory where a schedule is to leave its total.
    """
    sums = {name: make() for name in operands.results}
    pairs = [(sums[name], result) for name, result in operands.results.items()]
    return replace(operands, tensors=operands.tensors | sums), pairs


def with_rounding_keys(
    emitter: Emitter, body: Body, kernel: Kernel, operands: Operands
) -> Operands:
    """Emit the key of each stochastic rounding once, and add it to the operands."""
    plain, scalars = Case(body, kernel), operands.scalars
    for name, node in body.nodes.items():
        if node.op == STOCHASTIC:
            given = [plain.source(x) for x in node.inputs[1:]]
            if not all(
                x in scalars or (x in body.nodes and not body.nodes[x].inputs) for x in given
            ):
                raise body.refusal(node, "all but its first input must be scalars or constants")
            once = Elements(emitter, plain, operands, i64(0), 1)
            operands.keys[name] = emit_key(emitter, [once[x] for x in given])
    return operands


@dataclass
class Case:
    """A function with some of its scalar conditions decided, and with a table's masks."""

    body: Body
    kernel: Kernel
    assumed: Mapping[str, bool] = field(default_factory=dict)
    # Where a sweep has several passes, the stores of this one. They replace the function's.
    only: Mapping[str, str] | None = None
    # The products to compute as `subnormal.py` does.
    updates: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.types = self.body.infer(self.kernel.arguments)

    def source(self, name: str) -> str:
        """The earliest value that `name` is certain to equal."""
        node = self.body.nodes.get(name)
        if node is None:
            return name
        if node.op in ("Identity", "Unsqueeze"):
            return self.source(node.inputs[0])
        if node.op == "Gather" and node.inputs[0] in self.body.entries:
            return node.inputs[0]
        if node.op == "Gather":
            index = self.body.nodes.get(node.inputs[1])
            if index and index.op == "Constant":
                return _row_name(node.inputs[0], int(index.payload))
        if node.op in ("And", "Or"):
            # One operand that is decided either settles the result or leaves it to the other.
            a, b = map(self.source, node.inputs)
            for own, other in ((a, b), (b, a)):
                if own in self.assumed:
                    return other if self.assumed[own] == (node.op == "And") else own
        if node.op == "Where" and (condition := self.source(node.inputs[0])) in self.assumed:
            return self.source(node.inputs[1 if self.assumed[condition] else 2])
        if node.op == "Where" and self.kernel.source and condition in self.body.inputs:
            # A stage has a choice for each of its conditions, and any one can leave it undone.
            chosen, other = map(self.source, node.inputs[1:])
            if chosen == other:
                return other
        if node.op in ("Cast", STOCHASTIC):
            # A value that is widened and narrowed again stays as it was.
            inner = self.body.nodes.get(self.source(node.inputs[0]))
            if inner and inner.op == "Cast" and self.types[inner.inputs[0]].dtype == node.payload:
                widened = dtypes.itemsize(inner.payload) > dtypes.itemsize(node.payload)
                both = {inner.payload, node.payload}
                if widened and (both <= dtypes.FLOATS.keys() or both <= dtypes.PACKED.keys()):
                    return self.source(inner.inputs[0])
        return name

    def stores(self) -> dict[str, str]:
        """Each input that changes and the value that it takes, and what each reported sum adds."""
        if self.only is not None:
            return dict(self.only)
        pairs = []
        for output, place in zip(self.body.outputs, self.kernel.writes, strict=True):
            if place is None:
                summand = self.source(self.body.summand_of(output))
                pairs += [] if self._is_zero(summand) else [(output, summand)]
                continue
            target, value = self.body.inputs[place], self.source(output)
            node = self.body.nodes.get(value)
            if node and node.op == "Concat":
                pairs += [(_row_name(target, n), self.source(x)) for n, x in enumerate(node.inputs)]
            else:
                pairs.append((target, value))
        return {target: value for target, value in pairs if value != target}

    def _is_zero(self, name: str) -> bool:
        node = self.body.nodes.get(name)
        return node is not None and node.op == "Constant" and not node.payload.any()


def guarded_cases(
    emitter: Emitter,
    body: Body,
    kernel: Kernel,
    operands: Operands,
    spare_splits: int = 0,
    masks: Mapping[str, bool] = {},
) -> Iterator[Case]:
    """A sweep, split on each scalar condition that can leave a tensor as it is.

    What is emitted for a case runs only when its conditions hold.
    So a skipped step, an absent gradient and an average that is not due cost no traffic.
    The case that writes everything is split on the last `spare_splits` other conditions too,
    each of which saves a select for every element. All cases have these values of `masks`.
    """

    def assuming(decided: Mapping[str, bool]) -> Case:
        return Case(body, kernel, {**masks, **decided})

    conditions = [
        name
        for name, argument in zip(body.inputs, kernel.arguments, strict=True)
        if argument.role == "scalar" and argument.dtype == "bool"
    ]
    most_stores = len(assuming({}).stores())
    guards = [
        name
        for name in conditions
        if any(len(assuming({name: x}).stores()) < most_stores for x in (True, False))
    ]
    for choices in itertools.product((True, False), repeat=len(guards)):
        decided = dict(zip(guards, choices, strict=True))
        stores = len(assuming(decided).stores())
        if not stores:
            continue
        others = [name for name in reversed(conditions) if name not in guards]
        further = others[:spare_splits] if stores == most_stores else []
        for more in itertools.product((True, False), repeat=len(further)):
            chosen = decided | dict(zip(further, more, strict=True))
            condition = tirx.const(True, "bool")
            for name, assumed in chosen.items():
                flag = operands.scalars[name].expr
                condition = tirx.And(condition, flag if assumed else tirx.Not(flag))
            with emitter.when(condition):
                yield assuming(chosen)


def summand(body: Body, kernel: Kernel) -> str:
    """The value whose elements a reduction adds up."""
    if kernel.sum_number is not None:
        return body.nodes[list(body.sums)[kernel.sum_number]].inputs[0]
    output = body.outputs[0]
    if len(body.outputs) > 1 or output not in body.reported:
        raise body.refusal(body.nodes[output], "a reduction must end in one sum of all elements")
    return body.summand_of(output)


class Elements:
    """Emits, on demand and once each, a case's values for `lanes` elements from `index`."""

    def __init__(
        self, emitter: Emitter, case: Case, operands: Operands, index: Expr, lanes: int
    ) -> None:
        self._emitter, self._case, self._operands = emitter, case, operands
        self._index, self._lanes = index, lanes
        self._values = dict(operands.scalars)

    @property
    def tensors_read(self) -> list[Memory]:
        """The memory that has been loaded from so far, for a schedule to prefetch."""
        read = [tensor for name, tensor in self._operands.tensors.items() if name in self._values]
        memories = [tensor for tensor in read if isinstance(tensor, Memory)]
        for tensor in read:
            if isinstance(tensor, Summed):
                memories += [tensor.total, tensor.last]
        return memories

    def __getitem__(self, name: str) -> Value:
        """A value of the function. It is emitted now, after its operands, unless it has been."""
        name = self._case.source(name)
        # This is a loop because a learned rule may be too deep for recursion.
        waiting = [name]
        while waiting:
            current = waiting[-1]
            if current in self._values:
                waiting.pop()
            elif missing := [x for x in self._operands_of(current) if x not in self._values]:
                waiting += reversed(missing)
            else:
                self._values[current] = self._emit(current)
        return self._values[name]

    def _operands_of(self, name: str) -> list[str]:
        """The values that must be emitted at this position before `name` is."""
        node = self._case.body.nodes.get(name)
        # A sum over rows reads its operand at other positions.
        if node is None or name in self._operands.tensors or node.op == "ReduceSum":
            return []
        # The other inputs of a rounding went into its key.
        inputs = node.inputs[:1] if node.op == STOCHASTIC else node.inputs
        return [self._case.source(operand) for operand in inputs]

    def store(self) -> None:
        """Emit all of the case's stores at this position."""
        # Every load comes before any store, since outputs overwrite inputs.
        results = {target: self[value] for target, value in self._case.stores().items()}
        for target, value in results.items():
            self._operands.tensors[target].store(self._index, broadcast_lanes(value, self._lanes))

    def _emit(self, name: str) -> Value:
        """Emit the load or the operator of one value, whose operands have been emitted."""
        body = self._case.body
        if name in self._operands.tensors:
            return self._operands.tensors[name].load(self._index, self._lanes)
        node = body.nodes[name]
        if node.op == STOCHASTIC:
            x, key = broadcast_lanes(self[node.inputs[0]], self._lanes), self._operands.keys[name]
            element = self._operands.start + self._index
            return emit_rounding(self._emitter, x, node.payload, key, element)
        if node.op in SCALE_DIGITS:
            raise body.refusal(node, "scales can only be stored, beside their codes")
        if node.op in PACKINGS:
            return emit_packing(self._emitter, node.op, [self[x] for x in node.inputs], self._lanes)
        if name in self._case.updates:
            rate, x = sorted((self[x] for x in node.inputs), key=lambda x: x.lanes)
            if rate.lanes < x.lanes and x.dtype == "float32":
                return emit_update(self._emitter, rate, x)
        if node.op != "ReduceSum":
            return operators.lower(self._emitter, body, node, [self[x] for x in node.inputs])

        axes = body.nodes.get(node.inputs[-1])
        if axes is None or axes.op != "Constant" or axes.payload.tolist() != [0]:
            raise body.refusal(node, "only the rows of a stacked tensor can be summed here")
        total = Accumulator(self._emitter, self._case.types[name].dtype, self._lanes)
        with self._emitter.loop(self._operands.rows) as row:
            index = self._index + row * self._operands.row_length
            inner = Elements(self._emitter, self._case, self._operands, index, self._lanes)
            total.add(inner[node.inputs[0]])
        return total.value()
