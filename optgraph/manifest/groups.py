"""Place each parameter in a group, and work out each group's rule and hyperparameters."""

import functools
from typing import Any

from optgraph import optimizers
from optgraph.base.errors import listing, suggestion, warn
from optgraph.format.spec import DEFAULT_GROUP, Group, Rule
from optgraph.language.definition import SettingError
from optgraph.manifest import custom, patterns, schema
from optgraph.manifest.document import Document, Location
from optgraph.manifest.tensors import Tensors


def resolve_groups(
    document: Document, manifest: schema.Manifest, tensors: Tensors
) -> tuple[tuple[Group, ...], dict[str, int | None]]:
    """The groups that are not frozen, with `default` last, and each parameter's index among them.

    A frozen parameter has the index None.
    """
    optimizer, entries = manifest.optimizer, manifest.groups or []
    custom_rule = None
    if optimizer and optimizer.kind == "custom":
        custom_rule = custom.read_rule(document, optimizer)
    make_group = functools.partial(_make_group, document, optimizer, custom_rule)

    default = make_group(DEFAULT_GROUP, {}, ["optimizer"])
    groups: list[Group] = []
    placed: dict[str, int | None] = {}
    names = {DEFAULT_GROUP}
    owner_of = {name: name for name in tensors.parameters} | tensors.ties
    candidates = patterns.Names(owner_of)
    for index, entry in enumerate(entries):
        location: Location = ["groups", index]
        name = entry.name or f"group{index}"
        if name in names:
            document.fail([*location, "name"], f"the name {name!r} is taken; choose another")
        names.add(name)
        selected = _select(document, location, entry, tensors, owner_of, candidates)
        free = [tensor for tensor in selected if tensor not in placed]
        if entry.frozen:
            others = [key for key in ("kind", "precision") if getattr(entry, key)]
            for key in [*entry.settings(), *others]:
                document.fail([*location, key], "has no effect on a frozen group")
            if taken := sorted(tensor for tensor in selected if placed.get(tensor) is not None):
                document.fail(
                    location,
                    f"cannot freeze {listing(taken)}: an earlier group has taken them; "
                    "the first match wins, so move this group up",
                )
        else:
            groups.append(make_group(name, entry.settings(), location, entry.kind))
        if not free:
            cause = "earlier groups have taken all that it matches" if selected else "none fits"
            problem = f"the group {name!r} has no tensors: {cause}"
            warn(document.describe(location, problem))
        placed |= dict.fromkeys(free, None if entry.frozen else len(groups) - 1)
    placed |= dict.fromkeys(tensors.frozen)
    return (*groups, default), {name: placed.get(name, len(groups)) for name in tensors.parameters}


def _make_group(
    document: Document,
    optimizer: schema.Optimizer | None,
    custom_rule: Rule | None,
    name: str,
    own: dict[str, Any],
    location: Location,
    kind: str | None = None,
) -> Group:
    """A group with the optimizer's settings, overridden by its `own` and perhaps by its `kind`."""
    if optimizer is None:
        keys = [*own, "kind"] if kind else list(own)
        if keys:
            document.fail([*location, keys[0]], "has no effect without an `optimizer`")
        return Group(name, None, {})
    if kind == "custom" and not custom_rule:
        problem = "a custom rule belongs under `optimizer`; give the groups the other kinds"
        document.fail([*location, "kind"], problem)
    if kind and kind != optimizer.kind:
        return Group(name, *_built_in(document, location, kind, own))
    if custom_rule:
        declared = optimizer.hyperparameters or {}
        shared = {key: x for key, x in optimizer.settings().items() if key != "hyperparameters"}
        settings = shared | own
        rule = custom.rule_of_group(document, location, custom_rule, settings)
        return Group(name, rule, custom.numbers(document, location, declared, settings))
    given = {key: x for key, x in optimizer.given().items() if key != "kind"} | own
    return Group(name, *_built_in(document, location, optimizer.kind, given))


def _built_in(
    document: Document, location: Location, kind: str, given: dict[str, Any]
) -> tuple[Rule, dict[str, float]]:
    """The rule and the hyperparameters of a built-in optimizer with these settings."""
    for key in sorted(given):
        owners = optimizers.owners_of(key)
        if kind not in owners:
            owner = owners[0] if owners else "a custom rule"
            document.fail([*location, key], f"is a setting of {owner}, not of {kind}")
    try:
        return optimizers.find(kind).resolve(given)
    except SettingError as error:
        document.fail([*location, error.args[0]], error.args[1])


def _select(
    document: Document,
    location: Location,
    entry: schema.Group,
    tensors: Tensors,
    owner_of: dict[str, str],
    candidates: patterns.Names,
) -> set[str]:
    """The parameters that a group's `match` and `ndim` select, whether or not they are taken."""
    if not entry.match and not entry.ndim:
        document.fail(location, "a group needs `match`, `ndim` or both")
    selected = set(tensors.parameters) if entry.match is None else set()
    for index, pattern in enumerate(entry.match or ()):
        found = candidates.matching(pattern)
        if not found:
            hint = "; patterns do not expand braces" if "{" in pattern else ""
            problem = f"{pattern!r} matches no parameter{hint or suggestion(pattern, owner_of)}"
            document.fail([*location, "match", index], problem)
        selected |= {owner_of[name] for name in found}
    if entry.ndim is None:
        return selected
    return {name for name in selected if len(tensors.parameters[name].shape) in entry.ndim}
