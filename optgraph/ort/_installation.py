"""Import onnxruntime-training, or say what to install."""

import importlib
import importlib.metadata
import importlib.util
import sys
import types

from optgraph.base.errors import OptgraphError

_INSTALL = "pip install onnxruntime-training-cpu==1.19.2"
_NEWEST_PYTHON = (3, 12)


def import_training(module: str) -> types.ModuleType:
    """Import a module of `onnxruntime.training`, such as "api"."""
    names = {str(found.name).replace("_", "-") for found in importlib.metadata.distributions()}
    packages = sorted(
        n for n in names if n in ("onnxruntime", "onnxruntime-gpu") or "onnxruntime-training" in n
    )
    if not any("training" in name for name in packages) and sys.version_info[:2] > _NEWEST_PYTHON:
        raise OptgraphError(
            f"onnxruntime-training has no wheels after Python 3.12; make an environment with 3.11 "
            f"or 3.12, and there: {_INSTALL}"
        )
    if not packages:
        raise OptgraphError(f"this needs onnxruntime-training: {_INSTALL}")
    if len(packages) > 1 or "training" not in packages[0]:
        raise OptgraphError(
            "this needs onnxruntime-training, in an environment with no other onnxruntime: "
            f"pip uninstall -y {' '.join(packages)} && {_INSTALL}"
        )
    if not importlib.util.find_spec("torch"):
        # This is the one part that imports torch, and the training API never uses it.
        unused = "onnxruntime.training.optim"
        sys.modules.setdefault(unused, types.ModuleType(unused))
    try:
        return importlib.import_module(f"onnxruntime.training.{module}")
    except ImportError as error:
        raise OptgraphError(
            f"onnxruntime-training is broken ({error}): {_INSTALL} --force-reinstall"
        ) from None
