"""Remove what no output depends on."""

import onnx_ir as ir
from onnx_ir.passes import common

from optgraph_passes._analysis import bodies, inputs_of, is_op


class EliminateDeadCode(ir.passes.InPlacePass):
    """Remove:

    1. copies, except one that gives an output its own name;
    2. nodes and functions that nothing uses;
    3. arguments that a function does not read, and then the nodes that only they needed.

    It leaves the inputs of the graph alone, read or not: they are its interface.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = _bypass_copies(model) | _remove_unused(model)
        while _drop_unread_arguments(model):
            _remove_unused(model)
            modified = True
        return ir.passes.PassResult(model, modified)


def _bypass_copies(model: ir.Model) -> bool:
    """Make the readers of each Identity read its input. Returns whether there were any."""
    modified = False
    for graph in bodies(model):
        for node in graph:
            if is_op(node, "Identity"):
                for user, position in node.outputs[0].uses():
                    user.replace_input_with(position, inputs_of(node)[0])
                    modified = True
    return modified


def _remove_unused(model: ir.Model) -> bool:
    modified = False
    for graph in bodies(model):
        live: set[ir.Value | None] = set(graph.outputs)
        dead = []
        for node in reversed(graph):
            if live.isdisjoint(node.outputs):
                dead.append(node)
            else:
                live.update(node.inputs)
        graph.remove(dead, safe=True)
        modified |= bool(dead)
    remove_functions = common.RemoveUnusedFunctionsPass()  # type: ignore[no-untyped-call]
    return remove_functions(model).modified or modified


def _drop_unread_arguments(model: ir.Model) -> bool:
    kept: dict[ir.OperatorIdentifier, list[int]] = {}
    for identifier, function in model.functions.items():
        read = [position for position, formal in enumerate(function.inputs) if formal.uses()]
        if len(read) < len(function.inputs):
            kept[identifier] = read
            for formal in [formal for formal in function.inputs if not formal.uses()]:
                function.inputs.remove(formal)
    if not kept:
        return False
    for graph in bodies(model):
        for node in graph:
            positions = kept.get(node.op_identifier())
            if positions is not None:
                for new, argument in enumerate([node.inputs[old] for old in positions]):
                    node.replace_input_with(new, argument)
                node.resize_inputs(len(positions))
    return True
