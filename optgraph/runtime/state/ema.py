"""`state.ema`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.names import require_mapping
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import Count, Role, tensor_name
from optgraph.runtime.arrays.views import float_views, is_integer, mark_written
from optgraph.runtime.averages import ema_files
from optgraph.runtime.averages.swap import assign
from optgraph.runtime.records.precision import converted
from optgraph.runtime.records.record import Record, open_record
from optgraph.runtime.state.bound import BoundState


class StateEma:
    """The average of a state's weights. Until its first update it reads as the weights."""

    __slots__ = ("_lock", "_state")

    def __init__(self, state: BoundState) -> None:
        self._state, self._lock = state, state.lock

    @property
    def decay(self) -> float:
        return self._state.hyper.get("ema_decay")

    @decay.setter
    def decay(self, value: float) -> None:
        with self._lock:
            self._state.hyper.set({"ema_decay": value})

    def update(self) -> None:
        """For a manifest with no optimizer. With one, each step has already done this."""
        if self._state.spec.optimizer:
            raise OptgraphError("state.step() updates the EMA; another update would count twice")
        self._state.step(None, None, 1.0, None, None)

    def get_params(self) -> dict[str, Array]:
        """Copies of the averages, by every name of the tensors that are not frozen."""
        with self._lock:
            copies = {name: array.copy() for name, array in self._average().items()}
            return self._state.spec.with_ties(copies)

    def copy_to(self, params: Mapping[str, Any]) -> None:
        """Write the average into these arrays. Frozen and running tensors get their own values."""
        with self._lock:
            self._state.check_writable("copy the average")
            model = self._state.spec.with_ties(self._model())
            assign(self._views(params, model, writable=True), model)
            mark_written(dict(params.items()).values())

    def copy_from(self, params: Mapping[str, Any]) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            state = self._state
            state.check_writable("set the average")
            views = self._views(params, state.spec.with_ties(self._model()), writable=False)
            sources = {state.spec.ties.get(name, name): view for name, view in views.items()}
            with uninterrupted():
                assign(state.averages(), sources)
                state.arrays[Count.EMA][...] = max(1, int(state.arrays[Count.EMA]))

    def applied(self) -> AbstractContextManager[None]:
        """Inside the block the parameters hold the average. Afterwards they are as they were."""

        def prepare() -> tuple[dict[str, Any], dict[str, Array]]:
            average = self._average()
            return {name: self._state.given[name] for name in average}, average

        return self._state.swap.applied(self._lock, prepare)

    def export(self, path: str | os.PathLike[str], dtype: Any = None) -> None:
        """Write the averaged model as a `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            state = self._state
            model = self._model()
            tensors = (*state.spec.frozen, *state.spec.running)
            if absent := [tensor.name for tensor in tensors if tensor.name not in model]:
                raise OptgraphError(f"the model would lack {listing(absent)}; bind them too")
            if left := [n for n in state.given if n not in model and n not in state.spec.ties]:
                warn(f"the export leaves out {listing(left)}, whose dtypes optgraph lacks")
            ema_files.export_weights(path, model, dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average alone."""
        with self._lock:
            state, slots = self._state, self._state.averages()
            average = {
                name: x if x.dtype == slots[name].dtype else np.asarray(x, slots[name].dtype)
                for name, x in self._average().items()
            }
            ema_files.save_average(path, average, state.arrays[Count.EMA], state.current_spec())

    def load(self, path: str | os.PathLike[str], *, convert: bool = False) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state."""
        with self._lock, open_record(path) as stored:
            state = self._state
            record: Record = converted(stored, state.spec) if convert else stored
            state.check_writable("load")
            targets = ema_files.check_average(record, state.arrays, state.current_spec())
            with uninterrupted():
                state.half_loaded = True
                record.read_into(targets)
                state.half_loaded = False

    def _average(self) -> dict[str, Array]:
        state = self._state
        persistent = state.persistent()
        slot = "ema" if persistent[Count.EMA] else "param"
        return {p.name: persistent[tensor_name(slot, p.name)] for p in state.spec.parameters}

    def _model(self) -> dict[str, Array]:
        state = self._state
        # One that was neither bound nor updated is a placeholder for the framework's own.
        running = {
            r.name: state.arrays[Role.RUNNING.of(r.name)]
            for index, r in enumerate(state.spec.running)
            if r.name in state.given or state.arrays[Count.RUNNING][index]
        }
        return self._average() | running | state.untrained()

    def _views(
        self, params: Mapping[str, Any], model: Mapping[str, Array], writable: bool
    ) -> dict[str, Array]:
        spec = self._state.spec
        unbound = {*(t.name for t in (*spec.frozen, *spec.running)), *spec.excluded} - model.keys()
        params = require_mapping(params, "params")
        owners = {name: spec.ties.get(name, name) for name in params}
        given = {name: params[name] for name, owner in owners.items() if owner not in unbound}
        covered = {owner for name, owner in owners.items() if not is_integer(params[name])}
        required = [p.name for p in spec.parameters if p.name not in covered]
        return float_views(given, model, required, writable)
