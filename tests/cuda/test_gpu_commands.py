"""`optgraph verify` and `optgraph bench` on a machine with a card."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optgraph import OptgraphError
from optgraph.api import build
from optgraph.bench import on_gpu
from optgraph.runtime.arrays import cuda_driver
from optgraph.verify import steps
from optgraph.verify.running import card
from tests.cuda import torch_extras
from tests.cuda.test_on_a_card import MANIFEST
from tests.cuda.waiting import IS_EMULATED
from tests.support import run_command, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_scratch_folder")]
SMALL = {"parameters": {"w{1..4}": [40]}, "optimizer": {"kind": "sgd", "lr": 0.1}}
BENCH = ["bench", "m.json", "--device", "cuda", "--seconds", "0"]


@pytest.fixture(autouse=True)
def small_manifest(in_scratch_folder):
    Path("m.json").write_text(json.dumps(SMALL))


def verify(status=0):
    return json.loads(run_command("verify", "m.json", "--json", status=status))


def test_verify_checks_every_slot_on_the_card():
    Path("m.json").write_text(json.dumps(MANIFEST))
    errors = verify()["errors"]
    on_card, on_cpu = ({x["slot"] for x in errors if x["backend"] == b} for b in ("cuda", "tvm"))
    assert on_card == on_cpu


def test_verify_finds_a_card_that_computes_nothing(monkeypatch):
    monkeypatch.setattr(cuda_driver, "launch", lambda *_: None)
    monkeypatch.setattr(steps, "MANY_TENSORS", 4)
    errors = verify(status=1)["errors"]
    failed = {x["backend"] for x in errors if not float(x["error"]) <= x["tolerance"]}
    assert failed == {"cuda", "cuda, all tensors"}


def test_verify_does_not_pass_if_the_kernels_cannot_be_built(monkeypatch):
    def fail(*_):
        raise OptgraphError("no compiler")

    monkeypatch.setattr(build, "build_cuda_image", fail)
    output = run_command("verify", "m.json", status=2)
    assert "could not check this machine's GPU" in output and "no compiler" in output


@pytest.mark.parametrize("has_device", [True, False])
def test_verify_tells_of_a_card_that_it_lacks_the_extra_for(monkeypatch, has_device):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    if not has_device:
        driver = SimpleNamespace(cuInit=lambda flags: 100)
        monkeypatch.setattr(card, "ctypes", SimpleNamespace(CDLL=lambda name: driver))
    check = verify()
    assert "cuda" not in {x["backend"] for x in check["errors"]}
    assert any("GPU was not checked" in note for note in check["notes"]) == has_device


def test_bench_needs_no_torch():
    code = f"""
        import sys
        sys.modules["torch"] = None
        from optgraph.cli import main
        main({[*BENCH, "--json"]})
    """
    found = json.loads(run_python(code, cwd="."))
    assert found["device"] == "cuda:0" and list(found["results"]) == ["optgraph", "copy"]


def test_bench_waits_for_each_contender_and_copies_as_many_bytes(monkeypatch):
    events = []

    def watch(name, note):
        own = getattr(cuda_driver, name)
        monkeypatch.setattr(cuda_driver, name, lambda *x: events.append(note(*x)) or own(*x))

    def interleave(contenders, seconds):
        watch("launch", lambda *_: "launch")
        watch("copy_on_device_async", lambda target, source, length, stream: length)
        watch("synchronize_context", lambda: "wait")
        for contender in contenders.values():
            contender()
        raise OptgraphError("enough")

    monkeypatch.setattr(on_gpu, "interleave", interleave)
    run_command(*BENCH, "--peer", "none", status=2)
    # SGD reads a weight and its gradient, and writes the weight.
    assert events[-4:] == ["launch", "wait", 160 * 3 * 4 // 2, "wait"]


def test_bench_runs_torchs_peer_on_the_card(monkeypatch):
    if IS_EMULATED:
        torch_extras.install(monkeypatch)
        monkeypatch.setattr(on_gpu, "_torch_has_cuda", lambda: True)
    places, step = set(), torch.optim.SGD.step

    def watched(optimizer):
        group = optimizer.param_groups[0]
        places.add((group["fused"], str(group["params"][0].grad.device)))
        step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", watched)
    output = run_command(*BENCH, "--peer", "torch-fused")
    assert "rounds on cuda:0" in output and "torch-fused" in output
    assert places == {(True, "cuda:0")}


def test_bench_refuses_what_cannot_run_on_the_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "not built for CUDA" in run_command(*BENCH, "--peer", "torch-fused", status=2)
    assert "runs on the CPU" in run_command(*BENCH, "--peer", "onnxruntime", status=2)
    assert "--threads is for the CPU" in run_command(*BENCH, "--threads", 2, status=2)
    assert "torch" not in run_command(*BENCH)
