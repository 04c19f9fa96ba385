"""`TrainState`: a program bound to a model's parameters."""

import functools
import os
from collections.abc import Mapping, MutableMapping
from typing import Any, Self

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.names import Named
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import Count
from optgraph.runtime.arrays.devices import find_device
from optgraph.runtime.records.info import describe
from optgraph.runtime.records.matching import LoadReport
from optgraph.runtime.records.memory_record import MemoryRecord, as_dict
from optgraph.runtime.records.record import open_record, write_record
from optgraph.runtime.report import StepReport
from optgraph.runtime.state import checkpoint, copying
from optgraph.runtime.state.bound import BoundState
from optgraph.runtime.state.ema import StateEma, StateEmas
from optgraph.runtime.state.handles import GroupSettings, Metadata, RunningHandle, SharedSettings
from optgraph.runtime.state.stepping import Stepping


class TrainState:
    """Parameters, their optimizer state, and the step that updates them. Made by `Program.bind`.

    Every call checks all its arguments before it writes anything, and calls from several
    threads take turns.
    """

    def __init__(self, core: BoundState) -> None:
        self._state, self._spec, self._lock = core, core.spec, core.lock

    @property
    def params(self) -> Mapping[str, Any]:
        """The arrays that each step updates in place: those that were bound, until a move."""
        return Named("parameter", self._state.given)

    @property
    def slots(self) -> Mapping[str, Mapping[str, Array]]:
        """Live views of each parameter's state: `m`, `v`, `vmax`, `master`, `ema`.

        One that is packed reads as a float32 copy, which is not writable.
        """
        return self._state.slots

    @functools.cached_property
    def groups(self) -> Mapping[str, GroupSettings]:
        """Each group's numeric settings, as attributes that can be assigned to."""
        groups = enumerate(self._spec.groups)
        return Named("group", {group.name: GroupSettings(self._state, n) for n, group in groups})

    @property
    def hyper(self) -> SharedSettings:
        """The settings that no group owns, such as `clip_norm` and `ema_decay`. Assignable."""
        return SharedSettings(self._state)

    @functools.cached_property
    def running(self) -> Mapping[str, RunningHandle]:
        names = (running.name for running in self._spec.running)
        return Named("running state", {name: RunningHandle(self._state, name) for name in names})

    @property
    def ema(self) -> StateEma:
        """The first average of the weights."""
        return self.emas[0]

    @property
    def emas(self) -> StateEmas:
        """All the averages, by their places in the manifest and by their names."""
        if not self._spec.ema:
            raise OptgraphError("the manifest has no `ema`")
        return StateEmas(self._state)

    @property
    def metadata(self) -> MutableMapping[str, str]:
        """Your own strings, which are saved and loaded with the state."""
        return Metadata(self._state)

    @property
    def step_count(self) -> int:
        """How many steps have been applied."""
        return int(self._state.arrays[Count.APPLIED])

    @property
    def skip_count(self) -> int:
        """How many steps have been skipped."""
        return int(self._state.arrays.get(Count.SKIPPED, 0))

    @property
    def loss(self) -> float | None:
        """The last loss that was given to an applied step."""
        with self._lock:
            return self._state.history.last()[0]

    @property
    def lr(self) -> float | None:
        """The rate of the group `default` in the last applied step."""
        with self._lock:
            return self._state.history.last()[1]

    def accumulate(self, grads: Mapping[str, Any]) -> None:
        """Add a micro-batch. The next step uses the mean of them all."""
        with self._lock:
            self._state.swap.refuse("accumulate")
            if self._state.open_step:
                raise OptgraphError(self._state.describe_open_step())
            self._state.require_train_mode()
            found = self._state.find(grads, accumulating=True)
            with uninterrupted():
                self._state.gradients.accumulate(found)

    def step(
        self,
        grads: Mapping[str, Any] | None = None,
        *,
        lr: float | None = None,
        grad_scale: float = 1.0,
        stats: Mapping[str, Any] | None = None,
        loss: float | None = None,
    ) -> StepReport:
        """Take one step, in place.

        Args:
            grads: The last micro-batch, by name. A parameter whose gradient is None or absent
                keeps its value, its moments and its step counter. A gradient may be `Rows`.
            lr: The rate of the group `default` for this step, in place of the schedule's.
                The other groups keep their ratio to it.
            grad_scale: What the loss was multiplied by.
            stats: For each running state, an array or a list with one for each replica.
            loss: Kept as `state.loss`, and given to a rule or a `skip_spikes` that reads it.
        """
        return self._state.step(grads, lr, grad_scale, stats, loss)

    def stepping(
        self, *, lr: float | None = None, grad_scale: float = 1.0, loss: float | None = None
    ) -> Stepping:
        """Begin a step whose `apply(grads)` updates each tensor as soon as its gradient is known.

        Use it in a `with` block. The arguments and the result are those of `step`, bit for bit.
        """
        return Stepping(self._state, lr, grad_scale, loss)

    def eval(self) -> None:
        """Give a schedule-free rule's parameters their average. Other rules have just one mode."""
        with self._lock:
            self._state.set_mode(is_training=False)

    def train(self) -> None:
        """Undo `eval`, so that the state can step again."""
        with self._lock:
            self._state.set_mode(is_training=True)

    def save(self, path: str | os.PathLike[str], *, params: bool = True) -> None:
        """Write a record, which replaces any file at `path` only once it is whole on the disk."""
        with self._lock:
            write_record(path, *checkpoint.capture(self._state, params))

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        params: bool = True,
        convert: bool = False,
    ) -> LoadReport:
        """Resume from a record. Checks all of it before it changes anything.

        With `strict=False`, names that only one side has are returned instead of refused.
        With `params=False`, the parameters stay as they are.
        With `convert=True`, a record of another precision is rounded or widened to this one.
        A plain safetensors file with the same names, from an exported library, loads too.
        """
        assumed = describe(self._spec, omits=("settings",))
        with self._lock, open_record(path, assumed) as record:
            return checkpoint.restore(self._state, record, strict, params, convert)

    def state_dict(self, *, params: bool = True) -> dict[str, Any]:
        """What `save` writes, in memory: copies of the arrays, and the rest under "info"."""
        with self._lock:
            return as_dict(*checkpoint.capture(self._state, params))

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        *,
        strict: bool = True,
        params: bool = True,
        convert: bool = False,
    ) -> LoadReport:
        """As `load`, from what `state_dict` gave."""
        record = MemoryRecord.from_dict(state_dict)
        with self._lock:
            return checkpoint.restore(self._state, record, strict, params, convert)

    def snapshot(self) -> Mapping[str, Array]:
        """A copy of the model alone: trained parameters, their masters and running states."""
        with self._lock:
            return copying.snapshot(self._state)

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Put a snapshot back. Moments, EMA and counters stay as they are."""
        with self._lock:
            copying.restore_snapshot(self._state, snapshot)

    def to(self, device: Any) -> Self:
        """Move in place. After a move `params` are the live arrays, and the bound ones rest."""
        target = find_device(device)
        with self._lock:
            if target.name != self._state.device.name:
                self._state.check_writable("move")
                self._state.replace_with(copying.fork(self._state, target))
        return self

    def fork(self, device: Any = None) -> "TrainState":
        """An independent copy, with parameters of its own, by default on the same device."""
        with self._lock:
            target = self._state.device if device is None else find_device(device)
            return TrainState(copying.fork(self._state, target))

    def devices(self) -> list[str]:
        return [self._state.device.name]

    def num_params(self) -> int:
        """The elements of the trained parameters and running states. A tied tensor counts once."""
        return sum(tensor.size for tensor in (*self._spec.parameters, *self._spec.running))

    def __reduce__(self) -> Any:
        raise OptgraphError("a state cannot be pickled or copied so; use state_dict() or fork()")


def bound_state(state: TrainState) -> BoundState:
    """For the rest of optgraph. A method would be public."""
    return state._state  # noqa: SLF001
