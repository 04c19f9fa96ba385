"""What makes a step of an optimizer's groups: the arguments of its class, or a manifest."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from optgraph.format.spec import Spec
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import ParamGroup


class ResolvedGroups(NamedTuple):
    """A spec with every parameter of the groups, whether or not it steps yet."""

    spec: Spec
    # The model's tensors, by their names in `spec`.
    tensors: dict[str, torch.Tensor]
    # For each of the spec's groups, its index in `param_groups` if it has one.
    groups: list[int | None]


class Recipe(abc.ABC):
    """All that differs between a class such as `AdamW` and `Optimizer(model, manifest)`."""

    has_manifest: ClassVar[bool]
    # The keys that say what a group is. A load leaves them as they are.
    identifying_keys: ClassVar[tuple[str, ...]]
    # Has the settings that no group owns, such as the clip and the EMA.
    spec: Spec

    @abc.abstractmethod
    def pickled(self) -> dict[str, Any]:
        """What a pickle of the optimizer keeps of the recipe. It is a stored format."""

    @abc.abstractmethod
    def algorithm_of(self, group: ParamGroup) -> Algorithm:
        """The algorithm that steps a live group."""

    @abc.abstractmethod
    def resolve(self, groups: Sequence[ParamGroup], defaults: ParamGroup) -> ResolvedGroups:
        """Check the groups as they are now, and say what step they ask for."""

    @abc.abstractmethod
    def fingerprint(self, groups: Sequence[ParamGroup]) -> list[object]:
        """A quick summary of the groups' switches. While it is equal, so is the compiled step."""

    @abc.abstractmethod
    def prepare_group(
        self, group: ParamGroup, groups: Sequence[ParamGroup], defaults: ParamGroup
    ) -> set[str]:
        """Check a group before it joins `groups`.

        Returns the keys of `defaults` that it must not have, which torch is about to fill in.
        """

    @abc.abstractmethod
    def settle_group(self, group: ParamGroup, place: int, defaults: ParamGroup) -> None:
        """Check and complete a group that has just been added or loaded, at this index."""

    @abc.abstractmethod
    def restore_group(self, group: ParamGroup, is_unpickled: bool) -> None:
        """Complete a group that torch has just taken from a pickle or from a `state_dict`."""

    def adapt_loaded(self, group: ParamGroup, is_own: bool, keep_settings: bool) -> None:  # noqa: B027
        """Adapt a loaded group. `is_own` says that we saved it, under the name that it has now."""

    def switches_to_save(self, group: ParamGroup) -> dict[str, object]:
        """The switches that a group does not hold. torch would load a missing one as False."""
        return {}

    def running_buffers(self) -> list[torch.Tensor | None]:
        """The model's buffers that a step updates as running states."""
        return []

    def before_step(self, groups: Sequence[ParamGroup]) -> None:  # noqa: B027
        """Take up what schedulers have written to the groups."""
