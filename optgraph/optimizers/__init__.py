"""The built-in optimizers, a file each, and the registry of those that manifests know by name."""

from optgraph.base import extensions
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.spec import Group, Rule, Spec
from optgraph.format.values import ANY, Range
from optgraph.language import signature
from optgraph.language.definition import Definition
from optgraph.optimizers import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    ademamix,
    adopt,
    came,
    lamb,
    lion,
    muon,
    nadam,
    normuon,
    prodigy,
    radam,
    rmsprop,
    schedule_free,
    sgd,
    soap,
    stable_adamw,
)

OPTIMIZERS: dict[str, Definition] = {}


def register(definition: Definition) -> None:
    """Make a rule's name a `kind`. Call it while the module that defines the rule is imported.

    The compiler's process then imports that module, so a training process need not trace the rule.
    """
    if definition.name in (*OPTIMIZERS, "custom"):
        raise OptgraphError(f"there is an optimizer {definition.name!r} already")
    extensions.note(definition)
    definition.is_registered = True
    OPTIMIZERS[definition.name] = definition


def find(kind: str | None) -> Definition:
    if kind is None or kind not in OPTIMIZERS:
        raise OptgraphError(f"unknown optimizer {kind!r}; there are {listing([*OPTIMIZERS], 99)}")
    return OPTIMIZERS[kind]


def of_rule(rule: Rule) -> Definition:
    """The definition of a resolved rule, whether that is built in or a user's.

    A user's is read from the rule itself. So it is not the object that the user made, though it has
    the same `formula`, and it cannot resolve other settings.
    """
    return signature.of_formula(rule.kind, rule.signature) if rule.signature else find(rule.kind)


def of_group(group: Group) -> Definition:
    return of_rule(group.rule) if group.rule else find(None)


def in_use(spec: Spec) -> list[Definition]:
    """The optimizers that step at least one parameter."""
    groups = (spec.groups[index] for index in sorted({p.group for p in spec.parameters}))
    return list(dict.fromkeys(of_group(group) for group in groups if group.rule))


def owners_of(setting: str) -> list[str]:
    """The registered kinds of optimizer that have this setting."""
    return [k for k, x in OPTIMIZERS.items() if setting == "convention" or setting in x.settings]


def is_square(word: str) -> bool:
    """Whether any registered optimizer has a slot of this name that holds a square.

    This is for `verify`, which does not know a graph's optimizer.
    """
    return any(x.slot(word).holds == "square" for x in OPTIMIZERS.values())


def common_range(key: str) -> Range | None:
    """The range of a hyperparameter that covers its range in every optimizer, if there is one."""
    ranges = {optimizer.range_of(key) for optimizer in OPTIMIZERS.values()} - {ANY}
    return next((r for r in ranges if all(map(r.covers, ranges))), None)


for _definition in (
    adam.adam,
    adam.adamw,
    adam.sparse_adam,
    sgd.sgd,
    rmsprop.rmsprop,
    adagrad.adagrad,
    adadelta.adadelta,
    adamax.adamax,
    nadam.nadam,
    radam.radam,
    lion.lion,
    ademamix.ademamix,
    lamb.lamb,
    stable_adamw.stable_adamw,
    schedule_free.schedule_free_adamw,
    muon.muon,
    adafactor.adafactor,
    prodigy.prodigy,
    adopt.adopt,
    came.came,
    soap.soap,
    normuon.normuon,
):
    register(_definition)
