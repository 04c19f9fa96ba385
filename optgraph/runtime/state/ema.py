"""`state.ema`, the average of a `TrainState`'s weights."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.names import require_mapping
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import Count, Role
from optgraph.runtime.arrays.store import ANY_ARRAYS, Store
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.averages import ema_files
from optgraph.runtime.averages.average import Average
from optgraph.runtime.averages.swap import SwapRequest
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
        """How much of the old average an update keeps, at most. It can be assigned to."""
        return self._state.hyper.get("ema_decay")

    @decay.setter
    def decay(self, value: float) -> None:
        with self._lock:
            self._state.hyper.set({"ema_decay": value})

    def update(self) -> None:
        """Move the average towards the weights. With an optimizer, each step does this instead."""
        if self._state.spec.optimizer:
            raise OptgraphError("state.step() updates the EMA; another update would count twice")
        self._state.step(grads=None, lr=None, grad_scale=1.0, stats=None, loss=None)

    def get_params(self) -> dict[str, Array]:
        """Copies of the averages, by every name of the tensors that are not frozen."""
        with self._lock:
            copies = {name: x.copy() for name, x in _views(self._average().values()).items()}
            return self._state.spec.with_ties(copies)

    def copy_to(self, params: Mapping[str, object]) -> None:
        """Write the average into these arrays. Frozen and running tensors get their own values."""
        with self._lock:
            self._state.check_writable("copy the average")
            self._whole_average().copy_to(dict(require_mapping(params, "params").items()))

    def copy_from(self, params: Mapping[str, object]) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            self._state.check_writable("set the average")
            self._whole_average().copy_from(dict(require_mapping(params, "params").items()))

    def applied(self) -> AbstractContextManager[None]:
        """Inside the block the parameters hold the average. Afterwards they are as they were."""

        def prepare() -> SwapRequest[object]:
            given = self._state.given
            return SwapRequest(self._average().values(), find_weights=lambda: given)

        return self._state.swap.applied(self._lock, prepare)

    def export(self, path: str | os.PathLike[str], dtype: object = None) -> None:
        """Write the averaged model as a `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            spec, model = self._state.spec, self._whole_average().model()
            absent = [x.name for x in (*spec.frozen, *spec.running) if x.name not in model]
            if absent:
                raise OptgraphError(f"the model would lack {listing(absent)}; bind them too")
            written = {*model, *spec.ties}
            left_out = [name for name in self._state.given if name not in written]
            if left_out:
                warn(f"the export leaves out {listing(left_out)}, whose dtypes optgraph lacks")
            ema_files.export_weights(path, _views(model), dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average alone."""
        with self._lock:
            state = self._state
            average = _views(self._average().values())
            for name, slot in state.averages().items():
                # Before the first update it is the weight, which may be of another dtype.
                if average[name].dtype != slot.dtype:
                    average[name] = np.asarray(average[name], slot.dtype)
            ema_files.save_average(path, average, state.arrays[Count.EMA], state.current_spec())

    def load(self, path: str | os.PathLike[str], *, convert: bool = False) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state.

        With `convert=True`, an average of another precision is rounded or widened to this one.
        """
        with self._lock, open_record(path) as stored:
            state = self._state
            record: Record = converted(stored, state.spec) if convert else stored
            state.check_writable("load")
            targets = ema_files.check_average(record, state.arrays, state.current_spec())
            with uninterrupted():
                state.half_loaded = True
                record.read_into(targets)
                state.half_loaded = False

    def _average(self) -> Average[object]:
        return Average(Store(self._state.spec, self._state.persistent(), ANY_ARRAYS), {})

    def _whole_average(self) -> Average[object]:
        """The average together with the model's other tensors."""
        state, store = self._state, self._average().store
        # A running state that was neither bound nor updated only stands for the framework's own.
        running = {
            x.name: state.arrays[Role.RUNNING.of(x.name)]
            for index, x in enumerate(state.spec.running)
            if x.name in state.given or state.arrays[Count.RUNNING][index]
        }
        return Average(store, running | state.untrained())


def _views(tensors: Mapping[str, object]) -> dict[str, Array]:
    return {name: as_array(tensor, repr(name)) for name, tensor in tensors.items()}
