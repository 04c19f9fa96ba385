"""The forms of a rule that travels as graphs: tracing them, and making and running their `Rule`.

A form is the rule under one choice of its switches. It has a graph for each way in which the rule
sees a tensor, unless those graphs are the same. Every graph takes the same path to a step, whether
it was traced here or came from another tool: it is retraced on the step's symbols.
"""

import base64
import contextlib
import functools
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import CUSTOM_SLOT, NEXT, OVERALL, TERM
from optgraph.format.matrices import COLUMN, COLUMNS, ELEMENT, ROW, ROWS, of_transpose
from optgraph.format.spec import Rule
from optgraph.language import mistakes, signature
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Definition, Form, Guards, Settings
from optgraph.language.function import GIVEN, View, view_of
from optgraph.language.graphs import functions
from optgraph.language.graphs.guards import guards_of
from optgraph.language.graphs.reference import run_custom
from optgraph.language.graphs.splitting import Split, SplitError
from optgraph.language.symbolic import Symbol, Tracing
from optgraph.language.tracing import RuleGraph, shape_of

# The most that one graph may have.
MOST_BYTES = 1 << 20


def encoded(model: onnx.ModelProto) -> str:
    return base64.b64encode(model.SerializeToString(deterministic=True)).decode()


def decoded(graph: str) -> onnx.ModelProto:
    model: onnx.ModelProto = onnx.ModelProto.FromString(base64.b64decode(graph))
    return model


def traced(definition: Definition, form: Form, settings: Settings) -> Form:
    """The form with its graphs. `settings` serve to name what a loaded rule cannot trace."""
    if definition.function is None:
        defaults = definition.defaults()
        changed = [key for key in definition.choices() if settings.get(key) != defaults[key]]
        described = ", ".join(f"{key}={settings.get(key)!r}" for key in changed)
        raise SettingError(
            changed[0] if changed else "convention",
            f"the rule {definition.name} was saved without a graph for {described or 'it'}; use "
            "the Python rule, or list the switch's values in custom.fixed(...) and save it again",
        )
    views = _views(definition, form)
    graphs: dict[str, str] = {}
    for view in views:
        model = _trace(definition, form, view)
        if model.ByteSize() > MOST_BYTES:
            mistakes.fail(definition.function.function, "its graph is over the limit of 1 MiB")
        if encoded(model) != graphs.get(views[0].name):
            graphs[view.name] = encoded(model)
    return replace(form, graphs=graphs)


def _views(definition: Definition, form: Form) -> list[View]:
    """Every way in which a form may see a tensor, the plainest first."""
    if not definition.matrix:
        return [View("flat")]
    long_axes = [(), (ROWS,), (COLUMNS,), (ROWS, COLUMNS)] if definition.longest_square else [()]
    views = []
    for axes in long_axes:
        without = tuple(word for word in definition.squares_in(axes) if word in form.slots)
        views += [View("matrix", without), View("tall", without)]
    if definition.sees_vectors_flat(form.switches):
        views.append(View("flat"))
    return list(dict.fromkeys(views))


def _inputs(
    definition: Definition, form: Form, view: View, graph: RuleGraph, dtype: str
) -> dict[str, Symbol]:
    """Declare the inputs of a form's graph, with tensors of this dtype."""
    assert definition.function
    slots = {word: definition.slots[word] for word in form.slots}
    extents = {"param": ELEMENT, "grad": ELEMENT}
    extents |= {word: slot.extent for word, slot in slots.items() if view.keeps(word, slot)}
    if view.shape == "tall" and definition.matrix == "wide":
        extents = {word: of_transpose(x) for word, x in extents.items()}
    inputs = {}
    for word, extent in extents.items():
        if view.shape == "flat":
            inputs[word] = graph.input(word, ["N"], None, dtype)
        else:
            inputs[word] = graph.input(word, shape_of(extent), extent, dtype)
    for word in ("step", *definition.function.given, *definition.scalars, *form.numbers):
        if word not in inputs:
            inputs[word] = graph.input(word, [])
    return inputs


def _trace(definition: Definition, form: Form, view: View) -> onnx.ModelProto:
    assert definition.function
    graph = RuleGraph()
    inputs = _inputs(definition, form, view, graph, "float64")
    results = definition.function.run(definition, form.switches, view, inputs, Tracing("rule"))
    if definition.scalars or graph.graph.outputs:
        _check_split(definition, form, view)
    for word, result in results.items():
        like = inputs[word]
        flat_shape = ["N"] if like.is_tensor else []
        graph.output(word, result, shape_of(like.extent) if like.extent else flat_shape)
    return graph.model()


def _check_split(definition: Definition, form: Form, view: View) -> None:
    """Refuse, with its line, a rule whose scalar part cannot run before its tensors' updates."""
    assert definition.function
    function = definition.function.function
    if definition.flat_vectors:
        mistakes.fail(function, "flat_vectors cannot go with scalar states or custom.overall")
    graph = RuleGraph()
    inputs = _inputs(definition, form, view, graph, "float32")
    tracing = Tracing(counts_by_sums=True, keeps_stacks=True)
    results = definition.function.run(definition, form.switches, view, inputs, tracing)
    overall = [word for word, x in definition.scalars.items() if x.is_overall]
    try:
        Split(inputs, inputs["step"], {x: results[x] for x in definition.scalars}, overall)
    except SplitError as error:
        if error.node is None or "stack" not in error.node.meta:
            mistakes.fail(function, error.problem)
        raise OptgraphError(mistakes.located(error.node.meta["stack"], error.problem)) from None


def nearest_settings(definition: Definition) -> Iterator[Settings]:
    """The default settings, and then those that differ from them in one choice."""
    yield {}
    for key, options in definition.choices().items():
        for value in options:
            yield {key: value}


def digest(definition: Definition) -> str:
    """A digest of a rule's states and equations. Its hyperparameters' defaults do not count."""
    definition.form_for({})  # A mistake in the default form is raised, unlike one in another.
    work = set()
    for given in nearest_settings(definition):
        with contextlib.suppress(Exception):  # A rule may refuse a choice in any way.
            form, _ = definition.form_for(given)
            work.add(json.dumps([form.switches, _work_by_view(form)], sort_keys=True))
    # The graphs show the states' names, shapes and starts, but not those of a bare graph.
    starts = {word: slot.start for word, slot in definition.slots.items() if slot.start}
    text = json.dumps([sorted(work), starts, definition.matrix], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def equations_digest(rule: Rule) -> str:
    """A digest of what a rule that has graphs computes, with the switches that it has."""
    assert rule.graph
    graphs = [rule.graph, *(rule.other_graphs or {}).values()]
    return hashlib.sha256(json.dumps(list(map(_work_of, graphs))).encode()).hexdigest()[:12]


def require_same_equations(definition: Definition) -> None:
    """Refuse a rule whose function no longer gives the graphs that were traced from it."""
    assert definition.function
    for form in definition.forms.values():
        if _work_by_view(traced(definition, form, {})) != _work_by_view(form):
            mistakes.fail(
                definition.function.function,
                "it computes something else than when it was first used, as after a change of a "
                "global variable or of a function that it calls; make such a value an argument, "
                f"or get a new rule with custom.rule({definition.name})",
            )


def _work_by_view(form: Form) -> dict[str, dict[str, str]]:
    return {view: _work_of(graph) for view, graph in form.graphs.items()}


@functools.lru_cache(maxsize=64)
def _work_of(graph: str) -> dict[str, str]:
    """A digest of each output's expression. It ignores the order and the names of the nodes."""
    model = decoded(graph)

    def plain(value: object) -> object:
        if isinstance(value, onnx.TensorProto):
            array = numpy_helper.to_array(value)
            return array.dtype.name, array.shape, array.tobytes()
        return value

    digests = {x.name: repr(plain(x)) for x in model.graph.initializer}
    # Those of linear algebra never change, but another version of ONNX may write them otherwise.
    known = functions.defined_in(model)
    bodies = [
        x.SerializeToString(deterministic=True) for x in model.functions if x.name not in known
    ]
    for node in model.graph.node:
        attributes = sorted((x.name, plain(helper.get_attribute_value(x))) for x in node.attribute)
        operands = [digests.get(name, name) for name in node.input]
        called = bodies if node.domain else []
        for place, name in enumerate(node.output):
            text = repr((node.op_type, attributes, operands, place, called))
            digests[name] = hashlib.sha256(text.encode()).hexdigest()
    return {name: digests.get(name, name) for name in sorted(x.name for x in model.graph.output)}


def rule_of(definition: Definition, form: Form) -> Rule:
    """The `Rule` of a form that has graphs. It holds all that another process needs."""
    graph, *_ = form.graphs.values()
    models = [decoded(text).graph for text in form.graphs.values()]
    declared = definition.declared_rule(form)
    slots = {key: definition.slot(key) for key in declared.slots}
    overall_outputs = [NEXT + word for word in declared.overall]
    sums_tensors = definition.sums_tensors or any(
        node.op_type.startswith("Reduce") for model in models for node in model.node
    )
    return replace(
        declared,
        graph=graph,
        rows=tuple(slot.rows for slot in slots.values()),
        reads_loss=any(value.name == "loss" for value in models[0].input),
        sums_all=any(value.name.startswith(TERM) for value in models[0].output),
        common=_numbers_read_by(models[0], overall_outputs, form.numbers),
        is_matrix=bool(definition.matrix),
        row_states=tuple(key for key, slot in slots.items() if slot.extent == ROW),
        column_states=tuple(key for key, slot in slots.items() if slot.extent == COLUMN),
        # A traced graph starts its states itself.
        param_states=tuple(k for k, x in slots.items() if definition.is_bare and x.start),
        has_linear_algebra=any(functions.called_by(model.node) for model in models),
        signature=signature.as_text(replace(definition, sums_tensors=sums_tensors)),
        other_graphs=dict(list(form.graphs.items())[1:]) or None,
    )


def _numbers_read_by(
    graph: onnx.GraphProto, outputs: list[str], numbers: Collection[str]
) -> tuple[str, ...]:
    """Those of the hyperparameters in `numbers` that these outputs depend on."""
    needed = set(outputs)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    return tuple(key for key in numbers if key in needed)


def _in_view(definition: Definition, rule: Rule, view: View) -> Rule:
    """The rule with just the graph and the slots of one view."""
    rows = dict(zip(rule.slots, rule.rows, strict=True))
    slots = tuple(
        key for key in rule.slots if view.keeps(key.removeprefix(CUSTOM_SLOT), definition.slot(key))
    )
    return replace(
        rule,
        graph=(rule.other_graphs or {}).get(view.name, rule.graph),
        slots=slots,
        rows=tuple(rows[key] for key in slots),
        is_matrix=view.shape != "flat",
    )


def _with_graphs(definition: Definition, rule: Rule, numbers: Collection[str]) -> Rule:
    """A rule that has graphs. A registered one is traced for them, with just these numbers."""
    if rule.graph:
        return rule
    return _traced_registered(definition, rule, tuple(numbers))


@functools.lru_cache(maxsize=64)
def _traced_registered(definition: Definition, rule: Rule, numbers: tuple[str, ...]) -> Rule:
    slots = tuple(key.removeprefix(CUSTOM_SLOT) for key in rule.slots)
    own = rule_of(definition, traced(definition, Form(rule.switches, numbers, slots, {}), {}))
    return replace(own, slots=tuple(CUSTOM_SLOT + word for word in slots))


def update(definition: Definition, rule: Rule, given: Mapping[str, Symbol]) -> dict[str, Symbol]:
    """Add a rule that has graphs to a step's graph. See `Definition.update`."""
    # It brings ONNX's evaluator, which is slow to import and which tracing does not need.
    from optgraph.language.graphs.flat import retrace

    epsilon = given["t"].constant(dtypes.LIMITS[given["p"].dtype].eps)
    symbols = {"machine_epsilon": epsilon, **given}
    own = _in_view(definition, rule, view_of(rule))
    return retrace(own, symbols, definition.is_bare)


def reference(
    definition: Definition,
    rule: Rule,
    p: Array,
    g: Array,
    slots: dict[str, Any],
    numbers: dict[str, float],
) -> Array:
    """Evaluate a rule's graph in float64. See `Definition.reference`."""
    names = [key for key in numbers if key not in GIVEN and not key.startswith(OVERALL)]
    own = _in_view(definition, _with_graphs(definition, rule, names), view_of(rule))
    return run_custom(own, p, g, slots, numbers)


def guards(definition: Definition, rule: Rule, numbers: tuple[str, ...]) -> Guards:
    """The guards that a rule's graphs show, after those that are called `eps` or `epsilon`."""
    own = _with_graphs(definition, rule, numbers)
    found: list[str] = [key for key in ("eps", "epsilon") if key in numbers]
    for graph in (own.graph, *(own.other_graphs or {}).values()):
        names = guards_of(replace(own, graph=graph), numbers)
        if names is None:
            return None
        found += names
    return tuple(dict.fromkeys(found))
