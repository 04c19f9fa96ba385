"""Steps with so many tensors that `verify` works once for each kind."""

import json

import onnx
import pytest
from click.testing import CliRunner

from optgraph.cli import main
from optgraph.verify import equivalence, steps
from optgraph.verify.progress import MANY_TENSORS
from tests.support import compiled

MANIFEST = {
    "parameters": {
        f"a{{1..{MANY_TENSORS // 2}}}": [3, 4],
        f"b{{1..{MANY_TENSORS // 2}}}": {"shape": [70, 64], "dtype": "bfloat16"},
        "c{1..9}": [],
    },
    "optimizer": "adamw",
    "groups": [{"match": "a1*", "kind": "muon"}, {"match": "b1*", "lr": 0.01}],
    "clip": {"norm": 1},
    "ema": {},
    "precision": {"moments": "8bit"},
}
PLAIN = {"parameters": {f"t{{1..{MANY_TENSORS}}}": [3]}, "optimizer": "adam", "clip": {"norm": 1}}


@pytest.mark.parametrize("manifest", [PLAIN, pytest.param(MANIFEST, marks=pytest.mark.slow)])
def test_a_sample_is_proved_and_all_tensors_step_with_progress_shown(manifest, tmp_path):
    (path := tmp_path / "many.json").write_text(json.dumps(manifest))
    result = CliRunner().invoke(main, ["verify", str(path), "--json"])
    check = json.loads(result.stdout)
    assert check["verdict"] == "agrees" and "a sample of each kind" in check["notes"][0]
    assert "tvm, all tensors" in {error["backend"] for error in check["errors"]}
    assert "Stepping all" in result.stderr


def with_another_row(model, tensor):
    (call,) = (x for x in model.graph.node if f"next_param/{tensor}" in x.output)
    call.input[-1] = "row_3"
    return model


def test_a_fault_of_the_compiler_outside_the_sample_is_found(tmp_path, monkeypatch):
    program = compiled(PLAIN)
    faulty = with_another_row(program.model, "t77").SerializeToString()
    step = steps.compiled_step(program)
    monkeypatch.setattr(
        steps, "compile", lambda *_, **__: type(program)(steps.replace(step.artifact, graph=faulty))
    )
    monkeypatch.setattr(steps, "build_graph", lambda spec: faulty)
    check = steps.check_step(tmp_path / "any.yaml")
    assert {error.output for error in check.errors if not error.passed} == {"next_param/t77"}


def test_two_steps_are_proved_once_for_each_kind_and_one_odd_tensor_is_found(monkeypatch):
    a, b = compiled(PLAIN).model, compiled(PLAIN).model
    assert steps.compare_steps(a, b).verdict == "proved"
    (sweep,) = (x for x in b.functions if x.name.startswith("sweep"))
    place, node = [(n, x) for n, x in enumerate(sweep.node) if x.op_type == "Sub"][-1]
    sweep.node.insert(place, onnx.helper.make_node("Neg", [node.input[1]], ["negated"]))
    node.op_type, node.input[1] = "Add", "negated"

    proofs, prove = [], equivalence.Prover.prove
    monkeypatch.setattr(equivalence.Prover, "prove", lambda *x: proofs.append(1) or prove(*x))
    assert steps.compare_steps(a, b).verdict == "proved" and 1 <= len(proofs) < 4
    result = steps.compare_steps(a, with_another_row(b, "t77"))
    assert (result.verdict, result.tensor) == ("differs", "t77")
