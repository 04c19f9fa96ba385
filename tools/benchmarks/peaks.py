"""Measures peak memory, of one call or of whole training loops. It needs Linux and glibc."""

import ctypes
import functools
import gc
import multiprocessing
import multiprocessing.dummy
import re
import traceback
from pathlib import Path
from typing import NamedTuple

# Each process of `train_in_turns` is a fork of one that has imported these.
_PRELOADED = ["optgraph.torch", "torch._dynamo", "transformers.trainer"]
_FEWEST_ITERATIONS = 3


class Usage(NamedTuple):
    peak_bytes: int
    iteration_ms: float


def peak_of(call):
    """By how many bytes the resident set peaks above its level before the call."""
    # Memory that is free but still resident would hide some of what the call needs.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before


def status_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def train_in_turns(run, loops, seconds):
    """The `Usage` of each training loop, by name. Each has a process, and they take turns.

    A loop is a function `train(is_tiny, goes_on)` that makes a model and trains it. After each
    iteration it calls `goes_on()`, and ends if that is false. It first trains a tiny model, so that
    loading code does not count in its peak.
    """
    context = multiprocessing.dummy  # whose processes are threads
    if not run.is_tiny:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
    pipes, processes = {}, []
    for name, train in loops.items():
        pipes[name], theirs = context.Pipe()
        process = context.Process(target=_train_on_request, args=(theirs, train, run.is_tiny))
        process.daemon = True
        process.start()
        theirs.close()
        processes.append(process)
        _answer(pipes[name])
    turns = {name: functools.partial(_ask, pipe, True) for name, pipe in pipes.items()}
    times = run.medians(turns, seconds, fewest=_FEWEST_ITERATIONS)
    usages = {name: Usage(_ask(pipe, False), times[name]) for name, pipe in pipes.items()}
    for process in processes:
        process.join()
    return usages


def _train_on_request(pipe, train, is_tiny):
    """Takes an iteration for each `True` that it is sent. Answers `False` with its peak."""

    def goes_on():
        pipe.send(None)
        return pipe.recv()

    try:
        if not is_tiny:
            train(True, lambda: False)
        pipe.send(peak_of(lambda: train(is_tiny, goes_on)))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def _ask(pipe, message):
    pipe.send(message)
    return _answer(pipe)


def _answer(pipe):
    answer = pipe.recv()
    if isinstance(answer, Exception):
        raise answer
    return answer
