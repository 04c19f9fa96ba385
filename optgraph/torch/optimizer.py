"""The step of the drop-in optimizers and of the one from a manifest."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from optgraph.api.loading import compile_spec
from optgraph.api.program import Program
from optgraph.base.errors import OptgraphError, checked, warn
from optgraph.format import values
from optgraph.runtime.averages.modes import IN_EVAL_MODE
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.open_step import OpenStep
from optgraph.torch import private
from optgraph.torch.average import Average
from optgraph.torch.backward.early_step import (
    CHANGED_LATE,
    ZEROED_LATE,
    EarlyStep,
    refuse_in_backward,
)
from optgraph.torch.checkpoint import loading as _loading
from optgraph.torch.checkpoint import model_export as _export
from optgraph.torch.checkpoint import other_packages as _foreign
from optgraph.torch.checkpoint import rests as _rests
from optgraph.torch.checkpoint.saving import Saving
from optgraph.torch.distributed import deepspeed as _deepspeed
from optgraph.torch.distributed import ranks as _ranks
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.memory.pages import release_free_pages
from optgraph.torch.state import modes as _modes
from optgraph.torch.state.slots import MissingAttributeError
from optgraph.torch.stepping import cuda_graphs as _capturing
from optgraph.torch.stepping import hosts as _hosts
from optgraph.torch.stepping import loss_scale as _loss_scale
from optgraph.torch.stepping.binding import Binding, compile_for
from optgraph.torch.stepping.schedulers import refuse_scheduler
from optgraph.torch.trainers.lightning_private import note_optimizer_subclass

_NO_GRADIENTS = (
    "no parameter of this optimizer has a gradient, so the step trains nothing; if the model's "
    "parameters were replaced, as by fully_shard, make the optimizer after that"
)
_FROZEN_SINCE = (
    "all parameters of this optimizer were frozen after it was made and before any had stepped, so "
    "it trains nothing. If the model has got adapters since, as by get_peft_model or a trainer's "
    "peft_config, make the optimizer after that, or give the trainer optimizer_cls_and_kwargs. If "
    "they are frozen on purpose, freeze them first or leave out step()"
)


def _of_all_ranks(binding: Binding, stats: Any) -> Any:
    if not (binding.spec.running and _ranks.is_distributed()):
        return stats
    return _ranks.mean_over_ranks(
        binding.spec, binding.stepper.statistics, stats or {}, binding.device
    )


class Base(Saving):
    _report: StepReport | None

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        settings: dict[str, Any],
        in_backward: bool,
        norm_group: Any,
    ) -> None:
        if _ranks.checked_norm_group(norm_group) is not None:
            settings["norm_group"] = norm_group
        super().__init__(params, defaults, settings)
        self._was_trainable = any(p.requires_grad for p in self._parameters())
        self.in_backward = in_backward
        if self._overall_spec.ema and "model" not in settings:
            _export.watch_for_named_model(self)
        if description := self._described():
            compile_for(description)

    @property
    def report(self) -> StepReport | None:
        """What the last step did."""
        return _hosts.REJECTED if self._scaler.has_withheld_step else self._report

    @property
    def in_backward(self) -> bool:
        """Whether each tensor steps during backward. It can be changed between steps."""
        return self._early is not None

    @in_backward.setter
    def in_backward(self, is_on: bool) -> None:
        with self._step_lock:
            self._refuse_midway("change in_backward")
            if not checked("in_backward", is_on, values.flag):
                self._early = None
                return
            refuse_in_backward(x.spec if (x := self._described()) else self._overall_spec)
            if not self._early:
                begin = weakref.WeakMethod(self._ready)
                self._early = EarlyStep(self._step_lock, lambda: (x := begin()) and x())
            self._follow_parameters()

    def accumulating(self) -> AbstractContextManager[None]:
        """Inside this block, a backward leaves its gradients to be added to, and steps nothing."""
        return self._early.accumulating() if self._early else nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._early and self._early.open:
            raise OptgraphError(ZEROED_LATE)
        super().zero_grad(set_to_none)
        self._follow_parameters()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._follow_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"_in_backward": True} if self._early else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__dict__.pop("_in_backward", False):
            self.in_backward = True
        if "_settings" in state and self._overall_spec.ema and "model" not in self._settings:
            _export.watch_for_named_model(self)

    @property
    def ema(self) -> Average:
        if not self._overall_spec.ema:
            raise MissingAttributeError(
                "this optimizer has no EMA; give it ema_decay, or its manifest `ema`"
            )
        return Average(self)

    @property
    def program(self) -> Program:
        """The step as it is now set up, to verify or to save. It holds no weights or state."""
        description = self._described()
        if description is None:
            raise OptgraphError("the optimizer has no parameter with values yet")
        spec, groups = description.spec, list(description.spec.groups)
        for index, place in enumerate(description.groups):
            if place is not None:
                keys, group = list(groups[index].hyper), self.param_groups[place]
                # A scheduler's present rate is no setting.
                settings = group | {"lr": group.get("initial_lr", group["lr"])}
                record = self._record_of(group)
                if record.sampling(group) > 1:
                    raise OptgraphError("slice_p exists only in PyTorch, so there is no program")
                given = _numbers.given(settings, keys, record.tuples(keys))
                _numbers.divide_decay(given, group, record)
                numbers = _numbers.as_floats(given)
                groups[index] = replace(groups[index], hyper=dict(zip(keys, numbers, strict=True)))
        hyper = {key: self._shared.get(key, value) for key, value in spec.hyper.items()}
        return compile_spec(replace(spec, groups=tuple(groups), hyper=hyper))

    def step(
        self, closure: Callable[[], Any] | None = None, *, stats: Any = None, loss: Any = None
    ) -> Any:
        """One fused step. `stats` and `loss` are as for `TrainState.step`."""
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        with self._step_lock:
            if self._scaler.answer is not None:
                self._scaler.begin_step(self, self._scaler_conflict())
            self._report = self._take_step(stats, loss, result)
            self._is_state_seen = False
            self._follow_parameters()
        return result

    def eval(self) -> None:
        """Give a schedule-free rule's parameters their average. Other rules have just one mode."""
        self._set_mode(is_training=False)

    def train(self) -> None:
        """Undo `eval`, so that the optimizer can step again."""
        self._set_mode(is_training=True)

    def _set_mode(self, is_training: bool) -> None:
        with self._step_lock:
            changing = self._groups_not_in_mode(is_training)
            if changing and not self._mode_hold.holders:
                self._ema_swap.refuse("change the mode")
                gather = _deepspeed.gatherer(self._deepspeed.find(self.param_groups))
                _modes.switch(
                    self._completed(), self._states, self.param_groups, changing, is_training
                )
                gather()

    def _groups_not_in_mode(self, is_training: bool) -> list[int]:
        return [
            place
            for place, group in enumerate(self.param_groups)
            if group.get(_modes.TRAIN_MODE, True) != is_training
            and self._record_of(group).has_modes
        ]

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of a small step, so it is used only if it has work."""
        wrapped = torch.optim.Optimizer.profile_hook_step(step)

        @functools.wraps(step)
        def either(self: Any, *arguments: Any, **options: Any) -> Any:
            is_watched = private.is_step_observed(self)
            try:
                return (wrapped if is_watched else step)(self, *arguments, **options)
            except BaseException:
                _hosts.forget_scale(self)
                raise

        # To torch.compile it is one opaque call.
        opaque: Callable[..., Any] = torch.compiler.disable(either)
        return opaque

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        note_optimizer_subclass(cls)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != _hosts.SCALER_QUESTION]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        if "_scaler" not in vars(self):  # a wrapper that passes for one of us
            return False
        return self._scaler.takes_scale(self, self._scaler_conflict())

    def _scaler_conflict(self) -> str | None:
        is_partitioned = self._deepspeed.is_partitioned(self.param_groups)
        return _hosts.scaler_conflict(
            self.in_backward, "norm_group" in self._settings, is_partitioned
        )

    def _start(self) -> None:
        super()._start()
        self._report, self._warned = None, set[str]()
        self._was_trainable = False
        # The binding that a CUDA graph uses, with the copies that it owns.
        self._captured: Binding | None = None
        self._begun: tuple[Binding, list[Any], OpenStep] | None = None

    def _bound(self) -> tuple[Binding, list[Any]] | None:
        """A binding that fits the tensors as they are now, and those tensors."""
        members, states, shared = self._members(), self._states, self._shared
        # None until it has been followed, so that an interruption leaves no half-moved tables.
        binding, self._binding = self._binding, None
        must_skip = _loss_scale.is_on_gpu(self) and not self._overall_spec.skip_nonfinite
        is_alike = binding and [must_skip, *self._outline(members)] == self._bound_outline
        if binding and is_alike and (tensors := binding.follow(members, states, shared)):
            self._binding = binding
            if binding.has_just_moved:
                self._warn_if_captured()
            return binding, tensors
        if _capturing.is_capturing():
            raise OptgraphError(_capturing.NOT_READY)
        self._warn_if_captured()
        del binding
        description = self._described()
        if description is None:
            return None
        members = self._members()
        # With no history, and usable afterwards even if this is under inference_mode.
        with torch.inference_mode(False), torch.no_grad():
            _loading.count_first_steps(self.param_groups, states, sharded=False)
            _rests.rejoin(self._rests, states)
            _foreign.add_compensations(states)
            foreign = self._in_state_dict | self._borrowed
            binding = Binding(description, members, states, shared, foreign, must_skip)
        self._in_state_dict.clear()
        if self._borrowed:
            release_free_pages()
        self._borrowed, self._rests = set(), {}
        self._bound_outline: list[Any] = [must_skip, *self._outline(members)]
        self._binding, self._is_new = binding, False
        return binding, binding.find(members, states, shared)

    def _follow_parameters(self) -> None:
        if self._early:
            self._early.hooks.follow(self._parameters())

    def _ready(self) -> tuple[Binding, list[Any]] | None:
        """As `_bound`, with the groups' numbers sent."""
        self._ema_swap.refuse("step")
        if self._groups_not_in_mode(is_training=True):
            raise OptgraphError(IN_EVAL_MODE)
        if bound := self._bound():
            bound[0].send(self.param_groups, self._shared)
            if bound[0].spec.schedule:
                refuse_scheduler(self)
        return bound

    def _finish_early(self, early: EarlyStep, stats: Any, loss: Any) -> StepReport:
        binding, tensors = early.last_tensors(self._members(), self._states, self._shared)
        if not binding.has_sent(self.param_groups, self._shared):
            raise OptgraphError(CHANGED_LATE)
        return early.finish(tensors, _of_all_ranks(binding, stats), loss)

    def _take_step(self, stats: Any, loss: Any, closure_result: Any) -> StepReport | None:
        if not self._early:
            if "deepspeed" in sys.modules and (
                groups := self._deepspeed.all_groups(self.param_groups)
            ):
                return self._step_one_group(groups)
            return self._take_whole_step(stats, loss, closure_result)
        if self._early.open:
            report = self._finish_early(self._early, stats, loss)
        else:
            report = self._take_whole_step(stats, loss, closure_result)
        for parameter in self._parameters():
            parameter.grad = None
        return report

    def _step_one_group(self, all_groups: list[dict[str, Any]]) -> StepReport | None:
        """The one that DeepSpeed shows. The last ends the step."""
        shown = self.param_groups
        self.param_groups = all_groups
        try:
            if shown[0] is self.param_groups[0]:
                self._begun = (bound := self._ready()) and (*bound, bound[0].begin())
            assert self._begun
            binding, tensors, begun = self._begun
            places = binding.early_places(tensors)
            grads = {places[id(p)]: p.grad for group in shown for p in group["params"]}
            binding.apply(begun, tensors, grads)
            if shown[-1] is not self.param_groups[-1]:
                return self._report
            self._begun = None
            return binding.step(tensors, {}, 1.0, None, None, begun)
        finally:
            self.param_groups = shown

    def _take_whole_step(self, stats: Any, loss: Any, closure_result: Any) -> StepReport:
        if self._binding and _capturing.is_capturing():
            _capturing.refuse_host_work(self, self._binding.devices, self._binding.spec.reads_loss)
            self._captured = self._binding
        if (bound := self._ready()) is None:
            if self._parameters():
                self._report_no_gradients()
            return _hosts.REJECTED
        binding, tensors = bound
        spec, grads = binding.spec, binding.gradients(tensors)
        # With a NaN for its scale, a step that can skip does so, and counts that.
        if spec.skip_nonfinite and binding.device.type == "cuda" and _loss_scale.is_on_gpu(self):
            scale = _loss_scale.read_on_gpu(self, grads.values(), binding.device)
        else:
            scale = _loss_scale.read_on_host(self, grads.values())
            if math.isnan(scale) and not spec.skip_nonfinite:
                return _hosts.REJECTED
        stats = _of_all_ranks(binding, stats)
        if spec.reads_loss:
            loss = closure_result if loss is None else loss
            if loss is not None and _ranks.is_distributed():
                loss = _ranks.mean_loss(binding.stepper.checked_loss(loss), binding.device)
        if all(grad is None for grad in grads.values()):
            self._report_no_gradients()
        report = binding.step(tensors, grads, scale, stats, loss)
        binding.show(self.param_groups, self._shared)
        return report

    def _report_no_gradients(self) -> None:
        """A frozen stage of a pipeline still steps, and so may a model that has trained before."""
        is_all_frozen = not any(p.requires_grad for p in self._parameters())
        if is_all_frozen and self._was_trainable and "norm_group" not in self._settings:
            states = (x for x in self._states.values() if isinstance(x, dict))
            if not any(state.get("step") for state in states):
                raise OptgraphError(_FROZEN_SINCE)
        self._warn_once(_NO_GRADIENTS)

    def _warn_if_captured(self) -> None:
        if self._captured:
            self._captured = None
            warn(_capturing.STALE)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
