"""A sweep's work on one block of tensors that have scales, whatever the schedule.

A code needs its block's scale, and that needs all of the block's values. So a first pass does all
else, and leaves those values on the stack. Then come the scales, and in a second pass the codes.
"""

from collections.abc import Callable
from dataclasses import replace

from optgraph.compiler.codegen.arithmetic.packing import Packer
from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Local,
    Value,
    i64,
    literal,
)
from optgraph.compiler.codegen.lowering.elements import Case, Operands
from optgraph.compiler.ir.primitives import SCALE_DIGITS
from optgraph.format.codecs.blocks import TOP
from optgraph.format.spec import BLOCK


def block_scale_sources(case: Case) -> dict[str, str]:
    """Each scale that a case stores, and the value that it is the scale of."""
    nodes = case.body.nodes
    return {
        value: case.source(nodes[value].inputs[0])
        for value in case.stores().values()
        if value in nodes and nodes[value].op in SCALE_DIGITS
    }


class Block:
    """Emits the two passes over one block of elements."""

    def __init__(
        self,
        emitter: Emitter,
        case: Case,
        operands: Operands,
        first: Expr,
        length: int = BLOCK,
        over_team: Callable[[Expr], Expr] = lambda own: own,
    ) -> None:
        """A thread holds `length` of the block's elements, from `first`.

        Where that is not all, `over_team` takes the largest of a number among the block's threads.
        """
        self._length, self._over_team = length, over_team
        self._emitter, self._case, self._operands, self._first = emitter, case, operands, first
        self._scale_sources = block_scale_sources(case)
        self._on_stack = {
            value: StackValues(emitter, first, "bfloat16", length)
            for value in self._scale_sources.values()
        }
        after_scales = set[str]()
        for name, node in case.body.nodes.items():
            if any(
                x in self._scale_sources or x in after_scales for x in map(case.source, node.inputs)
            ):
                after_scales.add(name)
        self._codes = {target: x for target, x in case.stores().items() if x in after_scales}

    def clear(self, lanes: int) -> None:
        """Zero the values on the stack. A block that the tensor does not fill needs this first."""
        zeros = replace(literal(0, "uint16", lanes), dtype="bfloat16")
        with self._emitter.loop(i64(self._length // lanes)) as number:
            for values in self._on_stack.values():
                values.store(self._first + number * lanes, zeros)

    def first_pass(self) -> tuple[Case, Operands]:
        """The work of the first pass: all stores but those of scales and codes."""
        stores = {
            target: value
            for target, value in self._case.stores().items()
            if target not in self._codes and value not in self._scale_sources
        }
        stores |= {_stack_name(value): value for value in self._on_stack}
        targets = {_stack_name(value): values for value, values in self._on_stack.items()}
        # The old scales are read once, since a compiler must think that any store changes them.
        inputs = zip(self._case.body.inputs, self._case.kernel.arguments, strict=True)
        tensors = self._operands.tensors
        scales = {name: tensors[name].load(self._first) for name, x in inputs if x.block > 1}
        scalars = self._operands.scalars | scales
        operands = replace(self._operands, tensors=tensors | targets, scalars=scalars)
        return replace(self._case, only=stores), operands

    def second_pass(self, lanes: int) -> tuple[Case, Operands]:
        """Emit the scales, in vectors of `lanes`, and return the work that stores the codes."""
        operands = self._operands
        scales = {name: self._scale(name, lanes) for name in self._scale_sources}
        for target, value in self._case.stores().items():
            if value in scales:
                operands.tensors[target].store(self._first, scales[value])
        tensors, scalars = operands.tensors | self._on_stack, operands.scalars | scales
        return replace(self._case, only=self._codes), replace(
            operands, tensors=tensors, scalars=scalars
        )

    def _scale(self, name: str, lanes: int) -> Value:
        """The scale `name`, from the two highest levels of the values on the stack."""
        values = self._on_stack[self._scale_sources[name]]
        digits = SCALE_DIGITS[self._case.body.nodes[name].op]
        emitter, packer = self._emitter, Packer(self._emitter, lanes)
        places = range(0, self._length, lanes)
        levels = [packer.levels(values.load(self._first + n, lanes), digits) for n in places]
        top = self._over_team(emitter.largest(levels))
        second = self._over_team(packer.second_level(levels, top, digits))
        return Value(emitter.opaque(top * TOP + second), "int32")


def _stack_name(value: str) -> str:
    return f"{value} staged"


class StackValues:
    """Some elements' values on the stack, indexed like the tensors."""

    def __init__(self, emitter: Emitter, first: Expr, dtype: str, length: int) -> None:
        self._first, self._values = first, Local(emitter, dtype, length)

    def load(self, index: Expr, lanes: int = 1) -> Value:
        return self._values.load(index - self._first, lanes)

    def store(self, index: Expr, value: Value) -> None:
        self._values.store(index - self._first, value)
