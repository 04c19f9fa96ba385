"""What the drop-in optimizers and the one from a manifest share."""

import collections
import functools
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from optgraph.api.compiler import compile_spec
from optgraph.api.program import Program
from optgraph.errors import OptgraphError, OptgraphWarning
from optgraph.guest import uninterrupted
from optgraph.manifest.spec import Spec
from optgraph.runtime.locks import new_lock
from optgraph.runtime.report import StepReport
from optgraph.torch import _fsdp, _hosts, _loading, _numbers, _ranks, _state
from optgraph.torch._average import Average
from optgraph.torch._binding import Binding, compile_for
from optgraph.torch._describing import Description
from optgraph.torch._loading import AVERAGED, SHARED
from optgraph.torch._membership import Membership
from optgraph.torch._state import MissingAttributeError, States
from optgraph.torch._swap import Swap
from optgraph.torch._tensors import needs_state, refuse_lazy, require_memory

_UNSUPPORTED = ("differentiable", "capturable")
_NO_GRADIENTS = (
    "no parameter of this optimizer has a gradient, so the step trains nothing; if the model's "
    "parameters were replaced, as by fully_shard, make the optimizer after that"
)
_TWO_SCHEDULES = (
    "a scheduler has changed the rate, and the manifest's `schedule` multiplies it again, so the "
    "rate used is optimizer.report.lr and not the one in param_groups; drop one of the two, or "
    "give your trainer optgraph's callback"
)


class Base(torch.optim.Optimizer):  # type: ignore[misc]
    _step_supports_amp_scaling = _hosts.TakesScale()
    # The keys of a group that choose the rule, as against its numbers.
    _SWITCHES: tuple[str, ...] = ()
    # The keys of a group that a load leaves as they are.
    _OWN: tuple[str, ...] = ("param_names",)
    param_groups: list[dict[str, Any]]
    _report: StepReport | None
    _binding: Binding | None
    _ema_swap: Swap
    _membership: Membership
    _step_lock: AbstractContextManager[Any]

    def __init__(self, params: Any, defaults: dict[str, Any], settings: dict[str, Any]) -> None:
        self._settings, self._shared = settings, dict[str, Any]()
        # Each averaged buffer's module and key, since `.to()` replaces the tensor itself.
        self._buffers: dict[str, tuple[Any, str]] = {}
        self._start()
        super().__init__(params, defaults)
        self._is_new = True
        if description := self._described():
            compile_for(description)

    @property
    def state(self) -> States:
        """Made when it is first looked at, so that a model may be moved or sharded until then.

        torch.distributed.checkpoint would take a step if it found none.
        """
        if self._is_new:
            self._completed()
        return self._states

    @state.setter
    def state(self, states: States) -> None:
        self.__dict__["state"], self._is_new = states, False

    @property
    def report(self) -> StepReport | None:
        """What the last step did."""
        return self._report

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
                numbers = _numbers.read(group | {"lr": group.get("initial_lr", group["lr"])}, keys)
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
            self._report = self._take_step(stats, loss, result)
        return result

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes a tenth of a small step, so it is used only if it has work."""
        wrapped = torch.optim.Optimizer.profile_hook_step(step)
        shared = sys.modules["torch.optim.optimizer"]

        @functools.wraps(step)
        def either(self: Any, *arguments: Any, **options: Any) -> Any:
            is_watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or shared._global_optimizer_pre_hooks
                or shared._global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            try:
                return (wrapped if is_watched else step)(self, *arguments, **options)
            except BaseException:
                _hosts.forget_scale(self)
                raise

        # To torch.compile it is one opaque call.
        opaque: Callable[..., Any] = torch.compiler.disable(either)
        return opaque

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._ema_swap.refuse("change the parameters")
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except OptgraphError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """In torch's own form, which `torch.optim` loads too."""
        with self._step_lock:
            if _hosts.is_placing_state(sys._getframe(1)):
                self._described()
            elif self._completed() is None:
                for name, parameter in zip(
                    self._parameter_names(), self._parameters(), strict=True
                ):
                    refuse_lazy(name, parameter)
            # torch has no state yet for these, so its dict would reset them when loaded later.
            if unstarted := _state.unstarted(self._states, self._shared):
                self._lent |= unstarted
                self._binding = None
            was_new, self._is_new = self._is_new, False
            try:
                with self.register_state_dict_post_hook(Base._finish_saving, prepend=True):
                    return dict(super().state_dict())
            finally:
                self._is_new = was_new

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes ours or `torch.optim`'s. Nothing changes if it does not fit."""
        with self._step_lock:
            self._ema_swap.refuse("load")
            before = dict(vars(self))
            try:
                self._load(dict(state_dict), before)
            except BaseException:
                self.__dict__.update(before)
                raise

    def _load(self, state_dict: dict[str, Any], before: dict[str, Any]) -> None:
        """Empties `before` once the state is known to fit."""
        stored: dict[Any, Any] = {}
        extras: dict[str, Any] = {}

        def set_aside(_: Any, content: dict[str, Any]) -> None:
            # torch would round a 16-bit parameter's float32 state to 16 bits.
            content["param_groups"] = _loading.aligned(content["param_groups"], self.param_groups)
            stored.update(_loading.by_parameter(content, self._parameters()))
            extras.update(_loading.of_no_parameter(content))
            content["state"] = {}

        def adopt(_: Any) -> None:
            description, slots = self._take(stored, before["param_groups"])
            ours = {id(x) for state in before["state"].values() for x in _values(state)}
            with uninterrupted():
                # The old state goes before the new is copied, so that there is only one.
                before.clear()
                self._binding = None
                self._states.update(extras)
                if description:
                    _state.fit(description, slots, {id(slot.tensor) for slot in slots} - ours)
                    _state.complete(description, self._states, self._shared)
                    _loading.drop_masters(description, self._states)

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(adopt, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {key: vars(self)[key] for key in ("_settings", "_shared", "_buffers")}
        return own | {
            "defaults": self.defaults,
            "state": self._states,
            "param_groups": self.param_groups,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_settings" in state:  # and not just a load
            self._start()
            self._is_new, self._membership = not state["state"], Membership(self.param_groups)

    @property
    def _overall_spec(self) -> Spec:
        """Has the settings that no group owns, such as the clip and the EMA."""
        raise NotImplementedError

    def _describe(self) -> Description | None:
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        for key in _UNSUPPORTED:
            if group.get(key):
                raise OptgraphError(f"{key}=True is not supported")

    def _fixed_switches(self) -> list[dict[str, bool]]:
        """Those that the groups do not hold. torch would load a missing one as False."""
        return []

    def _start(self) -> None:
        self._binding = None
        self._step_lock, self._ema_swap, self._membership = new_lock(), Swap(), Membership()
        # The `id`s of the tensors that an early `state_dict` holds, which a step must not change.
        self._lent = set[int]()
        self._report, self._warned, self._is_new = None, set[str](), False

    @property
    def _states(self) -> States:
        """`state`, as it is."""
        if "state" not in vars(self):
            raise AttributeError("state")  # Lightning's wrapper then asks the optimizer itself
        states: States = vars(self)["state"]
        return states

    def _parameters(self) -> list[Any]:
        return [p for group in self.param_groups for p in group["params"]]

    def _parameter_names(self) -> list[str]:
        """A parameter that was given no name has its number."""
        names: list[str] = []
        for group in self.param_groups:
            given, numbers = group.get("param_names") or (), range(len(group["params"]))
            is_named = len(given) == len(numbers)
            names += [str(given[n] if is_named else len(names) + n) for n in numbers]
        return names

    def _averaged_buffers(self) -> dict[str, Any]:
        return {name: getattr(module, key, None) for name, (module, key) in self._buffers.items()}

    def _members(self) -> list[Any]:
        """Every tensor of the model that a step may use."""
        members = self._parameters()
        if self._buffers:
            members += self._averaged_buffers().values()
        return members

    def _is_dormant(self, parameter: Any) -> bool:
        """It has never needed state, and so has none."""
        return not (needs_state(parameter) or self._states.get(parameter))

    def _described(self) -> Description | None:
        for group in self.param_groups:
            Base._check_group(self, group)
        if self.param_groups:
            # A flattened torch.distributed.checkpoint loads only the keys that the live group has.
            self.param_groups[0][SHARED] = None
        self._membership.follow(self.param_groups, self._states)
        if description := self._describe():
            _fsdp.refuse_flattened(description)
            if description.spec.ema:
                self._shared.setdefault("ema_decay", description.spec.hyper["ema_decay"])
        return description

    def _completed(self) -> Description | None:
        with self._step_lock:
            description = self._described()
            if description and not self._ema_swap.is_on:
                _state.complete(description, self._states, self._shared)
                self._is_new = False
            return description

    def _outline(self, members: list[Any]) -> list[Any]:
        """What a binding depends on besides the tensors."""
        keys = (*_UNSUPPORTED, *self._SWITCHES)
        groups = [[len(x["params"]), *map(bool, map(x.get, keys))] for x in self.param_groups]
        return [groups, *(x is None for x in members[sum(group[0] for group in groups) :])]

    def _bound(self) -> tuple[Binding, list[Any]] | None:
        """A binding that fits the tensors as they are now, and those tensors."""
        members, states, shared = self._members(), self._states, self._shared
        # None until it has been followed, so that an interruption leaves no half-moved tables.
        binding, self._binding = self._binding, None
        is_alike = binding and self._outline(members) == self._bound_outline
        if binding and is_alike and (tensors := binding.follow(members, states, shared)):
            self._binding = binding
            return binding, tensors
        del binding
        description = self._described()
        if description is None:
            return None
        members = self._members()
        # With no history, and usable afterwards even if this is under inference_mode.
        with torch.inference_mode(False), torch.no_grad():
            _loading.count_first_steps(self.param_groups, states, sharded=False)
            binding = Binding(description, members, states, shared, self._lent)
        self._lent.clear()
        self._bound_outline: list[Any] = self._outline(members)
        self._binding, self._is_new = binding, False
        return binding, binding.find(members, states, shared)

    def _take_step(self, stats: Any, loss: Any, closure_result: Any) -> StepReport:
        self._ema_swap.refuse("step")
        bound = self._bound()
        if bound is None:
            if self._parameters():
                self._warn_once(_NO_GRADIENTS)
            return _hosts.REJECTED
        binding, tensors = bound
        spec, grads = binding.spec, binding.gradients(tensors)
        binding.send(self.param_groups, self._shared)
        if spec.schedule and any(
            x.get("initial_lr", x["lr"]) != x["lr"] for x in self.param_groups
        ):
            self._warn_once(_TWO_SCHEDULES)
        # With a NaN for its scale, a step that can skip does so, and counts that.
        scale = _hosts.loss_scale(self, grads.values())
        if math.isnan(scale) and not spec.skip_nonfinite:
            return _hosts.REJECTED
        if spec.running and _ranks.is_distributed():
            statistics = binding.stepper.statistics
            stats = _ranks.mean_over_ranks(spec, statistics, stats or {}, binding.device)
        if spec.reads_loss:
            loss = closure_result if loss is None else loss
            if loss is not None and _ranks.is_distributed():
                loss = _ranks.mean_loss(loss, binding.device)
        if all(grad is None for grad in grads.values()):
            self._warn_once(_NO_GRADIENTS)
        return binding.step(tensors, grads, scale, stats, loss)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, OptgraphWarning, stacklevel=6)

    def _finish_saving(self, content: dict[str, Any]) -> None:
        groups, averaged = content["param_groups"], _loading.count_averages(self._states)
        counters = {key: x.clone() for key, x in self._shared.items() if _is_counter(key, x)}
        for group, switches in zip(groups, self._fixed_switches(), strict=False):
            group |= switches
        for group in groups[:1]:
            group[SHARED] = self._shared | counters | {AVERAGED: averaged}
        for key, state in content["state"].items():
            if isinstance(state, dict) and "step" in state:
                step = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
                content["state"][key] = state | {"step": step}

    def _take(
        self, stored: dict[Any, Any], live: list[dict[str, Any]]
    ) -> tuple[Description | None, list[_state.Slot]]:
        """Put a loaded state in place, still in the caller's memory, and check it."""
        self.param_groups = [
            {key: value for key, value in self.defaults.items() if key in old}
            | _loading.merged_group(old, loaded, self._OWN)
            for old, loaded in zip(live, self.param_groups, strict=True)
        ]
        self._membership = Membership()
        _loading.count_first_steps(self.param_groups, stored, sharded=True)
        shared = _loading.shared_state(self.param_groups, self._shared, stored)
        lost = shared.pop(AVERAGED, 0) - _loading.count_averages(stored)
        self._shared, self.state = shared, collections.defaultdict(dict, stored)
        for group in self.param_groups:
            self._check_group(group)
        description = self._described()
        if self._overall_spec.ema:
            _loading.check_averages(stored, shared, lost)
        if description is None or not any(stored.values()):
            self._is_new = not any(stored.values())
            return None, []
        slots = _state.check(description, self._states, shared)[0]
        for slot in slots:
            require_memory(slot.tensor, slot.label)
        _loading.warn_of_rounding(slots, self._states)
        return description, slots


def _is_counter(key: str, value: Any) -> bool:
    return key.startswith("count/") and torch.is_tensor(value)


def _values(state: Any) -> Any:
    return state.values() if isinstance(state, dict) else ()
