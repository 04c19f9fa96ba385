"""Python's front of the protocol of a step, which `native/protocol.h` describes.

The protocol keeps the books of a step and decides what each call has to run. This module gives it
the memory that it works in, and turns its refusals into errors.
"""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.contract import HAS_GRAD, Hyper, Role
from optgraph.format.spec import Parameter, Spec
from optgraph.native import runtime
from optgraph.runtime.averages.modes import IN_EVAL_MODE
from optgraph.runtime.backends.backend import Part
from optgraph.runtime.state import settings

_REFUSALS = {
    runtime.REFUSED_PART_WAY: "a step is part-way; finish it, or load a checkpoint",
    runtime.REFUSED_NOT_BEGUN: "this step has ended",
    runtime.REFUSED_EVAL_MODE: IN_EVAL_MODE,
    runtime.REFUSED_NO_LOSS: "the rule or skip_spikes reads the loss, so give step() loss=",
}


def has_unbound_parameters(spec: Spec, arrays: Mapping[str, Array]) -> bool:
    """Whether this is a stand-alone average, which is given parameters in place of gradients."""
    return bool(spec.parameters) and Role.PARAM.of(spec.parameters[0].name) not in arrays


class StepProtocol:
    """Decides what each call of a step runs.

    A method takes the address of each parameter's gradient, with 0 for none and `SCATTERED` for one
    that no kernel can read in place. It raises, or leaves its answer in the arrays of the work.
    """

    def __init__(self, spec: Spec, arrays: Mapping[str, Array], has_reductions: bool) -> None:
        is_unbound = has_unbound_parameters(spec, arrays)
        #: The parameters that a step is given an address for.
        self.parameters: list[Parameter] = [
            p for p in spec.parameters if p.grad_dtype or is_unbound
        ]
        count, tensors = len(self.parameters), len(spec.parameters) + len(spec.running)
        #: The address of each parameter's sum, which `Gradients` fills in.
        self.sums = np.zeros(count, np.int64)
        # The books.
        self.is_summed, self.has_stepped = np.zeros((2, count), np.bool_)
        # The work.
        self.to_add, self.addresses, self.addends = np.zeros((3, count), np.int64)
        self.adds, self.is_widened = np.zeros((2, count), np.bool_)
        self._is_chosen = np.zeros(tensors, np.bool_)

        self._has_reductions = has_reductions
        self._agreements = settings.agreements(spec, settings.places_in(arrays))
        is_narrow = [dtypes.is_narrow(p.grad_dtype or "float32") for p in self.parameters]
        self.native = runtime.Protocol(
            tensors,
            count,
            len(self._agreements),
            has_reductions,
            sums=self.sums,
            is_narrow=np.array(is_narrow, np.bool_),
            agreements=np.array([(x.first, x.second) for x in self._agreements], np.int64),
            has_grad=arrays.get(HAS_GRAD),
            grad_scale=arrays.get(Hyper.GRAD_SCALE),
            lr_factor=arrays.get(Hyper.LR_FACTOR),
            loss=arrays.get(Hyper.LOSS),
            is_summed=self.is_summed,
            has_stepped=self.has_stepped,
            to_add=self.to_add,
            adds=self.adds,
            addresses=self.addresses,
            addends=self.addends,
            is_widened=self.is_widened,
            is_chosen=self._is_chosen,
        )

    def accumulate(self, gradients: Array) -> None:
        if refusal := self.native.accumulate(gradients):
            raise self._error(refusal)

    def begin(self, loss_scale: float, lr_factor: float, loss: float | None) -> None:
        if refusal := self.native.begin(loss_scale, lr_factor, loss):
            raise self._error(refusal)

    def apply(self, gradients: Array) -> None:
        if refusal := self.native.apply(gradients):
            raise self._error(refusal, gradients)

    def finish(self, gradients: Array) -> None:
        if refusal := self.native.finish(gradients):
            raise self._error(refusal, gradients)

    def commit(self) -> None:
        """Close the open step, if there is one: after its last part, or to abandon it."""
        self.native.commit()

    def whole_step(
        self, gradients: Array | None, loss_scale: float, lr_factor: float, loss: float | None
    ) -> None:
        """Begin, finish and commit. With None, the sums hold all the micro-batches."""
        if refusal := self.native.whole_step(gradients, loss_scale, lr_factor, loss):
            raise self._error(refusal)

    def refuse_stepped(self, gradients: Array) -> None:
        """Raise as `apply` would, if one of these gradients' tensors has stepped in this step."""
        if self.has_stepped[gradients != 0].any():
            raise self._error(runtime.REFUSED_STEPPED_TWICE, gradients)

    def part(self) -> Part:
        """The kernels that the last `apply` or `finish` chose."""
        tensors = tuple(self._is_chosen.nonzero()[0].tolist())
        return Part(tensors, self.native.has_scalars, self.native.is_last)

    def next_part(self, tensors: Iterable[int]) -> Part:
        """The kernels that `apply` will choose if it is given these tensors' gradients."""
        has_scalars = self._has_reductions or not self.native.has_early_scalars
        return Part(tuple(sorted(tensors)), has_scalars)

    def resume(self, summed: list[int], micro_batches: int) -> None:
        """Replace the books by a checkpoint's, in which these parameters have sums."""
        self.commit()
        self.is_summed[:] = False
        self.is_summed[summed] = True
        self.native.micro_batches = micro_batches

    def _error(self, refusal: int, gradients: Array | None = None) -> OptgraphError:
        if refusal == runtime.REFUSED_GROUPS_DIFFER:
            return OptgraphError(self._agreements[self.native.culprit].problem)
        if refusal == runtime.REFUSED_STEPPED_TWICE:
            again = itertools.compress(self.parameters, (gradients != 0) & self.has_stepped)
            return OptgraphError(
                f"{listing([p.name for p in again])} stepped already; give a tensor's whole "
                "gradient at once, under all its tied names"
            )
        return OptgraphError(_REFUSALS[refusal])
