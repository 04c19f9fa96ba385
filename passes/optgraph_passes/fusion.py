"""Fuse all the element-wise work on one tensor into one function call."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeAlias

import onnx_ir as ir

from optgraph_passes._analysis import IsTensor, Tensors, closing_work, inputs_of, is_op, wiring
from optgraph_passes._rewriting import add_function, call, clone, name_like, substitute

_Functions: TypeAlias = Mapping[ir.OperatorIdentifier, ir.Function]


class FuseTensorWork(ir.passes.InPlacePass):
    """Nodes that make tensors and share a tensor become one call of a flat function.

    So a parameter's rule, its average and their write-back read and write each element once.
    Clusters that are wired alike share the function. A reduction of what a cluster makes joins it
    if no tensor depends on the result, which the call then gives too. It leaves alone:

    1. other reductions, which make no tensor;
    2. a cluster that feeds one of those, which may in turn feed the cluster;
    3. a cluster that is one call of a flat function already, or a mere copy.

    A function that is among `primitives` counts as an operator: its calls are not inlined.
    """

    def __init__(self, is_tensor: IsTensor, primitives: Collection[str] = ()) -> None:
        self._is_tensor, self._primitives = is_tensor, primitives

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, tensors = model.graph, Tensors(model, self._is_tensor)
        inlined_functions = {
            key: f for key, f in model.functions.items() if f.name not in self._primitives
        }
        functions: dict[Hashable, ir.Function] = {}
        successors: dict[ir.Value, ir.Value] = {}
        fused: list[ir.Node] = []
        closing = closing_work(graph, tensors)
        for cluster in _clusters(graph, tensors, closing):
            made = dict.fromkeys(value for node in cluster for value in node.outputs)
            members = set(cluster)
            sums = {value for node in members & closing for value in node.outputs}
            escapes = any(use.node not in members for x in made.keys() - sums for use in x.uses())
            if escapes or _is_fused(inlined_functions, cluster):
                continue
            read = dict.fromkeys(v for node in cluster for v in inputs_of(node) if v not in made)
            # Row numbers, axes and the constants of primitives are part of the work, not arguments.
            literals = [
                producer
                for node in cluster
                for value in inputs_of(node)[1:]
                if is_op(node, "Gather", "Unsqueeze") or node.op_type in self._primitives
                if (producer := value.producer()) and is_op(producer, "Constant")
            ]
            inlined = {node.outputs[0] for node in literals}
            arguments = sorted(
                (v for v in read if v not in inlined), key=lambda value: value not in tensors
            )
            work = [*dict.fromkeys(literals), *cluster]
            results = [value for value in made if value.is_graph_output() or value in sums]

            numbers: dict[ir.Value | None, int] = {v: n for n, v in enumerate(arguments)}
            key = (
                wiring(work, numbers),
                tuple(numbers[value] for value in results),
                # One function, one kernel: a kernel has its operands' types compiled in.
                tuple(value.dtype for value in arguments if value in tensors),
            )
            if key not in functions:
                functions[key] = _flatten(
                    model, inlined_functions, work, arguments, results, tensors
                )
            node = call(functions[key], arguments)
            graph.insert_after(cluster[-1], node)
            successors.update(zip(results, node.outputs, strict=True))
            fused += cluster
        substitute(graph, successors)
        graph.remove(fused, safe=True)
        return ir.passes.PassResult(model, bool(fused))


def _clusters(graph: ir.Graph, tensors: Tensors, closing: set[ir.Node]) -> list[list[ir.Node]]:
    """The nodes that make tensors, and the `closing` ones that read them.

    They come in groups that are connected through tensors.
    """
    workers = [
        node
        for node in graph
        if any(value in tensors for value in (node.inputs if node in closing else node.outputs))
    ]
    leader = {node: node for node in workers}

    def find(node: ir.Node) -> ir.Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    first_to_touch: dict[ir.Value | None, ir.Node] = {}
    for node in workers:
        for value in (*node.inputs, *node.outputs):
            if value in tensors:
                leader[find(node)] = find(first_to_touch.setdefault(value, node))
    clusters: dict[ir.Node, list[ir.Node]] = {}
    for node in workers:
        clusters.setdefault(find(node), []).append(node)
    return list(clusters.values())


def _is_fused(functions: _Functions, cluster: list[ir.Node]) -> bool:
    """Whether a cluster is already one call of a function that calls no other, or a copy."""
    if len(cluster) > 1:
        return False
    function = functions.get(cluster[0].op_identifier())
    if function is None:
        return is_op(cluster[0], "Identity")
    return not any(node.op_identifier() in functions for node in function)


def _flatten(
    model: ir.Model,
    functions: _Functions,
    cluster: list[ir.Node],
    arguments: list[ir.Value],
    results: list[ir.Value],
    tensors: Tensors,
) -> ir.Function:
    """Add a function that does a cluster's work, with the calls of `functions` inlined."""
    copies = {argument: ir.Value() for argument in arguments}
    formals = list(copies.values())
    nodes = [copy for node in cluster for copy in _inline(functions, node, copies)]
    outputs = [copies[value] for value in results]

    # Tensors are named for their slot, scalars as the first rule that takes them names them.
    hints = {value: (value.name or "").partition("/")[0] for value in (*arguments, *results)}
    hints |= {value: "sum" for value in results if not value.is_graph_output()}
    callees = [(node, model.functions.get(node.op_identifier())) for node in cluster]
    for node, callee in reversed(callees):
        if callee is None:
            continue
        for value, formal in zip(inputs_of(node), callee.inputs, strict=False):
            if value not in tensors:
                hints[value] = formal.name or "scalar"
    name_like([*formals, *outputs], [hints[value] for value in (*arguments, *results)])
    function = add_function(model, "sweep", formals, outputs, nodes)
    function.doc_string = ", ".join(dict.fromkeys(callee.name for _, callee in callees if callee))
    return function


def _inline(
    functions: _Functions, node: ir.Node, copies: dict[ir.Value, ir.Value]
) -> Iterator[ir.Node]:
    """Copies of a node, or of its function's nodes if it calls one of `functions`."""
    function = functions.get(node.op_identifier())
    if function is None:
        yield clone(node, copies)
        return
    inner = {f: copies[value] for f, value in zip(function.inputs, inputs_of(node), strict=True)}
    for body_node in function:
        yield from _inline(functions, body_node, inner)
    copies.update(zip(node.outputs, (inner[value] for value in function.outputs), strict=True))
