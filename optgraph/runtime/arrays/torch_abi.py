"""torch's C functions that describe a tensor, for a process that has imported torch."""

import ctypes
import functools
import sys

from optgraph.runtime.arrays.dlpack import capsule_pointer

_OF_A_HANDLE = ("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset")


@functools.cache
def tensor_functions() -> tuple[int, ...]:
    """The addresses of DLPack's exporter and of `_OF_A_HANDLE`. None with an older torch."""
    torch = sys.modules["torch"]
    capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
    api = capsule_pointer(capsule, b"dlpack_exchange_api")
    # DLPackExchangeAPI: the major version comes first, dltensor_from_py_object_no_sync sixth.
    if not api or ctypes.c_uint32.from_address(api).value != 1:
        return ()
    # A handle is the address of an at::Tensor, which must follow the Python object's header.
    probe, library = torch.empty(0, device="cpu"), ctypes.CDLL(torch._C.__file__)
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        return ()
    others = (ctypes.cast(getattr(library, name, 0), ctypes.c_void_p) for name in _OF_A_HANDLE)
    addresses = [x.value or 0 for x in (ctypes.c_void_p.from_address(api + 40), *others)]
    return tuple(addresses) if all(addresses) else ()
