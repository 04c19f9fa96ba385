"""Give tensors that need the same per-element work the same kernel."""

from collections.abc import Hashable

import onnx_ir as ir

from optgraph_passes._analysis import wiring


class GroupByKernel(ir.passes.InPlacePass):
    """Make a function's name identify a kernel.

    1. Calls of functions that differ only in names call the first of them instead.
    2. Calls that nothing reads move to the end of the graph, those of one function together.

    It leaves apart calls whose tensors differ in type.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        meanings = {key: _meaning(function) for key, function in model.functions.items()}
        kernels: dict[Hashable, list[ir.Node]] = {}
        for node in graph:
            if node.op_identifier() in meanings:
                types = tuple(value.dtype for value in node.inputs if value and value.dtype)
                kernels.setdefault((meanings[node.op_identifier()], types), []).append(node)

        before = [(node, node.op_type) for node in graph]
        for calls in kernels.values():
            for node in calls:
                node.domain, node.op_type, node.overload = calls[0].op_identifier()
            last = [node for node in calls if not any(value.uses() for value in node.outputs)]
            graph.remove(last)
            graph.extend(last)
        return ir.passes.PassResult(model, before != [(node, node.op_type) for node in graph])


def _meaning(function: ir.Function) -> str:
    """A key that is equal for functions that differ only in their names."""
    numbers: dict[ir.Value | None, int] = {v: n for n, v in enumerate(function.inputs)}
    body = wiring(function, numbers)
    # As text, which remembers its hash: it is looked up once for each call.
    return repr((len(function.inputs), body, [numbers[value] for value in function.outputs]))
