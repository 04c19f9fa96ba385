"""What some tests need beyond Python, make and a C++ compiler: `@pytest.mark.needs("rustc")`.

A test is skipped where something that it needs is missing. With OPTGRAPH_TEST_EVERYTHING set, as
in `.ci/run`, it fails instead.
"""

import functools
import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.emulate import sanitizer_libraries

ROOT = Path(__file__).parent.parent
# The Python of the environment that has onnxruntime-training, which is onnxruntime 1.19.2.
TRAINING_PYTHON = Path(
    os.environ.get("OPTGRAPH_ORT_1_19_PYTHON", ROOT / ".venv-training/bin/python")
)


def _has_nvrtc():
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return False
    return True


def _has_training_environment():
    code = "import importlib.metadata as x; x.version('onnxruntime-training-cpu')"
    command = [TRAINING_PYTHON, "-c", code]
    return TRAINING_PYTHON.exists() and not subprocess.run(command, capture_output=True).returncode


def timm_folder():
    """timm's source, which the Makefile installs without its dependencies, or None."""
    places = [str(Path(sys.prefix, "no-deps")), *sys.path]
    found = importlib.machinery.PathFinder.find_spec("timm", places)
    return found and Path(found.origin).parent


_PROBES = {
    "timm": timm_folder,
    "NVRTC": _has_nvrtc,
    "onnxruntime-training": _has_training_environment,
    "gcc's sanitizers": sanitizer_libraries,
}


@functools.cache
def is_installed(name):
    """Any name that has no probe of its own is a program's."""
    return bool(_PROBES[name]() if name in _PROBES else shutil.which(name))


def require(*names):
    missing = " and ".join(name for name in names if not is_installed(name))
    if missing and os.environ.get("OPTGRAPH_TEST_EVERYTHING"):
        pytest.fail(f"needs {missing}, and OPTGRAPH_TEST_EVERYTHING forbids a skip", pytrace=False)
    if missing:
        pytest.skip(f"needs {missing}, which this machine lacks")
