"""The memory floor: a step's reads and writes, with next to no arithmetic."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import helper

from optgraph.api.program import Program, compiled_step
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.artifact import Artifact
from optgraph.format.plan import Kernel
from optgraph.runtime.backends.backend import Batch
from optgraph.runtime.state.train_state import bound_state


def floor_step(
    program: Program, params: Mapping[str, Array], grads: Mapping[str, Array], threads: int
) -> Callable[[], object]:
    """A function that moves the step's bytes, by kernels whose arithmetic has been removed.

    It calls the back end directly, with the gradients' addresses already gathered.
    """
    model = program.model
    functions = {function.name: function for function in model.functions}
    kernels = {
        k.function: k
        for k in compiled_step(program).plan().kernels.values()
        if "wide" not in k.name
    }
    for name, kernel in kernels.items():
        if kernel.kind != "scalars" and all(a.role != "stacked" for a in kernel.arguments):
            if kernel.kind == "sweep":
                _hollow_sweep(functions[name], kernel)
            else:
                _hollow_sum(functions[name])
    hollow = Program(Artifact(compiled_step(program).spec, model.SerializeToString()))
    state = bound_state(hollow.bind(params, threads=threads))
    addresses = np.array([grad.ctypes.data for grad in grads.values()], np.int64)
    batch = Batch(addresses, np.zeros(len(addresses), np.bool_), {})

    # The default keeps the memory behind those addresses alive.
    def step(alive: object = (state, grads)) -> None:
        state.backend.step(batch)

    return step


def _cast(name: str, result: str, dtype: str) -> onnx.NodeProto:
    to = helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[dtype])
    return helper.make_node("Cast", [name], [result], to=to)


def _hollow_sum(function: onnx.FunctionProto) -> None:
    """Replace a reduction's body with a plain sum of its tensor."""
    del function.node[:]
    function.node.append(_cast(function.input[0], "wide", "float32"))
    function.node.append(helper.make_node("ReduceSum", ["wide"], function.output))


def _hollow_sweep(function: onnx.FunctionProto, kernel: Kernel) -> None:
    """Replace a sweep's body with one that only reads and writes the same tensors.

    Each output is its input plus 0 times what is only read, which no compiler may drop.
    """
    zero = helper.make_tensor("zero", onnx.TensorProto.FLOAT, [], [0])
    nodes = [node for node in function.node if node.op_type == "Gather"]
    nothing = "zero"
    nodes.append(helper.make_node("Constant", [], [nothing], value=zero))
    for place, (name, argument) in enumerate(zip(function.input, kernel.arguments, strict=True)):
        if argument.role == "tensor" and place not in kernel.writes:
            nodes.append(_cast(name, f"{name}.wide", "float32"))
            nodes.append(helper.make_node("Mul", [nothing, f"{name}.wide"], [f"{name}.nothing"]))
            nothing = f"{name}.nothing"
    for output, written in zip(function.output, kernel.writes, strict=True):
        assert written is not None
        name = output.removeprefix(contract.NEXT)
        nodes.append(_cast(function.input[written], f"{name}.old", "float32"))
        nodes.append(helper.make_node("Add", [f"{name}.old", nothing], [f"{name}.new"]))
        nodes.append(_cast(f"{name}.new", output, kernel.arguments[written].dtype))
    del function.node[:]
    function.node.extend(nodes)
