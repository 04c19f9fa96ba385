"""What `embed` and `optgraph.ort` do where onnxruntime-training is not installed."""

import importlib.metadata
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from optgraph import OptgraphError
from optgraph.ort._installation import import_training
from tests.support import (
    LEAN,
    ROOT,
    assert_identical,
    bound,
    contents,
    random_grads,
    random_stats,
    run_command,
    run_example,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
NAME = 'w"\\n*/ ü??/'
MANIFEST = {
    "parameters": {NAME: [300_001], "h": {"shape": [5], "dtype": "float16"}, "e": [0]},
    "optimizer": "adamw",
    "clip": {"norm": 1},
    "ema": {},
    "running_state": {"r": [3]},
}


def embedded(manifest):
    Path("m.json").write_text(json.dumps(manifest))
    run_command("embed", "m.json", "-o", "out")
    options = onnxruntime.SessionOptions()
    # By a relative path, the loader could give an earlier test's library that is still open.
    options.register_custom_ops_library(str(Path("out/liboptgraph_step.so").resolve()))
    return onnxruntime.InferenceSession("out/step_in_place.onnx", options), options


def test_the_library_steps_as_the_runtime_does_and_checks_its_inputs():
    session, options = embedded(MANIFEST)
    program, state = bound(MANIFEST)
    held = contents(state)
    for step in range(5):
        grads, stats = random_grads(program, step), random_stats(program, step)
        given = {f"grad/{name}": grad for name, grad in grads.items()}
        given["stat/r"] = np.array(stats["r"], "f").reshape(-1, 3)
        applied, _, norm = session.run(None, held | given)
        assert applied and norm == state.step(grads, stats=stats).grad_norm
    assert_identical(held, contents(state))

    model = program.model.FromString(Path("out/step_in_place.onnx").read_bytes())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 7
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(Exception, match="param/w.* has the wrong dtype or size"):
        session.run(None, held | given | {f"param/{NAME}": np.zeros(7, "f")})


def test_bfloat16_goes_in_as_its_bits():
    manifest = {"parameters": {"w": [99]}, "optimizer": "adamw", "ema": {}, "precision": LEAN}
    session, _ = embedded(manifest)
    program, state = bound(manifest)
    held, grads = contents(state), random_grads(program, 0)
    bits = {name: x.view(np.uint16) for name, x in held.items() if x.dtype.name == "bfloat16"}
    session.run(None, held | bits | {"grad/w": grads["w"]})
    state.step(grads)
    assert len(bits) == 3
    assert_identical(held, contents(state))


def test_the_example_trains_in_place():
    run_command("embed", ROOT / "examples/linear.yaml", "-o", "out")
    alone = "assert not {'optgraph', 'tvm'} & sys.modules.keys()"
    output = run_example("onnxruntime_in_place.py", Path("out").resolve(), epilogue=alone)
    assert float(output.split()[-1]) < 1e-6


@pytest.mark.parametrize(
    ("packages", "python", "advice"),
    [
        ([], (3, 12), "training: pip install onnxruntime-training-cpu==1.19.2"),
        (["onnxruntime"], (3, 11), "pip uninstall -y onnxruntime &&"),
        (["onnxruntime", "onnxruntime_training_cpu"], (3, 11), "-y onnxruntime onnxruntime-train"),
        (["onnxruntime"], (3, 13), "no wheels after Python 3.12"),
    ],
)
def test_a_wrong_installation_says_what_to_install(packages, python, advice, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OptgraphError, match=advice):
        found = [SimpleNamespace(name=name) for name in packages]
        patch.setattr(importlib.metadata, "distributions", lambda: found)
        patch.setattr(sys, "version_info", python)
        import_training("api")


def test_here_the_optimizer_cannot_be_imported():
    with pytest.raises(OptgraphError, match="onnxruntime-training-cpu"):
        from optgraph.ort import Optimizer  # noqa: F401
