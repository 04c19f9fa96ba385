"""A schedule's factor as a number, for code that needs it outside a step."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.rules.schedule import schedule_factor


def factor_after(kind: str | None, done: int, hyper: Mapping[str, float]) -> float:
    """The schedule's factor on the rate after `done` applied steps.

    It runs the schedule's own graph, so that it gives what the next step would use.
    """
    if kind is None:
        return 1.0
    feeds = {key: np.array(value, np.float64) for key, value in hyper.items()}
    (factor,) = _evaluator(kind, tuple(feeds)).run(None, feeds | {"done": np.array(done, np.int64)})
    return float(factor)


@functools.cache
def _evaluator(kind: str, keys: tuple[str, ...]) -> ReferenceEvaluator:
    builder = Builder()
    hyper = {key: builder.input(key, "float64", ()) for key in keys}
    builder.output("factor", schedule_factor(kind, builder.input("done", "int64", ()), hyper), ())
    return ReferenceEvaluator(ir.to_proto(builder.model({})))
