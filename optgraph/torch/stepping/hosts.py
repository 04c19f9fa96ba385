"""Decides whether GradScaler may leave the unscaling and the skipping to the optimizer's step.

GradScaler asks through the attribute `_step_supports_amp_scaling`. If that is true, it always calls
`step`, with the scale and its verdict on the optimizer. That saves a pass over the gradients and a
wait for the GPU. If it is false, GradScaler unscales, and calls `step` only if nothing overflowed.

The answer is true unless other code stands around the step, since such code expects the latter:

- A hook, or a subclass's `step`, expects unscaled gradients and no call after an overflow.
- accelerate replaces `optimizer.step` meanwhile, and learns of an overflow by its not being called.
- Lightning reads the same attribute. If it is true, Lightning neither unscales nor clips.

Any other wrapper that passes the question on gets the scale in the optimizer's place. That shows
only when the step comes without one, which is then refused.
"""

import inspect
from collections.abc import Callable, Iterator

import torch

from optgraph.base.errors import OptgraphError
from optgraph.runtime.report import StepReport
from optgraph.torch import private
from optgraph.torch.backward.used_gradients import SCALED
from optgraph.torch.trainers import lightning_private

#: The report of a step that GradScaler has rejected.
REJECTED = StepReport(False, None, None)
_SCALE_WENT_ELSEWHERE = (
    "GradScaler has left the unscaling to this optimizer, but gave the scale to a wrapper around "
    "it; set `_step_supports_amp_scaling = False` on that wrapper, so that GradScaler unscales"
)


class LazyAnswer:
    """A truth value that is worked out when it is tested.

    To answer is to promise something of the next step, which a mere `hasattr` must not cause.
    """

    def __init__(self, answer: Callable[[], bool]) -> None:
        self._answer = answer

    def __bool__(self) -> bool:
        return self._answer()


class ScalerState:
    """What one optimizer has told GradScaler about the coming step."""

    def __init__(self) -> None:
        #: What `takes_scale` has returned since the last step, or None if nobody has asked.
        self.answer: bool | None = None
        # Whether Lightning has unscaled the gradients of the coming step, and will not clip them.
        self._is_lightning_done = False
        self._earlier_wrappers = lightning_private.optimizer_wrapper_count()

    @property
    def has_withheld_step(self) -> bool:
        """Whether GradScaler was left the skipping and has not called `step`, as on an overflow."""
        return self.answer is False

    def takes_scale(self, optimizer: torch.optim.Optimizer, conflict: str | None) -> bool:
        """Returns the value of `_step_supports_amp_scaling`.

        Args:
            optimizer: The optimizer that this state belongs to.
            conflict: What `scaler_conflict` says of it.
        """
        if conflict:
            answer = True  # Only then is `step` sure to be called, and can refuse.
        elif all(parameter.grad is None for parameter in _parameters(optimizer)):
            # No step is at hand, or a wrapper has yet to make the gradients from others.
            return False
        elif self._may_be_under_lightning() and not self._is_lightning_done:
            answer = False
        else:
            # GradScaler refuses to unscale float16 gradients itself.
            answer = _is_step_called_directly(optimizer) or _has_float16_parameter(optimizer)
        self.answer = answer
        return answer

    def begin_step(self, optimizer: torch.optim.Optimizer, conflict: str | None) -> None:
        """Forgets the answer, and raises an error if the step cannot do what that promised."""
        has_promised = self.answer
        self.answer, self._is_lightning_done = None, False
        if has_promised and conflict:
            raise OptgraphError(conflict)
        if has_promised and not has_scaler_verdict(optimizer):
            raise OptgraphError(_SCALE_WENT_ELSEWHERE)

    def note_unscaled_by_lightning(self, is_done: bool) -> None:
        """Notes that the last to ask was Lightning. If it `is_done`, only GradScaler asks again."""
        if self.has_withheld_step:
            self.answer = None
        self._is_lightning_done = is_done

    def note_scaled_backward(self) -> None:
        """Notes that Lightning is making new gradients, which it will have to unscale."""
        self._is_lightning_done = False

    def _may_be_under_lightning(self) -> bool:
        """Whether Lightning has wrapped any of our optimizers since this one was made."""
        return lightning_private.optimizer_wrapper_count() > self._earlier_wrappers


def scaler_conflict(in_backward: bool, has_norm_group: bool, is_partitioned: bool) -> str | None:
    """Says why an optimizer cannot step under GradScaler, or returns None if it can."""
    if in_backward:
        return SCALED
    if has_norm_group:
        return (
            "GradScaler gives each rank a scale and a verdict of its own, so it cannot go with "
            "norm_group; use bfloat16, which needs no scaler"
        )
    if is_partitioned:
        return "DeepSpeed's torch_autocast in float16 is not supported; use `fp16`"
    return None


def has_scaler_verdict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether GradScaler is calling the step, and has left it the skipping."""
    return "found_inf" in vars(optimizer)


def forget_scale(optimizer: torch.optim.Optimizer) -> None:
    """Removes what GradScaler leaves behind after an error, or the next step would use it again."""
    if vars(optimizer).pop("found_inf", None) is not None:
        vars(optimizer).pop("grad_scale", None)


def _is_step_called_directly(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer.step()` reaches our step before any code that could see a gradient."""
    class_step = type(optimizer).step
    if not class_step.__module__.startswith("optgraph.torch."):
        return False
    if private.has_step_pre_hooks(optimizer):
        return False
    step = optimizer.step
    if inspect.ismethod(step):
        return step.__func__ is class_step
    # A user's wrapper around a scheduler's has that one's attributes too, but wraps another thing.
    return private.is_scheduler_wrapper(step) and getattr(step, "__wrapped__", None) is class_step


def _has_float16_parameter(optimizer: torch.optim.Optimizer) -> bool:
    return any(parameter.dtype == torch.float16 for parameter in _parameters(optimizer))


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
