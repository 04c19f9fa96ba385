"""A parameter group's kind of optimizer, and the keys that it then has."""

import inspect
from collections.abc import Mapping
from typing import Any

from optgraph.base.errors import OptgraphError, brief, listing, suggestion, warn
from optgraph.compiler.optimizers import OPTIMIZERS, owners_of
from optgraph.compiler.optimizers.definition import Optimizer, SettingError

# Arguments of the optimizer itself, which no group holds.
OVERALL = ("max_grad_norm", "ema_decay", "skip_nonfinite", "in_backward", "norm_group")
_TORCH_DEFAULTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_TORCH_DEFAULTS |= {"in_backward": False}


def named_by(group: Mapping[str, Any]) -> Optimizer | None:
    kind = group.get("kind")
    record = OPTIMIZERS.get(kind.lower()) if isinstance(kind, str) else None
    return record if record and record.torch_name else None


def signature(record: Optimizer) -> inspect.Signature:
    """Of the constructor of its class."""
    ours = (*OVERALL, "precision")
    defaults = dict.fromkeys([*record.torch_refused, *ours]) | _TORCH_DEFAULTS
    defaults |= record.defaults() | record.torch_defaults
    first, _, rest = (record.torch_arguments or " ".join(record.settings)).partition("*")
    new = inspect.Parameter
    return inspect.Signature(
        [new(key, new.POSITIONAL_OR_KEYWORD) for key in ("self", "params")]
        + [new(key, new.POSITIONAL_OR_KEYWORD, default=defaults[key]) for key in first.split()]
        + [new(x, new.KEYWORD_ONLY, default=defaults[x]) for x in (*rest.split(), *ours)]
    )


def fixed(record: Optimizer) -> dict[str, Any]:
    """What every group of this kind has, and no argument sets."""
    arguments = record.torch_arguments.split()
    return {key: x for key, x in record.torch_defaults.items() if key not in arguments}


def group_only(record: Optimizer) -> set[str]:
    """The settings that a group may have, though its class has no such argument."""
    return record.settings.keys() - (record.torch_arguments.split() or record.settings)


def group_defaults(record: Optimizer) -> dict[str, Any]:
    others = ("self", "params", "precision", *OVERALL)
    arguments = signature(record).parameters.items()
    return record.torch_defaults | {key: x.default for key, x in arguments if key not in others}


def require_settled(record: Optimizer, settings: dict[str, Any]) -> None:
    try:
        record.settle(record.defaults() | settings, settings)
    except SettingError as error:
        raise OptgraphError(" ".join(error.args)) from None


def of_another_kind(record: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """A new group with all its settings. It starts from its own kind's defaults."""
    defaults = group_defaults(record)
    if foreign := [
        key for key in group if owners_of(key) and key not in (*defaults, *record.settings)
    ]:
        raise OptgraphError(f"a group of the kind {record.kind} does not take {listing(foreign)}")
    require_settled(record, settled := defaults | group)
    record.settle_group(settled)
    return settled


def change_kind(group: dict[str, Any], old: Optimizer, new: Optimizer) -> None:
    """Two kinds may differ in no more than such a key, as Adam and AdamW do."""
    for key in old.torch_defaults.keys() & new.torch_defaults.keys():
        if group.get(key) == old.torch_defaults[key]:
            group[key] = new.torch_defaults[key]


def warn_of_label(group: Mapping[str, Any], record: Optimizer) -> None:
    """Not an error, since a program may keep a word of its own under that key."""
    if (kind := group.get("kind")) is not None and not named_by(group):
        hint = suggestion(str(kind), [x.kind for x in OPTIMIZERS.values() if x.torch_name])
        warn(f"the kind {brief(kind)} is no optimizer, so {record.kind} steps its group{hint}")


def warn_of_foreign(group: Mapping[str, Any], record: Optimizer) -> None:
    own = (*group_defaults(record), *record.settings, *record.scalars, "convention")
    if foreign := [key for key in group if owners_of(key) and key not in own]:
        warn(f"{record.torch_name} has no setting {listing(foreign)}, so a group's has no effect")


def refuse_lacking(record: Optimizer, group: Mapping[str, Any]) -> None:
    for key, remedy in record.torch_refused.items():
        if group.get(key) and group[key] != record.torch_defaults.get(key):
            raise OptgraphError(f"{record.torch_name} does not support {key}; {remedy}")
    given = {"convention": group.get("convention", "torch")} if record.only_in else {}
    for key, convention in (record.only_in | given).items():
        if key in group and convention != "torch":
            raise OptgraphError(
                f"{key} is a setting of `convention: {convention}`; give that in a manifest, "
                "to optgraph.torch.Optimizer"
            )
