"""Two steps: what is told apart, and what is not."""

import itertools
import json
import math

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import pytest

from optgraph import OptgraphError
from optgraph.compiler.graph import step as step_graph
from optgraph.format import contract
from optgraph.language.symbolic import equal, sqrt, where
from optgraph.optimizers.adam import adam
from optgraph.testing import assert_equivalent
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.running.execution import onnxruntime_runner
from optgraph.verify.steps import compare_steps
from optgraph_passes import step_pipeline
from tests.strategies import for_covering_manifests, is_narrow
from tests.support import LEAN, ROOT, compiled, run_command, spec_of
from tools import mutate

BASE = {
    "parameters": {"a": [3, 4], "b": [4], "c": [4]},
    "optimizer": {"kind": "adamw"},
    "groups": [{"name": "plain", "match": "b", "weight_decay": 0}],
    "schedule": {"kind": "cosine", "warmup_steps": 500, "total_steps": 10_000},
    "clip": {"norm": 1},
    "ema": {},
    "running_state": {"r": [2]},
}


def changed(**sections):
    merged = {k: BASE[k] | v for k, v in sections.items() if k in ("optimizer", "parameters")}
    return BASE | sections | merged


def plain_graph(manifest):
    return step_graph.build_step(spec_of(compiled(manifest)))


def edited(manifest, old, new):
    text = onnx.printer.to_text(compiled(manifest).model)
    assert old in text
    return onnx.parser.parse_model(text.replace(old, new, 1))


@pytest.mark.parametrize("kind", ["adam", "adamw"])
@pytest.mark.slow
def test_conventions_are_told_apart_just_where_they_differ(kind):
    def manifest(name):
        decay = 0 if (name, kind) == ("optax", "adam") else 0.01
        optimizer = {"kind": kind, "convention": name, "eps": 1e-8, "weight_decay": decay}
        return {"parameters": {"w": [4]}, "optimizer": optimizer}

    alike = {
        "adam": [{"torch", "burn"}, {"onnxruntime", "transformers"}],
        "adamw": [{"torch", "burn", "optax"}, {"onnxruntime", "transformers"}],
    }
    for a, b in itertools.combinations(adam.conventions, 2):
        result = compare_steps(manifest(a), manifest(b))
        if any({a, b} <= same for same in alike[kind]):
            assert result.verdict == "proved", (a, b)
        else:
            assert result.verdict == "differs" and result.counterexample, (a, b)
            assert any(" in B; " in reason for reason in result.reasons), (a, b)


@pytest.mark.parametrize(
    ("sections", "tensor", "slot", "cause"),
    [
        ({"optimizer": {"eps_mode": "raw"}}, "a", "param", "eps is added before the bias corr"),
        ({"optimizer": {"amsgrad": True}}, "a", "param", "amsgrad keeps the maximum of v in B"),
        ({"optimizer": {"cautious": True}}, "a", "param", "decay is cautious in B"),
        ({"optimizer": {"decay": "after"}}, "a", "param", "comes after the update in B"),
        ({"optimizer": {"eps": 1.1e-8}}, "a", "param", "differs: eps is 1e-08 in A"),
        ({"groups": [BASE["groups"][0] | {"match": "[bc]"}]}, "c", "param", "'c' is in the group"),
        ({"schedule": BASE["schedule"] | {"kind": "linear"}}, "a", "param", "rate schedule"),
        ({"clip": {"norm": 1, "scope": "tensor"}}, "a", "m", "the clip differs"),
        ({"skip_nonfinite": False}, "a", "m", "only A has 'count/skipped'"),
        ({"ema": {"schedule": "debiased"}}, "a", "ema", "the EMA's"),
        ({"precision": {"ema": "float64"}}, "a", "ema", "float32 [3, 4] in A, and float64"),
        ({"parameters": {"c": [2, 2]}}, "c", "param", "float32 [2, 2] in B"),
    ],
)
def test_a_difference_is_placed_and_named(sections, tensor, slot, cause):
    result = compare_steps(BASE, changed(**sections))
    assert (result.verdict, result.tensor, result.slot) == ("differs", tensor, slot)
    assert cause in str(result)


@pytest.mark.parametrize(
    "sections",
    [
        {"optimizer": {"eps_mode": "raw"}},
        {"optimizer": {"cautious": True}},
        {"ema": {"schedule": "ratio"}},
        {"clip": {"norm": 1, "scope": "tensor"}},
    ],
)
def test_onnxruntime_reproduces_the_counterexample(sections):
    models = [compiled(manifest).model for manifest in (BASE, changed(**sections))]
    example = compare_steps(*models).counterexample
    assert not math.isclose(example.a, example.b, rel_tol=2e-6)
    for model, expected in zip(models, (example.a, example.b), strict=True):
        interface = Interface(model, "")
        feeds = {name: np.zeros(x.shape, x.dtype) for name, x in interface.inputs.items()}
        feeds |= {name: default.copy() for name, default in interface.defaults.items()}
        for key, value in example.inputs.items():
            name, _, entry = key.removesuffix("...").rstrip("]").partition("[")
            if key.endswith("..."):
                feeds[name].flat[1:] = value
            elif name.startswith("stat/"):
                feeds[name] = np.repeat(np.array(value, "f")[:, None], 2, axis=1)
            elif name != "replicas":
                feeds[name].flat[interface.entries(name).index(entry) if entry else 0] = value
        assert onnxruntime_runner(model, 1)(feeds)[example.output].flat[0] == pytest.approx(
            expected, 5e-7
        )


def test_names_order_and_inlining_do_not_count():
    model = ir.from_proto(onnx.inliner.inline_local_functions(compiled(BASE).model))
    nodes = list(model.graph)
    model.graph.remove(nodes)
    model.graph.extend(reversed(nodes))
    model.graph.sort()
    for number, node in enumerate(model.graph):
        node.name = ""
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = f"renamed{number}"
    assert_equivalent(BASE, ir.to_proto(model), require_proof=True)
    other = BASE | {"parameters": dict(reversed(BASE["parameters"].items()))}
    other["groups"] = [{"match": "b", "weight_decay": 0}]
    assert_equivalent(BASE, other, require_proof=True)


def textbook_adamw(rule, *, p, g, t, m, v, lr, beta1, beta2, eps, weight_decay):
    m = m + (1 - beta1) * (g - m)
    v = beta2 * v + (1 - beta2) * g**2
    u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)
    return {"p": p * (1 - lr * weight_decay) - lr * u, "m": m, "v": v}


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_the_textbooks_adamw_is_proved_equal(dtype, monkeypatch):
    manifest = changed(parameters={"a": {"shape": [3, 4], "dtype": dtype}})
    ours = compiled(manifest)
    monkeypatch.setattr(adam, "update", textbook_adamw)
    theirs = ir.to_proto(plain_graph(manifest))
    assert compare_steps(ours, theirs).verdict == compare_steps(theirs, ours).verdict == "proved"
    result = compare_steps(ours, theirs, seconds=0)
    assert result.verdict == "agrees" and "time limit" in str(result), str(result)


def test_a_difference_at_just_one_late_step_is_found(monkeypatch):
    def with_a_trap(rule, **given):
        result = textbook_adamw(rule, **given)
        return result | {
            "p": where(
                equal(given["t"], 777.5 * given["lr"].constant(1001.0) + 0.5), 0, result["p"]
            )
        }

    ours = compiled(BASE)
    monkeypatch.setattr(adam, "update", with_a_trap)
    result = compare_steps(ours, ir.to_proto(plain_graph(BASE)))
    assert result.verdict == "differs" and result.counterexample.inputs["count/steps[a]"] == 778_277


def test_rounding_to_16_bits_on_the_way_counts():
    detour = "h = Cast <to: int = 10> (grad)  g = Cast <to: int = 1> (h)  val_20 = Mul (scalar, g)"
    text = onnx.printer.to_text(compiled(BASE).model)
    (line,) = (line for line in text.splitlines() if line.endswith("= Mul (scalar, grad)"))
    result = compare_steps(BASE, edited(BASE, line, detour.replace("val_20", line.split()[1])))
    assert (result.verdict, result.slot) == ("differs", "m")
    assert "B has the Cast" in str(result)


@pytest.mark.parametrize(("back", "verdict"), [("Transpose", "undecided"), ("Reshape", "differs")])
@pytest.mark.slow
def test_a_graph_that_is_not_element_wise_is_run(back, verdict):
    model = compiled(BASE).model
    for node in model.graph.node:
        node.input[:] = ["moved" if name == "grad/a" else name for name in node.input]
    make = onnx.helper.make_node
    nodes = [
        make("Shape", ["grad/a"], ["shape"]),
        make("Transpose", ["grad/a"], ["turned"]),
        make(back, ["turned", "shape"][: 1 + (back == "Reshape")], ["moved"]),
    ]
    for place, node in enumerate(nodes):
        model.graph.node.insert(place, node)
    assert compare_steps(BASE, model).verdict == verdict
    assert compare_steps(model, model).verdict == "proved"


def with_nodes(manifest, name, *nodes):
    """What read the input `name` now reads the last node's result, and the first reads `x`."""
    model = compiled(manifest).model
    for node in model.graph.node:
        node.input[:] = ["y" if given == name else given for given in node.input]
    for place, text in enumerate(nodes):
        model.graph.node.insert(place, onnx.parser.parse_node(text.replace("(x", f'("{name}"')))
    return model


def test_a_large_graph_that_is_only_run_keeps_its_axes():
    manifest = {"parameters": {"w": [1500, 1500]}, "optimizer": "sgd"}
    nodes = ["a = Constant<value_ints = [0]>()", "m = ReduceMean(x, a)", "s = Shape(x)"]
    other = with_nodes(manifest, "grad/w", *nodes, "y = Expand(m, s)")
    assert compare_steps(manifest, other).verdict == "differs"


@pytest.mark.parametrize("name", ["hyper/grad_scale", "hyper/lr_factor", "hyper/clip_eps"])
def test_a_graph_that_is_only_run_has_each_hyperparameter_tried(name):
    default = Interface(compiled(BASE).model, "").defaults[name]
    fixed = f"c = Constant<value = double {{{default:.9f}}}>()"
    result = compare_steps(BASE, with_nodes(BASE, name, fixed, 'y = Einsum<equation = "...">(c)'))
    assert result.verdict == "differs" and "only run" in str(result)


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("m/a", ["n = Cast<to = 1>(x)", "y = Cast<to = 11>(n)"]),
        ("param/a", ["c = Constant<value_float = 50.0>()", "y = Min(x, c)"]),
        ("count/ema", ["c = Constant<value_int = 5000>()", "y = Min(x, c)"]),
    ],
)
def test_differences_far_from_the_usual_values(name, nodes):
    manifest = changed(precision={"moments": "float64"})
    assert compare_steps(manifest, with_nodes(manifest, name, *nodes)).verdict == "differs"


def test_what_cannot_be_checked_is_never_a_success():
    model = compiled(BASE).model
    model.graph.node[0].domain = "elsewhere"
    model.opset_import.add(domain="elsewhere", version=1)
    with pytest.raises(OptgraphError, match="could not be checked"):
        assert_equivalent(BASE, model)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"ai.optgraph.tensors"', '"other"', "lacks ai.optgraph.tensors"),
        ('contract": "1"', 'contract": "2"', "contract 2"),
        ("[1, 0, 1]", "[1, 0, 5]", "each tensor a group"),
        ('float[3,4] "next_m/a", ', "", "lacks the output 'next_m/a'"),
        ('float[4] "grad/b"', 'float[N] "grad/b"', "fixed shape"),
        ("double grad_norm", "double[1] grad_norm", "not valid ONNX|float64 scalar"),
        ('sum_of_squares ("grad/a")', 'sum_of_squares ("grad/a", "grad/b")', "not valid ONNX"),
        ("= Sqrt (", "= Sqrt (x, ", "not valid ONNX"),
    ],
)
def test_a_graph_outside_the_contract_is_refused(old, new, cause):
    with pytest.raises(OptgraphError, match=cause):
        compare_steps(BASE, edited(BASE, old, new))


# The pipeline would need to be told of the codecs' functions. test_command.py proves it with them.
@for_covering_manifests(lambda manifest: not is_narrow(manifest), every=2)
def test_each_pass_is_proved_to_keep_the_meaning(manifest):
    model = plain_graph(manifest)
    for one_pass in step_pipeline(contract.is_tensor).passes:
        before = ir.to_proto(model)
        model = one_pass(model).model
        assert_equivalent(before, ir.to_proto(model), require_proof=True)


def test_each_explained_mutant_still_exists():
    labels = {
        f"{step} {label}"
        for step, manifest in mutate.STEPS.items()
        for label, _ in mutate.variants(compiled(manifest).model, mutate.mutations)
    }
    assert not mutate.EXPLAINED.keys() - labels


@pytest.mark.slow
def test_mutants_are_caught_and_rewrites_are_not():
    counts, faults = mutate.run(sample=120)
    assert not faults
    assert counts["mutant", "differs"] >= 200 and counts["rewrite", "proved"] >= 70


@pytest.mark.parametrize("manifest", sorted(ROOT.glob("examples/*.yaml")), ids=lambda p: p.stem)
def test_the_examples_keep_their_golden_graphs(manifest):
    assert_equivalent(ROOT / f"examples/golden/{manifest.stem}.onnx", manifest, require_proof=True)


ROUNDED = changed(parameters={"a": {"shape": [30, 4], "dtype": "bfloat16"}}, precision=LEAN)


def with_rounding_edited(edit):
    model = compiled(ROUNDED).model
    for function in model.functions:
        for node in function.node:
            edit(node)
    return model


@pytest.mark.slow
def test_stochastic_rounding_is_understood(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(ROUNDED))
    assert "proved" in run_command("verify", tmp_path / "m.json")
    reordered = dict(reversed(ROUNDED["parameters"].items()))
    assert compare_steps(ROUNDED, ROUNDED | {"parameters": reordered}).verdict == "proved"
    seeded = compare_steps(ROUNDED, ROUNDED | {"precision": LEAN | {"seed": 1}})
    assert seeded.counterexample and "seed is 0 in A, and 1 in B" in str(seeded)
    inlined = onnx.inliner.inline_local_functions(compiled(ROUNDED).model)
    assert compare_steps(ROUNDED, inlined).verdict == "undecided"


def test_other_ways_to_round_differ_though_they_stay_within_the_last_place():
    def to_nearest(node):
        if node.op_type == "stochastic_bfloat16":
            cast = onnx.helper.make_node("Cast", node.input[:1], node.output, to=16)
            node.CopyFrom(cast)

    def towards_zero(node):
        if node.output == ["whole_gaps"]:
            node.input[0] = "gaps"

    def the_same_bits_at_each_step(node):
        if node.output == ["series_and_step"]:
            node.input[1] = "one"

    result = compare_steps(ROUNDED, with_rounding_edited(to_nearest))
    assert result.counterexample and "A rounds stochastically, and B to nearest" in result.reasons
    for edit in (towards_zero, the_same_bits_at_each_step):
        assert compare_steps(ROUNDED, with_rounding_edited(edit)).verdict == "differs"


def test_a_counterexample_shows_only_what_explains_it():
    adam = {"parameters": {"w": [4]}, "optimizer": {"kind": "adam"}, "clip": {"norm": 1}, "ema": {}}
    result = compare_steps(adam, adam | {"optimizer": {"kind": "adam", "eps_mode": "raw"}})
    shown = [line for line in str(result).splitlines() if " = " in line]
    assert 1 <= len(shown) <= 3 < 8 <= len(result.counterexample.inputs)
