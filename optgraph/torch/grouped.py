"""An optimizer's groups and state, kept in line with the model as it is now."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from optgraph.base.errors import OptgraphError
from optgraph.base.locks import new_lock
from optgraph.compiler.optimizers.record import Optimizer
from optgraph.format.contract import SHARED
from optgraph.format.spec import Spec
from optgraph.torch.backward.early_step import EarlyStep
from optgraph.torch.checkpoint import rests as _rests
from optgraph.torch.checkpoint.saved_settings import with_numbers
from optgraph.torch.distributed import deepspeed as _deepspeed
from optgraph.torch.distributed import fsdp as _fsdp
from optgraph.torch.distributed import ranks as _ranks
from optgraph.torch.distributed import universal_checkpoint as _universal
from optgraph.torch.groups.description import Description
from optgraph.torch.groups.membership import Membership
from optgraph.torch.memory.pages import release_free_pages
from optgraph.torch.memory.tensors import needs_state
from optgraph.torch.state import slots as _state
from optgraph.torch.state.modes import TRAIN_MODE, ModeHold
from optgraph.torch.state.slots import States
from optgraph.torch.state.swap import Swap
from optgraph.torch.stepping.binding import Binding
from optgraph.torch.stepping.hosts import ScalerState

_UNSUPPORTED = ("differentiable",)


@dataclass(frozen=True)
class Internals:
    """What the average and the callbacks use of an optimizer. A load replaces its state."""

    spec: Spec
    lock: AbstractContextManager[Any]
    swap: Swap
    mode_hold: ModeHold
    settings: dict[str, Any]
    states: States
    shared: dict[str, Any]
    buffers: dict[str, tuple[Any, str]]
    groups: list[dict[str, Any]]
    parameters: Callable[[], list[Any]]
    parameter_names: Callable[[], list[str]]
    averaged_buffers: Callable[[], dict[str, Any]]
    # Makes the state that is missing.
    completed: Callable[[], Description | None]
    # What DeepSpeed has done to the parameters, if anything.
    wrapper: _deepspeed.Replacement | None
    scaler: ScalerState


class Grouped(torch.optim.Optimizer):  # type: ignore[misc]
    # The keys of a group that choose the rule, as against its numbers.
    _SWITCHES: tuple[str, ...] = ()
    param_groups: list[dict[str, Any]]
    _binding: Binding | None
    _early: EarlyStep | None
    _ema_swap: Swap
    _mode_hold: ModeHold
    _membership: Membership
    _step_lock: AbstractContextManager[Any]
    # What the last load brought in the place of the optimizer's own, such as the clip's limit.
    _loaded_numbers: Mapping[str, float] = {}
    # The buffers whose loaded averages need not find a place.
    _disposable: frozenset[str] = frozenset()
    # Whether a program has looked at `state` since the last step, save or load.
    _is_state_seen = False

    def __init__(self, params: Any, defaults: dict[str, Any], settings: dict[str, Any]) -> None:
        self._settings, self._shared = settings, dict[str, Any]()
        # Each averaged buffer's module and key, since `.to()` replaces the tensor itself.
        self._buffers: dict[str, tuple[Any, str]] = {}
        self._start()
        super().__init__(params, defaults)
        self._is_new = True

    @property
    def state(self) -> States:
        """Made when it is first looked at, so that a model may be moved or sharded until then.

        torch.distributed.checkpoint would take a step if it found none.
        """
        if self._is_new:
            self._completed()
        self._is_state_seen = True
        if self._rests:
            _rests.rejoin(self._rests, self._states, glance=True)
        return self._states

    @state.setter
    def state(self, states: States) -> None:
        self.__dict__["state"], self._is_new = states, False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._ema_swap.refuse("change the parameters")
        self._refuse_midway("change the parameters")
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except OptgraphError:
            self.param_groups.pop()
            raise
        self._add_shown(self.param_groups[-1])
        self._deepspeed.follow(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_midway("copy or save the optimizer")
        self._follow_kinds()
        _rests.rejoin(self._rests, self._states)
        keys = ("_settings", "_shared", "_buffers", "_loaded_numbers", "_disposable", "_rests")
        own = {key: getattr(self, key) for key in keys}
        return own | {
            "defaults": self.defaults,
            "state": self._states,
            "param_groups": self.param_groups,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_settings" in state:  # and not just a load
            self._start()
            self._rests = state.get("_rests", {})
            self._is_new, self._membership = not state["state"], Membership(self.param_groups)
            self._deepspeed.follow(self.param_groups)
            self._follow_kinds()

    @property
    def _overall_spec(self) -> Spec:
        """Has the settings that no group owns, such as the clip and the EMA."""
        raise NotImplementedError

    def _internals(self) -> Internals:
        return Internals(
            with_numbers(self._overall_spec, self._loaded_numbers),
            self._step_lock,
            self._ema_swap,
            self._mode_hold,
            self._settings,
            self._states,
            self._shared,
            self._buffers,
            self.param_groups,
            self._parameters,
            self._parameter_names,
            self._averaged_buffers,
            self._completed,
            self._deepspeed.find(self.param_groups),
            self._scaler,
        )

    def _refuse_midway(self, action: str) -> None:
        if self._early:
            self._early.refuse(action)

    def _describe(self) -> Description | None:
        raise NotImplementedError

    def _record_of(self, group: dict[str, Any]) -> Optimizer:
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        for key in _UNSUPPORTED:
            if group.get(key):
                raise OptgraphError(f"{key}=True is not supported")

    def _start(self) -> None:
        self._binding = self._early = None
        self._mode_hold = ModeHold()
        self._step_lock, self._ema_swap, self._membership = new_lock(), Swap(), Membership()
        # The `id`s of the tensors that an early `state_dict` holds, which a step must not change.
        self._in_state_dict = set[int]()
        # From a load until the next step: the `id`s of the caller's tensors, and masters' rests.
        self._borrowed, self._rests = set[int](), _rests.Rests()
        self._is_new, self._deepspeed = False, _deepspeed.ReplacementWatch()
        self._scaler = ScalerState()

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

    def _add_shown(self, group: dict[str, Any]) -> None:
        for word, scalar in self._record_of(group).scalars.items():
            if scalar.torch_shown:
                group.setdefault(word, group[scalar.torch_shown])

    def _follow_kinds(self) -> None:
        records = list(map(self._record_of, self.param_groups))
        self._membership.follow_kinds(self.param_groups, records, self._states)

    def _described(self) -> Description | None:
        self._follow_kinds()
        for group in self.param_groups:
            Grouped._check_group(self, group)
            if self._record_of(group).has_modes:
                group.setdefault(TRAIN_MODE, True)
            self._add_shown(group)
        if (wrapper := self._deepspeed.find(self.param_groups)) is not None:
            if self._early or "manifest" in self._settings:
                what = "in_backward" if self._early else "Optimizer(model, manifest)"
                raise OptgraphError(
                    f"{what} cannot be used where DeepSpeed replaces the parameters"
                )
            _deepspeed.refuse_wrong(wrapper, self._overall_spec)
        self._membership.follow(self.param_groups, self._states)
        if description := self._describe():
            description = replace(
                description,
                spec=with_numbers(description.spec, self._loaded_numbers),
                disposable=self._disposable.union(self._buffers),
            )
            if wrapper is not None:
                _deepspeed.refuse_wrong(wrapper, description.spec)
                _universal.take_up(description, self.param_groups, self._shared)
            if (norm_group := self._settings.get("norm_group")) is not None:
                _ranks.refuse_across_stages(description.spec)
                description = replace(description, norm_group=norm_group)
            _fsdp.refuse_flattened(description)
            if description.spec.ema:
                self._shared.setdefault("ema_decay", description.spec.hyper["ema_decay"])
        if self.param_groups:
            # A flattened torch.distributed.checkpoint loads only the keys that the live group has.
            self.param_groups[0][SHARED] = None
        return description

    def _completed(self) -> Description | None:
        with self._step_lock:
            self._refuse_midway("use the optimizer's state")
            description = self._described()
            if description and not self._ema_swap.is_on:
                _rests.rejoin(self._rests, self._states)
                _state.complete(description, self._states, self._shared)
                if self._borrowed:
                    slots = _state.slots_of(description, self._states, self._shared)
                    borrowed = (slot for slot in slots if id(slot.tensor) in self._borrowed)
                    _state.fit(description, borrowed, self._borrowed)
                    self._borrowed = set()
                    release_free_pages()
                self._is_new = False
            return description

    def _outline(self, members: list[Any]) -> list[Any]:
        """What a binding depends on besides the tensors."""
        keys = (*_UNSUPPORTED, *self._SWITCHES)
        groups = [[len(x["params"]), *map(bool, map(x.get, keys))] for x in self.param_groups]
        absent = [x is None for x in members[sum(group[0] for group in groups) :]]
        # As text, since a dict may be changed in place.
        precisions = ["precision" in x and repr(x["precision"]) for x in self.param_groups]
        return [groups, absent, precisions]


def internals_of(optimizer: Grouped) -> Internals:
    """For the rest of this package. A method would be public."""
    return optimizer._internals()  # noqa: SLF001
