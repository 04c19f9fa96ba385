"""The functions of a step graph, in a form that is easy to look things up in."""

import base64
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper

from optgraph.base.errors import OptgraphError
from optgraph.compiler.ir import primitives
from optgraph.compiler.ir.rounding import GRIDS
from optgraph.format.plan import Argument, Kernel
from optgraph.language.graphs import functions
from optgraph.language.linear_algebra import FUNCTIONS

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# A call of one of the functions of `rounding.py`.
STOCHASTIC = "stochastic rounding"


@functools.cache
def dtype_name(onnx_type: int) -> str:
    return helper.tensor_dtype_to_np_dtype(onnx_type).name


@dataclass(frozen=True)
class Node:
    """One operator of a function. `inputs` are the names of values."""

    name: str
    op: str
    inputs: tuple[str, ...]
    # The type that a Cast or a packing gives, the grid of a rounding, or the array of a Constant.
    payload: Any = None


def result_type(node: Node, operands: Sequence[str]) -> str:
    """The dtype of a node's result, given those of its operands."""
    if node.op == "Constant":
        return str(node.payload.dtype.name)
    if node.op == "Cast" or node.op in primitives.PACKINGS:
        return str(node.payload)
    if node.op == STOCHASTIC:
        return GRIDS[node.payload].dtype
    if node.op in COMPARISONS:
        return "bool"
    return operands[1] if node.op == "Where" else operands[0]


class Bodies:
    """The `Body` of each function of a model, apart from the primitives."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._known = primitives.defined_in(model) | functions.defined_in(model)
        self.functions = {f.name: f for f in model.functions if f.name not in self._known}
        self._bodies = {name: Body(f, self._known) for name, f in self.functions.items()}

    def __getitem__(self, name: str) -> "Body":
        return self._bodies[name]

    def function_of(self, kernel: Kernel) -> onnx.FunctionProto:
        """A kernel's function, from the model or from a stage's own source.

        It is empty for a kernel that only adds up partial sums.
        """
        stage: onnx.FunctionProto = onnx.FunctionProto.FromString(base64.b64decode(kernel.source))
        return self.functions[kernel.function] if kernel.function else stage

    def of(self, kernel: Kernel) -> "Body":
        return self._bodies.get(kernel.function) or Body(self.function_of(kernel), self._known)


class Body:
    """One function, with its nodes by the names of their results.

    `known` maps the model's names for the primitives to their usual names.
    """

    def __init__(self, function: onnx.FunctionProto, known: Mapping[str, str]) -> None:
        self.name = function.name
        self.inputs, self.outputs = tuple(function.input), tuple(function.output)
        self.nodes = {node.output[0]: _node(node, known) for node in function.node}
        # Each input that is a small vector, and the input that says which entry of it is read.
        self.entries = {
            node.inputs[0]: node.inputs[1]
            for node in self.nodes.values()
            if node.op == "Gather" and set(node.inputs) <= set(self.inputs)
        }
        self.indices = set(self.entries.values())
        # Each output that is the sum of a whole tensor, and the name of that sum.
        self.reported = {name: x for name in self.outputs if (x := self._sum_behind(name))}
        # Each other sum of a whole tensor, and how many such sums must come before it.
        self.sums: dict[str, int] = {}
        depth: dict[str, int] = {}
        for name, node in self.nodes.items():
            depth[name] = max((depth.get(operand, 0) for operand in node.inputs), default=0)
            if (
                node.op == "ReduceSum"
                and len(node.inputs) == 1
                and name not in self.reported.values()
            ):
                self.sums[name], depth[name] = depth[name], depth[name] + 1

    def _sum_behind(self, name: str) -> str | None:
        """The sum of all elements that a value is, alone or as a vector of one."""
        node = self.nodes.get(name)
        if node and node.op == "Unsqueeze":
            return self._sum_behind(node.inputs[0])
        return name if node and node.op == "ReduceSum" and len(node.inputs) == 1 else None

    def summand_of(self, output: str) -> str:
        """The value whose elements one of the `reported` outputs adds up."""
        return self.nodes[self.reported[output]].inputs[0]

    def infer(self, arguments: Sequence[Argument]) -> dict[str, Argument]:
        """The type of every value. Of those that the function computes, only the dtype is known."""
        types = dict(zip(self.inputs, arguments, strict=False))
        for name, node in self.nodes.items():
            dtype = result_type(node, [types[operand].dtype for operand in node.inputs])
            types[name] = Argument("scalar", dtype)
        return types

    def vector_lengths(self, vectors: Collection[str]) -> dict[str, int]:
        """For each small vector, the place of the first input that must be as long as it is.

        `vectors` are the inputs that are small vectors. Vectors that meet in an element-wise
        operator are equally long, so in `a * b + Gather(c, d)` all but `c` get the place of `a`.
        """
        places = {name: place for place, name in enumerate(self.inputs) if name in vectors}
        for name, node in self.nodes.items():
            shaping = {"Gather": node.inputs[1:], "ReduceSum": ()}.get(node.op, node.inputs)
            met = {places[operand] for operand in shaping if operand in places}
            if len(met) > 1:
                places = {x: min(met) if place in met else place for x, place in places.items()}
            if met:
                places[name] = min(met)
        return places

    def refusal(self, node: Node, reason: str) -> OptgraphError:
        """The error for a node that no kernel can compute."""
        return OptgraphError(f"cannot lower {node.name!r} ({node.op}) in {self.name!r}: {reason}")


def _node(node: onnx.NodeProto, known: Mapping[str, str]) -> Node:
    """Read one node. A call of a primitive that has not been edited becomes that primitive."""
    if node.domain and (primitive := known.get(node.op_type)):
        if node.op_type in FUNCTIONS:
            return Node(node.name, primitive, tuple(node.input))
        grid = primitives.ROUNDINGS.get(primitive)
        result = grid or primitives.result_type(primitive)
        return Node(node.name, STOCHASTIC if grid else primitive, tuple(node.input), result)
    # An edited primitive may keep its name.
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    payload: Any = None
    if node.op_type == "Cast":
        payload = dtype_name(attributes["to"])
    elif node.op_type == "Constant":
        payload = numpy_helper.to_array(attributes["value"])
    return Node(node.name, op, tuple(node.input), payload)
