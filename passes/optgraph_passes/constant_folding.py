"""Compute at compile time what does not depend on any input."""

import numpy as np
import onnx_ir as ir

from optgraph_passes._analysis import ELEMENTWISE, bodies, constant_value, inputs_of, is_op
from optgraph_passes._rewriting import constant_node, substitute

# For each operator, the operand that changes nothing and the places where it may stand.
_NEUTRAL = {"Mul": (1, (0, 1)), "Div": (1, (1,)), "And": (True, (0, 1)), "Or": (False, (0, 1))}


class FoldConstants(ir.passes.InPlacePass):
    """In the graph and in every function:

    1. An element-wise operator on constants becomes a constant.
    2. `x * 1`, `x / 1`, `x and true` and `x or false` become `x`, where the constant is a scalar.

    It leaves alone an input's default, and `x * 0` and `x + 0`, which differ from `0` and `x`
    for NaN and for -0.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for graph in bodies(model):
            for node in graph:
                if node.domain != "" or node.op_type not in ELEMENTWISE:
                    continue
                successor = _evaluated(node, model.opset_imports[""]) or _without_neutral(node)
                if successor is not None:
                    graph.insert_before(node, successor)
                    substitute(graph, {node.outputs[0]: successor.outputs[0]})
                    graph.remove(node, safe=True)
                    modified = True
        return ir.passes.PassResult(model, modified)


def _evaluated(node: ir.Node, opset: int) -> ir.Node | None:
    """A constant with the node's result, if all its inputs are constant."""
    feeds = {value.name or "": constant_value(value) for value in inputs_of(node)}
    if any(array is None for array in feeds.values()):
        return None
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
    with np.errstate(all="ignore"):
        (result,) = evaluator.run(None, feeds)
    return constant_node(result)


def _without_neutral(node: ir.Node) -> ir.Node | None:
    """A copy of one operand, if the other is a scalar that changes nothing."""
    if not is_op(node, *_NEUTRAL):
        return None
    neutral, positions = _NEUTRAL[node.op_type]
    operands = inputs_of(node)
    for position in positions:
        array = constant_value(operands[position])
        if array is not None and array.ndim == 0 and array == neutral:
            return ir.node("Identity", [operands[1 - position]])
    return None
