"""A rule's graph as its author wrote it, in float64 and in ONNX's own evaluator."""

import base64
import functools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from optgraph.base.dtypes import Array
from optgraph.format.contract import CUSTOM_SLOT, OVERALL, TERM
from optgraph.format.spec import Rule
from optgraph.language.graphs import functions


@functools.lru_cache(maxsize=16)
def _evaluator(graph: str) -> tuple[onnx.GraphProto, Any]:
    """A rule's graph with float64 in the place of every float32, and an evaluator of it."""
    from optgraph.language.graphs.evaluation import evaluator  # slow to import

    model = functions.inlined(onnx.ModelProto.FromString(base64.b64decode(graph)))
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(
                onnx.helper.make_attribute("value", numpy_helper.from_array(np.zeros(1)))
            )
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
            if attribute.name.startswith("value_float"):
                value = np.array(onnx.helper.get_attribute_value(attribute))
                attribute.CopyFrom(
                    onnx.helper.make_attribute("value", numpy_helper.from_array(value))
                )
    for tensor in (tensor for tensor in tensors if tensor.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(float), tensor.name)
        )
    return model.graph, evaluator(model)


def run_custom(
    rule: Rule, p: Array, g: Array, slots: dict[str, Array], numbers: dict[str, float]
) -> Array:
    """The reference of a custom rule. It returns the next `p`, and replaces each of `slots`."""
    if not p.size and not rule.is_split:
        return p
    rows = {s.removeprefix(CUSTOM_SLOT): n for s, n in zip(rule.slots, rule.rows, strict=True)}
    if numbers["step"] == 1:
        for slot in rule.param_states:
            slots[slot.removeprefix(CUSTOM_SLOT)] = p
    tensors = {"param": p, "grad": g} | {word: slots[word] for word in rows}
    scalars = numbers | {word: slots[word] for word in (*rule.scalars, *rule.overall)}
    # Without the switch, a whole tensor's sum takes in all its matrices.
    is_by_matrix = rule.is_matrix and "batch_axes" in rule.switches
    if is_by_matrix:
        each = [{key: x[index] for key, x in tensors.items()} for index in np.ndindex(p.shape[:-2])]
    elif rule.is_matrix:
        each = [tensors]
    else:
        lead = {key: (rows[key],) if rows.get(key) else () for key in tensors}
        each = [{key: x.reshape(*lead[key], p.size) for key, x in tensors.items()}]
    results = [_run(rule.graph, scalars | own) for own in each]

    for name, value in results[0].items():
        word = name.removeprefix("next_")
        if word in tensors:
            shape = tensors[word].shape if rule.is_matrix else value.shape
            shape = shape[-2:] if is_by_matrix else shape
            whole = np.stack([np.broadcast_to(x[name], shape) for x in results])
            slots[word] = whole.reshape(tensors[word].shape)
        elif name.startswith(TERM) or word in scalars:
            slots[word] = value.reshape(())
    return slots.pop("param")


def _run(text: str | None, given: dict[str, Any]) -> dict[str, Array]:
    """Evaluate the graph whose base64 is `text`. A sum over all tensors is 0 until it is given."""
    graph, evaluator = _evaluator(text)
    feeds = {}
    for value in (x for x in graph.input if x.name in given or x.name.startswith(OVERALL)):
        declared = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        rank = len(declared.shape.dim)
        feeds[value.name] = np.array(
            given.get(value.name, 0), dtype if dtype.kind == "i" else float, ndmin=rank
        )
    return dict(
        zip(evaluator.output_names, map(np.asarray, evaluator.run(None, feeds)), strict=True)
    )
