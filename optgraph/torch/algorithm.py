"""An update rule as PyTorch sees it: its definition, and the habits of the class that it follows.

Each file of `classes` declares the `Algorithm` of its class. A user's rule has a `UsersAlgorithm`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from optgraph import optimizers
from optgraph.base.errors import checked
from optgraph.format import torch_optim
from optgraph.format.spec import Group, Rule, Spec
from optgraph.language.declarations import Number, Switch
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
    # Whether the followed class's "step" is a Python int, and not a float32 tensor.
    saves_step_as_int: bool = False
    # Where torch counts no steps: the key of the state that its first step makes, however late,
    # and the setting that makes that step unlike the others.
    first_step: tuple[str, str] | None = None
    # The states that torch does not start from 0, by their keys. Each has a number, or the key of
    # a setting. Ours hold 0 until the first step, at which the rule takes 0 for that start.
    starts: Mapping[str, float | str] = field(default_factory=dict)
    # The states that a group shows for users' logs, each with the setting that it starts from.
    shown: Mapping[str, str] = field(default_factory=dict)
    # Whether it refuses a state that does not name its rule, since that could pass for its own.
    needs_named_state: bool = False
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
    def as_manifest_kind(self) -> str | Definition:
        """What a manifest's `kind` is for its equations."""
        return self.formula

    @property
    def name(self) -> str:
        """The name of its class."""
        names = torch_optim.NAMES.get(self.kind)
        return names.ours if names else self.definition.name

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

    def holds_numbers(self, group: ParamGroup, key: str) -> bool:
        """Whether a group has numbers under a hyperparameter's key, and not Muon's table."""
        return key in group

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
            elif isinstance(value, list):
                value = tuple(value)
            chosen[key] = value
        return chosen

    def group_switches(self, rule: Rule) -> dict[str, object]:
        """A rule's switches, as the keys of a parameter group."""
        if rule.kind == "custom":
            return {"maximize": False}
        return torch_optim.group_switches(rule, self.definition.settings)

    def settle_group(self, group: ParamGroup) -> None:
        """Fill in what the followed class's constructor derives from its other arguments."""

    def make_switches_plain(self, group: ParamGroup, keys: Iterable[str]) -> None:
        """Check these settings of a group, and turn them into values that `torch.load` accepts."""
        for key in keys:
            if key in group:
                group[key] = checked(key, group[key], self.definition.settings[key].read)

    def decay_divisor(self, group: ParamGroup) -> str | None:
        """The key of the rate by which a group's weight decay is divided, if any."""
        return None

    def sampling(self, group: ParamGroup) -> int:
        """How many elements a group has for each one that its overall sums take."""
        return 1


class UsersAlgorithm(Algorithm):
    """A rule that `custom.rule` has made of a user's function. It follows no class."""

    @property
    def as_manifest_kind(self) -> Definition:
        return self.definition

    @property
    def saves_kind(self) -> bool:
        return True

    def shaping_settings(self, group: ParamGroup) -> dict[str, Any]:
        settings = super().shaping_settings(group)
        return {key: tuple(x) if isinstance(x, list) else x for key, x in settings.items()}

    def settle_group(self, group: ParamGroup) -> None:
        """Check the switches and turn them into Python's own values, which load safely."""
        # Once for each optimizer, which settles its defaults, and for each group that names it.
        if "params" not in group or "kind" in group:
            self.definition.require_same_equations()
        settings = self.definition.settings.items()
        self.make_switches_plain(group, [key for key, x in settings if isinstance(x, Switch)])


# The algorithms of the classes in `optgraph.torch`, by kind. Defining such a class adds its own.
BUILT_IN: dict[str, Algorithm] = {}
_others: dict[Definition, Algorithm] = {}


def is_users_kind(kind: object) -> TypeGuard[str]:
    """Whether it is the kind of a user's rule, as "signum@5d41402abc4b" is."""
    return isinstance(kind, str) and re.fullmatch(r"\w+@[0-9a-f]{12}", kind) is not None


def identity_of(formula: str) -> str:
    """What decides whether two rules are the same. A user's rule may be renamed, and stay so."""
    return formula.rpartition("@")[2]


def algorithm_for(definition: Definition) -> Algorithm:
    """The one algorithm of a definition."""
    if definition.kind in BUILT_IN:
        return BUILT_IN[definition.kind]
    if definition not in _others:
        if is_users_kind(definition.kind):
            algorithm: Algorithm = UsersAlgorithm(definition, needs_named_state=True)
        else:
            algorithm = Algorithm(definition)
        algorithm.arguments = definition.defaults()
        _others.setdefault(definition, algorithm)
    return _others[definition]


def find_kind(kind: object) -> Algorithm | None:
    """The algorithm that a group's `kind` stands for, if there is one.

    Some trainers copy a saved group's keys into the live group. So the name under which a user's
    rule is saved counts too, if this process has met that rule.
    """
    if isinstance(kind, Definition):
        return algorithm_for(kind)
    if is_users_kind(kind):
        # A definition that was read from a spec has no graphs, and cannot make another step.
        whole = (x for x in reversed(_others.values()) if x.definition.forms)
        return next((x for x in whole if identity_of(x.formula) == identity_of(kind)), None)
    return BUILT_IN.get(kind.lower()) if isinstance(kind, str) else None


def summing_rules(spec: Spec) -> list[str]:
    """The names of the rules in use that need whole tensors, and not just their elements."""
    rules = (spec.groups[index].rule for index in sorted({p.group for p in spec.parameters}))
    return [
        optimizers.of_rule(rule).name
        for rule in rules
        if rule and optimizers.of_rule(rule).sums_in(rule)
    ]


def algorithm_of(group: Group) -> Algorithm:
    """The algorithm that steps one of a spec's groups."""
    return algorithm_for(optimizers.of_group(group))
