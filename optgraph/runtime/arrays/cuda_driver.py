"""The CUDA driver's C interface."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from optgraph.base.errors import OptgraphError

_RELAXED = 2
_OUT_OF_MEMORY = 2
_NOT_READY = 600
_NO_TIMING = 2


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise OptgraphError("this machine has no CUDA driver (libcuda.so.1)") from None


def call(name: str, *arguments: Any) -> None:
    """Integers are passed as 64-bit words, which serves for every parameter that we use."""
    words = (ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)
    status: int = getattr(_library(), name)(*words)
    if status:
        text = ctypes.c_char_p(b"unknown error")
        _library().cuGetErrorString(status, ctypes.byref(text))
        cause = "not enough memory on the GPU" if status == _OUT_OF_MEMORY else "CUDA failed"
        raise OptgraphError(f"{cause}: {name}: {(text.value or b'').decode()} ({status})")


def fetch(name: str, *arguments: Any) -> int:
    """For a function whose first parameter receives its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def device_count() -> int:
    call("cuInit", 0)
    return fetch("cuDeviceGetCount")


def new_event() -> int:
    return fetch("cuEventCreate", _NO_TIMING)


def is_reached(event: int, wait: bool) -> bool:
    if not wait and _library().cuEventQuery(ctypes.c_uint64(event)) == _NOT_READY:
        return False
    call("cuEventSynchronize", event)
    return True


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allows this thread calls, such as allocating, that are no part of a graph being captured."""
    mode = ctypes.c_int(_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    call("cuStreamIsCapturing", stream, ctypes.byref(status))
    return bool(status.value)


def launch(function: int, blocks: int, threads: int, stream: int, parameter: Any) -> None:
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(parameter))
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, None)
