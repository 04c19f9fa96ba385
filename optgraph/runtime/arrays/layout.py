"""How arrays lie in memory. Nothing here reads an element."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.system import system
from optgraph.format.spec import Tensor

ALIGNMENT = 64


class _ArrayInterface:
    """Shows NumPy some memory, and keeps its owner alive for as long as the array."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def view(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: np.dtype[Any],
    owner: object = None,
) -> Array:
    """A NumPy array over the host's memory. For an address on any device, use `Device.wrap`."""
    if 0 in shape:
        return np.empty(tuple(shape), dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"=u{dtype.itemsize}",
    }
    base = _ArrayInterface(interface, owner)
    array = np.asarray(base).view(dtype)
    # NumPy has read it. Thousands of these would slow every pass of the garbage collector.
    del base.__array_interface__
    return array


def tensor_of(name: str, array: Array) -> Tensor:
    return Tensor(name, array.shape, array.dtype.name)


def span(array: Array) -> tuple[int, int]:
    """The first address that an array touches, and the one after its last."""
    if not array.size:
        return array.ctypes.data, array.ctypes.data
    reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
    return array.ctypes.data + low, array.ctypes.data + high + array.itemsize


def overlaps(spans: Mapping[str, tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """Each pair of names whose spans share a byte."""
    reaching: list[str] = []
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if start < end:
            reaching = [earlier for earlier in reaching if spans[earlier][1] > start]
            yield from ((earlier, name) for earlier in reaching)
            reaching.append(name)


def share_memory(a: Array, b: Array) -> bool:
    """Whether two arrays of one device, neither of them empty, have a byte in common."""
    starts, ends = zip(span(a), span(b), strict=True)
    first = min(starts)
    # NumPy answers for arrays that lie alike in a mapping of zeros, which takes up no memory.
    zeros = system.untouched_zeros(max(ends) - first)
    like_a, like_b = [
        np.ndarray(x.shape, f"u{x.itemsize}", zeros, x.ctypes.data - first, x.strides)
        for x in (a, b)
    ]
    return np.shares_memory(like_a, like_b)


def axis_order(array: Array) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def in_memory_order(array: Array) -> Array:
    """A row-major view of a dense array, with the same shape."""
    return array.transpose(axis_order(array)).reshape(array.shape)


def with_rows(order: Sequence[int], rank: int) -> list[int]:
    """`order`, extended to an array of `rank` axes whose further axes are in front."""
    rows = rank - len(order)
    return [*range(rows), *(rows + axis for axis in order)]


def is_dense(array: Array, order: Sequence[int]) -> bool:
    """Whether an array has no gaps, with its axes in this order from the slowest."""
    return array.transpose(order).flags.c_contiguous


def same_view(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape and dtype are the same elements of the same memory."""
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return a.size == 0 or (
        a.ctypes.data == b.ctypes.data and all(n == 1 or x == y for n, x, y in steps)
    )


def _host_block(length: int) -> Array:
    try:
        return np.zeros(length, np.uint8)
    except MemoryError:
        raise OptgraphError(f"not enough memory for {length / 2**30:.1f} GiB of state") from None


def offsets_in_block(tensors: Sequence[Tensor]) -> list[int]:
    """Where each tensor starts if all lie aligned in one block, and then where the block ends."""
    lengths = (tensor.size * dtypes.itemsize(tensor.dtype) for tensor in tensors)
    return [0, *itertools.accumulate(-(-length // ALIGNMENT) * ALIGNMENT for length in lengths)]


def allocate(tensors: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> list[Array]:
    """Zeros for each tensor, dense in its axis order, in one block that can get huge pages."""
    *offsets, length = offsets_in_block(tensors)
    block = _host_block(length + ALIGNMENT)
    aligned = block[-block.ctypes.data % ALIGNMENT :]
    arrays = []
    for tensor, order, offset in zip(tensors, orders, offsets, strict=True):
        end = offset + tensor.size * dtypes.itemsize(tensor.dtype)
        flat = aligned[offset:end].view(dtypes.NUMPY[tensor.dtype])
        in_memory_order = flat.reshape([tensor.shape[axis] for axis in order])
        arrays.append(in_memory_order.transpose([order.index(a) for a in range(len(order))]))
    return arrays
