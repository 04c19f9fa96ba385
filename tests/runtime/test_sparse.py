"""Gradients that name rows, on every back end. tests/torch_optimizer compares them with torch."""

import signal

import numpy as np
import onnx
import onnxruntime
import pytest

import optgraph
from optgraph import OptgraphError, Rows, custom
from optgraph.runtime.records.summary import summarize_record
from optgraph.runtime.state.sparse import SparseGradients
from tests.cuda.mirror import uploads
from tests.support import (
    HAS_A_CARD,
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    normal,
    random_params,
    spec_of,
)

# `bias` has rows of one number, and `table` rows that are no whole number of vectors.
SHAPES = {"table": [2000, 37], "head": [5, 3], "bias": [300]}


def manifest(sparse=("table", "bias"), shapes=SHAPES, dtype="float32", **sections):
    parameters = {n: {"shape": x, "dtype": dtype, "sparse": n in sparse} for n, x in shapes.items()}
    return {"parameters": parameters, "optimizer": {"kind": "adamw", "lr": 0.01}} | sections


GUARDED = manifest(clip={"norm": 1}, ema={"decay": 0.9, "update_every": 2}, norms=True)
UNDECLARED = GUARDED | {"parameters": SHAPES}
PACKED = manifest(
    ["table"],
    {"table": [90, 2, 64], "head": [7]},
    "bfloat16",
    precision={"moments": "8bit", "master": "split8"},
)


def gradients(program, seed, tables=("table", "bias"), count=120):
    """Rows with many repeats for the tables, and dense gradients for the others."""
    rng, grads = np.random.default_rng(seed), {}
    for p in spec_of(program).parameters:
        if p.name in tables:
            indices = rng.zipf(1.2, count) % p.shape[0]
            grads[p.name] = Rows(indices, normal(rng, (count, *p.shape[1:]), p.grad_dtype))
        else:
            grads[p.name] = normal(rng, p.shape, p.grad_dtype)
    return grads


def densified(rows, shape):
    dense = np.zeros(shape, np.float32)
    np.add.at(dense, rows.indices, rows.values.astype(np.float32))
    return dense


def run(program, state, steps):
    """With a micro-batch, an absent table and an empty gradient now and then."""
    reports = []
    for step in steps:
        if step % 4 == 1:
            state.accumulate(gradients(program, 100 + step, count=300))
        grads = gradients(program, step, count=0 if step % 4 == 3 else 120)
        if step % 4 == 2:
            del grads["table"]
        reports.append(state.step(grads))
    return reports


def assert_like_reference(description, backend, steps=6):
    (program, state), (_, reference) = bound(description, backend), bound(description, "reference")
    reports = [run(program, x, range(steps)) for x in (state, reference)]
    expected = contents(reference)
    for name, actual in contents(state).items():
        assert_close(actual, expected[name], name)
    return reports


def test_every_back_end_agrees_with_the_reference_under_one_clip_and_average(backend):
    for actual, expected in zip(*assert_like_reference(GUARDED, backend), strict=True):
        assert actual.grad_norm == pytest.approx(expected.grad_norm, 1e-6)
        assert actual.norms.keys() == expected.norms.keys()
        for name, norms in actual.norms.items():
            for key in ("grad", "update", "param"):
                assert getattr(norms, key) == pytest.approx(
                    getattr(expected.norms[name], key), 1e-4
                )


def test_named_rows_get_the_dense_steps_bits_and_the_others_keep_theirs(backend):
    program, state = bound(manifest(), backend)
    dense = compiled(manifest(sparse=())).bind(random_params(program), backend=backend)
    for step in range(3):
        before, grads = contents(state), gradients(program, step)
        dense.load_state_dict(state.state_dict())
        state.step(grads)
        dense.step(grads | {n: densified(grads[n], SHAPES[n]) for n in ("table", "bias")})
        after, expected = contents(state), contents(dense)
        for name in (f"{slot}/{x}" for slot in ("param", "m", "v") for x in ("table", "bias")):
            is_named = np.isin(np.arange(len(after[name])), grads[name.split("/")[1]].indices)
            assert np.array_equal(after[name][is_named], expected[name][is_named]), name
            assert np.array_equal(after[name][~is_named], before[name][~is_named]), name


@pytest.mark.slow_on_cuda
def test_packed_state_of_the_named_rows_is_the_dense_steps(backend):
    program, state = bound(PACKED, backend)
    undeclared = PACKED | manifest([], {"table": [90, 2, 64], "head": [7]}, "bfloat16")
    dense = compiled(undeclared).bind(random_params(program), backend=backend)
    rng = np.random.default_rng(0)
    for _ in range(3):
        before, indices = contents(state), rng.permutation(90)[:40]
        rows = Rows(indices, normal(rng, (40, 2, 64), "bfloat16"))
        dense.load_state_dict(state.state_dict())
        state.step({"table": rows})
        dense.step({"table": densified(rows, (90, 2, 64)).astype(rows.values.dtype)})
        is_named, expected = np.isin(np.arange(90), indices), contents(dense)
        own = {name: x for name, x in contents(state).items() if name.endswith("/table")}
        assert {"int8", "int32"} <= {x.dtype.name for x in own.values()}
        for name, after in own.items():
            after, wanted, old = (x.reshape(90, -1) for x in (after, expected[name], before[name]))
            assert after[is_named].tobytes() == wanted[is_named].tobytes(), name
            assert after[~is_named].tobytes() == old[~is_named].tobytes(), name


@custom.rule
def anchored(param, grad, anchor=custom.state(start="param"), size=custom.state(start=2), lr=0.1):
    size = size + grad * grad
    return {"param": param - lr * (grad / size + param - anchor), "anchor": anchor, "size": size}


def test_a_row_that_is_first_named_late_finds_its_states_started(backend):
    program = compiled(manifest(["table"], {"table": [4, 1]}) | {"optimizer": {"kind": anchored}})
    table = np.float32([[1], [2], [3], [4]])
    state = program.bind({"table": table}, backend=backend)
    state.step({"table": Rows([0], np.float32([[1]]))})
    state.step({"table": Rows([2], np.float32([[2]]))})
    assert_close(table.ravel(), [1 - 0.1 / 3, 2, 3 - 0.1 * 2 / 6, 4])
    assert_close(np.ravel(state.slots["table"]["size"]), [3, 2, 6, 2])


@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "sgd", "momentum": 0.9, "dampening": 0.1},
        pytest.param({"kind": "adagrad", "initial_accumulator_value": 0.5}, marks=pytest.mark.slow),
        pytest.param({"kind": "schedule_free_adamw"}, marks=pytest.mark.slow),
        pytest.param({"kind": "nadam"}, marks=pytest.mark.slow),
    ],
    ids=lambda x: x["kind"],
)
def test_rules_with_ways_of_their_own_agree_with_the_reference(backend, optimizer):
    assert_like_reference(manifest() | {"optimizer": optimizer}, backend)


def test_the_bits_depend_on_no_count_of_threads():
    large = GUARDED | {"parameters": manifest(shapes=SHAPES | {"table": [40000, 37]})["parameters"]}
    program, results = compiled(large), []
    for threads in (1, 2, 5):
        state = program.bind(random_params(program), threads=threads)
        reports = [state.step(gradients(program, step, count=9000)) for step in range(3)]
        results.append((contents(state), [(x.grad_norm, dict(x.norms)) for x in reports]))
    for arrays, norms in results[1:]:
        assert_identical(arrays, results[0][0])
        assert norms == results[0][1]


def test_plain_onnxruntime_sums_repeated_rows_as_the_kernels_do():
    program, state = bound(manifest())
    onnx.checker.check_model(program.model, full_check=True)
    grads = gradients(program, 0)
    feeds = {n: x for n, x in contents(state).items() if not n.startswith("hyper/")}
    feeds["grad/head"] = grads["head"]
    for name in ("table", "bias"):
        feeds |= {f"indices/{name}": grads[name].indices, f"values/{name}": grads[name].values}
    session = onnxruntime.InferenceSession(program.model.SerializeToString())
    outputs = dict(
        zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True)
    )
    state.step(grads)
    for name, array in contents(state).items():
        if not name.startswith("hyper/"):
            assert_close(array, outputs[f"next_{name}"], name)
    assert np.array_equal(contents(state)["m/table"], outputs["next_m/table"])


def test_an_undeclared_tensor_takes_rows_and_then_dense_gradients_again(backend):
    (program, state), (_, declared) = bound(UNDECLARED, backend), bound(GUARDED, backend)
    for one in (state, declared):
        run(program, one, range(3))
    assert_identical(contents(state), contents(declared))

    _, fresh = bound(UNDECLARED, backend)
    fresh.load_state_dict(state.state_dict())
    for one in (state, fresh):
        one.step(gradients(program, 7, tables=()))
    assert_identical(contents(state), contents(fresh))


@pytest.mark.parametrize("description", [GUARDED, UNDECLARED], ids=["declared", "undeclared"])
@pytest.mark.parametrize("order", [1, -1], ids=["dense first", "rows first"])
def test_a_dense_micro_batch_names_every_row(backend, description, order):
    (program, state), (_, dense) = bound(description, backend), bound(UNDECLARED, backend)
    sparse = gradients(program, 0)
    first, last = [gradients(program, 1, tables=()), sparse][::order]
    state.accumulate(first)
    state.step(last)
    dense.accumulate(gradients(program, 1, tables=()))
    dense.step(sparse | {n: densified(sparse[n], SHAPES[n]) for n in ("table", "bias")})
    for name, array in contents(state).items():
        assert_close(array, contents(dense)[name], name)


@pytest.mark.parametrize("loaded_by", [GUARDED, UNDECLARED], ids=["declared", "undeclared"])
@pytest.mark.parametrize("tables", [("table", "bias"), ("bias",)], ids=["rows", "dense"])
def test_a_record_holds_the_micro_batches_so_far(backend, tmp_path, loaded_by, tables):
    (program, state), (_, resumed) = bound(loaded_by, backend), bound(loaded_by, backend)
    _, saver = bound(UNDECLARED, backend)
    for one in (state, saver):
        one.accumulate(gradients(program, 1, tables))
    saver.save(tmp_path / "record")
    resumed.accumulate(gradients(program, 9))
    resumed.load(tmp_path / "record")
    for one in (state, resumed):
        one.step(gradients(program, 2, tables))
    assert_identical(contents(state), contents(resumed))


def test_a_records_summary_counts_the_pending_rows(tmp_path):
    _, state = bound(GUARDED)
    state.accumulate({"table": Rows([3, 5, 3], np.ones((3, 37), np.float32))})
    state.save(tmp_path / "record")
    assert summarize_record(tmp_path / "record")["bytes"]["grad"] == 2 * (8 + 37 * 4)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_an_interrupt_while_the_sums_move_keeps_the_micro_batches_so_far(monkeypatch):
    (program, state), (_, untouched) = bound(GUARDED), bound(GUARDED)
    for one in (state, untouched):
        one.accumulate(gradients(program, 0, count=5))
    old_sums = state._state.gradients.sparse.pending()[0].values
    publish = SparseGradients._publish

    def interrupted(self):
        signal.raise_signal(signal.SIGINT)
        publish(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SparseGradients, "_publish", interrupted)
        state.accumulate(gradients(program, 1))
    old_sums[...] = np.nan  # As if the freed memory had found another use.
    assert state.step() == untouched.step()
    assert_identical(contents(state), contents(untouched))


def test_a_record_with_a_row_out_of_range_is_refused():
    program, state = bound(GUARDED)
    state.accumulate(gradients(program, 1))
    saved = state.state_dict()
    saved["indices/table"][0] = 2000
    with pytest.raises(OptgraphError, match="pending gradient of 'table' has 2000"):
        state.load_state_dict(saved)
    assert state.step().applied


@pytest.mark.parametrize("sections", [{}, {"clip": "adagc", "norms": True}], ids=["plain", "sums"])
@pytest.mark.parametrize(
    "is_on_card", [False, *[pytest.param(True, marks=pytest.mark.gpu)] * HAS_A_CARD]
)
def test_a_step_in_parts_has_a_whole_steps_bits_though_it_meets_tables_late(is_on_card, sections):
    program, place = compiled(manifest(sparse=(), **sections)), uploads if is_on_card else dict
    state, whole = (program.bind(place(random_params(program))) for _ in range(2))
    for step in range(2):
        grads = place(gradients(program, step))
        expected = whole.step(grads)
        with state.stepping() as parts:
            for name in ("head", "table", "bias"):
                parts.apply({name: grads[name]})
            with pytest.raises(OptgraphError, match="'head' stepped already"):
                parts.apply(place({"head": Rows([0], np.ones((1, 3), np.float32))}))
        assert (parts.report.grad_norm, parts.report.norms) == (expected.grad_norm, expected.norms)
    assert_identical(contents(state), contents(whole))


def test_a_row_that_is_not_finite_skips_the_dense_tensors_too(backend):
    program, state = bound(GUARDED, backend)
    before, grads = contents(state), gradients(program, 0)
    grads["table"].values[5, 5] = np.nan
    assert not state.step(grads).applied
    before["count/skipped"] += 1
    assert_identical(contents(state), before)


def test_rows_may_come_in_any_shape_type_and_layout(backend):
    (_, state), (_, plain) = bound(manifest(), backend), bound(manifest(), backend)
    indices = np.array([[7, 3, 7], [0, 1999, 3]], np.uint16)
    values = normal(np.random.default_rng(0), (37, 3, 2)).T
    state.step({"table": Rows(indices, values), "bias": Rows([], np.zeros(0, np.float32))})
    flat = Rows(indices.ravel().tolist(), values.reshape(6, 37))
    plain.step({"table": flat, "bias": Rows(np.zeros(0, int), np.zeros(0, np.float32))})
    assert_identical(contents(state), contents(plain))


def test_tied_names_add_their_rows_unless_they_give_the_same_ones():
    tied = manifest(["table"], {"table": [2000, 37]})
    tied["parameters"]["again"] = {"tied_to": "table"}
    (program, state), (_, plain) = bound(tied), bound(tied)
    a, b = (gradients(program, seed)["table"] for seed in (0, 1))
    state.step({"table": a, "again": b})
    state.step({"table": a, "again": a})
    plain.step({"table": Rows(np.r_[a.indices, b.indices], np.r_[a.values, b.values])})
    plain.step({"table": a})
    assert_identical(contents(state), contents(plain))


ROW = np.ones((1, 37), np.float32)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            Rows([2000], ROW),
            "indices in the gradient of 'table' has 2000, but the tensor has 2,000",
        ),
        (Rows([-1], ROW), "has -1, but"),
        (Rows(np.uint64([2**63 + 1]), ROW), f"has {2**63 + 1}, but"),
        (Rows([1.0], ROW), "has the dtype float64, expected whole numbers"),
        (Rows([True], ROW), "has the dtype bool"),
        (Rows([[1], []], ROW), "not a regular array"),
        (Rows([1, 2], ROW), r"values in the gradient of 'table' has the shape \[1, 37\], expected"),
        (Rows([1], ROW.astype(float)), "has the dtype float64, expected float32"),
        (Rows(None, ROW), "is a NoneType"),
    ],
)
def test_bad_rows_are_refused_and_change_nothing(backend, rows, message):
    (program, state), (_, untouched) = bound(GUARDED, backend), bound(GUARDED, backend)
    for one in (state, untouched):
        one.accumulate(gradients(program, 0))
    for call in (state.accumulate, state.step):
        with pytest.raises(OptgraphError, match=message):
            call(gradients(program, 1) | {"table": rows})
    for one in (state, untouched):
        one.step()
    assert_identical(contents(state), contents(untouched))


@pytest.mark.parametrize(
    ("sections", "shape", "message"),
    [
        ({"optimizer": "muon"}, [9, 4], "the rule muon sees it as a matrix"),
        ({"optimizer": "lamb"}, [9, 4], "the rule lamb takes sums over whole tensors"),
        ({"optimizer": "prodigy"}, [9, 4], "the rule prodigy takes sums"),
        ({"precision": {"moments": "8bit"}}, [900, 48], "rows of 48 would share scales"),
        ({}, [], "no axes"),
    ],
)
def test_what_cannot_step_rows_is_refused_by_name(sections, shape, message):
    with pytest.raises(OptgraphError, match=f"table.sparse.*{message}"):
        compiled(manifest(["table"], {"table": shape}) | sections)
    _, state = bound(manifest([], {"table": shape}) | sections, "reference")
    with pytest.raises(OptgraphError, match=f"'table'.*{message if shape else 'without axes'}"):
        state.step({"table": Rows([0], np.ones((1, *shape[1:]), np.float32))})


def test_a_table_must_lie_row_by_row():
    program = compiled(manifest())
    params = random_params(program)
    with pytest.raises(
        OptgraphError, match="'table' cannot take a sparse gradient: it does not lie"
    ):
        program.bind(params | {"table": np.asfortranarray(params["table"])})


def test_a_saved_folder_steps_rows_without_the_compiler(tmp_path, monkeypatch):
    program = optgraph.compile(manifest())
    program.save(tmp_path / "step")
    expected = program.bind(random_params(program))
    run(program, expected, range(2))
    monkeypatch.setenv("OPTGRAPH_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr("optgraph.api.build.in_child", None)
    state = optgraph.load(tmp_path / "step").bind(random_params(program))
    run(program, state, range(2))
    assert_identical(contents(state), contents(expected))
