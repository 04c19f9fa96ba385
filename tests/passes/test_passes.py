"""Each pass on small graphs, where it should act and where it should not."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import optgraph_passes as passes


def is_tensor(name):
    return name.startswith("t")


def parse(signature, body, functions=""):
    header = '<ir_version: 10, opset_import: ["": 18, "ai.optgraph": 1]>'
    local = '<domain: "ai.optgraph", opset_import: ["": 18]>'
    text = f"{header} g {signature} {{ {body} }} {functions.replace('def ', local)}"
    return onnx.parser.parse_model(text)


def run(step, model):
    """The model after the pass, which must be valid and compute the same."""
    result = step(ir.from_proto(model))
    after = ir.to_proto(result.model)
    onnx.checker.check_model(after, full_check=True)
    rng = np.random.default_rng(0)
    feeds = {
        value.name: np.array(
            rng.random([d.dim_value for d in value.type.tensor_type.shape.dim]), "f"
        )
        for value in model.graph.input
    }
    outputs = (ReferenceEvaluator(m).run(None, feeds) for m in (model, after))
    for old, new in zip(*outputs, strict=True):
        np.testing.assert_array_equal(new, old)
    assert result.modified == (operators(after) != operators(model))
    return after


def operators(model):
    return [[node.op_type for node in body.node] for body in (model.graph, *model.functions)]


SCALAR = "(float x) => (float y)"


def test_constants_fold_in_graphs_and_functions():
    body = "a = Constant<value = float {2}>()  b = Sqrt(a)  y = Mul(x, b)"
    model = parse(SCALAR, "y = ai.optgraph.f(x)", f"def f (x) => (y) {{ {body} }}")
    assert operators(run(passes.FoldConstants(), model))[1] == ["Constant", "Constant", "Mul"]


@pytest.mark.parametrize(
    ("value", "node", "result"),
    [
        (1, "Mul(c, x)", "Identity"),
        (1, "Div(x, c)", "Identity"),
        (1, "Div(c, x)", "Div"),
        (0, "Mul(x, c)", "Mul"),
        (0, "Add(x, c)", "Add"),
    ],
)
def test_only_exact_identities_fold(value, node, result):
    model = parse(SCALAR, f"c = Constant<value = float {{{value}}}>()  y = {node}")
    assert operators(run(passes.FoldConstants(), model))[0][-1] == result


def test_a_default_is_not_a_constant():
    model = parse("(float x = {4}) => (float y)", "y = Sqrt(x)")
    assert operators(run(passes.FoldConstants(), model)) == [["Sqrt"]]


def test_common_subexpressions_merge_but_zeros_keep_their_sign():
    body = """
        p = Constant<value = float {0.0}>()  n = Constant<value = float {-0.0}>()
        a = Sqrt(x)  b = Sqrt(x)  c = Mul(a, p)  d = Mul(b, n)  e = Mul(b, p)  y = Sum(c, d, e)
    """
    after = run(passes.EliminateCommonSubexpressions(), parse(SCALAR, body))
    assert operators(after) == [["Constant", "Constant", "Sqrt", "Mul", "Mul", "Sum"]]


def test_equal_outputs_keep_their_nodes():
    model = parse("(float x) => (float y, float z)", "y = Neg(x)  z = Neg(x)")
    assert operators(run(passes.EliminateCommonSubexpressions(), model)) == [["Neg", "Neg"]]


def test_dead_code_goes_through_arguments():
    model = parse(
        "(float x, float unused) => (float y)",
        "a = Sin(unused)  b = Identity(x)  y = ai.optgraph.f(a, b)",
        "def f (p, q) => (r) { s = Neg(p)  r = Abs(q) }  def never (p) => (q) { q = Neg(p) }",
    )
    after = run(passes.EliminateDeadCode(), model)
    assert operators(after) == [["f"], ["Abs"]]
    assert len(after.graph.input) == 2


TWO = "(float[3] t1, float[2] t2, float[2] rates, float s) => (float[3] u1, float[2] u2)"
RATES = """
    i = Constant<value = int64 {1}>()  j = Constant<value = int64 {0}>()
    r1 = Gather(rates, i)  r2 = Gather(rates, j)
"""
SCALE = "def scale (x, r, s) => (y) { k = Sqrt(r)  l = Mul(k, s)  y = Mul(x, l) }"
CALLS = RATES + "u1 = ai.optgraph.scale(t1, r1, s)  u2 = ai.optgraph.scale(t2, r2, s)"


def test_fusion_makes_one_call_for_each_tensor_and_one_function():
    body = (
        RATES
        + """
        a1 = ai.optgraph.scale(t1, r1, s)  a2 = ai.optgraph.scale(t2, r2, s)
        u1 = Sub(t1, a1)  u2 = Sub(t2, a2)
    """
    )
    after = operators(run(passes.FuseTensorWork(is_tensor), parse(TWO, body, SCALE)))
    assert after[0][4:] == ["sweep", "sweep"]
    assert after[2:] == [["Sqrt", "Mul", "Mul", "Sub"]]


def test_fusion_leaves_what_feeds_a_reduction():
    body = "a = Neg(t)  n = ReduceSum<keepdims = 0>(a)  u = Div(a, n)"
    model = parse("(float[3] t) => (float[3] u)", body)
    assert operators(run(passes.FuseTensorWork(is_tensor), model)) == operators(model)


def test_a_sum_that_is_only_reported_joins_its_sweep():
    body = """k = Sqrt(s)  a = Neg(t)  u = ai.optgraph.scale(a, k, s)
        n = ReduceSum<keepdims = 0>(u)  r = Sqrt(n)"""
    model = parse("(float[3] t, float s) => (float[3] u, float r)", body, SCALE)
    after = operators(run(passes.step_pipeline(is_tensor), model))
    assert after[0] == ["scalars", "sweep", "scalars_2"]


def test_hoisting_leaves_only_the_work_for_each_element():
    after = run(passes.HoistScalars(is_tensor), parse(TWO, CALLS, SCALE))
    graph, function = operators(after)
    assert function == ["Gather", "Mul"]
    assert graph.count("Sqrt") == 1
    assert not passes.HoistScalars(is_tensor)(ir.from_proto(after)).modified


def test_a_parameter_with_no_axes_is_still_a_tensor():
    model = parse("(float t, float s) => (float u)", "u = ai.optgraph.scale(t, s, s)", SCALE)
    assert operators(run(passes.HoistScalars(is_tensor), model))[1] == ["Mul"]


def test_hoisting_leaves_scalars_from_different_places():
    model = parse(TWO, CALLS.replace("t2, r2", "t2, s"), SCALE)
    assert operators(run(passes.HoistScalars(is_tensor), model)) == operators(model)


def test_grouping_merges_functions_that_differ_only_in_names():
    model = parse(
        "(float t1, float t2, float t3) => (float u1, float u2, float u3)",
        "u1 = ai.optgraph.f(t1)  u2 = ai.optgraph.g(t2)  u3 = ai.optgraph.h(t3)",
        "def f (x) => (y) {y = Neg(x)}  def g (x) => (y) {y = Abs(x)}def h (a) => (b) {b = Neg(a)}",
    )
    assert operators(run(passes.GroupByKernel(), model))[0] == ["f", "f", "g"]


def test_outlining_puts_one_call_between_reductions_and_sweeps():
    body = "k = Sqrt(s)  n = ReduceSum<keepdims = 0>(t)  l = Div(k, n)  u = Mul(t, l)"
    model = parse("(float[3] t, float s) => (float[3] u)", body)
    after = operators(run(passes.OutlineScalars(is_tensor), model))
    assert after == [["ReduceSum", "scalars", "Mul"], ["Sqrt", "Div"]]


def test_outlining_makes_a_call_on_each_side_of_a_reduction():
    body = "k = Sqrt(s)  a = Mul(t, k)  n = ReduceSum<keepdims = 0>(a)  u = Neg(n)"
    model = parse("(float[3] t, float s) => (float u)", body)
    after = operators(run(passes.OutlineScalars(is_tensor), model))
    assert after == [["scalars", "Mul", "ReduceSum", "scalars_2"], ["Sqrt"], ["Neg"]]


def test_outlining_leaves_scalars_around_two_reductions_in_a_row():
    body = """k = Sqrt(s)  a = Mul(t, k)  n = ReduceSum<keepdims = 0>(a)  r = Neg(n)
        b = Mul(t, r)  m = ReduceSum<keepdims = 0>(b)  q = Neg(m)  u = Mul(t, q)"""
    model = parse("(float[3] t, float s) => (float[3] u)", body)
    assert operators(run(passes.OutlineScalars(is_tensor), model)) == operators(model)
