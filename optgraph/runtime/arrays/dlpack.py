"""DLPack's structs, for the types and devices that NumPy does not share."""

import ctypes
import math
from typing import Any

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.runtime.arrays import layout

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


def capsule_pointer(capsule: Any, name: bytes) -> int:
    """0 unless `capsule` is a capsule of this name."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
    except ValueError:
        return 0


def _opened(capsule: Any) -> tuple[_Tensor, int | None]:
    """The tensor, and its flags if the producer has any."""
    if address := capsule_pointer(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(address)
        return managed.tensor, managed.flags
    if address := capsule_pointer(capsule, b"dltensor"):
        return _Tensor.from_address(address), None
    raise ValueError("it gave no DLPack capsule")


def view_of(value: Any, **options: Any) -> Array:
    """A view at the producer's address, whichever device that is on."""
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = value.__dlpack__(**options)
    tensor, flags = _opened(capsule)
    dtype = next((x for name, x in dtypes.NUMPY.items() if dtype_code(name) == tensor.dtype), None)
    if dtype is None:
        raise ValueError("its dtype is not supported")
    shape = tensor.shape[: tensor.ndim]
    row_major = [math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim)]
    steps = tensor.strides[: tensor.ndim] if tensor.strides else row_major
    # An unconsumed capsule frees the tensor when it goes, so it serves as the owner.
    address, strides = tensor.data + tensor.byte_offset, [dtype.itemsize * step for step in steps]
    array = layout.view(address, shape, strides, dtype, capsule)
    # As in NumPy, only a producer that can say "read-only" and does not may be written to.
    array.flags.writeable = flags is not None and not flags & _READ_ONLY_OR_COPIED
    return array


def export(geometry: Array, device: tuple[int, int], max_version: Any) -> Any:
    """NumPy's own capsule, which keeps the memory alive, with the device and type put right."""
    capsule = geometry.view(f"u{geometry.itemsize}").__dlpack__(max_version=max_version)
    tensor, _ = _opened(capsule)
    tensor.device[:], tensor.dtype = device, dtype_code(geometry.dtype.name)
    return capsule
