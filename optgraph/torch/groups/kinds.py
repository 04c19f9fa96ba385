"""The algorithm that a parameter group names under `kind`, and the keys that it then has."""

import difflib
from collections.abc import Mapping

from optgraph.base.errors import OptgraphError, brief, listing, suggestion, warn
from optgraph.language.declarations import SettingError
from optgraph.optimizers import owners_of
from optgraph.torch.algorithm import BUILT_IN, Algorithm, find_kind
from optgraph.torch.aliases import ParamGroup

# Arguments that are a manifest's sections, by the same names and with the same values.
SECTIONS = ("norms", "clip", "skip_spikes", "ema")
# Arguments of the optimizer itself, which no group holds.
OPTIMIZER_ARGUMENTS = (
    *("max_grad_norm", "ema_decay", "skip_nonfinite", "in_backward", "norm_group"),
    *SECTIONS,
)


def optimizer_arguments(algorithm: Algorithm) -> list[str]:
    """Those of `OPTIMIZER_ARGUMENTS` that a rule leaves free. Its own `clip` keeps its meaning."""
    return [key for key in OPTIMIZER_ARGUMENTS if key not in algorithm.definition.settings]


def named_by(group: ParamGroup) -> Algorithm | None:
    """The algorithm of a live group's `kind`, or None if it has no `kind`."""
    word = group.get("kind")
    if word is None:
        return None
    algorithm = find_kind(word)
    if algorithm is None and callable(word):
        raise OptgraphError(
            f"a group's kind {brief(word)} is no rule; give a name such as 'adamw', or a function "
            "that is decorated with @optgraph.custom.rule"
        )
    if algorithm is None:
        hint = suggestion(word, [*BUILT_IN]) or "; keep a label of your own under another key"
        raise OptgraphError(f"a group's kind {brief(word)} is no optimizer{hint}")
    return algorithm


def group_only_keys(algorithm: Algorithm) -> set[str]:
    """The settings that a group may have, though its class has no such argument."""
    return algorithm.definition.settings.keys() - algorithm.arguments.keys()


def refuse_conflicts(algorithm: Algorithm, settings: Mapping[str, object]) -> None:
    """Refuse settings that rule each other out, such as `nesterov` without a momentum."""
    try:
        algorithm.definition.settle({**algorithm.definition.defaults(), **settings}, settings)
    except SettingError as error:
        raise OptgraphError(" ".join(error.args)) from None


def with_own_defaults(algorithm: Algorithm, group: ParamGroup) -> ParamGroup:
    """A new group of another kind than its optimizer, filled from that kind's defaults."""
    defaults = algorithm.group_defaults
    foreign = [
        key
        for key in group
        if owners_of(key) and key not in (*defaults, *algorithm.definition.settings)
    ]
    if foreign:
        raise OptgraphError(
            f"a group of the kind {algorithm.definition.name} does not take {listing(foreign)}"
        )
    filled = defaults | group
    refuse_conflicts(algorithm, filled)
    algorithm.settle_group(filled)
    return filled


def change_kind(group: ParamGroup, old: Algorithm, new: Algorithm) -> None:
    """Give a group whose `kind` was edited the new kind's defaults, where it had the old one's.

    Adam and AdamW differ in no more than such a key.
    """
    old_defaults, new_defaults = old.group_defaults, new.group_defaults
    for key in (old_defaults.keys() & new_defaults.keys()) - new.definition.settings.keys():
        if group.get(key) == old_defaults[key]:
            group[key] = new_defaults[key]


def warn_of_foreign_keys(algorithm: Algorithm, group: ParamGroup) -> None:
    """Warn of other algorithms' settings, which torch's own classes would ignore in silence."""
    own = (
        *algorithm.group_defaults,
        *algorithm.definition.settings,
        *algorithm.definition.scalars,
        "convention",
    )
    if foreign := [key for key in group if owners_of(key) and key not in own]:
        warn(f"{algorithm.name} has no setting {listing(foreign)}, so a group's has no effect")
    # A group may hold any key of a program's own, but a misspelt setting would go unnoticed.
    for key in (key for key in group if key not in own and not owners_of(key)):
        for meant in difflib.get_close_matches(str(key), group_only_keys(algorithm), 1, 0.9):
            warn(f"a group's {key!r} has no effect; did you mean {meant!r}?")


def refuse_unsupported(algorithm: Algorithm, group: ParamGroup) -> None:
    """Refuse the options of the followed class that ours lacks, and those of other conventions."""
    for key, remedy in algorithm.refused.items():
        if group.get(key) and group[key] != algorithm.arguments.get(key):
            raise OptgraphError(f"{algorithm.name} does not support {key}; {remedy}")
    conventions = dict(algorithm.definition.only_in)
    if conventions:
        conventions["convention"] = group.get("convention", "torch")
    for key, convention in conventions.items():
        if key in group and convention != "torch":
            raise OptgraphError(
                f"{key} is a setting of `convention: {convention}`; give that in a manifest, "
                "to optgraph.torch.Optimizer"
            )
