"""The CUDA driver's C interface, and the stream that the caller is working on."""

import collections
import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from optgraph.base.errors import OptgraphError

_RELAXED = 2
_OUT_OF_MEMORY = 2
_COMPUTE_CAPABILITY = (75, 76)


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


class Context:
    """A device's primary context, which torch and CuPy use too."""

    def __init__(self, number: int) -> None:
        self.number, self._process = number, os.getpid()
        self.framework = ""
        self._unreleased: collections.deque[tuple[str, int]] = collections.deque()
        device = fetch("cuDeviceGet", number)
        major, minor = (fetch("cuDeviceGetAttribute", key, device) for key in _COMPUTE_CAPABILITY)
        self.capability = 10 * major + minor
        self._handle = fetch("cuDevicePrimaryCtxRetain", device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise OptgraphError("CUDA cannot be used in a forked child; start it with `spawn`")
        call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2")

    def release(self, name: str, handle: int) -> None:
        """For finalizers, which may run in a forked child, or in a capture that they would end."""
        self._unreleased.append((name, handle))
        with contextlib.suppress(OptgraphError, IndexError), self.current():
            while not is_capturing(self.stream()):
                call(*self._unreleased.popleft())

    def stream(self) -> int:
        """The current one of the framework whose arrays were last shared, or else of torch."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        has_torch = bool(torch and torch.cuda.is_initialized())
        if cupy and (self.framework == "cupy" or not has_torch):
            return int(cupy.cuda.get_current_stream(self.number).ptr)
        return int(torch.cuda.current_stream(self.number).cuda_stream) if torch and has_torch else 0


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
