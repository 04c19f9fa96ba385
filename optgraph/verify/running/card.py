"""This machine's GPU, as one more back end to check."""

import ctypes
import importlib.util
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optgraph.api.command_device import import_gpu_library
from optgraph.api.step import CompiledStep
from optgraph.base.cuda_extra import install_advice
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.system import system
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
_LACKS_LIBRARY = "The GPU's 16-bit products were not checked, since they need torch or CuPy."
_LACKS_ROUTINES = "This machine's GPU was not checked, since decompositions need torch or CuPy."
_FROM_ZERO = Scenario("a step from zero weights", 0.1, restart=True, weights=0, staggered=True)


class Card:
    """The checks of a step on the first GPU. They are empty where there is none to use.

    The machine is examined once, when this is made, so that all parts of a check agree on it.
    """

    def __init__(self) -> None:
        self._is_present = has_card()
        self._is_usable = self._is_present and _has_bindings()

    def runners(self, name: str, step: CompiledStep, spec: Spec) -> dict[str, Runner]:
        """A runner of the step's kernels under `name`, for the shapes in `spec`.

        Its products are exact, since 16 bits would hide a small fault in the work around them.
        """
        if not self._is_usable or _lacks_routines(step):
            return {}
        resized = CompiledStep(replace(step.artifact, spec=spec))
        return {name: _runner(resized.with_exact_products())}

    def narrow_product_errors(
        self, step: CompiledStep, spec: Spec, interface: Interface, seed: int
    ) -> tuple[LargestError, ...]:
        """The largest error of one more step, whose matrix products are in 16 bits.

        The weights start at 0, so that they end as the update itself.
        """
        if not (self._is_usable and spec.has_narrow_products and import_gpu_library()):
            return ()
        feeds = Run(interface, seed, {}).feeds(_FROM_ZERO)
        expected = reference_runner(spec)(feeds)
        actual = _runner(CompiledStep(replace(step.artifact, spec=spec)))(feeds)
        names = [NEXT + Role.PARAM.of(p.name) for p in spec.parameters if p.narrow_products]
        errors = {name: _error_in_norm(actual[name], expected[name]) for name in names}
        worst = max(names, key=lambda name: errors[name])
        place = worst, _FROM_ZERO.name
        return (LargestError("cuda", "update", "16bit", errors[worst], NARROW_PRODUCTS, *place),)

    def notes(self, step: CompiledStep) -> list[str]:
        """Sentences on what could not be checked, although the machine has a GPU."""
        if not self._is_present:
            return []
        if not self._is_usable:
            return [f"This machine's GPU was not checked, since that needs {install_advice()}"]
        if _lacks_routines(step):
            return [_LACKS_ROUTINES]
        if step.spec.has_narrow_products and not import_gpu_library():
            return [_LACKS_LIBRARY]
        return []


def _lacks_routines(step: CompiledStep) -> bool:
    """Whether the step has library stages, and no library could run them on a GPU."""
    return bool(step.plan().routines) and not import_gpu_library()


def _error_in_norm(actual: Array, expected: Array) -> float:
    """The norm of the difference, relative to that of `expected`. A NaN counts as infinite."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    difference = np.linalg.norm(actual - expected)
    if difference == 0:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(difference / np.linalg.norm(expected), nan=np.inf))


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
    """Whether the machine may have a GPU. A driver that fails for another reason counts.

    It asks the driver itself, since the Python bindings may be missing.
    """
    try:
        driver = ctypes.CDLL(system.CUDA_DRIVER)
    except OSError:
        return False
    return driver.cuInit(0) not in (_STUB, _NO_DEVICE)


def _has_bindings() -> bool:
    try:
        return importlib.util.find_spec("cuda.bindings") is not None
    except ModuleNotFoundError:
        return False
