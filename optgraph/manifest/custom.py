"""Read a manifest's `graph` as the definition of an optimizer.

A saved rule declares everything itself. A bare graph, from `custom.trace` or another tool, has its
states and hyperparameters listed in the manifest, and the two must agree.
"""

import re
from typing import TYPE_CHECKING, Any

from optgraph.base import files
from optgraph.base.errors import OptgraphError, listing, suggestion
from optgraph.format import values
from optgraph.format.contract import DOMAIN, OVERALL, TERM
from optgraph.format.matrices import COLUMN, ROW
from optgraph.language import signature
from optgraph.language.declarations import Scalar, Slot
from optgraph.language.definition import Definition, Form
from optgraph.manifest import schema
from optgraph.manifest.document import Document, Location

if TYPE_CHECKING:
    import onnx

# The inputs that the step gives to every bare graph.
_GIVEN = ("param", "grad", "lr", "step", "loss")
# The names that its states and numbers cannot have: other slots, inputs and keys of a group.
_TAKEN = {*_GIVEN, "master", "ema", "running", "stat", "count", "hyper", "slot", "has_grad"}
_TAKEN |= {"grad_scale", "lr_factor", "name", "tensors", "params", "betas", "warmup_steps"}
_TAKEN |= {"total_steps", "min_factor", "running_momentum", "seed"}
# These are keys of a PyTorch optimizer's groups.
_TAKEN |= {"optgraph", "param_names", "initial_lr", "capturable", "differentiable"}
# What each list of states declares.
_STATES: dict[str, Slot | Scalar] = {
    "hidden_states": Slot(),
    "row_states": Slot(extent=ROW),
    "column_states": Slot(extent=COLUMN),
    "param_states": Slot(start="param", is_weight=True),
    "scalar_states": Scalar(),
    "overall_states": Scalar(is_overall=True),
}


def read_definition(
    document: Document, location: Location, section: schema.Settings, is_usual: bool
) -> Definition:
    """The rule that a section gives as its `graph`. `is_usual` is true for the `optimizer`."""
    from optgraph.language.graphs import forms, saving  # needs ONNX

    graph, place = section.graph, [*location, "graph"]
    try:
        if isinstance(graph, str):
            graph = files.read_graph(document.folder / graph)
        if not isinstance(graph, Definition) and saving.has_signature(graph):
            graph = saving.from_model(graph)
    except OptgraphError as error:
        document.fail(place, str(error))
    if isinstance(graph, Definition):
        for key in section.graph_keys()[1:]:
            document.fail([*location, key], f"the rule {graph.name} declares its states itself")
        return graph
    if graph.ByteSize() > forms.MOST_BYTES:
        document.fail(place, "is larger than the limit of 1 MiB for a rule")

    definition = _declarations(document, location, section, graph)
    defaults = definition.defaults()
    defaults.pop("split_rows", None)
    switches = {"batch_axes": defaults.pop("batch_axes")} if definition.matrix else {}
    graphs = {"matrix" if definition.matrix else "flat": forms.encoded(graph)}
    form = Form(switches, tuple(defaults), tuple(definition.slots), graphs)
    definition.forms[definition.form_key("torch", defaults)] = form
    if is_usual:
        # Stored records name it so. They hold its graph too, and a load compares that.
        definition.given_formula = schema.CUSTOM
    return definition


def _declarations(
    document: Document, location: Location, section: schema.Settings, model: "onnx.ModelProto"
) -> Definition:
    """What a section declares of a bare graph, after checking it against that graph."""
    lists = {key: getattr(section, key) or () for key in _STATES}
    buffers = section.memory_buffers or {}
    declared = [(name, _STATES[key]) for key, listed in lists.items() for name in listed]
    declared += [(name, Slot(rows=int(rows))) for name, rows in buffers.items()]
    states = [name for name, _ in declared]
    hyperparameters = _hyperparameters(document, location, section, model)
    _check_names(document, location, [*states, *hyperparameters])

    traced = {entry.key: entry.value.split() for entry in model.metadata_props}
    for key, listed in lists.items():
        absent = [name for name in traced.get(f"{DOMAIN}.{key}", ()) if name not in listed]
        if absent:
            problem = f"the rule was traced with {listing(absent)} in {key}; list it there"
            document.fail(location, problem)
    term_count = sum(value.name.startswith(TERM) for value in model.graph.output)
    place = [*location, "graph"]
    _check_inputs(document, place, model, states, list(hyperparameters), term_count)
    _check_outputs(document, place, model, states, term_count)

    shaped = (value for value in model.graph.input if value.name in ("param", "grad"))
    is_matrix = any(len(value.type.tensor_type.shape.dim) == 2 for value in shaped)
    if is_matrix and buffers:
        document.fail([*location, "memory_buffers"], "is for flat rules")
    for key in ("row_states", "column_states"):
        if lists[key] and not is_matrix:
            document.fail([*location, key], "needs a rule traced with matrix=True")
    slots = {name: x for name, x in declared if isinstance(x, Slot)}
    scalars = {name: x for name, x in declared if isinstance(x, Scalar)}
    return signature.of_bare_graph(slots, scalars, hyperparameters, is_matrix)


def _hyperparameters(
    document: Document, location: Location, section: schema.Settings, model: "onnx.ModelProto"
) -> dict[str, float]:
    """Those that a section lists under `hyperparameters`, or sets under the name of an input."""
    inputs = {value.name for value in model.graph.input} - {"lr"}
    given: dict[str, Any] = dict(section.hyperparameters or {})
    given |= {key: value for key, value in section.settings().items() if key in inputs}
    numbers = {}
    for key, value in given.items():
        try:
            numbers[key] = values.number(value)
        except ValueError as error:
            document.fail([*location, "hyperparameters", key], str(error))
    return numbers


def _check_names(document: Document, location: Location, declared: list[str]) -> None:
    for name in declared:
        is_free = name not in _TAKEN and not name.startswith(("clip_", "ema_", "spike_"))
        is_word = re.fullmatch(r"[^\W\d_]\w*", name)
        if not (is_free and is_word) or declared.count(name) > 1:
            document.fail(
                location, f"{name!r} is taken, repeated or not a word; choose another name"
            )


def _check_inputs(
    document: Document,
    place: Location,
    model: "onnx.ModelProto",
    states: list[str],
    hyperparameters: list[str],
    term_count: int,
) -> None:
    """Each of the graph's inputs must be supplied, and each hyperparameter read."""
    known = [*_GIVEN, *states, *hyperparameters]
    sums = [f"{OVERALL}{number}" for number in range(term_count)]
    constants = {tensor.name for tensor in model.graph.initializer} - set(known)
    inputs = [value.name for value in model.graph.input if value.name not in constants]
    for name in inputs:
        if name not in known and name not in sums:
            hint = suggestion(name, known)
            hint = hint or "; list it under hidden_states, memory_buffers or hyperparameters"
            document.fail(place, f"nothing gives its input {name!r}{hint}")
    if unread := [name for name in hyperparameters if name not in inputs]:
        document.fail(place, f"has no input {listing(unread)}")


def _check_outputs(
    document: Document,
    place: Location,
    model: "onnx.ModelProto",
    states: list[str],
    term_count: int,
) -> None:
    outputs = [value.name for value in model.graph.output]
    wanted = [f"next_{name}" for name in ("param", *states)]
    wanted += [f"{TERM}{number}" for number in range(term_count)]
    if absent := [name for name in wanted if name not in outputs]:
        document.fail(place, f"lacks the output {listing(absent)}")
    if extra := [name for name in outputs if name not in wanted]:
        document.fail(place, f"has the output {listing(extra)}, which is no state's")
