"""Place each parameter in a group, and work out each group's rule and hyperparameters."""

from typing import Any, NamedTuple

from optgraph import optimizers
from optgraph.base.errors import listing, suggestion, warn
from optgraph.format.spec import DEFAULT_GROUP, Group
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Definition
from optgraph.manifest import custom, patterns, schema
from optgraph.manifest.document import Document, Location
from optgraph.manifest.tensors import Tensors


class _Choice(NamedTuple):
    """An optimizer, and the settings that a manifest gives it."""

    definition: Definition
    settings: dict[str, Any]


def resolve_groups(
    document: Document, manifest: schema.Manifest, tensors: Tensors
) -> tuple[str | None, tuple[Group, ...], dict[str, int | None]]:
    """The optimizer's kind, the groups that are not frozen, and each parameter's index among them.

    The group `default` is the last. A frozen parameter has the index None.
    """
    usual = None
    if manifest.optimizer:
        usual = _choice(document, ["optimizer"], manifest.optimizer, None)
    default = _make_group(document, ["optimizer"], DEFAULT_GROUP, usual)
    groups: list[Group] = []
    placed: dict[str, int | None] = {}
    names = {DEFAULT_GROUP}
    owner_of = {name: name for name in tensors.parameters} | tensors.ties
    candidates = patterns.Names(owner_of)
    for index, entry in enumerate(manifest.groups or []):
        location: Location = ["groups", index]
        name = entry.name or f"group{index}"
        if name in names:
            document.fail([*location, "name"], f"the name {name!r} is taken; choose another")
        names.add(name)
        selected = _select(document, location, entry, tensors, owner_of, candidates)
        free = [tensor for tensor in selected if tensor not in placed]
        optimizer_keys = [*entry.settings(), *entry.graph_keys()]
        if entry.kind:
            optimizer_keys.append("kind")
        if entry.frozen:
            if entry.precision:
                optimizer_keys.append("precision")
            if optimizer_keys:
                document.fail([*location, optimizer_keys[0]], "has no effect on a frozen group")
            if taken := sorted(tensor for tensor in selected if placed.get(tensor) is not None):
                document.fail(
                    location,
                    f"cannot freeze {listing(taken)}: an earlier group has taken them; "
                    "the first match wins, so move this group up",
                )
        elif usual is None and optimizer_keys:
            document.fail([*location, optimizer_keys[0]], "has no effect without an `optimizer`")
        else:
            choice = usual and _choice(document, location, entry, usual)
            groups.append(_make_group(document, location, name, choice))
        if not free:
            cause = "earlier groups have taken all that it matches" if selected else "none fits"
            problem = f"the group {name!r} has no tensors: {cause}"
            warn(document.describe(location, problem))
        placed |= dict.fromkeys(free, None if entry.frozen else len(groups) - 1)
    placed |= dict.fromkeys(tensors.frozen)
    indices = {name: placed.get(name, len(groups)) for name in tensors.parameters}
    return usual.definition.kind if usual else None, (*groups, default), indices


def _choice(
    document: Document, location: Location, section: schema.Settings, usual: _Choice | None
) -> _Choice:
    """The optimizer and the settings of a section.

    A group takes the settings of `usual`, the manifest's optimizer, unless it has another kind.
    """
    definition = _definition(document, location, section, usual and usual.definition)
    own = _read_settings(document, location, definition, section)
    if usual and definition is usual.definition:
        return _Choice(definition, usual.settings | own)
    return _Choice(definition, own)


def _definition(
    document: Document, location: Location, section: schema.Settings, usual: Definition | None
) -> Definition:
    kind, graph_keys = section.kind, section.graph_keys()
    if section.graph is not None and kind in (None, schema.CUSTOM):
        return custom.read_definition(document, location, section, is_usual=usual is None)
    if kind == schema.CUSTOM and (usual is None or usual.is_registered or graph_keys):
        document.fail(location, "a custom optimizer needs a `graph`")
    if isinstance(kind, str) and kind != schema.CUSTOM:
        definition = optimizers.find(kind)
    elif isinstance(kind, Definition):
        definition = kind
    else:
        assert usual
        definition = usual
    if graph_keys:
        problem = f"is a setting of a custom rule, not of {definition.name}"
        if not definition.is_registered:
            problem = "goes only with `kind: custom` and a `graph`"
        document.fail([*location, graph_keys[0]], problem)
    return definition


def _read_settings(
    document: Document, location: Location, definition: Definition, section: schema.Settings
) -> dict[str, Any]:
    """A section's settings, each of which must be the optimizer's.

    The schema has read those of a built-in optimizer. It cannot know those of a user's rule.
    """
    given = section.settings()
    if definition.is_registered:
        for key in sorted(given):
            owners = optimizers.owners_of(key)
            if definition.kind not in owners:
                owner = owners[0] if owners else "a custom rule"
                document.fail(
                    [*location, key], f"is a setting of {owner}, not of {definition.kind}"
                )
        return given
    listed = given.pop("hyperparameters", None) or {}
    # Beside a graph the list declares defaults, and elsewhere it overrides.
    own = given | listed if section.graph is None else listed | given
    settings = {}
    for key, value in own.items():
        place = [*location, key]
        is_known = key in definition.settings or (key == "convention" and not definition.is_bare)
        if not is_known:
            hint = (
                suggestion(key, definition.settings) or f"; it has {', '.join(definition.settings)}"
            )
            document.fail(place, f"is not among the {definition.name} rule's hyperparameters{hint}")
        try:
            settings[key] = definition.read(key, value)
        except ValueError as error:
            document.fail(place, str(error))
    return settings


def _make_group(document: Document, location: Location, name: str, choice: _Choice | None) -> Group:
    if choice is None:
        return Group(name, None, {})
    try:
        return Group(name, *choice.definition.resolve(choice.settings))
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
