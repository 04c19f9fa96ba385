"""`optgraph.EMA`: a state with no optimizer, which is given the parameters at each update."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from optgraph.api import torch_models
from optgraph.api.loading import compile_spec
from optgraph.api.program import compiled_step, thread_count
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, checked
from optgraph.base.signals import uninterrupted, uninterrupted_if
from optgraph.format import values
from optgraph.format.averages import Ema
from optgraph.format.contract import Count, tensor_name
from optgraph.format.spec import Parameter, Spec, Tensor
from optgraph.manifest.arguments import Arguments
from optgraph.manifest.resolve import read_manifest
from optgraph.manifest.torch_names import unwrapped
from optgraph.runtime.arrays.devices import CPU, Device, copies_on, device_among
from optgraph.runtime.arrays.layout import axis_order, is_dense, same_view
from optgraph.runtime.arrays.views import as_array, float_views, is_integer, torch_tensor_type
from optgraph.runtime.averages import ema_files
from optgraph.runtime.averages.average import assign
from optgraph.runtime.averages.swap import SwapRequest
from optgraph.runtime.backends.backend import BackendFactory, Batch
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.memory_record import MemoryRecord, as_dict
from optgraph.runtime.records.record import Record, open_record, write_record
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
        for key in settings.keys() & {"name", "precision"}:
            raise OptgraphError(
                f"ema.{key}: is only for the averages of a manifest or an optimizer"
            )
        if decay is None and str(settings.get("schedule")).lower() not in ("swa", "power"):
            decay = 0.9999
        ema = settings if decay is None else {"decay": decay, **settings}
        self._start(_spec_of(ema), threads)

    def _start(self, spec: Spec, threads: int | None) -> None:
        self._most_threads, self._threads = threads, thread_count(threads)
        # It has no tensors until its first update, and is replaced when they change in kind.
        self._state = _state_around({}, spec, self._threads)
        self._ema, self._lock = StateEma(self._state, self._kind), self._state.lock
        self._is_list = False
        # Whether it has been given torch's tensors, and so has those in its `state_dict`.
        self._is_torch = False
        self._last_params: dict[str, object] | None = None

    @property
    def _kind(self) -> Ema:
        return self._state.spec.emas[0]

    @property
    def decay(self) -> float:
        return self._ema.decay

    @decay.setter
    def decay(self, value: float) -> None:
        self._ema.decay = value

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = as_dict(*self._as_record())
            return {"state": state, "threads": self._most_threads, "is_torch": self._is_torch}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        record = MemoryRecord.from_dict(pickled["state"])
        spec = replace(_spec_of({"schedule": record.info.ema}), hyper=record.info.hyper)
        self._start(spec, pickled["threads"])
        self._take(record)
        self._is_torch = pickled["is_torch"]

    def update(self, params: Params) -> None:
        """Move the average towards `params`, a dict or a list of arrays. The first call copies."""
        with self._lock:
            state = self._state
            state.swap.refuse("update")
            given, is_list = _named(params)
            if (located := self._locate(given)) is None:
                views = self._checked(given, writable=False)
                state = self._next_state(_allocate(views, state.averages()), views)
                located = state.find(_floats(given))
                self._is_torch |= _has_torch_tensors(given)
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
                StateEma(state, self._kind).copy_from(given)
                self._is_torch |= _has_torch_tensors(given)
                self._state.replace_with(state)
                self._is_list = is_list

    def applied(self, params: Params | None = None) -> AbstractContextManager[None]:
        """Inside the block `params`, by default those of the last update, hold the average."""

        def prepare() -> SwapRequest[object]:
            given = self._last_params if params is None else _named(params)[0]
            if not (average := self._state.averages()):
                return SwapRequest({}, find_weights=dict)
            if given is None:
                raise OptgraphError(
                    "this EMA has had no update since it was made, so give applied() the params"
                )
            weights = {name: given[name] for name in self._checked(given, writable=True)}
            swap = self._state.swap
            if swap.is_on and not _are_among(weights, swap.swapped_weights()):
                raise OptgraphError("the average is already applied to other arrays")
            return SwapRequest(average, find_weights=lambda: weights)

        return self._state.swap.applied(self._lock, self._kind.slot, prepare)

    def export(
        self, path: str | os.PathLike[str], dtype: object = None, *, model: object = None
    ) -> None:
        """Write the averages as a model `.safetensors` file.

        Args:
            path: The file to write.
            dtype: The type of its floating-point tensors. By default each keeps its average's.
            model: A PyTorch model. The file then has its whole `state_dict`, with its buffers and
                under its names, or a PEFT model's adapter.
        """
        with self._lock:
            if not (averages := self._state.averages()):
                raise OptgraphError("there is no average to export before the first update")
            if model is None:
                self._ema.export(path, dtype)
                return
            torch_models.require_module(model)
            sources = self._last_params or {}
            owners = torch_models.owners_in(model, averages, sources, self._is_list)
            by_id = {id(x): torch_models.as_tensor(averages[name]) for name, x in owners.items()}
            state = torch_models.averaged_state(model, by_id, lambda: self.applied(owners))
            weights = dict(zip(unwrapped(state), state.values(), strict=True))
            ema_files.export_weights(path, torch_models.as_arrays(weights), dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average and its counter."""
        with self._lock:
            write_record(path, *self._as_record())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state."""
        with self._lock, open_record(path) as record:
            self._take(record)

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes, in memory: copies of the arrays, and the rest under "info".

        An average of torch's tensors gives those, so that `torch.load` takes it as it is.
        """
        with self._lock:
            content = as_dict(*self._as_record())
            arrays = {name: x for name, x in content.items() if isinstance(x, np.ndarray)}
            if not self._state.spec.parameters:
                # It has met no library's arrays yet, and its counter is 0.
                return {name: x for name, x in content.items() if name not in arrays}
            if self._is_torch and "torch" in sys.modules:
                content |= {name: torch_models.as_tensor(x) for name, x in arrays.items()}
            return content

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `load`, from what `state_dict` gave."""
        record = MemoryRecord.from_dict(state_dict)
        if record.info.kind == "ema" and not record.tensors:
            record = MemoryRecord({Count.EMA: np.zeros((), np.int64)}, record.info)
        with self._lock:
            self._take(record)
            self._is_torch |= _has_torch_tensors(state_dict)

    def _as_record(self) -> tuple[dict[str, Array], Info]:
        state = self._state
        count, spec = state.arrays[Count.EMA], state.current_spec()
        return ema_files.as_record(state.averages(), count, spec, self._kind, self._is_list)

    def _take(self, record: Record) -> None:
        """Replace the average and its counter by a record's."""
        self._state.swap.refuse("load")
        stored = ema_files.stored_average(record, self._kind)
        # New memory, so that not even a failing disk can harm the present average.
        average = copies_on(self._state.device, self._state.averages()) if stored else {}
        if not average:
            orders = [range(len(tensor.shape)) for tensor in stored.values()]
            average = dict(zip(stored, CPU.allocate([*stored.values()], orders), strict=True))
        state = self._next_state(average)
        record.read_into(ema_files.check_average(record, state.arrays, state.spec, self._kind))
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
            located = state.find(given if len(given) == count else _floats(given))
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


def _spec_of(settings: Mapping[str, object]) -> Spec:
    return read_manifest(Arguments({"parameters": {"any": []}, "ema": settings}))


def _has_torch_tensors(arrays: Mapping[str, object]) -> bool:
    return any(isinstance(x, torch_tensor_type()) for x in arrays.values())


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

    def backends(spec: Spec, device: Device) -> BackendFactory:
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
