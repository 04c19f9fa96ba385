"""A user's own rule: its graph, and the names that the manifest and the graph must share."""

import base64
import re
from pathlib import Path
from typing import Any

from optgraph.base import files
from optgraph.base.errors import OptgraphError, listing, suggestion
from optgraph.compiler.optimizers.record import LR
from optgraph.format import values
from optgraph.format.contract import CUSTOM_SLOT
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
_MOST_BYTES = 1 << 20


def read_rule(document: Document, optimizer: schema.Optimizer) -> Rule:
    if optimizer.graph is None:
        document.fail(["optimizer"], "a custom optimizer needs a `graph`")
    rows, place = optimizer.memory_buffers or {}, ["optimizer", "graph"]
    states = [*(optimizer.hidden_states or ()), *rows]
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

    constants = {tensor.name for tensor in model.graph.initializer} - {*_GIVEN, *declared}
    inputs = [value.name for value in model.graph.input if value.name not in constants]
    for name in inputs:
        if name not in (*_GIVEN, *declared):
            hint = suggestion(name, [*_GIVEN, *declared])
            hint = hint or "; list it under hidden_states, memory_buffers or hyperparameters"
            document.fail(place, f"nothing gives its input {name!r}{hint}")
    if unread := [name for name in declared if name not in inputs and name not in states]:
        document.fail(place, f"has no input {listing(unread)}")
    outputs, wanted = (
        [x.name for x in model.graph.output],
        [f"next_{x}" for x in ("param", *states)],
    )
    if absent := [name for name in wanted if name not in outputs]:
        document.fail(place, f"lacks the output {listing(absent)}")
    if extra := [name for name in outputs if name not in wanted]:
        document.fail(place, f"has the output {listing(extra)}, which is no state's")
    return Rule(
        "custom",
        tuple(CUSTOM_SLOT + name for name in states),
        graph=base64.b64encode(model.SerializeToString(deterministic=True)).decode(),
        rows=tuple(int(rows.get(name, 0)) for name in states),
        reads_loss="loss" in inputs,
    )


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
