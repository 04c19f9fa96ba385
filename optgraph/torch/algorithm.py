"""An update rule as PyTorch sees it: its definition, and the habits of the class that it follows.

Each file of `classes` declares the `Algorithm` of its class. A rule that follows no class has a
plain one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optgraph import optimizers
from optgraph.format import torch_optim
from optgraph.format.spec import Group, Rule
from optgraph.language.declarations import Number
from optgraph.language.definition import Definition
from optgraph.torch.aliases import ParamGroup


@dataclass(eq=False)
class Algorithm:
    """One update rule, with what its parameter groups and states need beyond its definition.

    A subclass overrides the methods in which the followed class has ways of its own.
    """

    definition: Definition
    # The keys that every group has and no argument sets, such as AdamW's decoupled decay.
    fixed: ParamGroup = field(default_factory=dict)
    # The followed class's arguments that are refused unless they are off, each with a remedy.
    refused: Mapping[str, str] = field(default_factory=dict)
    # The checks of the numbers for which the followed class allows more than a manifest does.
    ranges: Mapping[str, Callable[[object], float]] = field(default_factory=dict)
    # The settings without which a loaded group is another kind of optimizer's.
    marks: tuple[str, ...] = ()
    # False if the rule does not read the step's number, so that a state without "step" is whole.
    needs_step: bool = True
    # Where torch counts no steps: the key of the state that its first step makes, however late,
    # and the setting that makes that step unlike the others.
    first_step: tuple[str, str] | None = None
    # The states that torch does not start from 0, by their keys. Each has a number, or the key of
    # a setting. Ours hold 0 until the first step, at which the rule takes 0 for that start.
    starts: Mapping[str, float | str] = field(default_factory=dict)
    # The states that a group shows for users' logs, each with the setting that it starts from.
    shown: Mapping[str, str] = field(default_factory=dict)
    # The arguments of its class that a group holds, with their defaults. The class fills them in.
    arguments: ParamGroup = field(default_factory=dict, init=False)

    @property
    def kind(self) -> str:
        return self.definition.kind

    @property
    def formula(self) -> str:
        """The kind whose equations it has, and whose state it can load. AdamW's is "adam"."""
        return self.definition.formula

    @property
    def name(self) -> str:
        """The name of its class."""
        names = torch_optim.NAMES.get(self.kind)
        return names.ours if names else self.kind

    @property
    def followed(self) -> str | None:
        """The full name of the class that it follows, if there is one."""
        names = torch_optim.NAMES.get(self.kind)
        return names.followed if names else None

    @property
    def is_in_torch(self) -> bool:
        names = torch_optim.NAMES.get(self.kind)
        return names is not None and names.is_in_torch

    @property
    def saves_kind(self) -> bool:
        """Whether a saved group names it, since torch's rules use its keys for other things."""
        return self.followed is not None and not self.is_in_torch

    @property
    def group_defaults(self) -> ParamGroup:
        """The settings of a group that was given none."""
        return self.fixed | self.arguments

    def range_of(self, name: str) -> Callable[[object], float]:
        """The check of a number, by its name in the graph."""
        return self.ranges.get(name) or self.definition.range_of(name)

    def shaping_settings(self, group: ParamGroup) -> dict[str, Any]:
        """The settings of a parameter group that shape the graph, as a manifest gives them.

        Numbers are replaced by examples, since their true values are sent with each step.
        """
        chosen = {}
        for key in self.definition.choices():
            setting = self.definition.settings[key]
            value = group.get(key, setting.default)
            if isinstance(setting, Number):
                value = setting.example_like(value)
            elif isinstance(setting.default, bool):
                value = bool(value)
            chosen[key] = value
        return chosen

    def group_switches(self, rule: Rule) -> dict[str, object]:
        """A rule's switches, as the keys of a parameter group."""
        if rule.kind == "custom":
            return {"maximize": False}
        return torch_optim.group_switches(rule, self.definition.settings)

    def settle_group(self, group: ParamGroup) -> None:
        """Fill in what the followed class's constructor derives from its other arguments."""

    def decay_divisor(self, group: ParamGroup) -> str | None:
        """The key of the rate by which a group's weight decay is divided, if any."""
        return None

    def sampling(self, group: ParamGroup) -> int:
        """How many elements a group has for each one that its overall sums take."""
        return 1


# The algorithms of the classes in `optgraph.torch`, by kind. Defining such a class adds its own.
BUILT_IN: dict[str, Algorithm] = {}
_plain: dict[Definition, Algorithm] = {}


def algorithm_for(definition: Definition) -> Algorithm:
    """The one algorithm of a definition."""
    if definition.kind in BUILT_IN:
        return BUILT_IN[definition.kind]
    if definition not in _plain:
        _plain[definition] = Algorithm(definition)
        _plain[definition].arguments = definition.defaults()
    return _plain[definition]


def algorithm_of(group: Group) -> Algorithm:
    """The algorithm that steps one of a spec's groups."""
    return algorithm_for(optimizers.of_group(group))
