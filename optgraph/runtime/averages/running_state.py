"""`RunningState`: a value that several threads update, with burn's rules for committing."""

import os
import threading
from typing import Any, Self

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, checked
from optgraph.base.locks import new_lock
from optgraph.base.signals import uninterrupted
from optgraph.format import values
from optgraph.format.contract import Role
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays.devices import copies_on, device_of, find_device
from optgraph.runtime.arrays.layout import tensor_of
from optgraph.runtime.arrays.views import as_array, checked_array
from optgraph.runtime.records import matching
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.record import open_record, read_arrays, require_kind, write_record

_VALUE, _OWN, _OTHERS = Role.RUNNING.of("value"), Role.STAT.of("own"), Role.STAT.of("others")
# More than there can be threads, and a power of two, by which scaling is exact.
_HEADROOM = 2.0**32
_local = threading.local()


def _this_thread() -> object:
    """Not the thread's identifier, which a later thread may be given again."""
    return vars(_local).setdefault("token", object())


def _mean(arrays: list[Array]) -> Array:
    total = np.zeros(arrays[0].shape)
    for array in arrays:
        total += array
    if np.isfinite(total).all():
        return total / len(arrays)
    # Two masks of the lowest float64 have a mean, though their sum overflows.
    scaled = sum(array.astype(np.float64) / _HEADROOM for array in arrays)
    return np.where(np.isfinite(total), total / len(arrays), scaled / len(arrays) * _HEADROOM)


class RunningState:
    """A committed value, and at most one pending value for each thread.

    To commit is to replace the value by the mean of the pending ones, and forget those. A thread
    that has ended keeps its pending value. Arrays are copied on the way in and out.
    """

    def __init__(self, value: Any, name: str | None = None) -> None:
        self._name = None if name is None else checked("name", name, values.name)
        self._label = "the running state" + ("" if name is None else f" {name!r}")
        self._value = as_array(value, self._label).copy()
        if self._value.dtype not in dtypes.FLOATS.values():
            raise OptgraphError(f"{self._label} must be floating-point, got {self._value.dtype}")
        self._pending: dict[object, Array] = {}
        self._device, self._lock = device_of(self._value), new_lock()

    @property
    def name(self) -> str | None:
        return self._name

    def update(self, value: Any) -> None:
        """Make `value` this thread's pending value, after a commit if it already has one."""
        what, like = f"the update of {self._label}", self._value
        pending = np.array(checked_array(value, what, like.shape, like.dtype.name), order="C")
        with self._lock, uninterrupted():
            if _this_thread() in self._pending:
                self._commit()
            self._pending[_this_thread()] = pending

    def value(self) -> Array:
        """The committed value. Never commits, so it can be one update behind."""
        return self._value.copy()

    def value_sync(self) -> Array:
        """The committed value, after a commit if this thread has a pending value."""
        with self._lock:
            if _this_thread() in self._pending:
                self._commit()
            return self.value()

    def valid(self) -> "RunningState":
        """Commit whatever is pending, and return an independent copy."""
        with self._lock:
            self._commit()
            return self.fork()

    def to(self, device: Any) -> Self:
        """Move the committed value, in place."""
        target = find_device(device)
        with self._lock:
            if target.name != self._device.name:
                self._value, self._device = copies_on(target, {"": self._value})[""], target
        return self

    def fork(self, device: Any = None) -> "RunningState":
        """An independent copy, pending values included."""
        with self._lock:
            copy = RunningState(self._value, self._name)
            copy._pending = dict(self._pending)
            return copy.to(self._device.name if device is None else device)

    def devices(self) -> list[str]:
        return [self._device.name]

    def num_params(self) -> int:
        return self._value.size

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the committed and the pending values. Does not commit."""
        with self._lock:
            arrays, others = {_VALUE: self._value}, dict(self._pending)
        if (own := others.pop(_this_thread(), None)) is not None:
            arrays[_OWN] = own
        if others:
            arrays[_OTHERS] = np.stack(list(others.values()))
        write_record(path, arrays, Info("running", name=self._name))

    def load(self, path: str | os.PathLike[str]) -> None:
        """The saving thread's pending value becomes this thread's; the others stay pending."""
        with open_record(path) as record:
            require_kind(record, "running")
            like = tensor_of(_VALUE, self._value)
            rows = record.tensors.get(_OTHERS, like).shape[:1]
            stacked = Tensor(_OTHERS, (*rows, *like.shape), like.dtype)
            wanted = {_VALUE: like, _OWN: like, _OTHERS: stacked}
            problems = list(matching.mismatches(record, wanted))
            if self._name and record.info.name not in (None, self._name):
                problems.append(f"its name is {brief(record.info.name)}, not {self._name!r}")
            report = matching.LoadReport([_VALUE] * (_VALUE not in record.tensors), [])
            matching.refuse_unless_fitting(record, problems, report, strict=True)
            record.verify()
            arrays = read_arrays(record, wanted.keys() & record.tensors.keys())
        pending = {object(): np.array(row) for row in arrays.get(_OTHERS, ())}
        if _OWN in arrays:
            pending[_this_thread()] = arrays[_OWN]
        value = copies_on(self._device, {"": arrays[_VALUE]})[""]
        with self._lock, uninterrupted():
            self._value, self._pending = value, pending

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._value, dtype)

    def __reduce__(self) -> Any:
        raise OptgraphError(f"{self._label} cannot be pickled or copied so; use save() or fork()")

    def __repr__(self) -> str:
        return f"RunningState({self._value!r}, name={self._name!r})"

    def _commit(self) -> None:
        if not self._pending:
            return
        # By content, so that the sum does not depend on which thread came first.
        pending = sorted(self._pending.values(), key=np.ndarray.tobytes)
        with np.errstate(all="ignore"):
            mean = np.array(_mean(pending), self._value.dtype)
        self._value, self._pending = copies_on(self._device, {"": mean})[""], {}
