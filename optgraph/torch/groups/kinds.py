"""The algorithm that a parameter group names under `kind`, and the keys that it then has."""

import inspect
from collections.abc import Mapping

from optgraph.base.errors import OptgraphError, brief, listing, suggestion, warn
from optgraph.language.definition import SettingError
from optgraph.optimizers import OPTIMIZERS, owners_of
from optgraph.torch.aliases import Algorithm, ParamGroup

# Arguments of the optimizer itself, which no group holds.
OPTIMIZER_ARGUMENTS = ("max_grad_norm", "ema_decay", "skip_nonfinite", "in_backward", "norm_group")
_COMMON_DEFAULTS = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "in_backward": False,
}


def find_kind(word: object) -> Algorithm | None:
    """The algorithm of this name that has a class in `optgraph.torch`, if there is one."""
    algorithm = OPTIMIZERS.get(word.lower()) if isinstance(word, str) else None
    return algorithm if algorithm and algorithm.torch_name else None


def named_by(group: ParamGroup) -> Algorithm | None:
    """The algorithm of a live group's `kind`, or None if it has no `kind`."""
    word = group.get("kind")
    if word is None:
        return None
    algorithm = find_kind(word)
    if algorithm is None:
        known = [x.kind for x in OPTIMIZERS.values() if x.torch_name]
        hint = suggestion(word, known) or "; keep a label of your own under another key"
        raise OptgraphError(f"a group's kind {brief(word)} is no optimizer{hint}")
    return algorithm


def constructor_signature(algorithm: Algorithm) -> inspect.Signature:
    """The arguments of the class that the algorithm follows, and then our own."""
    ours = (*OPTIMIZER_ARGUMENTS, "precision")
    defaults: dict[str, object] = dict.fromkeys([*algorithm.torch_refused, *ours])
    defaults |= _COMMON_DEFAULTS | algorithm.defaults() | algorithm.torch_defaults
    listed = algorithm.torch_arguments or " ".join(algorithm.settings)
    positional, _, keyword_only = listed.partition("*")
    argument = inspect.Parameter
    arguments = [argument(key, argument.POSITIONAL_OR_KEYWORD) for key in ("self", "params")]
    for key in positional.split():
        arguments.append(argument(key, argument.POSITIONAL_OR_KEYWORD, default=defaults[key]))
    for key in (*keyword_only.split(), *ours):
        arguments.append(argument(key, argument.KEYWORD_ONLY, default=defaults[key]))
    return inspect.Signature(arguments)


def fixed_settings(algorithm: Algorithm) -> ParamGroup:
    """What every group of this kind has and no argument sets, such as AdamW's decoupled decay."""
    arguments = algorithm.torch_arguments.split()
    return {key: x for key, x in algorithm.torch_defaults.items() if key not in arguments}


def group_only_keys(algorithm: Algorithm) -> set[str]:
    """The settings that a group may have, though its class has no such argument."""
    return algorithm.settings.keys() - (algorithm.torch_arguments.split() or algorithm.settings)


def group_defaults(algorithm: Algorithm) -> ParamGroup:
    """The settings of a group of this kind that was given none."""
    others = ("self", "params", "precision", *OPTIMIZER_ARGUMENTS)
    arguments = constructor_signature(algorithm).parameters.items()
    return algorithm.torch_defaults | {key: x.default for key, x in arguments if key not in others}


def refuse_conflicts(algorithm: Algorithm, settings: Mapping[str, object]) -> None:
    """Refuse settings that rule each other out, such as `nesterov` without a momentum."""
    try:
        algorithm.settle({**algorithm.defaults(), **settings}, settings)
    except SettingError as error:
        raise OptgraphError(" ".join(error.args)) from None


def with_own_defaults(algorithm: Algorithm, group: ParamGroup) -> ParamGroup:
    """A new group of another kind than its optimizer, filled from that kind's defaults."""
    defaults = group_defaults(algorithm)
    foreign = [
        key for key in group if owners_of(key) and key not in (*defaults, *algorithm.settings)
    ]
    if foreign:
        raise OptgraphError(
            f"a group of the kind {algorithm.kind} does not take {listing(foreign)}"
        )
    filled = defaults | group
    refuse_conflicts(algorithm, filled)
    algorithm.settle_group(filled)
    return filled


def change_kind(group: ParamGroup, old: Algorithm, new: Algorithm) -> None:
    """Give a group whose `kind` was edited the new kind's defaults, where it had the old one's.

    Adam and AdamW differ in no more than such a key.
    """
    for key in old.torch_defaults.keys() & new.torch_defaults.keys():
        if group.get(key) == old.torch_defaults[key]:
            group[key] = new.torch_defaults[key]


def warn_of_foreign_keys(algorithm: Algorithm, group: ParamGroup) -> None:
    """Warn of other algorithms' settings, which torch's own classes would ignore in silence."""
    own = (*group_defaults(algorithm), *algorithm.settings, *algorithm.scalars, "convention")
    if foreign := [key for key in group if owners_of(key) and key not in own]:
        name = algorithm.torch_name
        warn(f"{name} has no setting {listing(foreign)}, so a group's has no effect")


def refuse_unsupported(algorithm: Algorithm, group: ParamGroup) -> None:
    """Refuse the options of the followed class that ours lacks, and those of other conventions."""
    for key, remedy in algorithm.torch_refused.items():
        if group.get(key) and group[key] != algorithm.torch_defaults.get(key):
            raise OptgraphError(f"{algorithm.torch_name} does not support {key}; {remedy}")
    conventions = dict(algorithm.only_in)
    if conventions:
        conventions["convention"] = group.get("convention", "torch")
    for key, convention in conventions.items():
        if key in group and convention != "torch":
            raise OptgraphError(
                f"{key} is a setting of `convention: {convention}`; give that in a manifest, "
                "to optgraph.torch.Optimizer"
            )
