"""A decorated rule multiplies by the reciprocal of a bias correction, and divides by all else."""

import numpy as np
import onnx
import pytest

from optgraph import custom
from optgraph.compiler import jobs
from optgraph.manifest.resolve import read_manifest
from tests.support import assert_close, bound, random_grads

DIVISORS = {
    "bias correction": (lambda beta, step: 1 - beta**step, 0.25, 0),
    "its root": (lambda beta, step: custom.sqrt(1 - 0.75**step), 0.5, 0),
    "a power": (lambda beta, step: 0 - beta**step, -0.75, 1),
    "a hyperparameter": (lambda beta, step: beta, 0.75, 1),
}


def divisions_of_tensors(manifest):
    model = onnx.load_from_string(jobs.graph(read_manifest(manifest)))
    sweeps = [function for function in model.functions if "scalar" not in function.name]
    return sum(node.op_type == "Div" for function in sweeps for node in function.node)


@pytest.mark.parametrize(("divisor", "value", "divisions"), DIVISORS.values(), ids=DIVISORS)
def test_only_a_bias_correction_becomes_a_factor(divisor, value, divisions):
    def divided(param, grad, step, beta=0.75, lr=1.0):
        return {"param": grad / divisor(beta, step)}

    manifest = {"parameters": {"w": [9]}, "optimizer": {"kind": custom.rule(divided)}}
    assert divisions_of_tensors(manifest) == divisions
    program, state = bound(manifest, "onnxruntime")
    state.step(grads := random_grads(program, 0))
    assert_close(state.params["w"], grads["w"].astype(np.float64) / value)


def test_a_traced_rule_keeps_its_division():
    graph = custom.trace(lambda param, grad, step: {"param": grad / (1 - 0.75**step)})
    manifest = {"parameters": {"w": [9]}, "optimizer": {"kind": "custom", "graph": graph}}
    assert divisions_of_tensors(manifest) == 1
