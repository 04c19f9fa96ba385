"""The compiler runs in a process of its own, behind a cache."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest

import optgraph
from optgraph import OptgraphError
from optgraph.api import build, cache
from optgraph.compiler import process
from tests.support import ROOT, run_python
from tests.warm import run_with_torch, set_idle_seconds

MANIFEST = {"parameters": {"w": [9]}, "optimizer": "sgd"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """Gives the names of the jobs that this process and its forks have asked for."""
    (log := tmp_path / "jobs").touch()

    def logged(job, *arguments):
        with log.open("a") as file:
            print(job.__name__, file=file)
        return process.in_child(job, *arguments)

    monkeypatch.setattr(build, "in_child", logged)
    return lambda: log.read_text().split()


def own_id():
    return str(os.getpid()).encode()


def crash():
    print("the last words", flush=True)
    os._exit(7)


def hang():
    os.kill(os.getppid(), signal.SIGUSR1)
    threading.Event().wait()


@pytest.mark.slow
def test_a_training_process_imports_no_compiler_cold_or_warm(folder):
    code = """
        import sys, torch, optgraph.torch
        w = torch.ones(3, requires_grad=True)
        w.sum().backward()
        optgraph.torch.AdamW([w], lr=0.5, weight_decay=0).step()
        assert torch.allclose(w, torch.tensor(0.5))
        assert not {"tvm", "tvm_ffi", "onnx", "onnx_ir", "z3", "rich"} & sys.modules.keys()
        print(len(sys.modules["optgraph.compiler.process"]._idle))
    """
    assert [run_with_torch(code), run_with_torch(code)] == ["1\n", "0\n"]


def test_a_new_manifest_with_known_kernels_builds_none(folder, jobs):
    optgraph.compile(MANIFEST)
    first = jobs()
    optgraph.compile({"parameters": {"other": [5, 7]}, "optimizer": {"kind": "sgd", "lr": 3}})
    assert "object_file" in first and jobs() == [*first, "graph", "plan"]


def test_ranks_that_start_together_build_once(folder, jobs):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(3)

    def work():
        start.wait()
        optgraph.compile(MANIFEST)

    ranks = [context.Process(target=work) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert jobs() == ["graph", "plan", "object_file", "object_file"]
    assert all(path.is_file() for path in folder.iterdir())


def test_the_cache_keeps_what_was_used_last_and_what_is_not_its_own(folder, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST_SIZE", 3500)
    folder.mkdir()
    (folder / "graph-notes").write_bytes(bytes(9000))
    made = []
    for key in "abcadacb":
        cache.cached("graph", key, lambda key=key: made.append(key) or bytes(1000))
        for path in folder.iterdir():  # time passes
            os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))
    assert made == list("abcdb")
    assert len(list(folder.iterdir())) == 4 and (folder / "graph-notes").exists()


def test_a_cache_with_room_is_measured_once(folder, monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    for key in range(5):
        cache.cached("graph", key, lambda: bytes(1000))
    assert scans == [folder]


def test_one_child_serves_many_jobs_and_is_replaced_when_it_has_gone():
    first = process.in_child(own_id)
    assert process.in_child(own_id) == first != own_id()
    os.kill(int(first), signal.SIGKILL)
    assert process.in_child(own_id) != first


def test_an_idle_child_ends_and_the_next_job_gets_a_new_one():
    first = process.in_child(own_id)
    process.in_child(set_idle_seconds, 0.01)
    ending = os.waitid(os.P_PID, int(first), os.WEXITED | os.WNOWAIT)
    assert (ending.si_code, ending.si_status) == (os.CLD_EXITED, 0)
    assert process.in_child(own_id) != first


def test_a_fork_leaves_the_parents_child_alone():
    before = process.in_child(own_id)
    fork = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(process.in_child(own_id) == before)
    )
    fork.start()
    fork.join()
    assert fork.exitcode == 0 and process.in_child(own_id) == before


def test_a_crash_is_an_error_with_its_output():
    with pytest.raises(OptgraphError, match=r"ended early: exit status 7\s+the last words"):
        process.in_child(crash)


def test_an_interrupt_ends_the_child():
    child, before = (
        process.in_child(own_id),
        signal.signal(signal.SIGUSR1, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            process.in_child(hang)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(ProcessLookupError):
        os.kill(int(child), 0)


def test_an_alarms_own_error_is_not_taken_for_a_crash():
    def give_up(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            process.in_child(hang)
    finally:
        signal.signal(signal.SIGUSR1, before)


HABITS = {
    "closed streams": "os.closerange(0, 3)",
    "a removed working directory": "os.chdir(folder); os.rmdir(folder)",
    "a module named like a standard one": (
        "for x in 'random', 'select': pathlib.Path(folder, x + '.py').touch()\n"
        "sys.path.insert(0, folder)"
    ),
    "dying of SIGPIPE": (
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL); process.in_child(bytes)\n"
        "(idle := process._idle[0]._process).kill(); idle.wait()"
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_child_serves_a_program_with(habit, tmp_path):
    start = "import os, pathlib, signal, sys; from optgraph.compiler import process"
    end = "assert process.in_child(bytes, 2) == bytes(2)"
    run_python("\n".join([start, "folder = sys.argv[1]", HABITS[habit], end]), tmp_path)


def test_the_child_ignores_the_environment_if_its_parent_does(tmp_path):
    code = f"""import sys; sys.path.insert(0, {str(ROOT)!r})
from optgraph.compiler import process; process.in_child(bytes)"""
    environment = os.environ | {"PYTHONHOME": str(tmp_path)}
    subprocess.run([sys.executable, "-I", "-c", code], env=environment, check=True)


def test_the_linker_outlives_a_ctrl_c_that_the_program_handles(tmp_path):
    (package := tmp_path / "ziglang").mkdir()
    (package / "__init__.py").touch()
    (package / "zig").write_text("#!/bin/sh\nkill -INT -$PPID\ncp kernel.o out\n")
    (package / "zig").chmod(0o755)
    code = """
        import signal, sys
        from optgraph.compiler.codegen.cpu.linker import link
        sys.path.insert(0, sys.argv[1])
        signal.signal(signal.SIGINT, lambda *_: print("stopping after this epoch"))
        assert link(b"code") == b"code"
    """
    assert "stopping" in run_python(code, tmp_path, start_new_session=True)


@pytest.mark.slow
def test_kernels_load_in_a_python_built_without_memfd_create():
    code = f"""
        import os, pathlib, sys, numpy as np, optgraph
        vars(os).pop("memfd_create", None)
        w = np.ones(9, np.float32)
        assert optgraph.compile({MANIFEST}).bind({{"w": w}}).step({{"w": w}}).applied
        assert sys.platform != "linux" or "memfd:opt" in pathlib.Path("/proc/self/maps").read_text()
    """
    run_python(code)


def test_an_extension_that_compiles_on_import_is_refused(folder, tmp_path):
    """The child would wait for the entry that its parent is waiting for it to make."""
    source = (ROOT / "tests/extensions/toy_rmsprop.py").read_text()
    (tmp_path / "eager.py").write_text(f"{source}\nimport optgraph\noptgraph.compile({MANIFEST})")
    code = """
        import sys, optgraph
        sys.path.insert(0, sys.argv[1])
        try:
            import eager
        except optgraph.OptgraphError as error:
            print(error)
    """
    assert "must not compile while it is imported" in run_python(code, tmp_path, timeout=60)


def test_a_broken_tvm_is_named(folder, tmp_path):
    (tmp_path / "tvm.py").write_text("raise OSError('libtvm is missing')")
    code = f"""
        import sys, optgraph
        sys.path.insert(0, sys.argv[1])
        try:
            optgraph.compile({MANIFEST})
        except optgraph.OptgraphError as error:
            print(error)
    """
    assert "needs a working apache-tvm: libtvm is missing" in run_python(code, tmp_path)
