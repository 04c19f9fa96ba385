"""Find the device for one of our commands, where no user's program has imported torch or CuPy."""

import importlib
import importlib.util

from optgraph.api.step import CompiledStep
from optgraph.runtime.arrays.cuda_frameworks import CUPY, TORCH, likeliest
from optgraph.runtime.arrays.devices import CPU, Device, find_device


def device_for_command(wanted: str, step: CompiledStep) -> Device:
    """The device named `wanted`. If the step needs torch or CuPy, one is imported."""
    is_gpu = find_device(wanted) is not CPU
    if is_gpu and (step.spec.has_narrow_products or step.plan().routines):
        import_gpu_library()
    return find_device(wanted)


def import_gpu_library() -> str:
    """Import torch, or else CuPy, until one can use a GPU. Returns its name, or else ""."""
    for name in (TORCH, CUPY):
        if not likeliest() and importlib.util.find_spec(name):
            importlib.import_module(name)
    return likeliest()
