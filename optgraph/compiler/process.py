"""Run the compiler in a child process, so that a training process never holds ONNX or TVM.

Importing TVM costs 170 MiB, replaces the crash handler and the exception hook, and may start
CUDA. A child serves one job at a time, and exits when it has been idle for a while.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from optgraph.base import extensions
from optgraph.base.errors import OptgraphError
from optgraph.base.files import read_part
from optgraph.base.system import system

_IDLE_SECONDS = 15
_MAIN = f"import sys; sys.path[:] = sys.argv[1:-1]; import {__name__} as m; m.serve(sys.argv[-1])"


def start_preloading(job: Callable[[], bytes]) -> None:
    """Start two children if none is idle: one for the next job, and one that runs `job`.

    `job` imports TVM, so that it is ready by the time that the other has built the graph.
    """
    if not _idle and not _is_child:
        preloading = _Child()
        preloading.send(job, ())
        preloading.is_preloading = True
        _idle.extend([preloading, _Child()])


def keep_only_preloaded() -> None:
    """Stop the idle children that have not imported TVM, if there is one that has."""
    if not any(child.is_preloading for child in _idle):
        return
    for child in [child for child in _idle if not child.is_preloading]:
        with contextlib.suppress(ValueError):  # Another thread has taken it.
            _idle.remove(child)
            child.stop()


def in_child(job: Callable[..., bytes], *arguments: object) -> bytes:
    """Run `job(*arguments)` in a child that has our module path and registered extensions."""
    try:
        child, is_new = _idle.pop(), False
    except IndexError:
        child, is_new = _Child(), True
    try:
        if child.is_preloading:
            child.is_preloading = False
            child.connection.recv()  # if that job failed, this one will say why
        # An idle child with something to read has ended. Writing to it
        # would kill a program that does not ignore SIGPIPE.
        if child.connection.poll():
            raise EOFError
        child.send(job, arguments)
        answer: bytes | Exception = child.connection.recv()
    except (EOFError, ConnectionError):  # not OSError: an alarm's handler may raise TimeoutError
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


def refuse_if_child() -> None:
    """Raise an error in the compiler's own process.

    Call it before waiting for another process's work. That may be the parent, which waits for us.
    """
    if _is_child:
        raise OptgraphError(
            "a module that registers an optimizer or a codec must not compile while it is "
            "imported, since the compiler's process imports it too"
        )


def _module_path() -> list[str]:
    """The child's `sys.path`.

    The standard library comes first, since a user's random.py may have joined the path after ours
    was imported.
    """
    folders = [str(Path(os.__file__).parent), str(system.STANDARD_EXTENSIONS)]
    for folder in sys.path:
        with contextlib.suppress(FileNotFoundError):  # the working directory may be gone
            if isinstance(folder, str):
                folders.append(os.path.realpath(folder))
    return folders


class _Child:
    """One compiler process, and our end of the pipe to it."""

    def __init__(self) -> None:
        self.is_preloading = False
        python = [sys.executable, "-E"] if sys.flags.ignore_environment else [sys.executable]
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            command = [*python, "-c", _MAIN, *_module_path()]
            self._process, self.connection = system.start_with_pipe(command, self._log)
        except OSError as error:
            raise OptgraphError(f"cannot start the compiler's process: {error}") from None

    def send(self, job: Callable[..., bytes], arguments: tuple[object, ...]) -> None:
        self.connection.send((_module_path(), extensions.modules()))
        self.connection.send((job, arguments))

    def stop(self) -> str:
        """End the process, and return its exit status with the end of its output.

        After a fork it is not our child, and `kill` leaves it alone.
        """
        self.connection.close()
        self._process.kill()
        status = self._process.wait()
        with self._log:
            start = max(os.fstat(self._log.fileno()).st_size - 2000, 0)
            output = read_part(self._log.fileno(), start, 2000).decode(errors="replace")
        return f"exit status {status}\n{output}".strip()


_idle: list[_Child] = []
_is_child = False


def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


atexit.register(_stop_idle)
system.register_at_fork(after_in_child=_stop_idle)


def serve(pipe: str) -> None:
    """The child's main loop: answer the jobs that come through this pipe, and exit when idle."""
    global _is_child
    _is_child, connection = True, system.inherited_pipe(pipe)
    gc.set_threshold(20_000)  # At Python's 700, collections slow the imports and the tracing.
    with contextlib.suppress(EOFError, ConnectionError):
        while connection.poll(_IDLE_SECONDS):
            sys.path[:], modules = connection.recv()
            connection.send(_answer(modules, connection.recv_bytes()))
    os._exit(0)  # there is nothing to save, and tearing TVM down takes a second


def _answer(modules: Iterable[str], request: bytes) -> bytes | Exception:
    """Run one pickled job, and return its result or the error to raise in the parent."""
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
