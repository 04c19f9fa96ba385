"""What a sweep or a reduction does at one position of its tensors, whatever the schedule."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.arithmetic.packing import emit_packing
from optgraph.compiler.codegen.arithmetic.stochastic import Key, emit_key, emit_rounding
from optgraph.compiler.codegen.arithmetic.subnormal import emit_update
from optgraph.compiler.codegen.lowering import operators
from optgraph.compiler.codegen.lowering.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    i64,
    spread,
)
from optgraph.compiler.codegen.planning.function import STOCHASTIC, Body
from optgraph.compiler.ir.primitives import PACKINGS, SCALE_DIGITS
from optgraph.format.plan import Argument, CallRow, Kernel, Task


class Storage(Protocol):
    """Where a schedule keeps a tensor's elements: memory, or registers."""

    def load(self, index: Expr, lanes: int = 1) -> Value: ...
    def store(self, index: Expr, value: Value) -> None: ...


@dataclass(frozen=True)
class _Scales:
    """One entry for each block of elements. No vector lies in two blocks."""

    memory: Memory
    block: int

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return self.memory.load(_block_of(index, self.block))

    def store(self, index: Expr, value: Value) -> None:
        self.memory.store(_block_of(index, self.block), value)


@dataclass(frozen=True)
class Summed:
    """A gradient that is still two: the sum of the earlier micro-batches, and the last."""

    emitter: Emitter
    total: Memory
    last: Memory

    @classmethod
    def at(cls, emitter: Emitter, pair: Expr, argument: Argument) -> "Summed":
        assert argument.addend
        addresses, types = Memory(emitter, pair, "int64"), (argument.dtype, argument.addend)
        return cls(emitter, *(Memory(emitter, addresses[n], x) for n, x in enumerate(types)))

    def shifted(self, index: Expr) -> "Summed":
        return Summed(self.emitter, self.total.shifted(index), self.last.shifted(index))

    def load(self, index: Expr, lanes: int = 1) -> Value:
        total = self.total.load(index, lanes)
        last = operators.cast(self.emitter, self.last.load(index, lanes), total.dtype)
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
    # The number of the task's first element, and the key of each stochastic rounding.
    start: Expr
    keys: dict[str, Key] = field(default_factory=dict)


def _row(name: str, row: int) -> str:
    """Each row of a memory buffer counts as a tensor of its own."""
    return f"{name} row {row}"


def find_operands(
    emitter: Emitter, body: Body, kernel: Kernel, task: Memory, call: Memory
) -> Operands:
    arguments = list(zip(body.inputs, kernel.arguments, strict=True))
    large = [(name, arg) for name, arg in arguments if arg.role in ("tensor", "stacked")]
    small = [(name, arg) for name, arg in arguments if arg.role == "scalar"]
    small += [(name, Argument("scalar", "float64")) for name in body.sums][: kernel.totals]
    start, zeros = task[Task.START], task[Task.ZEROS]
    tensors: dict[str, Storage] = {}
    scalars: dict[str, Value] = {}
    for place, (name, argument) in enumerate([*large, *small], CallRow.ADDRESSES):
        address = call[place]
        if argument.role == "scalar":
            scalars[name] = Memory(emitter, address, argument.dtype).load(i64(0))
        elif argument.addend:
            tensors[name] = Summed.at(emitter, address, argument).shifted(start)
        elif argument.block > 1:
            chunk = address + _block_of(start, argument.block) * dtypes.itemsize(argument.dtype)
            tensors[name] = _Scales(Memory(emitter, chunk, argument.dtype), argument.block)
        else:
            chunk = address + start * dtypes.itemsize(argument.dtype)
            chunk = tirx.Select(tirx.EQ(address, i64(0)), zeros, chunk)
            for row in range(argument.length or 0):
                offset = call[CallRow.SIZE] * (row * dtypes.itemsize(argument.dtype))
                tensors[_row(name, row)] = Memory(emitter, chunk + offset, argument.dtype, "row")
            if not argument.length:
                tensors[name] = Memory(emitter, chunk, argument.dtype, f"tensor{place}")
    operands = Operands(tensors, scalars, call[CallRow.ROWS], call[CallRow.SIZE], start)
    return with_keys(emitter, body, kernel, operands)


def with_keys(emitter: Emitter, body: Body, kernel: Kernel, operands: Operands) -> Operands:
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
    """A function with some of its scalar conditions decided."""

    body: Body
    kernel: Kernel
    assumed: Mapping[str, bool] = field(default_factory=dict)
    # The stores of one pass, where a sweep has several.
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
        if (
            node.op == "Gather"
            and (index := self.body.nodes.get(node.inputs[1]))
            and index.op == "Constant"
        ):
            return _row(node.inputs[0], int(index.payload))
        if node.op == "Where" and (condition := self.source(node.inputs[0])) in self.assumed:
            return self.source(node.inputs[1 if self.assumed[condition] else 2])
        if node.op in ("Cast", STOCHASTIC):
            # Widened and narrowed again.
            inner = self.body.nodes.get(self.source(node.inputs[0]))
            if inner and inner.op == "Cast" and self.types[inner.inputs[0]].dtype == node.payload:
                widened = dtypes.itemsize(inner.payload) > dtypes.itemsize(node.payload)
                both = {inner.payload, node.payload}
                if widened and (both <= dtypes.FLOATS.keys() or both <= dtypes.PACKED.keys()):
                    return self.source(inner.inputs[0])
        return name

    def stores(self) -> dict[str, str]:
        """Each input that changes, and the value that it takes."""
        if self.only is not None:
            return dict(self.only)
        targets = (self.body.inputs[place] for place in self.kernel.writes if place is not None)
        pairs = []
        for target, value in zip(targets, map(self.source, self.body.outputs), strict=True):
            if (node := self.body.nodes.get(value)) and node.op == "Concat":
                pairs += [(_row(target, n), self.source(x)) for n, x in enumerate(node.inputs)]
            else:
                pairs.append((target, value))
        return {target: value for target, value in pairs if value != target}


def guarded_cases(
    emitter: Emitter, body: Body, kernel: Kernel, operands: Operands, spare_splits: int = 0
) -> Iterator[Case]:
    """A sweep, split on each scalar condition that can leave a tensor as it is.

    What is emitted for a case runs only when its conditions hold.
    So a skipped step, an absent gradient and an average that is not due cost no traffic.
    The case that writes everything is split on the last `spare_splits` other conditions too,
    each of which saves a select for every element.
    """
    conditions = [
        name
        for name, argument in zip(body.inputs, kernel.arguments, strict=True)
        if argument.role == "scalar" and argument.dtype == "bool"
    ]
    always = len(Case(body, kernel).stores())
    guards = [
        name
        for name in conditions
        if any(len(Case(body, kernel, {name: x}).stores()) < always for x in (True, False))
    ]
    for choices in itertools.product((True, False), repeat=len(guards)):
        decided = dict(zip(guards, choices, strict=True))
        stores = len(Case(body, kernel, decided).stores())
        others = [name for name in conditions if name not in guards][::-1]
        further = others[:spare_splits] if stores == always else []
        for more in itertools.product((True, False), repeat=len(further)) if stores else ():
            case = Case(body, kernel, decided | dict(zip(further, more, strict=True)))
            condition = tirx.const(True, "bool")
            for name, assumed in case.assumed.items():
                flag = operands.scalars[name].expr
                condition = tirx.And(condition, flag if assumed else tirx.Not(flag))
            with emitter.when(condition):
                yield case


def summand(body: Body, kernel: Kernel) -> str:
    """The value whose elements a reduction adds up."""
    if kernel.sum_number is not None:
        return body.nodes[list(body.sums)[kernel.sum_number]].inputs[0]
    node = body.nodes[body.outputs[0]]
    if node.op == "Unsqueeze":
        node = body.nodes[node.inputs[0]]
    if len(body.outputs) > 1 or node.op != "ReduceSum" or len(node.inputs) > 1:
        raise body.refusal(node, "a reduction must end in one sum of all elements")
    return node.inputs[0]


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
        read = [x for name, x in self._operands.tensors.items() if name in self._values]
        pairs = (y for x in read if isinstance(x, Summed) for y in (x.total, x.last))
        return [*(x for x in read if isinstance(x, Memory)), *pairs]

    def __getitem__(self, name: str) -> Value:
        # Operands first, and without recursion: a learned rule may be thousands of nodes deep.
        waiting = [name := self._case.source(name)]
        while waiting:
            is_held = waiting[-1] in self._operands.tensors
            node = None if is_held else self._case.body.nodes.get(waiting[-1])
            needed = node.inputs[: {STOCHASTIC: 1, "ReduceSum": 0}.get(node.op)] if node else ()
            if waiting[-1] in self._values:
                waiting.pop()
            elif missing := [x for x in map(self._case.source, needed) if x not in self._values]:
                waiting += reversed(missing)
            else:
                self._values[waiting[-1]] = self._emit(waiting[-1])
        return self._values[name]

    def store(self) -> None:
        # Every load comes before any store, since outputs overwrite inputs.
        results = {target: self[value] for target, value in self._case.stores().items()}
        for target, value in results.items():
            self._operands.tensors[target].store(self._index, spread(value, self._lanes))

    def _emit(self, name: str) -> Value:
        body = self._case.body
        if name in self._operands.tensors:
            return self._operands.tensors[name].load(self._index, self._lanes)
        node = body.nodes[name]
        if node.op == STOCHASTIC:
            x, key = spread(self[node.inputs[0]], self._lanes), self._operands.keys[name]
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
