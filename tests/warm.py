"""Processes that start without seconds of imports: forks of a server, and a compiler that stays.

The server has imported torch but nothing of optgraph, so to optgraph a fork is a new process. A
test of how Python starts or exits, or of whether torch gets imported, needs
`tests.support.run_python`.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Making any torch optimizer imports torch._dynamo.
_PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def run_with_torch(code, *arguments, timeout=300):
    """Runs Python source in a process of its own, which must succeed. Returns its output."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(textwrap.dedent(code))
        script.flush()
        result = _run([script.name, *arguments], [os.environ.copy()], timeout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_ranks(count, script, *arguments, timeout=600):
    """Runs a script on several ranks as torchrun does, and returns a `CompletedProcess`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": "1",
    }
    environments = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)]
    return _run([script, *arguments], environments, timeout)


def _run(command, environments, timeout):
    """Runs a script once in each environment, all at once. The first to fail ends the others."""
    context, command = multiprocessing.get_context("forkserver"), list(map(str, command))
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, "stdout"), Path(folder, "stderr")]
        for log in logs:
            log.touch()
        with contextlib.ExitStack() as stack:
            processes = []
            for environment in environments:
                process = context.Process(target=_main, args=(command, environment, logs))
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                processes.append(process)
            status, cause = _first_failure(processes, timeout)
        output, errors = (log.read_text(errors="replace") for log in logs)
    return subprocess.CompletedProcess(command, status, output, errors + cause)


def _first_failure(processes, timeout):
    """Waits for the processes. Returns an exit status, and what a log cannot say of its cause."""
    running, deadline = {x.sentinel: x for x in processes}, time.monotonic() + timeout
    while running:
        ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
        if not ended:
            return 1, f"still running after {timeout} seconds"
        # A rank that was killed is the cause of the others' errors, and its status is the least.
        statuses = sorted(running.pop(sentinel).exitcode for sentinel in ended)
        if statuses[0] < 0:
            return statuses[0], f"ended by {signal.Signals(-statuses[0]).name}"
        if statuses[-1]:
            return statuses[-1], ""
    return 0, ""


def _main(command, environment, logs):
    for stream, log in zip((sys.stdout, sys.stderr), logs, strict=True):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    multiprocessing.set_start_method(None, force=True)  # as in a new process
    if "OMP_NUM_THREADS" in environment:  # which torch read when the server imported it
        sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if "RANK" in environment:
        keep_the_compiler()
    sys.argv[:] = command
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


def keep_the_compiler():
    """Starts the compiler's process if there is none, and has it stay for as long as this one.

    Otherwise it would end during each long test, and the next would wait for it to import TVM. It
    runs no kernel, so it is spared the emulated GPU's driver and sanitizer.
    """
    from optgraph.compiler import process

    names = ("LD_PRELOAD", "LD_LIBRARY_PATH") if "EMULATED_CUDA" in os.environ else ()
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        process.in_child(set_idle_seconds, 3600)
    finally:
        os.environ.update(hidden)


def set_idle_seconds(seconds):
    """A job for the compiler's process."""
    from optgraph.compiler import process

    assert process._IDLE_SECONDS > 0
    process._IDLE_SECONDS = seconds
    return b""
