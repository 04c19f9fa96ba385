"""Several averages in one step, and averages that are built afterwards from their snapshots."""

import copy
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

from optgraph import EMA, OptgraphError, OptgraphWarning
from optgraph.format.averages import power_exponent
from optgraph.runtime.averages import post_hoc
from optgraph.runtime.records.info import Profile
from tests.support import (
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    run_command,
    train,
)

AVERAGES = [
    {"decay": 0.9},
    {"name": "long", "schedule": "power", "sigma_rel": 0.1, "precision": "float64"},
    {"schedule": "debiased", "decay": 0.5, "update_every": 2, "update_after_step": 3},
]
STEP = {"parameters": {"w": [5, 7], "b": [3]}, "optimizer": "adamw"}
SEVERAL = STEP | {"ema": AVERAGES}


def power(sigma_rel, **more):
    return {"schedule": "power", "sigma_rel": sigma_rel, **more}


def test_each_average_is_what_it_would_be_alone(backend):
    program, state = bound(SEVERAL, backend)
    train(program, state, range(9))
    for place, settings in enumerate(AVERAGES):
        program, alone = bound(STEP | {"ema": settings}, "reference")
        train(program, alone, range(9))
        for name, expected in alone.ema.get_params().items():
            actual = state.emas[place].get_params()[name]
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, name, "float32")


def test_a_list_of_one_is_the_same_graph():
    graphs = [compiled(STEP | {"ema": x}).model for x in (AVERAGES[0], AVERAGES[:1])]
    assert graphs[0].SerializeToString() == graphs[1].SerializeToString()


def test_averages_go_by_place_and_name():
    program, state = bound(SEVERAL, "reference")
    train(program, state, range(3))
    assert [x.decay for x in state.emas] == [0.9, 1, 0.5] and len(state.emas) == 3
    assert list(state.slots["w"]) == ["m", "v", "ema", "ema:long", "ema:2"]
    assert "long" in state.emas and "short" not in state.emas
    state.emas["long"].decay = 0.75
    assert (state.hyper["ema_decay:long"], state.emas[1].decay, state.ema.decay) == (
        0.75,
        0.75,
        0.9,
    )
    with pytest.raises(OptgraphError, match="EMA 2's decay must be below 1"):
        state.emas[-1].decay = 1
    with pytest.raises(KeyError, match="no average named 'lng'.*long"):
        state.emas["lng"]
    with pytest.raises(IndexError, match="the last is 2"):
        state.emas[3]
    with state.emas["long"].applied():
        assert_close(state.params["w"], state.slots["w"]["ema:long"])
        with pytest.raises(OptgraphError, match="another average"), state.ema.applied():
            pass
        with state.emas[1].applied():
            pass


@pytest.mark.parametrize(
    ("ema", "problem"),
    [
        ([{"name": "a"}, {"name": "a"}], r"ema\[1\].name: another average is named 'a'"),
        ([{}, {"name": "a.b"}], "expected a word"),
        ([{}, {"name": "1"}], "expected a word"),
        ([{}] * 5, "limit of 4"),
        ([{}, {"gamma": 2}], r"ema\[1\].gamma: has no effect"),
        ([{}, {"decay": 0.1, "min_decay": 0.2}], r"ema\[1\]: the EMA 1's min_decay"),
        ([{}, 0.9], r"ema\[1\]: expected a mapping"),
    ],
)
def test_mistakes_in_the_list(ema, problem):
    with pytest.raises(OptgraphError, match=problem):
        compiled(STEP | {"ema": ema})


def test_a_run_resumes_with_all_its_averages(tmp_path):
    program, state = bound(SEVERAL, "reference")
    train(program, state, range(4))
    state.emas[2].decay = 0.25
    state.save(tmp_path / "run")
    _, resumed = bound(SEVERAL, "reference")
    resumed.load(tmp_path / "run")
    for each in (state, resumed):
        train(program, each, range(4, 8))
    assert_identical(contents(resumed), contents(state))
    assert "ema:long" in run_command("inspect", tmp_path / "run")


def test_a_run_may_gain_an_average(tmp_path):
    program, state = bound(STEP | {"ema": AVERAGES[0]}, "reference")
    train(program, state, range(4))
    state.save(tmp_path / "run")
    _, resumed = bound(SEVERAL, "reference")
    assert "count/ema:long" in resumed.load(tmp_path / "run", strict=False).missing
    assert_identical(resumed.ema.get_params(), state.ema.get_params())
    assert_identical(resumed.emas["long"].get_params(), dict(state.params))


@pytest.mark.slow
@pytest.mark.parametrize("names", ["ba", "b", "ca"])
def test_an_average_never_gets_the_values_of_another(tmp_path, names):
    def named(names):
        averages = [{"name": x, "decay": {"a": 0.5, "b": 0.9, "c": 0.7}[x]} for x in names]
        return bound(STEP | {"ema": averages}, "reference")

    program, state = named("ab")
    train(program, state, range(4))
    state.save(tmp_path / "run")
    _, resumed = named(names)
    with pytest.raises(OptgraphError, match="keep the saved first one first"):
        resumed.load(tmp_path / "run", strict=False)
    for name in names:
        if name == "c":
            with pytest.raises(OptgraphError, match="holds no EMA c, only 'a', 'b'"):
                resumed.emas[name].load(tmp_path / "run")
        else:
            resumed.emas[name].load(tmp_path / "run")
            assert_identical(resumed.emas[name].get_params(), state.emas[name].get_params())


def test_one_average_is_saved_and_loaded_alone(tmp_path):
    program, state = bound(SEVERAL, "reference")
    train(program, state, range(5))
    state.emas["long"].save(tmp_path / "long")
    state.save(tmp_path / "run")
    expected = state.emas["long"].get_params()

    alone = EMA(schedule="power", sigma_rel=0.1)
    alone.load(tmp_path / "long")
    assert_identical(alone.get_params(), expected)
    for name in ("long", "run"):
        _, other = bound(SEVERAL, "reference")
        other.emas["long"].load(tmp_path / name)
        assert_identical(other.emas["long"].get_params(), expected)
        assert not contents(other)["count/ema"]
    with pytest.warns(OptgraphWarning, match="the schedule was power"):
        other.emas[2].load(tmp_path / "long", convert=True)
    assert_close(other.emas[2].get_params()["w"], expected["w"])


@pytest.mark.parametrize("is_list", [False, True])
def test_a_stand_alone_average_is_copied_and_pickled(is_list):
    weights = {"w": np.arange(6, dtype=np.float32)}
    params = list(weights.values()) if is_list else weights
    ema, loaded = (EMA(0.5, schedule="ratio") for _ in "ab")
    empty = ema.state_dict()
    assert len(copy.deepcopy(ema).get_params()) == 0
    for _ in range(3):
        weights["w"] += 1
        ema.update(params)
    loaded.load_state_dict(ema.state_dict())
    twins = [ema, loaded, pickle.loads(pickle.dumps(ema)), copy.deepcopy(ema)]
    weights["w"] *= 3
    for twin in twins:
        twin.update(params)
    for twin in twins:
        np.testing.assert_equal(twin.get_params(), ema.get_params())
    ema.load_state_dict(empty)
    assert len(ema.get_params()) == 0


# Averages that are built afterwards.


def wander(averages, steps, folder, every=20, **manifest):
    """Weights that drift and jitter, with their averages. Returns the state and its snapshots."""
    parameters = {"w": [300], "still": [2]}
    weights = {"w": np.zeros(300, np.float32), "still": np.array([0.1, -np.inf], np.float32)}
    program = compiled({"parameters": parameters, "ema": averages, **manifest})
    state, rng, paths = program.bind(weights, backend="reference"), np.random.default_rng(0), []
    for step in range(1, steps + 1):
        weights["w"] += rng.standard_normal(300, np.float32)
        state.step()
        if step % every == 0:
            paths.append(folder / f"{step}.safetensors")
            state.emas.snapshot(paths[-1])
    return state, paths


@pytest.mark.parametrize("settings", [{}, {"update_every": 2, "update_after_step": 7}])
@pytest.mark.parametrize("sigma_rel", [0.075, 0.15])
def test_a_rebuilt_average_is_ten_times_nearer_than_those_kept(tmp_path, sigma_rel, settings):
    kept, paths = wander([power(0.05, **settings), power(0.1, **settings)], 400, tmp_path)
    tracked, _ = wander([power(sigma_rel, **settings)], 400, tmp_path, every=1000)
    output = run_command("average", *paths[::-1], "--sigma-rel", sigma_rel, "-o", tmp_path / "out")
    assert "from 20 snapshots" in output

    rebuilt, wanted = load_file(tmp_path / "out"), tracked.ema.get_params()
    nearest = min(np.linalg.norm(x.get_params()["w"] - wanted["w"]) for x in kept.emas)
    assert np.linalg.norm(rebuilt["w"] - wanted["w"]) < nearest / 10
    assert rebuilt["still"].tobytes() == wanted["still"].tobytes()


def test_profiles_and_shares_are_those_of_ema_pytorch():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("ema_pytorch.post_hoc_ema")
    gammas = [power_exponent(x) for x in (0.05, 0.1, 0.15)]
    assert gammas == pytest.approx([theirs.sigma_rel_to_gamma(x) for x in (0.05, 0.1, 0.15)])

    held = [Profile("ema", gamma, 0, t) for t in range(50, 501, 50) for gamma in gammas[:2]]
    wanted = Profile("ema", gammas[2], 0, 500)
    columns = [
        torch.tensor([getattr(x, key) for x in profiles], dtype=torch.float64)
        for profiles in (held, [wanted])
        for key in ("length", "gamma")
    ]
    expected = theirs.solve_weights(*columns).numpy().ravel()
    # It leaves out EDM2's last step, which makes the shares add up to 1.
    assert_close(post_hoc.fit(held, wanted).shares, expected / expected.sum(), dtype="float32")


def test_the_power_average_is_that_of_ema_pytorch():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("ema_pytorch.post_hoc_ema")
    model = torch.nn.Linear(4, 4, bias=False)
    oracle = theirs.KarrasEMA(model, sigma_rel=0.1, update_every=1)
    weights = {"w": model.weight.detach().numpy()}
    state = compiled({"parameters": {"w": [4, 4]}, "ema": [{}, power(0.1)]}).bind(
        weights, backend="reference"
    )
    # Its first update counts as two.
    state.step()
    for _ in range(30):
        oracle.update()
        state.step()
        weights["w"] += 1
    assert_close(state.emas[1].get_params()["w"], oracle.ema_model.weight.detach().numpy())


def test_the_rest_of_the_model_comes_from_the_last_snapshot(tmp_path):
    manifest = {
        "parameters": {"w": [3], "frozen": [2]},
        "groups": [{"match": "frozen", "frozen": True}],
        "running_state": {"mean": [2]},
        "optimizer": "sgd",
        "ema": [power(0.05), {"decay": 0.9}, power(0.1)],
    }
    weights = {"w": np.ones(3, "f"), "frozen": np.ones(2, "f"), "mean": np.zeros(2, "f")}
    state = compiled(manifest).bind(weights | {"count": np.array(7)}, backend="reference")
    for step in range(40):
        state.step({"w": np.ones(3, "f")}, stats={"mean": np.full(2, step, "f")})
        if step % 10 == 9:
            state.emas.snapshot(tmp_path / f"{step}.snapshot", "float16")
    paths = sorted(tmp_path.glob("*.snapshot"))
    assert "gamma 6.9372, over 40 steps" in run_command("inspect", paths[-2])
    run_command("average", *paths, "--sigma-rel", 0.1, "-o", tmp_path / "out")
    model = load_file(tmp_path / "out")
    assert {name: x.dtype.name for name, x in model.items()} == {
        "w": "float32",
        "frozen": "float16",
        "mean": "float16",
        "count": "int64",
    }
    assert_close(model["w"], state.emas[2].get_params()["w"], dtype="float16")
    assert_close(model["mean"], weights["mean"])


@pytest.mark.parametrize(
    ("averages", "problem"),
    [
        ([{}], "there is none"),
        ([power(0.1, decay=0.999)], "does not follow a power profile"),
        ([{}, power(0.1, update_after_step=50)], "the EMA 1 has not begun"),
        ([power(0.05), power(0.1, update_after_step=5)], "one update_after_step"),
    ],
)
def test_a_snapshot_that_could_not_serve_is_refused(tmp_path, averages, problem):
    with pytest.raises(OptgraphError, match=problem):
        wander(averages, 20, tmp_path)


@pytest.mark.slow
def test_a_power_average_that_joined_late_is_refused_in_a_snapshot(tmp_path):
    program, state = bound(STEP | {"ema": power(0.05)}, "reference")
    train(program, state, range(4))
    state.save(tmp_path / "run")
    program, resumed = bound(STEP | {"ema": [power(0.05), power(0.1)]}, "reference")
    resumed.load(tmp_path / "run", strict=False)
    train(program, resumed, range(4, 6))
    with pytest.raises(OptgraphError, match="the EMA 6, the EMA 1 2"):
        resumed.emas.snapshot(tmp_path / "snapshot")


def test_only_the_snapshots_of_one_run_and_its_resumptions_go_together(tmp_path):
    def average(*names, options=(), status=0):
        paths = [tmp_path / name for name in names]
        options = "--sigma-rel", 0.1, "-o", tmp_path / "o", "--force", *options
        return run_command("average", *paths, *options, status=status)

    def run_on(name, steps, checkpoint=None):
        _, state = bound(STEP | {"ema": power(0.1)}, "reference")
        if checkpoint:
            state.load(tmp_path / checkpoint)
        for _ in range(steps):
            state.step({})
            state.save(tmp_path / f"{name}{state.step_count}.checkpoint")
            state.emas.snapshot(tmp_path / f"{name}{state.step_count}")

    run_on("first", 3)
    run_on("other", 4)
    run_on("resumed", 2, "first2.checkpoint")
    run_on("branch", 3, "first2.checkpoint")
    average("first1", "first2", "resumed3", "resumed4")
    for earlier, later in [("first1", "other4"), ("first3", "resumed4"), ("resumed3", "branch5")]:
        assert f"{later} is from another run" in average(earlier, later, status=2)
    average("first1", "other4", options=["--same-run"])


def test_files_that_are_not_one_runs_snapshots_are_refused(tmp_path):
    def refusal(*paths, sigma_rel=0.1):
        return run_command(
            "average", *paths, "--sigma-rel", sigma_rel, "-o", tmp_path / "o", status=2
        )

    state, (first, second) = wander([power(0.1)], 4, tmp_path, every=2)
    _, (wider,) = wander([power(0.2)], 5, tmp_path, every=5)
    _, (later,) = wander([power(0.1, update_after_step=3)], 6, tmp_path, every=6)
    _, (smaller,) = wander([power(0.1)], 7, tmp_path, every=7)
    state.save(tmp_path / "run")
    assert "hold the same step" in refusal(first, first)
    assert "other widths" in refusal(first, wider)
    assert "update_after_step" in refusal(first, later)
    assert "record of a TrainState" in refusal(tmp_path / "run")
    assert "at most 0.2886, got 0.3" in refusal(first, sigma_rel=0.3)
    _, other = bound(STEP | {"ema": power(0.1)}, "reference")
    other.step({})
    other.emas.snapshot(smaller)
    assert "another model" in refusal(first, smaller)
    second.write_bytes(second.read_bytes()[:-1] + b"\1")
    assert "wrong checksum" in refusal(first, second)
    assert not (tmp_path / "o").exists()
    output = run_command("average", first, "--sigma-rel", 0.25, "-o", tmp_path / "o")
    assert "fit this width poorly" in output
