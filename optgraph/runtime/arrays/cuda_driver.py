"""What we ask of the CUDA driver, through NVIDIA's `cuda-bindings`.

Addresses and streams are plain integers, as torch and CuPy give them. Every function raises
`OptgraphError` if the driver refuses, and most need a current context.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NewType

import numpy as np

from optgraph.base.cuda_extra import install_advice
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.system import system

ContextHandle = NewType("ContextHandle", int)
Event = NewType("Event", int)
Module = NewType("Module", int)
Function = NewType("Function", int)


class KernelParameter:
    """A kernel's one parameter: an int64, or a struct of them of up to 4 KB.

    Build it once and launch it many times. Each launch takes a copy, so `words` may be changed in
    place between launches.
    """

    __slots__ = ("_pointers", "pointers_address", "words")

    def __init__(self, words: int | Sequence[int] | Array) -> None:
        self.words: Array = np.array(words, np.int64, order="C", ndmin=1)
        # The driver takes an array with a pointer to each parameter.
        self._pointers = np.array([self.words.ctypes.data], np.uintp)
        self.pointers_address: int = self._pointers.ctypes.data


@functools.cache
def _api() -> ModuleType:
    """The bindings, with the driver started. They are imported late, since a CPU needs neither."""
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise OptgraphError(f"running on a GPU needs {install_advice()}") from None
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:
        raise OptgraphError(f"this machine has no CUDA driver ({system.CUDA_DRIVER})") from None
    if status:
        raise _failure(api, "starting the driver", status)
    return api


def _failure(api: ModuleType, action: str, status: int) -> OptgraphError:
    is_full = status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    cause = "not enough memory on the GPU" if is_full else "CUDA failed"
    text = api.cuGetErrorString(status)[1] or b"unknown error"
    return OptgraphError(f"{cause}: {action}: {text.decode()} ({int(status)})")


def _check(action: str, reply: tuple[int, ...]) -> None:
    """Raise if a call failed. The bindings reply with a status, and then with any results."""
    if reply[0]:
        raise _failure(_api(), action, reply[0])


def _result(action: str, reply: tuple[int, ...]) -> int:
    """The one result of a call that succeeded."""
    _check(action, reply)
    return int(reply[1])


def device_count() -> int:
    return _result("counting the devices", _api().cuDeviceGetCount())


def _device(number: int) -> int:
    return _result("finding a device", _api().cuDeviceGet(number))


def _attribute(number: int, attribute: int) -> int:
    return _result("describing a device", _api().cuDeviceGetAttribute(attribute, _device(number)))


def compute_capability(number: int) -> int:
    """A GPU's compute capability as one number: 90 for sm_90."""
    names = _api().CUdevice_attribute
    major = _attribute(number, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    minor = _attribute(number, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return 10 * major + minor


def retain_primary_context(number: int) -> ContextHandle:
    reply = _api().cuDevicePrimaryCtxRetain(_device(number))
    return ContextHandle(_result("opening a device", reply))


def push_context(context: ContextHandle) -> None:
    _check("entering a context", _api().cuCtxPushCurrent(context))


def pop_context() -> None:
    _check("leaving a context", _api().cuCtxPopCurrent())


def synchronize_context() -> None:
    _check("waiting for the GPU", _api().cuCtxSynchronize())


def allocate(length: int) -> int:
    return _result("allocating memory", _api().cuMemAlloc(length))


def free(address: int) -> None:
    _check("freeing memory", _api().cuMemFree(address))


def allocate_pinned(length: int) -> int:
    """Host memory, which the GPU copies to and from while the host runs on."""
    return _result("allocating pinned memory", _api().cuMemHostAlloc(length, 0))


def free_pinned(address: int) -> None:
    _check("freeing pinned memory", _api().cuMemFreeHost(address))


def zero_async(address: int, length: int, stream: int) -> None:
    _check("zeroing memory", _api().cuMemsetD8Async(address, 0, length, stream))


def copy_to_device(target: int, source: int, length: int) -> None:
    _check("copying to the GPU", _api().cuMemcpyHtoD(target, source, length))


def copy_to_host(target: int, source: int, length: int) -> None:
    _check("copying from the GPU", _api().cuMemcpyDtoH(target, source, length))


def copy_to_host_async(target: int, source: int, length: int, stream: int) -> None:
    _check("copying from the GPU", _api().cuMemcpyDtoHAsync(target, source, length, stream))


def copy_on_device_async(target: int, source: int, length: int, stream: int) -> None:
    _check("copying on the GPU", _api().cuMemcpyDtoDAsync(target, source, length, stream))


def create_event() -> Event:
    """An event that keeps no time, which makes it cheaper to record."""
    api = _api()
    reply = api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    return Event(_result("creating an event", reply))


def destroy_event(event: Event) -> None:
    _check("destroying an event", _api().cuEventDestroy(event))


def record_event(event: Event, stream: int) -> None:
    _check("recording an event", _api().cuEventRecord(event, stream))


def is_event_reached(event: Event) -> bool:
    api = _api()
    reply = api.cuEventQuery(event)
    if reply[0] == api.CUresult.CUDA_ERROR_NOT_READY:
        return False
    _check("asking after an event", reply)
    return True


def synchronize_event(event: Event) -> None:
    """Makes the host wait for the event."""
    _check("waiting for an event", _api().cuEventSynchronize(event))


def stream_wait_event(stream: int, event: Event) -> None:
    """Makes the stream's later work wait for the event. The host runs on."""
    _check("ordering two streams", _api().cuStreamWaitEvent(stream, event, 0))


def is_capturing(stream: int) -> bool:
    return bool(_result("asking after a capture", _api().cuStreamIsCapturing(stream)))


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Allows this thread calls, such as allocating, that are no part of a graph being captured."""
    api = _api()
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    reply = api.cuThreadExchangeStreamCaptureMode(relaxed)
    _check("relaxing the capture mode", reply)
    try:
        yield
    finally:
        _check("restoring the capture mode", api.cuThreadExchangeStreamCaptureMode(reply[1]))


def load_module(image: bytes) -> Module:
    """Loads a cubin or PTX into the current context."""
    # PTX must end in a zero, which does no harm to a cubin.
    return Module(_result("loading kernels", _api().cuModuleLoadData(image + b"\0")))


def get_function(module: Module, name: str) -> Function:
    reply = _api().cuModuleGetFunction(module, name.encode())
    return Function(_result(f"finding the kernel {name}", reply))


def launch(
    function: Function, blocks: int, threads: int, stream: int, parameter: KernelParameter
) -> None:
    reply = _api().cuLaunchKernel(
        function, blocks, 1, 1, threads, 1, 1, 0, stream, parameter.pointers_address, 0
    )
    _check("launching a kernel", reply)
