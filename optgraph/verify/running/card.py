"""This machine's GPU as one more back end to check."""

import ctypes
import importlib.util
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optgraph.api.command_device import import_gpu_library
from optgraph.api.step import CompiledStep
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import NEXT, Role
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import find_device
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.running.backends import LargestError, backend_runner, reference_runner
from optgraph.verify.running.execution import Runner
from optgraph.verify.running.scenarios import Run, Scenario
from optgraph.verify.tolerances import NARROW_PRODUCTS

# What the driver answers if it is only the toolkit's stub, and if it sees no device.
_STUB, _NO_DEVICE = 34, 100
_LACKS_EXTRA = (
    "This machine's GPU was not checked, since that needs optgraph's `cuda` or `cuda12` extra."
)
_LACKS_LIBRARY = "The GPU's 16-bit products were not checked, since they need torch or CuPy."
_FROM_ZERO = Scenario("a step from zero weights", 0.1, restart=True, weights=0, staggered=True)


def card_runners(name: str, step: CompiledStep, spec: Spec) -> dict[str, Runner]:
    """The step's kernels on the first GPU, for the shapes in `spec`. Empty if there is no GPU.

    Its products are exact, since 16 bits would hide a small fault in the work around them.
    """
    if not (has_card() and _has_bindings()):
        return {}
    return {name: _runner(CompiledStep(replace(step.artifact, spec=spec)).with_exact_products())}


def narrow_product_errors(
    step: CompiledStep, spec: Spec, interface: Interface, seed: int
) -> tuple[LargestError, ...]:
    """One more step with 16-bit products. Its weights start at 0, so they end as its update."""
    if not (spec.has_narrow_products and has_card() and _has_bindings() and import_gpu_library()):
        return ()
    feeds = Run(interface, seed, {}).feeds(_FROM_ZERO)
    expected = reference_runner(spec)(feeds)
    actual = _runner(CompiledStep(replace(step.artifact, spec=spec)))(feeds)

    def error_in(name: str) -> LargestError:
        found, wanted = (x[name].astype(np.float64) for x in (actual, expected))
        difference = float(np.linalg.norm(found - wanted))
        with np.errstate(all="ignore"):
            error = difference and np.nan_to_num(difference / np.linalg.norm(wanted), nan=np.inf)
        place = name, _FROM_ZERO.name
        return LargestError("cuda", "update", "16bit", float(error), NARROW_PRODUCTS, *place)

    names = (NEXT + Role.PARAM.of(p.name) for p in spec.parameters if p.narrow_products)
    return (max(map(error_in, names), key=lambda x: x.error),)


def card_notes(spec: Spec) -> list[str]:
    if not has_card():
        return []
    if not _has_bindings():
        return [_LACKS_EXTRA]
    return [_LACKS_LIBRARY] if spec.has_narrow_products and not import_gpu_library() else []


def _runner(step: CompiledStep) -> Runner:
    def run(feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        try:
            device = find_device("cuda")
            return backend_runner(step.spec, step.native_backend(device), 1, device)(feeds)
        except OptgraphError as error:
            raise OptgraphError(
                f"could not check this machine's GPU: {error}. To leave it out, set "
                "CUDA_VISIBLE_DEVICES to nothing"
            ) from error

    return run


def has_card() -> bool:
    """Asks the driver itself, since the bindings may be missing. One that fails may have a card."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) not in (_STUB, _NO_DEVICE)


def _has_bindings() -> bool:
    try:
        return importlib.util.find_spec("cuda.bindings") is not None
    except ModuleNotFoundError:
        return False
