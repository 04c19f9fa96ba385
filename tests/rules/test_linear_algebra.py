"""Decompositions, `when` and states of any shape, against NumPy on every back end."""

import functools
import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import optgraph
from optgraph import OptgraphError, custom
from optgraph.language.graphs import functions
from optgraph.language.linear_algebra import FUNCTIONS
from optgraph.runtime.backends import cpu
from tests.export.host import Host, export
from tests.rules.linear_rules import COLUMNS, ROWS, assorted
from tests.support import (
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
    train,
)

pytestmark = pytest.mark.slow_on_cuda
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


@pytest.mark.parametrize("is_silent", [False, True])
@pytest.mark.parametrize("fails_in", [("float32",), ("float32", "float64")])
def test_a_decomposition_that_fails_is_tried_in_float64_and_then_is_an_error(
    monkeypatch, fails_in, is_silent
):
    manifest = manifest_of(DECOMPOSE[True], {"w": [6, 6]}, "float32")
    grads, healthy = one_step(manifest, "tvm")

    def eigh(x, function=np.linalg.eigh):
        if x.dtype.name not in fails_in:
            return function(x)
        if is_silent:
            return x[:, 0] * np.nan, x * np.nan
        raise np.linalg.LinAlgError("did not converge")

    monkeypatch.setattr(np.linalg, "eigh", eigh)
    program = compiled(manifest)
    state = program.bind(random_params(program), backend="tvm")
    if "float64" in fails_in:
        saved = state.state_dict()
        with pytest.raises(OptgraphError, match="eigh failed for 'w', in float64 too"):
            state.step(grads)
        monkeypatch.undo()
        for use in (lambda: state.step(grads), state.state_dict):
            with pytest.raises(OptgraphError, match="an earlier step failed"):
                use()
        state.load_state_dict(saved)
    state.step(grads)
    found = contents(state)
    assert (found["slot/thin/w"] == healthy["slot/thin/w"]).all()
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

    place = f"test_linear_algebra.py:{body.__code__.co_firstlineno}: .*"
    with pytest.raises(OptgraphError, match=place + message):
        optgraph.compile(manifest_of(wrong, {"w": [3, 4]}))


def assert_follows_the_reference(manifest, backend, factor=10):
    """Over steps with micro-batches and absent gradients."""
    (program, state), (_, expected) = bound(manifest, backend), bound(manifest, "reference")
    for run in (state, expected):
        train(program, run, range(5))
    found, wanted = contents(state), contents(expected)
    for name in wanted:
        assert_close(found[name], wanted[name], name, factor=factor)


ASSORTED = manifest_of(assorted, {"wide": [5, 9], "square": [7, 7], "empty": [0, 4]}, "float32")


def test_states_of_every_shape_follow_the_reference(backend):
    assert_follows_the_reference(ASSORTED, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ({"tall": [70, 3, 2], "vector": [4], "scalar": [], "empty": [4, 0]}, {}),
        ({"tall": [3, 9, 4], "wide": [2, 4, 9], "empty": [0, 4, 4]}, {"batch_axes": 1}),
        ({"w": [14, 6]}, {"split_rows": [9, 4, 1]}),
    ],
    ids=["other shapes", "stacks", "pieces"],
)
def test_other_views_follow_the_reference(backend, shapes, settings):
    assert_follows_the_reference(manifest_of(assorted, shapes, **settings), backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [{}, {"moments": "bfloat16", "master": False}, {"moments": "8bit"}], ids=str
)
def test_only_states_of_the_weights_shape_are_narrowed(backend, precision):
    manifest = manifest_of(assorted, {"w": [48, 100]}, "bfloat16") | {"precision": precision}
    (program, state), (_, expected) = bound(manifest, backend), bound(manifest, "reference")
    for run in (state, expected):
        train(program, run, range(4))
    assert_close(state.params["w"], expected.params["w"])
    for word in ("basis", "turned", "size"):
        assert np.asarray(state.slots["w"][word]).dtype == np.float32
        assert_close(state.slots["w"][word], expected.slots["w"][word], word, factor=10)


def test_channels_last_is_stepped_as_a_contiguous_tensor_is():
    program = compiled(manifest_of(assorted, {"w": [4, 3, 2, 2]}, "float32"))
    plain = random_params(program)
    last = {"w": plain["w"].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)}
    states = [program.bind(params) for params in (plain, last)]
    for state in states:
        train(program, state, range(4))
    assert_identical(*map(contents, states))


@pytest.mark.usefixtures("in_scratch_folder")
def test_a_run_resumes_exactly_from_its_record_and_its_folder():
    program, state = bound(ASSORTED)
    train(program, state, range(3))
    state.save("record.safetensors")
    program.save("folder")
    resumed = optgraph.load("folder").bind(random_params(program, 1))
    resumed.load("record.safetensors")
    copied = program.bind(random_params(program, 2))
    copied.load_state_dict(pickle.loads(pickle.dumps(state.state_dict())))
    for run in (state, resumed, copied):
        train(program, run, range(3, 6))
    assert_identical(contents(resumed), contents(state))
    assert_identical(contents(copied), contents(state))
    stages = json.loads(run_command("inspect", "folder", "--json"))["library_stages"]
    assert stages == [{"name": "qr", "tensors": 2, "stages": 2}]
    assert "Library routine" in run_command("inspect", "folder")


@pytest.mark.usefixtures("in_scratch_folder")
@pytest.mark.parametrize("command", ["export", "embed"])
def test_a_host_without_linear_algebra_refuses_a_decomposition(command):
    Path("m.yaml").write_text("{parameters: {w: [4, 6]}, optimizer: soap}")
    output = run_command(command, "m.yaml", "-o", "out", "--cpu", "native", status=2)
    assert "has no linear algebra, which this step needs for 'eigh', 'qr'" in output


@pytest.mark.slow
@pytest.mark.usefixtures("in_scratch_folder")
def test_an_exported_library_has_identities_conditions_and_pieces():
    assorted.save("rule.onnx")
    manifest = manifest_of("custom", {"w": [5, 9], "qkv": [12, 9]}, "float32", decomposes=False)
    manifest["optimizer"]["graph"] = str(Path("rule.onnx").resolve())
    manifest["groups"] = [{"match": "qkv", "split_rows": 2}]
    export(manifest, "library", "--cpu", "native")
    program, state = bound(manifest)
    host = Host("library", random_params(program))
    for step in range(4):
        for run in (host, state):
            run.step(random_grads(program, step))
    assert_identical(host.params, dict(state.params))


@custom.rule
def flat_when(param, grad, step, m=custom.state(), seen=custom.state(()), lr=0.1):
    def counted():
        return grad, seen + custom.norm(grad)

    m, seen = custom.when(step % 2 == 1, counted, (m, seen))
    return {"param": param - lr * m / seen, "m": m, "seen": seen}


def test_when_serves_a_flat_rule_and_a_scalar_state(backend):
    program, state = bound(manifest_of(flat_when, {"w": [5]}), backend)
    wanted, seen = random_params(program)["w"], 0
    for step in range(4):
        state.step(grads := random_grads(program, step))
        if step % 2 == 0:
            m, seen = grads["w"], seen + np.linalg.norm(grads["w"])
        wanted = wanted - 0.1 * m / seen
    assert_close(state.params["w"], wanted)


@pytest.mark.slow
def test_a_traced_function_decomposes_tall_and_wide_tensors(backend):
    def projected(param, grad, step, lr):
        basis = custom.qr(grad)
        return {"param": param - custom.when(step > 0, lambda: basis @ basis.T @ param, lr * grad)}

    graph = custom.trace(projected, matrix=True)
    manifest = manifest_of("custom", {"tall": [9, 4], "wide": [4, 9]}, graph=graph)
    (program, state), grads = bound(manifest, backend), random_grads(compiled(manifest), 0)
    state.step(grads)
    for name, param in random_params(program).items():
        q, _ = np.linalg.qr(grads[name])
        np.testing.assert_allclose(state.params[name], param - q @ q.T @ param, atol=1e-13)


@custom.rule(matrix=True)
def late_transpose(
    param, grad, square=custom.state(COLUMNS), turned=custom.state(("columns", "rows")), lr=1.0
):
    x, gram = custom.tanh(grad), param @ param.T
    y = custom.tanh(gram @ param)
    for _ in range(3):
        y = custom.tanh(gram @ y)
    return {"param": param - lr * y, "square": x.T @ y, "turned": x.T}


@pytest.mark.slow
def test_a_transpose_that_is_stored_can_still_be_a_factor_later(backend):
    assert_follows_the_reference(manifest_of(late_transpose, {"w": [5, 9]}), backend, factor=1000)


def test_the_graph_is_standard_onnx():
    model = compiled(manifest_of(DECOMPOSE[True], SHAPES)).model
    assert len(functions.defined_in(model)) == 4
    onnx.checker.check_model(model, full_check=True)


def test_the_bodies_of_the_functions_never_change():
    """Saved rules and compiled folders hold them, and an edited one is not recognised."""
    bodies = repr([functions.outline(functions.definition(name)) for name in sorted(FUNCTIONS)])
    assert hashlib.sha256(bodies.encode()).hexdigest()[:16] == "8c10b41731fb6400"
