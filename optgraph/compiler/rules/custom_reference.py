"""A user's rule as its author wrote it, in float64 and in ONNX's own evaluator."""

import base64
import functools
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, numpy_helper

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule


@functools.lru_cache(maxsize=16)
def _evaluator(graph: str) -> tuple[onnx.GraphProto, Any]:
    from onnx.reference import ReferenceEvaluator

    model = onnx.inliner.inline_local_functions(onnx.ModelProto.FromString(base64.b64decode(graph)))
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(
                onnx.helper.make_attribute("value", numpy_helper.from_array(np.zeros(1)))
            )
        for attribute in node.attribute:
            tensors += [attribute.t] * attribute.HasField("t")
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
    return model.graph, ReferenceEvaluator(model)


def run_custom(
    rule: Rule, p: Array, g: Array, slots: dict[str, Array], numbers: dict[str, float]
) -> Array:
    if not p.size:
        return p
    graph, evaluator = _evaluator(rule.graph)
    given: dict[str, Any] = {**numbers, "param": p.ravel(), "grad": g.ravel()}
    for (slot, value), rows in zip(slots.items(), rule.rows, strict=True):
        given[slot] = value.reshape(rows, -1) if rows else value.ravel()
    feeds = {}
    for value in (value for value in graph.input if value.name in given):
        declared = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        rank = len(declared.shape.dim)
        feeds[value.name] = np.array(
            given[value.name], dtype if dtype.kind == "i" else float, ndmin=rank
        )
    results = dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
    for slot, value in slots.items():
        slots[slot] = results[f"next_{slot}"].reshape(value.shape)
    result: Array = results["next_param"].reshape(p.shape)
    return result
