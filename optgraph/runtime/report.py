"""What steps did. On a GPU that is fetched only when someone reads it."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat, TypeAlias

from optgraph.base.dtypes import Array
from optgraph.base.names import Named
from optgraph.format.contract import NO_NORM, Norms
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import PendingReports

# A float, a tensor on a GPU that has not been read yet, or None if a step was given no loss.
_Loss: TypeAlias = SupportsFloat | None
# The attribute under which a report has its `_ByTensor`. It is no field, and so is not compared.
_TENSORS = "_tensors"


class TensorNorms(NamedTuple):
    """The L2 norms of a tensor that has stepped."""

    #: Of its gradient, without the loss scale and before the clip.
    grad: float
    #: Of its change, weight decay included.
    update: float
    #: Of its new value.
    param: float


class _ByTensor:
    """A step's reports of each tensor. They become Python's numbers when they are first read."""

    def __init__(self, names: Sequence[str], outputs: Mapping[str, Array]) -> None:
        keys = Norms.GRAD, Norms.UPDATE, Norms.PARAM, Norms.ARE_FINITE
        self._names, self._columns = names, [outputs[key][: len(names)].copy() for key in keys]

    @functools.cached_property
    def _rows(self) -> dict[str, tuple[TensorNorms, bool]]:
        """For each tensor with a gradient: its norms, and whether that gradient is finite."""
        rows = zip(self._names, *(column.tolist() for column in self._columns), strict=True)
        return {
            name: (TensorNorms(grad, update, param), is_finite)
            for name, grad, update, param, is_finite in rows
            if grad != NO_NORM
        }

    @functools.cached_property
    def norms(self) -> Mapping[str, TensorNorms]:
        stepped = {name: x for name, (x, _) in self._rows.items() if x.param != NO_NORM}
        return Named("tensor that stepped named", stepped)

    @property
    def skipped(self) -> dict[str, float]:
        grads = {name: x.grad for name, (x, _) in self._rows.items() if x.param == NO_NORM}
        order = sorted(
            grads, key=lambda name: -math.inf if math.isnan(grads[name]) else -grads[name]
        )
        return {name: grads[name] for name in order}

    @property
    def nonfinite(self) -> list[str]:
        return [name for name, (_, is_finite) in self._rows.items() if not is_finite]


@dataclass(frozen=True)
class StepReport:
    """What a step did. All that is about single tensors needs `norms: true`, and is else None."""

    #: False if the step was skipped, for a spike or for a value that was not finite.
    applied: bool
    #: The global norm before clipping; None unless a clip, a skip or `norms` needs it.
    grad_norm: float | None
    #: The rate of the group `default`; None without an optimizer.
    lr: float | None

    @property
    def norms(self) -> Mapping[str, TensorNorms] | None:
        """The norms `grad`, `update` and `param` of each tensor that stepped, by its name."""
        tensors = _tensors_of(self)
        return tensors.norms if tensors else None

    @property
    def skipped(self) -> dict[str, float] | None:
        """The norm of each gradient that took no step, by its tensor's name, the worst first."""
        tensors = _tensors_of(self)
        return tensors.skipped if tensors else None

    @property
    def nonfinite(self) -> list[str] | None:
        """The names of the tensors whose gradients held an infinity or a NaN."""
        tensors = _tensors_of(self)
        return tensors.nonfinite if tensors else None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Fetch a field of a report that `deferred` made."""
            if name not in self.__dataclass_fields__ or "_fetch" not in vars(self):
                raise AttributeError(name)
            return getattr(self._fetch(), name)

    def __reduce__(self) -> tuple[object, ...]:
        fields, tensors = (self.applied, self.grad_norm, self.lr), _tensors_of(self)
        return (StepReport, fields, {_TENSORS: tensors}) if tensors else (StepReport, fields)


def _tensors_of(report: StepReport) -> _ByTensor | None:
    fetch = vars(report).get("_fetch")
    return _tensors_of(fetch()) if fetch else vars(report).get(_TENSORS)


def revised(report: StepReport, **fields: Any) -> StepReport:
    """A report with other values in some fields, and all that it says of single tensors."""
    result = replace(report, **fields)
    vars(result)[_TENSORS] = _tensors_of(report)
    return result


def deferred(fetch: Callable[[], StepReport]) -> StepReport:
    """A report that calls `fetch` only when one of its fields is read."""
    report = object.__new__(StepReport)
    vars(report)["_fetch"] = fetch
    return report


class History:
    """Makes each step's report, and keeps the loss and the rate of the last applied step."""

    def __init__(self, spec: Spec, loss: _Loss = None, lr: float | None = None) -> None:
        self._group, self._loss, self._lr = spec.default_group, loss, lr
        #: The tensors that reports tell of. A host may leave out some of the last.
        self.names = [p.name for p in spec.parameters] if spec.norms else []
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

        def fetch() -> StepReport:
            return self._report(outputs())

        return deferred(fetch if outputs.is_captured else functools.cache(fetch))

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
        report = StepReport(
            bool(outputs["applied"]),
            float(outputs["grad_norm"]) if "grad_norm" in outputs else None,
            float(outputs["lr"][self._group]) if "lr" in outputs else None,
        )
        if Norms.GRAD in outputs:
            vars(report)[_TENSORS] = _ByTensor(self.names, outputs)
        return report
