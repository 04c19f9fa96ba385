"""The optimizers, a file each, and their registry."""

from optgraph.base import extensions
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.spec import Group, Spec
from optgraph.format.values import Range
from optgraph.language.definition import Optimizer
from optgraph.optimizers import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    ademamix,
    custom,
    lamb,
    lion,
    muon,
    nadam,
    prodigy,
    radam,
    rmsprop,
    schedule_free,
    sgd,
    stable_adamw,
)

OPTIMIZERS: dict[str, Optimizer] = {}


def register(optimizer: type[Optimizer]) -> None:
    """Add an optimizer. Call it while the module that defines the class is imported."""
    if optimizer.kind in OPTIMIZERS:
        raise OptgraphError(f"there is an optimizer {optimizer.kind!r} already")
    instance = optimizer()
    extensions.note(instance)
    OPTIMIZERS[optimizer.kind] = instance


def find(kind: str | None) -> Optimizer:
    if kind is None or kind not in OPTIMIZERS:
        raise OptgraphError(f"unknown optimizer {kind!r}; there are {listing([*OPTIMIZERS], 99)}")
    return OPTIMIZERS[kind]


def of_group(group: Group) -> Optimizer:
    return find(group.rule.kind if group.rule else None)


def in_use(spec: Spec) -> list[Optimizer]:
    """The optimizers that step at least one parameter."""
    groups = (spec.groups[index] for index in sorted({p.group for p in spec.parameters}))
    return list(dict.fromkeys(of_group(group) for group in groups if group.rule))


def owners_of(setting: str) -> list[str]:
    """The kinds of optimizer that have this setting."""
    return [kind for kind, x in OPTIMIZERS.items() if setting in ("convention", *x.settings)]


def is_square(word: str) -> bool:
    """Whether any optimizer has a slot of this name that holds a square.

    This is for `verify`, which does not know a graph's optimizer.
    """
    return any(x.slot(word).holds == "square" for x in OPTIMIZERS.values())


def common_range(key: str) -> Range | None:
    """The range of a hyperparameter that covers its range in every optimizer, if there is one."""
    checks = (optimizer.range_of(key) for optimizer in OPTIMIZERS.values())
    ranges = {check for check in checks if isinstance(check, Range)}
    return next((r for r in ranges if all(map(r.covers, ranges))), None)


for _optimizer in (
    adam.Adam,
    adam.AdamW,
    sgd.SGD,
    rmsprop.RMSprop,
    adagrad.Adagrad,
    adadelta.Adadelta,
    adamax.Adamax,
    nadam.NAdam,
    radam.RAdam,
    lion.Lion,
    ademamix.AdEMAMix,
    lamb.Lamb,
    stable_adamw.StableAdamW,
    schedule_free.ScheduleFreeAdamW,
    muon.Muon,
    adafactor.Adafactor,
    prodigy.Prodigy,
    custom.Custom,
):
    register(_optimizer)
