"""Differences planted behind thresholds, in matrix, packed and many-tensor steps."""

import functools
import json
import operator
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from optgraph import custom
from optgraph.compiler.graph.step import build_step
from optgraph.language import sums
from optgraph.language.symbolic import equal, is_finite, where
from optgraph.optimizers import OPTIMIZERS
from optgraph.testing import assert_equivalent
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.graphs.repetition import alike_tensors, repeats
from optgraph.verify.steps import check_step, compare_steps
from tests.support import compiled, run_command, spec_of

TALL = {"w": {"shape": [8192, 512], "dtype": "bfloat16"}}
STEPS = {
    "matrix": {"parameters": {"w": [8192, 512]}, "optimizer": "muon"},
    "batch": {"parameters": {"w": [4, 6400, 100]}, "optimizer": "adafactor", "clip": {"norm": 1}},
    "packed": {
        "parameters": TALL,
        "optimizer": "adamw",
        "precision": {"moments": "8bit", "master": "split8"},
    },
    "packed matrix": {
        "parameters": TALL,
        "optimizer": "muon",
        "precision": {"moments": "8bit", "master": "split16"},
    },
}


def condition(rng, given, is_matrix):
    """One that holds for some inputs of the step, and for few ordinary ones."""
    g, p, t, lr = (given[key] for key in ("g", "p", "t", "lr"))
    small, late = 10 ** rng.uniform(-7, -3), rng.randrange(20, 10**7)
    choices = [
        lambda: t > late * 1000,
        lambda: equal(t, late),
        lambda: (t > late) & (t < late * 1.01),
        lambda: (abs(g) > small) & (abs(g) < small * 1.01),
        lambda: abs(p) > 10 ** rng.uniform(4.5, 6),
        lambda: lr > 10 ** rng.uniform(0.5, 2),
    ]
    if is_matrix:
        choices += [
            lambda: sums.length(p, 0) / sums.length(p, 1) > rng.uniform(4, 15),
            lambda: sums.length(p, 0) > rng.randrange(1000, 6000),
            lambda: abs(sums.norm(g, axis=rng.randrange(2)) - small) < small / 100,
        ]
    return rng.choice(choices)()


def changed(manifest, monkeypatch, change):
    """The plain graph, with `change` in the place of the rule. It is given the rule first."""
    spec = spec_of(compiled(manifest))
    optimizer = OPTIMIZERS[spec.groups[-1].rule.kind]
    update = optimizer.update

    @functools.wraps(update)
    def planted(rule, **given):
        return change(functools.partial(update, rule), given)

    with monkeypatch.context() as patch:
        patch.setattr(optimizer, "update", planted)
        return ir.to_proto(build_step(spec))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 30))]
)
@pytest.mark.parametrize("step", STEPS)
def test_no_planted_difference_is_missed(step, seed, monkeypatch):
    manifest = STEPS[step]

    def plant(update, given):
        rng = random.Random(f"{step} {seed}")
        holds = condition(rng, given, step != "packed")
        if rng.random() < 0.3:
            holds = holds & (given["weight_decay"] > 2)
        factor, result = rng.choice([0.5, 1.05]), update(**given)
        target = rng.choice(["g", *(key for key in result if "var" not in key)])
        if target == "g":  # what is added is no mere factor, which a rule may normalise away
            g = given["g"]
            return update(**given | {"g": where(holds, g - factor * given["p"], g)})
        return result | {target: where(holds, factor * result[target], result[target])}

    planted = changed(manifest, monkeypatch, plant)
    result = compare_steps(manifest, planted, seed, seconds=0)
    assert (result.verdict, result.tensor) == ("differs", "w"), result


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.slow
def test_a_rearranged_step_agrees_without_a_proof(step, monkeypatch):
    def rearranged(update, given):
        return update(**given | {"g": given["g"] * 0.3 + given["g"] * 0.7})

    manifest = STEPS[step] | {"parameters": {"w": {"shape": [130, 33], "dtype": "float32"}}}
    if "precision" in manifest:
        manifest["precision"] = {"moments": "8bit"}
    other = changed(manifest, monkeypatch, rearranged)
    assert compare_steps(manifest, other, seconds=0).verdict == "agrees"


def test_a_threshold_that_no_case_crosses_fails_the_check(monkeypatch):
    def behind_many_conditions(update, given):
        result, keys = update(**given), ("lr", "eps", "beta1", "beta2", "weight_decay")
        holds = functools.reduce(operator.and_, (abs(given[x] - 0.123) < 1e-9 for x in keys))
        return result | {"p": where(holds, 0, result["p"])}

    manifest = {"parameters": {"w": [4]}, "optimizer": "adamw"}
    other = changed(manifest, monkeypatch, behind_many_conditions)
    with pytest.raises(AssertionError, match="(?s)^undecided.*no case took the .* in B both ways"):
        assert_equivalent(manifest, other)


@pytest.mark.parametrize(("shape", "status"), [([8192, 512], 1), ([128, 8], 1), ([96, 32], 0)])
def test_a_cap_on_a_shapes_ratio_counts_just_where_it_acts(shape, status, tmp_path):
    for cap in (2, 1000):

        def rule(param, grad, lr, cap=cap):
            scale = custom.sqrt(custom.length(param, 0) / custom.length(param, 1))
            return {"param": param - lr * custom.minimum(scale, cap) * grad / custom.norm(grad, 1)}

        graph = custom.trace(lambda param, grad, lr: rule(param, grad, lr), matrix=True)
        onnx.save(graph, tmp_path / f"{cap}.onnx")
        manifest = {
            "parameters": {"w": shape},
            "optimizer": {"kind": "custom", "graph": f"{cap}.onnx"},
        }
        (tmp_path / f"{cap}.json").write_text(json.dumps(manifest))
    run_command("verify", tmp_path / "2.json", tmp_path / "1000.json", status=status)


MANY = {
    "parameters": {"a{1..20}": [3, 4], "b{1..20}": {"shape": [70, 64], "dtype": "bfloat16"}},
    "optimizer": "adamw",
    "groups": [{"match": "a1*", "kind": "muon"}, {"match": "b1*", "lr": 0.01}],
    "clip": {"norm": 1, "scope": "tensor"},
    "ema": {},
    "precision": {"moments": "8bit"},
    "running_state": {"r": [2]},
}


def with_one_tensor_wrong(model, tensor, rng):
    """Most of these faults leave a first step as it was, since its moments are 0."""
    graph = model.graph
    call = next(x for x in graph.node if f"next_param/{tensor}" in x.output)
    moment = next(x for x in call.input if x.startswith(("m/", "slot/velocity/")))
    place, neighbour = list(call.input).index(moment), f"{tensor[:-1]}{int(tensor[-1]) % 8 + 1}"
    fault = rng.choice(["negated", "crossed", "row", "function"])
    if fault == "negated":
        graph.node.insert(0, make_node("Neg", [moment], ["negated"]))
        call.input[place] = "negated"
    elif fault == "crossed":
        call.input[place] = moment.removesuffix(tensor) + neighbour
    elif fault == "row":
        graph.initializer.append(from_array(np.array(0), "first_row"))
        call.input[-1] = "first_row"
    else:
        function = model.functions.add()
        function.CopyFrom(next(x for x in model.functions if x.name == call.op_type))
        function.name = call.op_type = "odd"
        next(x for x in function.node if x.op_type == "Add").op_type = "Sub"
    return model


@pytest.mark.parametrize(("kind", "classes"), [("adamw", 1), ("muon", 5), ("adafactor", 5)])
def test_shapes_set_tensors_apart_only_where_the_rule_reads_them(kind, classes):
    program = compiled({"parameters": {f"w{n}": [n, 9] for n in range(2, 7)}, "optimizer": kind})
    assert len(alike_tensors(spec_of(program), Interface(program.model, ""))) == classes


@pytest.mark.parametrize("seed", range(12))
def test_the_structure_shows_every_tensor_that_is_unlike_its_kind(seed):
    program, rng = compiled(MANY), random.Random(seed)
    classes = alike_tensors(spec_of(program), Interface(program.model, ""))
    ends = {name for members in classes for name in (members[0], members[-1])}
    dtypes = {"a": {"shape": [3, 4]}, "b": MANY["parameters"]["b{1..20}"]}
    names = [p.name for p in spec_of(program).parameters if p.name in ends]
    sample = Interface(compiled(MANY | {"parameters": {x: dtypes[x[0]] for x in names}}).model, "")
    assert repeats(Interface(program.model, ""), sample, classes)
    tensor = rng.choice(["a", "b", "a1", "b1"]) + str(rng.randrange(3, 8))
    wrong = with_one_tensor_wrong(program.model, tensor, rng)
    assert not repeats(Interface(wrong, ""), sample, classes)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
@pytest.mark.slow
def test_one_wrong_tensor_of_600_in_a_folder_is_found(seed, tmp_path):
    program, rng = (
        compiled({"parameters": {"t{1..600}": [3]}, "optimizer": "adam"}),
        random.Random(seed),
    )
    program.save(tmp_path)
    tensor = f"t{rng.randrange(2, 59)}{rng.randrange(1, 9)}"
    onnx.save(with_one_tensor_wrong(program.model, tensor, rng), tmp_path / "step.onnx")
    check = check_step(tmp_path)
    assert (check.verdict, check.passes.tensor) == ("differs", tensor)


@pytest.mark.parametrize(
    "manifest",
    [
        {"parameters": {"w": [4]}, "optimizer": "sgd"},
        {"parameters": {"w": {"shape": [], "dtype": "float16"}}, "optimizer": "adamw"},
        STEPS["packed"],
        STEPS["packed matrix"],
    ],
    ids=["plain", "master", "packed", "packed matrix"],
)
@pytest.mark.parametrize("instead", [np.nan, np.inf, 0.0])
def test_a_step_that_spoils_an_infinite_weight_differs(manifest, instead, monkeypatch):
    def spoiled(update, given):
        new = update(**given)
        return new | {"p": where(is_finite(given["p"]), new["p"], instead)}

    program = compiled(manifest)
    graph = changed(manifest, monkeypatch, spoiled)
    result = compare_steps(program, graph)
    assert result.verdict == "differs" and "infinite weight" in str(result)
    assert np.isinf(result.counterexample.a)
    reverse = compare_steps(graph, program)
    assert reverse.passed == np.isnan(instead) and "infinite weight" in str(reverse)


def test_a_mended_nan_hides_no_difference_in_a_later_tensor(monkeypatch):
    manifest = {
        "parameters": {"mended": [4], "spoiled": [4]},
        "optimizer": "sgd",
        "groups": [{"match": "spoiled", "maximize": True}],
    }

    def spoiled(update, given):
        new, instead = update(**given), 0.0 if update.args[0]["maximize"] else np.nan
        return new | {"p": where(is_finite(given["p"]), new["p"], instead)}

    result = compare_steps(changed(manifest, monkeypatch, spoiled), compiled(manifest))
    assert (result.verdict, result.tensor) == ("differs", "spoiled")


def test_a_mended_nan_hides_no_difference_in_another_slot(monkeypatch):
    manifest = {"parameters": {"w": [4]}, "optimizer": "adamw"}

    def spoiled(update, given):
        new, is_plain = update(**given), is_finite(given["p"])
        return new | {"m": where(is_plain, new["m"], np.nan), "p": where(is_plain, new["p"], 0.0)}

    result = compare_steps(changed(manifest, monkeypatch, spoiled), compiled(manifest))
    assert (result.verdict, result.slot) == ("differs", "param")
