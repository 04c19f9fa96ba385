"""A step taken a few tensors at a time, and micro-batches on the kernels."""

import json
from pathlib import Path

import numpy as np
import pytest

from optgraph import OptgraphError
from tests.cuda.mirror import uploads
from tests.strategies import for_covering_manifests
from tests.support import (
    HAS_A_CARD,
    PACKED,
    assert_identical,
    assert_states_close,
    bound,
    compiled,
    contents,
    normal,
    random_grads,
    random_params,
    random_stats,
    run_command,
    run_python,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
KINDS = ["lamb", "nadam", "muon", "adafactor", "schedule_free_adamw"]
PLAIN = {"parameters": {"a": [3], "b": [4], "c": [5]}, "optimizer": "adamw", "ema": {}}
MIXED = {
    "parameters": {"large": [301, 1001], "empty": [0], **dict.fromkeys(KINDS, (67, 9))},
    "optimizer": "adamw",
    "groups": [{"match": kind, "kind": kind} for kind in KINDS],
    "clip": {"norm": 0.5, "scope": "tensor"},
    "skip_nonfinite": "tensor",
    "ema": {"schedule": "ratio"},
    "running_state": {"r": [3]},
    "precision": {"products": "float32"},
}
SCHEDULED = PACKED | {"clip": {"value": 0.5}, "schedule": {"kind": "cosine", "total_steps": 9}}


def assert_stepping_is_a_step(manifest, device):
    program, place = compiled(manifest), dict if device == "cpu" else uploads
    whole, parted = (program.bind(place(random_params(program))) for _ in range(2))
    for number in range(5):
        rng, grads = np.random.default_rng(number), place(random_grads(program, number))
        stats = place(random_stats(program, number))
        order = [name for name in rng.permutation(list(grads)) if rng.random() < 0.8]
        for state in (whole, parted) if number % 2 else ():
            state.accumulate(place(dict(list(random_grads(program, 50).items())[number // 2 :])))
        report = whole.step({name: grads[name] for name in order}, stats=stats, loss=number)
        with parted.stepping(loss=number) as step:
            for names in np.split(np.array(order), np.sort(rng.integers(len(order) + 1, size=2))):
                step.apply({name: grads[name] for name in names})
                for name in names:
                    grads[name][...] = np.nan
            step.finish(stats=stats)
        assert step.report == report and parted.loss == whole.loss
        assert_identical(contents(parted), contents(whole))


@pytest.mark.parametrize(
    "device", ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_A_CARD]
)
@pytest.mark.parametrize("manifest", [MIXED, SCHEDULED])
def test_it_has_the_bits_of_an_ordinary_step(manifest, device):
    assert_stepping_is_a_step(manifest, device)


def can_step_in_parts(manifest):
    """Whether no tensor's step depends on another's gradient."""
    clip = manifest.get("clip", {})
    has_global_norm = clip.keys() == {"norm"}
    skips_all = manifest.get("skip_nonfinite", "norm" in clip) is True
    return not (has_global_norm or skips_all or manifest["optimizer"]["kind"] == "prodigy")


@for_covering_manifests(can_step_in_parts)
def test_on_random_manifests(manifest):
    assert_stepping_is_a_step(manifest, "cpu")


def test_a_bad_gradient_or_statistic_counts_as_absent(backend):
    (program, hit), (_, spared) = bound(MIXED, backend), bound(MIXED, backend)
    for number, victim in enumerate(["large", *KINDS]):
        grads, bad = random_grads(program, number), [np.nan, np.inf][number % 2]
        grads[victim][-1, -1] = bad
        report = hit.step(grads, stats={"r": np.array([1, bad, 1], "f")})
        assert report.applied and not np.isfinite(report.grad_norm)
        spared.step(grads | {victim: None})
    assert_identical(contents(hit), contents(spared))
    assert all(np.isfinite(x).all() for x in contents(hit).values())


def test_the_commands_know_the_skip():
    Path("m.json").write_text(json.dumps(manifest := PLAIN | {"skip_nonfinite": "tensor"}))
    Path("other.json").write_text(json.dumps(PLAIN | {"clip": {"value": 1}}))
    run_command("compile", "m.json", "-o", "folder")
    assert "skips non-finite tensors" in run_command("inspect", "folder")
    assert json.loads(run_command("verify", "folder", "--json"))["verdict"] == "agrees"
    with pytest.raises(OptgraphError, match="cannot go with a global clip"):
        compiled(manifest | {"clip": {"norm": 1}})


@pytest.mark.parametrize(
    ("changes", "backend", "message"),
    [
        ({"clip": {"norm": 1}}, "tvm", "global norm needs all gradients first.*adagc"),
        ({"skip_nonfinite": True}, "tvm", "whole step needs all gradients first.*'tensor'"),
        ({"optimizer": "prodigy"}, "tvm", "prodigy, which sums over all"),
        ({}, "reference", "only the tvm back end"),
    ],
)
def test_what_cannot_go_in_parts_is_refused(changes, backend, message):
    _, state = bound(PLAIN | changes, backend)
    with pytest.raises(OptgraphError, match=message):
        state.stepping()
    assert state.step().applied


@pytest.mark.parametrize("way_out", ["finish", "load"])
def test_an_error_part_way_says_what_has_stepped_and_holds_the_state(way_out):
    (program, state), (_, expected) = bound(PLAIN), bound(PLAIN)
    grads, saved = random_grads(program, 0), state.state_dict()
    with (
        pytest.raises(OptgraphError, match="'b' stepped already") as caught,
        state.stepping() as step,
    ):
        step.apply({"b": grads["b"]})
        step.apply({"a": grads["a"], "b": grads["b"]})
    assert "'b' has stepped" in caught.value.__notes__[0] and state.step_count == 0
    for refused in (
        lambda: state.save("record.safetensors"),
        lambda: state.accumulate(grads),
        lambda: setattr(state.groups["default"], "lr", 1),
        *(
            lambda: state.step(grads),
            state.stepping,
            state.fork,
            state.snapshot,
            state.ema.get_params,
        ),
    ):
        with pytest.raises(OptgraphError, match="part-way"):
            refused()
    if way_out == "finish":
        assert state.step() == expected.step({"b": grads["b"]})
    else:
        state.load_state_dict(saved)
        # A saved average that has yet to begin holds the weights.
        for name, slots in expected.slots.items():
            slots["ema"][...] = expected.params[name]
    with pytest.raises(OptgraphError, match="has ended"):
        step.apply(grads)
    assert_identical(contents(state), contents(expected))


def test_an_error_before_any_tensor_has_stepped_leaves_no_trace():
    _, state = bound(PLAIN)
    before = contents(state)
    with pytest.raises(OptgraphError, match="shape"), state.stepping() as step:
        step.apply({"a": np.ones(9, "f")})
    state.state_dict()
    assert_identical(contents(state), before)


STRIDED = [
    lambda x: x,
    lambda x: x.T.copy().T,
    lambda x: x.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    lambda x: np.flip(np.flip(x, (0, 2)).copy(), (0, 2)),
    lambda x: np.repeat(x, 2, 2)[..., ::2],
    lambda x: np.concatenate([x, x], 2)[..., : x.shape[2]],
    lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_sums_of_any_strides_are_numpys(dtype):
    shapes = {"large": (67, 45, 71), "thin": (1, 300, 1), "one": (1, 1, 1)}
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    program = compiled({"parameters": parameters, "optimizer": "sgd"})
    params, rng = random_params(program), np.random.default_rng(0)
    for first, layout in enumerate(STRIDED[:3]):
        state = program.bind({name: layout(x) for name, x in params.items()})
        sums = dict.fromkeys(shapes, np.zeros((), "float64" if dtype == "float64" else "float32"))
        for strided in STRIDED[first:]:
            state.accumulate(
                grads := {n: strided(normal(rng, x, dtype)) for n, x in shapes.items()}
            )
            sums = {name: total + grads[name].astype(total.dtype) for name, total in sums.items()}
        for name, total in sums.items():
            assert np.array_equal(state.state_dict()[f"grad/{name}"], total), name


@pytest.mark.parametrize("manifest", [MIXED, PACKED, PACKED | {"optimizer": "muon"}])
def test_a_step_that_reads_the_last_micro_batch_equals_one_that_adds_it_first(manifest):
    states = [bound(manifest)[1], bound(manifest)[1], bound(manifest, "reference")[1]]
    first, last = (random_grads(compiled(manifest), n) for n in range(2))
    for missing in (0, 1, None):
        batches = [dict(list(x.items())[n == missing :]) for n, x in enumerate((first, last))]
        for state in states:
            state.accumulate(batches[0])
        states[1].accumulate(batches[1])
        assert states[0].step(batches[1]) == states[1].step()
        states[2].step(batches[1])
        assert_identical(*map(contents, states[:2]))
    if manifest is MIXED:
        assert_states_close(contents(states[0]), contents(states[2]))


def test_a_folder_accumulates_without_tvm(tmp_path):
    Path("m.json").write_text(json.dumps({"parameters": {"w": [2, 2]}, "optimizer": "sgd"}))
    run_command("compile", "m.json", "-o", "folder")
    code = """
        import os, sys
        os.environ["OPTGRAPH_CACHE_DIR"], sys.executable = sys.argv[2], "/nowhere"
        import numpy as np, optgraph
        state = optgraph.load(sys.argv[1]).bind({"w": (w := np.zeros((2, 2), "f"))})
        state.accumulate({"w": np.array([[1, 2], [3, 4]], "f").T})
        state.step({"w": np.ones((2, 2), "f")}, lr=1)
        assert w.tolist() == [[-1, -2], [-1.5, -2.5]]
    """
    run_python(code, tmp_path / "folder", tmp_path / "no cache")
