"""optgraph in onnxruntime-training.

`CheckpointState` and `Module` are onnxruntime's own. Imported from here, they need no torch, and
a broken installation says what to install.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optgraph.ort._artifacts import make_artifacts
    from optgraph.ort._optimizer import Optimizer
    from optgraph.ort._training import CheckpointState, Module

__all__ = ["CheckpointState", "Module", "Optimizer", "make_artifacts"]
_HOMES = {
    "CheckpointState": "_training",
    "Module": "_training",
    "Optimizer": "_optimizer",
    "make_artifacts": "_artifacts",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'optgraph.ort' has no attribute {name!r}")
        return getattr(importlib.import_module(f"optgraph.ort.{_HOMES[name]}"), name)
