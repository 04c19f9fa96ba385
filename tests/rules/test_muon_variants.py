"""Tables of Newton-Schulz coefficients, and NorMuon."""

import numpy as np
import pytest

import optgraph
from optgraph import OptgraphError, custom
from tests.rules import emerging
from tests.support import (
    assert_close,
    assert_identical,
    assert_same_update,
    bound,
    compiled,
    contents,
    random_params,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
SHAPES = {name: list(shape) for name, shape in emerging.SHAPES.items()}
USUAL = [3.4445, -4.775, 2.0315]
# The package computes in float32 too, and Polar Express makes what is small 976 times larger.
ROUNDING = 8


def assert_follows_the_package(case, backend):
    manifest = {"parameters": SHAPES, "optimizer": emerging.SETTINGS[case]}
    program = compiled(manifest | {"precision": {"products": "float32"}})
    state = program.bind(params := emerging.tensors(None), backend=backend)
    for step in range(emerging.STEPS):
        state.step(emerging.tensors(step))
    with np.load(emerging.RESULTS) as results:
        for name, start in emerging.tensors(None).items():
            expected = results[f"{case}: {name}"]
            assert_same_update(params[name], expected, start, emerging.STEPS, name, ROUNDING)


@pytest.mark.parametrize("case", emerging.SETTINGS)
@pytest.mark.parametrize("on", ["onnxruntime", "reference"])
def test_the_graph_follows_emerging_optimizers(case, on):
    assert_follows_the_package(case, on)


@pytest.mark.slow
@pytest.mark.parametrize("case", emerging.SETTINGS)
def test_the_kernels_follow_emerging_optimizers(case, backend):
    assert_follows_the_package(case, backend)


@pytest.mark.parametrize("on", ["onnxruntime", pytest.param("tvm", marks=pytest.mark.slow)])
def test_a_table_and_normuon_resume_from_a_record_and_a_folder(on):
    manifest = {"parameters": SHAPES | {"bias": [4]}, "optimizer": "normuon"}
    manifest["groups"] = [{"match": "wide", "ns_coefficients": [USUAL, [2, -1.5, 0.5]]}]
    program, state = bound(manifest, on)
    train(program, state, range(3))
    state.save("record.safetensors")
    program.save("folder")
    resumed = optgraph.load("folder").bind(random_params(program, 1), backend=on)
    resumed.load("record.safetensors")
    for one in (state, resumed):
        train(program, one, range(3, 6))
    assert_identical(contents(resumed), contents(state))


def test_normuon_takes_each_matrix_of_a_stack_alone_and_a_vector_as_muon_does():
    manifest = {"parameters": {"stack": [3, 7, 4], "one": [7, 4], "a": [5], "b": [5]}}
    manifest["optimizer"] = {"kind": "normuon", "beta2": 0.5}
    manifest["groups"] = [{"match": "stack", "batch_axes": 1}, {"match": "b", "kind": "muon"}]
    program = compiled(manifest)

    def alike(seed):
        tensors = random_params(program, seed)
        return tensors | {"one": tensors["stack"][1].copy(), "b": tensors["a"].copy()}

    for on in ("onnxruntime", "reference"):
        state = program.bind(params := alike(0), backend=on)
        for step in range(1, 4):
            state.step(alike(step))
        assert_same_update(params["stack"][1], params["one"], alike(0)["one"], 3)
        assert (params["a"] == params["b"]).all()


def test_normuon_leaves_a_weight_whose_gradient_is_zero():
    manifest = {"parameters": {"w": [4, 6]}, "optimizer": {"kind": "normuon", "weight_decay": 0}}
    program, state = bound(manifest, "onnxruntime")
    state.step({"w": np.zeros((4, 6), "f")})
    assert (state.params["w"] == random_params(program)["w"]).all()


def orthogonalized(x, **arguments):
    @custom.rule(matrix=True)
    def orthogonal(param, grad, lr=1.0):
        return {"param": lr * custom.orthogonalize(grad, **arguments)}

    parameters = {"w": {"shape": list(x.shape), "dtype": "float64"}}
    program = compiled({"parameters": parameters, "optimizer": {"kind": orthogonal}})
    program.bind({"w": (result := np.zeros_like(x))}, backend="onnxruntime").step({"w": x})
    return result


def test_a_users_rule_takes_a_table():
    x = np.random.default_rng(0).standard_normal((9, 5))
    u, values, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    table = [(4, -6, 3), (3, -3, 1), (2, -1.5, 0.5), (1.5, -0.5, 0)]
    for a, b, c in table:
        values = a * values + b * values**3 + c * values**5
    assert_close(orthogonalized(x, coefficients=table), u * values @ vt)
    assert_close(orthogonalized(x, steps=10, coefficients="polar_express"), u @ vt)
    with pytest.raises(OptgraphError, match="5 steps need as many triples, not 4"):
        orthogonalized(x, steps=5, coefficients=table)
    with pytest.raises(OptgraphError, match="no coefficients 'polar'; there is polar_express"):
        orthogonalized(x, coefficients="polar")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ns_coefficients": "polar"}, "polar_express"),
        ({"ns_coefficients": []}, "expected three numbers"),
        ({"ns_coefficients": [USUAL, [1, 2]]}, "expected three numbers"),
        ({"ns_coefficients": [USUAL, 1, 2]}, "expected three numbers"),
        ({"ns_coefficients": [USUAL] * 100}, "at most 99 triples"),
        ({"ns_coefficients": [USUAL] * 2, "ns_steps": 3}, "ns_steps: is 3, but .* for 2 iter"),
    ],
)
def test_a_bad_table_is_refused(settings, message):
    with pytest.raises(OptgraphError, match=message):
        compiled({"parameters": SHAPES, "optimizer": {"kind": "muon", **settings}})
