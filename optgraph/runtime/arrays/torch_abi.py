"""torch's C functions that describe a tensor, for a process that has imported torch."""

import ctypes
import functools
import struct
import sys
from typing import Any

from optgraph.base.system import system

# The members of `TensorFunctions` in native/python_front.h, in their order.
_FUNCTIONS = [
    "aoti_torch_layout_strided",
    "aoti_torch_get_layout",
    "aoti_torch_get_dtype",
    "aoti_torch_get_device_type",
    "aoti_torch_get_data_ptr",
    "aoti_torch_get_dim",
    "aoti_torch_get_sizes",
    "aoti_torch_get_strides",
    "aoti_torch_get_storage_size",
    "aoti_torch_get_storage_offset",
]


@functools.cache
def tensor_functions() -> tuple[Any, ...]:
    """DLPack's exchange interface, and the addresses of the `_FUNCTIONS` as bytes.

    It is empty if this torch lacks any of them, or lays its tensor objects out otherwise.
    """
    torch = sys.modules["torch"]
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return ()
    # A handle is the address of an at::Tensor, which must follow the Python object's header.
    probe, library = torch.empty(0, device="cpu"), system.torch_library(torch._C.__file__)
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        return ()
    addresses = [ctypes.cast(getattr(library, x, 0), ctypes.c_void_p).value for x in _FUNCTIONS]
    return (capsule, struct.pack(f"{len(addresses)}P", *addresses)) if all(addresses) else ()


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """The indices and the values of a sparse COO tensor, with any repeats among them.

    torch's documentation gives these two methods for a tensor that is not coalesced.
    """
    return tensor._indices(), tensor._values()
