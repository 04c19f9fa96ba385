"""Run the compiler in a child process, so that a training process never holds ONNX or TVM.

Importing TVM costs 170 MiB, replaces the crash handler and the exception hook, and may start
CUDA. A child serves one job at a time, and exits when it has been idle for a while.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.compiler import extensions

_IDLE_SECONDS = 15
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve(int(sys.argv[1]))"


def in_child(job: Callable[..., bytes], *arguments: Any) -> bytes:
    """`job(*arguments)`, with this process's module path and registered extensions."""
    try:
        child, is_new = _idle.pop(), False
    except IndexError:
        child, is_new = _Child(), True
    try:
        child.connection.send((_module_path(), extensions.modules()))
        child.connection.send((job, arguments))
        answer: bytes | Exception = child.connection.recv()
    except (EOFError, OSError):
        cause = child.stop()
        if is_new:
            raise OptgraphError(f"the compiler's process ended early: {cause}") from None
        return in_child(job, *arguments)
    except BaseException:
        child.stop()
        raise
    _idle.append(child)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _module_path() -> list[str]:
    return [os.path.realpath(folder) for folder in sys.path if isinstance(folder, str)]


class _Child:
    def __init__(self) -> None:
        try:
            self.connection, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, str(theirs.fileno()), *_module_path()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent to act on
                )
        except OSError as error:
            raise OptgraphError(f"cannot start the compiler's process: {error}") from None

    def stop(self) -> str:
        """Returns how it ended. After a fork it is not our child, and `kill` leaves it alone."""
        self.connection.close()
        self._process.kill()
        status = self._process.wait()
        with self._log:
            start = max(os.fstat(self._log.fileno()).st_size - 2000, 0)
            output = os.pread(self._log.fileno(), 2000, start).decode(errors="replace")
        return f"exit status {status}\n{output}".strip()


_idle: list[_Child] = []


def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


atexit.register(_stop_idle)
os.register_at_fork(after_in_child=_stop_idle)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while connection.poll(_IDLE_SECONDS):
            connection.send(_answer(connection))
    os._exit(0)  # there is nothing to save, and tearing TVM down takes a second


def _answer(connection: Connection) -> bytes | Exception:
    sys.path[:], modules = connection.recv()
    request = connection.recv_bytes()
    try:
        importlib.invalidate_caches()
        for module in modules:
            importlib.import_module(module)
        job, arguments = pickle.loads(request)
        return bytes(job(*arguments))
    except OptgraphError as error:
        return OptgraphError(str(error))
    except Exception:
        return RuntimeError(f"the compiler failed:\n{traceback.format_exc()}")
