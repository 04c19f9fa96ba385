"""Decompositions, `when` and states of any shape, against NumPy on every back end."""

import functools
import pickle

import numpy as np
import pytest

import optgraph
from optgraph import OptgraphError, OptgraphWarning, custom
from optgraph.runtime.backends import cpu
from tests.support import assert_close, compiled, contents, random_grads, random_params

ROWS, COLUMNS = ("rows", "rows"), ("columns", "columns")
SHAPES = {"wide": [5, 9], "tall": [70, 2, 2], "square": [6, 6], "vector": [7], "scalar": []}


def decompose(
    param,
    grad,
    q=custom.state(),
    vectors=custom.state(ROWS),
    values=custom.state((1, "rows")),
    ordered=custom.state(),
    thin=custom.state(("columns", 3), start="identity"),
    lr=1.0,
):
    values, vectors = custom.eigh(grad @ grad.T)
    basis = custom.qr(grad)
    return {
        "param": param,
        "q": basis @ (basis.T @ grad),
        "vectors": vectors,
        "values": values,
        "ordered": custom.sort_columns(grad, custom.total(grad, axis=0)),
        "thin": custom.qr(thin + grad.T @ (grad @ thin)),
    }


DECOMPOSE = {x: custom.rule(decompose, matrix=x) for x in (True, "wide")}


def manifest_of(rule, shapes, dtype="float64", **settings):
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    return {"parameters": parameters, "optimizer": {"kind": rule, **settings}}


def one_step(manifest, backend, grads=None):
    program = compiled(manifest)
    state = program.bind(random_params(program), backend=backend)
    grads = grads or random_grads(program, 0)
    state.step(grads)
    return grads, contents(state)


def positive_q(x):
    q, r = np.linalg.qr(x)
    return np.pad(q * np.sign(np.diag(r)), [(0, 0), (0, x.shape[1] - q.shape[1])])


@pytest.mark.parametrize("matrix", [True, "wide"])
def test_decompositions_are_numpys(backend, matrix):
    grads, found = one_step(manifest_of(DECOMPOSE[matrix], SHAPES), backend)
    for name, grad in grads.items():
        g = grad.reshape(len(grad) if grad.ndim else 1, -1)
        is_transposed = matrix == "wide" and g.shape[0] > g.shape[1]

        def state(word, name=name, g=g, is_transposed=is_transposed):
            x = found[f"slot/{word}/{name}"]
            x = x.reshape(g.shape) if word in ("q", "ordered") else x
            return x.T if is_transposed else x

        x = g.T if is_transposed else g
        values, vectors = state("values"), state("vectors")
        assert_close(values[0], np.linalg.eigvalsh(x @ x.T), name)
        assert_close(vectors * values @ vectors.T, x @ x.T, name)
        assert_close(vectors.T @ vectors, np.eye(len(x)), name)
        assert (vectors.max(0) >= -vectors.min(0)).all()
        assert_close(state("q"), x, name)
        assert (state("ordered") == x[:, np.argsort(-x.sum(0))]).all()
        start = np.eye(x.shape[1], 3)
        assert_close(state("thin"), positive_q(start + x.T @ x @ start), name)


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_a_matrix_of_zeros_or_with_a_bad_entry_gives_the_identity(backend, bad):
    grad = np.full((4, 4), 0.0 if bad == 0 else 1.0)
    grad[1, 2] = bad
    _, found = one_step(manifest_of(DECOMPOSE[True], {"w": [4, 4]}), backend, {"w": grad})
    assert (found["slot/vectors/w"] == np.eye(4)).all()
    assert not found["slot/values/w"].any()
    assert (found["slot/thin/w"] == np.eye(4, 3)).all()


@pytest.mark.parametrize("scale", [1e-18, 1, 1e17])
def test_a_singular_matrix_of_any_size_gives_an_orthonormal_basis(backend, scale):
    grad = np.float32(scale * np.outer(np.arange(6), np.ones(6)))
    manifest = manifest_of(DECOMPOSE[True], {"w": [6, 6]}, "float32")
    _, found = one_step(manifest, backend, {"w": grad})
    for basis in (found["slot/vectors/w"], found["slot/thin/w"]):
        assert_close(basis.T @ basis, np.eye(basis.shape[1]))


def test_each_matrix_of_a_stack_is_decomposed_alone(backend):
    grads, found = one_step(manifest_of(DECOMPOSE[True], {"w": [3, 5, 9]}, batch_axes=1), backend)
    for number, g in enumerate(grads["w"]):
        _, alone = one_step(manifest_of(DECOMPOSE[True], {"w": [5, 9]}), "reference", {"w": g})
        for word in ("vectors", "values", "thin"):
            assert_close(found[f"slot/{word}/w"][number], alone[f"slot/{word}/w"], factor=10)


@custom.rule(matrix=True)
def now_and_then(
    param, grad, step, basis=custom.state(ROWS, start="identity"), lr=0.1, every=3, spike=20.0
):
    is_due = (step % every == 0) | (step == 7)
    basis = custom.when(is_due, lambda: custom.qr(basis + grad @ grad.T), basis)
    is_spike = custom.norm(grad) > spike
    direction = custom.when(is_spike, lambda: custom.eigh(grad @ grad.T)[1] @ grad, basis @ grad)
    return {"param": param - lr * direction, "basis": basis}


@pytest.fixture
def calls(monkeypatch):
    """The names of NumPy's decompositions, as they are called."""
    made = []

    def counted(function, x):
        made.append((function.__name__, len(x)))
        return function(x)

    for function in (np.linalg.qr, np.linalg.eigh):
        monkeypatch.setattr(np.linalg, function.__name__, functools.partial(counted, function))
    return made


def test_when_decomposes_only_what_is_due_and_one_shape_in_one_call(calls):
    program = compiled(manifest_of(now_and_then, {"a": [5, 9], "b": [5, 9], "c": [5, 11]}))
    states = {x: program.bind(random_params(program), backend=x) for x in ("tvm", "onnxruntime")}
    for step in range(1, 8):
        grads = random_grads(program, step)
        if step == 5:
            grads["a"] *= 10
        if step == 7:
            del grads["b"]
        calls.clear()
        for state in states.values():
            state.step(grads)
        wanted = {3: [("qr", 3)], 5: [("eigh", 1)], 6: [("qr", 3)], 7: [("qr", 2)]}
        assert calls == wanted.get(step, [])
    ours, theirs = map(contents, states.values())
    for name in ours:
        assert_close(ours[name], theirs[name], name, factor=10)


@custom.rule(matrix=True)
def rare_product(param, grad, step, lr=1.0):
    change = custom.when(step % 2 == 0, lambda: grad @ grad.T @ grad, grad)
    return {"param": param - lr * change}


def test_when_leaves_scratch_memory_untouched_on_other_steps(monkeypatch):
    made = []

    def allocate(*arguments, allocate=cpu.allocate):
        made.extend(allocate(*arguments))
        return made[-1:]

    monkeypatch.setattr(cpu, "allocate", allocate)
    program = compiled(manifest_of(rare_product, {"w": [5, 9]}))
    state = program.bind(random_params(program))
    (scratch,) = made
    for step in (1, 2, 3):
        scratch[:] = 255
        state.step(random_grads(program, step))
        assert (scratch == 255).all() == (step != 2)


@pytest.mark.parametrize("fails_in", [("float32",), ("float32", "float64")])
def test_a_decomposition_that_fails_is_tried_in_float64_and_then_gives_the_identity(
    monkeypatch, recwarn, fails_in
):
    manifest = manifest_of(DECOMPOSE[True], {"w": [6, 6]}, "float32")
    _, healthy = one_step(manifest, "tvm")

    def eigh(x, function=np.linalg.eigh):
        if x.dtype.name in fails_in:
            raise np.linalg.LinAlgError("did not converge")
        return function(x)

    monkeypatch.setattr(np.linalg, "eigh", eigh)
    _, found = one_step(manifest, "tvm")
    assert (found["slot/thin/w"] == healthy["slot/thin/w"]).all()
    if "float64" in fails_in:
        assert "eigh failed for 'w'" in str(recwarn.pop(OptgraphWarning).message)
        assert (found["slot/vectors/w"] == np.eye(6)).all()
    else:
        assert not recwarn
        assert_close(found["slot/vectors/w"], healthy["slot/vectors/w"], factor=10)


def test_a_saved_or_pickled_rule_keeps_its_decompositions(tmp_path):
    rule = DECOMPOSE["wide"]
    rule.save(tmp_path / "rule.onnx")
    _, wanted = one_step(manifest_of(rule, SHAPES), "tvm")
    saved = manifest_of("custom", SHAPES, graph=str(tmp_path / "rule.onnx"))
    for manifest in (saved, manifest_of(pickle.loads(pickle.dumps(rule)), SHAPES)):
        _, found = one_step(manifest, "tvm")
        assert all((found[name] == wanted[name]).all() for name in wanted)


@custom.rule(matrix="wide", longest_square="longest")
def one_sided(
    param, grad, a=custom.state(ROWS), b=custom.state(COLUMNS), lr=1.0, longest=custom.fixed(6)
):
    a = None if a is None else grad @ grad.T
    b = None if b is None else grad.T @ grad
    return {"param": param - lr * (grad if a is None else a @ grad), "a": a, "b": b}


def test_a_long_axis_has_no_square_state(backend):
    shapes = {"both": [6, 5], "short": [9, 4], "neither": [7, 8]}
    _, found = one_step(manifest_of(one_sided, shapes), backend)
    kept = {name: x.shape for name, x in found.items() if name.startswith("slot/")}
    assert kept == {"slot/a/both": (5, 5), "slot/b/both": (6, 6), "slot/a/short": (4, 4)}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g: custom.eigh(g)[1], r"eigh takes a square matrix.*\[rows, columns\]"),
        (lambda g: custom.sort_columns(g, custom.total(g, 1)), "a key for each column"),
        (lambda g: custom.when(g > 0, lambda: g, g), "use custom.where"),
        (lambda g: custom.when(custom.norm(g) > 0, g, g), "write `lambda"),
        (lambda g: custom.when(custom.norm(g) > 0, lambda: (g, g), g), "as many values"),
    ],
)
def test_a_mistake_is_named(body, message):
    @custom.rule(matrix=True)
    def wrong(param, grad, lr=1.0):
        return {"param": param - lr * body(grad)}

    with pytest.raises(OptgraphError, match=message):
        optgraph.compile(manifest_of(wrong, {"w": [3, 4]}))
