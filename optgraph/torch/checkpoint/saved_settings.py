"""What decides a step besides the keys of its parameter groups, as a `state_dict` carries it.

A load takes the saved numbers, such as the clip's limit, as torch takes a saved rate. It refuses a
state whose step has another form, such as another kind of schedule.

All of it is one JSON text under a key that every release has saved. torch.distributed.checkpoint
refuses to load a checkpoint that lacks a key of the optimizer's own `state_dict`.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TypeAlias

import xxhash

from optgraph.base.errors import OptgraphError, checked
from optgraph.format import values
from optgraph.format.averages import Ema, is_decay
from optgraph.format.lineage import Stretches
from optgraph.format.spec import Group, Spec
from optgraph.runtime.records.matching import differing, further_schedules, moved_averages
from optgraph.torch.algorithm import is_users_kind
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.groups.description import Description

# No finite norm exceeds this, so with it the norm is only reported.
NO_LIMIT = sys.float_info.max
# The switches that make no difference without a weight decay.
DECAY_SWITCHES = ("decay", "cautious", "decay_scaled_by_lr", "decoupled_weight_decay", "decouple")
KEEP_SETTINGS = "or load it with keep_settings=True to go on with this optimizer's"

# What shapes a step, by the words in which an error names it.
Choices: TypeAlias = dict[str, object]
_KIND, _GRAPH = "the kind", "the rule's graph"


@dataclass(frozen=True)
class SavedSettings:
    """The settings in a `state_dict`. They are empty for a state of torch's, or of 0.1."""

    # How many parameters had an average.
    averaged: int = 0
    # The choices and the numbers that no group owns.
    choices: Choices = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)
    # The choices of each parameter group.
    rules: list[Choices] = field(default_factory=list)
    # Otherwise the groups' own keys say all that `rules` does, and a user may edit them.
    has_manifest: bool = False
    # The schedule and the name of each average, unless there is just one without a name.
    averages: list[tuple[str, str | None]] = field(default_factory=list)
    # What the optimizer was made with, for each average whose decay has been assigned since.
    given_decays: dict[str, float] = field(default_factory=dict)
    lineage: Stretches = ()

    @staticmethod
    def of(
        overall: Spec, description: Description | None, averaged: int, has_manifest: bool
    ) -> "SavedSettings":
        """Those of an optimizer. `overall` serves while it has no description."""
        spec = description.spec if description else overall
        clips = spec.hyper.get("clip_norm") != NO_LIMIT
        choices: Choices = {
            "the clip": spec.clip if clips else None,
            "the schedule": spec.schedule,
            "skip_nonfinite": "tensor" if spec.skips_tensors else spec.skip_nonfinite,
            "the running states' momentum": sorted((x.momentum for x in spec.running), key=str),
        }
        # A run may gain or drop this guard, but its statistics fit only their own window.
        if spec.spike_window:
            choices["the window of skip_spikes"] = spec.spike_window
        # An average does not change the weights, so a run may gain or drop one.
        if spec.ema:
            choices["the EMA's schedule"] = spec.ema
            choices |= further_schedules(spec.emas)
        if spec.ema_name:
            choices["the first EMA's name"] = spec.ema_name
        numbers = {key: x for key, x in spec.hyper.items() if not is_decay(key)}
        places = zip(description.groups, spec.groups, strict=True) if description else ()
        rules = {place: _choices_of(group) for place, group in places if place is not None}
        in_order = [rules[place] for place in sorted(rules)]
        listed = spec.emas if spec.ema_name or spec.further_emas else ()
        averages = [(ema.schedule, ema.name) for ema in listed]
        return SavedSettings(averaged, choices, numbers, in_order, has_manifest, averages)

    @staticmethod
    def parse(saved: bytes | int) -> "SavedSettings":
        """Undo `encoded`. Earlier releases saved only the count of averages under that key."""
        if not isinstance(saved, bytes):
            return SavedSettings(int(saved))
        try:
            settings = SavedSettings(**json.loads(saved))
            lineage = tuple((str(name), int(step)) for name, step in settings.lineage)
        except (ValueError, TypeError):
            raise OptgraphError(
                "the state's settings are damaged, or those of a newer optgraph"
            ) from None
        for key, value in settings.numbers.items():
            checked(f"the state's {key}", value, values.shared_range(key))
        return replace(settings, lineage=lineage)

    def encoded(self) -> bytes:
        """As JSON in bytes, since `torch.testing.assert_close` cannot compare strings."""
        content = asdict(self)
        for key in ("averages", "given_decays", "lineage"):
            if not content[key]:
                del content[key]
        return json.dumps(content).encode()

    @property
    def emas(self) -> list[Ema]:
        return [Ema.at(place, *average) for place, average in enumerate(self.averages)]

    def refuse_moved_averages(self, live: "SavedSettings") -> None:
        """Refuse to give one average the values of another, even with `keep_settings`."""
        for problem in moved_averages(self.emas, live.emas):
            raise OptgraphError(f"the state does not fit: {problem}")

    def refuse_other_step(self, live: "SavedSettings", groups: Sequence[ParamGroup]) -> None:
        """Refuse to go on with other choices. Both sides' rules are in the order of `groups`."""
        differences = list(differing(self.choices, live.choices))
        had, has = ({ema.label for ema in side.emas[1:]} for side in (self, live))
        if had - has and has - had:
            # It is more likely a new name than a wish to lose the one and to start the other.
            old, new = (" and ".join(sorted(labels)) for labels in (had - has, has - had))
            differences.append(f"{old} would be lost, and {new} would start from the weights")
        rules = zip(groups, self.rules, live.rules, strict=False)
        for number, (group, saved, own) in enumerate(rules):
            idle = () if group.get("weight_decay") else DECAY_SWITCHES
            relevant = {key: x for key, x in saved.items() if key not in idle}
            is_users = is_users_kind(formula_in(saved))
            if is_users:
                del relevant[_KIND]  # A user's rule may be renamed.
            owner = f" of the group {group.get('name', number)!r}"
            found = list(differing(relevant, own, owner))
            # Without a manifest a user may edit the switches, which changes the graph too. With the
            # same switches, another graph has other equations.
            has_other_equations = is_users and len(found) == 1 and saved[_GRAPH] != own[_GRAPH]
            if self.has_manifest or live.has_manifest or has_other_equations:
                differences += found
        if differences:
            raise OptgraphError(
                f"the state is of another step: {'; '.join(differences)}. Make the optimizer with "
                f"the saved settings, {KEEP_SETTINGS}"
            )


def formula_in(choices: Choices) -> str | None:
    """The formula of the group that has these choices. Those of another package's are empty."""
    formula = choices.get(_KIND)
    return formula if isinstance(formula, str) else None


def with_numbers(spec: Spec, numbers: Mapping[str, float]) -> Spec:
    """The spec with the loaded numbers in the place of its own."""
    if not numbers:
        return spec
    return replace(spec, hyper={key: numbers.get(key, x) for key, x in spec.hyper.items()})


def _choices_of(group: Group) -> Choices:
    assert group.rule
    graph = group.rule.graph and xxhash.xxh3_64_hexdigest(group.rule.graph.encode())
    if is_users_kind(group.rule.kind):
        from optgraph.language.graphs.forms import equations_digest  # needs ONNX

        graph = equations_digest(group.rule)
    numbers = sorted(group.hyper.keys() - {"weight_decay"})
    own = {_KIND: group.rule.kind, _GRAPH: graph, "the list of numbers": numbers}
    # As they come back from JSON, in which a tuple is a list.
    return {**own, **json.loads(json.dumps(group.rule.switches))}
