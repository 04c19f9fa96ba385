"""Find the addresses of many arrays in one native call.

Asking each array in Python for its address, dtype, shape and strides takes 3 microseconds when
the caches are cold, which for small tensors is a third of the step. This reads NumPy's array
struct and DLPack's C exchange interface instead. It only ever accepts an array that is exactly
as expected: all others, and every error message, are left to the general path in Python.
"""

import ctypes
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.runtime.arrays import dlpack, layout
from optgraph.runtime.arrays.devices import device_of
from optgraph.runtime.arrays.torch_abi import tensor_functions
from optgraph.runtime.backends.library import load_helper

Arrays: TypeAlias = dict[Any, Any] | list[Any]

_LOCATE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


class Locator:
    def __init__(
        self, target: str | None, expected: Sequence[tuple[Any, Array, str]], forbidden: Array
    ) -> None:
        """Each expectation is a key, an array of the wanted shape and layout, and a dtype.

        The keys are all None if the arrays will come in a list, which must have one for each.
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
        spans = ((layout.span(like), like.itemsize, dtype) for _, like, dtype in expected)
        self._bytes = [
            (end - start) // size * dtypes.itemsize(x) for (start, end), size, x in spans
        ]
        kind, number = expected[0][1].__dlpack_device__() if expected else (dlpack.CPU, 0)
        self._table = np.zeros((len(expected), 7), np.int64)
        for row, (key, like, dtype) in enumerate(expected):
            size = dtypes.itemsize(dtype)
            code = dlpack.dtype_code(dtype) | kind << 32 | number << 40
            self._table[row, 0] = 0 if key is None else id(key)
            self._table[row, 1:4] = id(dtypes.NUMPY[dtype]), code, size
            self._table[row, 4:] = self._bytes[row], like.ndim, self._axes[row].ctypes.data
        self._forbidden = forbidden
        self._setup = np.zeros(12, np.int64)
        self._setup[:3] = object.__basicsize__, id(None), id(np.ndarray) * (kind == dlpack.CPU)
        self._setup[6:10] = (
            self._table.ctypes.data,
            len(expected),
            forbidden.ctypes.data,
            len(forbidden),
        )
        self._knows_torch = False
        #: Overwritten by each call of `locate`.
        self.addresses = np.zeros(len(expected), np.int64)
        self._setup_address, self._out = self._setup.ctypes.data, self.addresses.ctypes.data

    def locate(self, arrays: Arrays) -> int:
        """Fill in `addresses`. Returns how many of `arrays` were found there or are None."""
        exported, settled = self._call(arrays)
        if exported and self._is_any_negated(arrays, exported):
            self.addresses[:] = 0
            return 0
        return settled

    def lie_at(self, tensors: Arrays, addresses: bytes) -> bool:
        """For torch's tensors alone. Fills in `addresses`, but does not see a lazy negation."""
        (self._call if tensor_functions() else self._call_in_python)(tensors)
        return self.addresses.tobytes() == addresses

    def _call(self, arrays: Arrays) -> tuple[int, int]:
        if self._locate is None:
            return self._call_in_python(arrays)
        if not self._knows_torch and "torch" in sys.modules:
            self._learn_torch()
        counts: int = self._locate(self._setup_address, arrays, self._out)
        return divmod(counts, 1 << 32)

    def _call_in_python(self, arrays: Arrays) -> tuple[int, int]:
        self.addresses[:] = 0
        if (torch := sys.modules.get("torch")) is None:
            return 0, 0
        plain, found = (torch.Tensor, torch.nn.Parameter), self.addresses
        for index, (x, wanted) in enumerate(zip(self._listed(arrays), self._kinds, strict=True)):
            if (
                type(x) in plain
                and x.layout is torch.strided
                and not x.is_nested
                and (x.dtype, x.device, x.shape, x.stride()) == wanted
                and x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
                >= self._bytes[index]
            ):
                found[index] = x.data_ptr()
        if len(self._forbidden):
            starts, ends = self._forbidden.T
            before = np.searchsorted(starts, found + self._bytes) - 1
            found[(before >= 0) & (ends[before] > found)] = 0
        return (count := int(np.count_nonzero(found))), count

    def _listed(self, arrays: Arrays) -> list[Any]:
        return arrays if isinstance(arrays, list) else list(map(arrays.get, self._keys))

    @functools.cached_property
    def _kinds(self) -> list[tuple[Any, ...]]:
        torch, kinds = sys.modules["torch"], []
        for _, like, dtype in self._expected:
            strides = tuple(stride // like.itemsize for stride in like.strides)
            device = torch.device(device_of(like).name)
            kinds.append((getattr(torch, dtype), device, like.shape, strides))
        return kinds

    def _learn_torch(self) -> None:
        torch, self._knows_torch = sys.modules["torch"], True
        if functions := tensor_functions():
            self._setup[3:6] = id(torch.Tensor), id(torch.nn.Parameter), functions[0]
            self._setup[10:] = functions[1:]

    def _is_any_negated(self, arrays: Arrays, exported: int) -> bool:
        """DLPack does not tell."""
        tensor = sys.modules["torch"].Tensor
        if isinstance(arrays, dict) and exported == len(arrays):
            return any(map(tensor.is_neg, arrays.values()))
        found = itertools.compress(self._listed(arrays), self.addresses.tolist())
        return any(x.is_neg() for x in found if isinstance(x, tensor))
