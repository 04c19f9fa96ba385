"""Find the addresses of many arrays in one native call.

Asking each array in Python for its address, dtype, shape and strides takes 3 microseconds when
the caches are cold, which for small tensors is a third of the step. `native/locator.c` reads
NumPy's array struct and DLPack's C exchange interface instead. It only ever accepts an array that
is exactly as expected: all others, and every error message, are left to the general path in Python.
"""

import functools
import itertools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.native import runtime
from optgraph.runtime.arrays import dlpack, layout
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.arrays.devices import device_of
from optgraph.runtime.arrays.torch_abi import tensor_functions

Arrays: TypeAlias = dict[Any, Any] | list[Any]

_NOWHERE = np.zeros((0, 2), np.int64)


def torch_access() -> tuple[object, ...]:
    """torch's plain classes of tensors and its C functions. Empty until torch is imported."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "nn"):
        return ()
    return torch.Tensor, torch.nn.Parameter, *tensor_functions()


class Locator:
    """Finds the addresses of a fixed list of arrays, each of a known shape, layout and dtype."""

    def __init__(
        self, expected: Sequence[tuple[Any, Array, str]], forbidden: Array = _NOWHERE
    ) -> None:
        """Each expectation is a key, an array of the wanted shape and layout, and a dtype.

        The keys are all None if the arrays will come in a list, which must have one for each.
        `forbidden` holds the sorted (start, end) of memory in which no array may lie.
        """
        self._expected = expected
        self._keys = [key for key, _, _ in expected]
        #: Overwritten by each call of `locate`.
        self.addresses = np.zeros(len(expected), np.int64)
        rows = tuple(_rows(expected))
        self.native = runtime.Locator(rows, np.ndarray, forbidden, self.addresses)

    def locate(self, arrays: Arrays) -> int:
        """Fill in `addresses`. Returns how many of `arrays` were found there or are None."""
        tensors, settled = self._call(arrays)
        if tensors and self._is_any_negated(arrays, tensors):
            self.addresses[:] = 0
            return 0
        return settled

    def lie_at(self, tensors: Arrays, addresses: bytes) -> bool:
        """Whether the tensors are still at these addresses, given as the bytes of an int64 array.

        It overwrites `self.addresses`. Unlike `locate`, it does not notice a lazy negation.
        """
        self._call(tensors)
        return self.addresses.tobytes() == addresses

    def _call(self, arrays: Arrays) -> tuple[int, int]:
        """Run the native search. Returns the number of torch tensors, and what `locate` returns."""
        return self.native.locate(arrays, torch_access(), self._address_of)

    def _address_of(self, index: int, x: Any) -> int:
        """A tensor's address, or 0 unless it is as expected.

        For a torch without the C functions.
        """
        wanted, size = self._wanted[index]
        fits = (
            x.layout is sys.modules["torch"].strided
            and not x.is_nested
            and (x.dtype, x.device, x.shape, x.stride()) == wanted
            and x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize >= size
        )
        return x.data_ptr() if fits else 0

    @functools.cached_property
    def _wanted(self) -> list[tuple[tuple[object, ...], int]]:
        """For each tensor, its dtype, device, shape and strides, and the bytes that it needs."""
        torch = sys.modules["torch"]
        return [
            (
                (getattr(torch, dtype), torch.device(device_of(x).name), x.shape, _strides(x)),
                _bytes_spanned(x, dtype),
            )
            for _, x, dtype in self._expected
        ]

    def _is_any_negated(self, arrays: Arrays, tensors: int) -> bool:
        """Whether a tensor that was found has torch's lazy negation, which DLPack does not show."""
        tensor = sys.modules["torch"].Tensor
        if isinstance(arrays, dict) and tensors == len(arrays):
            return any(map(tensor.is_neg, arrays.values()))
        listed = arrays if isinstance(arrays, list) else map(arrays.get, self._keys)
        found = itertools.compress(listed, self.addresses.tolist())
        return any(x.is_neg() for x in found if isinstance(x, tensor))


def _rows(expected: Sequence[tuple[Any, Array, str]]) -> Iterator[tuple[Any, ...]]:
    """The expectations, in the form that `native/locator.c` takes. Most share their layouts."""
    described: dict[Hashable, tuple[object, ...]] = {}
    for key, like, dtype in expected:
        kind = like.shape, like.strides, like.itemsize, dtype, id(device_of(like))
        if kind not in described:
            described[kind] = _described(like, dtype)
        yield key, *described[kind]


def _described(like: Array, dtype: str) -> tuple[object, ...]:
    """A row of `native/locator.c` without its key."""
    axes = np.array([like.shape, _strides(like)], np.int64).T.tobytes()
    code, size = dlpack.dtype_code(dtype) & 0xFF, dtypes.itemsize(dtype)
    # On another framework's stream, a torch tensor needs what only the general path does.
    is_direct = getattr(device_of(like), "framework", TORCH) == TORCH
    device = like.__dlpack_device__() if is_direct else (0, 0)
    return dtypes.NUMPY[dtype], code, size, device, _bytes_spanned(like, dtype), axes


def _strides(array: Array) -> tuple[int, ...]:
    """An array's strides in elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


def _bytes_spanned(like: Array, dtype: str) -> int:
    """The bytes that an array with the layout of `like` spans in another dtype."""
    start, end = layout.span(like)
    return (end - start) // like.itemsize * dtypes.itemsize(dtype)
