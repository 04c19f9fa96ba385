"""Compiled folders and the cache."""

import json
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import optgraph
from optgraph import OptgraphError, OptgraphWarning
from optgraph.api.program import compiled_step
from optgraph.format import folder as folders
from optgraph.format.artifact import Kernels
from optgraph.runtime.backends.library import host_cpu
from tests.support import (
    ROOT,
    assert_identical,
    assert_states_close,
    compiled,
    contents,
    random_params,
    train,
)

MANIFEST = {"parameters": {"w": [33]}, "optimizer": {"kind": "adamw"}, "clip": {"norm": 1}}
OTHER = {"parameters": {"v": [2]}, "ema": {}}


def result_of(program, backend="tvm"):
    state = program.bind(random_params(program), backend=backend)
    train(program, state, range(3))
    return contents(state)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    optgraph.compile(MANIFEST).save(tmp_path / "out")
    return tmp_path / "out"


def test_a_loaded_folder_runs_its_own_kernels(folder, monkeypatch):
    expected = result_of(compiled(MANIFEST))
    monkeypatch.setattr("optgraph.api.build.build_kernels", None)
    assert_identical(result_of(optgraph.load(folder)), expected)


@pytest.mark.parametrize("change", [{"features": ("avx1024",)}, {"platform": "riscv64-linux"}])
def test_kernels_for_another_cpu_are_rebuilt(tmp_path, change):
    artifact = compiled_step(optgraph.compile(MANIFEST)).artifact
    poison = dict.fromkeys(artifact.kernels.libraries, b"must never be loaded")
    foreign = Kernels(replace(host_cpu(), **change), poison)
    folders.write_folder(tmp_path / "out", replace(artifact, kernels=foreign))
    before = files_of(tmp_path / "out")
    assert_identical(result_of(optgraph.load(tmp_path / "out")), result_of(compiled(MANIFEST)))
    assert files_of(tmp_path / "out") == before


def test_a_folder_of_format_1_still_opens():
    program = optgraph.load(ROOT / "tests/fixtures/folder-format-1")
    assert_states_close(result_of(program), result_of(program, "reference"))


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "flipped"])
@pytest.mark.parametrize("name", ["step.onnx", "program.json", "scalars.so"])
def test_damage_is_refused(folder, name, damage):
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / name).write_bytes({"flipped": data, "truncated": data[:500]}.get(damage, b""))
    if damage == "missing":
        (folder / name).unlink()
    with pytest.raises(OptgraphError, match=name):
        optgraph.load(folder)


def test_a_newer_format_says_so(folder):
    (folder / "program.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(OptgraphError, match="format 99.*upgrade"):
        optgraph.load(folder)


def test_recompiling_replaces_our_files_and_keeps_the_users(folder, tmp_path):
    compiled(OTHER).save(folder)
    assert files_of(folder).keys() == {"step.onnx", "program.json"}
    optgraph.compile(MANIFEST).save(folder)
    (folder / "notes.txt").write_text("mine")
    compiled(OTHER).save(folder)
    assert files_of(folder).keys() == {"step.onnx", "program.json", "notes.txt"}
    assert optgraph.load(folder).model == compiled(OTHER).model
    assert list(tmp_path.iterdir()) == [folder]


def test_a_file_of_the_users_needs_force(folder):
    (folder / "step.onnx").write_text("edited by hand")
    before = files_of(folder)
    with pytest.raises(OptgraphError, match="would overwrite 'step.onnx'.*--force"):
        compiled(OTHER).save(folder)
    assert files_of(folder) == before
    compiled(OTHER).save(folder, force=True)
    optgraph.load(folder)


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_write_leaves_nothing_half_done(folder, monkeypatch, fault, exists):
    before, program, write = files_of(folder), compiled(OTHER), Path.write_bytes
    if not exists:
        shutil.rmtree(folder)

    def failing(path, data):
        write(path, data[:9] if path.name == "program.json" else data)
        if path.name == "program.json":
            raise fault

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.raises((KeyboardInterrupt, OptgraphError)):
        program.save(folder)
    assert [files_of(path) for path in folder.parent.iterdir()] == [before] * exists


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_is_used_and_mends_itself(cache, monkeypatch):
    first = compiled_step(optgraph.compile(OTHER)).artifact
    with monkeypatch.context() as patch:
        patch.setattr("optgraph.api.build.in_child", None)
        patch.setattr("optgraph.api.build.link", None)
        assert compiled_step(optgraph.compile(OTHER)).artifact == first
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert compiled_step(optgraph.compile(OTHER)).artifact.graph == first.graph
    assert compiled_step(compiled({**OTHER, "ema": {"decay": 0.5}})).artifact.graph != first.graph


def test_an_unwritable_cache_only_warns(cache):
    cache.write_text("a file is in the way")
    with pytest.warns(OptgraphWarning, match="OPTGRAPH_CACHE_DIR"):
        compiled(OTHER)


def test_processes_compile_into_one_cache_and_folder_at_once(cache, tmp_path):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def work():
        start.wait()
        for _ in range(10):
            optgraph.compile(OTHER).save(tmp_path / "out")

    processes = [context.Process(target=work) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 4
    assert_identical(result_of(optgraph.load(tmp_path / "out")), result_of(compiled(OTHER)))
    assert not list(tmp_path.rglob("*.tmp"))


def test_writers_and_readers_of_one_folder_take_turns(folder):
    program = optgraph.load(folder)
    folder.chmod(0o750)
    mode = folder.stat().st_mode

    def work(_):
        for _ in range(40):
            program.save(folder)
            optgraph.load(folder)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert folder.stat().st_mode == mode
