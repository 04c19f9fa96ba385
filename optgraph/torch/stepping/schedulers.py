"""Keeps a scheduler of torch's from setting a rate that a manifest's schedule multiplies again.

A scheduler shows itself by the key `initial_lr`, which it adds to each group.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optgraph.base.errors import OptgraphError

_TWO_SCHEDULES = (
    "a scheduler sets this optimizer's rate, and the manifest's `schedule` would multiply it "
    "again; remove the `schedule`, or remove the scheduler and set each group's 'lr' back to its "
    "'initial_lr'. Under a trainer, optgraph's callback switches the trainer's scheduler off"
)
# The optimizers whose schedulers a trainer's callback has stopped.
_switched_off = weakref.WeakSet[torch.optim.Optimizer]()


def refuse_scheduler(optimizer: torch.optim.Optimizer) -> None:
    """Raises an error if a scheduler has changed a rate of the optimizer, or may have."""
    for group in optimizer.param_groups:
        if "initial_lr" in group and _may_have_changed_rate(optimizer, group):
            raise OptgraphError(_TWO_SCHEDULES)


@contextlib.contextmanager
def scheduler_switched_off(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Restores the initial rates. The caller promises that no scheduler changes them in the block.

    `initial_lr` stays, so that a checkpoint which is resumed with a live scheduler is refused.
    """
    # To make a scheduler is already to set the first rate of its schedule.
    for group in optimizer.param_groups:
        initial_rate = group.get("initial_lr", group["lr"])
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].detach().copy_(torch.as_tensor(initial_rate, dtype=group["lr"].dtype))
        else:
            group["lr"] = initial_rate
    _switched_off.add(optimizer)
    try:
        yield
    finally:
        _switched_off.discard(optimizer)


def _may_have_changed_rate(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> bool:
    if getattr(group["lr"], "is_cuda", False):
        # To compare the rates would be to wait for the GPU.
        return optimizer not in _switched_off
    return bool(group["initial_lr"] != group["lr"])
