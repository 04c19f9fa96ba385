"""Compile a model's optimizer step to standard ONNX and to fused native kernels.

The public interface is the names below, and those of `custom`, `torch`, `ort` and `testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from optgraph.base.errors import OptgraphError, OptgraphWarning

if TYPE_CHECKING:
    from optgraph.api.ema import EMA
    from optgraph.api.loading import compile, load
    from optgraph.api.program import Program
    from optgraph.runtime.arrays.rows import Rows
    from optgraph.runtime.averages.running_state import RunningState
    from optgraph.runtime.report import StepReport
    from optgraph.runtime.state.train_state import TrainState

__version__ = "0.2.0"
__all__ = [
    "EMA",
    "OptgraphError",
    "OptgraphWarning",
    "Program",
    "Rows",
    "RunningState",
    "StepReport",
    "TrainState",
    "compile",
    "load",
]

# Imported on first use: ONNX and TVM take seconds, which `optgraph --help` must not.
_HOMES = {
    "compile": "api.loading",
    "load": "api.loading",
    "EMA": "api.ema",
    "Program": "api.program",
    "Rows": "runtime.arrays.rows",
    "RunningState": "runtime.averages.running_state",
    "StepReport": "runtime.report",
    "TrainState": "runtime.state.train_state",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'optgraph' has no attribute {name!r}")
        return getattr(importlib.import_module(f"optgraph.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
