"""Users' own rules."""

import functools
import itertools
import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError, custom
from optgraph.verify.steps import check_step, compare_steps
from tests.rules.custom_rules import RULES, saved
from tests.support import (
    HAS_A_CARD,
    assert_close,
    assert_identical,
    assert_same_update,
    assert_states_close,
    bound,
    compiled,
    contents,
    one_tensor,
    random_grads,
    random_params,
    train,
)

each_rule = pytest.mark.parametrize("name", RULES)


def composed(name):
    return {
        "parameters": {
            "a": [33_001],
            "b": {"shape": [7, 5], "dtype": "bfloat16"},
            "s": [],
            "e": [0],
        },
        "optimizer": RULES[name][0],
        "groups": [{"match": "b", "lr": 0.03}],
        "schedule": {"kind": "cosine", "total_steps": 20},
        "clip": {"norm": 30},
        "ema": {"decay": 0.5},
    }


@each_rule
def test_the_examples_agree_with_numpy(name, backend):
    optimizer, numpy_rule = RULES[name]
    program = compiled({"parameters": {"w": [11, 12]}, "optimizer": optimizer})
    state = program.bind({"w": np.asfortranarray(random_params(program)["w"])}, backend=backend)
    p, slots = state.params["w"].astype(float), {}
    for step in range(1, 8):
        state.step(grads := random_grads(program, step), loss=1 / step)
        p = numpy_rule(p, grads["w"].astype(float), slots, step, 1 / step)
    assert_same_update(state.params["w"], p, random_params(program)["w"], step)
    assert state.slots["w"].keys() == slots.keys()
    for slot, expected in slots.items():
        assert_close(state.slots["w"][slot], expected, slot)


@each_rule
@pytest.mark.slow_on_cuda
def test_they_compose_with_the_rest_and_resume_exactly(name, backend, tmp_path):
    (program, state), (_, expected) = (
        bound(composed(name), backend),
        bound(composed(name), "reference"),
    )
    for run in (state, expected):
        train(program, run, range(3))
        assert not run.step({"s": np.array(np.nan, "f")}, loss=1).applied
    state.save(tmp_path / "r")
    (resumed := program.bind(random_params(program, 9), backend=backend)).load(tmp_path / "r")
    for run in (state, expected, resumed):
        train(program, run, range(3, 6))
    assert_identical(contents(resumed), contents(state))
    if name != "lion":  # whose sign turns rounding into whole steps
        assert_states_close(contents(state), contents(expected))


@each_rule
@pytest.mark.slow
def test_verify_checks_them(name, tmp_path):
    manifest = composed(name) | {"optimizer": saved(RULES[name][0], tmp_path / "rule.onnx")}
    (tmp_path / "m.json").write_text(json.dumps(manifest))
    check = check_step(tmp_path / "m.json")
    assert [str(error) for error in check.errors if not error.passed] == []
    assert check.passes.verdict == "proved"


def from_function(rule, hyperparameters=None, **states):
    graph = custom.trace(rule, **states)
    return {"kind": "custom", "graph": graph, "hyperparameters": hyperparameters or {}, **states}


def test_verify_sees_a_changed_row():
    def rule(row):
        return lambda param, grad, h: {"param": param - h[row], "h": [grad, *h[:2]]}

    a, b = (
        {"parameters": {"w": [4]}, "optimizer": from_function(rule(n), memory_buffers={"h": 3})}
        for n in (1, 2)
    )
    assert "B has 'slot/h/w[2]' where A has 'slot/h/w[1]'" in str(compare_steps(a, b))


def test_hyperparameters_differ_by_group_and_change_at_run_time():
    optimizer = from_function(lambda param, t: {"param": param + t}, {"t": 1})
    groups = [{"name": "other", "match": "b", "hyperparameters": {"t": -5}}]
    program = compiled({"parameters": {"{a,b}": []}, "optimizer": optimizer, "groups": groups})
    state = program.bind(params := {name: np.zeros((), "f") for name in "ab"})
    state.step(random_grads(program, 0))
    state.groups["default"].t = 10
    state.step(random_grads(program, 0))
    assert params == {"a": 11, "b": -10}


def test_sums_may_depend_on_sums(backend):
    def standardise(grad):
        centred = grad - custom.mean(grad)
        return {"param": centred / custom.sqrt(custom.mean(centred * centred))}

    g = np.random.default_rng(0).random(70_001, "f")
    p, state = one_tensor(0 * g, backend, optimizer=from_function(standardise))
    state.step({"p": g})
    assert_close(p, (g - g.mean(dtype=float)) / g.std(dtype=float))


EXPRESSIONS = [
    "lr * (grad > 0) * grad + 2 * (grad > 0) - 1 - (grad < 1) + -(grad > 1)",
    "grad * (step == 1) + (grad != 0) * 2 * (step > 1) + (step > 1) + (step > 2)",
    "+grad + step % 2 + step // 2 + np.float32(0.5) * (param < grad)",
    "lib.where((lib.norm(param) > 0) & (lib.norm(grad) > 0), lib.norm(param) / lib.norm(grad), 1)",
    "lib.mean(grad > 0) + lib.total(grad > 0) * lr",
    "functools.reduce(lambda x, _: 0.5 * x + grad, range(600), param)",
    "1.5",
]
NUMPY = SimpleNamespace(where=np.where, norm=np.linalg.norm, mean=np.mean, total=np.sum)


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_traced_python_means_what_it_does_on_numbers(expression):
    rule = f"lambda param, grad, lr, step: {{'param': {expression}}}"
    traced = eval(rule, {"lib": custom, "np": np, "functools": functools})
    plain = eval(rule.replace("-(", "-1.0 * ("), {"lib": NUMPY, "np": np, "functools": functools})
    program, state = bound({"parameters": {"w": [19]}, "optimizer": from_function(traced)})
    for step in range(1, 4):
        g = random_grads(program, step)["w"]
        expected = plain(state.params["w"].astype(float), g.astype(float), 1e-3, step)["param"]
        state.step({"w": g})
        assert_close(state.params["w"], np.broadcast_to(expected, 19))


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid"])
def test_exponentials_are_within_3_ulp(name):
    x = np.concatenate(
        [np.linspace(-87, 88, 99_991), np.geomspace(1e-30, 9, 9999) * (-1) ** np.arange(9999)]
    )
    x = np.append(x, [0, np.nan, np.inf, -np.inf, 200, -200]).astype("f")
    p, state = one_tensor(
        x, "tvm", optimizer=from_function(lambda param: {"param": getattr(custom, name)(param)})
    )
    state.step({"p": x})
    with np.errstate(all="ignore"):
        exact = (
            1 / (1 + np.exp(-x.astype(float)))
            if name == "sigmoid"
            else getattr(np, name)(x.astype(float))
        )
        np.testing.assert_allclose(p, exact.astype("f"), rtol=3 * 2.0**-23, atol=0)


KERNELS = ["tvm", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_A_CARD]


def stepped_by(operator, x, y, backend):
    graph = from_text(f"next_param = {operator}")
    p, state = one_tensor(x.copy(), backend, optimizer=graph)
    state.step({"p": y})
    return p


def floats_of_every_kind():
    rng, edges = np.random.default_rng(0), [0, 0.5, 1, 2, 3, 1e-45, 2**24 + 2, np.inf, np.nan]
    x, y = np.array(list(itertools.product([*edges, *np.negative(edges)], repeat=2)), "f").T
    any_bits = rng.integers(2**32, size=(2, 5000), dtype=np.uint32).view("f")
    usual = rng.normal(0, [[9], [3]], (2, 5001)).astype("f")
    near_one = [rng.normal(1, 1e-6, 500), rng.normal(0, 1e7, 500)]
    turns = [np.pi * rng.integers(2**20, size=500), rng.integers(-9, 9, 500)]
    with np.errstate(invalid="ignore"):
        return np.hstack([[x, y], any_bits, usual, abs(usual), near_one, turns]).astype("f")


@pytest.mark.parametrize("backend", KERNELS, indirect=True)
@pytest.mark.parametrize("operator", ["Log(param)", "Sin(param)", "Pow(param, grad)"])
def test_logarithms_powers_and_sines_are_nearly_always_the_nearest_float(operator, backend):
    x, y = floats_of_every_kind()
    function = {"L": np.log, "S": np.sin, "P": functools.partial(np.power, x.astype(float))}
    with np.errstate(all="ignore"):
        exact = function[operator[0]]((y if "grad" in operator else x).astype(float)).astype("f")
    found = stepped_by(operator, x, y, backend)
    np.testing.assert_allclose(found, exact, rtol=2.0**-23, atol=2.0**-149)
    numbers = ~np.isnan(exact)
    assert np.mean(found.view("i")[numbers] != exact.view("i")[numbers]) < 1e-3
    np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(exact)[numbers])


def from_text(body, inputs="", outputs="", **settings):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        rule (float[N] param, float[N] grad{inputs}) => (float[N] next_param{outputs})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64 three = {{3}},
         float half = {{0.5}}, float[2, 2] w = {{1, 2, 3, 4}}, float[2] b = {{1, -1}}> {{ {body} }}
    """)
    return {"kind": "custom", "graph": model, **settings}


BODIES = [
    "a = Abs(grad)  l = Log(a)  c = Cos(l)  s = Softplus(c)  next_param = Clip(s, half)",
    "a = LeakyRelu<alpha = 0.25>(grad)  c = Ceil(a)  r = Relu(param)  next_param = Mean(a, c, r)",
    "a = Less(grad, param)  f = Cast<to = 1>(a)  next_param = Where(a, f, half)",
    "n = Size(grad)  f = Cast<to = 1>(n)  l = ReduceL2(grad)  next_param = Mean(grad, l, f)",
    "s = Shape(grad)  z = ConstantOfShape(s)  d = MatMul(grad, param)  next_param = Add(z, d)",
    """p = Unsqueeze(param, last)  g = Unsqueeze(grad, last)  x = Concat<axis = -1>(p, g)
       y = Gemm<transB = 1, alpha = 0.5>(x, w, b)  u, v = Split<axis = 1, num_outputs = 2>(y)
       m = Max(u, v)  t = Transpose(m)  next_param = Reshape(t, last)""",
    """s = Mod(step, three)  p = Unsqueeze(param, zero)  g = Unsqueeze(grad, zero)
       x = Concat<axis = 0>(p, g, p)  r = Gather(x, s)  next_param = Add(r, half)""",
    """c = Less(grad, half)  s = Where(c, one, last)  f = CastLike(s, grad)
       t = CastLike(step, grad)  u = CastLike(three, grad)
        q = Div(t, u)  r = Sqrt(q)  next_param = Mul(r, f)""",
    "t = Cast<to = 1>(three)  g = Mul(grad, t)  i = CastLike(g, step)  next_param = CastLike(i, g)",
    """s = Shape(grad)  o = ConstantOfShape<value = float[1] {2}>(s)  n = ReduceSum(o)
       e = Expand(half, s)  l = ReduceL2(e)  m = ReduceMean(e)  next_param = Sum(grad, n, l, m)""",
    """n = Size(grad)  q = Div(n, three)  r = Mod(n, three)  p = Pow(step, three)  h = Div(p, three)
       c = Less(grad, half)  i = Cast<to = 7>(c)  k = ReduceSum(i)  d = Div(k, three)
       a = Add(q, r)  e = Add(h, d)  s = Add(a, e)
       f = Cast<to = 1>(s)  next_param = Add(grad, f)""",
    "k = Constant<value_float = 20.0>()  g = Mul(grad, k)  s = Softplus(g)  next_param = Log(s)",
    "a = ReduceL2(grad)  s = Mul(grad, grad)  m = ReduceMean(s)  next_param = Mean(a, m, param)",
]


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_operators_mean_what_they_do_in_onnxruntime(body):
    optimizer = from_text(body, ", int64 step")
    session = onnxruntime.InferenceSession(optimizer["graph"].SerializeToString())
    program, state = bound({"parameters": {"w": [37]}, "optimizer": optimizer})
    for step in range(1, 4):
        feeds = {
            "param": state.params["w"],
            "grad": random_grads(program, step)["w"],
            "step": np.array(step),
        }
        (expected,) = session.run(None, feeds)
        state.step({"w": feeds["grad"]})
        assert_close(state.params["w"], expected)


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (from_text("[bad] next_param = Erf(grad)"), r"node 'bad' \(Erf\): this operator cannot be"),
        (from_text("[bad] next_param = CumSum(grad, three)"), r"'bad' \(CumSum\)"),
        (from_text("[bad] m = ReduceMax(grad)  next_param = Sub(param, m)"), "'bad'.*only sums"),
        (from_text("[bad] next_param = Slice(grad, zero, one)"), "'bad'.*not a tensor's elements"),
        (from_text("[bad] next_param = Add(grad, b)"), "'bad'.*shapes do not fit"),
        (
            from_text("u = Unsqueeze(grad, last)  [bad] next_param = Add(u, param)"),
            "'bad'.*different elements",
        ),
        (from_text("next_param = Unsqueeze(grad, zero)"), r"'next_param' has the shape \[1, N\]"),
        (from_text("next_param = Neg(nothing)"), "not valid ONNX"),
        (from_text("next_param = Neg(grad)", hidden_states="m"), "lacks the output 'next_m'"),
        (
            from_text("next_param = Neg(grad)", ", float bta", hyperparameters={"beta": 1}),
            "mean 'beta'",
        ),
        (from_text("next_param = Neg(grad)", hyperparameters={"ema": 1}), "'ema' is taken"),
        (from_text("next_param = Neg(grad)", eps=1), "eps: is not among"),
        (
            from_text(
                "next_param = Neg(grad)  next_h = Neg(h)",
                ", float[3, N] h",
                ", float[3, N] next_h",
                memory_buffers={"h": 2},
            ),
            r"'h' should have the shape \[2, N\]",
        ),
        ({"kind": "custom", "graph": "nowhere.onnx"}, "cannot read"),
        ({"kind": "adam", "hidden_states": ["m"]}, "setting of a custom rule"),
    ],
)
def test_mistakes_are_compile_time_errors(optimizer, cause):
    with pytest.raises(OptgraphError, match=cause):
        compiled({"parameters": {"w": [5]}, "optimizer": optimizer})


def test_a_rule_that_reads_the_loss_needs_a_finite_one():
    program, state = bound(composed("lstm"))
    with pytest.raises(OptgraphError, match="loss="):
        state.step(random_grads(program, 0))
    assert not state.step(random_grads(program, 0), loss=np.nan).applied


@pytest.mark.parametrize("name", ["lstm", "lamb"])
def test_in_pytorch(name):
    (optimizer, numpy_rule), model = RULES[name], torch.nn.Linear(3, 4, bias=False)
    ours, p, slots = (
        optgraph.torch.Optimizer(model, {"optimizer": optimizer}),
        model.weight.detach().double().numpy(),
        {},
    )

    def closure():
        ours.zero_grad()
        (loss := model(torch.randn(5, 3)).square().mean()).backward()
        return loss

    for step in range(1, 5):
        loss = ours.step(closure).item()
        ours.load_state_dict(ours.state_dict())
        p = numpy_rule(p, model.weight.grad.double().numpy(), slots, step, loss)
    assert_close(model.weight.detach(), p)
