"""Published results: ONNX's own tests and operator, burn's tests, and worked equations."""

import functools
import json
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import ROOT, assert_close, compiled, one_tensor

VECTORS = ROOT.parent / "shared" / "vectors"


@functools.cache
def onnx_node_tests():
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in node.collect_testcases("Adam")}


@pytest.mark.parametrize("name", ["test_adam", "test_adam_multiple"])
@pytest.mark.slow_on_cuda
def test_onnx_node_tests(backend, name):
    case = onnx_node_tests()[name]
    attributes = {"epsilon": 1e-6} | {a.name: a.f for a in case.model.graph.node[0].attribute}
    ((rate, t, *inputs), outputs) = case.data_sets[0]
    count = len(inputs) // 4
    xs, gs, vs, hs = (inputs[part * count : (part + 1) * count] for part in range(4))
    optimizer = {
        "kind": "adam",
        "convention": "onnx",
        "lr": float(rate),
        "betas": [attributes["alpha"], attributes["beta"]],
        "eps": attributes["epsilon"],
        "weight_decay": attributes["norm_coefficient"],
        "bias_correction": bool(t),
    }
    names = [str(number) for number in range(count)]
    shapes = {n: list(x.shape) for n, x in zip(names, xs, strict=True)}
    params = {n: x.copy() for n, x in zip(names, xs, strict=True)}
    state = compiled({"parameters": shapes, "optimizer": optimizer}).bind(params, backend=backend)
    for n, v, h in zip(names, vs, hs, strict=True):
        state.slots[n]["m"][:], state.slots[n]["v"][:] = v, h
    state.step(dict(zip(names, gs, strict=True)))
    results = [*params.values(), *(state.slots[n][slot] for slot in "mv" for n in names)]
    for result, expected in zip(results, outputs, strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("kind", "attribute"), [("adam", "norm_coefficient"), ("adamw", "norm_coefficient_post")]
)
def test_onnx_convention_follows_the_operator_with_bias_correction(backend, kind, attribute):
    domain = "ai.onnx.preview.training"
    settings = {"alpha": 0.75, "beta": 0.875, "epsilon": 0.125, attribute: 0.0625}
    node = onnx.helper.make_node("Adam", list("RTXGVH"), ["x", "v", "h"], domain=domain, **settings)
    operator = ReferenceEvaluator(node, opsets={domain: 1})
    optimizer = {"convention": "onnx", "betas": [0.75, 0.875], "eps": 0.125, "weight_decay": 0.0625}
    p, state = one_tensor([1, -2, 3], backend, optimizer={"kind": kind, "lr": 0.25, **optimizer})
    x, v, h = p.copy(), np.zeros_like(p), np.zeros_like(p)
    for t in range(1, 6):
        g = np.random.default_rng(t).standard_normal(3, np.float32)
        feeds = [np.array(0.25, np.float32), np.array(t), x, g, v, h]
        x, v, h = operator.run(None, dict(zip("RTXGVH", feeds, strict=True)))
        state.step({"p": g})
    assert_close(p, x)


@pytest.mark.skipif(not VECTORS.is_dir(), reason="burn's vectors are not distributed")
@pytest.mark.parametrize("path", sorted(VECTORS.glob("*.json")), ids=lambda path: path.stem)
def test_burn_vectors(backend, path):
    vector = json.loads(path.read_text())
    settings = vector["optimizer"]

    def arrays(values):
        return {name: np.array(value, np.float32) for name, value in values.items()}

    params = arrays(vector["params"])
    if settings["kind"] == "running_stats":
        entries = {
            n: {"shape": p.shape, "momentum": settings["momentum"]} for n, p in params.items()
        }
        state = compiled({"running_state": entries}).bind(params, backend=backend)
        for step in vector["steps"]:
            state.step(stats=arrays(step["grads"]))
    else:
        settings["betas"] = [settings.pop("beta1"), settings.pop("beta2")]
        shapes = {name: p.shape for name, p in params.items()}
        program = compiled({"parameters": shapes, "optimizer": {"convention": "burn", **settings}})
        state = program.bind(params, backend=backend)
        for step in vector["steps"]:
            state.step(arrays(step["grads"]), lr=step["lr"])
    for name, expected in vector["expected"].items():
        np.testing.assert_allclose(params[name], expected, rtol=0, atol=vector["atol"])


@pytest.mark.parametrize(
    ("kind", "convention", "eps", "raw", "decay", "strength"),
    [
        ("adam", "torch", 1e-8, False, "l2", 0),
        ("adamw", "torch", 1e-8, False, "before", 0.01),
        ("adam", "burn", 1e-5, False, "l2", 0),
        ("adamw", "burn", 1e-5, False, "before", 1e-4),
        ("adam", "keras", 1e-7, True, "before", 0),
        ("adamw", "keras", 1e-7, True, "before", 0.004),
        ("adamw", "optax", 1e-8, False, "before", 1e-4),
        ("adamw", "onnxruntime", 1e-6, True, "after", 0),
        ("adamw", "transformers", 1e-6, True, "after", 0),
    ],
)
def test_first_step_of_each_convention(backend, kind, convention, eps, raw, decay, strength):
    for given in ({}, {"weight_decay": 0.5}):
        optimizer = {"kind": kind, "convention": convention, "lr": 0.1, **given}
        p, state = one_tensor(2, backend, "float64", optimizer=optimizer)
        state.step({"p": np.array(eps)})
        wd = given.get("weight_decay", strength)
        g = eps + 2 * wd * (decay == "l2")
        change = 0.1 * g / (g + (eps / 0.001**0.5 if raw else eps))
        expected = {
            "l2": 2 - change,
            "before": 2 * (1 - 0.1 * wd) - change,
            "after": (2 - change) * (1 - 0.1 * wd),
        }
        assert p == pytest.approx(expected[decay], rel=1e-12)


def test_optax_takes_the_maximum_after_correcting(backend):
    optimizer = {"kind": "adam", "convention": "optax", "amsgrad": True, "betas": [0, 0.5], "lr": 1}
    p, state = one_tensor(0, backend, optimizer=optimizer)
    for g in (4, 1):
        state.step({"p": np.float32(g)})
    assert state.slots["p"]["vmax"] == 16
    assert p == pytest.approx(-1 - 1 / 4)


def test_cautious_decay_acts_where_signs_agree_and_zero_is_positive(backend):
    optimizer = {"kind": "adamw", "cautious": True, "lr": 0.1, "weight_decay": 0.5}
    p, state = one_tensor([1, 1, -1, -1, 1, -1], backend, optimizer=optimizer)
    state.step({"p": np.array([1, -1, 1, -1, 0, 0], np.float32)})
    assert_close(p, [0.85, 1.1, -1.1, -0.85, 0.95, -1])


@pytest.mark.parametrize(
    ("ema", "decays"),
    [
        ({"decay": 0.9}, [0, 0.9, 0.9, 0.9]),
        ({"decay": 0.9, "update_after_step": 2}, [0, 0, 0, 0.9]),
        ({"decay": 0.9, "update_every": 2}, [0, 1, 0.9, 1, 0.9]),
        ({"schedule": "ratio", "decay": 0.3}, [0, 2 / 11, 3 / 12, 0.3]),
        ({"schedule": "ratio", "min_decay": 0.2}, [0, 0.2, 3 / 12, 4 / 13]),
        ({"schedule": "warm"}, [0, 1 - 2 ** (-2 / 3), 1 - 3 ** (-2 / 3)]),
        (
            {"schedule": "warm", "gamma": 2, "power": 1, "update_after_step": 1},
            [0, 0, 1 / 3, 1 / 2],
        ),
        ({"schedule": "debiased", "decay": 0.5}, [0, 1 - 0.5 / 0.75, 1 - 0.5 / 0.875]),
        ({"schedule": "swa", "update_after_step": 1}, [0, 0, 1 / 2, 2 / 3]),
        ({"schedule": "power", "sigma_rel": 0.1}, [0, (1 / 2) ** 7.9372, (2 / 3) ** 7.9372]),
        ({"schedule": "power", "gamma": 1}, [0, 1 / 4, 4 / 9]),
    ],
)
def test_ema_decays(backend, ema, decays):
    p, state = one_tensor(0, backend, "float64", ema=ema)
    for expected in decays:
        state.slots["p"]["ema"][...] = 1
        state.step()
        assert state.slots["p"]["ema"] == pytest.approx(expected, rel=1e-5)
    assert p == 0


def test_an_ema_copy_is_exact_whatever_the_average_held(backend):
    p, state = one_tensor([1e-3, 3], backend, ema={"update_after_step": 5})
    state.slots["p"]["ema"][:] = [1e9, np.nan]
    state.step()
    assert (state.slots["p"]["ema"] == p).all()
