"""The sum of a table's sparse gradients, in the form that its kernels read."""

from collections.abc import Sequence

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


class SparseSum:
    """Keeps a `RowSum` on a table's device, and adds gradients to it.

    The host finds the repeats. Its words hold the `RowSum`, the rows' numbers, and then the bounds
    and the order of `SumRowsCall`. A GPU is sent a copy of them for each gradient.
    """

    def __init__(self, parameter: Parameter, device: Device) -> None:
        self._parameter, self._device = parameter, device
        self._dtype = dtypes.arithmetic_type(parameter.grad_dtype or parameter.dtype)
        self._host_positions = np.zeros(parameter.shape[0], np.int32)
        self._positions = self._twin(self._host_positions)
        self._host_words = np.zeros(_FIRST_ROW, np.int64)
        self._sums = self._allocate((0, *parameter.shape[1:]), self._dtype)
        self._grow(rows=0, given=0)

    @property
    def address(self) -> int:
        """That of the `RowSum`. It may change in `reserve`."""
        return self._words.ctypes.data

    def rows(self) -> CheckedRows:
        """Views of the named rows and their sums."""
        count = self._count
        return CheckedRows(self._host_words[_FIRST_ROW : _FIRST_ROW + count], self._sums[:count])

    def reserve(
        self, gradients: Sequence[CheckedRows], adds: bool, backend: Compiled | None
    ) -> None:
        """Get ready for these gradients, beside the present sums if it `adds`."""
        if backend:
            for gradient in gradients:
                backend.prepare_rows(dtypes.NAMES[gradient.values.dtype])
        given = sum(len(gradient.indices) for gradient in gradients)
        rows = min(given + (self._count if adds else 0), self._parameter.shape[0])
        if rows > len(self._sums) or given > self._most_given:
            self._grow(rows, given)

    def add(self, gradient: CheckedRows, adds: bool, backend: Compiled | None) -> None:
        """Add a gradient that there is room for, or else start the sums with it."""
        indices, values = gradient
        kept, host = self._count if adds else 0, self._host_words.ctypes.data
        places = [WORD * x for x in (_FIRST_ROW, self._first_bound, self._first_of_order)]
        rows, bounds, order = (host + place for place in places)
        positions = self._host_positions.ctypes.data
        count = runtime.group_rows(
            kept, rows, positions, indices.ctypes.data, len(indices), bounds, order
        )
        self._host_words[RowSum.COUNT] = count
        if self._device is not CPU:
            self._device.write(self._words, self._host_words)
        if not values.size:
            return
        if backend is None:
            self._add_in_numpy(gradient, kept)
            return
        call = np.zeros(len(SumRowsCall), np.int64)
        call[SumRowsCall.ROW_SUM], call[SumRowsCall.VALUES] = self.address, values.ctypes.data
        call[SumRowsCall.BOUNDS], call[SumRowsCall.ORDER] = (self.address + x for x in places[1:])
        call[SumRowsCall.ROW_LENGTH], call[SumRowsCall.KEPT] = self._parameter.row_length, kept
        name, dtype = self._parameter.name, dtypes.NAMES[values.dtype]
        backend.sum_rows(RowAddition(name, dtype, call, count, values.size))

    @property
    def _count(self) -> int:
        return int(self._host_words[RowSum.COUNT])

    def _add_in_numpy(self, gradient: CheckedRows, kept: int) -> None:
        indices, values = gradient
        self._sums[kept : self._count] = 0
        wide = values.reshape(-1, *self._sums.shape[1:]).astype(self._sums.dtype)
        with np.errstate(all="ignore"):
            np.add.at(self._sums, self._host_positions[indices], wide)

    def _grow(self, rows: int, given: int) -> None:
        """Move to memory for at least this many rows and indices. A failure changes nothing."""
        table_rows, *row_shape = self._parameter.shape
        rows = min(max(int(rows * _GROWTH), len(self._sums)), table_rows)
        given, old = int(given * _GROWTH), self.rows()
        first_bound = _FIRST_ROW + rows
        first_of_order = first_bound + rows + 2
        sums = self._allocate((rows, *row_shape), self._dtype)
        host_words = np.zeros(first_of_order + given, np.int64)
        words = self._twin(host_words)

        count = len(old.indices)
        host_words[RowSum.COUNT] = count
        host_words[RowSum.ROWS] = words.ctypes.data + WORD * _FIRST_ROW
        host_words[RowSum.SUMS] = sums.ctypes.data
        host_words[RowSum.POSITIONS] = self._positions.ctypes.data
        host_words[_FIRST_ROW : _FIRST_ROW + count] = old.indices
        self._device.write(sums[:count], old.values)
        if words is not host_words:
            self._device.write(words, host_words)
        self._sums, self._host_words, self._words = sums, host_words, words
        self._most_given = given
        self._first_bound, self._first_of_order = first_bound, first_of_order

    def _twin(self, array: Array) -> Array:
        """The array itself on the CPU, and else zeros like it on the GPU."""
        return array if self._device is CPU else self._allocate(array.shape, array.dtype.name)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._device.allocate([Tensor("", shape, dtype)], [range(len(shape))])[0]
