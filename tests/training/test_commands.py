"""Every command, and the onnxruntime back end, beside onnxruntime-training."""

import json
from pathlib import Path

import onnx
import pytest

from optgraph.cli import main
from tests.reference import assert_follows_the_reference
from tests.strategies import for_covering_manifests
from tests.support import (
    LEAN,
    PACKED,
    assert_identical,
    bound,
    contents,
    run_command,
    train,
)
from tests.training.support import FULL, artifacts, forward_model

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

NARROW = {
    "parameters": {
        "a": {"shape": [67, 5], "dtype": "bfloat16"},
        "b": {"shape": [9], "dtype": "float16"},
        "empty": {"shape": [0], "dtype": "bfloat16"},
    },
    "optimizer": {"kind": "sgd", "momentum": 0.9, "lr": 0.3},
    "ema": {"decay": 0.7},
    "running_state": {"r": {"shape": [3], "dtype": "bfloat16"}},
}


def test_every_command_runs():
    onnx.save(forward_model(), "forward.onnx")
    artifacts(FULL)
    Path("full.json").write_text(json.dumps(FULL))
    averages = [{"schedule": "power", "sigma_rel": x} for x in (0.05, 0.1)]
    program, state = bound({"parameters": {"w": [3]}, "optimizer": "sgd", "ema": averages})
    train(program, state, range(3))
    state.emas.snapshot("snapshot")
    commands = [
        "init forward.onnx -o m.yaml",
        "compile m.yaml -o folder",
        "inspect folder",
        "verify folder",
        "verify folder m.yaml",
        "bench folder --seconds 0 --peer onnxruntime",
        "tune folder --reset",
        "export folder -o library --cpu baseline",
        "embed full.json --artifacts plain --kernel portable -o embedded",
        "convert embedded/checkpoint --to optgraph -o record",
        "inspect record",
        "average snapshot --sigma-rel 0.07 -o averaged.safetensors",
    ]
    outputs = {command: run_command(*command.split()) for command in commands}
    assert {command.split()[0] for command in commands} == main.commands.keys()
    assert "onnxruntime" in outputs["verify folder"] and "agree" in outputs["verify folder"]
    assert outputs["verify folder m.yaml"].startswith("proved")


@pytest.mark.parametrize(
    "manifest",
    [NARROW | {"precision": LEAN}, PACKED, {"parameters": {"w": [5, 7]}, "optimizer": "muon"}],
)
def test_verify_checks_onnxruntime_on_16_bits_packed_state_and_matrices(manifest):
    Path("m.json").write_text(json.dumps(manifest))
    check = json.loads(run_command("verify", "m.json", "--json"))
    assert check["verdict"] == "agrees"
    assert "onnxruntime" in {error["backend"] for error in check["errors"]}


def trained(manifest, backend):
    program, state = bound(manifest, backend)
    train(program, state, range(6))
    return contents(state)


@for_covering_manifests()
def test_the_onnxruntime_back_end_follows_the_reference(manifest):
    assert_follows_the_reference(manifest, *bound(manifest, "onnxruntime"))


@pytest.mark.parametrize("precision", [{}, {"master": False}, LEAN])
def test_its_16_bit_results_are_the_kernels_to_the_bit(precision):
    manifest = NARROW | {"precision": precision}
    assert_identical(trained(manifest, "onnxruntime"), trained(manifest, "tvm"))
