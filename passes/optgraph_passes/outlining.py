"""Gather the scalar work of a step into one function."""

import onnx_ir as ir

from optgraph_passes._analysis import IsTensor, Tensors, constant_value, inputs_of, is_op
from optgraph_passes._rewriting import add_function, call, clone, name_like, substitute


class OutlineScalars(ir.passes.InPlacePass):
    """Standard operators that touch no tensor become one call of a function named `scalars`.

    The graph is then reductions, that call, and sweeps. Outside the function stay:

    1. a Concat of the results of reductions;
    2. constants that are vectors, or that a sweep takes.

    If a reduction depends on scalar work, that work becomes a call of its own, which comes first.
    It leaves the graph alone if scalar work is on both sides of two reductions in a row.
    """

    def __init__(self, is_tensor: IsTensor) -> None:
        self._is_tensor = is_tensor

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, tensors = model.graph, Tensors(model, self._is_tensor)
        work = [node for node in graph if _is_scalar_work(node, tensors)]
        members = set(work)
        between = _downstream(graph, members) & _upstream(graph, members)
        early = _upstream(graph, between) & members
        if not work or not between.isdisjoint(_upstream(graph, early)):
            return ir.passes.PassResult(model, False)
        for is_early in (True, False):
            if part := [node for node in work if (node in early) == is_early]:
                _outline(model, part)
        return ir.passes.PassResult(model, True)


def _outline(model: ir.Model, work: list[ir.Node]) -> None:
    """Replace these nodes with one call of a new function, and move their readers after it."""
    graph, members = model.graph, set(work)
    waiting = _downstream(graph, members)
    read = dict.fromkeys(v for n in work for v in inputs_of(n) if v.producer() not in members)
    literals = [node for v in read if (node := v.producer()) and _is_literal(v)]
    arguments = [value for value in read if not (value.producer() and _is_literal(value))]
    results = [
        value
        for node in work
        for value in node.outputs
        if value.is_graph_output() or any(use.node not in members for use in value.uses())
    ]
    copies = {argument: ir.Value() for argument in arguments}
    formals = list(copies.values())
    body = [clone(node, copies) for node in (*literals, *work)]
    outputs = [copies[value] for value in results]
    name_like([*formals, *outputs], map(_short_name, (*arguments, *results)))
    node = call(add_function(model, "scalars", formals, outputs, body), arguments)

    later = [other for other in graph if other in waiting]
    graph.remove(later)
    graph.extend([node, *later])
    substitute(graph, dict(zip(results, node.outputs, strict=True)))
    graph.remove(work, safe=True)


def _is_scalar_work(node: ir.Node, tensors: Tensors) -> bool:
    """Whether a node is a standard operator on scalars that belongs in the function."""
    if node.domain != "" or any(value in tensors for value in node.inputs):
        return False
    if is_op(node, "Constant"):
        return node.outputs[0].is_graph_output()
    sources = (value.producer() for value in inputs_of(node))
    reductions = (s is not None and any(value in tensors for value in s.inputs) for s in sources)
    return not (is_op(node, "Concat") and all(reductions))


def _downstream(graph: ir.Graph, work: set[ir.Node]) -> set[ir.Node]:
    """The other nodes that cannot run until some of `work` has."""
    waiting: set[ir.Node] = set()
    for node in graph:
        sources = (value.producer() for value in inputs_of(node))
        if node not in work and any(source in work or source in waiting for source in sources):
            waiting.add(node)
    return waiting


def _upstream(graph: ir.Graph, nodes: set[ir.Node]) -> set[ir.Node]:
    """All that must run before some of `nodes` can."""
    needed: set[ir.Node] = set()
    for node in reversed(graph):
        if node in nodes or node in needed:
            needed.update(filter(None, (value.producer() for value in inputs_of(node))))
    return needed


def _is_literal(value: ir.Value) -> bool:
    array = constant_value(value)
    return array is not None and array.ndim == 0


def _short_name(value: ir.Value) -> str:
    is_named = value.is_graph_input() or value.is_graph_output()
    return str(value.name).replace("/", "_") if is_named else "values"
