"""Steps with so many tensors that `verify` works once for each kind."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from optgraph import Program
from optgraph.cli import main
from optgraph.compiler import jobs
from optgraph.compiler.codegen.cpu import schedule as cpu
from optgraph.compiler.codegen.cpu.linker import link
from optgraph.compiler.graph.step import build_step
from optgraph.format.plan import Schedule
from optgraph.verify import equivalence, progress, steps
from tests.support import compiled

# Fewer than `verify` takes for many. test_planted.py has a step with as many as that.
MANY_TENSORS = 80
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


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    for module in (equivalence, progress, steps):
        monkeypatch.setattr(module, "MANY_TENSORS", MANY_TENSORS)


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


def in_another_group(model, tensor):
    constants = (a.t for f in model.functions for x in f.node for a in x.attribute)
    for constant in (*model.graph.initializer, *constants):
        if constant.dims == [MANY_TENSORS] and constant.data_type == onnx.TensorProto.INT64:
            groups = to_array(constant).copy()
            groups[int(tensor[1:]) - 1] ^= 1
            constant.CopyFrom(from_array(groups, constant.name))
    return model


def with_another_shape(model, tensor):
    for value in (*model.graph.input, *model.graph.output):
        if value.name.endswith(f"/{tensor}"):
            value.type.tensor_type.shape.dim[0].dim_value += 1
    return model


@pytest.mark.parametrize("fault", [with_another_row, in_another_group, with_another_shape])
@pytest.mark.slow
def test_a_fault_of_the_compiler_outside_the_sample_is_found(fault, tmp_path, monkeypatch):
    quiet = {
        "optimizer": {"kind": "adamw", "lr": 1e-5},
        "groups": [{"match": "t4", "weight_decay": 0}],
        "schedule": {"kind": "cosine", "warmup_steps": 100, "total_steps": 1000},
    }
    program = compiled(PLAIN | quiet)
    faulty = fault(program.model, "t77").SerializeToString()
    step = steps.compiled_step(program)
    monkeypatch.setattr(
        steps, "compile", lambda *_, **__: type(program)(replace(step.artifact, graph=faulty))
    )
    check = steps.check_step(tmp_path / "any.yaml")
    assert (check.verdict, check.passes.tensor) == ("differs", "t77")


def test_a_folders_own_kernels_run_on_whole_vectors(tmp_path):
    step = steps.compiled_step(compiled(PLAIN | {"parameters": {f"t{{1..{MANY_TENSORS}}}": [64]}}))
    kernels, sweep = step.kernels(), step.plan().kernels[step.plan().sweeps[0].kernel]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu._Chunk, "_vectors", lambda *_: None)
        tails_alone = link(jobs.object_file(step.graph, sweep, kernels.cpu, Schedule()))
    kernels = replace(kernels, libraries=kernels.libraries | {sweep.name: tails_alone})
    Program(replace(step.artifact, kernels=kernels)).save(tmp_path)
    check = steps.check_step(tmp_path)
    assert {error.backend for error in check.errors if not error.passed} == {"tvm"}


def test_no_proof_is_shared_by_tensors_that_a_sum_treats_differently():
    """In B, t2 and t77 take their norm from a sum of t2's squares alone."""
    manifest = PLAIN | {"optimizer": "sgd", "clip": {"norm": 1, "scope": "tensor"}}
    a, b = (ir.to_proto(build_step(steps.compiled_step(compiled(manifest)).spec)) for _ in "ab")
    nodes, numbers = b.graph.node, np.arange(1, MANY_TENSORS + 1)
    gathered = next(x for x in nodes if len(x.input) == MANY_TENSORS).output[0]
    squares = next(x for x in nodes if gathered in x.input).output[0]
    place = next(n for n, x in enumerate(nodes) if (x.op_type, x.input) == ("Sqrt", [squares]))
    masks = {"t2": numbers == 2, "both": np.isin(numbers, [2, 77]), "none": np.zeros(())}
    b.graph.initializer.extend(from_array(x, name) for name, x in masks.items())
    nodes[place].input[0] = "edited"
    nodes.insert(place, make_node("Where", ["both", "summed", squares], ["edited"]))
    nodes.insert(place, make_node("ReduceSum", ["masked"], ["summed"], keepdims=0))
    nodes.insert(place, make_node("Where", ["t2", squares, "none"], ["masked"]))
    result = steps.compare_steps(a, b)
    assert (result.verdict, result.tensor) == ("differs", "t77")


def test_two_steps_are_proved_once_for_each_kind_and_one_odd_tensor_is_found(monkeypatch):
    a, b = compiled(PLAIN).model, compiled(PLAIN).model
    assert steps.compare_steps(a, b).verdict == "proved"
    (sweep,) = (x for x in b.functions if x.name.startswith("sweep"))
    place, node = [(n, x) for n, x in enumerate(sweep.node) if x.op_type == "Sub"][-1]
    sweep.node.insert(place, make_node("Neg", [node.input[1]], ["negated"]))
    node.op_type, node.input[1] = "Add", "negated"

    proofs, prove = [], equivalence.Prover.prove
    monkeypatch.setattr(equivalence.Prover, "prove", lambda *x: proofs.append(1) or prove(*x))
    assert steps.compare_steps(a, b).verdict == "proved" and 1 <= len(proofs) < 4
    result = steps.compare_steps(a, with_another_row(b, "t77"))
    assert (result.verdict, result.tensor) == ("differs", "t77")
