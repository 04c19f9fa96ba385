"""Each tensor's norms against sums in float64, and what a report says of a skip."""

import pickle

import numpy as np
import pytest

from optgraph import OptgraphError
from optgraph.api.program import compiled_step
from optgraph.format.plan import CHUNK, Schedule
from optgraph.runtime.arrays.devices import CPU
from tests.support import assert_identical, bound, compiled, contents, random_grads, random_params

# One tensor has several chunks and ends within a vector.
SHAPES = {"large": [3, CHUNK - 5], "small": [4, 5], "number": [], "empty": [0, 3]}
ADAMW = {"parameters": SHAPES, "optimizer": {"kind": "adamw", "lr": 0.01}, "norms": True}
CLIPPED = ADAMW | {"clip": {"norm": 1}, "ema": {"decay": 0.5}}


def narrow(dtype, **precision):
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in SHAPES.items()}
    return ADAMW | {"parameters": parameters, "precision": precision}


def of_matrices(kind, **more):
    shapes = {"wide": [70, 600], "tall": [9, 2, 2], "vector": [7], "number": [], "empty": [0, 3]}
    return {"parameters": shapes, "optimizer": kind, "norms": True, **more}


def slow(manifest):
    return pytest.param(manifest, marks=pytest.mark.slow)


def norm(x):
    return np.linalg.norm(np.asarray(x).astype(np.float64))


def weights_of(state):
    return {
        name: np.array(state.slots[name].get("master", x)).astype(np.float64)
        for name, x in state.params.items()
    }


@pytest.mark.parametrize(
    "manifest",
    [
        ADAMW,
        CLIPPED,
        slow(ADAMW | {"optimizer": "lamb", "running_state": {"mean": [2]}}),
        slow(ADAMW | {"optimizer": "prodigy", "clip": "adagc"}),
        slow(ADAMW | {"optimizer": "schedule_free_adamw", "ema": {}}),
        slow(narrow("float64")),
        slow(narrow("float16")),
        slow(narrow("bfloat16", master=False, moments="bfloat16")),
        slow(narrow("bfloat16", master="split16", moments="8bit")),
        slow(of_matrices("adafactor")),
        slow(of_matrices("muon", clip={"norm": 1}, ema={})),
        slow(of_matrices("muon", precision={"moments": "8bit"})),
        slow(of_matrices("normuon")),
        slow(of_matrices({"kind": "soap", "max_precondition_dim": 100})),
    ],
)
def test_norms_are_the_sums_in_float64_and_change_no_bit(manifest, backend):
    (program, state), (_, plain) = (bound(manifest | {"norms": x}, backend) for x in (True, False))
    for step in range(3):
        grads, before = random_grads(program, step), weights_of(state)
        if step == 1:
            del grads[next(iter(grads))]
        if step == 2:
            for each in (state, plain):
                each.accumulate(grads)
        report, after = state.step(grads), weights_of(state)
        assert plain.step(grads).norms is None
        assert list(report.norms) == list(grads) and not report.skipped and not report.nonfinite
        assert report.grad_norm == pytest.approx(norm(list(map(norm, grads.values()))), rel=1e-12)
        for name, norms in report.norms.items():
            # The reference takes a master before its last rounding, and a change is a float32.
            slack = 1e-7 * norm(after[name]) * (backend == "reference")
            assert norms.grad == pytest.approx(norm(grads[name]), rel=1e-12)
            assert norms.param == pytest.approx(norm(after[name]), rel=1e-12, abs=slack)
            change = norm(after[name] - before[name])
            assert norms.update == pytest.approx(change, rel=1e-7, abs=slack)
    assert_identical(contents(state), contents(plain))


def test_a_gradients_norm_is_without_the_loss_scale_and_before_the_clip(backend):
    program, state = bound(CLIPPED, backend)
    grads = random_grads(program, 0, scale=1e30)
    report = state.step(grads, grad_scale=1024)
    assert report.norms["large"].grad == pytest.approx(norm(grads["large"]) / 1024, rel=1e-12)


def test_a_mask_that_stays_infinite_has_not_changed(backend):
    program, state = bound(ADAMW, backend)
    state.params["small"][0, 0] = -np.inf
    norms = state.step(random_grads(program, 0)).norms["small"]
    assert norms.param == np.inf and 0 < norms.update < 1


def test_a_report_names_the_tensor_behind_a_skip(backend):
    program, state = bound(CLIPPED, backend)
    first = state.step(random_grads(program, 0))
    grads = random_grads(program, 1) | {"empty": None}
    grads["small"][1, 1] = np.nan
    report = state.step(grads)
    assert not report.applied and not report.norms and report.nonfinite == ["small"]
    assert list(report.skipped) == ["small", "large", "number"]
    assert report.skipped["large"] == pytest.approx(norm(grads["large"]))
    with pytest.raises(KeyError, match="no tensor that stepped named 'small'"):
        report.norms["small"]
    # An earlier report keeps its own numbers.
    copy = pickle.loads(pickle.dumps(first))
    assert copy == first and copy.norms == first.norms and len(first.norms) == 4


def test_a_tensor_that_is_skipped_alone_or_not_at_all():
    for skip, stepped in (("tensor", 3), (False, 4)):
        program, state = bound(ADAMW | {"skip_nonfinite": skip}, "onnxruntime")
        report = state.step(random_grads(program, 0) | {"number": np.float32(np.inf)})
        assert report.applied and report.nonfinite == ["number"]
        assert (len(report.norms), len(report.skipped)) == (stepped, 4 - stepped)


def test_the_norms_do_not_depend_on_the_threads_or_the_parts():
    (program, whole), (_, in_parts) = bound(ADAMW, threads=1), bound(ADAMW, threads=4)
    for step in range(2):
        grads = random_grads(program, step)
        del grads[["small", "large"][step]]
        with in_parts.stepping() as stepping:
            for name in reversed(grads):
                stepping.apply({name: grads[name]})
        expected = whole.step(grads)
        assert (stepping.report, stepping.report.norms) == (expected, expected.norms)


@pytest.mark.slow
def test_the_norms_do_not_depend_on_the_schedule():
    program, reports = compiled(ADAMW), []
    for schedule in (Schedule(), Schedule(lanes=8, chunk=CHUNK // 4), Schedule(lanes=32, unroll=2)):
        state = program.bind(random_params(program))
        factory = compiled_step(program).native_backend(CPU, schedule)
        state._state.backend = factory(state._state.arrays, 2)
        reports.append(state.step(random_grads(program, 0)).norms)
    assert reports[0] == reports[1] == reports[2]


def test_norms_add_no_pass_over_the_tensors():
    for manifest in (ADAMW, CLIPPED):
        plans = [compiled_step(compiled(manifest | {"norms": x})).plan() for x in (True, False)]
        kinds = [sorted(x.kind for x in plan.kernels.values()) for plan in plans]
        assert kinds[0] == sorted([*kinds[1], "scalars"])


def test_norms_need_an_optimizer():
    with pytest.raises(OptgraphError, match="norms: has no effect without an `optimizer`"):
        compiled({"parameters": SHAPES, "ema": {}, "norms": True})
