"""The sum of a table's sparse gradients, in the form that its kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.plan import RowSum
from optgraph.format.spec import Parameter, Tensor
from optgraph.format.summing import SumRowsCall
from optgraph.native import runtime
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.arrays.rows import CheckedRows
from optgraph.runtime.backends.backend import Compiled, RowAddition
from optgraph.runtime.backends.image import WORD

_FIRST_ROW = len(RowSum)
# A batch's count of rows varies, so a little room saves most later allocations.
_GROWTH = 1.25


class _Room(NamedTuple):
    """The memory that grows with the gradients."""

    # The `RowSum`, the rows' numbers, and then the bounds and the order of `SumRowsCall`.
    words: Array
    # The same array on the CPU. A GPU has a copy, which is sent for each gradient.
    device_words: Array
    sums: Array
    # Those of `words` and of `device_words`.
    address: int
    device_address: int
    # In bytes from either address.
    bounds_offset: int
    order_offset: int
    most_indices: int


def load_row_kernels(backend: Compiled | None, gradients: Sequence[CheckedRows]) -> None:
    """Load the kernels with which `SparseSum.add` sums these gradients."""
    if backend:
        for gradient in gradients:
            backend.prepare_rows(dtypes.NAMES[gradient.values.dtype])


class SparseSum:
    """Keeps a `RowSum` on a table's device, and adds gradients to it."""

    def __init__(self, parameter: Parameter, device: Device) -> None:
        self._parameter, self._device = parameter, device
        self._positions = np.zeros(parameter.shape[0], np.int32)
        self._device_positions = self._on_device(self._positions)
        self._room = self._new_room(rows=0, indices=0)

    @property
    def address(self) -> int:
        """That of the `RowSum`. It changes in `grow`."""
        return self._room.device_address

    def rows(self) -> CheckedRows:
        """Views of the named rows and their sums."""
        room, count = self._room, self._count
        return CheckedRows(room.words[_FIRST_ROW : _FIRST_ROW + count], room.sums[:count])

    def start(self, gradient: CheckedRows, backend: Compiled | None) -> None:
        """Get ready for a first gradient, and start the sums with it."""
        load_row_kernels(backend, [gradient])
        self.grow([gradient], adds=False)
        self.add(gradient, False, backend)

    def has_room(self, gradients: Sequence[CheckedRows], adds: bool) -> bool:
        """Whether these gradients fit, beside the present sums if it `adds`."""
        rows, indices = self._needed_room(gradients, adds)
        return rows <= len(self._room.sums) and indices <= self._room.most_indices

    def grow(self, gradients: Sequence[CheckedRows], adds: bool) -> None:
        """Move to where it `has_room` for them. A failure changes nothing."""
        (rows, indices), old, count = self._needed_room(gradients, adds), self.rows(), self._count
        rows = min(max(int(rows * _GROWTH), len(self._room.sums)), self._parameter.shape[0])
        room = self._new_room(rows, max(int(indices * _GROWTH), self._room.most_indices))
        room.words[RowSum.COUNT] = count
        room.words[_FIRST_ROW : _FIRST_ROW + count] = old.indices
        self._device.write(room.sums[:count], old.values)
        self._send(room)
        self._room = room

    def add(self, gradient: CheckedRows, adds: bool, backend: Compiled | None) -> None:
        """Add a gradient that there is room for, or else start the sums with it."""
        (indices, values), room, kept = gradient, self._room, self._count if adds else 0
        room.words[RowSum.COUNT] = count = runtime.group_rows(
            kept,
            room.address + WORD * _FIRST_ROW,
            self._positions.ctypes.data,
            indices.ctypes.data,
            len(indices),
            room.address + room.bounds_offset,
            room.address + room.order_offset,
        )
        self._send(room)
        if not values.size:
            return
        if backend is None:
            self._add_in_numpy(gradient, kept)
            return
        words = {
            SumRowsCall.ROW_SUM: room.device_address,
            SumRowsCall.VALUES: values.ctypes.data,
            SumRowsCall.BOUNDS: room.device_address + room.bounds_offset,
            SumRowsCall.ORDER: room.device_address + room.order_offset,
            SumRowsCall.ROW_LENGTH: self._parameter.row_length,
            SumRowsCall.KEPT: kept,
        }
        call = np.array([words[position] for position in SumRowsCall], np.int64)
        name, dtype = self._parameter.name, dtypes.NAMES[values.dtype]
        backend.sum_rows(RowAddition(name, dtype, call, count, values.size))

    @property
    def _count(self) -> int:
        return int(self._room.words[RowSum.COUNT])

    def _add_in_numpy(self, gradient: CheckedRows, kept: int) -> None:
        (indices, values), sums = gradient, self._room.sums
        sums[kept : self._count] = 0
        wide = values.reshape(-1, *sums.shape[1:]).astype(sums.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, self._positions[indices], wide)

    def _needed_room(self, gradients: Sequence[CheckedRows], adds: bool) -> tuple[int, int]:
        """The most rows that the sums may then have, and the count of the gradients' indices."""
        indices = sum(len(gradient.indices) for gradient in gradients)
        return min(indices + (self._count if adds else 0), self._parameter.shape[0]), indices

    def _new_room(self, rows: int, indices: int) -> _Room:
        parameter = self._parameter
        dtype = dtypes.arithmetic_type(parameter.grad_dtype or parameter.dtype)
        sums = self._allocate((rows, *parameter.shape[1:]), dtype)
        first_bound = _FIRST_ROW + rows
        first_of_order = first_bound + rows + 2
        words = np.zeros(first_of_order + indices, np.int64)
        device_words = self._on_device(words)
        addresses = words.ctypes.data, device_words.ctypes.data
        words[RowSum.ROWS] = device_words.ctypes.data + WORD * _FIRST_ROW
        words[RowSum.SUMS] = sums.ctypes.data
        words[RowSum.POSITIONS] = self._device_positions.ctypes.data
        offsets = WORD * first_bound, WORD * first_of_order
        return _Room(words, device_words, sums, *addresses, *offsets, indices)

    def _send(self, room: _Room) -> None:
        if self._device is not CPU:
            self._device.write(room.device_words, room.words)

    def _on_device(self, array: Array) -> Array:
        """The array itself on the CPU, and else zeros like it on the GPU."""
        return array if self._device is CPU else self._allocate(array.shape, array.dtype.name)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._device.allocate([Tensor("", shape, dtype)], [range(len(shape))])[0]
