"""What happens to the golden graphs and folders of earlier releases."""

import re
import shutil

import onnx
import onnx_ir as ir
import pytest

import optgraph
from optgraph.api.loading import compile_spec
from optgraph.compiler.graph import step as step_graph
from optgraph.compiler.rules import storage
from optgraph.testing import assert_equivalent
from optgraph.verify.steps import compare_steps
from tests.support import ROOT, compiled, run_command, spec_of

GOLDEN = ROOT / "tests/fixtures/golden-first-release.onnx"
MANIFEST = ROOT / "examples/linear.yaml"


def test_a_golden_graph_differs_until_it_is_compiled_again(tmp_path):
    pinned = shutil.copy(GOLDEN, tmp_path / "step.onnx")
    output = run_command("verify", pinned, MANIFEST, status=1)
    assert output.startswith("differs: first in 'ema' of 'weight'")
    assert re.search("'next_ema/weight' is nan in .*step.onnx, and -?inf in .*linear.yaml", output)
    with pytest.raises(AssertionError, match="differs: first in 'ema'"):
        assert_equivalent(pinned, MANIFEST)
    run_command("compile", MANIFEST, "-o", tmp_path, "--target", "onnx", "--force")
    assert run_command("verify", pinned, MANIFEST).startswith("proved")


def test_flushing_whatever_eps_is_differs_and_the_cause_is_named(monkeypatch):
    program = compiled({"parameters": {"w": [4]}, "optimizer": "adam"})
    monkeypatch.setattr(storage, "_hides_a_root", lambda dtype: 0)
    always = ir.to_proto(step_graph.build_step(spec_of(program)))
    result = compare_steps(always, program)
    assert result.verdict == "differs" and result.slot in ("m", "v")
    assert "the difference depends on eps, and there is none at 1e-8" in result.reasons


def test_a_load_brings_a_folders_graph_up_to_date_and_verify_reads_the_file():
    folder = ROOT / "tests/fixtures/folder-format-1"
    program = optgraph.load(folder)
    assert program.model == compile_spec(spec_of(program)).model != onnx.load(folder / "step.onnx")
    assert "Found a difference" in run_command("verify", folder, status=1)


def test_verify_says_that_a_load_replaces_the_graph_of_another_version():
    folder = ROOT / "tests/fixtures/muon-8bit-second-release/folder"
    output = run_command("verify", folder)
    assert "Another version of optgraph compiled" in output
    assert "is NaN in" in output and "not in the plain graph" in output
