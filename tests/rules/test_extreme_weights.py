"""Trained weights that are infinite, as a mask is, and gradients at the ends of the range."""

import itertools

import numpy as np
import pytest
import torch

import optgraph
import optgraph.torch
from optgraph.base import dtypes
from optgraph.optimizers import OPTIMIZERS
from tests.support import LEAN, ROOT, compiled, spec_of

INF, LARGEST = np.inf, float(np.finfo("f").max)
WEIGHTS = [0, 0.5, -INF, INF, -LARGEST, LARGEST, 1e-40, 1e20]
GRADIENTS = [0, 1, -1e-3, 1e-20, 1e-30, 1e-42, 1e19, 1e21, -3e38, INF]
DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
OF_TORCH = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "eps": 0}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("Adagrad", {}),
    ("Adadelta", {}),
    ("Adamax", {}),
    ("NAdam", {}),
    ("NAdam", DECOUPLED),
    ("RAdam", {}),
    ("RAdam", DECOUPLED),
]


@pytest.mark.parametrize(("name", "settings"), OF_TORCH, ids=str)
def test_whatever_torch_survives_gives_its_result(name, settings):
    start, grad = torch.tensor([*itertools.product(WEIGHTS, GRADIENTS)]).T
    expected, found = start.clone(), start.clone()
    for module, p in ((torch.optim, expected), (optgraph.torch, found)):
        optimizer = getattr(module, name)([p], **{"lr": 0.01} | settings)
        for factor in (1, 1, -1, 0, 0, 1, 1, 0):
            p.grad = factor * grad if factor else torch.zeros_like(p)
            optimizer.step()
    survivors = ~expected.isnan()
    torch.testing.assert_close(found[survivors], expected[survivors], rtol=1e-4, atol=1e-6)


def decaying(kind):
    """A decay that joins the gradient makes NaN of an infinite weight in torch too."""
    record = OPTIMIZERS[kind]
    return {"weight_decay": 0.1} if kind == "adamw" or not record.checks.has_l2_decay else {}


# SOAP's kernels take long to compile, so it has a slow case of its own.
KINDS = [kind for kind in OPTIMIZERS if kind != "soap"]
IN_16_BITS = ["sgd", "adamw", "lion", "schedule_free_adamw"]
SLOW = pytest.mark.slow


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize(
    ("kinds", "dtype", "precision"),
    [
        pytest.param(KINDS, "float32", {}, id="float32"),
        pytest.param(["adamw"], "bfloat16", {"master": "split8", "moments": "8bit"}, id="packed"),
        pytest.param(["adamw"], "float16", LEAN | {"ema": "float16"}, id="float16"),
        pytest.param(["soap"], "float32", {}, id="soap", marks=SLOW),
        pytest.param(KINDS, "float64", {}, id="float64", marks=SLOW),
        pytest.param(IN_16_BITS, "bfloat16", {}, id="master", marks=SLOW),
        pytest.param(IN_16_BITS, "bfloat16", LEAN, id="lean", marks=SLOW),
        pytest.param(IN_16_BITS, "bfloat16", {"master": "split16"}, id="split16", marks=SLOW),
    ],
)
def test_a_mask_stays_and_the_other_weights_train(backend, kinds, dtype, precision):
    manifest = {
        "parameters": {kind: {"shape": [65, 64], "dtype": dtype} for kind in kinds},
        "optimizer": "adamw",
        "groups": [{"match": kind, "kind": kind, **decaying(kind)} for kind in kinds],
        "ema": {"decay": 0.5},
        "precision": precision,
    }
    rng = np.random.default_rng(0)
    start = (0.01 * rng.standard_normal((65, 64))).astype(dtypes.NUMPY[dtype])
    start[:, 2::7], start[-1, -1] = -INF, INF
    is_mask = np.isinf(start)
    state = compiled(manifest).bind({kind: start.copy() for kind in kinds}, backend=backend)
    for _ in range(7):
        grad = np.where(is_mask, 0, 1 + rng.standard_normal(start.shape)).astype(start.dtype)
        state.step(dict.fromkeys(kinds, grad))
    results = [{kind: np.array(state.params[kind]) for kind in kinds}, state.ema.get_params()]
    state.eval()
    for weights, kind in itertools.product([*results, state.params], kinds):
        found = np.array(weights[kind]).astype("f8")
        assert (found[is_mask] == start[is_mask]).all(), kind
        assert np.isfinite(found[~is_mask]).all() and (found != start).any(), kind


@pytest.mark.parametrize("master", [False, True])
def test_the_largest_float16_stays_finite_where_it_does_in_torch(backend, master):
    start = np.resize(np.float16([-65504, 65504]), 512)
    grad = (-np.sign(start) * np.repeat([8, 15, 32, 100], 128)).astype("f2")
    manifest = {
        "parameters": {"w": {"shape": [512], "dtype": "float16"}},
        "optimizer": {"kind": "sgd", "lr": 1},
        "ema": {},
        "precision": {"master": master, "ema": "float16"},
    }
    state = compiled(manifest).bind({"w": start.copy()}, backend=backend)
    state.step({"w": grad})
    expected = torch.tensor(start)
    expected.grad = torch.tensor(grad)
    torch.optim.SGD([expected], 1).step()
    assert expected.isinf().sum() == 256
    for found in (state.params, state.ema.get_params()):
        np.testing.assert_array_equal(np.array(found["w"]), expected.numpy())


def test_a_bias_with_a_mask_trains_under_a_softmax():
    biases = [torch.tensor([0, 0.5, -INF], requires_grad=True) for _ in range(2)]
    for module, bias in zip((torch.optim, optgraph.torch), biases, strict=True):
        optimizer = module.AdamW([bias], 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            bias.softmax(0)[0].backward()
            optimizer.step()
    torch.testing.assert_close(biases[1], biases[0])


def test_a_folder_of_the_first_release_keeps_a_mask_and_its_average():
    program = optgraph.load(ROOT / "tests/fixtures/folder-format-1")
    parameters = spec_of(program).parameters
    state = program.bind({p.name: np.full(p.shape, -INF, p.dtype) for p in parameters})
    for _ in range(3):
        state.step({p.name: np.zeros(p.shape, p.grad_dtype) for p in parameters})
    for found in (*state.params.values(), *state.ema.get_params().values()):
        assert (found == -INF).all()


@pytest.mark.parametrize("kind", ["sgd", "adafactor"])
def test_a_float16_weight_without_a_master_or_a_gradient_stays_as_it_is(kind, backend):
    """With no moment to store, the rounding of the weight is all that the sweep does."""
    parameters = {"w": {"shape": [5, 7], "dtype": "float16"}}
    program = compiled(
        {"parameters": parameters, "optimizer": kind, "precision": {"master": False}}
    )
    weight = np.linspace(-65504, 65504, 35).astype(np.float16).reshape(5, 7)
    state = program.bind({"w": weight.copy()}, backend=backend)
    state.step({})
    assert np.array_equal(np.array(state.params["w"]), weight)
