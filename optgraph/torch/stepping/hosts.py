"""Answers that depend on who asks, where frameworks read a signal otherwise than torch does."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from optgraph.runtime.report import StepReport
from optgraph.torch import versions as _versions

REJECTED = StepReport(False, None, None)


class TakesScale:
    """`_step_supports_amp_scaling`: true for GradScaler, which then leaves the unscaling to us.

    To Lightning it would mean that gradients cannot be unscaled first, and so not clipped.
    accelerate learns of an overflow only by `step` not being called, and else goes on with its
    scheduler. A hook or a subclass's `step` expects true gradients, and a wrapper would keep the
    scale to itself. All of these get the answer of torch's default optimizers.
    """

    def __init__(self, decide: Callable[[Any, bool], bool]) -> None:
        """`decide` is given the optimizer, and whether the scaler calls its step directly."""
        self._decide = decide

    def __get__(self, optimizer: Any, owner: Any = None) -> bool:
        asker = sys._getframe(1)
        is_scaler = _module_of(asker) == "torch.amp.grad_scaler"
        if optimizer is None or not is_scaler:
            return False
        is_direct = (
            _module_of(asker.f_back) != "accelerate.optimizer"
            and owner.step.__module__.startswith("optgraph.torch.")
            and not optimizer._optimizer_step_pre_hooks
            and not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        )
        return self._decide(optimizer, is_direct)


def forget_scale(optimizer: Any) -> None:
    """After an error GradScaler leaves it behind, and the next step would divide by it again."""
    if vars(optimizer).pop("found_inf", None) is not None:
        vars(optimizer).pop("grad_scale", None)


def is_placing_state(asker: FrameType) -> bool:
    """accelerate saves and loads the state to move it, before it shards the model."""
    if _module_of(asker) != "accelerate.optimizer":
        return False
    _versions.require("accelerate")
    return asker.f_code.co_name == "__init__"


def _module_of(frame: FrameType | None) -> str | None:
    return frame.f_globals.get("__name__") if frame else None
