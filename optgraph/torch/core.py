"""What an optimizer knows and keeps, for the modules that step, average, save and load it.

torch's users may change anything between steps. So the core keeps no picture of the model: it
describes the groups afresh whenever that is needed, and brings the state into line with them.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from optgraph.base.errors import OptgraphError
from optgraph.base.locks import new_lock
from optgraph.format.averages import is_decay
from optgraph.format.contract import SHARED, Count
from optgraph.format.lineage import Lineage, Stretches
from optgraph.format.spec import Spec
from optgraph.runtime.averages.swap import Swap
from optgraph.torch.aliases import ParamGroup, SharedState, States
from optgraph.torch.backward.early_step import EarlyStep
from optgraph.torch.checkpoint.rests import Rests, rejoin
from optgraph.torch.checkpoint.saved_settings import with_numbers
from optgraph.torch.distributed import deepspeed, fsdp, ranks, universal_checkpoint
from optgraph.torch.groups import members
from optgraph.torch.groups.description import Description, describe
from optgraph.torch.groups.membership import Membership
from optgraph.torch.groups.recipe import Recipe
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.pages import release_free_pages
from optgraph.torch.memory.tensors import needs_state
from optgraph.torch.state.completing import complete_state, lay_out
from optgraph.torch.state.modes import TRAIN_MODE, ModeHold
from optgraph.torch.state.slots import slots_of
from optgraph.torch.stepping.binding import Binding
from optgraph.torch.stepping.hosts import ScalerState, scaler_conflict

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass
class Progress:
    """What a load replaces, besides `optimizer.state` and `optimizer.param_groups`."""

    shared: SharedState = field(default_factory=dict)
    membership: Membership = field(default_factory=Membership)
    # Whether the state is yet to be made. Until then a model may be moved or sharded at no cost.
    is_unmade: bool = False
    # The numbers that a load brought in the place of the recipe's, such as the clip's limit.
    loaded_numbers: Mapping[str, float] = field(default_factory=dict)
    # The buffers whose loaded averages may be dropped if they find no place.
    disposable: frozenset[str] = frozenset()
    # From a load until the state's first use: the `id`s of the tensors that are still the caller's.
    borrowed: set[int] = field(default_factory=set)
    # From a load until the first step: what split masters need to be joined again.
    rests: Rests = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)


class Core:
    """The inside of one optimizer. Hold `lock` around whatever changes the state."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        recipe: Recipe,
        norm_group: "ProcessGroup | None" = None,
        model: torch.nn.Module | None = None,
    ) -> None:
        # Weak, so that a dropped optimizer frees its state at once and not at the next collection.
        self._optimizer = weakref.ref(optimizer)
        self.recipe, self.norm_group = recipe, norm_group
        # The whole model, if the optimizer has been given it.
        self.model = model
        # The buffers that the EMA includes.
        self.buffers: dict[str, members.BufferPlace] = {}
        self.progress = Progress()
        self.lock, self.swap, self.mode_hold = new_lock(), Swap(TORCH_TENSORS), ModeHold()
        self.binding: Binding | None = None
        # The step in backward, while that is on.
        self.early: EarlyStep | None = None
        # The `id`s of the tensors that a `state_dict` got before their first step. torch would
        # have had no state to put there, so a step must leave them as they are.
        self.handed_out: set[int] = set()
        # Whether a program has looked at `optimizer.state` since the last step, save or load.
        self.was_state_seen = False
        self.deepspeed_watch, self.scaler = deepspeed.ReplacementWatch(), ScalerState()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        if optimizer is None:
            raise OptgraphError(
                "this object has the attributes of an optimizer that no longer exists; keep a "
                "reference to that optimizer, or copy it with copy.copy"
            )
        return optimizer

    @property
    def groups(self) -> list[ParamGroup]:
        return self.optimizer.param_groups

    @property
    def states(self) -> States:
        """`optimizer.state` as it is, with nothing made."""
        states: States = vars(self.optimizer)["state"]
        return states

    @property
    def shared(self) -> SharedState:
        return self.progress.shared

    @property
    def spec(self) -> Spec:
        """Has the settings that no group owns, such as the clip and the EMA, as they are now."""
        return with_numbers(self.recipe.spec, self.progress.loaded_numbers)

    @property
    def wrapper(self) -> deepspeed.Replacement | None:
        """What DeepSpeed has put in the place of the parameters, if anything."""
        return self.deepspeed_watch.find(self.groups)

    def present_numbers(self) -> dict[str, float]:
        """The numbers that no group owns, with the averages' decays as they were last assigned."""
        return {key: float(self.shared.get(key, x)) for key, x in self.spec.hyper.items()}

    def lineage_to_save(self) -> Stretches:
        return self.progress.lineage.to_save(self.spec.emas, int(self.shared.get(Count.APPLIED, 0)))

    def parameters(self) -> list[torch.Tensor]:
        return members.parameters_of(self.groups)

    def members(self) -> list[torch.Tensor | None]:
        """Every tensor of the model that a step may use: the parameters, and then buffers."""
        averaged = members.buffers_at(self.buffers).values() if self.buffers else ()
        return [*self.parameters(), *averaged, *self.recipe.running_buffers()]

    def refuse_midway(self, action: str) -> None:
        """Refuse `action` while a backward has stepped some tensors and `step()` has not come.

        Refuse it too after a step that failed part-way.
        """
        if self.binding:
            self.binding.stepper.refuse_after_failure()
        if self.early:
            self.early.refuse(action)

    def scaler_conflict(self) -> str | None:
        """Why this optimizer cannot step under GradScaler, or None if it can."""
        is_partitioned = self.deepspeed_watch.is_partitioned(self.groups)
        return scaler_conflict(self.early is not None, self.norm_group is not None, is_partitioned)

    def groups_in_other_mode(self, is_training: bool) -> list[int]:
        """The places of the groups that `train()`, or else `eval()`, would change."""
        return [
            place
            for place, group in enumerate(self.groups)
            if group.get(TRAIN_MODE, True) != is_training
            and self.recipe.algorithm_of(group).definition.has_modes
        ]

    def groups_with_first_step(self) -> list[ParamGroup]:
        """The groups of a rule for which torch knows a first step by a missing buffer."""
        return [group for group in self.groups if self.recipe.algorithm_of(group).first_step]

    def settle_group(self, place: int) -> None:
        """Check and complete a group that has just been added or loaded."""
        group = self.groups[place]
        _refuse_differentiable(group)
        self.recipe.settle_group(group, place, self.optimizer.defaults)
        self._add_shown_states(group)

    def follow_kinds(self) -> None:
        """Take up edits of the groups' `kind`."""
        algorithms = [self.recipe.algorithm_of(group) for group in self.groups]
        self.progress.membership.follow_kinds(self.groups, algorithms, self.states)

    def describe(self) -> Description | None:
        """Check the groups as they are now, and say what step they come to.

        Returns None while no parameter has values. It makes no state.
        """
        groups = self.groups
        self.follow_kinds()
        for group in groups:
            _refuse_differentiable(group)
            if self.recipe.algorithm_of(group).definition.has_modes:
                group.setdefault(TRAIN_MODE, True)
            self._add_shown_states(group)
        if replacement := self.wrapper:
            self._refuse_under_deepspeed(replacement)
        self.progress.membership.follow_members(groups, self.states)

        spec, tensors, places = self.recipe.resolve(groups, self.optimizer.defaults)
        spec = with_numbers(spec, self.progress.loaded_numbers)
        buffers = members.buffers_at(self.buffers)
        description = describe(spec, tensors, places, buffers, self._is_dormant)
        if description:
            disposable = self.progress.disposable.union(self.buffers)
            description = replace(description, norm_group=self.norm_group, disposable=disposable)
            self._check_distribution(description)
            for key in filter(is_decay, spec.hyper):
                self.shared.setdefault(key, spec.hyper[key])
        if groups:
            # A flattened torch.distributed.checkpoint loads only the keys that the live group has.
            groups[0][SHARED] = None
        return description

    def complete(self) -> Description | None:
        """As `describe`, and make the state that is missing."""
        with self.lock:
            self.refuse_midway("use the optimizer's state")
            description, progress = self.describe(), self.progress
            if description and not self.swap.is_on:
                rejoin(progress.rests, self.states)
                complete_state(description, self.states, self.shared)
                self.copy_borrowed(description)
                progress.is_unmade = False
            return description

    def copy_borrowed(self, description: Description) -> None:
        """Give the state its own copy of each tensor that a load has left with the caller."""
        borrowed = self.progress.borrowed
        if borrowed:
            slots = slots_of(description, self.states, self.shared)
            lay_out(description, (slot for slot in slots if id(slot.tensor) in borrowed), borrowed)
            self.progress.borrowed = set()
            release_free_pages()

    def _is_dormant(self, parameter: torch.Tensor) -> bool:
        """Whether it has never needed state, and so has none."""
        return not (needs_state(parameter) or self.states.get(parameter))

    def _add_shown_states(self, group: ParamGroup) -> None:
        """Give a group the keys under which it shows states to users' logs, as Prodigy's `d`."""
        for word, start in self.recipe.algorithm_of(group).shown.items():
            group.setdefault(word, group[start])

    def _refuse_under_deepspeed(self, replacement: deepspeed.Replacement) -> None:
        if self.early or self.recipe.has_manifest:
            what = "in_backward" if self.early else "Optimizer(model, manifest)"
            raise OptgraphError(f"{what} cannot be used where DeepSpeed replaces the parameters")
        deepspeed.refuse_wrong(replacement, self.recipe.spec)

    def _check_distribution(self, description: Description) -> None:
        """Refuse a step that would be wrong for the way in which the model is spread over ranks."""
        if replacement := self.wrapper:
            deepspeed.refuse_wrong(replacement, description.spec)
            universal_checkpoint.take_up(description, self.groups, self.shared)
        if self.norm_group is not None:
            ranks.refuse_across_stages(description.spec)
        fsdp.refuse_flattened(description)


def _refuse_differentiable(group: ParamGroup) -> None:
    if group.get("differentiable"):
        raise OptgraphError("differentiable=True is not supported")
