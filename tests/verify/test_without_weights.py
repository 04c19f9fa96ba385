"""A manifest from `init --shapes` is checked in a checkout that has no weights."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

from optgraph import OptgraphError
from optgraph.api.program import compiled_step
from optgraph.testing import assert_equivalent
from tests.support import BFLOAT16, compiled, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

TENSORS = {
    "fc.weight": np.zeros((3, 4), BFLOAT16),
    'no: "{a,b}" \\ #\x85😀': np.zeros((), "f"),
    "back\\slash}": np.zeros(2, "f"),
    "bn.running_mean": np.zeros(3, "f"),
    "bn.running_var": np.zeros(3, np.float64),
    "bn.num_batches_tracked": np.zeros((), np.int64),
    "h.0.attn.bias": np.zeros((1, 1, 2, 2), "f"),
}


def write_safetensors():
    save_file(TENSORS, "model.safetensors")
    return Path("model.safetensors")


def write_onnx():
    names = ["scale", "bias", "mean", "spread"]
    norm = helper.make_node("BatchNormalization", ["x", *names], ["y"], momentum=0.99999)
    weights = [numpy_helper.from_array(np.ones(3, "f"), name) for name in names]
    onnx.save(helper.make_model(helper.make_graph([norm], "g", [], [], weights)), "model.onnx")
    return Path("model.onnx")


@pytest.mark.parametrize("write", [write_safetensors, write_onnx])
def test_listed_shapes_give_the_same_step(write):
    run_command("init", model := write(), "-o", "linked.yaml")
    run_command("init", model, "--shapes", "-o", "listed.yaml")
    run_command("compile", "linked.yaml", "--target", "onnx", "-o", "golden")
    running = compiled_step(compiled("linked.yaml")).spec.running
    model.unlink()
    listed = compiled_step(compiled("listed.yaml")).artifact
    assert listed.graph == Path("golden/step.onnx").read_bytes()
    assert listed.spec.running == running
    assert "proved" in run_command("verify", "golden/step.onnx", "listed.yaml").lower()
    assert_equivalent("golden", "listed.yaml", require_proof=True)


@pytest.mark.parametrize("is_pointer", [False, True])
@pytest.mark.parametrize("write", [write_safetensors, write_onnx])
def test_absent_weights_name_the_way(write, is_pointer):
    run_command("init", model := write())
    model.unlink()
    if is_pointer:
        model.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "optgraph init MODEL --shapes" in run_command("verify", "manifest.yaml", status=2)
    with pytest.raises(OptgraphError, match=f"manifest.yaml:3: model: {model}: .*--shapes"):
        assert_equivalent("manifest.yaml", "manifest.yaml")
    assert "--shapes" not in run_command("init", model, "-o", "other.yaml", status=2)


def test_a_path_that_a_manifest_cannot_hold():
    model = write_onnx().rename(os.fsdecode(b"\xff.onnx"))
    assert "not UTF-8" in run_command("init", model, status=2)
    assert not Path("manifest.yaml").exists()
