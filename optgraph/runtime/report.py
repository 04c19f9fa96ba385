"""What steps did. On a GPU that is fetched only when someone reads it."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsFloat, TypeAlias

from optgraph.base.dtypes import Array
from optgraph.runtime.backends.backend import PendingReports

# A float, a tensor on a GPU that has not been read yet, or None if a step was given no loss.
_Loss: TypeAlias = SupportsFloat | None


@dataclass(frozen=True)
class StepReport:
    """What a step did."""

    #: False if a gradient or a statistic was not finite and the step was skipped.
    applied: bool
    #: The global norm before clipping; None if neither a norm clip nor the skip needs it.
    grad_norm: float | None
    #: The rate of the group `default`; None without an optimizer.
    lr: float | None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Fetch a field of a report that `deferred` made."""
            if name not in self.__dataclass_fields__ or "_fetch" not in vars(self):
                raise AttributeError(name)
            return getattr(self._fetch(), name)

    def __reduce__(self) -> tuple[object, ...]:
        return StepReport, (self.applied, self.grad_norm, self.lr)


def deferred(fetch: Callable[[], StepReport]) -> StepReport:
    """A report that calls `fetch` only when one of its fields is read."""
    report = object.__new__(StepReport)
    vars(report)["_fetch"] = fetch
    return report


class History:
    """Makes each step's report, and keeps the loss and the rate of the last applied step."""

    def __init__(self, group: int, loss: _Loss = None, lr: float | None = None) -> None:
        """`group` is the index of the group whose rate is reported."""
        self._group, self._loss, self._lr = group, loss, lr
        self._waiting: collections.deque[tuple[PendingReports, _Loss]] = collections.deque()
        self._captured: tuple[PendingReports, _Loss] | None = None
        self._expected: tuple[Mapping[str, Array], _Loss] | None = None

    def expect(self, outputs: Mapping[str, Array], loss: _Loss) -> None:
        """Note a coming step. If an interrupt prevents `add`, its outputs tell whether it ran."""
        if self._expected:
            self.add(*self._expected)
        outputs["applied"][()] = False
        self._expected = outputs, loss

    def add(self, outputs: Mapping[str, Array], loss: _Loss) -> StepReport:
        """Enter a step whose outputs are on the host."""
        report = self._report(outputs)
        if report.applied:
            self._lr = report.lr
            if loss is not None:
                self._loss = loss
            self._expected = None
        return report

    def add_pending(self, outputs: PendingReports, loss: _Loss) -> StepReport:
        """Enter a step that a GPU may still be running, without waiting for it."""
        self._captured = (outputs, loss) if outputs.is_captured else None
        if not outputs.is_captured:
            self._waiting.append((outputs, loss))
        while self._waiting and self._waiting[0][0].is_ready:
            self._settle(*self._waiting.popleft())
        return deferred(lambda: self._report(outputs()))

    def last(self) -> tuple[float | None, float | None]:
        """The loss and the rate of the last applied step. This waits for a GPU."""
        if self._expected:
            self.add(*self._expected)
        while self._waiting:
            self._settle(*self._waiting.popleft())
        if self._captured:
            self._settle(*self._captured)
        return None if self._loss is None else float(self._loss), self._lr

    def _settle(self, outputs: PendingReports, loss: _Loss) -> None:
        self.add(outputs(), loss)

    def _report(self, outputs: Mapping[str, Array]) -> StepReport:
        return StepReport(
            bool(outputs["applied"]),
            float(outputs["grad_norm"]) if "grad_norm" in outputs else None,
            float(outputs["lr"][self._group]) if "lr" in outputs else None,
        )
