"""All that optgraph does with Lightning beyond its public interface.

The module is tested with the oldest Lightning that `versions.py` allows, and with the newest. It
imports none, since every optimizer uses it and Lightning comes under two names.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from optgraph.torch.trainers.overrides import overridden

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_wrapper_count = 0


def is_lightnings(definition: object) -> bool:
    """Whether a class, function or method is defined in Lightning itself."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _PACKAGES


def note_optimizer_subclass(subclass: type) -> None:
    """Counts a new subclass of our optimizers if Lightning has made it.

    Its Trainer and Fabric wrap each optimizer in an object that passes for one, and make a class
    for that from their own and the optimizer's. Nothing else tells an optimizer that they drive it.
    """
    global _wrapper_count
    if any(map(is_lightnings, subclass.__mro__)):
        _wrapper_count += 1


def optimizer_wrapper_count() -> int:
    """Returns how many of our optimizers Lightning has wrapped in this process."""
    return _wrapper_count


def is_accumulating(trainer: "Trainer") -> bool:
    """Whether this batch only adds to the gradients, and no step follows it."""
    return trainer.fit_loop._should_accumulate()


def around_saving(
    trainer: "Trainer", block: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """While the result is entered, the trainer writes every checkpoint inside `block()`.

    This replaces a method, since no hook of a callback runs before the weights are collected, and
    none at all for a checkpoint of the weights alone.
    """
    save = trainer.save_checkpoint

    def save_inside_block(*arguments: Any, **options: Any) -> None:
        with block():
            save(*arguments, **options)

    return overridden(trainer, "save_checkpoint", save_inside_block)


def before_clipping(
    module: "LightningModule", check: Callable[[torch.optim.Optimizer, float | None], None]
) -> AbstractContextManager[None]:
    """While the result is entered, `check` is given the optimizer and the limit of every clip.

    This replaces a method, since callbacks hear nothing of a clip that the module itself asks for.
    """
    clip = module.clip_gradients

    def check_and_clip(
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        check(optimizer, gradient_clip_val)
        clip(optimizer, gradient_clip_val, *arguments, **options)

    return overridden(module, "clip_gradients", check_and_clip)
