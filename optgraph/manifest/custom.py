"""A user's own rule: its graph, and the names that the manifest and the graph must share."""

import base64
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from optgraph.base import files
from optgraph.base.errors import OptgraphError, listing, suggestion
from optgraph.compiler.optimizers.definition import LR
from optgraph.format import values
from optgraph.format.contract import CUSTOM_SLOT, DOMAIN, OVERALL, TERM
from optgraph.format.spec import Rule
from optgraph.manifest import schema
from optgraph.manifest.document import Document, Location

_GIVEN = ("param", "grad", "lr", "step", "loss")
# Those of other slots and inputs, and of what a group has besides its numbers.
_TAKEN = {*_GIVEN, "master", "ema", "running", "stat", "count", "hyper", "slot", "has_grad"}
_TAKEN |= {"grad_scale", "lr_factor", "name", "tensors", "params", "betas", "warmup_steps"}
_TAKEN |= {"total_steps", "min_factor", "running_momentum", "seed"}
# In a torch optimizer's groups.
_TAKEN |= {"optgraph", "param_names", "initial_lr", "capturable", "differentiable"}
_SPECIAL_SLOTS = ("row_states", "column_states", "param_states")
_MOST_BYTES = 1 << 20


def read_rule(document: Document, optimizer: schema.Optimizer) -> Rule:
    if optimizer.graph is None:
        document.fail(["optimizer"], "a custom optimizer needs a `graph`")
    rows, place = optimizer.memory_buffers or {}, ["optimizer", "graph"]
    special = {key: getattr(optimizer, key) or () for key in _SPECIAL_SLOTS}
    slots = [*(optimizer.hidden_states or ()), *itertools.chain(*special.values()), *rows]
    scalars, overall = optimizer.scalar_states or (), optimizer.overall_states or ()
    states = [*slots, *scalars, *overall]
    declared = [*states, *(optimizer.hyperparameters or {})]
    for name in declared:
        is_free = name not in _TAKEN and not name.startswith(("clip_", "ema_"))
        if not (is_free and re.fullmatch(r"[^\W\d_]\w*", name)) or declared.count(name) > 1:
            document.fail(
                ["optimizer"], f"{name!r} is taken, repeated or not a word; choose another name"
            )
    try:
        is_path = isinstance(optimizer.graph, str)
        model = (
            files.read_graph(document.folder / Path(optimizer.graph))
            if is_path
            else optimizer.graph
        )
    except OptgraphError as error:
        document.fail(place, str(error))
    if model.ByteSize() > _MOST_BYTES:
        document.fail(place, "is larger than the limit of 1 MiB for a rule")

    traced = {entry.key: entry.value.split() for entry in model.metadata_props}
    for key, listed in (special | {"scalar_states": scalars, "overall_states": overall}).items():
        if absent := [name for name in traced.get(f"{DOMAIN}.{key}", ()) if name not in listed]:
            document.fail(
                ["optimizer"], f"the rule was traced with {listing(absent)} in {key}; list it there"
            )

    constants = {tensor.name for tensor in model.graph.initializer} - {*_GIVEN, *declared}
    inputs = [value.name for value in model.graph.input if value.name not in constants]
    terms = range(sum(value.name.startswith(TERM) for value in model.graph.output))
    for name in inputs:
        if name not in (*_GIVEN, *declared, *(f"{OVERALL}{n}" for n in terms)):
            hint = suggestion(name, [*_GIVEN, *declared])
            hint = hint or "; list it under hidden_states, memory_buffers or hyperparameters"
            document.fail(place, f"nothing gives its input {name!r}{hint}")
    if unread := [name for name in declared if name not in inputs and name not in states]:
        document.fail(place, f"has no input {listing(unread)}")
    outputs, wanted = (
        [x.name for x in model.graph.output],
        [f"next_{x}" for x in ("param", *states)] + [f"{TERM}{n}" for n in terms],
    )
    if absent := [name for name in wanted if name not in outputs]:
        document.fail(place, f"lacks the output {listing(absent)}")
    if extra := [name for name in outputs if name not in wanted]:
        document.fail(place, f"has the output {listing(extra)}, which is no state's")
    shaped = (x for x in model.graph.input if x.name in ("param", "grad"))
    is_matrix = any(len(x.type.tensor_type.shape.dim) == 2 for x in shaped)
    misfits = ["memory_buffers"] if is_matrix else ["row_states", "column_states"]
    for key in (key for key in misfits if getattr(optimizer, key)):
        problem = "is for flat rules" if is_matrix else "needs a rule traced with matrix=True"
        document.fail(["optimizer", key], problem)
    own: dict[str, Any] = {k: tuple(CUSTOM_SLOT + name for name in x) for k, x in special.items()}
    return Rule(
        "custom",
        tuple(CUSTOM_SLOT + name for name in slots),
        {"batch_axes": 0} if is_matrix else {},
        graph=base64.b64encode(model.SerializeToString(deterministic=True)).decode(),
        rows=tuple(int(rows.get(name, 0)) for name in slots),
        reads_loss="loss" in inputs,
        scalars=scalars,
        overall=overall,
        sums_all=bool(terms),
        common=_read_by(
            model, [f"next_{x}" for x in overall], ["lr", *(optimizer.hyperparameters or {})]
        ),
        is_matrix=is_matrix,
        **own,
    )


def _read_by(model: Any, outputs: list[str], numbers: list[str]) -> tuple[str, ...]:
    needed = set(outputs)
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    return tuple(key for key in numbers if key in needed)


def rule_of_group(
    document: Document, location: Location, rule: Rule, given: dict[str, Any]
) -> Rule:
    """Takes `batch_axes` out of a matrix rule's settings."""
    if not (rule.is_matrix and (batch_axes := given.pop("batch_axes", 0))):
        return rule
    if rule.is_split:
        problem = "cannot go with scalar states or sums over all tensors, which are not by matrix"
        document.fail([*location, "batch_axes"], problem)
    return replace(rule, switches={"batch_axes": batch_axes})


def numbers(
    document: Document, location: Location, declared: dict[str, float], given: dict[str, Any]
) -> dict[str, float]:
    """A group's. One that is also a key of the built-in rules, as `eps` is, may be given so."""
    own = {key: value for key, value in given.items() if key not in ("lr", "hyperparameters")}
    for key in (own := own | (given.get("hyperparameters") or {})).keys() - declared.keys():
        hint = suggestion(key, declared)
        document.fail([*location, key], f"is not among the custom rule's hyperparameters{hint}")
    return (
        {"lr": given.get("lr", LR.default)}
        | declared
        | {k: values.number(x) for k, x in own.items()}
    )
