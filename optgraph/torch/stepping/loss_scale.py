"""Reads the scale and the verdict that GradScaler leaves on an optimizer for one step.

Together they become one number: what the step divides the gradients by, or NaN if the scaler has
found an overflow. A NaN spoils the norm, so a step that skips when the norm is not finite obeys
the verdict. On a GPU that number never comes to the host.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from optgraph.format.spec import Spec
from optgraph.runtime.state.bound import GRAD_SCALE
from optgraph.torch import private
from optgraph.torch.groups.hyperparameters import Scalar, number_on

# To divide by this or its reciprocal is exact, and brings any float32 scale into the step's range.
_SHIFT = 2.0**64


def is_on_gpu(optimizer: torch.optim.Optimizer) -> bool:
    """Whether GradScaler has left a scale or a verdict that is on a GPU."""
    scale, found_inf = _scale_and_verdict(optimizer)
    return getattr(found_inf, "is_cuda", False) or getattr(scale, "is_cuda", False)


def able_to_skip(spec: Spec) -> Spec:
    """Returns the step with a skip added, unless a statistic or the loss could trigger it too."""
    if spec.running or spec.reads_loss:
        return spec
    return replace(spec, skip_nonfinite=True, skips_tensors=False, skip_declined=False)


def read_on_host(optimizer: torch.optim.Optimizer, grads: Iterable[torch.Tensor | None]) -> float:
    """Returns what the step must divide the gradients by, or NaN after an overflow."""
    given, found_inf = _scale_and_verdict(optimizer)
    if found_inf is not None and found_inf:
        return math.nan
    scale = 1.0 if given is None else float(given)
    if GRAD_SCALE.low <= scale <= GRAD_SCALE.high:
        return scale
    if not 0 < scale < math.inf:
        return math.nan
    # The step's one float32 factor would lose digits, so unscale as GradScaler does for torch.
    for grad in grads:
        if grad is not None:
            grad.detach().div_(scale)
    return 1.0


@torch.no_grad()
def read_on_gpu(
    optimizer: torch.optim.Optimizer, grads: Iterable[torch.Tensor | None], device: torch.device
) -> torch.Tensor:
    """Returns the number of `read_on_host` as a tensor on `device`, without waiting for it."""
    given, found_inf = _scale_and_verdict(optimizer)
    is_rejected = number_on(device, 0 if found_inf is None else found_inf) != 0
    if given is None:  # The scaler has unscaled the gradients already.
        return number_on(device, 1).masked_fill(is_rejected, math.nan)
    scale = number_on(device, given)
    is_rejected = is_rejected | ~((scale > 0) & (scale < math.inf))
    # A scale beyond the step's range is split: the gradients are divided by a part of it here.
    divisor = number_on(device, 1).masked_fill(scale > GRAD_SCALE.high, _SHIFT)
    divisor = divisor.masked_fill(scale < GRAD_SCALE.low, 1 / _SHIFT).masked_fill(is_rejected, 1)
    # The host cannot know whether the scale is extreme, so this usually divides by 1.
    _divide(grads, divisor)
    return (scale / divisor).masked_fill(is_rejected, math.nan)


def _divide(grads: Iterable[torch.Tensor | None], divisor: torch.Tensor) -> None:
    """Divides the gradients in place."""
    # torch takes a list in a few launches only if it has one dtype, which is the divisor's.
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for grad in grads:
        if grad is not None:
            by_dtype.setdefault(grad.dtype, []).append(grad)
    for dtype, alike in by_dtype.items():
        # In float16 a small divisor would be 0.
        private.divide_all(alike, divisor.clamp(min=torch.finfo(dtype).tiny).to(dtype))


def _scale_and_verdict(optimizer: torch.optim.Optimizer) -> tuple[Scalar | None, Scalar | None]:
    """Returns GradScaler's scale and whether it has found an overflow, each None if absent."""
    return vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
