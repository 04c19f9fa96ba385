"""A user's rule can say whatever a built-in one can."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from examples.rules.dog import dog
from examples.rules.factored import factored
from optgraph import OptgraphError, custom
from tests.rules.custom_rules import saved
from tests.support import (
    assert_close,
    assert_identical,
    assert_same_update,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
SHAPES = {"wide": [5, 70], "conv": [67, 2, 3], "vector": [9], "scalar": [], "empty": [3, 0]}


def traced(rule, hyperparameters, matrix=False, **states):
    """An example's function through `custom.trace`, whose manifest lists the states again."""
    graph = custom.trace(rule.function.function, matrix=matrix, **states)
    return {"kind": "custom", "graph": graph, "hyperparameters": hyperparameters, **states}


TRACED_DOG = traced(
    dog, {"least": 0.1}, param_states=["start"], overall_states=["distance", "squares"]
)
TRACED_FACTORED = traced(
    factored, {"beta": 0.99}, matrix=True, row_states=["rows"], column_states=["columns"]
) | {"lr": 0.01}


def as_matrix(x):
    return x.reshape(len(x) if x.ndim else 1, -1 if x.size else 0).astype("float64")


class InNumpy:
    """`optgraph.custom`, for a rule that is given arrays."""

    sqrt, maximum, where = np.sqrt, np.maximum, np.where

    def total(x, axis=None):
        return x.sum(axis, keepdims=axis is not None)

    def mean(x, axis=None):
        return x.mean(axis, keepdims=axis is not None)

    def norm(x, axis=None):
        return np.sqrt(InNumpy.total(x * x, axis))

    def length(x, axis):
        return x.shape[axis]


EXPRESSIONS = [
    "g - c.mean(g, 1)",
    "g / c.norm(g, 0) + c.total(p, 1)",
    "c.total(c.total(g, 0), 1) * c.length(g, 0) / c.length(g, 1)",
    "c.mean(g, 1) @ c.mean(p, 0)",
    "g @ p.T @ g",
    "p @ (g.T @ g + 1)",
    "(g @ p.T).T @ g * c.mean(g @ g.T)",
    "(g.T * 2 + p.T).T / c.norm(g.T @ p, 0)",
    # Symmetric factors whose product is not symmetric.
    "(g @ g.T) @ (p @ p.T) @ g",
    "(g @ g.T + 1) @ (g @ g.T) @ p",
    "((g @ g.T) * (g @ g.T)) @ (g @ g.T) @ p",
    "(g @ g.T / c.norm(g, 1)).T @ p",
    "c.where(g > c.mean(g, 0), c.maximum(g, c.mean(p, 1)), 0)",
]


def results_of(expressions, backend, shapes, **more):
    """Each as a state of one rule."""
    names = [f"s{n}" for n in range(len(expressions))]
    source = "lambda param, grad: dict(zip(names, each(grad, param)), param=param)"
    each = eval(f"lambda g, p: [{', '.join(expressions)}]", {"c": custom})
    graph = custom.trace(eval(source, {"names": names, "each": each}), names, matrix=True)
    optimizer = {"kind": "custom", "graph": graph, "hidden_states": names, **more}
    program, state = bound({"parameters": shapes, "optimizer": optimizer}, backend)
    state.step(grads := random_grads(program, 0))
    found = {key: [np.asarray(state.slots[key][x]) for x in names] for key in shapes}
    return random_params(program), grads, found


def in_numpy(expression, g, p):
    g, p = as_matrix(g), as_matrix(p)
    return np.broadcast_to(eval(expression, {"c": InNumpy, "g": g, "p": p}), g.shape)


def test_sums_products_and_transposes_equal_numpys(backend):
    params, grads, found = results_of(EXPRESSIONS, backend, SHAPES)
    for name in (name for name, p in params.items() if p.size):
        for expression, x in zip(EXPRESSIONS, found[name], strict=True):
            expected = in_numpy(expression, grads[name], params[name]).reshape(x.shape)
            assert_close(x, expected, f"{expression} of {name}")


def test_in_a_batch_each_matrix_is_alone(backend):
    expressions = ["g / c.norm(g) * c.mean(p)", "g @ p.T @ g - c.mean(g, 0)"]
    params, grads, found = results_of(expressions, backend, {"w": [3, 4, 5]}, batch_axes=1)
    for expression, x in zip(expressions, found["w"], strict=True):
        pairs = zip(grads["w"], params["w"], strict=True)
        assert_close(x, np.stack([in_numpy(expression, *pair) for pair in pairs]), expression)


def test_states_of_rows_and_columns(backend):
    program, state = bound({"parameters": SHAPES, "optimizer": {"kind": factored}}, backend)
    p, rows, columns = as_matrix(random_params(program)["conv"]), 0, 0
    for step in range(3):
        state.step(grads := random_grads(program, step))
        g = as_matrix(grads["conv"])
        rows = 0.99 * rows + 0.01 * (g**2).mean(1, keepdims=True)
        columns = 0.99 * columns + 0.01 * (g**2).mean(0, keepdims=True)
        v = rows * columns / rows.mean() / (1 - 0.99 ** (step + 1))
        p = p - 0.01 * g / np.sqrt(v)
    start = random_params(program)["conv"]
    assert_same_update(state.params["conv"], p.reshape(start.shape), start, step + 1)
    assert_close(state.slots["conv"]["rows"], rows)
    assert_close(state.slots["conv"]["columns"], columns)


def test_a_sum_over_all_tensors_and_a_state_that_starts_as_the_parameter(backend):
    program, state = bound({"parameters": SHAPES, "optimizer": {"kind": dog}}, backend)

    def flat(tensors):
        return np.concatenate([np.ravel(tensors[name]) for name in SHAPES]).astype("float64")

    start = p = flat(random_params(program))
    distance, squares = 0, 0
    for step in range(6):
        state.step(grads := {n: x + 1 for n, x in random_grads(program, step).items()})
        distance = max(distance, np.linalg.norm(p - start), 0.1)
        squares += np.sum(flat(grads) ** 2)
        p = p - distance / np.sqrt(squares) * flat(grads)
    assert distance > 0.2
    assert_same_update(flat(state.params).astype("f"), p, start, step + 1)


def test_a_scalar_state_of_each_tensor(backend):
    def novograd(param, grad, v, lr):
        v = 0.5 * v + custom.mean(grad * grad)
        return {"param": param - lr * grad / custom.sqrt(v), "v": v}

    optimizer = {"kind": "custom", "graph": custom.trace(novograd, scalar_states=["v"]), "lr": 1}
    params = {"a": np.zeros(4, "f"), "b": np.zeros(2, "f")}
    manifest = {
        "parameters": {"a": [4], "b": [2]},
        "optimizer": optimizer | {"scalar_states": ["v"]},
    }
    state = compiled(manifest).bind(params, backend=backend)
    state.step({"a": np.full(4, 2, "f"), "b": np.full(2, 3, "f")})
    state.step({"a": np.full(4, 1, "f")})
    assert [float(np.asarray(state.slots[name]["v"])) for name in "ab"] == [3, 9]
    assert_close(params["a"], np.full(4, -1 - 3**-0.5))


@pytest.mark.parametrize("example", [TRACED_FACTORED, TRACED_DOG], ids=["factored", "dog"])
@pytest.mark.slow
def test_the_examples_resume_and_verify(example):
    optimizer = saved(example, "rule.onnx")
    manifest = {"parameters": SHAPES, "optimizer": optimizer, "clip": {"norm": 9}, "ema": {}}
    (program, state), (_, resumed) = bound(manifest), bound(manifest)
    train(program, state, range(3))
    state.save("record.safetensors")
    resumed.load("record.safetensors")
    for one in (state, resumed):
        train(program, one, range(3, 5))
    assert_identical(contents(resumed), contents(state))
    Path("m.json").write_text(json.dumps(manifest))
    assert json.loads(run_command("verify", "m.json", "--json"))["verdict"] == "agrees"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("g @ g", r"\[rows, columns\] cannot be multiplied by \[rows, columns\]"),
        ("g + g.T", "do not fit"),
        ("g @ g.T", "do not fit|has the shape"),
        ("c.total(g, 2)", "the axes 0 and 1"),
        ("g @ 2", "matri"),
        ("g * c.overall(g)", "overall takes a scalar"),
        ("g * c.overall(c.total(g @ g.T))", "must be of element-wise values"),
        ("g * c.overall(c.overall(c.total(g)))", "cannot depend on another"),
    ],
)
def test_what_cannot_be_lowered_is_named(expression, message):
    with pytest.raises(OptgraphError, match=message):
        results_of([expression], "tvm", {"w": [3, 3]})


def test_a_matrix_operator_that_cannot_be_lowered_is_named():
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        rule (float[R, C] param, float[R, C] grad) => (float[R, C] next_param) {
            [soft] next_param = Softmax(grad)
        }
    """)
    with pytest.raises(OptgraphError, match="'soft' \\(Softmax\\)"):
        compiled({"parameters": {"w": [3, 3]}, "optimizer": {"kind": "custom", "graph": graph}})


def test_a_manifest_must_keep_to_what_the_rule_says():
    manifest = {"parameters": {"a": [3], "b": [3]}, "optimizer": TRACED_DOG}
    with pytest.raises(OptgraphError, match="cannot differ in least"):
        compiled(manifest | {"groups": [{"match": "a", "hyperparameters": {"least": 1}}]})
    optimizer = TRACED_DOG | {"param_states": [], "hidden_states": ["start"]}
    with pytest.raises(OptgraphError, match="traced with 'start' in param_states"):
        compiled(manifest | {"optimizer": optimizer})


def test_products_in_16_bits_are_refused_by_name():
    manifest = {"parameters": {"w": [3, 4]}, "optimizer": {"kind": factored}}
    with pytest.raises(OptgraphError, match="`products: 16bit` cannot serve the custom rule"):
        compiled(manifest | {"precision": {"products": "16bit"}})
