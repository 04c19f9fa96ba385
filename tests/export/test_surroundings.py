"""`optgraph export` with no home to write to, and when it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from optgraph.api.cache import cache_folder
from optgraph.export import toolchain
from tests.support import ROOT, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

EXPORT = ["export", "m.yaml", "-o", "out", "--cpu", "baseline"]


@pytest.fixture(autouse=True)
def manifest(in_scratch_folder):
    Path("m.yaml").write_text("parameters: {w: [3]}\noptimizer: sgd")


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("has_a_cache", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_home_that_cannot_be_written(has_a_cache, monkeypatch, tmp_path):
    # Our cache starts with what zig has built in its own, or zig would build its C library anew.
    with contextlib.suppress(FileExistsError):
        usual = toolchain._zig_cache()
        cache_folder().mkdir(exist_ok=True)
        (cache_folder() / "zig").symlink_to(usual)
    (home := tmp_path / "home").touch()  # not even root can make a folder in a file
    monkeypatch.setenv("HOME", str(home))
    unset = ["XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR", *["OPTGRAPH_CACHE_DIR"] * (not has_a_cache)]
    for name in unset:
        monkeypatch.delenv(name, raising=False)
    run_command(*EXPORT)
    assert Path("out/liboptgraph.a").stat().st_size


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_no_temporary_folder(number, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    (compiler := tmp_path / "cc").write_text("#!/bin/sh\ntouch started\nexec sleep 100\n")
    compiler.chmod(0o755)
    path = os.pathsep.join(map(str, [ROOT, ROOT / "passes"]))
    environment = os.environ | {"TMPDIR": str(temporary), "CC": str(compiler), "PYTHONPATH": path}
    command = [sys.executable, "-m", "optgraph", *EXPORT]
    with subprocess.Popen(command, env=environment, start_new_session=True) as export:
        try:
            wait_until(lambda: any(temporary.glob("*/started")))
        finally:
            os.killpg(export.pid, number)
    wait_until(lambda: not any(temporary.iterdir()))
