"""Stopping, saving and loading changes no bit of what follows."""

import json
import tracemalloc

import numpy as np
import pytest
import safetensors

import optgraph
from optgraph import OptgraphError, OptgraphWarning
from tests.strategies import COVERING, for_covering_manifests
from tests.support import (
    ROOT,
    assert_identical,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_python,
    train,
)

FULL = {
    "parameters": {
        "a": [3, 5],
        "b": {"shape": [17], "dtype": "bfloat16"},
        "tied": {"tied_to": "a"},
    },
    "optimizer": {"kind": "adamw", "lr": 0.1, "amsgrad": True},
    "groups": [{"name": "vectors", "ndim": 1, "weight_decay": 0}],
    "schedule": {"kind": "cosine", "warmup_steps": 2, "total_steps": 20},
    "clip": {"norm": 1},
    "ema": {"schedule": "warm"},
    "running_state": {"r": [4], "c": {"shape": [2], "dtype": "float16", "momentum": "cumulative"}},
}


def fresh(program, **options):
    """With other weights than those of `bound`."""
    return program.bind(random_params(program, seed=99), **options)


def test_every_rule_dtype_and_schedule_resumes_in_a_new_process(tmp_path):
    finished = []
    for number, manifest in enumerate(COVERING.values()):
        program, state = bound(manifest)
        (tmp_path / f"{number}.json").write_text(json.dumps(manifest))
        train(program, state, range(5))
        state.save(tmp_path / f"{number}.safetensors")
        train(program, state, range(5, 10))
        finished.append(contents(state))
    code = """
        import pathlib, sys
        from tests.support import compiled, random_params, train
        for manifest in pathlib.Path(sys.argv[1]).glob("*.json"):
            program = compiled(manifest)
            state = program.bind(random_params(program, seed=99))
            state.load(record := manifest.with_suffix(".safetensors"))
            train(program, state, range(5, 10))
            state.save(record)
    """
    run_python(code, tmp_path)
    for number, expected in enumerate(finished):
        state = fresh(compiled(tmp_path / f"{number}.json"))
        state.load(tmp_path / f"{number}.safetensors")
        assert_identical(contents(state), expected)


@for_covering_manifests()
def test_a_state_dict_resumes_any_manifest(manifest):
    program, state = bound(manifest, "reference")
    train(program, state, range(3))
    saved, resumed = state.state_dict(), fresh(program, backend="reference")
    train(program, state, range(3, 6))
    resumed.load_state_dict(saved)
    train(program, resumed, range(3, 6))
    assert_identical(contents(resumed), contents(state))


def test_case_13_moments_keep_their_dtype(backend, tmp_path):
    manifest = {"parameters": {"p": {"shape": [40], "dtype": "bfloat16"}}, "optimizer": "adam"}
    program, state = bound(manifest, backend)
    train(program, state, range(3))
    state.save(tmp_path / "r")
    (resumed := fresh(program, backend=backend)).load(tmp_path / "r")
    for run in (state, resumed):
        train(program, run, range(3, 6))
    assert resumed.slots["p"]["m"].dtype == np.float32
    assert_identical(contents(resumed), contents(state))


def test_case_14_the_average_keeps_its_counter(backend, tmp_path):
    manifest = {"parameters": {"p": [9]}, "optimizer": "adam", "ema": {"schedule": "warm"}}
    program, state = bound(manifest, backend)
    for step in range(100):
        state.step(random_grads(program, step))
    state.save(tmp_path / "r")
    state.step(random_grads(program, 100))
    code = f"""
        from tests.support import bound, random_grads
        import pytest, tests.cuda.mirror
        tests.cuda.mirror.install(pytest.MonkeyPatch())
        program, state = bound({manifest}, {backend!r})
        state.load({str(tmp_path / "r")!r})
        state.step(random_grads(program, 100))
        print(state.slots["p"]["ema"].tobytes().hex())
    """
    assert run_python(code).strip() == state.slots["p"]["ema"].tobytes().hex()


def in_mid_flight():
    program, state = bound(FULL)
    train(program, state, range(3))
    state.step({"a": np.full((3, 5), np.inf, "f")})
    state.groups["vectors"].lr = 0.03
    state.hyper["clip_norm"] = 0.5
    state.step(random_grads(program, 7), loss=0.25)
    state.metadata["run"] = "größe 1"
    state.accumulate(random_grads(program, 8))
    state.running["r"].report(np.ones(4, "f"))
    return program, state


@pytest.mark.parametrize("through", ["file", "dict", "fork"])
def test_everything_is_kept(through, tmp_path):
    program, state = in_mid_flight()
    resumed = fresh(program)
    resumed.groups["default"].eps = 0.5
    resumed.accumulate(random_grads(program, 1))
    if through == "file":
        state.save(tmp_path / "r")
        assert resumed.load(tmp_path / "r") == ([], [])
    elif through == "dict":
        resumed.load_state_dict(state.state_dict())
    else:
        resumed = state.fork()
    assert (resumed.loss, resumed.lr, resumed.skip_count) == (0.25, state.lr, 1)
    assert dict(resumed.metadata) == {"run": "größe 1"}
    assert train(program, resumed, range(3)) == train(program, state, range(3))
    assert_identical(contents(resumed), contents(state))


def test_a_record_of_format_1_still_opens():
    """The fixture is `in_mid_flight`, saved by the first release."""
    program, expected = in_mid_flight()
    (state := fresh(program)).load(ROOT / "tests/fixtures/record-format-1.safetensors")
    assert (state.loss, dict(state.metadata)) == (0.25, {"run": "größe 1"})
    for run in (state, expected):
        run.step()
    for name, array in contents(expected).items():
        np.testing.assert_allclose(contents(state)[name].astype(float), array.astype(float), 1e-5)


def test_the_safetensors_library_reads_a_record_in_row_major_order(tmp_path):
    program = compiled({"parameters": {"w": [300, 400]}, "optimizer": "adam"})
    state = program.bind({"w": np.asfortranarray(random_params(program)["w"])})
    state.step(random_grads(program, 0))
    state.save(tmp_path / "r")
    with safetensors.safe_open(tmp_path / "r", "numpy") as file:
        own = {"param/w", "m/w", "v/w", "count/steps", "count/applied"}
        assert own | {"library/tensors", "library/settings"} == set(file.keys())
        np.testing.assert_array_equal(file.get_tensor("m/w"), state.slots["w"]["m"])
    for order in "CF":
        (other := program.bind({"w": np.zeros((300, 400), "f", order)})).load(tmp_path / "r")
        assert_identical(contents(other), contents(state))


@pytest.mark.parametrize("on_saving", [True, False])
def test_the_parameters_can_be_left_out(on_saving, tmp_path):
    program, state = in_mid_flight()
    state.save(tmp_path / "r", params=not on_saving)
    other = fresh(program)
    before = contents(other)
    other.load(tmp_path / "r", params=on_saving)
    kept = {name: array for name, array in before.items() if name.startswith("param/")}
    assert_identical(contents(other), contents(state) | kept)


def test_a_loose_load_reports_names_and_matches_counters_by_name(tmp_path):
    _, state = bound({"parameters": {"a": [2], "b": [3]}, "optimizer": "sgd"})
    state.step({"b": np.ones(3, "f")})
    state.save(tmp_path / "r")
    _, other = bound({"parameters": {"b": [3], "c": [4]}, "optimizer": "sgd"})
    with pytest.raises(OptgraphError, match=r"(?s)strict=False.*'param/c'.*'param/a'"):
        other.load(tmp_path / "r")
    assert other.load(tmp_path / "r", strict=False) == (["param/c"], ["param/a"])
    assert contents(other)["count/steps"].tolist() == [1, 0]
    np.testing.assert_array_equal(other.params["b"], state.params["b"])


def test_the_manifest_wins_with_a_warning_unless_the_value_was_changed(tmp_path):
    _, state = in_mid_flight()
    state.save(tmp_path / "r")
    _, other = bound(FULL | {"optimizer": FULL["optimizer"] | {"lr": 0.2}})
    with pytest.warns(OptgraphWarning, match="lr of the group 'default' was 0.1, and is 0.2"):
        other.load(tmp_path / "r")
    assert (other.groups["default"].lr, other.groups["vectors"].lr) == (0.2, 0.03)


def test_saving_and_loading_stream(tmp_path):
    program = optgraph.compile({"parameters": {"w": [2048, 2048]}, "optimizer": "adam"})
    state = program.bind({"w": np.zeros((2048, 2048), "f", "F")})
    tracemalloc.start()
    state.save(tmp_path / "r")
    state.load(tmp_path / "r")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "r").stat().st_size / 10


def test_a_changed_group_that_has_other_tensors_is_pointed_out():
    manifest = {"parameters": {"a": [1], "b": [1]}, "optimizer": "sgd"}
    (_, state), (_, other) = (bound(manifest | {"groups": [{"match": name}]}) for name in "ab")
    state.groups["group0"].lr = 0
    with pytest.warns(OptgraphWarning, match="'a', 'b' left or joined"):
        other.load_state_dict(state.state_dict())
