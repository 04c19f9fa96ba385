"""Edits that several passes make to a graph.

`Graph.remove` takes time in proportion to the graph's outputs on every call. So passes collect
nodes and remove them together, and onnx-ir's own passes that do not are of no use at our sizes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

DOMAIN = "ai.optgraph"


def constant_node(value: npt.ArrayLike) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.asarray(value))})


def clone(node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    """A copy of `node` that reads the copies of its inputs. Its outputs join `copies`."""
    copy = ir.Node(
        node.domain,
        node.op_type,
        [None if value is None else copies[value] for value in node.inputs],
        list(node.attributes.values()),
        num_outputs=len(node.outputs),
    )
    copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copy


def fresh_name(wanted: str, taken: Collection[str | None]) -> str:
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def name_like(formals: Iterable[ir.Value], wanted: Iterable[str]) -> None:
    """Give each value its wanted name, with a number added where that is taken."""
    taken: set[str] = set()
    for formal, name in zip(formals, wanted, strict=True):
        formal.name = fresh_name(name, taken)
        taken.add(formal.name)


def add_function(
    model: ir.Model,
    name: str,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
) -> ir.Function:
    """Add a function to the model, under `name` or a numbered form of it."""
    name = fresh_name(name, {function.name for function in model.functions.values()})
    opsets = {"": model.opset_imports[""]}
    opsets |= {node.domain: model.opset_imports[node.domain] for node in nodes}
    body = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets, name=name)
    function = ir.Function(DOMAIN, name, graph=body, attributes=[])
    model.functions[function.identifier()] = function
    model.opset_imports.setdefault(DOMAIN, 1)
    return function


def call(function: ir.Function, arguments: Sequence[ir.Value]) -> ir.Node:
    return ir.Node(function.domain, function.name, arguments, num_outputs=len(function.outputs))


def substitute(graph: ir.Graph, successors: Mapping[ir.Value, ir.Value]) -> None:
    """Put new values in the place of old ones, with their names and types, in one pass."""
    for old, new in successors.items():
        new.name, new.type, new.shape = old.name, old.type, old.shape
        for user, position in old.uses():
            user.replace_input_with(position, new)
    for position, value in enumerate(graph.outputs):
        if value in successors:
            graph.outputs[position] = successors[value]
