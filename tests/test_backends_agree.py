import numpy as np
import onnx
import pytest

from tests import strategies
from tests.reference import assert_follows_the_reference
from tests.strategies import COVERING, for_covering_manifests, random_manifests
from tests.support import assert_identical, bound, compiled, contents, random_params, train


def assert_back_ends_agree(manifest):
    program = compiled(manifest)
    onnx.checker.check_model(program.model, full_check=True)
    for backend in ("tvm", "onnxruntime"):
        state = program.bind(random_params(program), backend=backend)
        assert_follows_the_reference(manifest, program, state)


@for_covering_manifests()
def test_on_random_manifests(manifest):
    assert_back_ends_agree(manifest)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_on_more_random_manifests(seed):
    for manifest in random_manifests(seed).values():
        assert_back_ends_agree(manifest)


def test_the_random_manifests_leave_nothing_out():
    """They are drawn until they are valid, so a wrong refusal could thin them unseen."""
    manifests = COVERING.values()
    for section, values in strategies.SECTIONS.items():
        assert all(value in [x.get(section) for x in manifests] for value in values), section
    for state in [*strategies.NARROW_STATES, *((dtype, {}) for dtype in strategies.DTYPES)]:
        assert any(strategies.has_state(manifest, *state) for manifest in manifests), state
    assert {x["ema"]["schedule"] for x in manifests if "ema" in x} == {*strategies.EMA_SCHEDULES}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_do_not_depend_on_threads(dtype):
    manifest = {
        "parameters": {"big{1..3}": {"shape": [301, 1001], "dtype": dtype}, "small{1..40}": [77]},
        "optimizer": {"kind": "adamw"},
        "clip": {"norm": 1},
        "ema": {},
        "running_state": {"r": [70001]},
    }
    results = []
    for threads in (1, 2, 5):
        program, state = bound(manifest, threads=threads)
        results.append((train(program, state, range(5)), contents(state)))
    for reports, arrays in results[1:]:
        assert reports == results[0][0]
        assert_identical(arrays, results[0][1])


def test_kernels_round_each_operation_as_the_graph_says():
    """With no norm to sum in another order, nothing is left to differ from onnxruntime."""
    manifest = {
        "parameters": {"a": [1001], "b": {"shape": [1001], "dtype": "bfloat16"}},
        "optimizer": {"kind": "sgd", "momentum": 0.9, "weight_decay": 0.1, "lr": 0.3},
        "ema": {"decay": 0.7},
    }
    results = []
    for backend in ("tvm", "onnxruntime"):
        program, state = bound(manifest, backend)
        train(program, state, range(6))
        results.append(contents(state))
    assert_identical(*results)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_survives_and_ties_round_to_even(backend, dtype):
    manifest = {
        "parameters": {"p": {"shape": [1 << 16], "dtype": dtype}},
        "optimizer": {"kind": "sgd", "lr": 1},
        "precision": {"grads": "float32"},
    }
    program = compiled(manifest)
    p = random_params(program)["p"]
    p.view(np.uint16)[:] = np.arange(1 << 16)
    with np.errstate(all="ignore"):
        old = p.astype(np.float32)
        g = np.nan_to_num((old - np.roll(old, -1)) / 2, nan=0, posinf=0, neginf=0)
        expected = (old - g).astype(p.dtype).astype(np.float32)
    program.bind({"p": p}, backend=backend).step({"p": g})
    np.testing.assert_array_equal(p.astype(np.float32), expected)
