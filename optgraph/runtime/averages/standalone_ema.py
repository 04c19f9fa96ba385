"""The average of any arrays, with no manifest. `optgraph.EMA` gives it its compiler."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.base.locks import new_lock
from optgraph.base.signals import uninterrupted
from optgraph.format import contract, values
from optgraph.format.contract import Count, tensor_name
from optgraph.format.spec import Parameter, Spec, Tensor
from optgraph.runtime.arrays.devices import Device, device_among, device_of
from optgraph.runtime.arrays.layout import axis_order, is_dense
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.views import as_array, checked_array, is_integer, mark_written
from optgraph.runtime.averages import files as averages
from optgraph.runtime.averages.swap import Swap, assign
from optgraph.runtime.backends.backend import Backend, Batch
from optgraph.runtime.records.record import open_record
from optgraph.runtime.state.binding import small_arrays
from optgraph.runtime.state.hyper import Hyperparameters

Params: TypeAlias = Mapping[str, Any] | Sequence[Any]
MakeBackend: TypeAlias = Callable[[Spec, Device, Mapping[str, Array]], Backend]


class StandaloneEma:
    def __init__(self, settings: Spec, make_backend: MakeBackend) -> None:
        self._settings, self._make_backend = settings, make_backend
        self._lock, self._swap = new_lock(), Swap()
        self._average: dict[str, Array] = {}
        self._count: Array = np.zeros((), np.int64)
        self._is_list = False
        self._kernels: _Kernels | None = None
        self._last_params: dict[str, Any] | None = None

    @property
    def decay(self) -> float:
        return self._settings.hyper["ema_decay"]

    @decay.setter
    def decay(self, value: float) -> None:
        with self._lock:
            arrays = self._kernels.arrays if self._kernels else contract.options(self._settings)
            (hyper := Hyperparameters(self._settings, arrays)).set({"ema_decay": value})
            changed = self._settings.hyper | {"ema_decay": hyper.get("ema_decay")}
            self._settings = replace(self._settings, hyper=changed)

    def __reduce__(self) -> Any:
        raise OptgraphError("an EMA cannot be pickled or copied so; use save() and load()")

    def update(self, params: Params) -> None:
        """Move the average towards `params`, a dict or a list of arrays. The first call copies."""
        with self._lock:
            self._swap.refuse("update")
            given, is_list = self._named(params)
            kernels = self._kernels
            if kernels is None or not kernels.takes(given):
                views = self._checked(given, writable=False)
                kernels = _Kernels(self._settings, self._make_backend, views, self._average)
            addresses, alive = kernels.locate(given)
            with uninterrupted():
                if self._count is not kernels.arrays[Count.EMA]:
                    kernels.arrays[Count.EMA][...] = self._count
                kernels.backend.step(Batch(addresses, np.zeros(0, np.bool_), {}))
                self._count = kernels.arrays[Count.EMA]
                self._kernels, self._average = kernels, kernels.average
                self._is_list, self._last_params = is_list, given
            del alive

    def get_params(self) -> dict[str, Array] | list[Array]:
        """Copies of the averages, as a dict or a list like the parameters. Empty at first."""
        with self._lock:
            copies = {name: array.copy() for name, array in self._average.items()}
            return list(copies.values()) if self._is_list else copies

    def copy_to(self, params: Params) -> None:
        """Write the average into these arrays. Before the first update they stay as they are."""
        with self._lock:
            self._swap.refuse("copy the average")
            given = self._named(params)[0]
            assign(self._targets(given), self._average)
            mark_written(given.values())

    def copy_from(self, params: Params) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            self._swap.refuse("set the average")
            given, is_list = self._named(params)
            views = self._checked(given, writable=False)
            average = self._average or _allocate(views, {})
            with uninterrupted():
                assign(average, views)
                self._average, self._is_list = average, is_list
                self._count[...] = max(1, int(self._count))

    def applied(self, params: Params | None = None) -> AbstractContextManager[None]:
        """Inside the block `params`, by default those of the last update, hold the average."""

        def prepare() -> tuple[dict[str, Any], dict[str, Array]]:
            given = self._last_params if params is None else self._named(params)[0]
            if given is None and self._average:
                raise OptgraphError("there has been no update yet, so give applied() the params")
            given = (
                {name: given[name] for name in self._targets(given)} if given is not None else {}
            )
            if self._swap.holds_others_than(given):
                raise OptgraphError("the average is already applied to other arrays")
            return given, self._average

        return self._swap.applied(self._lock, prepare)

    def export(self, path: str | os.PathLike[str], dtype: Any = None) -> None:
        """Write the averages as a model `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            if not self._average:
                raise OptgraphError("there is no average to export before the first update")
            averages.export_weights(path, self._average, dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average and its counter."""
        with self._lock:
            averages.save_average(path, self._average, self._count, self._settings, self._is_list)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state."""
        with self._lock, open_record(path) as record:
            self._swap.refuse("load")
            stored = averages.stored_average(record)
            tensors = [Tensor(name, t.shape, t.dtype) for name, t in stored.items()]
            orders = [list(range(len(tensor.shape))) for tensor in tensors]
            if self._average:
                tensors = [Tensor(n, x.shape, x.dtype.name) for n, x in self._average.items()]
                orders = [axis_order(x) for x in self._average.values()]
            # New memory, so that not even a failing disk can harm the present average.
            average = dict(
                zip(
                    (t.name for t in tensors),
                    device_among(self._average).allocate(tensors, orders),
                    strict=True,
                )
            )
            keys = averages.check_average(record, average, self._settings)
            count = np.zeros((), np.int64)
            record.read_into({keys[name]: x for name, x in average.items()} | {Count.EMA: count})
            with uninterrupted():
                self._average, self._count, self._kernels = average if count else {}, count, None
                self._is_list = record.info.is_list

    def _named(self, params: Params) -> tuple[dict[str, Any], bool]:
        if hasattr(params, "items"):
            return dict(params.items()), False
        if (
            isinstance(params, str | bytes)
            or hasattr(params, "shape")
            or not isinstance(params, Iterable)
        ):
            raise OptgraphError(f"params must be a dict or a list of arrays, got {brief(params)}")
        floats = (value for value in params if not is_integer(value))
        return {str(position): value for position, value in enumerate(floats)}, True

    def _checked(self, given: dict[str, Any], writable: bool) -> dict[str, Array]:
        floats = {name: value for name, value in given.items() if not is_integer(value)}
        if self._average:
            return averages.float_views(floats, self._average, self._average, writable)
        for name in floats:
            try:
                if values.name(name) != name:
                    raise ValueError(f"expected text, got {name!r}")
            except ValueError as error:
                raise OptgraphError(f"the name of a parameter: {error}") from None
        if not floats:
            raise OptgraphError("params holds no floating-point arrays")
        like = {name: as_array(value, f"the parameter {name!r}") for name, value in floats.items()}
        return averages.float_views(floats, like, (), writable)

    def _targets(self, given: dict[str, Any]) -> dict[str, Array]:
        return self._checked(given, writable=True) if self._average else {}


def _allocate(views: Mapping[str, Array], old: Mapping[str, Array]) -> dict[str, Array]:
    """An average laid out like `views`, with the old values. Reuses `old` if that fits."""
    names = list(old or views)
    orders = [axis_order(views[name]) for name in names]
    tensors = [
        Tensor(
            name,
            view.shape,
            dtypes.arithmetic_type(view.dtype.name, old.get(name, view).dtype.name),
        )
        for name, view in ((name, views[name]) for name in names)
    ]
    device = device_among(views)
    if (
        old
        and device_among(old) is device
        and all(
            is_dense(old[t.name], order) and old[t.name].dtype.name == t.dtype
            for t, order in zip(tensors, orders, strict=True)
        )
    ):
        return dict(old)
    average = dict(zip(names, device.allocate(tensors, orders), strict=True))
    if old:
        assign(average, old)
    return average


class _Kernels:
    """A compiled average for parameters of certain dtypes, wherever they are at each call."""

    def __init__(
        self,
        settings: Spec,
        make_backend: MakeBackend,
        views: Mapping[str, Array],
        old: Mapping[str, Array],
    ) -> None:
        self.average, self._device = _allocate(views, old), device_among(views)
        self._parameters = tuple(
            Parameter(name, x.shape, views[name].dtype.name, 0, None, {"ema": x.dtype.name})
            for name, x in self.average.items()
        )
        spec = replace(settings, parameters=self._parameters)
        self.arrays = small_arrays(spec, self._device)
        self.arrays |= {tensor_name("ema", name): x for name, x in self.average.items()}
        self.backend = make_backend(spec, self._device, self.arrays)
        expected = [(p.name, self.average[p.name], p.dtype) for p in self._parameters]
        self._locator = Locator(self.backend.target, expected, np.zeros((0, 2), np.int64))
        self._addresses = self._locator.addresses

    def takes(self, given: dict[str, Any]) -> bool:
        """Whether `given` has these names, dtypes and device, integers aside. Precedes `locate`."""
        if self._locator.locate(given) == len(given) and self._addresses.all():
            return True
        floats = {name: value for name, value in given.items() if not is_integer(value)}
        if floats.keys() != self.average.keys():
            return False
        others = (
            p for p, found in zip(self._parameters, self._addresses, strict=True) if not found
        )
        views = ((p, as_array(floats[p.name], f"the parameter {p.name!r}")) for p in others)
        return all(x.dtype.name == p.dtype and device_of(x) is self._device for p, x in views)

    def locate(self, given: dict[str, Any]) -> tuple[Array, list[Array]]:
        """Each parameter's address, and what keeps valid those that the locator did not find."""
        addresses, alive = self._addresses, []
        for index in () if addresses.all() else np.flatnonzero(addresses == 0).tolist():
            p = self._parameters[index]
            what, order = f"the parameter {p.name!r}", axis_order(self.average[p.name])
            alive.append(checked_array(given[p.name], what, p.shape, p.dtype, self._device))
            if not is_dense(alive[-1], order):
                alive += self._device.allocate([p], [order])
                self._device.write(alive[-1], alive[-2])
            addresses[index] = alive[-1].ctypes.data
        return addresses, alive
