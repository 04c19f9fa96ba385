"""`optgraph verify`, and the check of one step on all back ends."""

import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import optgraph
from optgraph.api.program import compiled_step
from optgraph.compiler import jobs
from optgraph.compiler.codegen.cpu.linker import link
from optgraph.compiler.process import in_child
from optgraph.format.artifact import Kernels
from optgraph.format.folder import write_folder
from optgraph.format.plan import Schedule
from optgraph.verify.graphs.shrinking import in_proportion
from optgraph.verify.steps import check_step
from tests.strategies import for_covering_manifests, is_narrow
from tests.support import run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

NAME = "<w>&\x1b[red]"
MANIFEST = {
    "parameters": {NAME: [40_000], "{a,b,c}": [3]},
    "optimizer": {"kind": "adamw"},
    "clip": {"norm": 1},
}


@pytest.fixture
def folder():
    Path("m.json").write_text(json.dumps(MANIFEST))
    run_command("compile", "m.json", "-o", "out")
    return Path("out")


def verify(*arguments, status=0):
    return json.loads(run_command("verify", *arguments, "--json", status=status))


def report():
    return ElementTree.parse("r.xml").find("testsuite")


def has_a_proof(manifest):
    """Muon with narrow state is only run. tests/rules/test_matrices.py verifies it."""
    return not (manifest["optimizer"]["kind"] == "muon" and is_narrow(manifest))


@for_covering_manifests(has_a_proof, every=5)
def test_sound_steps_pass(manifest):
    Path("m.json").write_text(json.dumps(manifest))
    check = check_step(Path("m.json"))
    assert [str(error) for error in check.errors if not error.passed] == []
    assert check.passes.verdict == "proved"


def test_every_back_end_and_slot_is_listed_and_sampling_is_admitted(folder):
    result = verify(folder, "--junit", "r.xml")
    backends = {"plain graph", "step.onnx", "tvm", "onnxruntime"}
    assert {x["backend"] for x in result["errors"] if x["slot"] == "v" and x["error"]} == backends
    assert "Ran 2 of 4 tensors" in result["notes"][0] and not verify(folder, "--full")["notes"]
    assert (int(report().get("tests")), report().get("failures")) == (
        len(result["errors"]) + 1,
        "0",
    )
    assert "All back ends agree" in run_command("verify", "m.json")


def test_the_kernels_in_the_folder_are_the_ones_checked(folder):
    artifact = compiled_step(optgraph.load(folder)).artifact
    model = optgraph.load(folder).model
    for node in (node for function in model.functions for node in function.node):
        node.op_type = {"Sub": "Add"}.get(node.op_type, node.op_type)
    # Under the symbols of the sound plan, and past the cache, which would take them for sound.
    edited, machine = model.SerializeToString(), artifact.kernels.cpu
    libraries = {
        name: link(in_child(jobs.object_file, edited, kernel, machine, Schedule()))
        for name, kernel in artifact.plan.kernels.items()
    }
    write_folder(folder, replace(artifact, kernels=Kernels(machine, libraries)))
    failed = {x["backend"] for x in verify(folder, status=1)["errors"] if not passed(x)}
    assert failed == {"tvm"}
    assert "tvm: 'next_param/" in run_command("verify", folder, status=1)


def passed(error):
    return float(error["error"]) <= error["tolerance"]


def test_the_graph_in_the_folder_is_the_one_checked(folder):
    model = onnx.load(folder / "step.onnx")
    model.doc_string = "harmless"
    onnx.save(model, folder / "step.onnx")
    assert verify("m.json", folder)["verdict"] == "proved"
    assert "damaged" in run_command("verify", folder, status=2)

    (sweep,) = (function for function in model.functions if function.name == "sweep")
    next(node for node in sweep.node if node.op_type == "Sqrt").op_type = "Abs"
    onnx.save(model, folder / "step.onnx")
    result = verify(folder, status=1)
    assert {x["backend"] for x in result["errors"] if not passed(x)} == {"step.onnx", "onnxruntime"}
    output = run_command("verify", "m.json", folder / "step.onnx", "--junit", "r.xml", status=1)
    assert "out/step.onnx has the Abs at" in output and "\x1b" not in output
    assert repr(NAME) in report().find("testcase/failure").get("message")


@pytest.mark.parametrize("content", [b"", b"not ONNX at all", b"\x08\x0a:\x00"])
def test_a_file_that_is_no_step_exits_with_2_and_fails_the_report(folder, content):
    run_command("verify", "m.json", folder, "--junit", "r.xml")
    Path("x.onnx").write_bytes(content)
    assert "x.onnx: not a" in run_command("verify", folder, "x.onnx", "--junit", "r.xml", status=2)
    assert report().get("errors") == "1"


def test_a_changed_setting_opens_the_report_and_the_steps_go_by_their_files(folder):
    changed = MANIFEST | {"optimizer": {"kind": "adamw", "betas": [0.9, 0.95]}}
    Path("new.json").write_text(json.dumps(changed))
    output = run_command("verify", "m.json", "new.json", "--junit", "r.xml", status=1)
    opening = "differs: beta2 is 0.999 in m.json, and 0.95 in new.json"
    assert output.splitlines()[0] == report().find("testcase/failure").get("message") == opening
    assert not re.search(r"\b[AB]\b", output)
    Path("new.json").write_text(json.dumps(MANIFEST | {"optimizer": "lion"}))
    output = run_command("verify", "m.json", "new.json", status=1)
    assert output.startswith("differs: the rule is Adam in m.json, and Lion in new.json")


def test_what_is_not_covered_exits_with_2_and_fails_the_report(folder):
    model = onnx.load(folder / "step.onnx")
    for node in model.graph.node:
        node.input[:] = ["copy" if name == "grad/a" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Einsum", ["grad/a"], ["copy"], equation="i"))
    onnx.save(model, folder / "step.onnx")
    for steps in (["m.json", folder], [folder]):
        assert verify(*steps, "--junit", "r.xml", status=2)["verdict"] == "undecided"
        assert "cannot be traced" in report().find("testcase/error").text


def test_matrix_kernels_also_run_in_their_real_proportions():
    Path("m.json").write_text(json.dumps({"parameters": {"w": [8192, 512]}, "optimizer": "muon"}))
    assert "tvm, in proportion" in {x["backend"] for x in verify("m.json")["errors"]}
    rows, columns = in_proportion((8192, 512), 2048)
    assert rows / columns == pytest.approx(16, 0.05) and rows < 200


def test_mistaken_arguments(folder):
    assert "second step" in run_command("verify", folder / "step.onnx", status=2)
    assert "No such file" in run_command("verify", folder, ".", status=2)
    Path("notes.txt").write_text("mine")
    assert "--force" in run_command("verify", folder, "--junit", "notes.txt", status=2)
