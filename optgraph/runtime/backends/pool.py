"""The threads that run kernels.

TVM's own pool uses half the cores, pins its caller to one of them, spins while idle and hangs
after a fork. These workers sleep between steps, take the caller's floating-point mode, and are
made anew in a forked child. A whole step is one native call, made without the GIL.
"""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optgraph.runtime.backends.library import load_helper

_POINTER = ctypes.c_void_p
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, ctypes.c_int64, _POINTER)
_RUN_ON_TEAM = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, ctypes.c_int64, _POINTER, ctypes.c_int32)
_NO_THREAD = ctypes.c_ulong(-1).value
_LIBC = ctypes.PyDLL(None)
_current_core = getattr(_LIBC, "sched_getcpu", lambda: -1)


class _Worker(ctypes.Structure):
    _fields_ = (("start", _POINTER), ("job", _POINTER), ("left", ctypes.c_int64))
    thread = 0
    avoided_core = -1

    def avoid(self, core: int) -> None:
        """Keep off the caller's core.

        While other threads spin, as torch's do after each operator, no core looks idle, and
        Linux wakes a worker on the core of its waker, where it is of no help.
        """
        self.avoided_core = core
        allowed = os.sched_getaffinity(0)
        bits = sum(1 << other for other in allowed - {core} or allowed)
        size = 8 * (max(allowed) // 64 + 1)
        mask = bits.to_bytes(size, "little")
        _LIBC.pthread_setaffinity_np(ctypes.c_ulong(self.thread), ctypes.c_size_t(size), mask)


_idle: list[_Worker] = []
_is_forked = False


def _forget_threads() -> None:
    global _is_forked
    _is_forked = True
    _idle.clear()


os.register_at_fork(after_in_child=_forget_threads)


@dataclass(frozen=True)
class Team:
    """The threads of a host's OpenMP runtime."""

    # Its GOMP_parallel.
    parallel: Any
    size: Callable[[], int]


class Pool:
    def __init__(self, target: str, threads: int) -> None:
        run, self._serve, run_on_team = load_helper("pool.ll", target)
        self._run, self._run_on_team = _RUN(run), _RUN_ON_TEAM(run_on_team)
        self.team: Team | None = None
        self._helpers = range(threads - 1)
        # Ends with a null.
        self._listed = (_POINTER * (len(self._helpers) + 1))()

    def run(self, tasks: int, count: int) -> None:
        """Run the table of `plan.Task` rows at this address, on this thread and its helpers."""
        # OpenMP hangs in a forked child.
        if self.team and not _is_forked:
            # The whole team, or OpenMP would end the other threads and start them again.
            failures = self._run_on_team(tasks, count, self.team.parallel, self.team.size())
        else:
            failures = self._run_on_workers(tasks, count)
        if failures:
            raise RuntimeError(f"{failures} kernel calls failed")

    def _run_on_workers(self, tasks: int, count: int) -> int:
        helpers = self._helpers[: self.team.size() - 1] if self.team else self._helpers
        workers = [worker for _ in helpers if (worker := _take_worker(self._serve))]
        try:
            core = _current_core()
            for place, worker in enumerate(workers):
                if worker.avoided_core != core >= 0:
                    worker.avoid(core)
                self._listed[place] = ctypes.addressof(worker)
            self._listed[len(workers)] = None
            return int(self._run(tasks, count, self._listed))
        finally:
            _idle.extend(workers)


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """One of Python's portable thread functions, without retyping the shared `pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _take_worker(serve: int) -> _Worker | None:
    try:
        return _idle.pop()
    except IndexError:
        return _start_worker(serve)


def _start_worker(serve: int) -> _Worker | None:
    """None if the system has no thread to give; the others then do its share."""
    start = _python("PyThread_allocate_lock", _POINTER)()
    if not start:
        return None
    _python("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(start, 0)
    worker = _Worker(start)
    spawn = _python("PyThread_start_new_thread", ctypes.c_ulong, _POINTER, _POINTER)
    worker.thread = spawn(serve, ctypes.addressof(worker))
    if worker.thread == _NO_THREAD:
        _python("PyThread_free_lock", None, _POINTER)(start)
        return None
    # Its memory, like its thread, lasts as long as the process.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(worker))
    return worker
