"""Gradients that name rows."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.plan import RowSum
from optgraph.format.spec import Parameter, Tensor
from optgraph.runtime.arrays import torch_abi
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.arrays.layout import same_view
from optgraph.runtime.arrays.region import Region
from optgraph.runtime.arrays.views import as_array, checked_array, torch_tensor_type


@dataclass(frozen=True, eq=False)
class Rows:
    """A sparse gradient: `values[i]` is added to the row `indices[i]`, and no other row steps.

    Args:
        indices: Whole numbers from 0, as an array or a list. They may repeat, in any order.
        values: An array with the shape of `indices`, followed by that of one row.
    """

    indices: Any
    values: Any


class CheckedRows(NamedTuple):
    """`Rows` that fit their table."""

    # A vector of int64 on the host.
    indices: Array
    # Row-major, on the table's device.
    values: Array

    def repeats(self, other: "CheckedRows") -> bool:
        """Whether both are one gradient, as when it is given under two tied names."""
        is_alike = self.values.shape == other.values.shape
        is_same = is_alike and same_view(self.values, other.values)
        return is_same and np.array_equal(self.indices, other.indices)


def is_sparse(value: object) -> bool:
    """Whether a user's gradient is for `checked_rows`, which refuses torch's other layouts."""
    if isinstance(value, torch_tensor_type()):
        return not value.is_nested and value.layout is not sys.modules["torch"].strided
    return isinstance(value, Rows)


def checked_rows(
    value: Any, what: str, shape: tuple[int, ...], dtype: str, device: Device
) -> CheckedRows:
    """A sparse gradient of a table with this shape, on this device. `what` names it in errors."""
    if not shape:
        raise OptgraphError(f"{what} is sparse, but a tensor without axes has no rows")
    _refuse_capture(device)
    given = value if isinstance(value, Rows) else _rows_of_tensor(value, what, shape)
    indices = _checked_indices(given.indices, what, shape[0])
    wanted = (*indices.shape, *shape[1:])
    values = checked_array(given.values, f"the array of values in {what}", wanted, dtype, device)
    return CheckedRows(indices.ravel(), _row_major(values, device))


def all_rows(dense: Array, device: Device) -> CheckedRows:
    """A dense gradient, which names every row."""
    _refuse_capture(device)
    return CheckedRows(np.arange(len(dense), dtype=np.int64), _row_major(dense, device))


def rows_at(address: int, parameter: Parameter) -> CheckedRows:
    """Views of the `RowSum` at an address of the host. With 0 it names no row."""
    count = rows = sums = 0
    if address:
        words = CPU.wrap(Region.dense(address, (len(RowSum),), dtypes.NUMPY["int64"])).tolist()
        count, rows, sums = words[RowSum.COUNT], words[RowSum.ROWS], words[RowSum.SUMS]
    wide = dtypes.NUMPY[dtypes.arithmetic_type(parameter.grad_dtype or parameter.dtype)]
    return CheckedRows(
        CPU.wrap(Region.dense(rows, (count,), dtypes.NUMPY["int64"])),
        CPU.wrap(Region.dense(sums, (count, *parameter.shape[1:]), wide)),
    )


def _refuse_capture(device: Device) -> None:
    if isinstance(device, CudaDevice) and device.is_capturing():
        raise OptgraphError(
            "a step with sparse gradients cannot be captured in a CUDA graph, since the host "
            "checks their indices at each step"
        )


def _rows_of_tensor(tensor: Any, what: str, shape: tuple[int, ...]) -> Rows:
    """The rows of one of torch's sparse tensors."""
    if not tensor.is_sparse:
        raise OptgraphError(
            f"{what} has the layout {tensor.layout}, but a sparse gradient must be COO; give "
            "`grad.to_dense()`, or `grad.to_dense().to_sparse(1)`"
        )
    if tuple(tensor.shape) != shape:
        raise OptgraphError(f"{what} has the shape {list(tensor.shape)}, expected {list(shape)}")
    indices, values = torch_abi.sparse_parts(tensor)
    if tensor.sparse_dim() == 1:
        return Rows(indices.numpy(force=True)[0], values)
    if tensor.sparse_dim() and not len(values):
        return Rows([], values.reshape(0, *shape[1:]))
    raise OptgraphError(
        f"{what} is sparse in {tensor.sparse_dim()} axes, and so does not name whole rows as "
        "nn.Embedding's does; give `grad.to_dense()`, or `grad.to_dense().to_sparse(1)`"
    )


def _checked_indices(given: Any, what: str, rows: int) -> Array:
    """A copy of the indices as int64, so that nothing can change them after this check."""
    what = f"the array of indices in {what}"
    try:
        is_list = isinstance(given, list | tuple | range)
        indices = np.array(given if is_list else as_array(given, what))
    except ValueError as error:
        raise OptgraphError(f"{what} is not a regular array: {error}") from None
    if not indices.size:
        return indices.astype(np.int64)
    if indices.dtype.kind not in "iu":
        raise OptgraphError(f"{what} has the dtype {indices.dtype}, expected whole numbers")
    wide = indices.astype(np.int64, copy=False)
    # Read as unsigned, a negative index is beyond any table.
    if wide.view(np.uint64).max() >= rows:
        index = next(x for x in indices.ravel().tolist() if not 0 <= x < rows)
        raise OptgraphError(
            f"{what} has {index}, but the tensor has {rows:,} rows, which count from 0"
        )
    return wide


def _row_major(values: Array, device: Device) -> Array:
    if values.flags.c_contiguous:
        return values
    tensor = Tensor("", values.shape, dtypes.NAMES[values.dtype])
    (copy,) = device.allocate([tensor], [range(values.ndim)])
    device.write(copy, values)
    return copy
