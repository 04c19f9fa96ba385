"""A step that updates its tensors a few at a time, as their gradients arrive.

`native/protocol.h` says why that gives the bits of a whole step.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import SupportsFloat, cast

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Compiled
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.gradients import LocatedGradients
from optgraph.runtime.state.stepper import Stepper

# The clips that need no other tensor's gradient, in a form that suits manifests and arguments.
CLIPS_IN_BACKWARD = (
    'the clip "adagc", {"norm": N, "scope": "tensor"} or {"value": V}, or StableAdamW'
)


def refuse_needing_all_gradients(spec: Spec) -> None:
    """Raise unless each tensor can step before the others' gradients are known."""
    if not spec.optimizer:
        raise OptgraphError("the manifest has no `optimizer`")
    rules = (spec.groups[parameter.group].rule for parameter in spec.parameters)
    summing_kinds = [rule.kind for rule in rules if rule and (rule.sums_all or rule.overall)]
    if spec.clips_together:
        what = (
            "zclip, which reads the global norm,"
            if spec.clip == "zclip"
            else "a clip by the global norm"
        )
        instead = CLIPS_IN_BACKWARD
    elif spec.spike_window:
        what, instead = "skip_spikes, which skips whole steps,", CLIPS_IN_BACKWARD
    elif spec.skip_nonfinite:
        what = "skipping a whole step"
        instead = "skip_nonfinite 'tensor', which skips each tensor alone, or false"
    elif summing_kinds:
        what = f"the rule {summing_kinds[0]}, which sums over all its tensors,"
        instead = "a rule that takes each tensor alone, such as Adafactor or schedule-free AdamW"
    else:
        return
    raise OptgraphError(
        f"{what} needs all gradients first, so it cannot step during backward; use {instead}"
    )


class OpenStep:
    """A step that has begun. Until `apply`, it has changed nothing that lasts."""

    def __init__(
        self, stepper: Stepper, scale: float, loss: SupportsFloat | None, lr_factor: float
    ) -> None:
        """The arguments are those of `Stepper.run`."""
        refuse_needing_all_gradients(stepper.spec)
        if not isinstance(stepper.backend, Compiled):
            raise OptgraphError("only the tvm back end can step some tensors before the others")
        self._stepper, self._protocol, self._loss = stepper, stepper.protocol, loss
        # The one that has run this step's parts so far.
        self._backend: Compiled = stepper.backend
        self._lacks_scalars = False
        self._protocol.begin(scale, lr_factor, stepper.loss_for_rule(loss))
        #: For each parameter, until the step ends: whether it has stepped.
        self.stepped = self._protocol.has_stepped

    def describe(self) -> str:
        """Which tensors have stepped, as a clause for an error."""
        names = [p.name for p in itertools.compress(self._protocol.parameters, self.stepped)]
        if not names:
            return "no tensor has stepped"
        return f"{listing(names)} {'has' if len(names) == 1 else 'have'} stepped"

    def apply(self, found: LocatedGradients, mark_written: Callable[[], None]) -> None:
        """Step the tensors that these are the last gradients of. No counter changes."""
        with uninterrupted():
            self._follow_backend()
            self._protocol.apply(found.for_protocol())
            mark_written()
            part = self._protocol.part()
            part = part._replace(has_scalars=True) if self._lacks_scalars else part
            self._stepper.run_early_work(found, part)
            self._lacks_scalars = False

    def finish(
        self,
        found: LocatedGradients,
        stats: Mapping[str, list[Array]],
        loss: SupportsFloat | None,
        mark_written: Callable[[], None],
    ) -> StepReport:
        """Step the other tensors, with these last gradients, and advance the counters.

        `loss` is only for the history: a rule has read the one that the step began with.
        """
        if loss is None:
            loss = self._loss
        with uninterrupted():
            self._follow_backend()
            self._protocol.finish(found.for_protocol())
            part = self._protocol.part()
            report = self._stepper.run_last_work(found, part, stats, loss, mark_written)
            self._protocol.commit()
        return report

    def _follow_backend(self) -> None:
        """Go on in a new back end, if a gradient's kind has called for one since the last part."""
        backend = cast(Compiled, self._stepper.backend)
        if backend is self._backend:
            return
        stepped = self.stepped.nonzero()[0].tolist()
        old, new = self._backend.partial_sums(stepped), backend.partial_sums(stepped)
        for source, target in zip(old, new, strict=True):
            target[...] = source
        self._backend, self._lacks_scalars = backend, True
