"""Add a step to a training graph, so that one train call does forward, backward and the step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.embed.state import BATCHES, LAST_FINITE, PREFIX, as_stored
from optgraph.format import contract
from optgraph.format.contract import HAS_GRAD, Hyper, Role
from optgraph.format.spec import Spec

DO_STEP = "do_step"
_RESET, _BUFFER, _DONE = "lazy_reset_grad", "_grad.accumulation.buffer", "_grad.accumulation.out"
_INNER = "optgraph:"


class Nodes:
    """A list of nodes under construction, whose values have names that no model has."""

    def __init__(self, scope: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.scope = f"{_INNER}{scope}:"

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return the name of that."""
        return self.add_many(op, inputs, 1, **attributes)[0]

    def add_many(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. `op` may start with a domain and a dot."""
        domain, _, op = op.rpartition(".")
        name = f"{self.scope}{len(self.nodes)}"
        outputs = [f"{name}.{number}" for number in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def assign(self, target: str, value: str) -> str:
        """Overwrite a float32 input, by the one operator that can. Returns a flag for "done"."""
        return self.add("com.microsoft.InPlaceAccumulatorV2", target, value, self.constant([True]))

    def all_true(self, flags: Sequence[str]) -> str:
        numbers = self.add("Cast", self.add("Concat", *flags, axis=0), to=TensorProto.FLOAT)
        return self.add("Cast", self.add("ReduceMin", numbers), to=TensorProto.BOOL)

    def graph(self, outputs: Sequence[str], like: Sequence[Array]) -> onnx.GraphProto:
        """The nodes as a branch, whose outputs have the dtypes and shapes of `like`."""
        described = [value_info(name, array) for name, array in zip(outputs, like, strict=True)]
        return helper.make_graph(self.nodes, self.scope, [], described)


# Adds the step, given the value of each of its inputs. Returns its reports.
AddStep: TypeAlias = Callable[[Nodes, Mapping[str, str]], list[str]]


def value_info(name: str, like: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape
    )


def add_state_inputs(model: onnx.ModelProto, state: Mapping[str, Array]) -> None:
    """Give a model the state as inputs: both must list all of the checkpoint, in one order."""
    model.graph.input.extend(value_info(name, array) for name, array in as_stored(state).items())
    model.graph.input.append(value_info(BATCHES, np.zeros(1, np.float32)))


def check_pair(
    model: onnx.ModelProto, trainable: Mapping[str, Array], frozen: Mapping[str, Array]
) -> None:
    """Raise unless a training model and a checkpoint have the same tensors."""
    shapes = {
        x.name: tuple(d.dim_value for d in x.type.tensor_type.shape.dim) for x in model.graph.input
    }
    trained = {name.removesuffix(_BUFFER) for name in shapes if name.endswith(_BUFFER)}
    unlike = {
        name for name, x in {**trainable, **frozen}.items() if shapes.get(name, x.shape) != x.shape
    }
    unlike |= trained ^ trainable.keys()
    if unlike:
        raise OptgraphError(
            f"the training model and the checkpoint differ in {listing(sorted(unlike))}"
        )


def add_step(model: onnx.ModelProto, spec: Spec, state: Mapping[str, Array], step: AddStep) -> None:
    """Make a training model take the step after backward, whenever its input `do_step` is true."""
    graph = model.graph
    inputs = {value.name for value in graph.input}
    if DO_STEP in inputs:
        raise OptgraphError(f"the training model already has an input named {DO_STEP!r}")
    graph.input.append(value_info(DO_STEP, np.zeros(1, np.bool_)))
    add_state_inputs(model, state)

    # The gradients start afresh after each step, with no call of lazy_reset_grad().
    before, one = Nodes("before"), np.ones(1, np.float32)
    reset = before.add("Or", _RESET, before.add("Less", BATCHES, before.constant(one)))
    batches = before.add(
        "Where", reset, before.constant(one), before.add("Add", BATCHES, before.constant(one))
    )
    for node in graph.node:
        node.input[:] = [reset if name == _RESET else name for name in node.input]

    own = [value for value in graph.output if not value.name.endswith(_DONE)]
    done = [value for value in graph.output if value.name.endswith(_DONE)]
    after = Nodes("after")
    repaired = _keep_statistics_finite(graph, state, after)
    counted = after.assign(BATCHES, after.add("Where", DO_STEP, after.constant(0 * one), batches))
    # The step overwrites the weights, so it must wait for everything that reads them.
    flags = [
        DO_STEP,
        counted,
        *repaired,
        *(value.name for value in done),
        *(when_ready(after, x.name) for x in own),
    ]

    reports = contract.reports(spec)
    then, otherwise = Nodes("step"), Nodes("no step")
    sources = _sources(then, spec, state, batches)
    if spec.reads_loss:
        loss = then.add("ReduceSum", own[0].name, keepdims=0)
        sources[Hyper.LOSS] = then.add("Cast", loss, to=TensorProto.DOUBLE)
    stepped = step(then, sources)
    idle = [otherwise.constant(x if x.dtype == np.bool_ else x + np.nan) for x in reports.values()]
    after.add_many(
        "If",
        [after.all_true(flags)],
        len(reports),
        then_branch=then.graph(stepped, list(reports.values())),
        else_branch=otherwise.graph(idle, list(reports.values())),
    )
    after.nodes[-1].output[:] = [PREFIX + name for name in reports]

    nodes = [*before.nodes, *graph.node, *after.nodes]
    outputs = [*own, *(value_info(PREFIX + name, x) for name, x in reports.items()), *done]
    for field, values in ((graph.node, nodes), (graph.output, outputs)):
        del field[:]
        field.extend(values)


def _keep_statistics_finite(
    graph: onnx.GraphProto, state: Mapping[str, Array], nodes: Nodes
) -> list[str]:
    """Put back the last finite value of BatchNorm's statistics. Returns the assignments' flags.

    BatchNorm writes to its statistics in every call, so one NaN would stay there for good.
    """
    flags = []
    for name, updated in batch_norm_statistics(graph).items():
        if (kept := LAST_FINITE + name) in state:
            is_lost = nodes.add("IsNaN", nodes.add("Sub", updated, updated))
            value = nodes.add("Where", is_lost, PREFIX + kept, updated)
            flags += [nodes.assign(name, value), nodes.assign(PREFIX + kept, value)]
    return flags


def batch_norm_statistics(graph: onnx.GraphProto) -> dict[str, str]:
    """Each statistic that a training graph updates itself, and the output that is its new value."""
    layers = (node for node in graph.node if node.op_type == "BatchNormInternal")
    return {
        x: y for node in layers for x, y in zip(node.input[3:5], node.output[1:3], strict=False)
    }


def when_ready(nodes: Nodes, name: str) -> str:
    """Add a flag that is always true, but is there only once `name` has been computed."""
    total = nodes.add("ReduceSum", nodes.add("Cast", name, to=TensorProto.FLOAT))
    either = nodes.add("IsNaN", nodes.add("Reshape", total, nodes.constant([1], np.int64)))
    return nodes.add("Or", either, nodes.add("Not", either))


def _sources(nodes: Nodes, spec: Spec, state: Mapping[str, Array], batches: str) -> dict[str, str]:
    """For each input of the step's graph, the training graph's value that feeds it."""
    sources = {name: PREFIX + name for name in state}
    for p in spec.parameters:
        sources |= {Role.PARAM.of(p.name): p.name, Role.GRAD.of(p.name): p.name + _BUFFER}
    count = nodes.add("Cast", nodes.add("ReduceSum", batches, keepdims=0), to=TensorProto.DOUBLE)
    sources[Hyper.GRAD_SCALE] = nodes.add("Mul", sources[Hyper.GRAD_SCALE], count)
    sources[HAS_GRAD] = nodes.constant(contract.options(spec)[HAS_GRAD])
    return sources
