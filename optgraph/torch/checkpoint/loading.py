"""`optimizer.load_state_dict()`.

torch's own method still runs, with users' hooks, between two hooks of ours. The first takes the
tensors out of the dict, since torch would round a 16-bit parameter's float32 state to 16 bits. The
second puts them in place and checks them. Until that has succeeded, an error undoes everything.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from optgraph.base.errors import OptgraphError, checked
from optgraph.base.signals import uninterrupted
from optgraph.format import packages, values
from optgraph.format.averages import is_decay
from optgraph.format.contract import (
    AVERAGED,
    SHARED,
    Count,
    Role,
    is_tensor,
    owner_of,
    spike_windows,
)
from optgraph.format.lineage import Lineage
from optgraph.torch.aliases import ParamGroup, SharedState, State, StateDict, States
from optgraph.torch.checkpoint import alignment, borrowing, load_checks, other_packages, rests
from optgraph.torch.checkpoint.saved_settings import SavedSettings, formula_in
from optgraph.torch.checkpoint.saving import NEEDS_CALLBACK, present_settings, tensors_in
from optgraph.torch.core import Core, Progress
from optgraph.torch.groups import kinds
from optgraph.torch.groups.description import Description
from optgraph.torch.groups.membership import Membership
from optgraph.torch.memory.tensors import require_memory
from optgraph.torch.state import completing, first_step
from optgraph.torch.state.checking import check_state
from optgraph.torch.state.precision import convert_states
from optgraph.torch.state.slots import Slot

# A saved group's choices travel in it under this key while the groups are put in order.
_RULE = "optgraph.rule"


def load_state_dict(
    core: Core,
    torch_load: Callable[[StateDict], None],
    state_dict: Mapping[str, Any],
    keep_settings: bool,
) -> None:
    """`torch_load` is the optimizer's method as `torch.optim.Optimizer` has it."""
    if NEEDS_CALLBACK in state_dict:
        raise OptgraphError(
            "this state is from a Lightning checkpoint whose `state_dict` is the averaged "
            "model, so resume with optgraph's callback; or load its `optgraph_weights` into "
            f"the model yourself, and delete the key {NEEDS_CALLBACK!r} of this state"
        )
    with core.lock:
        core.swap.refuse("load")
        load, optimizer = _Load(core, keep_settings), core.optimizer
        try:
            with (
                optimizer.register_load_state_dict_pre_hook(load.take_out_tensors),
                optimizer.register_load_state_dict_post_hook(load.adopt, prepend=True),
            ):
                torch_load(dict(state_dict))
        except BaseException as error:
            load.undo()
            package = isinstance(error, OptgraphError) and packages.of_state_dict(state_dict)
            if package:
                raise OptgraphError(f"the state is from the package {package}: {error}") from None
            raise
        finally:
            core.was_state_seen = False
            core.deepspeed_watch.follow(core.groups)


class _Before(NamedTuple):
    """The optimizer as it was."""

    groups: list[ParamGroup]
    states: States
    progress: Progress


class _Load:
    """One call of `load_state_dict`."""

    def __init__(self, core: Core, keep_settings: bool) -> None:
        self._core, self._keep_settings = core, keep_settings
        # None once the load can no longer be undone.
        self._before: _Before | None = _Before(core.groups, core.states, core.progress)
        self._saved = SavedSettings()
        # The loaded states by their live parameters, still in the caller's tensors.
        self._states: dict[torch.Tensor, State] = {}
        self._entries_of_no_parameter: dict[str, Any] = {}

    def undo(self) -> None:
        if self._before:
            optimizer = self._core.optimizer
            optimizer.param_groups, vars(optimizer)["state"], self._core.progress = self._before

    def take_out_tensors(self, _: torch.optim.Optimizer, content: StateDict) -> None:
        """The hook before torch's load. It leaves torch only the groups, in our order and form."""
        if not content.keys() >= {"state", "param_groups"}:
            raise OptgraphError("expected a state_dict with 'state' and 'param_groups'")
        core = self._core
        self._saved, with_rules = _read_settings(content["param_groups"])
        content["param_groups"] = groups = alignment.aligned_groups(with_rules, core.groups)
        self._states = alignment.states_by_parameter(content, core.parameters())
        algorithms = [core.recipe.algorithm_of(group) for group in core.groups]
        translated = other_packages.translated(groups, core.groups, algorithms, self._states)
        self._entries_of_no_parameter = alignment.entries_of_no_parameter(content)
        content.update(param_groups=translated, state={})

    def adopt(self, _: torch.optim.Optimizer) -> None:
        """The hook after torch's load, which has set the saved groups and an empty state."""
        core = self._core
        is_optgraphs = any(group.get(SHARED) for group in core.groups)
        own_tensors = self._put_in_place()
        description, slots = self._check()
        with uninterrupted():
            # The old state goes before the new is copied, so that only one of them is in memory.
            self._before = core.binding = None
            if core.early:
                core.early.close()
            core.states.update(self._entries_of_no_parameter)
            if description:
                self._copy_or_borrow(description, slots, own_tensors, is_optgraphs)
                completing.complete_state(description, core.states, core.shared)
                completing.drop_outdated_masters(description, core.states)
                completing.postpone_new_averages(description, core.states, core.shared, slots)

    def _put_in_place(self) -> set[int]:
        """Give the optimizer the loaded groups and state, and a new `Progress`.

        Returns the `id`s of the tensors that it owned before, which need no copy if they return.
        """
        core, before, states = self._core, self._before, self._states
        assert before
        self._saved = replace(self._saved, rules=[group.pop(_RULE) for group in core.groups])
        self._merge_groups(before.groups)
        first_step.refuse_lost_buffers(core.groups_with_first_step(), states)
        first_step.count_filled_buffers(core.groups_with_first_step(), states, with_shards=True)
        shared = self._take_shared_state(before.progress.shared)
        # With `keep_settings`, the averages of buffers that this optimizer lacks may be dropped.
        disposable = [owner_of(key) for key in shared if self._keep_settings and is_tensor(key)]
        core.progress = replace(
            before.progress,
            shared=shared,
            membership=Membership(),
            is_unmade=False,
            disposable=frozenset(disposable),
            rests=rests.still_needed(before.progress.rests, before.states, states),
            lineage=Lineage(self._saved.lineage),
        )
        vars(core.optimizer)["state"] = collections.defaultdict(dict, states)
        for place, group in enumerate(core.groups):
            core.settle_group(place)
            self._show_loaded_states(group)
        held = {id(tensor) for state in before.states.values() for tensor in tensors_in(state)}
        return held - before.progress.borrowed

    def _merge_groups(self, live_groups: list[ParamGroup]) -> None:
        """Replace the saved groups that torch has set by ones that are also still ours."""
        core, recipe = self._core, self._core.recipe
        loaded_groups = core.groups
        is_ours = packages.is_ours(loaded_groups)
        if recipe.spec.schedule and not (is_ours or self._keep_settings):
            load_checks.require_step_count(loaded_groups, self._states)
        pairs = list(zip(live_groups, loaded_groups, strict=True))
        for (live, loaded), choices in zip(pairs, self._saved.rules, strict=True):
            load_checks.require_same_kind(recipe.algorithm_of(live), loaded, formula_in(choices))
        merged = []
        for live, loaded in pairs:
            group = self._merged_group(live, _with_both_forms_of_betas(live, loaded))
            is_own = is_ours and live.get("name") == loaded.get("name")
            recipe.adapt_loaded(group, is_own, self._keep_settings)
            merged.append(group)
        core.optimizer.param_groups = merged

    def _merged_group(self, live: ParamGroup, loaded: ParamGroup) -> ParamGroup:
        """The loaded numbers win, as in torch. What identifies the live group stays."""
        recipe, defaults = self._core.recipe, self._core.optimizer.defaults
        load_checks.require_same_settings(live, loaded)
        # torch's own groups lack a setting that is none of its arguments.
        group_only = kinds.group_only_keys(recipe.algorithm_of(live))
        group = {key: live[key] for key in group_only if key in live}
        group |= {key: value for key, value in defaults.items() if key in live}
        group |= {key: x for key, x in loaded.items() if key not in recipe.identifying_keys}
        return group | {key: live[key] for key in recipe.identifying_keys if key in live}

    def _take_shared_state(self, live: SharedState) -> SharedState:
        """Take the state that belongs to no parameter out of the loaded groups."""
        shared: SharedState = {}
        for group in self._core.groups:
            shared |= group.pop(SHARED, None) or {}
        shared.pop(AVERAGED, None)
        saved_decays = {key: shared.pop(key) for key in [*shared] if is_decay(key)}
        shared |= {key: decay for key, decay in live.items() if is_decay(key)}
        for key, decay in saved_decays.items():
            if decay is not None and not self._keep_settings:
                shared[key] = checked(f"the state's {key}", decay, values.FRACTION)
        spec = self._core.recipe.spec
        for window in spike_windows(spec):
            # One of another length starts afresh, if `keep_settings` lets the load go on at all.
            if len(shared.get(window.values, ())) != spec.spike_window:
                shared = {key: x for key, x in shared.items() if key not in window}
        # torch's optimizers advance only the parameters' own counters.
        steps = [state.get("step", 0) for state in self._states.values()]
        shared[Count.APPLIED] = max([int(shared.get(Count.APPLIED, 0)), *steps])
        return shared

    def _show_loaded_states(self, group: ParamGroup) -> None:
        """Put a state such as Prodigy's `d` into its group, from which the next step takes it."""
        for word in self._core.recipe.algorithm_of(group).shown:
            value = float(self._core.shared.get(Role.OVERALL.of(word), 0))
            if value:
                group[word] = value

    def _check(self) -> tuple[Description | None, list[Slot]]:
        """Check what is now in place, and convert its precision. Returns its filled slots."""
        core, progress = self._core, self._core.progress
        saved = SavedSettings() if self._keep_settings else self._saved
        live = present_settings(core)
        self._saved.refuse_moved_averages(live)
        saved.refuse_other_step(live, core.groups)
        progress.loaded_numbers = {**progress.loaded_numbers, **saved.numbers}
        description = core.describe()
        if core.recipe.spec.ema:
            parameters = core.parameters()
            load_checks.require_whole_average(self._states, core.shared, saved.averaged, parameters)
        progress.is_unmade = not any(self._states.values())
        if description is None or progress.is_unmade:
            return None, []
        load_checks.refuse_unfilled_moments(description, core.states, core.handed_out)
        progress.rests = progress.rests | rests.set_aside(description, core.states)
        packed = convert_states(description, core.states)
        slots = check_state(description, core.states, core.shared).kept
        for slot in slots:
            require_memory(slot.tensor, slot.label)
        load_checks.warn_of_rounding(slots, core.states, packed)
        return description, slots

    def _copy_or_borrow(
        self, description: Description, slots: list[Slot], own: set[int], is_optgraphs: bool
    ) -> None:
        """Copy the caller's tensors, except those that can wait until they are first used."""
        foreign = {id(slot.tensor) for slot in slots} - own
        borrowed = borrowing.borrowable([slot.tensor for slot in slots], is_optgraphs) & foreign
        completing.lay_out(description, slots, foreign - borrowed)
        # Some may have been copied after all, for their dtype or their layout.
        self._core.progress.borrowed = {id(slot.tensor) for slot in slots} & borrowed


def resume_decays(core: Core, state_dict: Mapping[str, Any]) -> None:
    """After a load with `keep_settings`, take up the decays that the saved run had come to.

    An average that has now been given another decay than that run was keeps its new one.
    """
    groups = state_dict["param_groups"]
    given_then = _read_settings(groups)[0].given_decays
    for group in groups:
        for key, decay in (group.get(SHARED) or {}).items():
            is_saved = is_decay(key) and decay is not None
            if is_saved and given_then.get(key, decay) == core.spec.hyper.get(key):
                core.shared[key] = checked(f"the state's {key}", decay, values.FRACTION)


def _read_settings(groups: list[ParamGroup]) -> tuple[SavedSettings, list[ParamGroup]]:
    """The saved settings, and the groups with each one's choices under `_RULE`."""
    encoded = next((x[SHARED].get(AVERAGED, 0) for x in groups if x.get(SHARED)), 0)
    saved = SavedSettings.parse(encoded)
    rules = saved.rules if len(saved.rules) == len(groups) else [{}] * len(groups)
    return saved, [group | {_RULE: rule} for group, rule in zip(groups, rules, strict=True)]


def _with_both_forms_of_betas(live: ParamGroup, loaded: ParamGroup) -> ParamGroup:
    """A custom rule's group has `betas` beside `beta1` and `beta2`, and a file may have either."""
    if not {"betas", "beta1"} <= live.keys():
        return loaded
    if "betas" in loaded:
        return loaded | dict(zip(("beta1", "beta2"), loaded["betas"], strict=True))
    if {"beta1", "beta2"} <= loaded.keys():
        return loaded | {"betas": (loaded["beta1"], loaded["beta2"])}
    return loaded
