"""Find the addresses of many arrays in one native call.

Asking each array in Python for its address, dtype, shape and strides takes 3 microseconds when
the caches are cold, which for small tensors is a third of the step. This reads NumPy's array
struct and DLPack's C exchange interface instead. It only ever accepts an array that is exactly
as expected: all others, and every error message, are left to the general path in Python.
"""

import ctypes
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optgraph import dtypes
from optgraph.dtypes import Array
from optgraph.runtime import dlpack
from optgraph.runtime.devices import device_of
from optgraph.runtime.dlpack import capsule_pointer
from optgraph.runtime.native import load_helper

_LOCATE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def storage_sizes(tensors: Iterable[Any]) -> list[int]:
    """The bytes behind each of these torch tensors, which DLPack does not tell."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    return list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)))


def torch_exporter() -> int | None:
    """The address of torch's C function that describes a tensor. Older versions have none."""
    tensor = getattr(sys.modules["torch"], "Tensor", None)
    capsule = getattr(tensor, "__dlpack_c_exchange_api__", None)
    api = capsule_pointer(capsule, b"dlpack_exchange_api")
    # DLPackExchangeAPI: the major version comes first, dltensor_from_py_object_no_sync sixth.
    is_known = api and ctypes.c_uint32.from_address(api).value == 1
    return ctypes.c_void_p.from_address(api + 40).value if is_known else None


class Locator:
    def __init__(
        self, target: str | None, expected: Sequence[tuple[Any, Array, str]], forbidden: Array
    ) -> None:
        """Each expectation is a key, an array of the wanted shape and layout, and a dtype.

        `forbidden` holds the sorted (start, end) of memory in which no array may lie. With no
        `target` there is no TVM to load the helper, and torch's tensors are checked in Python.
        """
        self._locate = _LOCATE(load_helper("locator.ll", target)[0]) if target else None
        self._expected = expected
        self._keys = [key for key, _, _ in expected]
        self._axes = [
            np.array([like.shape, np.array(like.strides) // like.itemsize], np.int64).T.copy()
            for _, like, _ in expected
        ]
        self._bytes = [like.size * dtypes.itemsize(dtype) for _, like, dtype in expected]
        self._bytes_by_key = dict(zip(self._keys, self._bytes, strict=True))
        kind, number = expected[0][1].__dlpack_device__() if expected else (dlpack.CPU, 0)
        self._table = np.zeros((len(expected), 7), np.int64)
        for row, (key, like, dtype) in enumerate(expected):
            size = dtypes.itemsize(dtype)
            code = dlpack.dtype_code(dtype) | kind << 32 | number << 40
            self._table[row, :4] = id(key), id(dtypes.NUMPY[dtype]), code, size
            self._table[row, 4:] = self._bytes[row], like.ndim, self._axes[row].ctypes.data
        self._forbidden = forbidden
        self._setup = np.zeros(10, np.int64)
        self._setup[:3] = object.__basicsize__, id(None), id(np.ndarray) * (kind == dlpack.CPU)
        self._setup[6:] = (
            self._table.ctypes.data,
            len(expected),
            forbidden.ctypes.data,
            len(forbidden),
        )
        self._torch: Any = None
        #: Overwritten by each call of `locate`.
        self.addresses = np.zeros(len(expected), np.int64)
        self._setup_address, self._out = self._setup.ctypes.data, self.addresses.ctypes.data

    def locate(self, arrays: dict[Any, Any]) -> int:
        """Fill in `addresses`. Returns how many of `arrays` were found there or are None."""
        exported, settled = self._call(arrays)
        if exported and not self._is_plain_memory(arrays, exported):
            self.addresses[:] = 0
            return 0
        return settled

    def lie_at(self, arrays: dict[Any, Any], addresses: bytes) -> bool:
        self._call(arrays)
        return self.addresses.tobytes() == addresses

    def _call(self, arrays: dict[Any, Any]) -> tuple[int, int]:
        if self._torch is None and "torch" in sys.modules:
            self._learn_torch()
        if self._locate is None:
            return self._call_in_python(arrays)
        counts: int = self._locate(self._setup_address, arrays, self._out)
        return divmod(counts, 1 << 32)

    def _call_in_python(self, arrays: dict[Any, Any]) -> tuple[int, int]:
        self.addresses[:] = 0
        if self._torch is None:
            return 0, 0
        plain, found = (self._torch.Tensor, self._torch.nn.Parameter), self.addresses
        for index, (x, wanted) in enumerate(
            zip(map(arrays.get, self._keys), self._kinds, strict=True)
        ):
            if x is not None and type(x) in plain and x.layout is wanted[0] and not x.is_nested:
                found[index] = (
                    x.data_ptr() if (x.dtype, x.device, x.shape, x.stride()) == wanted[1] else 0
                )
        if len(self._forbidden):
            starts, ends = self._forbidden.T
            before = np.searchsorted(starts, found + self._bytes) - 1
            found[(before >= 0) & (ends[before] > found)] = 0
        return (count := int(np.count_nonzero(found))), count

    @functools.cached_property
    def _kinds(self) -> list[tuple[Any, tuple[Any, ...]]]:
        torch, kinds = self._torch, []
        for _, like, dtype in self._expected:
            strides = tuple(stride // like.itemsize for stride in like.strides)
            device = torch.device(device_of(like).name)
            kinds.append((torch.strided, (getattr(torch, dtype), device, like.shape, strides)))
        return kinds

    def _learn_torch(self) -> None:
        torch = self._torch = sys.modules["torch"]
        if export := torch_exporter():
            self._setup[3:6] = id(torch.Tensor), id(torch.nn.Parameter), export

    def _is_plain_memory(self, arrays: dict[Any, Any], exported: int) -> bool:
        """DLPack does not tell if a torch tensor is lazily negated, or its storage was shrunk."""
        tensor = self._torch.Tensor
        if exported == len(arrays):
            tensors, needed = list(arrays.values()), [self._bytes_by_key[key] for key in arrays]
        else:
            found = np.flatnonzero(self.addresses).tolist()
            found = [index for index in found if isinstance(arrays[self._keys[index]], tensor)]
            tensors = [arrays[self._keys[index]] for index in found]
            needed = [self._bytes[index] for index in found]
        if any(map(tensor.is_neg, tensors)):
            return False
        try:
            held = storage_sizes(tensors)
        except RuntimeError:
            return False
        if held == needed and not any(map(tensor.storage_offset, tensors)):
            return True
        return all(
            size >= least + tensor.storage_offset(x) * tensor.element_size(x)
            for x, size, least in zip(tensors, held, needed, strict=True)
        )
