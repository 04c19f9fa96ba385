"""Takes steps on arrays that someone else keeps: a `TrainState`, or a framework's optimizer."""

from collections.abc import Mapping
from typing import Any, cast

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.format import contract
from optgraph.format.contract import HAS_GRAD, Hyper
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.backends.backend import Backend, Batch, Compiled
from optgraph.runtime.report import History, StepReport
from optgraph.runtime.state.gradients import Gradients, LocatedGradients
from optgraph.runtime.state.statistics import Statistics


class Stepper:
    def __init__(
        self, spec: Spec, arrays: dict[str, Array], device: Device, backend: Backend
    ) -> None:
        """`arrays` has the graph's state, options and reports, by their names there."""
        self.spec, self.arrays, self.device, self.backend = spec, arrays, device, backend
        self.gradients = Gradients(spec, arrays, device)
        self.statistics = Statistics(spec.running, arrays, device)
        self.history = History(spec.default_group)

    def checked_loss(self, loss: Any) -> Any:
        if loss is None:
            if self.spec.reads_loss:
                raise OptgraphError("the optimizer's rule reads the loss, so give step() loss=")
            return None
        if getattr(loss, "is_cuda", False) and loss.numel() == 1:
            return loss.detach().clone()  # to read it now would be to wait for the GPU
        try:
            return float(loss.detach() if hasattr(loss, "detach") else loss)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise OptgraphError(f"loss: expected a number, got {brief(loss)}") from None

    def run(
        self,
        found: LocatedGradients | None,
        scale: float,
        stats: Mapping[str, list[Array]],
        loss: Any,
        lr_factor: float = contract.FOLLOW_SCHEDULE,
    ) -> StepReport:
        """Takes only what has been checked. The caller holds back signals."""
        arrays = self.arrays
        try:
            addresses, widened, micro_batches = self.gradients.take(found)
            if self.spec.optimizer:
                arrays[HAS_GRAD][:] = addresses
                arrays[Hyper.LR_FACTOR][()] = lr_factor
                arrays[Hyper.GRAD_SCALE][()] = scale * micro_batches
            if Hyper.LOSS in arrays:
                arrays[Hyper.LOSS][()] = float(loss or 0)
            stacked = self.statistics.take(stats) if self.spec.running else {}
            pending = self.backend.step(Batch(addresses, widened, stacked))
        finally:
            self.gradients.clear()
        return (
            self.history.add_pending(pending, loss) if pending else self.history.add(arrays, loss)
        )

    def relocate(self, addresses: Mapping[str, int], spans: Array) -> None:
        """These tensors now lie elsewhere, laid out as before. `spans` covers all of the state.

        Their `arrays` then give only their layout, and must not be read.
        """
        cast(Compiled, self.backend).relocate(addresses)
        self.gradients.keep_out_of(spans)
