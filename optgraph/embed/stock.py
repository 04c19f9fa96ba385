"""An `optimizer_model.onnx` for onnxruntime's own `Optimizer`, as far as that can go."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from optgraph.base.errors import OptgraphError
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.rules.schedule import schedule_factor
from optgraph.embed.wiring import Nodes, value_info
from optgraph.format.contract import IR_VERSION, OPSET
from optgraph.format.spec import Group, Spec

# What the stock optimizer starts at, after a resume too: it reads no rate from a checkpoint.
STARTING_RATE = 1e-3
# Fixed in InplaceClipGradNorm.
_CLIP_EPS = 1e-6
_ALL_FINITE = """
    body (int64 position, bool going, bool so_far) => (bool goes_on, bool finite) {
        gradient = SequenceAt(gradients, position)
        nothing = Sub(gradient, gradient)
        total = ReduceSum<keepdims = 0>(nothing)
        is_lost = IsNaN(total)
        finite = Not(is_lost)
        goes_on = Identity(finite)
    }
"""


def _only_group(spec: Spec) -> Group:
    return spec.groups[spec.parameters[0].group]


def _beyond_stock(spec: Spec) -> Iterator[str]:
    """The features of a manifest that the stock optimizer lacks."""
    group = _only_group(spec)
    rule, decays = group.rule, bool(group.hyper.get("weight_decay"))
    assert rule
    used = {spec.groups[p.group].name: spec.groups[p.group] for p in spec.parameters}.values()
    switches = rule.as_json()
    is_raw = switches["eps_mode"] == "raw" or not switches["bias_correction"]
    features = {
        "groups with different settings": any(
            (g.rule, g.hyper) != (rule, group.hyper) for g in used
        ),
        "ema": spec.ema,
        f"the clip {spec.clip}": spec.clip in ("zclip", "adagc"),
        "norms": spec.norms,
        "skip_spikes": spec.spike_window,
        "clip by value": spec.clip == "value",
        "clip with scope: tensor": spec.clip == "tensor",
        f"a clip eps other than {_CLIP_EPS}": spec.hyper.get("clip_eps", _CLIP_EPS) != _CLIP_EPS,
        "state that is not float32": any(
            {p.dtype, *p.slots.values()} != {"float32"} for p in spec.parameters
        ),
        f"the optimizer {rule.kind}": rule.kind not in ("adam", "sgd"),
        "amsgrad": switches["amsgrad"] != "off",
        "cautious": switches["cautious"],
        "maximize": switches["maximize"],
        "momentum": "momentum" in group.hyper,
        "decay_scaled_by_lr: false": decays and not switches["decay_scaled_by_lr"],
        f"decay: {switches['decay']} with this eps_mode or kind": decays
        and switches["decay"] != ("after" if is_raw else "before"),
    }
    return (name for name, is_used in features.items() if is_used)


def stock_model(spec: Spec) -> onnx.ModelProto:
    """The schedule, the skip and the clip, and then onnxruntime's own AdamW or SGD operator."""
    if beyond := list(_beyond_stock(spec)):
        raise OptgraphError(
            f"the stock optimizer cannot express: {'; '.join(beyond)}. Use --kernel native"
        )
    group, nodes = _only_group(spec), Nodes("stock")
    rule, hyper = group.rule, group.hyper
    assert rule
    switches = rule.as_json()
    rate = _scheduled_rate(spec, nodes) if spec.schedule else "learning_rate"
    # The operator's optional last input, which says whether to step.
    signal, gradients = [], "gradients"
    if spec.skip_nonfinite:
        true, count = nodes.constant(True), nodes.add("SequenceLength", gradients)
        signal.append(
            nodes.add("Loop", count, true, true, body=onnx.parser.parse_graph(_ALL_FINITE))
        )
    if spec.clip:
        # It cannot change whether the gradients are finite, so either order is right.
        limit = spec.hyper["clip_norm"]
        gradients = nodes.add("com.microsoft.InplaceClipGradNorm", gradients, max_norm=limit)

    sequences = ["params", "gradients", "first_order_moments"]
    if rule.kind == "sgd":
        updated = nodes.add("com.microsoft.SGDOptimizerV2", rate, "params", gradients, *signal)
    else:
        sequences.append("second_order_moments")
        updated = nodes.add(
            "com.microsoft.AdamWOptimizer",
            *(rate, "step", "params", gradients, *sequences[2:], *signal),
            adam_mode=int(switches["eps_mode"] == "raw" or not switches["bias_correction"]),
            correct_bias=int(switches["bias_correction"]),
            alpha=hyper["beta1"],
            beta=hyper["beta2"],
            epsilon=hyper["eps"],
            weight_decay=hyper.get("weight_decay", 0.0),
        )
    inputs = [
        value_info("learning_rate", np.zeros(1, "f")),
        value_info("step", np.zeros(1, np.int64)),
    ]
    inputs += [
        helper.make_tensor_sequence_value_info(x, TensorProto.FLOAT, None) for x in sequences
    ]
    graph = helper.make_graph(
        nodes.nodes, "optimizer", inputs, [value_info(updated, np.zeros(1, bool))]
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)


def _scheduled_rate(spec: Spec, nodes: Nodes) -> str:
    """Add the manifest's schedule, on the stock optimizer's rate and step. Returns its output."""
    assert spec.schedule
    builder = Builder()
    rate, step = builder.input("learning_rate", "float32", [1]), builder.input("step", "int64", [1])
    hyper = {key: step.constant(value, "float64") for key, value in spec.hyper.items()}
    scheduled = rate * schedule_factor(spec.schedule, step - 1, hyper)
    builder.output("rate", scheduled.astype("float32"), [1])
    nodes.nodes += ir.to_proto(builder.model({})).graph.node
    return "rate"
