"""Stand-ins for CuPy, and for CUDA in a torch that was built without it, on the emulated driver.

torch's tensors are real ones, whose device is a card. An operator on them waits for the current
stream and is computed on the host. As in both libraries, freed memory goes back to a pool that
reuses it on one stream, without waiting.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver
from torch.utils import _pytree

from optgraph.runtime.arrays import cuda_driver, dlpack
from optgraph.runtime.arrays.cuda import cuda_device
from optgraph.runtime.arrays.region import Region
from tests.cuda.streams import capture, checked, new_stream

_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10;
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, 0); }
  Device exchangeDevice(Device) const override { return getDevice(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
"""


def on_card(number):
    return cuda_device(number, None).context.current()


class Block:
    """Owns some of a pool's memory."""


class Pool:
    """A framework's current streams and its memory."""

    def __init__(self):
        self.streams, self.sizes = [0, 0], []

    def allocate(self, number, length):
        """A region of bytes."""
        with on_card(number):
            address = _pool_allocate(max(length, 1))
        self.sizes.append(length)
        memory = Region.dense(address, [max(length, 1)], np.dtype(np.uint8), owner=Block())
        weakref.finalize(memory.owner, _free, number, address, self.streams[number]).atexit = False
        return memory

    def copy(self, number, target, source, length):
        with on_card(number):
            cuda_driver.copy_on_device_async(target, source, length, self.streams[number])

    def wait(self, number):
        with on_card(number):
            checked(driver.cuStreamSynchronize(self.streams[number]))

    @contextlib.contextmanager
    def stream(self, number=0):
        """A new one, which starts when all earlier work has ended."""
        before = self.streams[number]
        with on_card(number):
            cuda_driver.synchronize_context()
            self.streams[number] = new_stream()
        try:
            yield self.streams[number]
        finally:
            self.streams[number] = before

    @contextlib.contextmanager
    def graph(self):
        """Gives a function that replays what the block captured."""

        def replay():
            with on_card(0):
                graph.launch(self.streams[0])

        with self.stream() as stream, on_card(0), capture(stream) as graph:
            yield replay


def _pool_allocate(length):
    address, stand_in = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1")
    assert not stand_in.pool_allocate(ctypes.byref(address), ctypes.c_size_t(length))
    return address.value


def _free(number, address, stream):
    with on_card(number):
        assert not ctypes.CDLL("libcuda.so.1").pool_free(*map(ctypes.c_uint64, (address, stream)))


class Pooled:
    """A DLPack producer's array. Its values arrive on the producer's stream."""

    def __init__(self, pool, values):
        self._pool, self._values = pool, np.array(values, order="C")
        memory = pool.allocate(0, values.nbytes)
        self.region = Region.dense(memory.address, values.shape, values.dtype, owner=memory.owner)
        pool.sent = [*getattr(pool, "sent", ()), self._values]
        pool.copy(0, memory.address, self._values.ctypes.data, values.nbytes)

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream, max_version=None):
        with on_card(0):
            cuda_driver.record_event(event := cuda_driver.create_event(), self._pool.streams[0])
            cuda_driver.stream_wait_event(stream, event)
        return dlpack.export(self.region, (dlpack.CUDA, 0), max_version)


class CupyView:
    """CuPy's view of one of our arrays. What is computed from it is NumPy's, on the host."""

    device = contextlib.nullcontext()

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __getitem__(self, index):
        return CupyView(self._array[index])

    def __setitem__(self, index, values):
        self._array[index] = values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._array, dtype)

    def __len__(self):
        return len(self._array)

    def __neg__(self):
        return -np.asarray(self)

    def sum(self):
        return np.asarray(self).sum()

    def view(self, dtype):
        return self._with([self._array.nbytes // np.dtype(dtype).itemsize], np.dtype(dtype))

    def reshape(self, shape):
        return self._with(shape, self._array.dtype)

    def _with(self, shape, dtype):
        region = Region.dense(self._array.ctypes.data, shape, dtype, owner=self._array)
        return CupyView(self._array.place.wrap(region))


def _cupy_functions(monkeypatch):
    """The functions of CuPy's that library stages may call. They have NumPy's arguments."""
    modes = []

    @contextlib.contextmanager
    def errstate(linalg):
        modes.append(linalg)
        try:
            yield
        finally:
            modes.pop()

    def on_host(function):
        def call(*given, **options):
            return function(
                *(np.asarray(x) if type(x) is CupyView else x for x in given), **options
            )

        return call

    def qr(x):
        assert modes == ["raise"], "CuPy would ignore a failure"
        return np.linalg.qr(x)

    def eigh(x):
        assert modes == ["raise"] and x.ndim == 2, "CuPy would ignore a failure, or be slow"
        return np.linalg.eigh(x)

    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(errstate=errstate))
    names = """amax amin argsort concatenate diagonal isfinite isnan maximum ones_like stack
        take_along_axis where zeros_like"""
    functions = {name: on_host(getattr(np, name)) for name in names.split()}
    linalg = SimpleNamespace(qr=qr, eigh=eigh)
    return functions | {"linalg": linalg, "float32": np.float32, "float64": np.float64}


def install_cupy(monkeypatch):
    """Gives its pool and its class of arrays."""
    pool = Pool()

    def alloc(length):
        return SimpleNamespace(memory=(memory := pool.allocate(0, length)), ptr=memory.address)

    cuda = SimpleNamespace(
        get_current_stream=lambda number: SimpleNamespace(ptr=pool.streams[number]),
        Device=lambda number: contextlib.nullcontext(),
        alloc=alloc,
    )
    cupy = SimpleNamespace(cuda=cuda, __name__="cupy", from_dlpack=CupyView)
    vars(cupy).update(_cupy_functions(monkeypatch))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return pool, functools.partial(type("ndarray", (Pooled,), {"__module__": "cupy"}), pool)


TORCH = Pool()


def install_torch(monkeypatch):
    """Gives its pool."""
    _register()

    def current_stream(number):
        return SimpleNamespace(cuda_stream=TORCH.streams[number])

    def is_current_stream_capturing():
        with on_card(0):
            return cuda_driver.is_capturing(TORCH.streams[0])

    for function in (current_stream, is_current_stream_capturing):
        monkeypatch.setattr(torch.cuda, function.__name__, function)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "from_dlpack", _from_dlpack)
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", lambda x, memo: x.detach().clone())
    return TORCH


def _from_dlpack(array):
    return torch.utils.dlpack.from_dlpack(array.__dlpack__(max_version=(1, 0)))


@functools.cache
def _register():
    home, path = Path(torch.__file__).parent, Path(os.environ["EMULATED_CUDA"], "guard.so")
    if not path.exists():
        scratch = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-xc++", "-"]
        command += ["-xnone", home / "lib/libc10.so", "-o", scratch]
        plain = os.environ | {"LD_PRELOAD": ""}
        subprocess.run(command, input=_GUARD, text=True, check=True, env=plain)
        scratch.replace(path)
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_compute, "CUDA")
    # torch's own `abs` would resize an empty result, which the fallback cannot do.
    for name in ("copy_", "abs"):
        aten.impl(name, functools.partial(_compute, getattr(torch.ops.aten, name).default), "CUDA")
    return ctypes.CDLL(path), fallback, aten


def _like(host, number):
    memory = TORCH.allocate(number, host.untyped_storage().nbytes() + 7 & ~7 or 8)
    flat = torch.utils.dlpack.from_dlpack(dlpack.export(memory, (dlpack.CUDA, number), (1, 0)))
    return flat.view(host.dtype).as_strided(host.shape, host.stride(), host.storage_offset())


def _transfer(target, source):
    number = (target if target.is_cuda else source).device.index
    storages = target.untyped_storage(), source.untyped_storage()
    TORCH.copy(number, *(x.data_ptr() for x in storages), min(x.nbytes() for x in storages))
    TORCH.wait(number)


def _compute(operator, *arguments, **options):
    if operator.is_view:
        return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)
    pairs, device = [], options.get("device")

    def on_host(x):
        if not (torch.is_tensor(x) and x.is_cuda):
            return x
        flat = torch.empty(-(-x.untyped_storage().nbytes() // 8) * 8, dtype=torch.uint8)
        pairs.append((x, flat.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())))
        _transfer(pairs[-1][1], x)
        return pairs[-1][1]

    options |= {"device": "cpu"} if device else {}
    host_arguments, host_options = _pytree.tree_map(on_host, (arguments, options))
    results = operator(*host_arguments, **host_options)
    cards = {x.device.index for x, _ in pairs}
    assert len(cards) < 2 or "copy" in operator.name(), f"{operator} on two cards"

    def on_device(x):
        if not torch.is_tensor(x) or any(x is given for given in arguments):
            return x
        made = next((old for old, host in pairs if host is x), None)
        if made is None:
            made = _like(x, (device.index or 0) if device else min(cards))
        if "empty" not in operator.name():
            _transfer(made, x)
        return made

    return _pytree.tree_map(on_device, results)
