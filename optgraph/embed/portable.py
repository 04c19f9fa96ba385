"""The step in a training graph, with only the operators that the training runtime has."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto

from optgraph.base.errors import OptgraphError, listing
from optgraph.base.linear_algebra import ROUTINES
from optgraph.embed.state import LIMB
from optgraph.embed.wiring import DO_STEP, Nodes, when_ready
from optgraph.format import contract
from optgraph.format.contract import NEXT, Norms
from optgraph.format.spec import Spec
from optgraph.language.graphs import functions
from optgraph.runtime.backends.library_stages import require_none

OLDEST_OPSET = 15


def check_portable(spec: Spec, opset: int) -> None:
    """Raise unless standard operators can run this step in a model of this opset."""
    other = [t.name for t in contract.state_tensors(spec) if t.dtype != "float32"]
    other += contract.scalar_states(spec)
    if other:
        raise OptgraphError(
            f"--kernel portable can store only float32, and so not {listing(other)}; "
            "use --kernel native"
        )
    if opset < OLDEST_OPSET:
        raise OptgraphError(
            f"--kernel portable needs opset {OLDEST_OPSET} or newer, and the model has {opset}; "
            "optgraph.ort.make_artifacts converts it"
        )


def add_portable_step(
    spec: Spec, model: onnx.ModelProto, nodes: Nodes, sources: Mapping[str, str]
) -> list[str]:
    """Add the nodes of the step's `model`, and assignments of its results. It is an `AddStep`.

    The runtime can assign only float32, so each counter is stored as two float32 digits.
    """
    # The bodies of the decompositions would run at every step, and take minutes.
    routines = set(functions.defined_in(model).values()) & ROUTINES.keys()
    require_none(sorted(routines), "--kernel portable")
    # `names` has, for each value of the step's graph, the name of its copy among `nodes`.
    graph, names = onnx.inliner.inline_local_functions(model).graph, dict(sources)
    counters = contract.counters(spec)
    limb, zero, one = (nodes.constant(number, np.int64) for number in (LIMB, 0, 1))
    for name in counters:
        digits = nodes.add("Cast", sources[name], to=TensorProto.INT64)
        high, low = (nodes.add("Gather", digits, place) for place in (zero, one))
        names[name] = nodes.add("Add", nodes.add("Mul", high, limb), low)
    for tensor in graph.initializer:
        if tensor.name not in names:
            names[tensor.name] = nodes.add("Constant", value=tensor)
    for node in graph.node:
        inputs = [names[name] if name else "" for name in node.input]
        outputs = nodes.add_many(node.op_type, inputs, len(node.output))
        nodes.nodes[-1].attribute.extend(node.attribute)
        names.update(zip(node.output, outputs, strict=True))

    values = {tensor.name: names[NEXT + tensor.name] for tensor in contract.state_tensors(spec)}
    for name in counters:
        count, axis = names[NEXT + name], nodes.constant([0], np.int64)
        digits_of = (
            nodes.add("Unsqueeze", nodes.add(op, count, limb), axis) for op in ("Div", "Mod")
        )
        values[name] = nodes.add(
            "Cast", nodes.add("Concat", *digits_of, axis=0), to=TensorProto.FLOAT
        )

    # These read the weights too, and no write needs them.
    measured = [when_ready(nodes, names[x]) for x in (Norms.UPDATE, Norms.PARAM) if spec.norms]
    # A branch starts only when all that it reads is there, so no write overtakes a read.
    writes, nothing, false = Nodes("writes"), Nodes("no writes"), np.zeros(1, np.bool_)
    written = writes.all_true([writes.assign(sources[name], x) for name, x in values.items()])
    is_written = nodes.add(
        "If",
        nodes.all_true([DO_STEP, *measured]) if measured else DO_STEP,
        then_branch=writes.graph([written], [false]),
        else_branch=nothing.graph([nothing.constant(false)], [false]),
    )
    names["applied"] = nodes.add("And", names["applied"], nodes.add("Squeeze", is_written))
    return [nodes.add("Identity", names[name]) for name in contract.reports(spec)]
