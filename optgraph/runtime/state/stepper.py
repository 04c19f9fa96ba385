"""Takes steps on arrays that someone else keeps: a `TrainState`, or a framework's optimizer.

The protocol decides what each call has to run. A `Stepper` has the back end run that.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat, cast

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, StepFailedError, brief
from optgraph.base.signals import uninterrupted, uninterrupted_if
from optgraph.format import contract
from optgraph.format.contract import Hyper
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.backends.backend import (
    Backend,
    Batch,
    Compiled,
    NumberOnDevice,
    Part,
    PendingReports,
)
from optgraph.runtime.report import History, StepReport
from optgraph.runtime.state.gradients import Gradients, LocatedGradients
from optgraph.runtime.state.protocol import StepProtocol
from optgraph.runtime.state.statistics import Statistics


class Stepper:
    """One state's step: its protocol, its inputs, and the back end that runs it."""

    def __init__(
        self,
        spec: Spec,
        arrays: dict[str, Array],
        device: Device,
        backends: Callable[[Spec], Backend],
    ) -> None:
        """`arrays` has the graph's state, options and reports, by their names there.

        `backends` makes a back end on those arrays: for `spec`, or for one with other tables.
        """
        self.spec, self.arrays, self.device, self._backends = spec, arrays, device, backends
        self.backend = backends(spec)
        # The addresses of the tensors that no longer lie where `arrays` says.
        self._moved: dict[str, int] = {}
        compiled = self.backend if isinstance(self.backend, Compiled) else None
        self.protocol = StepProtocol(spec, arrays, bool(compiled and compiled.has_reductions))
        self.gradients = Gradients(spec, arrays, compiled, self.protocol)
        self.statistics = Statistics(spec.running, arrays)
        self.history = History(spec)
        #: The hyperparameters that a host keeps on the GPU.
        self.numbers: Sequence[NumberOnDevice] = ()
        #: Why a step stopped part-way, until the state is loaded again.
        self.failure: str | None = None

    @property
    def is_evaluating(self) -> bool:
        """Whether the weights are those to evaluate, from which no step may be taken."""
        return self.protocol.native.is_evaluating

    @is_evaluating.setter
    def is_evaluating(self, value: bool) -> None:
        self.protocol.native.is_evaluating = value

    def refuse_after_failure(self) -> None:
        """Refuse to use a state in which a step has stopped part-way."""
        if self.failure:
            raise OptgraphError(f"an earlier step failed: {self.failure}")

    def find(self, grads: Mapping[str, Any], accumulating: bool = False) -> LocatedGradients:
        """Check the gradients and get ready for them, so that nothing fails after this."""
        found, sparse = self.gradients.locate(grads), self.gradients.sparse
        if found.rows or sparse.tables:
            tables = sparse.tables_for(found.rows, list(filter(found.is_dense, sparse.tables)))
            if tables != sparse.tables:
                # A tensor that has stepped must keep its kind until the step ends.
                self.protocol.refuse_stepped(found.for_protocol())
                self.step_by_rows(tables)
        self.gradients.make_room(found, accumulating)
        return found

    def step_by_rows(self, tables: frozenset[int]) -> None:
        """Have a back end in which the parameters with just these numbers take sparse gradients."""
        if tables == self.gradients.sparse.tables:
            return
        backend = self._backends(self.spec.with_sparse(tables))
        compiled = backend if isinstance(backend, Compiled) else None
        if compiled:
            compiled.relocate(self._moved)
        with uninterrupted():
            self.gradients.switch(tables, compiled)
            self.backend = backend

    def checked_loss(self, loss: Any) -> Any:
        """A user's loss as a float, as a tensor of our own if it is on a GPU, or as None."""
        if loss is None:
            return None
        if getattr(loss, "is_cuda", False) and loss.numel() == 1:
            return loss.detach().clone()  # To read it now would be to wait for the GPU.
        try:
            return float(loss.detach() if hasattr(loss, "detach") else loss)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise OptgraphError(f"loss: expected a number, got {brief(loss)}") from None

    def loss_for_rule(self, loss: SupportsFloat | None) -> float | None:
        """The graph's input `loss`. None if the graph has no such input, or no loss was given."""
        if Hyper.LOSS not in self.arrays:
            return None
        if any(number.name == Hyper.LOSS for number in self.numbers):
            return 0.0  # The GPU overwrites it.
        return None if loss is None else float(loss)

    def run(
        self,
        found: LocatedGradients | None,
        scale: float,
        stats: Mapping[str, list[Array]],
        loss: SupportsFloat | None,
        mark_written: Callable[[], None],
        lr_factor: float = contract.FOLLOW_SCHEDULE,
    ) -> StepReport:
        """Take a whole step. An interrupt finds it done or not begun.

        Args:
            found: The last micro-batch, or None if the sums hold them all.
            scale: What the loss was multiplied by.
            stats: What `Statistics.check` gave.
            loss: What `checked_loss` gave.
            mark_written: Called if the step may have changed the tensors.
            lr_factor: In the place of the schedule's factor.
        """
        with self._all_or_nothing(found):
            addresses = None if found is None else found.for_protocol()
            self.protocol.whole_step(addresses, scale, lr_factor, self.loss_for_rule(loss))
            return self.run_last_work(found, None, stats, loss, mark_written)

    def run_early_work(self, found: LocatedGradients, part: Part) -> None:
        """Run the part that the protocol's `apply` chose."""
        self._run_batch(self._batch(found, part, {}))

    def run_last_work(
        self,
        found: LocatedGradients | None,
        part: Part | None,
        stats: Mapping[str, list[Array]],
        loss: SupportsFloat | None,
        mark_written: Callable[[], None],
    ) -> StepReport:
        """Run what the protocol's `finish` chose: this part, or with None the whole step."""
        try:
            stacked = self.statistics.take(stats) if self.spec.running else {}
            report = self._run_and_report(self._batch(found, part, stacked), loss)
            # To read a GPU's report would be to wait for it.
            if self.device is not CPU or report.applied:
                mark_written()
            return report
        except BaseException:
            mark_written()
            raise

    def relocate(self, addresses: Mapping[str, int], spans: Array) -> None:
        """Follow tensors that now lie elsewhere, laid out as before. `spans` covers the state.

        Their `arrays` then give only their layout, and must not be read.
        """
        cast(Compiled, self.backend).relocate(addresses)
        self._moved |= addresses
        self.gradients.keep_out_of(spans)

    def _all_or_nothing(self, found: LocatedGradients | None) -> AbstractContextManager[None]:
        """Hold signals back, unless the step is one native call and uses up nothing in Python."""
        return uninterrupted_if(
            self.protocol.native.micro_batches
            or (found and found.has_additions)
            or self.statistics.queued()
            or not self.backend.is_one_call
        )

    def _batch(
        self, found: LocatedGradients | None, part: Part | None, stats: Mapping[str, Array]
    ) -> Batch:
        """Make the protocol's additions to the sums, and describe the rest of its work."""
        protocol = self.protocol
        if found and protocol.native.has_additions:
            self.gradients.add_to_sums(found)
        addends = protocol.addends if protocol.native.has_addends else None
        return Batch(protocol.addresses, protocol.is_widened, stats, addends, part, self.numbers)

    def _run_batch(self, batch: Batch) -> PendingReports | None:
        self.refuse_after_failure()
        try:
            return self.backend.step(batch)
        except StepFailedError as error:
            self.failure = str(error)
            raise

    def _run_and_report(self, batch: Batch, loss: SupportsFloat | None) -> StepReport:
        if self.backend.is_one_call:
            self.history.expect(self.arrays, loss)
        pending = self._run_batch(batch)
        if pending is None:
            return self.history.add(self.arrays, loss)
        if pending.is_captured:  # The CUDA graph uses our buffers too.
            cast(CudaDevice, self.device).context.captured.append(self)
        return self.history.add_pending(pending, loss)
