"""`state.ema` and `state.emas`, the averages of a `TrainState`'s weights."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.names import require_mapping
from optgraph.base.signals import uninterrupted
from optgraph.format.averages import Ema
from optgraph.format.contract import Count, Role, updates_of
from optgraph.format.lineage import Lineage
from optgraph.runtime.arrays.store import ANY_ARRAYS, Store
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.averages import ema_files, snapshots
from optgraph.runtime.averages.average import Average
from optgraph.runtime.averages.several import Emas
from optgraph.runtime.averages.swap import SwapRequest
from optgraph.runtime.records.record import open_record, write_record
from optgraph.runtime.state.bound import BoundState


class StateEma:
    """The average of a state's weights. Until its first update it reads as the weights."""

    __slots__ = ("_ema", "_lock", "_state")

    def __init__(self, state: BoundState, ema: Ema) -> None:
        self._state, self._lock, self._ema = state, state.lock, ema

    @property
    def decay(self) -> float:
        """How much of the old average an update keeps, at most. It can be assigned to."""
        return self._state.hyper.get(self._ema.key("ema_decay"))

    @decay.setter
    def decay(self, value: float) -> None:
        with self._lock:
            self._state.hyper.set({self._ema.key("ema_decay"): value})

    def update(self) -> None:
        """Move all averages towards the weights. With an optimizer, each step does this instead."""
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
            _whole_average(self._state, self._ema.slot).copy_to(
                dict(require_mapping(params, "params").items())
            )

    def copy_from(self, params: Mapping[str, object]) -> None:
        """Set the average. This counts as its first update if there has been none."""
        with self._lock:
            self._state.check_writable("set the average")
            _whole_average(self._state, self._ema.slot).copy_from(
                dict(require_mapping(params, "params").items())
            )

    def applied(self) -> AbstractContextManager[None]:
        """Inside the block the parameters hold the average. Afterwards they are as they were."""

        def prepare() -> SwapRequest[object]:
            given = self._state.given
            return SwapRequest(self._average().values(), find_weights=lambda: given)

        return self._state.swap.applied(self._lock, self._ema.slot, prepare)

    def export(self, path: str | os.PathLike[str], dtype: object = None) -> None:
        """Write the averaged model as a `.safetensors` file, in `dtype` if one is given."""
        with self._lock:
            ema_files.export_weights(path, _model(self._state, self._ema.slot), dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a record of the average alone."""
        with self._lock:
            state = self._state
            average = _views(self._average().values())
            for name, slot in state.averages(self._ema.slot).items():
                # Before the first update it is the weight, which may be of another dtype.
                if average[name].dtype != slot.dtype:
                    average[name] = np.asarray(average[name], slot.dtype)
            count = state.arrays[updates_of(self._ema.slot)]
            write_record(
                path, *ema_files.as_record(average, count, state.current_spec(), self._ema)
            )

    def load(self, path: str | os.PathLike[str], *, convert: bool = False) -> None:
        """Take the average and its counter from the record of an EMA or of a whole state.

        With `convert=True`, an average of another precision is rounded or widened to this one.
        """
        with self._lock, open_record(path) as stored:
            state = self._state
            record = ema_files.in_precision_of(stored, state.spec, self._ema) if convert else stored
            state.check_writable("load")
            targets = ema_files.check_average(record, state.arrays, state.current_spec(), self._ema)
            with uninterrupted():
                state.half_loaded = True
                record.read_into(targets)
                state.lineage, state.half_loaded = Lineage(), False

    def _average(self) -> Average[object]:
        return Average(_store(self._state), self._ema.slot, {})


class StateEmas(Emas[StateEma]):
    """All of a state's averages, by their places and names."""

    def __init__(self, state: BoundState) -> None:
        super().__init__(state.spec.emas, [StateEma(state, ema) for ema in state.spec.emas])
        self._state = state

    def snapshot(self, path: str | os.PathLike[str], dtype: object = None) -> None:
        """Write the power averages, for `optgraph average` to build one of any width from."""
        state = self._state
        with state.lock:
            profiles = snapshots.profiles_of(_store(state), state.current_spec().hyper)
            models = {profile: _model(state, profile.slot) for profile in profiles}
            averaged = {p.name for p in state.spec.parameters}
            snapshots.write_snapshot(path, models, averaged, state.lineage_to_save(), dtype)


def _store(state: BoundState) -> Store[object]:
    return Store(state.spec, state.persistent(), ANY_ARRAYS)


def _whole_average(state: BoundState, slot: str) -> Average[object]:
    """An average together with the model's other tensors."""
    store = _store(state)
    # A running state that was neither bound nor updated only stands for the framework's own.
    running = {
        x.name: state.arrays[Role.RUNNING.of(x.name)]
        for index, x in enumerate(state.spec.running)
        if x.name in state.given or state.arrays[Count.RUNNING][index]
    }
    return Average(store, slot, running | state.untrained())


def _model(state: BoundState, slot: str) -> dict[str, Array]:
    """The averaged model, as its file has it."""
    spec, model = state.spec, _whole_average(state, slot).model()
    absent = [x.name for x in (*spec.frozen, *spec.running) if x.name not in model]
    if absent:
        raise OptgraphError(f"the model would lack {listing(absent)}; bind them too")
    written = {*model, *spec.ties}
    left_out = [name for name in state.given if name not in written]
    if left_out:
        warn(f"the export leaves out {listing(left_out)}, whose dtypes optgraph lacks")
    return _views(model)


def _views(tensors: Mapping[str, object]) -> dict[str, Array]:
    return {name: as_array(tensor, repr(name)) for name, tensor in tensors.items()}
