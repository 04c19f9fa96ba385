"""A step that updates its tensors a few at a time, as their gradients arrive.

A tensor's scalars depend on no other tensor, so they can be computed early, as if every tensor had
a gradient. That advances the counters, which are then put back. The last part computes the scalars
once more, for the tensors that did have one, and so leaves all that an ordinary step would.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import HAS_GRAD
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch, Compiled, Part
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.gradients import LocatedGradients
from optgraph.runtime.state.stepper import Stepper


def refuse_needing_all_gradients(spec: Spec) -> None:
    rules = (spec.groups[parameter.group].rule for parameter in spec.parameters)
    if not spec.optimizer:
        raise OptgraphError("the manifest has no `optimizer`")
    if spec.clip == "global":
        what = "a clip by the global norm"
        instead = (
            "a manifest's `clip: {norm: N, scope: tensor}` or `clip: {value: V}`, or StableAdamW"
        )
    elif spec.skip_nonfinite:
        what = "skipping a whole step"
        instead = "skip_nonfinite 'tensor', which skips each tensor alone, or false"
    elif kind := next((x.kind for x in rules if x and (x.sums_all or x.overall)), None):
        what = f"the rule {kind}, which sums over all its tensors,"
        instead = "a rule that takes each tensor alone, such as Adafactor or schedule-free AdamW"
    else:
        return
    raise OptgraphError(
        f"{what} needs all gradients first, so it cannot step during backward; use {instead}"
    )


class OpenStep:
    def __init__(self, stepper: Stepper, scale: float, loss: Any, lr_factor: float) -> None:
        """Changes nothing that lasts."""
        refuse_needing_all_gradients(spec := stepper.spec)
        if not isinstance(backend := stepper.backend, Compiled):
            raise OptgraphError("only the tvm back end can step some tensors before the others")
        self._stepper, self._scale, self._loss, self._lr_factor = stepper, scale, loss, lr_factor
        self.stepped = np.zeros(len(spec.parameters), np.bool_)
        stepper.arrays[HAS_GRAD][:] = True
        stepper.set_options(scale * (stepper.gradients.micro_batches + 1), loss, lr_factor)
        for counter, copy in stepper.counter_copies:
            stepper.device.write(copy, counter)
        # Unless they need a tensor's own sums, once is enough.
        self._repeats_scalars, self._has_scalars = backend.has_reductions, False

    def describe(self) -> str:
        names = [p.name for p in itertools.compress(self._stepper.spec.parameters, self.stepped)]
        return (
            f"{listing(names)} {'has' if len(names) == 1 else 'have'} stepped"
            if names
            else "no tensor has stepped"
        )

    def check(self, found: LocatedGradients) -> list[int]:
        """The tensors that these are the gradients of."""
        indices = sorted([*np.flatnonzero(found.addresses).tolist(), *found.scattered])
        if again := [self._stepper.spec.parameters[n].name for n in indices if self.stepped[n]]:
            raise OptgraphError(
                f"{listing(again)} stepped already; give a tensor's whole gradient at once, "
                "under all its tied names"
            )
        return indices

    def apply(self, found: LocatedGradients, mark_written: Callable[[], None]) -> None:
        stepper, indices = self._stepper, self.check(found)
        part = Part(tuple(indices), self._repeats_scalars or not self._has_scalars)
        with uninterrupted():
            self.stepped[indices] = self._has_scalars = True
            mark_written()
            addresses, widened, addends = stepper.gradients.take(found)
            stepper.backend.step(Batch(addresses, widened, {}, addends, part, stepper.numbers))
            for counter, copy in stepper.counter_copies if part.has_scalars else ():
                stepper.device.write(counter, copy)

    def finish(
        self,
        found: LocatedGradients,
        stats: Mapping[str, list[Array]],
        loss: Any,
        mark_written: Callable[[], None],
    ) -> StepReport:
        """Steps the others, with these last gradients, and advances the counters."""
        self.check(found)
        loss = self._loss if loss is None else loss
        return self._stepper.run(
            found, self._scale, stats, loss, mark_written, self._lr_factor, self.stepped
        )
