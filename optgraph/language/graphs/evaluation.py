"""ONNX's own evaluator, with NumPy in the place of the functions of linear algebra.

Their bodies are loops that would take seconds for a matrix of a few hundred rows.
"""

from collections.abc import Container

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from optgraph.base.dtypes import Array
from optgraph.base.linear_algebra import ROUTINES
from optgraph.format.contract import DOMAIN
from optgraph.language.graphs import functions
from optgraph.language.linear_algebra import FUNCTIONS, IDENTITY


def evaluator(model: onnx.ModelProto, replaced: Container[str] = FUNCTIONS) -> ReferenceEvaluator:
    """An evaluator of the model. Of its unedited functions, NumPy computes those in `replaced`."""
    names = [name for name in functions.defined_in(model) if name in replaced]
    if not names:
        return ReferenceEvaluator(model)
    # The evaluator offers new operators only to the main graph.
    flat = functions.inlined(model)
    others = [function for function in flat.functions if function.name not in names]
    del flat.functions[:]
    flat.functions.extend(others)
    return ReferenceEvaluator(flat, new_ops=list(map(_operator, names)))


def _operator(name: str) -> type[OpRun]:
    """The operator for one of `FUNCTIONS`. It computes in the dtype that it is given."""
    routine, _ = FUNCTIONS[name]

    def run(self: OpRun, x: Array, *others: Array) -> tuple[Array, ...]:
        if routine == IDENTITY:
            return (np.broadcast_to(np.eye(*x.shape[-2:], dtype=x.dtype), x.shape),)
        return ROUTINES[routine].function(np, x, *others)

    return type(name, (OpRun,), {"op_domain": DOMAIN, "_run": run})
