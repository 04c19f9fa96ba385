"""Small inputs that other optimizers got wrong."""

import numpy as np
import pytest

from tests.support import (
    BFLOAT16,
    assert_close,
    assert_identical,
    compiled,
    contents,
    one_tensor,
)

ADAM = {"kind": "adam"}


def test_transposed_gradient(backend):
    p, state = one_tensor(np.zeros((2, 2)), backend, optimizer=ADAM)
    state.step({"p": np.array([[1, 1], [-1, -1]], np.float32).T})
    assert_close(p, -1e-3 * np.array([[1, -1], [1, -1]]))


@pytest.mark.huge
def test_more_elements_than_32_bits_count():
    size = 2**31 + 1
    program = compiled(
        {
            "parameters": {"p": {"shape": [size], "dtype": "float16"}},
            "optimizer": {"kind": "sgd"},
            "precision": {"master": False},
            "skip_nonfinite": True,
        }
    )
    p = np.zeros(size, np.float16)
    report = program.bind({"p": p}).step({"p": np.ones(size, np.float16)})
    assert_close(p[[0, -1]], np.full(2, -1e-3))
    assert report.grad_norm == pytest.approx(size**0.5, rel=1e-14)


@pytest.mark.parametrize("size", [2**29, 2**40])
def test_the_graph_holds_no_weights(size):
    assert compiled({"parameters": {"p": [size]}, "optimizer": ADAM}).model.ByteSize() < 8192


@pytest.mark.slow_on_cuda
def test_small_decay_of_a_bfloat16_parameter_adds_up(backend):
    p, state = one_tensor(1, backend, "bfloat16", optimizer={"kind": "adamw", "weight_decay": 0.1})
    for _ in range(1000):
        state.step({"p": np.zeros((), BFLOAT16)})
    assert state.slots["p"]["master"] == pytest.approx(0.9048, abs=5e-5)
    assert p == 0.90625


def test_a_decay_too_small_for_one_minus_it_still_acts(backend):
    optimizer = {"kind": "adamw", "lr": 1e-6, "weight_decay": 0.02}
    p, state = one_tensor(np.linspace(1, 2, 4000), backend, optimizer=optimizer)
    # Gradients of many sizes, so that the roundings fall on both sides.
    g = np.geomspace(1e-9, 1e-7, 4000, dtype=np.float32)
    start = p.astype(np.float64)
    state.step({"p": g})
    decay = (start - p - 1e-6 * g / (g + 1e-8)).mean()
    assert decay == pytest.approx(2e-8 * 1.5, rel=0.1)


@pytest.mark.parametrize("master", [True, False])
def test_zero_gradient_in_float16(backend, master):
    p, state = one_tensor(
        [1, -2, 0.5], backend, "float16", optimizer=ADAM, precision={"master": master}
    )
    state.step({"p": np.zeros(3, np.float16)})
    assert p.tolist() == [1, -2, 0.5]


@pytest.mark.slow_on_cuda
def test_moments_never_become_subnormal(backend):
    _, state = one_tensor([0] * 17, backend, optimizer={"kind": "adam", "betas": [0.9, 0.9]})
    state.step({"p": np.ones(17, np.float32)})
    smallest = np.finfo(np.float32).smallest_normal
    for _ in range(2000):
        state.step({"p": np.zeros(17, np.float32)})
        for moment in state.slots["p"].values():
            assert ((moment == 0) | (moment >= smallest)).all()
    assert not state.slots["p"]["m"].any()
    assert np.float32(smallest) / np.float32(2) > 0  # this thread still has subnormals


def test_each_tensor_has_its_own_step_counter(backend):
    params = {name: np.zeros(1, np.float32) for name in "ab"}
    program = compiled({"parameters": {"{a,b}": [1]}, "optimizer": ADAM})
    state, one = program.bind(params, backend=backend), np.ones(1, np.float32)
    state.step({"a": one})
    state.step({"a": one, "b": None})
    state.step({"a": one, "b": one})
    assert_close(params["a"], [-3e-3])
    assert_close(params["b"], [-1e-3])


def test_tied_tensor_is_stepped_once(backend):
    program = compiled(
        {
            "parameters": {"embed": [1], "head": {"tied_to": "embed"}},
            "optimizer": {"kind": "sgd", "lr": 0.1},
        }
    )
    p, g = np.ones(1, np.float32), np.ones(1, np.float32)
    state = program.bind({"embed": p, "head": p}, backend=backend)
    state.step({"embed": g, "head": g[:]})
    assert_close(p, [0.9])
    state.step({"embed": g, "head": 2 * g})
    assert_close(p, [0.6])
    state.step({"head": g})
    assert_close(p, [0.5])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("clip", [None, {"norm": 0.5}, {"value": 0.5}])
def test_a_skipped_step_leaves_no_trace(backend, clip, bad):
    def run(gradients):
        _, state = one_tensor(
            [1, 2],
            backend,
            optimizer=ADAM,
            schedule={"kind": "linear", "warmup_steps": 3, "total_steps": 9},
            ema={"schedule": "ratio"},
            running_state={"r": {"shape": [], "momentum": "cumulative"}},
            clip=clip,
            skip_nonfinite=True,
        )
        applied = [
            state.step({"p": np.array([1, g], np.float32)}, stats={"r": np.float32(5)}).applied
            for g in gradients
        ]
        return applied, contents(state)

    applied, skipped = run([1, bad, 1])
    assert applied == [True, False, True]
    assert_identical(skipped, run([1, 1])[1] | {"count/skipped": np.array(1)})


@pytest.mark.parametrize(("convention", "expected"), [("torch", 0.85), ("onnxruntime", 0.855)])
def test_where_the_decay_enters(backend, convention, expected):
    optimizer = {"kind": "adamw", "convention": convention, "lr": 0.1, "weight_decay": 0.5}
    p, state = one_tensor(1, backend, optimizer=optimizer)
    state.step({"p": np.float32(1)})
    assert p == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("convention", "expected"), [("torch", 0.5), ("onnx", 0.0307)])
def test_where_eps_enters(backend, convention, expected):
    p, state = one_tensor(0, backend, optimizer={**ADAM, "convention": convention, "eps": 1e-8})
    state.step({"p": np.float32(1e-8)})
    assert -p / 1e-3 == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("clip", [{"norm": 1}, {"norm": 1, "scope": "tensor"}, {"value": 1}])
def test_without_the_skip_a_nan_is_not_clipped_away(backend, clip):
    optimizer = {"kind": "adam", "amsgrad": True}
    p, state = one_tensor([1] * 18, backend, optimizer=optimizer, clip=clip, skip_nonfinite=False)
    g = np.ones(18, np.float32)
    g[[0, 17]] = np.nan
    assert state.step({"p": g}).applied
    spread = np.isnan(g) | ("norm" in clip)
    assert (np.isnan(p) == spread).all()
    assert (np.isnan(state.slots["p"]["vmax"]) == spread).all()


def test_a_norm_beyond_float32_still_clips(backend):
    p, state = one_tensor([0] * 4, backend, optimizer={"kind": "sgd", "lr": 1}, clip={"norm": 2})
    report = state.step({"p": np.full(4, 1e30, np.float32)})
    assert report.applied and report.grad_norm == pytest.approx(2e30)
    assert_close(p, [-1] * 4)
