"""Decompositions, identities, `when` and `split_rows` with onnxruntime-training."""

import pytest

from optgraph.ort import Optimizer
from tests.rules.linear_rules import assorted
from tests.support import assert_close, bound, contents, train
from tests.training.support import artifacts, assert_weights_close, embed, load, run
from tests.training.test_embedded import run_embedded, run_python_route

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
SOAP = {"kind": "soap", "precondition_frequency": 2}


def test_this_onnxruntime_runs_the_bodies_of_the_decompositions():
    manifest = {"parameters": {"w": {"shape": [5, 5], "dtype": "float64"}}, "optimizer": SOAP}
    (program, state), (_, expected) = (bound(manifest, x) for x in ("onnxruntime", "reference"))
    for one in (state, expected):
        train(program, one, range(6))
    found, wanted = contents(state), contents(expected)
    for name in wanted:
        assert_close(found[name], wanted[name], name, factor=1000)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("native", "custom operator has no linear algebra"),
        ("portable", "--kernel portable has no linear algebra"),
        ("stock", "the optimizer soap"),
    ],
)
def test_an_embedded_step_refuses_soap(kernel, words):
    artifacts({"optimizer": "adamw"})
    assert words in embed({"optimizer": SOAP}, kernel, status=2)


@pytest.mark.slow
def test_the_python_route_decomposes():
    manifest = {"optimizer": "adamw", "groups": [{"ndim": 2, "kind": assorted}]}
    artifacts(manifest)
    state, module = load()
    run(module, optimizer := Optimizer(manifest, state), range(4))
    basis = optimizer.state.slots["w"]["basis"]
    assert basis[0, 1] != 0
    assert_close(basis.T @ basis, [[float(i == j) for i in range(4)] for j in range(4)])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["native", "portable"])
def test_an_embedded_step_has_identities_conditions_and_pieces(kernel):
    assorted.save("rule.onnx")
    rule = {"kind": "custom", "graph": "rule.onnx", "decomposes": False, "spike": 0.1}
    groups = [{"match": "w", **rule}, {"match": "out", "split_rows": 2, **rule}]
    artifacts(manifest := {"optimizer": "adamw", "groups": groups, "clip": {"norm": 1}})
    embed(manifest, kernel)
    expected, module = load()
    run_python_route(module, Optimizer(manifest, expected), range(5))
    state, module = load("embedded")
    run_embedded(module, range(5))
    assert_weights_close(state, expected)
