"""DLPack's structs, for the types and devices that NumPy does not share."""

import ctypes
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.runtime.arrays.region import Region

CPU, CUDA, PINNED = 1, 2, 3
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def dtype_code(dtype: str) -> int:
    """A type's DLDataType (code, bits, lanes), read as one word."""
    code = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}[dtypes.NUMPY[dtype].kind]
    return code | 8 * dtypes.itemsize(dtype) << 8 | 1 << 16


def capsule_pointer(capsule: object, name: bytes) -> int:
    """The address in a capsule with this name, and 0 for any other object."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
    except ValueError:
        return 0


def _opened(capsule: object) -> tuple[_Tensor, int | None]:
    """The tensor in a DLPack capsule, and its flags if the capsule's version has any."""
    if address := capsule_pointer(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(address)
        return managed.tensor, managed.flags
    if address := capsule_pointer(capsule, b"dltensor"):
        return _Tensor.from_address(address), None
    raise ValueError("it gave no DLPack capsule")


def region_of(value: Any, **options: int) -> Region:
    """The memory of an array that has `__dlpack__`, on any device. `options` go to that call."""
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = value.__dlpack__(**options)
    tensor, flags = _opened(capsule)
    dtype = next((x for name, x in dtypes.NUMPY.items() if dtype_code(name) == tensor.dtype), None)
    if dtype is None:
        raise ValueError("its dtype is not supported")
    # An unconsumed capsule frees the tensor when it goes, so it serves as the owner.
    address, shape = tensor.data + tensor.byte_offset, tensor.shape[: tensor.ndim]
    region = Region.dense(address, shape, dtype, owner=capsule)
    if tensor.strides:
        region.strides = tuple(dtype.itemsize * step for step in tensor.strides[: tensor.ndim])
    # As in NumPy, only a producer that can say "read-only" and does not may be written to.
    region.is_writable = flags is not None and not flags & _READ_ONLY_OR_COPIED
    return region


class _Axes(np.ndarray[tuple[int, int], np.dtype[np.int64]]):
    """An exported region's shape and strides, in two rows. It keeps the region alive."""

    region: Region


def export(region: Region, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """A capsule that describes the region, and keeps its owner alive.

    A consumer may call the deleter on any thread, during an exception or after Python has ended,
    which only one in C survives. So NumPy exports a small array on the host, with its own deleter,
    and we make the tensor in that capsule describe the region.
    """
    steps = [stride // region.dtype.itemsize for stride in region.strides]
    axes = np.array([region.shape, steps], np.int64).view(_Axes)
    axes.region, axes.flags.writeable = region, region.is_writable
    capsule = axes.__dlpack__(max_version=max_version)
    tensor, _ = _opened(capsule)
    tensor.data, tensor.byte_offset = region.address if region.size else 0, 0
    tensor.device[:], tensor.dtype = device, dtype_code(region.dtype.name)
    tensor.ndim = len(region.shape)
    tensor.shape, tensor.strides = (
        ctypes.cast(row.ctypes.data, ctypes.POINTER(ctypes.c_int64)) for row in axes
    )
    return capsule
