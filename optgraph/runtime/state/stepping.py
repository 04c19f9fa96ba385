"""A `TrainState`'s step in parts, as `TrainState.stepping` gives it to users."""

from collections.abc import Mapping
from typing import Any, Self

from optgraph.base.errors import OptgraphError
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.bound import BoundState


class Stepping:
    """One step, whose tensors are updated as their gradients arrive."""

    def __init__(
        self, state: BoundState, lr: float | None, grad_scale: float, loss: float | None
    ) -> None:
        self._state = state
        #: What the step did, once it has finished.
        self.report: StepReport | None = None
        with state.lock:
            self._step = state.begin(lr, grad_scale, loss)

    def apply(self, grads: Mapping[str, Any]) -> None:
        """Update some parameters now.

        Args:
            grads: Their whole gradients, by name, which may be freed when this returns.
        """
        state = self._state
        with state.lock:
            self._require_open()
            found = state.find(grads)
            self._step.apply(found, state.torch_tensors.mark_written)

    def finish(self, *, stats: Mapping[str, Any] | None = None) -> StepReport:
        """End the step, as leaving its `with` block does.

        Args:
            stats: For each running state, an array or a list with one for each replica.
        """
        state = self._state
        with state.lock:
            self._require_open()
            given = {} if stats is None else state.statistics.check(stats)
            self.report = state.finish(self._step, given)
            return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state = self._state
        with state.lock:
            if state.open_step is not self._step:
                return
            if error is None:
                self.finish()
            elif self._step.stepped.any():
                error.add_note(f"optgraph: {state.describe_open_step()}")
            else:
                state.close_step()

    def _require_open(self) -> None:
        if self._state.open_step is not self._step:
            raise OptgraphError("this step has ended; begin the next with state.stepping()")
        self._state.torch_tensors.check()
