"""`verify` on steps that decompose matrices, work on some steps only, or split their rows."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from optgraph import custom
from optgraph.base import linear_algebra
from optgraph.compiler.graph.step import build_step
from optgraph.runtime.backends import library_stages
from optgraph.testing import assert_equivalent
from optgraph.verify.running.decompositions import Decompositions
from optgraph.verify.steps import check_step, compare_steps
from tests.rules.linear_rules import COLUMNS, assorted
from tests.support import compiled, spec_of

slow = pytest.mark.slow
# The first factor of the long axis is singular.
SOAP = {"parameters": {"w": [768, 3072], "b": [768]}, "optimizer": "soap"}
SPLIT = {"parameters": {"w": [1280, 768]}, "optimizer": {"kind": "muon", "split_rows": [1024, 256]}}


@pytest.fixture
def checked(tmp_path):
    def check(manifest):
        compiled(manifest).save(tmp_path / "step")
        return check_step(tmp_path / "step")

    return check


def with_settings(manifest, **settings):
    optimizer = manifest["optimizer"]
    optimizer = {"kind": optimizer} if isinstance(optimizer, str) else optimizer
    return manifest | {"optimizer": optimizer | settings}


def tracker(fault=None):
    """A step that keeps an eigenbasis of a singular factor. `fault` changes its refresh."""

    @custom.rule(matrix=True)
    def tracking(
        param, grad, step, factor=custom.state(COLUMNS), basis=custom.state(COLUMNS), lr=0.1
    ):
        old, factor = factor, custom.moving_average(factor, grad.T @ grad, 0.9)

        def refreshed():
            power = (old if fault == "the old factor" else factor) @ basis
            keys = custom.total(basis * power, axis=0)
            power = custom.sort_columns(power, -keys if fault == "the order" else keys)
            return custom.qr(2 * power if fault == "a harmless factor" else power)

        period = 38 if fault == "the period" else 37
        basis = custom.when(step % period == 0, refreshed, basis)
        basis = custom.when(step == 1, lambda: custom.eigh(factor)[1], basis)
        direction = custom.tanh(grad @ basis) @ basis.T
        change = direction * lr / 2 if fault == "the brackets" else lr / 2 * direction
        return {"param": param - change, "factor": factor, "basis": basis}

    return {"parameters": {"w": [100, 4000]}, "optimizer": {"kind": tracking}}


@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param({"parameters": {"w": [5, 40]}, "optimizer": {"kind": assorted}}, id="small"),
        pytest.param(SOAP, marks=slow, id="soap"),
        pytest.param(with_settings(SOAP, kl=True, cautious=True), marks=slow, id="kl"),
        pytest.param(
            with_settings(SOAP, max_precondition_dim=1000, split_rows=3),
            marks=slow,
            id="soap split",
        ),
        pytest.param(SPLIT, marks=slow, id="split"),
        pytest.param(with_settings(SPLIT, kind="normuon", cautious=True), marks=slow, id="normuon"),
        pytest.param(tracker(), marks=slow, id="a user's"),
        pytest.param(
            {
                "parameters": {"w": {"shape": [900, 300], "dtype": "bfloat16"}},
                "optimizer": {"kind": assorted},
                "precision": {"moments": "8bit"},
            },
            marks=slow,
            id="tall and packed",
        ),
    ],
)
def test_every_back_end_agrees_with_the_reference(checked, manifest):
    check = checked(manifest)
    assert check.passed, [str(check.passes), *(str(x) for x in check.errors if not x.passed)]
    assert check.passes.verdict == "proved"
    assert {"tvm", "onnxruntime", "step.onnx"} <= {error.backend for error in check.errors}
    assert not any("No step met" in note for note in check.notes)


@pytest.mark.parametrize("fault", ["never due", pytest.param("transposed", marks=slow)])
def test_a_fault_in_a_library_stage_is_found(checked, monkeypatch, fault):
    def transposed(library, x):
        (q,) = linear_algebra.reported("qr", (x,), (library.linalg.qr(x).Q.mT,))
        return (q,)

    if fault == "never due":
        monkeypatch.setattr(library_stages.LibraryStages, "_is_due", lambda self, stage: False)
    else:
        wrong = {"qr": linear_algebra.ROUTINES["qr"]._replace(function=transposed)}
        monkeypatch.setattr(library_stages, "ROUTINES", linear_algebra.ROUTINES | wrong)
    check = checked({"parameters": {"w": [5, 40]}, "optimizer": {"kind": assorted}})
    assert {error.backend for error in check.errors if not error.passed} == {"tvm"}
    assert any("No step met the condition of qr" in x for x in check.notes) == (
        fault == "never due"
    )


@pytest.mark.parametrize("routine", ["qr", "eigh", "sort_columns"])
def test_a_result_is_adopted_only_if_it_is_right_for_ones_own_input(routine):
    rng = np.random.default_rng(0)
    g, noise = rng.standard_normal((3, 12)), rng.standard_normal((12, 12))

    def decomposed(change, dtype=np.float64):
        x = (g.T @ g + change * (noise + noise.T)).astype(dtype)
        keys = [(1 + change * noise[:1]).astype(dtype)] if routine == "sort_columns" else []
        return linear_algebra.ROUTINES[routine].function(np, x, *keys)[0]

    theirs = (calls := Decompositions()).record(lambda: decomposed(-1e-6, np.float32))
    assert np.abs(decomposed(1e-9) - theirs).max() > 0.1
    np.testing.assert_allclose(calls.follow(lambda: decomposed(1e-9)), theirs, atol=1e-4)
    assert (calls.follow(lambda: decomposed(0.01)) == decomposed(0.01)).all()


@pytest.mark.parametrize("manifest", [SOAP, SPLIT], ids=["soap", "split"])
def test_the_passes_are_proved(manifest):
    plain = ir.to_proto(build_step(spec_of(compiled(manifest))))
    assert_equivalent(plain, manifest, require_proof=True)


@slow
def test_a_rearranged_rule_is_proved():
    assert compare_steps(tracker(), tracker("the brackets")).verdict == "proved"


@pytest.mark.parametrize(
    "fault",
    ["the old factor", *(pytest.param(x, marks=slow) for x in ("the order", "the period"))],
)
def test_a_difference_in_the_refresh_is_found(fault):
    result = compare_steps(tracker(), tracker(fault), seconds=0)
    assert (result.verdict, result.tensor) == ("differs", "w"), result
    assert "step 37" in result.counterexample.rest


@slow
def test_another_basis_of_a_singular_factor_is_no_difference():
    result = compare_steps(tracker(), tracker("a harmless factor"), seconds=0)
    assert result.verdict == "undecided" and "the cases cannot evaluate" in str(result)


@slow
def test_an_edited_body_is_run_and_not_trusted():
    manifest = {"parameters": {"w": [4, 6]}, "optimizer": {"kind": assorted}}
    edited = onnx.ModelProto.FromString(compiled(manifest).model.SerializeToString())
    (qr,) = (x for x in edited.functions if x.name == "qr_float32")
    next(x for x in qr.node if x.output == ["flips"]).op_type = "Greater"
    assert compare_steps(manifest, edited).verdict == "differs"


@slow
@pytest.mark.parametrize(
    ("manifest", "settings", "words"),
    [
        (SOAP, {"precondition_frequency": 11}, "precondition_frequency is 10 in A, and 11 in B"),
        (SOAP, {"correct_bias": False}, "first in 'param'"),
        (SPLIT, {"split_rows": [256, 1024]}, "split_rows of 'w' is [1024, 256] in A"),
        (SPLIT, {"nesterov": False}, "first in 'param' of 'w'"),
    ],
)
def test_another_setting_differs(manifest, settings, words):
    result = compare_steps(manifest, with_settings(manifest, **settings))
    assert result.verdict == "differs" and words in str(result)
    assert json.dumps(result.as_json())
