"""`state.ema`."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, OptgraphWarning, listing
from optgraph.base.names import require_mapping
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import Count, Role, tensor_name
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.views import mark_written
from optgraph.runtime.averages import files as averages
from optgraph.runtime.averages.swap import assign
from optgraph.runtime.records.precision import ConvertedRecord
from optgraph.runtime.records.record import Record, open_record
from optgraph.runtime.state.core import Seat


class StateEma:
    """The average of a state's weights. Until its first update it reads as the weights."""

    __slots__ = ("_lock", "_seat", "_step")

    def __init__(self, seat: Seat, step: Callable[[], object]) -> None:
        self._seat, self._lock, self._step = seat, seat.lock, step

    @property
    def decay(self) -> float:
        return self._seat.core.hyper.get("ema_decay")

    @decay.setter
    def decay(self, value: float) -> None:
        with self._lock:
            self._seat.core.hyper.set({"ema_decay": value})

    def update(self) -> None:
        """For a manifest with no optimizer. With one, each step has already done this."""
        if self._seat.core.spec.optimizer:
            raise OptgraphError("state.step() updates the EMA; another update would count twice")
        self._step()

    def get_params(self) -> dict[str, Array]:
        """Copies of the averages, by every name of the tensors that are not frozen."""
        with self._lock:
            copies = {name: array.copy() for name, array in self._average().items()}
            return self._with_ties(copies)

    def copy_to(self, params: Mapping[str, Any]) -> None:
        """Write the average into these arrays. Frozen and running tensors get their own values."""
        with self._lock:
            self._seat.core.check_writable("copy the average")
            model = self._with_ties(self._model())
            assign(self._views(params, model, writable=True), model)
            mark_written(dict(params.items()).values())

    def copy_from(self, params: Mapping[str, Any]) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            core = self._seat.core
            core.check_writable("set the average")
            views = self._views(params, self._with_ties(self._model()), writable=False)
            sources = {core.spec.ties.get(name, name): view for name, view in views.items()}
            with uninterrupted():
                assign(self._slots(), sources)
                core.arrays[Count.EMA][...] = max(1, int(core.arrays[Count.EMA]))

    def applied(self) -> AbstractContextManager[None]:
        """Inside the block the parameters hold the average. Afterwards they are as they were."""

        def prepare() -> tuple[dict[str, Any], dict[str, Array]]:
            if self._seat.core is not core:
                raise OptgraphError("the state has moved since applied() was called")
            average = self._average()
            return {name: core.given[name] for name in average}, average

        core = self._seat.core
        return core.swap.applied(self._lock, prepare)

    def export(self, path: str | os.PathLike[str], dtype: Any = None) -> None:
        """Write the averaged model as a `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            core = self._seat.core
            model = self._model()
            tensors = (*core.spec.frozen, *core.spec.running)
            if absent := [tensor.name for tensor in tensors if tensor.name not in model]:
                raise OptgraphError(f"the model would lack {listing(absent)}; bind them too")
            if left := [n for n in core.given if n not in model and n not in core.spec.ties]:
                message = f"the export leaves out {listing(left)}, whose dtypes optgraph lacks"
                warnings.warn(message, OptgraphWarning, stacklevel=2)
            averages.export_weights(path, model, dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average alone."""
        with self._lock:
            slots = self._slots()
            average = {
                name: array
                if array.dtype == slots[name].dtype
                else np.asarray(array, slots[name].dtype)
                for name, array in self._average().items()
            }
            averages.save_average(
                path, average, self._seat.core.arrays[Count.EMA], self._current_spec()
            )

    def load(self, path: str | os.PathLike[str], *, convert: bool = False) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state."""
        with self._lock, open_record(path) as stored:
            core, slots = self._seat.core, self._slots()
            record: Record = ConvertedRecord(stored, core.spec) if convert else stored
            core.check_writable("load")
            keys = averages.check_average(record, slots, self._current_spec())
            with uninterrupted():
                core.half_loaded = True
                record.read_into(
                    {keys[n]: x for n, x in slots.items()} | {Count.EMA: core.arrays[Count.EMA]}
                )
                core.half_loaded = False

    def _current_spec(self) -> Spec:
        core = self._seat.core
        return replace(core.spec, hyper={key: core.hyper.get(key) for key in core.spec.hyper})

    def _slots(self) -> dict[str, Array]:
        core = self._seat.core
        return {p.name: core.arrays[tensor_name("ema", p.name)] for p in core.spec.parameters}

    def _average(self) -> dict[str, Array]:
        core = self._seat.core
        lasting = core.lasting()
        slot = "ema" if lasting[Count.EMA] else "param"
        return {p.name: lasting[tensor_name(slot, p.name)] for p in core.spec.parameters}

    def _model(self) -> dict[str, Array]:
        core = self._seat.core
        # One that was neither bound nor updated is a placeholder for the framework's own.
        running = {
            r.name: core.arrays[Role.RUNNING.of(r.name)]
            for index, r in enumerate(core.spec.running)
            if r.name in core.given or core.arrays[Count.RUNNING][index]
        }
        return self._average() | running | core.untrained()

    def _with_ties(self, arrays: dict[str, Array]) -> dict[str, Array]:
        ties = self._seat.core.spec.ties
        return arrays | {name: arrays[owner] for name, owner in ties.items() if owner in arrays}

    def _views(
        self, params: Mapping[str, Any], model: Mapping[str, Array], writable: bool
    ) -> dict[str, Array]:
        spec = self._seat.core.spec
        unbound = {*(t.name for t in (*spec.frozen, *spec.running)), *spec.excluded} - model.keys()
        params = require_mapping(params, "params")
        owners = {name: spec.ties.get(name, name) for name in params}
        given = {name: params[name] for name, owner in owners.items() if owner not in unbound}
        covered = set(owners.values())
        required = [p.name for p in spec.parameters if p.name not in covered]
        return averages.float_views(given, model, required, writable)
