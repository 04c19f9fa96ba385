"""The optimizers, a file each, and their registry."""

from optgraph.base.errors import OptgraphError, listing
from optgraph.compiler import extensions
from optgraph.compiler.optimizers import (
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
from optgraph.compiler.optimizers.definition import Optimizer
from optgraph.format.spec import Group, Spec
from optgraph.format.values import Range

OPTIMIZERS: dict[str, Optimizer] = {}


def register(optimizer: type[Optimizer]) -> None:
    if optimizer.kind in OPTIMIZERS:
        raise OptgraphError(f"there is an optimizer {optimizer.kind!r} already")
    extensions.note(record := optimizer())
    OPTIMIZERS[optimizer.kind] = record


def find(kind: str | None) -> Optimizer:
    if kind is None or kind not in OPTIMIZERS:
        raise OptgraphError(f"unknown optimizer {kind!r}; there are {listing([*OPTIMIZERS], 99)}")
    return OPTIMIZERS[kind]


def of_group(group: Group) -> Optimizer:
    return find(group.rule.kind if group.rule else None)


def in_use(spec: Spec) -> list[Optimizer]:
    """Those that step a parameter."""
    groups = (spec.groups[index] for index in sorted({p.group for p in spec.parameters}))
    return list(dict.fromkeys(of_group(group) for group in groups if group.rule))


def owners_of(setting: str) -> list[str]:
    return [kind for kind, x in OPTIMIZERS.items() if setting in ("convention", *x.settings)]


def is_square(word: str) -> bool:
    """Of a slot in a graph whose optimizer is not known."""
    return any(x.slot(word).holds == "square" for x in OPTIMIZERS.values())


def common_range(key: str) -> Range | None:
    """Of a number in a graph whose optimizer is not known. It covers that of each that has it."""
    ranges = {r for x in OPTIMIZERS.values() if isinstance(r := x.range_of(key), Range)}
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
