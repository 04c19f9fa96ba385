"""SOAP and its KL form.

The first gradient leaves the longer axis's factor singular, and any basis of its null space is as
good as another. So the lengths here differ by at most 1, which leaves no choice, or the longer axis
has no factor, or both sides start from one basis.
"""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.rules import oracles
from tests.support import (
    assert_close,
    assert_identical,
    assert_same_update,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
SLOW = pytest.mark.slow
SHAPES = {"wide": [6, 7], "tall": [7, 6], "conv": [7, 2, 2, 2], "vector": [9], "scalar": []}
ONE_SIDED = {"wide": [5, 40], "tall": [70, 4], "conv": [4, 2, 3, 3], "neither": [9, 10]}
OTHER_SETTINGS = {
    "lr": 0.1,
    "betas": (0.5, 0.8),
    "shampoo_beta": 0.6,
    "weight_decay": 0.3,
    "precondition_frequency": 3,
    "correct_bias": False,
    "normalize_gradient": True,
    "eps": 0.01,
    "maximize": True,
}
CASES = {
    "defaults": (SHAPES, {}),
    "other settings": (SHAPES, OTHER_SETTINGS),
    "long axes": (ONE_SIDED, {"max_precondition_dim": 8, "precondition_frequency": 2}),
    "a vector's factor": ({"vector": [2]}, {"precondition_1d": True, "precondition_frequency": 2}),
}
STEPS = 13
# An eigenvector's rounding grows as its neighbours' values come near, and Adam then divides each
# turned element by its own size. pytorch_optimizer's float32 is as far from its float64.
ROUNDING = 128


def manifest_of(shapes, dtype="float32", **settings):
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    return {"parameters": parameters, "optimizer": {"kind": "soap", **settings}}


def as_matrix(x):
    return x.reshape(len(x), -1) if x.ndim > 2 else x


def assert_follows_the_package(backend, dtype, case):
    shapes, settings = CASES[case]
    program, state = bound(manifest_of(shapes, dtype, **settings), backend)
    start = random_params(program)
    theirs = {name: torch.tensor(as_matrix(x), dtype=torch.float64) for name, x in start.items()}
    oracle = oracles.oracle_of("soap")(theirs.values(), **settings)
    for step in range(STEPS):
        state.step(grads := random_grads(program, step))
        for name, p in theirs.items():
            p.grad = torch.tensor(as_matrix(grads[name]), dtype=torch.float64)
        # The package would take its QR in float32.
        with mock.patch.object(torch, "float32", torch.float64):
            oracle.step()
    for name, p in theirs.items():
        expected = p.numpy().reshape(shapes[name])
        assert_same_update(state.params[name], expected, start[name], STEPS, name, ROUNDING)


@pytest.mark.slow_on_cuda
def test_it_follows_pytorch_optimizer(backend):
    assert_follows_the_package(backend, "float32", "defaults")


@pytest.mark.parametrize("case", CASES)
def test_the_reference_follows_it_with_any_settings(case):
    assert_follows_the_package("reference", "float64", case)


@SLOW
@pytest.mark.parametrize("case", CASES)
def test_every_back_end_follows_it_in_float64(backend, case):
    assert_follows_the_package(backend, "float64", case)


def assert_kl_follows_heavyball(backend, dtype):
    """HeavyBall starts from the identity's basis, so it is given the gradients in our first one."""
    shapes = {"wide": [4, 11], "tall": [12, 5], "conv": [4, 2, 3, 3]}
    # The two put eps in different places.
    settings = {"lr": 0.125, "betas": (0.6, 0.8), "shampoo_beta": 0.7, "eps": 1e-30}
    settings |= {"weight_decay": 0}
    manifest = manifest_of(shapes, dtype, kl=True, precondition_frequency=3, **settings)
    program, state = bound(manifest, backend)
    history = [random_grads(program, step) for step in range(STEPS)]
    state.step(history[0])
    first = contents(state)
    for grads in history[1:]:
        state.step(grads)

    for name, start in random_params(program).items():
        grads = [as_matrix(x[name]).astype("f8") for x in history]
        u, v = (first[f"slot/{side}_basis/{name}"].astype("f8") for side in ("left", "right"))
        singular = np.zeros_like(grads[0])
        np.fill_diagonal(singular, np.linalg.svd(grads[0], compute_uv=False))
        assert_close(abs(u.T @ grads[0] @ v), singular, name, dtype, ROUNDING)
        change = oracles.in_heavyball(
            "KLSOAP",
            np.zeros_like(grads[0]),
            [u.T @ g @ v for g in grads],
            schedule=lambda step: float(step > 1 and step % 3 == 1),
            init_factor=float(np.sqrt(np.mean(grads[0] ** 2))),
            merge_dims=False,
            **settings,
        )
        expected = start + (u @ change @ v.T).reshape(start.shape)
        assert_same_update(state.params[name], expected, start, STEPS, name, ROUNDING)


@pytest.mark.parametrize("on", ["onnxruntime", "reference"])
def test_the_kl_form_follows_heavyball(on):
    assert_kl_follows_heavyball(on, "float64")


@SLOW
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kl_form_follows_heavyball_on_every_back_end(backend, dtype):
    assert_kl_follows_heavyball(backend, dtype)


def changes(manifest, backend, history):
    """What these gradients do to weights of 0, and the state after them."""
    program = compiled(manifest)
    params = {name: np.zeros_like(p) for name, p in random_params(program).items()}
    state = program.bind(params, backend=backend)
    for grads in history:
        state.step(grads)
    return params, contents(state)


def gradients(shapes, count, dtype="float64"):
    rng = np.random.default_rng(0)
    return [
        {name: rng.standard_normal(x).astype(dtype) for name, x in shapes.items()}
        for _ in range(count)
    ]


def test_a_tensor_with_one_factor_ignores_kl():
    shapes, settings = CASES["long axes"]
    manifests = (manifest_of(shapes, "float64", kl=kl, **settings) for kl in (False, True))
    assert_identical(*(changes(x, "onnxruntime", gradients(shapes, 4))[0] for x in manifests))


@pytest.mark.parametrize("on", ["onnxruntime", "reference"])
def test_the_kl_factors_bear_a_first_gradient_of_zero(on):
    """From eigenvalues of eps, their product would be 1e14 times too large, and stay so long."""
    shapes = {"w": [4, 9]}
    history = [{"w": np.zeros((4, 9))}, *gradients(shapes, 30)]
    _, state = changes(manifest_of(shapes, "float64", kl=True), on, history)
    assert 0.5 < state["slot/left_values/w"].mean() * state["slot/right_values/w"].mean() < 10


@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize("on", ["onnxruntime", "reference"])
def test_each_matrix_of_a_stack_is_stepped_alone(on, kl):
    settings = OTHER_SETTINGS | {"kl": kl, "weight_decay": 0}
    history = [{"w": (x["w"].T * [1, 30]).T.copy()} for x in gradients({"w": [2, 5, 6]}, 5)]
    stack = manifest_of({"w": [2, 5, 6]}, "float64", batch_axes=1, **settings)
    one = manifest_of({"w": [5, 6]}, "float64", **settings)
    for number, found in enumerate(changes(stack, on, history)[0]["w"]):
        expected, _ = changes(one, "reference", [{"w": x["w"][number]} for x in history])
        assert_close(found, expected["w"], factor=ROUNDING)


@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize("on", ["onnxruntime", "reference", pytest.param("tvm", marks=SLOW)])
def test_a_gradient_that_would_overflow_a_factor_is_left_out_of_it(on, kl):
    shapes = {"w": [6, 7]}
    history, manifest = gradients(shapes, 3, "float32"), manifest_of(shapes, kl=kl)
    history[2]["w"] *= np.float32(1e19)
    (_, before), (_, after) = (changes(manifest, on, history[:count]) for count in (2, 3))
    for name in ("slot/left/w", "slot/right/w"):
        assert (after[name] == before[name]).all()
    _, later = changes(manifest, on, history + gradients(shapes, 10, "float32"))
    assert all(np.isfinite(x).all() for x in later.values())
    assert (later["slot/left_basis/w"] != after["slot/left_basis/w"]).any()


@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize("on", ["onnxruntime", pytest.param("tvm", marks=SLOW)])
def test_gradients_of_low_rank_keep_the_bases_orthonormal(on, kl):
    shapes = {"w": [6, 7]}
    history = [
        {"w": np.outer(x["w"][:, 0], np.arange(7, dtype="f"))} for x in gradients(shapes, 22, "f")
    ]
    _, state = changes(manifest_of(shapes, kl=kl), on, [{"w": np.zeros((6, 7), "f")}, *history])
    assert all(np.isfinite(x).all() for x in state.values())
    for basis in (state["slot/left_basis/w"], state["slot/right_basis/w"]):
        assert_close(basis.T @ basis, np.eye(len(basis)))


@pytest.mark.parametrize(
    "manifest",
    [
        manifest_of(SHAPES),
        pytest.param(
            manifest_of(SHAPES | {"empty": [3, 0]}, "bfloat16", kl=True, precondition_frequency=2)
            | {"clip": {"norm": 1}, "ema": {}, "precision": {"moments": "bfloat16"}},
            marks=SLOW,
        ),
    ],
    ids=["defaults", "kl in 16 bits"],
)
@pytest.mark.slow_on_cuda
def test_a_record_resumes_exactly(backend, manifest):
    (program, state), (_, resumed) = bound(manifest, backend), bound(manifest, backend)
    train(program, state, range(5))
    state.save("record.safetensors")
    resumed.load("record.safetensors")
    for one in (state, resumed):
        train(program, one, range(5, 16))
    assert_identical(contents(resumed), contents(state))
    assert all(np.isfinite(x.astype("f8")).all() for x in contents(state).values())
