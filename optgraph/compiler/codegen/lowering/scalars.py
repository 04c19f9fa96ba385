"""The kernel that does a step's scalar work, such as the clip factor and the bias corrections.

Every thread computes the single numbers. The threads share only the loops over small vectors,
whose lengths the kernel reads from its call.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from optgraph.compiler.codegen.arithmetic import float64
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    Value,
    i64,
)
from optgraph.compiler.codegen.lowering import operators
from optgraph.compiler.codegen.planning.function import Body
from optgraph.format.plan import Kernel, ScalarsRow


def emit_scalars(emitter: Emitter, body: Body, kernel: Kernel, call: Memory) -> None:
    """Emit that kernel. `ScalarsRow` describes its `call`.

    In an early part of a step it leaves the counters as they are.
    """
    _Scalars(emitter, body, kernel, call).emit()


class _LastResult:
    """A costly float64 function that runs again only if its operands have changed.

    Most tensors have the same beta and the same count of steps, so one power serves them all.
    """

    def __init__(self, emitter: Emitter, operand_count: int) -> None:
        self._emitter = emitter
        self._result = emitter.register("float64", "last_result")
        # Whether it has run, and then the bits of each operand.
        self._key = [emitter.register("int64", "last_key") for _ in range(1 + operand_count)]
        emitter.add(tirx.BufferStore(self._result, tirx.const(0, "float64"), [0]))
        for word in self._key:
            emitter.add(tirx.BufferStore(word, i64(0), [0]))

    def get(self, operands: Sequence[Value], compute: Callable[[], Value]) -> Value:
        emitter = self._emitter
        key = [i64(1), *(tirx.reinterpret("int64", emitter.opaque(x.expr)) for x in operands)]
        words = list(zip(self._key, key, strict=True))
        changes = [tirx.NE(tirx.BufferLoad(last, [0]), new) for last, new in words]
        with emitter.when(functools.reduce(tirx.Or, changes)):
            emitter.add(tirx.BufferStore(self._result, compute().expr, [0]))
            for last, new in words:
                emitter.add(tirx.BufferStore(last, new, [0]))
        return Value(emitter.let(tirx.BufferLoad(self._result, [0])), "float64")


class _Scalars:
    def __init__(self, emitter: Emitter, body: Body, kernel: Kernel, call: Memory) -> None:
        self.emitter, self.body, self.kernel = emitter, body, kernel
        self.types = body.infer(kernel.arguments)

        def word(place: int, which: ScalarsRow) -> Expr:
            return call[len(ScalarsRow) * place + which]

        memories = [
            Memory(emitter, word(place, ScalarsRow.DATA), argument.dtype)
            for place, argument in enumerate(kernel.arguments)
        ]
        self.inputs = dict(zip(body.inputs, memories, strict=False))
        self.results = dict(zip(body.outputs, memories[len(body.inputs) :], strict=True))
        self.bounds = {
            name: Memory(emitter, word(place, ScalarsRow.BOUNDS), "int64")
            for place, name in enumerate(body.inputs)
            if kernel.arguments[place].role == "sums"
        }
        vectors = [name for name in body.inputs if self.types[name].as_long_as is not None]
        self.as_long_as = body.vector_lengths(vectors)
        self.lengths = {
            place: word(place, ScalarsRow.LENGTH) for place in sorted({*self.as_long_as.values()})
        }
        self.single_numbers: dict[str, Value] = {}
        self.last_results = {
            name: _LastResult(emitter, len(node.inputs))
            for name, node in body.nodes.items()
            if node.op in float64.FUNCTIONS
            and name in self.as_long_as
            and self.types[name].dtype == "float64"
        }
        self.is_last_part = tirx.EQ(call[len(ScalarsRow) * len(kernel.arguments)], i64(0))

    def emit(self) -> None:
        """Add up the chunks' sums, compute every result, and then advance the counters."""
        for name, bounds in self.bounds.items():
            with self.emitter.share(self._count(name)) as index:
                first, end = (bounds.load(index + offset).expr for offset in (0, 1))
                total = Accumulator(self.emitter, "float64")
                with self.emitter.loop(end - first) as chunk:
                    total.add(self.inputs[name].load(first + chunk))
                self.inputs[name].store(index, total.value())
        self.emitter.barrier()
        for name in (*self.body.inputs, *self.body.nodes):
            if name not in self.as_long_as:
                self.single_numbers[name] = self._compute(name, i64(0), {})

        by_length: dict[int | None, list[str]] = {}
        for name in self.body.outputs:
            by_length.setdefault(self.as_long_as.get(name), []).append(name)
        for names in by_length.values():
            with self.emitter.share(self._count(names[0])) as index:
                known: dict[str, Value] = {}
                for name in names:
                    self.results[name].store(index, self._value_at(name, index, known))

        # Last of all, since the results above were computed from the old counters.
        self.emitter.barrier()
        for name, place in zip(self.body.outputs, self.kernel.writes, strict=True):
            if place is not None:
                with (
                    self.emitter.when(self.is_last_part),
                    self.emitter.share(self._count(name)) as index,
                ):
                    value = self.results[name].load(index)
                    self.inputs[self.body.inputs[place]].store(index, value)

    def _count(self, name: str) -> Expr:
        """The length of a small vector, and 1 for a single number."""
        return self.lengths[self.as_long_as[name]] if name in self.as_long_as else i64(1)

    def _value_at(self, name: str, index: Expr, known: dict[str, Value]) -> Value:
        """One entry of a value. `known` keeps those already emitted for this index."""
        if name in self.single_numbers:
            return self.single_numbers[name]
        if name not in known:
            known[name] = self._compute(name, index, known)
        return known[name]

    def _compute(self, name: str, index: Expr, known: dict[str, Value]) -> Value:
        if name in self.inputs:
            return self.inputs[name].load(index)

        node = self.body.nodes[name]
        if node.op == "Gather":
            return self._value_at(
                node.inputs[0], self._value_at(node.inputs[1], index, known).expr, {}
            )
        if node.op == "Concat" and len(node.inputs) == 1:
            return self._value_at(node.inputs[0], index, known)
        if node.op == "ReduceSum":
            total = Accumulator(self.emitter, self.types[name].dtype)
            with self.emitter.loop(self._count(node.inputs[0])) as position:
                total.add(self._value_at(node.inputs[0], position, {}))
            return total.value()
        operands = [self._value_at(operand, index, known) for operand in node.inputs]
        lower = functools.partial(operators.lower, self.emitter, self.body, node, operands)
        if name in self.last_results:
            return self.last_results[name].get(operands, lower)
        return lower()
