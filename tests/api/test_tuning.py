"""`optgraph tune`. Timings are made up where a test needs a winner."""

import json
from dataclasses import replace

import pytest

import optgraph
from optgraph.api.build import build_kernels
from optgraph.api.program import compiled_step
from optgraph.bench import search
from optgraph.format.plan import CHOICES, CHUNK, Schedule, Task
from optgraph.runtime.arrays.devices import CPU, find_device
from optgraph.runtime.backends.library import host_cpu
from tests.cuda import mirror
from tests.support import (
    HAS_A_CARD,
    LEAN,
    assert_identical,
    bound,
    compiled,
    contents,
    run_command,
    train,
)

MANIFEST = {
    "parameters": {"a": {"shape": [5 * CHUNK + 77], "dtype": "bfloat16"}, "b": [1003]},
    "optimizer": "adamw",
    "clip": {"norm": 1},
    "ema": {},
    "precision": LEAN,
}
DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_A_CARD]


@pytest.fixture(autouse=True)
def own_schedules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("optgraph.api.tuning.cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "m.json").write_text(json.dumps(MANIFEST))


def trained(device="cpu"):
    program, state = bound(MANIFEST, "tvm" if device == "cpu" else "cuda")
    return train(program, state, range(3)), contents(state)


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "cuda":
        mirror.install(monkeypatch)
    return request.param


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.slow
def test_no_schedule_changes_a_result(device):
    (reports, expected), tuning = (
        trained(device),
        compiled_step(compiled(MANIFEST)).tuning(find_device(device)),
    )
    for number in range(3):
        chosen = {key: choices[-number] for key, choices in CHOICES.items()}
        tuning.save(schedule := Schedule(**chosen, threads=1 if number else None))
        assert tuning.load() == schedule
        own_reports, arrays = trained(device)
        assert own_reports == reports
        assert_identical(arrays, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_the_command_times_every_choice(device, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps({"parameters": {"w": [99]}, "optimizer": "sgd"}))
    result = json.loads(run_command("tune", "m.json", "--device", device, "--seconds", 0, "--json"))
    space = search.space(device)
    assert {key: len(x) for key, x in result["median_ms"].items()} == {
        k: len(x) for k, x in space.items()
    }
    assert all(result["schedule"][key] in choices for key, choices in space.items())


def pretend(monkeypatch, milliseconds):
    def time_rounds(contenders, seconds):
        return {x: [milliseconds(x)] for x in contenders}

    monkeypatch.setattr(search, "time_rounds", time_rounds)
    monkeypatch.setattr(search, "space", lambda _: {"lanes": (None, 8), "chunk": CHOICES["chunk"]})


def test_the_winner_is_kept_for_later_compiles_of_a_like_step(monkeypatch):
    pretend(monkeypatch, lambda x: 10 - (x.lanes == 8) - (x.chunk == 4 * CHUNK))
    assert "1.25 times as fast" in run_command("tune", "m.json")
    program = optgraph.compile(MANIFEST | {"optimizer": {"kind": "adamw", "lr": 0.5}})
    step = compiled_step(program)
    tuned, untuned = (
        build_kernels(step.graph, step.plan(), host_cpu(), Schedule(lanes=n)) for n in (8, None)
    )
    assert step.kernels() == tuned != untuned
    backend = bound(MANIFEST)[1]._state.backend
    assert backend._tables.tasks_in(backend._block)[:, Task.COUNT].max() == 4 * CHUNK

    larger = {"a": {"shape": [10**8], "dtype": "bfloat16"}, "b": [3]}
    for other in ({"precision": {}}, {"parameters": larger}):
        assert compiled_step(compiled(MANIFEST | other)).tuning(CPU).load() == Schedule()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("optgraph.api.tuning.available_cores", lambda: 999)
        assert compiled_step(program).tuning(CPU).load() == Schedule()
    run_command("tune", "m.json", "--reset")
    assert compiled_step(program).tuning(CPU).load() == Schedule()


def test_a_winner_by_luck_is_not_kept(monkeypatch):
    lucky = iter([5])
    pretend(monkeypatch, lambda x: next(lucky, 10) if x.lanes == 8 else 10)
    assert "Nothing clearly beat" in run_command("tune", "m.json")
    assert not compiled_step(compiled(MANIFEST)).tuning(CPU).path.exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"lanes": 3}', '{"chunk": 32768.0}', '{"x": 1}'])
def test_a_damaged_schedule_is_ignored(text):
    tuning = compiled_step(compiled(MANIFEST)).tuning(CPU)
    tuning.save(replace(Schedule(), lanes=8))
    tuning.path.write_text(text)
    assert repr(tuning.load()) == repr(Schedule())


def test_threads_that_are_given_win():
    compiled_step(compiled(MANIFEST)).tuning(CPU).save(Schedule(threads=1))
    assert [bound(MANIFEST, threads=n)[1]._state.backend._team.most for n in (None, 2)] == [1, 2]


def test_a_cache_that_cannot_be_written_to_shows_before_the_search(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(search, "search", None)
    assert "cannot keep the schedule" in run_command("tune", "m.json", status=2)
