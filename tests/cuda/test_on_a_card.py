"""Collected where there is a card, or under emulate.py."""

import ctypes
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import optgraph
from optgraph import OptgraphError
from optgraph.runtime.arrays import cuda_frameworks
from optgraph.runtime.arrays.devices import find_device
from tests.cuda.mirror import Foreign, upload, uploads
from tests.cuda.streams import capture, new_stream
from tests.reference import assert_follows_the_reference
from tests.strategies import for_covering_manifests
from tests.support import (
    ROOT,
    assert_close,
    assert_identical,
    assert_states_close,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    random_stats,
)

pytestmark = pytest.mark.gpu
emulated = pytest.mark.skipif("EMULATED_CUDA" not in os.environ, reason="asks the stand-in driver")

MANIFEST = {
    "parameters": {
        "a": [3, 11_000],
        "b": {"shape": [1003], "dtype": "bfloat16"},
        "s": [],
        "e": [0],
    },
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "clip": {"norm": 1},
    "ema": {"decay": 0.5},
    "running_state": {"r": [5]},
}


def train(program, state, steps):
    place = uploads if state.devices() != ["cpu"] else dict
    reports = []
    for step in steps:
        grads = random_grads(program, step, scale=0.5**step)
        if step % 4 == 1:
            del grads[next(iter(grads))]
        if step % 4 == 2:
            state.accumulate(place(random_grads(program, 500 + step, scale=0.5**step)))
        reports.append(state.step(place(grads), stats=place(random_stats(program, step))))
    return reports


def counter(name):
    return ctypes.c_int64.in_dll(ctypes.CDLL("libcuda.so.1"), name).value


def follows_the_reference(manifest, steps):
    (program, expected), (_, state) = bound(manifest, "reference"), bound(manifest)
    reports = train(program, state.to("cuda"), range(steps))
    for report, wanted in zip(reports, train(program, expected, range(steps)), strict=True):
        assert report.applied == wanted.applied
        assert_close([report.lr, report.grad_norm or 0], [wanted.lr, wanted.grad_norm or 0])
    assert_states_close(contents(state), contents(expected))


@pytest.mark.slow
@for_covering_manifests()
def test_on_random_manifests(manifest):
    manifest = manifest | {"precision": manifest["precision"] | {"products": "float32"}}
    program, state = bound(manifest)
    assert_follows_the_reference(manifest, program, state.to("cuda"), train)


def test_more_tensors_than_a_block_has_threads():
    follows_the_reference(MANIFEST | {"parameters": {"t{1..300}": [15]}, "running_state": {}}, 2)


def test_any_alignment_gives_the_bits_of_the_cpu():
    manifest = {"parameters": {"w": [2051]}, "optimizer": "adamw", "skip_nonfinite": True}
    program, expected = bound(manifest)
    (p,), (g,) = random_params(program).values(), random_grads(program, 0).values()
    norms = {round(expected.step({"w": g}).grad_norm, 9)}
    for offsets in [(0, 0), (1, 0), (0, 3)]:
        state = program.bind({"w": Foreign(upload(p, offsets[0]))})
        norms.add(round(state.step({"w": Foreign(upload(g, offsets[1]))}).grad_norm, 9))
        assert_identical(contents(state), contents(expected))
    assert len(norms) == 1


@emulated
@pytest.mark.parametrize(
    "fault",
    [
        r"__syncthreads\(\);(\s+sum\w*\[0\] = 0) -> \1",
        r"if \((index\w*) < (\w+)\) -> if (\1 < \2 - 1)",
        r"& \(int64_t\)15\) -> & (int64_t)0)",
    ],
    ids=["a dropped barrier", "a short tail", "no alignment guard"],
)
def test_a_planted_fault_is_caught(fault):
    code = "from tests.cuda.test_on_a_card import *; test_any_alignment_gives_the_bits_of_the_cpu()"
    environment = os.environ | {"PLANTED_FAULT": fault}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode and "not planted" not in result.stderr
    assert (
        "assert_identical" in result.stderr
        or "len(norms)" in result.stderr
        or "misaligned" in result.stderr
    )


def test_a_state_moves_forks_and_loads_across_devices(tmp_path):
    (program, state), (_, stayed) = bound(MANIFEST), bound(MANIFEST)
    for run in (state.to("cuda:0"), stayed):
        train(program, run, range(2))
        run.running["r"].report(np.ones(5, "f"))
    state.accumulate(uploads(random_grads(program, 7)))
    stayed.accumulate(random_grads(program, 7))
    state.save(tmp_path / "gpu")
    stayed.save(tmp_path / "cpu")
    (from_gpu := bound(MANIFEST)[1]).load(tmp_path / "gpu")
    (from_cpu := bound(MANIFEST)[1].to("cuda")).load(tmp_path / "cpu")
    (from_dict := bound(MANIFEST)[1].to("cuda")).load_state_dict(state.state_dict())
    runs = [state.fork(), state.fork("cpu"), stayed.fork("cuda"), from_gpu, from_cpu, from_dict]
    assert [run.devices()[0] for run in runs[:3]] == ["cuda:0", "cpu", "cuda:0"]
    for run in (*runs, state.to("cpu"), stayed):
        train(program, run, range(2, 5))
    for run in (*runs, state):
        assert_states_close(contents(run), contents(stayed))


def test_the_average_and_snapshots_on_the_device(tmp_path):
    program, state = bound(MANIFEST)
    train(program, state.to("cuda"), range(3))
    before, snapshot = contents(state), state.snapshot()
    with state.ema.applied():
        np.testing.assert_array_equal(state.params["a"], before["ema/a"])
        assert_identical(
            {"": np.asarray(state.params["b"])}, {"": before["ema/b"].astype("bfloat16")}
        )
    assert_identical(contents(state), before)
    state.ema.export(tmp_path / "model")
    state.ema.save(tmp_path / "ema")
    state.ema.copy_to(state.params)
    state.ema.copy_from(state.params)
    state.restore(snapshot)
    state.ema.load(tmp_path / "ema")
    assert_identical(contents(state), before)


def test_the_classes_that_stand_alone(tmp_path):
    rng, (here, there) = np.random.default_rng(0), (optgraph.EMA(0.5), optgraph.EMA(0.5))
    for step in range(4):
        params = {"w": rng.random((30, 40), "f"), "h": rng.random(9).astype(np.float16)}
        here.update(params)
        on_device = uploads(params | {"w": np.asarray(params["w"], order="CF"[step % 2])})
        there.update({name: Foreign(x) for name, x in on_device.items()})
        if step == 1:
            there.save(tmp_path / "ema")
            (there := optgraph.EMA(0.5)).load(tmp_path / "ema")
    assert_identical({n: np.asarray(x) for n, x in there.get_params().items()}, here.get_params())
    with there.applied():
        np.testing.assert_array_equal(on_device["w"], here.get_params()["w"])
    np.testing.assert_array_equal(on_device["w"], params["w"])

    mean = optgraph.RunningState(np.zeros(3, "f")).to("cuda")
    mean.update(upload(np.ones(3, "f")))
    mean.save(tmp_path / "mean")
    (other := mean.fork()).load(tmp_path / "mean")
    assert other.devices() == ["cuda:0"] and other.value_sync().__dlpack_device__() == (2, 0)
    assert other.to("cpu").value().tolist() == [1, 1, 1]


def test_errors_leave_the_state_where_it_was():
    program, state = bound(MANIFEST)
    with pytest.raises(OptgraphError, match="no device 'cuda:99'"):
        state.to("cuda:99")
    with pytest.raises(OptgraphError, match="'a' is on cuda:0, but the state is on cpu"):
        state.step(uploads(random_grads(program, 0)))
    with pytest.raises(OptgraphError, match="'a' is on cpu, but the state is on cuda:0"):
        state.to("cuda").step(random_grads(program, 0))
    with pytest.raises(OptgraphError, match="CPU only"):
        bound(MANIFEST, "reference")[1].to("cuda")
    with pytest.raises(OptgraphError, match="'b' is on cuda:0, but"):
        program.bind(random_params(program) | {"b": state.params["b"]})
    assert state.step(uploads(random_grads(program, 0))).applied


@emulated
def test_no_memory_and_no_kernels_are_named(tmp_path, monkeypatch):
    manifest = {"optimizer": "sgd"}
    state = compiled(manifest | {"parameters": {"w": [5 << 26]}}).bind(
        {"w": np.zeros(5 << 26, "f")}
    )
    with pytest.raises(OptgraphError, match="not enough memory on the GPU"):
        state.to("cuda")
    assert state.devices() == ["cpu"]

    program = optgraph.compile(MANIFEST, target="cuda", arch="sm_100")
    program.save(tmp_path)
    state = optgraph.load(tmp_path).bind(random_params(program))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("OPTGRAPH_NVCC", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(OptgraphError, match="no kernels run on cuda:0, which is sm_90.*nvcc"):
        state.to("cuda")
    assert state.step().applied


@pytest.fixture
def stream(monkeypatch):
    """A stream of our own, made current as a framework would."""
    with find_device("cuda").context.current():
        handle = new_stream(is_blocking=True)
        monkeypatch.setattr(cuda_frameworks, "current_stream", lambda framework, number: handle)
        monkeypatch.setattr(cuda_frameworks, "in_use", lambda: ["any"])
        monkeypatch.setattr(cuda_frameworks, "likeliest", lambda: "")
        yield handle


@emulated
def test_steps_are_a_few_launches_on_the_callers_stream_and_never_wait(stream):
    program, state = bound(MANIFEST | {"parameters": {"t{1..40}": [15]}})
    batches = [random_grads(program, seed) for seed in range(3)]
    batches[2]["t7"][3] = np.nan
    state.to("cuda").step(uploads(batches[0]))
    on_device, stats = list(map(uploads, batches)), uploads({"r": np.ones(5, "f")})
    gc.collect()
    waits, launches = counter("waits"), counter("launches")
    reports = [state.step(on_device[n % 3], lr=n / 100, loss=n, stats=stats) for n in range(30)]
    assert (counter("waits"), counter("last_stream")) == (waits, stream)
    # The changed words, two reductions, their totals, the scalars and two sweeps.
    assert counter("launches") - launches == 30 * 7
    assert [report.applied for report in reports] == [n % 3 < 2 for n in range(30)]
    assert_close([report.lr for report in reports], np.arange(30) / 100)
    assert (state.loss, state.step_count, state.skip_count) == (28, 21, 10)


def test_a_step_can_be_captured_in_a_graph(stream):
    (program, state), (_, expected) = bound(MANIFEST), bound(MANIFEST)
    grads, others = (uploads(random_grads(program, seed)) for seed in range(2))
    dropped = state.to("cuda").fork()
    with capture(stream) as graph:
        del dropped
        gc.collect()
        report = state.step(grads)
    assert not report.applied
    for seed in (2, 3):
        # An ordinary step in between must not rewire the graph, nor the graph that step.
        state.step(others, lr=0.01)
        expected.step(random_grads(program, 1), lr=0.01)
        for name, values in random_grads(program, seed).items():
            grads[name][...] = values
        graph.launch(stream)
        assert_close(report.grad_norm, expected.step(random_grads(program, seed)).grad_norm)
    assert_states_close(contents(state), contents(expected))
    del state
    gc.collect()
    graph.launch(stream)
    assert report.applied
