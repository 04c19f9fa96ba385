"""Gather the scalar work of a step into one function."""

import onnx_ir as ir

from optgraph_passes._analysis import (
    IsTensor,
    Tensors,
    closing_work,
    constant_value,
    downstream,
    inputs_of,
    is_op,
    upstream,
)
from optgraph_passes._rewriting import add_function, call, clone, name_like, substitute


class OutlineScalars(ir.passes.InPlacePass):
    """Standard operators that touch no tensor become one call of a function named `scalars`.

    The graph is then reductions, that call, and sweeps. Outside the function stay:

    1. a Concat of the results of reductions;
    2. constants that are vectors, or that a sweep takes.

    If a reduction depends on scalar work, that work becomes a call of its own, which comes first.
    So does what only reports on the tensors that were made, which comes last. It leaves the graph
    alone if the other scalar work is on both sides of two reductions in a row.
    """

    def __init__(self, is_tensor: IsTensor) -> None:
        self._is_tensor = is_tensor

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, tensors = model.graph, Tensors(model, self._is_tensor)
        work = [node for node in graph if _is_scalar_work(node, tensors)]
        late = closing_work(graph, tensors).intersection(work)
        members = set(work) - late
        between = downstream(graph, members) & upstream(graph, members)
        early = upstream(graph, between) & members
        if not work or not between.isdisjoint(upstream(graph, early)):
            return ir.passes.PassResult(model, False)
        for chosen in (early, members - early, late):
            if part := [node for node in work if node in chosen]:
                _outline(model, part)
        return ir.passes.PassResult(model, True)


def _outline(model: ir.Model, work: list[ir.Node]) -> None:
    """Replace these nodes with one call of a new function, and move their readers after it."""
    graph, members = model.graph, set(work)
    waiting = downstream(graph, members)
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


def _is_literal(value: ir.Value) -> bool:
    array = constant_value(value)
    return array is not None and array.ndim == 0


def _short_name(value: ir.Value) -> str:
    is_named = value.is_graph_input() or value.is_graph_output()
    return str(value.name).replace("/", "_") if is_named else "values"
