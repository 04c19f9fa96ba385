"""The kernel that does a step's scalar work, such as the clip factor and the bias corrections.

Every thread computes the single numbers. The threads share only the loops over small vectors.
"""

from tvm import tirx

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
from optgraph.format.plan import Kernel


def emit_scalars(emitter: Emitter, body: Body, kernel: Kernel, addresses: Memory) -> None:
    """Emit that kernel.

    `addresses` holds two words for each argument: the address of its data and, for sums, that of
    their bounds. The data of sums is room for their totals, followed by the sums of the chunks.
    One more word follows, which is not 0 in an early part of a step. That part leaves the counters.
    """
    _Scalars(emitter, body, kernel, addresses).emit()


class _Scalars:
    def __init__(self, emitter: Emitter, body: Body, kernel: Kernel, addresses: Memory) -> None:
        self.emitter, self.body, self.kernel = emitter, body, kernel
        self.types = body.infer(kernel.arguments)
        memories = [
            Memory(emitter, addresses[2 * place], argument.dtype)
            for place, argument in enumerate(kernel.arguments)
        ]
        self.inputs = dict(zip(body.inputs, memories, strict=False))
        self.results = dict(zip(body.outputs, memories[len(body.inputs) :], strict=True))
        self.bounds = {
            name: Memory(emitter, addresses[2 * place + 1], "int64")
            for place, name in enumerate(body.inputs)
            if kernel.arguments[place].role == "sums"
        }
        self.single_numbers: dict[str, Value] = {}
        self.is_last_part = tirx.EQ(addresses[2 * len(kernel.arguments)], i64(0))

    def emit(self) -> None:
        """Add up the chunks' sums, compute every result, and then advance the counters."""
        for name, bounds in self.bounds.items():
            with self.emitter.share(i64(self._count(name))) as index:
                first, end = (bounds.load(index + offset).expr for offset in (0, 1))
                total = Accumulator(self.emitter, "float64")
                with self.emitter.loop(end - first) as chunk:
                    total.add(self.inputs[name].load(first + chunk))
                self.inputs[name].store(index, total.value())
        self.emitter.barrier()
        for name in (*self.body.inputs, *self.body.nodes):
            if self.types[name].length is None:
                self.single_numbers[name] = self._compute(name, i64(0), {})

        by_length: dict[int, list[str]] = {}
        for name in self.body.outputs:
            by_length.setdefault(self._count(name), []).append(name)
        for length, names in by_length.items():
            with self.emitter.share(i64(length)) as index:
                known: dict[str, Value] = {}
                for name in names:
                    self.results[name].store(index, self._value_at(name, index, known))

        # Last of all, since the results above were computed from the old counters.
        self.emitter.barrier()
        for name, place in zip(self.body.outputs, self.kernel.writes, strict=True):
            if place is not None:
                with (
                    self.emitter.when(self.is_last_part),
                    self.emitter.share(i64(self._count(name))) as index,
                ):
                    value = self.results[name].load(index)
                    self.inputs[self.body.inputs[place]].store(index, value)

    def _count(self, name: str) -> int:
        """The length of a small vector, and 1 for a single number."""
        length = self.types[name].length
        return 1 if length is None else length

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
        if node.op == "ReduceSum":
            total = Accumulator(self.emitter, self.types[name].dtype)
            with self.emitter.loop(i64(self._count(node.inputs[0]))) as position:
                total.add(self._value_at(node.inputs[0], position, {}))
            return total.value()
        operands = [self._value_at(operand, index, known) for operand in node.inputs]
        return operators.lower(self.emitter, self.body, node, operands)
