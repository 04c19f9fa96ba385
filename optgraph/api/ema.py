"""`optgraph.EMA`: a state with no optimizer, which is given the parameters at each update."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NoReturn, TypeAlias

import numpy as np

from optgraph.api.loading import compile_spec
from optgraph.api.program import compiled_step, thread_count
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, checked
from optgraph.base.signals import uninterrupted, uninterrupted_if
from optgraph.format import values
from optgraph.format.contract import Count, tensor_name
from optgraph.format.spec import Parameter, Spec, Tensor
from optgraph.manifest.arguments import Arguments
from optgraph.manifest.resolve import read_manifest
from optgraph.runtime.arrays.devices import CPU, Device, copies_on, device_among
from optgraph.runtime.arrays.layout import axis_order, is_dense, same_view
from optgraph.runtime.arrays.views import as_array, float_views, is_integer
from optgraph.runtime.averages import ema_files
from optgraph.runtime.averages.average import assign
from optgraph.runtime.averages.swap import SwapRequest
from optgraph.runtime.backends.backend import BackendFactory, Batch
from optgraph.runtime.records.record import open_record
from optgraph.runtime.state.binding import Binding, small_arrays
from optgraph.runtime.state.bound import BoundState
from optgraph.runtime.state.ema import StateEma
from optgraph.runtime.state.gradients import LocatedGradients

Params: TypeAlias = Mapping[str, object] | Sequence[object]


class EMA:
    """An exponential moving average of a dict or a list of arrays, on compiled kernels.

    Args:
        decay: By default 0.9999, or no limit for the schedules `swa` and `power`.
        threads: At most this many; by default all the cores that the process may use.
        settings: The other keys of a manifest's `ema`, such as `schedule` and `update_every`.
    """

    def __init__(
        self, decay: float | None = None, *, threads: int | None = None, **settings: object
    ) -> None:
        self._threads = thread_count(threads)
        if decay is None and str(settings.get("schedule")).lower() not in ("swa", "power"):
            decay = 0.9999
        ema = settings if decay is None else {"decay": decay, **settings}
        spec = read_manifest(Arguments({"parameters": {"any": []}, "ema": ema}))
        # It has no tensors until its first update, and is replaced when they change in kind.
        self._state = _state_around({}, spec, self._threads)
        self._ema, self._lock = StateEma(self._state), self._state.lock
        self._is_list = False
        self._last_params: dict[str, object] | None = None

    @property
    def decay(self) -> float:
        return self._ema.decay

    @decay.setter
    def decay(self, value: float) -> None:
        self._ema.decay = value

    def __reduce__(self) -> NoReturn:
        raise OptgraphError("an EMA cannot be pickled or copied so; use save() and load()")

    def update(self, params: Params) -> None:
        """Move the average towards `params`, a dict or a list of arrays. The first call copies."""
        with self._lock:
            state = self._state
            state.swap.refuse("update")
            given, is_list = _named(params)
            if (located := self._locate(given)) is None:
                views = self._checked(given, writable=False)
                state = self._next_state(_allocate(views, state.averages()), views)
                located = state.gradients.find(_floats(given), accumulating=False)
            with uninterrupted_if(state is not self._state):
                self._is_list, self._last_params = is_list, given
                state.run(located, 1.0, {}, None, mark_written=lambda: None)
                self._state.replace_with(state)

    def get_params(self) -> dict[str, Array] | list[Array]:
        """Copies of the averages, as a dict or a list like the parameters. Empty at first."""
        with self._lock:
            copies = self._ema.get_params()
            return list(copies.values()) if self._is_list else copies

    def copy_to(self, params: Params) -> None:
        """Write the average into these arrays. Before the first update they stay as they are."""
        with self._lock:
            given = _named(params)[0]
            self._ema.copy_to(given if self._state.spec.parameters else {})

    def copy_from(self, params: Params) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            state = self._state
            state.swap.refuse("set the average")
            given, is_list = _named(params)
            if not state.spec.parameters:
                state = self._next_state(_allocate(self._checked(given, writable=False), {}))
                state.arrays[Count.EMA][...] = 1
            with uninterrupted():
                StateEma(state).copy_from(given)
                self._state.replace_with(state)
                self._is_list = is_list

    def applied(self, params: Params | None = None) -> AbstractContextManager[None]:
        """Inside the block `params`, by default those of the last update, hold the average."""

        def prepare() -> SwapRequest[object]:
            given = self._last_params if params is None else _named(params)[0]
            if not (average := self._state.averages()):
                return SwapRequest({}, find_weights=dict)
            if given is None:
                raise OptgraphError("there has been no update yet, so give applied() the params")
            weights = {name: given[name] for name in self._checked(given, writable=True)}
            swap = self._state.swap
            if swap.is_on and not _are_among(weights, swap.swapped_weights()):
                raise OptgraphError("the average is already applied to other arrays")
            return SwapRequest(average, find_weights=lambda: weights)

        return self._state.swap.applied(self._lock, prepare)

    def export(self, path: str | os.PathLike[str], dtype: object = None) -> None:
        """Write the averages as a model `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            if not self._state.spec.parameters:
                raise OptgraphError("there is no average to export before the first update")
            self._ema.export(path, dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average and its counter."""
        with self._lock:
            state = self._state
            count, spec = state.arrays[Count.EMA], state.current_spec()
            ema_files.save_average(path, state.averages(), count, spec, self._is_list)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state."""
        with self._lock, open_record(path) as record:
            self._state.swap.refuse("load")
            stored = ema_files.stored_average(record)
            # New memory, so that not even a failing disk can harm the present average.
            average = copies_on(self._state.device, self._state.averages())
            if not average:
                orders = [range(len(tensor.shape)) for tensor in stored.values()]
                average = dict(zip(stored, CPU.allocate([*stored.values()], orders), strict=True))
            state = self._next_state(average)
            record.read_into(ema_files.check_average(record, state.arrays, state.spec))
            if not state.arrays[Count.EMA]:
                state = _state_around({}, state.spec, self._threads)
            with uninterrupted():
                self._state.replace_with(state)
                self._is_list = record.info.is_list

    def _locate(self, given: dict[str, object]) -> LocatedGradients | None:
        """Where the arrays lie. None unless the kernels fit their names, dtypes and device."""
        state, count = self._state, len(self._state.spec.parameters)
        if isinstance(state.backend, _Uncompiled):
            return None
        try:
            located = state.gradients.find(given if len(given) == count else _floats(given), False)
        except OptgraphError:
            return None
        is_whole = np.count_nonzero(located.addresses) + len(located.scattered) == count
        return located if is_whole else None

    def _next_state(
        self, average: Mapping[str, Array], params: Mapping[str, Array] | None = None
    ) -> BoundState:
        """A state around another average, with the present settings and count of updates."""
        state = _state_around(average, self._state.current_spec(), self._threads, params)
        state.arrays[Count.EMA][...] = self._state.arrays[Count.EMA]
        return state

    def _checked(self, given: dict[str, object], writable: bool) -> dict[str, Array]:
        """Views of the floating-point arrays, which must fit the average if there is one yet."""
        if average := self._state.averages():
            return float_views(given, average, average, writable)
        for name in (floats := _floats(given)):
            if checked("the name of a parameter", name, values.name) != name:
                raise OptgraphError(f"the name of a parameter: expected text, got {name!r}")
        if not floats:
            raise OptgraphError("params holds no floating-point arrays")
        like = {name: as_array(value, f"the parameter {name!r}") for name, value in floats.items()}
        return float_views(floats, like, (), writable)


class _Uncompiled:
    """The back end until an update shows the parameters' dtypes. Loads and copies need none."""

    is_one_call = False

    def __init__(self, arrays: Mapping[str, Array], threads: int) -> None:
        pass

    def step(self, batch: Batch) -> None:
        raise AssertionError("an update compiles before it steps")


def _state_around(
    average: Mapping[str, Array],
    settings: Spec,
    threads: int,
    params: Mapping[str, Array] | None = None,
) -> BoundState:
    """A state that holds only `average`. If `params` are given, it has kernels for such arrays."""
    parameters = tuple(
        Parameter(
            name, x.shape, (params or average)[name].dtype.name, 0, None, {"ema": x.dtype.name}
        )
        for name, x in average.items()
    )
    spec, device = replace(settings, parameters=parameters), device_among(average)
    arrays = small_arrays(spec, device) | {tensor_name("ema", n): x for n, x in average.items()}

    def backends(device: Device) -> BackendFactory:
        return compiled_step(compile_spec(spec)).native_backend(device) if params else _Uncompiled

    return BoundState(spec, Binding(arrays, {}, device), backends, threads)


def _named(params: Params) -> tuple[dict[str, object], bool]:
    """The arrays by name, and whether they came as a list."""
    if hasattr(params, "items"):
        return dict(params.items()), False
    is_single = isinstance(params, str | bytes) or hasattr(params, "shape")
    if is_single or not isinstance(params, Iterable):
        raise OptgraphError(f"params must be a dict or a list of arrays, got {brief(params)}")
    floats = (value for value in params if not is_integer(value))
    return {str(position): value for position, value in enumerate(floats)}, True


def _are_among(arrays: Mapping[str, object], others: Mapping[str, object]) -> bool:
    """Whether each array is the same memory as the one of its name in `others`."""
    return all(
        name in others and same_view(as_array(array, name), as_array(others[name], name))
        for name, array in arrays.items()
    )


def _floats(given: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in given.items() if not is_integer(value)}


def _allocate(views: Mapping[str, Array], old: Mapping[str, Array]) -> dict[str, Array]:
    """An average laid out like `views`, with the old values. Reuses `old` if that fits."""
    names, device = list(old or views), device_among(views)
    orders = [axis_order(views[name]) for name in names]
    types = [
        dtypes.arithmetic_type(views[n].dtype.name, (old or views)[n].dtype.name) for n in names
    ]
    kept = zip(old.values(), orders, types, strict=False)
    if (
        old
        and device_among(old) is device
        and all(is_dense(x, order) and x.dtype.name == dtype for x, order, dtype in kept)
    ):
        return dict(old)
    tensors = [Tensor(n, views[n].shape, dtype) for n, dtype in zip(names, types, strict=True)]
    average = dict(zip(names, device.allocate(tensors, orders), strict=True))
    if old:
        assign(average, old)
    return average
