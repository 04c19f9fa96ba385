"""Decompositions on a GPU, which go to torch or CuPy between our own launches."""

import contextlib
import json

import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError, custom
from optgraph.runtime.arrays import cuda_frameworks
from optgraph.runtime.arrays.cuda import CudaDevice
from tests.support import (
    HAS_A_CARD,
    assert_close,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
)

if not HAS_A_CARD:
    pytest.skip("needs a CUDA card", allow_module_level=True)

from tests.cuda import frameworks
from tests.cuda.waiting import IS_EMULATED

pytestmark = pytest.mark.gpu
emulated = pytest.mark.skipif(not IS_EMULATED, reason="needs the stand-ins")


@custom.rule(matrix=True)
def rotating(param, grad, step, basis=custom.state(("rows", "rows")), lr=0.1):
    def refreshed():
        values, vectors = custom.eigh(grad @ grad.T)
        return custom.qr(custom.sort_columns(vectors, values) + 0.1 * basis)

    basis = custom.when(step % 2 == 1, refreshed, basis)
    return {"param": param - lr * (basis @ grad), "basis": basis}


SHAPES = {"a": [3, 9], "b": [3, 9], "c": [4, 8]}
MANIFEST = {
    "parameters": {name: {"shape": shape, "dtype": "float64"} for name, shape in SHAPES.items()},
    "optimizer": {"kind": rotating},
}
Rotating = optgraph.torch.optimizer_class(rotating)


@pytest.fixture
def pool(monkeypatch):
    return frameworks.install_torch(monkeypatch) if IS_EMULATED else None


def new_stream(pool):
    if pool:
        return pool.stream()
    torch.cuda.synchronize()
    return torch.cuda.stream(torch.cuda.Stream())


def made(devices):
    values = random_params(compiled(MANIFEST)).values()
    params = [
        torch.nn.Parameter(torch.from_numpy(x).to(on))
        for x, on in zip(values, devices, strict=True)
    ]
    return params, Rotating(params)


def give_gradients(params, step):
    for p, grad in zip(params, random_grads(compiled(MANIFEST), step).values(), strict=True):
        p.grad = torch.from_numpy(grad).to(p.device)


def trained(devices, around=contextlib.nullcontext):
    params, optimizer = made(devices)
    for step in range(3):
        with around():
            give_gradients(params, step)
            optimizer.step()
    if devices[0] != "cpu" and not IS_EMULATED:
        torch.cuda.synchronize()
    return params, optimizer


def assert_as_on_the_cpu(params, optimizer):
    optimizer.report.applied  # noqa: B018  It waits for the step, on whichever stream.
    for found, wanted in zip(params, trained(["cpu"] * 3)[0], strict=True):
        assert_close(found.detach().cpu(), wanted.detach(), factor=10)


def test_the_library_works_between_our_launches_on_each_steps_stream(pool):
    assert_as_on_the_cpu(*trained(["cuda"] * 3, lambda: new_stream(pool)))


@pytest.mark.slow
@emulated
def test_tensors_on_several_devices_are_each_decomposed_where_they_are(pool):
    assert_as_on_the_cpu(*trained(["cuda:1", "cpu", "cuda:0"]))


def test_a_step_reads_its_flags_once(pool, monkeypatch):
    params, optimizer = trained(["cuda"] * 3)
    sizes, read = [], CudaDevice.read
    monkeypatch.setattr(CudaDevice, "read", lambda *x: sizes.append(x[1].nbytes) or read(*x))
    for step in (3, 4):
        give_gradients(params, step)
        optimizer.step()
    assert len(sizes) == 2 and max(sizes) < 1024


@pytest.mark.slow
def test_a_step_that_was_cut_short_leaves_no_flags_behind(pool, monkeypatch):
    def cut_short(device):
        params, optimizer = made([device] * 3)
        give_gradients(params, 0)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(torch.linalg, "eigh", lambda x: 1 / 0)
            optimizer.step()
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "eigh", calls.append)
            optimizer.step()
        return calls

    assert cut_short("cuda") == cut_short("cpu") == []


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["NaN", "no memory"])
def test_what_the_gpus_library_fails_in_is_done_on_the_host(pool, monkeypatch, failure):
    def eigh(x):
        if failure == "no memory":
            raise torch.OutOfMemoryError("0 bytes free")
        return x[:, 0] * torch.nan, x * torch.nan

    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", eigh)
        run = trained(["cuda"] * 3)
    assert_as_on_the_cpu(*run)


@emulated
def test_a_capture_is_refused_and_changes_nothing(pool):
    params, optimizer = trained(["cuda"] * 3)
    optimizer.param_groups[0]["capturable"] = True
    with pytest.raises(OptgraphError, match="cannot be captured in a CUDA graph"), pool.graph():
        optimizer.step()
    assert_as_on_the_cpu(params, optimizer)


def test_without_a_library_a_decomposition_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(cuda_frameworks, "likeliest", lambda: "")
    _, state = bound(MANIFEST)
    with pytest.raises(OptgraphError, match="computes eigh through torch or CuPy"):
        state.to("cuda")
    assert state.devices() == ["cpu"]


def test_cupy_decomposes_for_its_own_arrays(monkeypatch):
    if IS_EMULATED:
        _, as_cupy = frameworks.install_cupy(monkeypatch)
    else:
        as_cupy = pytest.importorskip("cupy").asarray
    program, expected = bound(MANIFEST)
    state = program.bind({name: as_cupy(x) for name, x in random_params(program).items()})
    for step in range(3):
        state.step({name: as_cupy(x) for name, x in random_grads(program, step).items()})
        expected.step(random_grads(program, step))
    found, wanted = contents(state), contents(expected)
    for name in wanted:
        assert_close(found[name], wanted[name], name, factor=10)


@pytest.mark.slow
def test_verify_checks_soap_on_the_card(pool, tmp_path):
    (manifest := tmp_path / "m.yaml").write_text("{parameters: {w: [4, 12]}, optimizer: soap}")
    check = json.loads(run_command("verify", manifest, "--json"))
    assert any(x["backend"] == "cuda" and "basis" in x["slot"] for x in check["errors"])
