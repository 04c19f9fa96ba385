"""A plan says what each kind of tensor gets, and holds nothing of how many tensors there are."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from optgraph import OptgraphError
from optgraph.api import hosting
from optgraph.api.build import build_sample_graph
from optgraph.api.program import Program, compiled_step
from optgraph.compiler.codegen.planning.planner import make_plan
from optgraph.compiler.graph.kinds import require_any_count
from optgraph.format.contract import Role
from optgraph.runtime.arrays.devices import copies_on, find_device
from optgraph.runtime.backends.division import Division
from optgraph.runtime.backends.tables import Tables
from optgraph.runtime.state.binding import bind_arrays
from optgraph.runtime.state.stepper import Stepper
from tests.support import (
    HAS_A_CARD,
    assert_identical,
    compiled,
    contents,
    random_grads,
    random_params,
    random_stats,
    spec_of,
)

NARROW = {"shape": [9], "dtype": "bfloat16"}
# It reads every listing. Its kinds alternate, and Prodigy's first tensor is not the first of all.
MIXED = {
    "parameters": {"a": NARROW, "b": [3, 5], "p0": [40000], "c": NARROW, "p1": [7], "d": [4]},
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "groups": [{"match": "p*", "kind": "prodigy", "lr": 1.0}, {"match": "c", "lr": 0.2}],
    "clip": {"norm": 1},
    "precision": {"master": False},
    "running_state": {"r": [3], "s": {"shape": [2], "momentum": "cumulative"}, "t": [5]},
}


def adamw(count):
    parameters = {f"w{n}": NARROW if n % 3 else [n + 1] for n in range(count)}
    return {"parameters": parameters, "optimizer": "adamw", "clip": {"norm": 1}}


@pytest.mark.parametrize(
    "place", ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_A_CARD]
)
def test_the_plan_of_a_sample_gives_the_bits_of_the_whole_graph(place):
    program, device = compiled(MIXED), find_device(place)
    spec, params = spec_of(program), random_params(program)
    expected = program.bind(copies_on(device, params))
    arrays = bind_arrays(spec, copies_on(device, params), device).arrays
    stepper = Stepper(spec, arrays, device, lambda _: hosting.backends_for(spec, device)(arrays, 2))
    for step in range(3):
        grads = copies_on(device, random_grads(program, step))
        del grads[spec.parameters[step].name]
        stats = {
            name: list(copies_on(device, dict(enumerate(replicas))).values())
            for name, replicas in random_stats(program, step).items()
        }
        found = stepper.find(grads)
        stepper.run(found, 1.0, stepper.statistics.check(stats), None, lambda: None)
        expected.step(grads, stats=stats)
    wanted = contents(expected)
    assert_identical({name: np.array(arrays[name]) for name in wanted}, wanted)


def test_more_tensors_change_no_kernel_and_no_kind():
    few, many = (compiled_step(compiled(adamw(count))).plan() for count in (6, 300))
    assert (few.kernels, few.kinds) == (many.kernels, many.kinds)
    assert many.tensor_kinds == (0, 1, 1) * 100
    (reduction,) = many.kinds[0].reductions.values()
    assert [value.role for value in reduction.tensors] == [Role.GRAD]


def test_a_sample_is_the_same_for_any_number_and_order_of_tensors():
    few, many = (spec_of(compiled(adamw(count))) for count in (6, 300))
    backwards = replace(many, parameters=many.parameters[::-1])
    samples = [hosting.sample_of(spec) for spec in (few, many, backwards)]
    assert samples[0].spec == samples[1].spec == samples[2].spec
    stand_ins = [samples[2].spec.parameters[number] for number in samples[2].stand_ins]
    assert [x.dtype for x in stand_ins] == [x.dtype for x in backwards.parameters]


def test_a_graph_that_holds_its_tensors_is_no_sample():
    program = compiled(MIXED)
    sample = hosting.sample_of(spec_of(program)).spec
    require_any_count(onnx.load_model_from_string(build_sample_graph(sample)))
    with pytest.raises(OptgraphError, match="depends on the number of tensors"):
        require_any_count(program.model)


def test_a_vector_of_the_wrong_length_is_refused_before_a_kernel_reads_it():
    step = compiled_step(compiled(adamw(6)))
    plan = step.plan()
    with pytest.raises(OptgraphError, match="not for the tensors of its manifest"):
        Tables(replace(step.spec, parameters=step.spec.parameters[1:]), plan, Division())
    prodigy = compiled_step(compiled(MIXED))
    short = {name: values[1:] for name, values in prodigy.plan().constants.items()}
    with pytest.raises(OptgraphError, match="does not have the length"):
        Tables(prodigy.spec, replace(prodigy.plan(), constants=short), Division())


def test_a_tensor_that_an_edited_graph_treats_apart_is_a_kind_of_its_own():
    model = compiled(adamw(6)).model
    (call,) = (node for node in model.graph.node if "next_param/w4" in node.output)
    call.input[:] = ["row_1" if name == "row_4" else name for name in call.input]
    plan = make_plan(model)
    assert plan.tensor_kinds == (0, 1, 1, 0, 2, 1)
    assert {entry.row for entry in plan.kinds[2].sweeps[0].scalars} <= {0, 1}


def test_a_call_that_mixes_two_tensors_is_refused():
    step = compiled_step(compiled(adamw(6)))
    model = onnx.load_model_from_string(step.graph)
    (call,) = (node for node in model.graph.node if "next_param/w4" in node.output)
    call.input[:] = ["grad/w1" if name == "grad/w4" else name for name in call.input]
    edited = Program(replace(step.artifact, graph=model.SerializeToString(), plan=None))
    with pytest.raises(OptgraphError, match="must work on just one tensor"):
        compiled_step(edited).plan()
