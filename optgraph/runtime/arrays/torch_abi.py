"""torch's C functions that describe a tensor, for a process that has imported torch."""

import ctypes
import functools
import sys
from typing import Any

from optgraph.base.system import system

_STORAGE_FUNCTIONS = ("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset")


@functools.cache
def tensor_functions() -> tuple[Any, ...]:
    """DLPack's exchange interface, and the addresses of the two `_STORAGE_FUNCTIONS`.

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
    addresses = [
        ctypes.cast(getattr(library, x, 0), ctypes.c_void_p).value for x in _STORAGE_FUNCTIONS
    ]
    return (capsule, *addresses) if all(addresses) else ()
