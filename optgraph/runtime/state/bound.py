"""The state behind a `TrainState` or an `EMA`, for the modules that step, save and move it."""

import functools
import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, checked
from optgraph.base.locks import new_lock
from optgraph.base.signals import uninterrupted
from optgraph.format import contract, values
from optgraph.format.contract import Count, Role
from optgraph.format.lineage import Lineage, Stretches
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.arrays.store import ANY_ARRAYS, Store
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.averages import modes
from optgraph.runtime.averages.swap import Swap
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.binding import Binding, TorchTensors
from optgraph.runtime.state.hyper import Hyperparameters
from optgraph.runtime.state.open_step import OpenStep
from optgraph.runtime.state.slots import slots_of
from optgraph.runtime.state.stepper import Stepper

# The reciprocal must be a normal float32.
GRAD_SCALE = values.Range(1e-30, 1e30)


class BoundState(Stepper):
    """Arrays on one device and the step over them. Hold `lock` around every use."""

    def __init__(
        self,
        spec: Spec,
        binding: Binding,
        backends: Callable[[Spec, Device], BackendFactory],
        threads: int,
    ) -> None:
        self.backends, self.threads = backends, threads
        arrays, device = binding.arrays, binding.device
        super().__init__(spec, arrays, device, lambda own: backends(own, device)(arrays, threads))
        self.given = binding.given
        self.torch_tensors = TorchTensors(spec, self.given)
        self.hyper = Hyperparameters(spec, self.arrays, self.protocol)
        self.lock, self.swap = new_lock(), Swap(ANY_ARRAYS)
        self._default_group = spec.default_group
        self.metadata: dict[str, str] = {}
        self.lineage = Lineage()
        # Set while a load is writing, and left set if the disk fails under it.
        self.half_loaded = False
        self.is_evaluating = False
        self.open_step: OpenStep | None = None

    @functools.cached_property
    def slots(self) -> Mapping[str, Mapping[str, Array]]:
        return slots_of(self.spec, self.arrays)

    def replace_with(self, other: "BoundState") -> None:
        """Take over all that `other` has, in one assignment, so that handles follow."""
        other.lock, other.swap = self.lock, self.swap
        self.__dict__ = other.__dict__

    def current_spec(self) -> Spec:
        """The spec, with the settings that no group owns as they are now."""
        return replace(self.spec, hyper={key: self.hyper.get(key) for key in self.spec.hyper})

    def lineage_to_save(self) -> Stretches:
        return self.lineage.to_save(self.spec.emas, int(self.arrays[contract.Count.APPLIED]))

    def store(self) -> Store[object]:
        return Store(self.spec, self.arrays, ANY_ARRAYS)

    def averages(self, slot: str = "ema") -> dict[str, Array]:
        """The tensors of one EMA, by their parameters' names."""
        names = (parameter.name for parameter in self.spec.parameters)
        return {name: self.arrays[contract.tensor_name(slot, name)] for name in names}

    def persistent(self) -> dict[str, Array]:
        """The state's tensors and counters; the true weights even while the average stands in."""
        self.check_readable()
        names = [tensor.name for tensor in contract.state_tensors(self.spec)]
        names += contract.counters(self.spec)
        originals = {Role.PARAM.of(n): as_array(x, n) for n, x in self.swap.originals.items()}
        return {n: originals.get(n, self.arrays[n]) for n in names if n in self.arrays}

    def untrained(self) -> dict[str, Array]:
        """The frozen, excluded and int64 tensors that were bound, as they are now."""
        names = {*(tensor.name for tensor in self.spec.frozen), *self.spec.excluded}
        return {
            name: as_array(value, f"the parameter {name!r}")
            for name, value in self.given.items()
            if name in names or dtypes.name_of(value) == "int64"
        }

    def check_readable(self) -> None:
        """Refuse a state that is part-way through a step or a load, or whose tensors have moved."""
        self.torch_tensors.check()
        self.refuse_after_failure()
        if self.open_step:
            raise OptgraphError(self.describe_open_step())
        if self.half_loaded:
            raise OptgraphError("a load failed part-way, after its checks; load a record again")

    def check_writable(self, action: str) -> None:
        """As `check_readable`, and refuse `action` while the weights hold the average."""
        self.swap.refuse(action)
        self.check_readable()

    def step(
        self,
        grads: Mapping[str, Any] | None,
        lr: float | None,
        grad_scale: float,
        stats: Mapping[str, Any] | None,
        loss: float | None,
        summed: int = 1,
    ) -> StepReport:
        """As `TrainState.step`. `summed` is how many batches a host has added in each gradient."""
        with self.lock:
            lr_factor, scale = self.lr_factor(lr), self._grad_scale(grad_scale)
            loss = self.checked_loss(loss)
            given_stats = {} if stats is None else self.statistics.check(stats)
            self._drop_unused_step()
            if self.open_step and grads is None:
                return self.finish(self.open_step, given_stats)
            self.check_writable("step")
            self.require_train_mode()
            found = None if grads is None else self.find(grads)
            mark_written = self.torch_tensors.mark_written
            return self.run(found, scale * summed, given_stats, loss, mark_written, lr_factor)

    def begin(self, lr: float | None, grad_scale: float, loss: float | None) -> OpenStep:
        self._drop_unused_step()
        self.check_writable("step")
        self.require_train_mode()
        step = OpenStep(
            self, self._grad_scale(grad_scale), self.checked_loss(loss), self.lr_factor(lr)
        )
        self.open_step = step
        return step

    def finish(self, step: OpenStep, stats: Mapping[str, list[Array]]) -> StepReport:
        self.torch_tensors.check()
        none = self.find({})
        with uninterrupted():
            report = step.finish(none, stats, None, self.torch_tensors.mark_written)
            self.close_step()
        return report

    def _drop_unused_step(self) -> None:
        if self.open_step and not self.open_step.stepped.any():
            self.close_step()

    def close_step(self) -> None:
        self.protocol.commit()
        self.open_step = None

    def describe_open_step(self) -> str:
        assert self.open_step
        return (
            f"a step is part-way, and {self.open_step.describe()}; call state.step() to finish "
            "it, or load a record with its parameters"
        )

    @property
    def has_modes(self) -> bool:
        groups = {parameter.group for parameter in self.spec.parameters}
        return any(self.spec.groups[index].traits.modes for index in groups)

    def require_train_mode(self) -> None:
        if self.is_evaluating:
            raise OptgraphError(modes.IN_EVAL_MODE)

    def set_mode(self, is_training: bool) -> None:
        """Do what `train()` or `eval()` asks, if the state is in the other mode."""
        if is_training == self.is_evaluating and self.has_modes:
            self.check_writable("change the mode")
            with uninterrupted():
                self.torch_tensors.mark_written()
                self.enter_mode(is_training)

    def enter_mode(self, is_training: bool, unmoved: Container[str] = ()) -> None:
        """Move the weights from the other mode into this one, except those named in `unmoved`."""
        spec = self.spec
        stepped = itertools.compress(spec.parameters, np.array(self.arrays[Count.STEPS]))
        numbers_by_group = {
            index: {key: self.hyper.get(key, index) for key in group.hyper}
            for index, group in enumerate(spec.groups)
            if group.traits.modes
        }
        moving = [parameter for parameter in stepped if parameter.name not in unmoved]
        for move in modes.plan_moves(self.store(), moving, numbers_by_group, is_training):
            move.apply()
        self.is_evaluating = not is_training

    def lr_factor(self, lr: float | None) -> float:
        """What every group's rate is multiplied by, so that the default group's is `lr`."""
        if lr is None:
            return contract.FOLLOW_SCHEDULE
        if not self.spec.optimizer:
            raise OptgraphError("lr was given, but the manifest has no optimizer")
        rate = self.hyper.checked("lr", lr, None)
        base = self.hyper.get("lr", self._default_group)
        if rate and not base:
            raise OptgraphError(
                "lr scales every group by its ratio to the rate of the group 'default', which "
                "is 0; set state.groups[name].lr instead"
            )
        return rate / base if rate else 0.0

    def _grad_scale(self, grad_scale: float) -> float:
        if type(grad_scale) is float and grad_scale == 1:
            return grad_scale
        spec, scale = self.spec, checked("grad_scale", grad_scale, GRAD_SCALE)
        if scale != 1 and not (spec.skip_nonfinite or spec.skips_tensors or spec.skip_declined):
            raise OptgraphError(
                "grad_scale: scaled gradients overflow now and then, which would ruin the "
                "parameters; set `skip_nonfinite: true` in the manifest, or `false` to accept that"
            )
        return scale
