"""The order in which the passes run."""

from collections.abc import Collection

import onnx_ir as ir

from optgraph_passes._analysis import IsTensor, is_op
from optgraph_passes.common_subexpressions import EliminateCommonSubexpressions
from optgraph_passes.constant_folding import FoldConstants
from optgraph_passes.dead_code import EliminateDeadCode
from optgraph_passes.fusion import FuseTensorWork
from optgraph_passes.grouping import GroupByKernel
from optgraph_passes.hoisting import HoistScalars
from optgraph_passes.outlining import OutlineScalars


def step_pipeline(
    is_tensor: IsTensor, primitives: Collection[str] = (), whole_vectors: bool = False
) -> ir.passes.Sequential:
    """All the passes, in order.

    Args:
        is_tensor: Says, by name, which inputs of the graph are tensors of the model.
        primitives: The names of the element-wise functions that are to stay calls.
        whole_vectors: As for `HoistScalars`.
    """
    return ir.passes.Sequential(
        FuseTensorWork(is_tensor, primitives),
        HoistScalars(is_tensor, whole_vectors),
        FoldConstants(),
        EliminateDeadCode(),
        EliminateCommonSubexpressions(),
        GroupByKernel(),
        OutlineScalars(is_tensor),
        EliminateDeadCode(),
        _ConstantsToInitializers(),
    )


class _ConstantsToInitializers(ir.passes.InPlacePass):
    """Leaves the main graph with nothing but the work, which is how viewers show it best."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        constants = [
            node
            for node in graph
            if is_op(node, "Constant")
            and "value" in node.attributes
            and not node.outputs[0].is_graph_output()
        ]
        for number, node in enumerate(constants):
            name = f"constant_{number}"
            tensor = ir.tensor(node.attributes["value"].as_tensor().numpy(), name=name)
            value = ir.Value(name=name, const_value=tensor)
            graph.register_initializer(value)
            node.outputs[0].replace_all_uses_with(value)
        graph.remove(constants, safe=True)
        return ir.passes.PassResult(model, bool(constants))
