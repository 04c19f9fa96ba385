"""`state_dict` and `load_state_dict`."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from optgraph.base.errors import OptgraphError
from optgraph.base.signals import uninterrupted
from optgraph.compiler.optimizers.record import Optimizer
from optgraph.format import packages
from optgraph.format.contract import AVERAGED, SHARED, Role, is_tensor, owner_of, role_of
from optgraph.torch.checkpoint import borrowing as _borrowing
from optgraph.torch.checkpoint import loading as _loading
from optgraph.torch.checkpoint import other_packages as _foreign
from optgraph.torch.checkpoint import rests as _rests
from optgraph.torch.checkpoint.saved_settings import SavedSettings, with_numbers
from optgraph.torch.distributed.accelerate import will_shard
from optgraph.torch.grouped import Grouped
from optgraph.torch.groups import kinds as _kinds
from optgraph.torch.groups.description import Description, own_precision
from optgraph.torch.groups.membership import Membership
from optgraph.torch.memory.tensors import refuse_lazy, require_memory
from optgraph.torch.state import precision as _precision
from optgraph.torch.state import slots as _state

# A loaded group's choices go with it under this key while the groups are put in order.
_RULE = "optgraph.rule"
# Marks a state that Lightning has saved beside the averaged model. Its callback takes the mark off.
NEEDS_CALLBACK = "optgraph_needs_callback"


class Saving(Grouped):
    # The keys of a group that a load leaves as they are.
    _OWN: tuple[str, ...] = ("param_names", "precision", "kind")

    def state_dict(self) -> dict[str, Any]:
        """In torch's own form, which `torch.optim` loads too unless it is packed."""
        with self._step_lock:
            self._refuse_midway("save")
            if self._ema_swap.is_on and self._deepspeed.find(self.param_groups) is not None:
                # DeepSpeed saves its own copies of the weights beside this, and resumes from them.
                self._ema_swap.refuse("save a checkpoint of DeepSpeed's")
            if self._is_new and will_shard(self._parameters()):
                self._described()
            elif self._completed() is None:
                for name, parameter in zip(
                    self._parameter_names(), self._parameters(), strict=True
                ):
                    refuse_lazy(name, parameter)
            # torch has no state yet for these, so its dict would reset them when loaded later.
            if unstarted := _state.unstarted(self._states, self._shared):
                self._in_state_dict |= unstarted
                self._binding = None
            # torch.distributed.checkpoint looks at `state` first, and needs every tensor to fill.
            is_template, was_new, self._is_new = self._is_state_seen, self._is_new, False

            def finish(_: Any, content: dict[str, Any]) -> None:
                self._finish_saving(content)
                if not is_template:
                    _loading.without_unstarted(content)

            try:
                with self.register_state_dict_post_hook(finish, prepend=True):
                    return dict(super().state_dict())
            finally:
                self._is_new, self._is_state_seen = was_new, False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, keep_settings: bool = False
    ) -> None:
        """Resume from our state, or from that of the class that this one follows.

        The saved numbers win, and a state of another step is refused. Then nothing changes.

        Args:
            state_dict: What `state_dict()` gave.
            keep_settings: Load just the state and the groups' numbers. The clip, the skip, the
                schedule, the EMA's settings and a manifest's switches stay as they are here.
        """
        if NEEDS_CALLBACK in state_dict:
            raise OptgraphError(
                "this state is from a Lightning checkpoint whose `state_dict` is the averaged "
                "model, so resume with optgraph's callback; or load its `optgraph_weights` into "
                f"the model yourself, and delete the key {NEEDS_CALLBACK!r} of this state"
            )
        with self._step_lock:
            self._ema_swap.refuse("load")
            own = {key: getattr(self, key) for key in ("_loaded_numbers", "_disposable")}
            before = own | vars(self)
            try:
                self._load(dict(state_dict), before, keep_settings)
            except BaseException as error:
                self.__dict__.update(before)
                if isinstance(error, OptgraphError) and (x := packages.of_state_dict(state_dict)):
                    raise OptgraphError(f"the state is from the package {x}: {error}") from None
                raise
            finally:
                self._is_state_seen = False
                self._deepspeed.follow(self.param_groups)

    def _settings_now(self, description: Description | None, averaged: int = 0) -> SavedSettings:
        overall = with_numbers(self._overall_spec, self._loaded_numbers)
        return SavedSettings.of(overall, description, averaged, "manifest" in self._settings)

    def _fit_loaded(self, group: dict[str, Any], is_manifests: bool, keep_settings: bool) -> None:
        """Adapt a group that has just been loaded, which a manifest's optimizer may have saved."""

    def _fixed_switches(self) -> list[dict[str, bool]]:
        """Those that the groups do not hold. torch would load a missing one as False."""
        return []

    def _finish_saving(self, content: dict[str, Any]) -> None:
        groups, averaged = content["param_groups"], _loading.count_averages(self._states)
        settings = self._settings_now(self._described(), averaged)
        counters = {key: x.clone() for key, x in self._shared.items() if _is_counter(key, x)}
        for group, switches in zip(groups, self._fixed_switches(), strict=False):
            group |= switches
        for group, live in zip(groups, self.param_groups, strict=False):
            record = self._record_of(live)
            if record.saves_kind:
                group["kind"] = record.kind  # in the place of a label too, which a load leaves
            custom = (
                x.rule.scalars
                for x in self._overall_spec.groups
                if x.rule and x.rule.kind == record.kind
            )
            _as_torch_has_them(record, set(record.scalars).union(*custom), group, content["state"])
        # torch.distributed.checkpoint loads into these dicts.
        for group in filter(own_precision, groups):
            group["precision"] = dict(group["precision"])
        for group in groups[:1]:
            group[SHARED] = self._shared | counters | {AVERAGED: settings.encoded()}
        for key, state in content["state"].items():
            _borrowing.note_live(filter(torch.is_tensor, _values(state)))
            if isinstance(state, dict) and "step" in state:
                step = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
                content["state"][key] = _precision.portable(state) | {"step": step}

    def _load(
        self, state_dict: dict[str, Any], before: dict[str, Any], keep_settings: bool
    ) -> None:
        """Empties `before` once the state is known to fit."""
        stored: dict[Any, Any] = {}
        extras: dict[str, Any] = {}
        saved = SavedSettings()

        def set_aside(_: Any, content: dict[str, Any]) -> None:
            nonlocal saved
            if not content.keys() >= {"state", "param_groups"}:
                raise OptgraphError("expected a state_dict with 'state' and 'param_groups'")
            saved, with_rules = _with_rules(content["param_groups"])
            content["param_groups"] = groups = _loading.aligned(with_rules, self.param_groups)
            # torch would round a 16-bit parameter's float32 state to 16 bits.
            stored.update(_loading.by_parameter(content, self._parameters()))
            records = list(map(self._record_of, self.param_groups))
            content["param_groups"] = _foreign.translated(
                groups, self.param_groups, records, stored
            )
            extras.update(_loading.of_no_parameter(content))
            content["state"] = {}

        def adopt(_: Any) -> None:
            is_optgraphs = any(group.get(SHARED) for group in self.param_groups)
            self._rests = _rests.still_needed(self._rests, before["state"], stored)
            description, slots = self._take(stored, before["param_groups"], saved, keep_settings)
            ours = {id(x) for state in before["state"].values() for x in _values(state)}
            with uninterrupted():
                # The old state goes before the new is copied, so that there is only one.
                before.clear()
                self._binding = None
                if self._early:
                    self._early.close()
                self._states.update(extras)
                if description:
                    self._copy_or_borrow(description, slots, ours, is_optgraphs)
                    _state.complete(description, self._states, self._shared)
                    _state.drop_weight_parts(description, self._states)
                    _state.postpone_averages(description, self._states, self._shared, slots)

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(adopt, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _copy_or_borrow(
        self, description: Description, slots: list[_state.Slot], ours: set[int], is_optgraphs: bool
    ) -> None:
        """`ours` has the `id`s of the tensors that were in the state before the load."""
        foreign = {id(slot.tensor) for slot in slots} - (ours - self._borrowed)
        borrowed = _borrowing.borrowable([slot.tensor for slot in slots], is_optgraphs) & foreign
        _state.fit(description, slots, foreign - borrowed)
        self._borrowed = {id(slot.tensor) for slot in slots} & borrowed

    def _take(
        self,
        stored: dict[Any, Any],
        live: list[dict[str, Any]],
        saved: SavedSettings,
        keep_settings: bool,
    ) -> tuple[Description | None, list[_state.Slot]]:
        """Put a loaded state in place, still in the caller's memory, and check it."""
        saved = replace(saved, rules=[group.pop(_RULE) for group in self.param_groups])
        is_ours = packages.is_ours(self.param_groups)
        pairs = zip(live, self.param_groups, strict=True)
        are_manifests = [is_ours and old.get("name") == new.get("name") for old, new in pairs]
        if self._overall_spec.schedule and not (is_ours or keep_settings):
            _loading.require_step_count(self.param_groups, stored)
        for old, loaded in zip(live, self.param_groups, strict=True):
            _loading.require_kind(self._record_of(old), loaded)
        self.param_groups = [
            # torch's own groups lack a setting that is none of its arguments.
            {key: old[key] for key in _kinds.group_only(self._record_of(old)) if key in old}
            | {key: value for key, value in self.defaults.items() if key in old}
            | _loading.merged_group(old, loaded, self._OWN)
            for old, loaded in zip(live, self.param_groups, strict=True)
        ]
        for group, is_manifests in zip(self.param_groups, are_manifests, strict=True):
            self._fit_loaded(group, is_manifests, keep_settings)
        self._membership = Membership()
        _loading.refuse_lost_momentum(self.param_groups, stored)
        _loading.count_first_steps(self.param_groups, stored, sharded=True)
        shared = _loading.shared_state(self.param_groups, self._shared, stored)
        if keep_settings:
            shared.pop("ema_decay", None)
            shared |= {key: self._shared[key] for key in self._shared.keys() & {"ema_decay"}}
            saved = SavedSettings()
        self._disposable = frozenset(owner_of(x) for x in shared if keep_settings and is_tensor(x))
        self._shared, self.state = shared, collections.defaultdict(dict, stored)
        for group in self.param_groups:
            self._check_group(group)
            _show(self._record_of(group), group, shared)
        saved.refuse_other_step(self._settings_now(self._described()), self.param_groups)
        self._loaded_numbers = {**self._loaded_numbers, **saved.numbers}
        description = self._described()
        if self._overall_spec.ema:
            lost = saved.averaged - _loading.count_averages(stored)
            _loading.check_averages(stored, shared, lost, self._parameters())
        if description is None or not any(stored.values()):
            self._is_new = not any(stored.values())
            return None, []
        _loading.refuse_unloaded(description, self._states, self._in_state_dict)
        self._rests = self._rests | _rests.set_aside(description, self._states)
        packed = _precision.convert(description, self._states)
        slots = _state.check(description, self._states, shared)[0]
        for slot in slots:
            require_memory(slot.tensor, slot.label)
        _loading.warn_of_rounding(slots, self._states, packed)
        return description, slots


def _with_rules(groups: list[dict[str, Any]]) -> tuple[SavedSettings, list[dict[str, Any]]]:
    """The saved settings, and the groups with each one's choices under `_RULE`."""
    text = next((x[SHARED].get(AVERAGED, 0) for x in groups if x.get(SHARED)), 0)
    saved = SavedSettings.parse(text)
    rules = saved.rules if len(saved.rules) == len(groups) else [{}] * len(groups)
    return saved, [group | {_RULE: rule} for group, rule in zip(groups, rules, strict=True)]


def _show(record: Optimizer, group: dict[str, Any], shared: Mapping[str, Any]) -> None:
    """The next step takes such a state from the group, so the group must have the loaded one."""
    for word in (word for word, scalar in record.scalars.items() if scalar.torch_shown):
        if value := float(shared.get(Role.OVERALL.of(word), 0)):
            group[word] = value


def _as_torch_has_them(
    record: Optimizer, scalars: Collection[str], group: dict[str, Any], states: dict[Any, Any]
) -> None:
    """Ours are zeros until the first step, which torch would take at their word."""
    starts = {x.torch_name: group[x.torch_start] for x in record.slots.values() if x.torch_start}
    starts |= {key: x.torch_start for key, x in record.scalars.items()}
    for member in (x for x in group["params"] if isinstance(states.get(x), dict)):
        state = states[member] = dict(states[member])
        for key, value in state.items():
            if starts.get(key) and not state.get("step", 1):
                state[key] = value.clamp(min=float(starts[key]))
            elif key in scalars:  # a view of all the parameters' entries
                state[key] = value.to("cpu", copy=True)


def _is_counter(key: str, value: Any) -> bool:
    return role_of(key) in (Role.COUNT, Role.OVERALL) and torch.is_tensor(value)


def _values(state: Any) -> Any:
    return state.values() if isinstance(state, dict) else ()
