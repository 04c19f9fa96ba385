"""`kill -9` before each file-system call in turn, while a compiled folder is written."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

import optgraph
from optgraph import OptgraphError
from optgraph.api.program import compiled_step
from optgraph.format.artifact import Kernels
from optgraph.format.folder import read_folder, write_folder
from tests.support import ROOT, compiled

USERS = {"notes.txt": b"mine", "runs/1.log": b"mine too", ".notes.tmp": b"and this"}


@pytest.fixture(scope="module")
def artifacts():
    """Two whose kernels have the same names and differ, and one with none."""
    first = compiled_step(optgraph.compile({"parameters": {"v": [2]}, "ema": {}})).artifact
    other = compiled_step(compiled({"parameters": {"v": [2]}, "ema": {"decay": 0.5}})).artifact
    libraries = {name: code + b"other" for name, code in first.kernels.libraries.items()}
    second = replace(other, plan=first.plan, kernels=Kernels(first.kernels.cpu, libraries))
    return {"kernels": first, "other kernels": second, "graph": replace(second, kernels=None)}


@pytest.fixture(scope="module")
def is_killed(artifacts, tmp_path_factory):
    """`write_until_call` in a new process, which forks far faster than one that holds torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # A first write does slow work that later ones reuse, and that each fork would repeat.
        pool.submit(write_folder, tmp_path_factory.mktemp("first"), artifacts["kernels"]).result()
        yield lambda *arguments: pool.submit(write_until_call, *arguments).result()


def write_until_call(call, folder, artifact):
    """Write in a child that dies before its call of this number, if it makes so many."""
    if (child := os.fork()) == 0:
        calls, status = itertools.count(), 1

        def die(event, _):
            is_counted = event == "open" or (event.startswith("os.") and event != "os.kill")
            if is_counted and next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(die)
            write_folder(folder, artifact)
            status = 0
        finally:
            os._exit(status)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL)
    return bool(status)


def tree(folder):
    """Every file's bytes, and None for each folder."""
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def start(parent, artifact, users):
    shutil.rmtree(parent, ignore_errors=True)
    parent.mkdir()
    if artifact:
        write_folder(parent / "out", artifact)
    for name, data in users.items():
        (parent / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / "out" / name).write_bytes(data)
    return parent / "out"


def held_by(folder):
    if not (folder / "step.onnx").exists():
        return None
    artifact = read_folder(folder)
    assert (folder / "step.onnx").read_bytes() == artifact.graph
    return artifact


@pytest.mark.parametrize("users", [{}, USERS], ids=["alone", "with the user's files"])
@pytest.mark.parametrize(
    ("old", "new"),
    [("kernels", "other kernels"), ("kernels", "graph"), ("graph", "kernels"), (None, "kernels")],
)
@pytest.mark.slow
def test_the_old_folder_or_the_new(tmp_path, artifacts, is_killed, old, new, users):
    last = artifacts["graph"]
    expected = tree(start(tmp_path / "clean", last, users).parent)
    outcomes = [held_by(start(tmp_path / "clean", artifacts.get(x), {})) for x in (old, new)]
    seen = []
    for call in itertools.count():
        folder = start(tmp_path / "killed", artifacts.get(old), users)
        if not is_killed(call, folder, artifacts[new]):
            break
        seen.append(outcomes.index(held_by(folder)))
        assert users.items() <= tree(folder).items()
        write_folder(folder, last)
        assert tree(folder.parent) == expected
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_kill_while_tidying_up_after_a_kill(tmp_path, artifacts, is_killed, has_moved):
    old, new, last = artifacts["kernels"], artifacts["other kernels"], artifacts["graph"]
    expected = tree(start(tmp_path / "clean", last, USERS).parent)
    for call in itertools.count():
        incoming = (left := start(tmp_path / "left", old, USERS)) / ".optgraph-incoming"
        assert is_killed(call, left, new)
        if incoming.exists() and (incoming / "step.onnx").exists() != has_moved:
            break
    outcomes = [held_by(left), held_by(start(tmp_path / "clean", last, {}))]
    for call in itertools.count():
        folder = shutil.copytree(left, start(tmp_path / "killed", None, {}))
        if not is_killed(call, folder, last):
            break
        assert held_by(folder) in outcomes
        write_folder(folder, last)
        assert tree(folder.parent) == expected


def test_a_folder_of_format_1_is_replaced_and_its_scratch_removed(tmp_path, artifacts):
    folder = shutil.copytree(ROOT / "tests/fixtures/folder-format-1", tmp_path / "out[1]")
    shutil.copytree(folder, tmp_path / ".out[1].0123456789ab.tmp")
    (folder / ".program.json.0123456789ab.tmp").mkdir()
    write_folder(folder, artifacts["graph"])
    assert tree(tmp_path).keys() == {"out[1]", "out[1]/step.onnx", "out[1]/program.json"}
    assert read_folder(folder).graph == artifacts["graph"].graph


def test_a_folder_in_a_files_place_is_refused_before_anything_moves(tmp_path, artifacts):
    folder = start(tmp_path / "parent", artifacts["graph"], {"scalars.so/mine": b""})
    before = tree(tmp_path)
    with pytest.raises(OptgraphError, match="has a folder named 'scalars.so'"):
        write_folder(folder, artifacts["kernels"], force=True)
    assert tree(tmp_path) == before
