"""Write the function of one stage, from the terms that it computes and those that it reads."""

import base64
import itertools
from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from optgraph.base.errors import OptgraphError
from optgraph.compiler.codegen.planning import terms
from optgraph.compiler.codegen.planning.terms import (
    LEAF,
    PRODUCT,
    TRANSPOSE,
    Term,
    untransposed,
)
from optgraph.format.matrices import ONE, Extent
from optgraph.format.plan import (
    BATCH,
    Argument,
    Kernel,
    Length,
    Operand,
    Stage,
)

# A function that adds a kernel with these operands to the plan, and returns its name there.
Register = Callable[[Kernel, Sequence[Operand]], str]


def factor_layout(factor: Term, side: str) -> str:
    return f"{side} transposed" if factor.op == TRANSPOSE else side


class StageFunction:
    """A stage's function under construction. Equal work gives equal nodes, and so one kernel."""

    def __init__(
        self, extent: Extent | None, operand_of: Callable[[Term], Operand], roots: Sequence[Term]
    ) -> None:
        """`extent` is None for a stage that stores one scalar. `operand_of` finds a stored term."""
        self._extent, self._operand_of, self._roots = extent, operand_of, roots
        self._inputs: dict[str, tuple[Argument, Operand | None]] = {}
        self._nodes: list[onnx.NodeProto] = []
        # Each output, and the input that it overwrites. A flat stage's reported sums have none.
        self._outputs: dict[str, str | None] = {}
        self._chunk_sums: list[Operand] = []
        self._names: dict[Term, str] = {}
        self._fresh = (f"x{number}" for number in itertools.count())
        self._depth: Length = ()

    def input(self, argument: Argument, operand: Operand | None) -> str:
        name = next(self._fresh)
        self._inputs[name] = argument, operand
        return name

    def node(self, op: str, *inputs: str, like: onnx.NodeProto | None = None) -> str:
        """Add a node, with the operator and attributes of `like` if given. Returns its result."""
        name = next(self._fresh)
        node = helper.make_node(like.op_type if like else op, inputs, [name])
        node.name = like.name if like else name
        if like:
            node.domain = like.domain
            node.attribute.extend(like.attribute)
        self._nodes.append(node)
        return name

    def cast(self, value: str, dtype: str) -> str:
        return self.node("Cast", value, like=terms.cast_to(dtype))

    def store(self, target: str, value: str) -> None:
        self._outputs[value] = target

    def report(self, summands: Sequence[str]) -> None:
        """Add up these values for the call's reported sums. All else must have been added."""
        is_flat = self._is_flat
        for index, summand in enumerate(summands):
            if is_flat:
                self._outputs[self.node("ReduceSum", summand)] = None
                self._chunk_sums.append(Operand("chunk sums", index))
            else:
                rows = Argument("tensor", "float64", layout=terms.ROW_SUMS)
                self.store(
                    self.input(rows, Operand("row sums", index)), self.node("Identity", summand)
                )

    @property
    def _is_flat(self) -> bool:
        return all(argument.layout == "whole" for argument, _ in self._inputs.values())

    def value(self, root: Term) -> str:
        """The name of a term's value. The nodes and inputs that it needs are added first."""
        waiting = [root]
        while waiting:
            term = waiting[-1]
            is_read = term.op in (LEAF, PRODUCT, TRANSPOSE) or self._is_earlier(term)
            if missing := [x for x in term.inputs if not is_read and x not in self._names]:
                waiting += reversed(missing)
            elif waiting.pop() not in self._names:
                names = () if is_read else map(self._names.__getitem__, term.inputs)
                self._names[term] = (
                    self._read(term) if is_read else self.node(term.op, *names, like=term.proto)
                )
        return self._names[root]

    def stage(self, register: Register) -> Stage:
        """Finish the function, and register it as a kernel."""
        # A call's row has the addresses of the tensors first.
        inputs = dict(sorted(self._inputs.items(), key=lambda item: item[1][0].role != "tensor"))
        arguments = tuple(argument for argument, _ in inputs.values())
        function = helper.make_function(
            "", "stage", list(inputs), list(self._outputs), self._nodes, []
        )
        kind = "sweep" if self._is_flat else "rows"
        if self._depth:
            kind = "product"
        if kind != "sweep" and any(argument.block > 1 for argument in arguments):
            raise OptgraphError(
                "`moments: 8bit` cannot hold a state that its rule combines with a value for each "
                "row or column; give that rule's groups `moments: bfloat16`"
            )
        writes = tuple(None if x is None else list(inputs).index(x) for x in self._outputs.values())
        source = base64.b64encode(function.SerializeToString()).decode()
        kernel = Kernel(kind, kind, "", arguments, writes, source=source)
        operands = (*(operand for _, operand in inputs.values() if operand), *self._chunk_sums)
        shape: tuple[Length, Length, Length] = (), (), ()
        if self._extent:
            shape = (BATCH,), (self._extent[0],), (self._extent[1],)
        return Stage(register(kernel, operands), shape, operands, depth=self._depth)

    def _is_earlier(self, term: Term) -> bool:
        """Whether an earlier stage has stored the term."""
        return term.is_stored and term not in self._roots

    def _read(self, term: Term) -> str:
        """Add the inputs through which the stage gets a term that no node of it computes."""
        if self._is_earlier(term):
            return self._buffer(term, self._layout(term))
        if term.op == LEAF:
            role = "tensor" if term.extent else "scalar"
            return self.input(Argument(role, term.dtype, block=term.block), term.operand)
        if term.op == TRANSPOSE:
            return self._buffer(term.inputs[0], "transposed")
        left, right = term.inputs
        assert left.extent
        self._depth = (left.extent[1],)
        self._buffer(untransposed(left), factor_layout(left, "left"))
        self._buffer(untransposed(right), factor_layout(right, "right"))
        layout = "symmetric" if term.polynomial_in else "general"
        return self.input(Argument("product", term.dtype, layout=layout), None)

    def _buffer(self, term: Term, layout: str) -> str:
        dtype = term.dtype if term.is_flag else term.stored_type
        argument = Argument("tensor" if term.extent else "scalar", dtype, layout=layout)
        name = self.input(argument, self._operand_of(term))
        return self.cast(name, term.dtype) if term.is_narrow else name

    def _layout(self, term: Term) -> str:
        """How a stored term is indexed from the positions that this stage loops over."""
        if term.extent in (None, self._extent):
            return "whole"
        rows, columns = term.extent
        if rows == ONE and columns == ONE:
            return "by matrix"
        return "by row" if columns == ONE else "by column"
