"""Place each parameter in a group, and work out each group's rule and hyperparameters."""

import warnings
from typing import Any

from optgraph.base.errors import OptgraphWarning, listing, suggestion
from optgraph.format.spec import DEFAULT_GROUP, Group, Rule
from optgraph.manifest import custom, patterns, schema
from optgraph.manifest.conventions import CONVENTIONS
from optgraph.manifest.document import Document, Location
from optgraph.manifest.tensors import Tensors

_SHARED = {"convention", "lr", "weight_decay", "maximize"}
_SGD_ONLY = {"momentum", "dampening", "nesterov"}


def resolve_groups(
    document: Document, manifest: schema.Manifest, tensors: Tensors
) -> tuple[tuple[Group, ...], dict[str, int | None]]:
    """The groups that are not frozen, `default` last, and each parameter's index among them."""
    optimizer, entries = manifest.optimizer, manifest.groups or []
    shared = _settings(optimizer) if optimizer else {}
    own_rule = (
        custom.read_rule(document, optimizer) if optimizer and optimizer.kind == "custom" else None
    )

    def make(name: str, own: dict[str, Any], location: Location) -> Group:
        if optimizer is None:
            for key in own:
                document.fail([*location, key], "has no effect without an `optimizer`")
            return Group(name, None, {})
        if own_rule:
            declared = optimizer.hyperparameters or {}
            settings = {key: x for key, x in shared.items() if key != "hyperparameters"} | own
            return Group(name, own_rule, custom.numbers(document, location, declared, settings))
        for key in {"graph", "hidden_states", "memory_buffers", "hyperparameters"} & {
            *optimizer.model_fields_set,
            *own,
        }:
            document.fail(
                [*location, key], f"is a setting of a custom rule, not of {optimizer.kind}"
            )
        rule = _sgd if optimizer.kind == "sgd" else _adam
        return Group(name, *rule(document, location, optimizer.kind, shared | own))

    default = make(DEFAULT_GROUP, {}, ["optimizer"])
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
            for key in [*_settings(entry), *["precision"] * bool(entry.precision)]:
                document.fail([*location, key], "has no effect on a frozen group")
            if taken := sorted(tensor for tensor in selected if placed.get(tensor) is not None):
                document.fail(
                    location,
                    f"cannot freeze {listing(taken)}: an earlier group has taken them; "
                    "the first match wins, so move this group up",
                )
        else:
            groups.append(make(name, _settings(entry), location))
        if not free:
            cause = "earlier groups have taken all that it matches" if selected else "none fits"
            problem = f"the group {name!r} has no tensors: {cause}"
            warnings.warn(document.describe(location, problem), OptgraphWarning, stacklevel=2)
        placed |= dict.fromkeys(free, None if entry.frozen else len(groups) - 1)
    placed |= dict.fromkeys(tensors.frozen)
    return (*groups, default), {name: placed.get(name, len(groups)) for name in tensors.parameters}


def _settings(section: schema.Settings) -> dict[str, Any]:
    given = section.given()
    return {key: given[key] for key in schema.Settings.model_fields if key in given}


def _select(
    document: Document,
    location: Location,
    entry: schema.Group,
    tensors: Tensors,
    owner_of: dict[str, str],
    candidates: patterns.Names,
) -> set[str]:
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


def _adam(
    document: Document, location: Location, kind: str, given: dict[str, Any]
) -> tuple[Rule, dict[str, float]]:
    for key in sorted(given.keys() & _SGD_ONLY):
        document.fail([*location, key], f"is a setting of sgd, not of {kind}")
    convention = CONVENTIONS[given.get("convention", "torch")]
    decay, weight_decay = convention.adamw if kind == "adamw" else convention.adam
    decay = given.get("decay", decay)
    amsgrad = given.get("amsgrad", False)
    rule = Rule(
        kind="adam",
        slots=("m", "v", "vmax") if amsgrad else ("m", "v"),
        decay=decay,
        maximize=given.get("maximize", False),
        eps_mode=given.get("eps_mode", convention.eps_mode),
        amsgrad={False: "off", True: convention.amsgrad}.get(amsgrad, amsgrad),
        cautious=given.get("cautious", False),
        bias_correction=given.get("bias_correction", True),
        decay_scaled_by_lr=given.get("decay_scaled_by_lr", convention.decay_scaled_by_lr),
    )
    if rule.cautious and decay != "before":
        document.fail([*location, "cautious"], f"needs `decay: before`, but the decay is {decay}")
    beta1, beta2 = given.get("betas", (0.9, 0.999))
    hyper = {
        "lr": given.get("lr", 1e-3),
        "beta1": beta1,
        "beta2": beta2,
        "eps": given.get("eps", convention.eps),
    }
    if decay != "none":
        hyper["weight_decay"] = given.get("weight_decay", float(weight_decay))
    elif given.get("weight_decay"):
        document.fail(
            [*location, "weight_decay"],
            "has no effect, because the decay is `none`; use `kind: adamw` or set `decay`",
        )
    return rule, hyper


def _sgd(
    document: Document, location: Location, kind: str, given: dict[str, Any]
) -> tuple[Rule, dict[str, float]]:
    for key in sorted(given.keys() - _SHARED - _SGD_ONLY):
        document.fail([*location, key], f"is a setting of adam, not of {kind}")
    if given.get("convention", "torch") != "torch":
        document.fail([*location, "convention"], "sgd has only the torch convention")
    momentum, dampening = given.get("momentum", 0.0), given.get("dampening", 0.0)
    rule = Rule(
        kind="sgd",
        slots=("m",) if momentum else (),
        decay="l2",
        maximize=given.get("maximize", False),
        nesterov=given.get("nesterov", False),
    )
    if rule.nesterov and (dampening or not momentum):
        document.fail([*location, "nesterov"], "needs a momentum above 0 and no dampening")
    hyper = {"lr": given.get("lr", 1e-3), "weight_decay": given.get("weight_decay", 0.0)}
    return rule, hyper | ({"momentum": momentum, "dampening": dampening} if momentum else {})
