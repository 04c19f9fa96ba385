"""A user's own rule: its graph, and the names that the manifest and the graph must share."""

import base64
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from optgraph.base import files
from optgraph.base.errors import OptgraphError, listing, suggestion
from optgraph.format import values
from optgraph.format.contract import CUSTOM_SLOT, DOMAIN, OVERALL, TERM
from optgraph.format.spec import Rule
from optgraph.language.definition import LR
from optgraph.manifest import schema
from optgraph.manifest.document import Document, Location

if TYPE_CHECKING:
    import onnx

_GRAPH: Location = ("optimizer", "graph")
# The inputs that the step gives to every rule.
_GIVEN = ("param", "grad", "lr", "step", "loss")
# The names that a rule's state or number cannot have: other slots, inputs and keys of a group.
_TAKEN = {*_GIVEN, "master", "ema", "running", "stat", "count", "hyper", "slot", "has_grad"}
_TAKEN |= {"grad_scale", "lr_factor", "name", "tensors", "params", "betas", "warmup_steps"}
_TAKEN |= {"total_steps", "min_factor", "running_momentum", "seed"}
# These are keys of a PyTorch optimizer's groups.
_TAKEN |= {"optgraph", "param_names", "initial_lr", "capturable", "differentiable"}
_SPECIAL_SLOTS = ("row_states", "column_states", "param_states")
_MOST_BYTES = 1 << 20


def read_rule(document: Document, optimizer: schema.Optimizer) -> Rule:
    """The rule of an `optimizer` of the kind `custom`, after checking it against its graph."""
    if optimizer.graph is None:
        document.fail(["optimizer"], "a custom optimizer needs a `graph`")
    rows = optimizer.memory_buffers or {}
    special = {key: getattr(optimizer, key) or () for key in _SPECIAL_SLOTS}
    slots = [*(optimizer.hidden_states or ()), *itertools.chain(*special.values()), *rows]
    scalars, overall = optimizer.scalar_states or (), optimizer.overall_states or ()
    states = [*slots, *scalars, *overall]
    hyperparameters = list(optimizer.hyperparameters or {})
    _check_names(document, [*states, *hyperparameters])
    model = _read_graph(document, optimizer.graph)

    traced = {entry.key: entry.value.split() for entry in model.metadata_props}
    for key, listed in (special | {"scalar_states": scalars, "overall_states": overall}).items():
        if absent := [name for name in traced.get(f"{DOMAIN}.{key}", ()) if name not in listed]:
            document.fail(
                ["optimizer"], f"the rule was traced with {listing(absent)} in {key}; list it there"
            )
    term_count = sum(value.name.startswith(TERM) for value in model.graph.output)
    inputs = _checked_inputs(document, model, states, hyperparameters, term_count)
    _check_outputs(document, model, states, term_count)

    shaped = (value for value in model.graph.input if value.name in ("param", "grad"))
    is_matrix = any(len(value.type.tensor_type.shape.dim) == 2 for value in shaped)
    if is_matrix and rows:
        document.fail(["optimizer", "memory_buffers"], "is for flat rules")
    for key in ("row_states", "column_states"):
        if special[key] and not is_matrix:
            document.fail(["optimizer", key], "needs a rule traced with matrix=True")
    overall_outputs = [f"next_{name}" for name in overall]
    return Rule(
        "custom",
        _slot_keys(slots),
        {"batch_axes": 0} if is_matrix else {},
        graph=base64.b64encode(model.SerializeToString(deterministic=True)).decode(),
        rows=tuple(int(rows.get(name, 0)) for name in slots),
        reads_loss="loss" in inputs,
        scalars=scalars,
        overall=overall,
        sums_all=term_count > 0,
        common=_numbers_read_by(model, overall_outputs, ["lr", *hyperparameters]),
        is_matrix=is_matrix,
        row_states=_slot_keys(special["row_states"]),
        column_states=_slot_keys(special["column_states"]),
        param_states=_slot_keys(special["param_states"]),
    )


def _slot_keys(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(CUSTOM_SLOT + name for name in names)


def _check_names(document: Document, declared: list[str]) -> None:
    for name in declared:
        is_free = name not in _TAKEN and not name.startswith(("clip_", "ema_"))
        is_word = re.fullmatch(r"[^\W\d_]\w*", name)
        if not (is_free and is_word) or declared.count(name) > 1:
            document.fail(
                ["optimizer"], f"{name!r} is taken, repeated or not a word; choose another name"
            )


def _read_graph(document: Document, graph: "str | onnx.ModelProto") -> "onnx.ModelProto":
    """The rule's model. A path is relative to the manifest."""
    try:
        model = files.read_graph(document.folder / graph) if isinstance(graph, str) else graph
    except OptgraphError as error:
        document.fail(_GRAPH, str(error))
    if model.ByteSize() > _MOST_BYTES:
        document.fail(_GRAPH, "is larger than the limit of 1 MiB for a rule")
    return model


def _checked_inputs(
    document: Document,
    model: "onnx.ModelProto",
    states: list[str],
    hyperparameters: list[str],
    term_count: int,
) -> list[str]:
    """The names of the graph's inputs. Each must be supplied, and each hyperparameter read."""
    known = [*_GIVEN, *states, *hyperparameters]
    sums = [f"{OVERALL}{number}" for number in range(term_count)]
    constants = {tensor.name for tensor in model.graph.initializer} - set(known)
    inputs = [value.name for value in model.graph.input if value.name not in constants]
    for name in inputs:
        if name not in known and name not in sums:
            hint = suggestion(name, known)
            hint = hint or "; list it under hidden_states, memory_buffers or hyperparameters"
            document.fail(_GRAPH, f"nothing gives its input {name!r}{hint}")
    if unread := [name for name in hyperparameters if name not in inputs]:
        document.fail(_GRAPH, f"has no input {listing(unread)}")
    return inputs


def _check_outputs(
    document: Document, model: "onnx.ModelProto", states: list[str], term_count: int
) -> None:
    outputs = [value.name for value in model.graph.output]
    wanted = [f"next_{name}" for name in ("param", *states)]
    wanted += [f"{TERM}{number}" for number in range(term_count)]
    if absent := [name for name in wanted if name not in outputs]:
        document.fail(_GRAPH, f"lacks the output {listing(absent)}")
    if extra := [name for name in outputs if name not in wanted]:
        document.fail(_GRAPH, f"has the output {listing(extra)}, which is no state's")


def _numbers_read_by(
    model: "onnx.ModelProto", outputs: list[str], numbers: list[str]
) -> tuple[str, ...]:
    """Those of the hyperparameters in `numbers` that these outputs depend on."""
    needed = set(outputs)
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    return tuple(key for key in numbers if key in needed)


def rule_of_group(
    document: Document, location: Location, rule: Rule, given: dict[str, Any]
) -> Rule:
    """A group's version of the custom rule. It removes `batch_axes` from the settings `given`."""
    batch_axes = given.pop("batch_axes", 0) if rule.is_matrix else 0
    if not batch_axes:
        return rule
    if rule.is_split:
        problem = "cannot go with scalar states or sums over all tensors, which are not by matrix"
        document.fail([*location, "batch_axes"], problem)
    return replace(rule, switches={"batch_axes": batch_axes})


def numbers(
    document: Document, location: Location, declared: dict[str, float], given: dict[str, Any]
) -> dict[str, float]:
    """A group's hyperparameters under a custom rule: the `declared` ones, with what it overrides.

    A name that the built-in rules have too, such as `eps`, may stand directly in the group.
    """
    own = {key: value for key, value in given.items() if key not in ("lr", "hyperparameters")}
    own |= given.get("hyperparameters") or {}
    for key in own.keys() - declared.keys():
        hint = suggestion(key, declared)
        document.fail([*location, key], f"is not among the custom rule's hyperparameters{hint}")
    return (
        {"lr": given.get("lr", LR.default)}
        | declared
        | {k: values.number(x) for k, x in own.items()}
    )
