"""What is different on Windows. tools/test_on_windows.sh runs this in folders with odd names."""

import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import optgraph
from optgraph import OptgraphError
from optgraph.base.system import system
from optgraph.compiler import process
from tests.support import assert_identical, bound, contents, random_grads, run_command, run_python

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
MANIFEST = {"parameters": {"w": [9]}, "optimizer": "adamw"}


def command(*arguments):
    """The installed program, whose output goes to a pipe and so has the system's code page."""
    program = Path(sysconfig.get_path("scripts"), "optgraph.exe")
    result = subprocess.run([program, *arguments], capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_runs_and_no_path_is_plain():
    assert "site-packages" in optgraph.__file__
    for path in (optgraph.__file__, tempfile.gettempdir(), os.environ["OPTGRAPH_CACHE_DIR"]):
        assert " " in path and not path.isascii()


def test_the_commands_from_a_model_to_its_check():
    Path("modèle").mkdir()
    save_file({"重み": np.ones((4, 3), "f"), "é": np.ones(4, "f")}, "modèle/model.safetensors")
    command("init", "modèle\\model.safetensors", "-o", "mon pas.yaml")
    assert "modèle/model.safetensors" in Path("mon pas.yaml").read_text("utf-8")
    command("compile", "mon pas.yaml")
    assert b"adamw" in command("inspect", "build\\mon pas")
    command("verify", "build/mon pas")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.yaml", "m.json"])
def test_a_manifest_as_notepad_or_powershell_writes_it(name, encoding):
    Path(name).write_text('{\n"parameters": {"é": [2]},\n"optimizer": "sgd"\n}\n', encoding)
    assert b"\r" in Path(name).read_bytes()
    optgraph.compile(name, target="onnx").bind({"é": np.ones(2, "f")}, backend="reference")


@pytest.mark.parametrize("name", ["nul", "CON.safetensors", "aux/a", "run:1", "run.", "what?"])
def test_a_name_that_windows_would_not_keep_is_refused(name):
    program, state = bound(MANIFEST)
    for save in (state.save, program.save):
        with pytest.raises(OptgraphError, match="Windows does not allow the name"):
            save(name)
    assert not list(Path().iterdir())


def test_a_save_waits_for_a_reader_and_otherwise_keeps_the_old_record(monkeypatch):
    program, state = bound(MANIFEST)
    state.save(record := Path("record"))
    before = record.read_bytes()
    state.step(random_grads(program, 0))
    with record.open("rb") as reader:
        with monkeypatch.context() as patch:
            patch.setattr(system, "_PATIENCE_SECONDS", 0.1)
            with pytest.raises(OptgraphError, match="record is open in a program"):
                state.save(record)
        assert [path.read_bytes() for path in Path().iterdir()] == [before]
        threading.Timer(0.3, reader.close).start()
        state.save(record)
    _, loaded = bound(MANIFEST)
    loaded.load(record)
    assert_identical(contents(loaded), contents(state))


def test_a_folder_whose_kernels_are_running_can_be_replaced():
    optgraph.compile(MANIFEST).save("out")
    w = np.ones(9, "f")
    state = optgraph.load("out").bind({"w": w})
    optgraph.compile(MANIFEST | {"optimizer": "sgd"}).save("out")
    assert state.step({"w": w.copy()}).applied
    assert "sgd" in run_command("inspect", "out")


def test_the_compiler_does_not_hold_on_to_the_working_directory():
    code = """
        import os
        from optgraph.compiler import process
        os.mkdir("passing"), os.chdir("passing")
        process.in_child(bytes)
        os.chdir(".."), os.rmdir("passing")
    """
    run_python(code, cwd=Path.cwd())


def test_ended_processes_leave_no_growing_heap_of_files(tmp_path):
    code = f"from tests.support import bound; bound({MANIFEST})[1].step()"
    environment, counts = os.environ | {"TMP": str(tmp_path), "TEMP": str(tmp_path)}, []
    for _ in range(2):
        run_python(code, env=environment)
        counts.append(len(list(tmp_path.rglob("*"))))
    assert 0 < counts[1] <= counts[0]
    assert not list(tmp_path.glob("*.lock"))


def test_ctrl_c_ends_a_wait_for_the_compiler_and_the_next_job_runs():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            process.in_child(time.sleep, 600)
    finally:
        signal.signal(signal.SIGINT, before)
    assert process.in_child(bytes, 2) == bytes(2)


WORKERS = """
import multiprocessing, pickle, torch, optgraph.torch

def from_pickle(run):
    weight, optimizer = pickle.loads(run)
    weight.grad = torch.linspace(-1, 1, len(weight))
    optimizer.step()
    return weight.detach().numpy().tobytes()

if __name__ == "__main__":
    weight = torch.ones(300_000, requires_grad=True)
    run = pickle.dumps((weight, optgraph.torch.Lion([weight], max_grad_norm=1.0)))
    with multiprocessing.Pool(2) as pool:
        results = pool.map(from_pickle, [run, run], chunksize=1)
    assert results == [from_pickle(run)] * 2 and results[0] != weight.detach().numpy().tobytes()
"""


def test_spawned_workers_compile_into_one_cache_and_step_a_pickled_optimizer(tmp_path):
    Path("train.py").write_text(WORKERS, "utf-8")
    environment = os.environ | {"OPTGRAPH_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "train.py"], env=environment, check=True, timeout=600)
    assert all(path.is_file() for path in Path("cache").iterdir())


def test_a_step_keeps_to_torchs_number_of_threads():
    code = """
        import ctypes, os, torch, optgraph.torch
        from ctypes import wintypes

        def threads():
            kernel32, entry = ctypes.WinDLL("kernel32"), (wintypes.DWORD * 7)(28)
            snapshot, count = kernel32.CreateToolhelp32Snapshot(4, 0), 0
            found = kernel32.Thread32First(snapshot, entry)
            while found:
                count += entry[3] == os.getpid()
                found = kernel32.Thread32Next(snapshot, entry)
            return count

        torch.set_num_threads(1)
        weight = torch.ones(1 << 21, requires_grad=True)
        weight.grad, optimizer = torch.ones_like(weight), optgraph.torch.AdamW([weight])
        optgraph.torch.AdamW([torch.ones(1, requires_grad=True)]).step()
        before = threads()
        optimizer.step()
        assert threads() == before
        torch.set_num_threads(2)
        before = threads()
        optimizer.step()
        assert threads() == before + (os.cpu_count() > 1)
    """
    run_python(code)
