"""How the trainers' callbacks find our optimizers, and check them against a trainer's settings."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.runtime.state.open_step import CLIPS_IN_BACKWARD
from optgraph.torch.checkpoint.saved_settings import NO_LIMIT
from optgraph.torch.optimizer import FusedOptimizer, core_of


def unwrapped(wrapper: object, attribute: str = "optimizer") -> Any:
    """Returns what lies inside a trainer's wrappers, each of which holds it under `attribute`."""
    while not isinstance(wrapper, FusedOptimizer) and hasattr(wrapper, attribute):
        wrapper = getattr(wrapper, attribute)
    return wrapper


def ours_among(optimizers: Iterable[object]) -> list[FusedOptimizer]:
    """Returns those of a trainer's optimizers that are ours. There must be one that can be used."""
    inner = [unwrapped(optimizer) for optimizer in optimizers]
    ours = [optimizer for optimizer in inner if isinstance(optimizer, FusedOptimizer)]
    if not ours:
        kinds = ", ".join(type(optimizer).__name__ for optimizer in inner) or "none"
        raise OptgraphError(f"OptgraphCallback needs an optimizer of optgraph.torch, not {kinds}")
    if any(map(_is_under_deepspeed, averaging(ours))):
        raise OptgraphError(
            "OptgraphCallback cannot save an average under DeepSpeed; leave it out, and "
            "evaluate and save inside optimizer.ema.applied()"
        )
    return ours


def averaging(optimizers: Iterable[object]) -> list[FusedOptimizer]:
    """Returns those of a trainer's optimizers that are ours and have an EMA."""
    return [
        x for x in map(unwrapped, optimizers) if isinstance(x, FusedOptimizer) and hasattr(x, "ema")
    ]


def has_schedule(optimizer: FusedOptimizer) -> bool:
    """Whether the optimizer's manifest has a `schedule`."""
    return bool(core_of(optimizer).spec.schedule)


def reads_loss(optimizer: FusedOptimizer) -> bool:
    """Whether the rule of any group, or a guard, needs each step's loss."""
    description = core_of(optimizer).describe()
    return description is not None and description.spec.reads_loss


def has_clip(optimizer: FusedOptimizer) -> bool:
    """Whether the optimizer clips. With an infinite limit it only measures."""
    spec = core_of(optimizer).spec
    return spec.clip is not None and spec.hyper.get("clip_norm") != NO_LIMIT


def takes_over_clip(
    optimizer: FusedOptimizer, setting: str, limit: float | None, default: float | None
) -> bool:
    """Whether the optimizer clips. Warns if that overrides a limit which the user has chosen.

    Args:
        optimizer: One of ours.
        setting: The trainer's name for its limit.
        limit: That setting's value.
        default: Its value if the user has not chosen one.
    """
    if not has_clip(optimizer):
        return False
    hyper = core_of(optimizer).spec.hyper
    own_limit = hyper.get("clip_norm", hyper.get("clip_value"))
    if limit and limit not in (own_limit, default):
        how = "" if own_limit is None else f" to {own_limit:g}"
        warn(f"{setting}={limit:g} is ignored, since the optimizer clips{how} itself")
    return True


def refuse_clip_in_backward(optimizer: FusedOptimizer, setting: str, limit: float | None) -> None:
    """Raises an error if a trainer is to clip gradients that backward has used and freed."""
    if optimizer.in_backward and limit:
        raise OptgraphError(
            f"with in_backward, the trainer's {setting}={limit:g} would find no gradients to clip; "
            f"set it to 0, and give the optimizer {CLIPS_IN_BACKWARD}"
        )


def prepare_in_backward(
    optimizer: FusedOptimizer,
    setting: str,
    limit: float | None,
    scaler: torch.amp.GradScaler | None,
) -> None:
    """Readies a step in backward for a run, or refuses a trainer that clips or scales the loss."""
    if not optimizer.in_backward:
        return
    refuse_clip_in_backward(optimizer, setting, limit)
    if scaler is not None and scaler.is_enabled():
        raise OptgraphError(
            "float16 training scales the loss and needs all gradients first, so it cannot go with "
            "in_backward; use bfloat16"
        )
    # This hooks the parameters again, which the trainer may have replaced, as by fully_shard.
    optimizer.in_backward = True


def refuse_outdated(optimizers: Iterable[object], model: nn.Module) -> None:
    """Raises an error if the optimizers were made before the model got its adapters or shards."""
    inner = [unwrapped(optimizer) for optimizer in optimizers]
    if any(isinstance(x, FusedOptimizer) and _is_under_deepspeed(x) for x in inner):
        return  # DeepSpeed gives the optimizer copies.
    held_ids = {id(p) for x in inner for group in x.param_groups for p in group["params"]}
    trainable = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    lacking_ids = trainable.keys() - held_ids
    if not held_ids.isdisjoint(trainable):
        # To train a part of a model is fine. But PEFT may have frozen all but a few of those held.
        lacking_ids &= _ids_in_adapted_parts(model, frozen_ids=held_ids - trainable.keys())
    if lacking_ids:
        names = [name for key, name in trainable.items() if key in lacking_ids]
        raise OptgraphError(
            f"the optimizer lacks {listing(names)}, and holds parameters that are frozen or no "
            "longer in the model. If the model has got adapters or shards since the optimizer was "
            "made, make it after that, or let `attach` make it for a Trainer"
        )


def _ids_in_adapted_parts(model: nn.Module, frozen_ids: set[int]) -> set[int]:
    """Returns the `id`s of all parameters in the parts that have adapters and one of these."""
    found: set[int] = set()
    for module in model.modules():
        if hasattr(module, "peft_config"):
            ids = set(map(id, module.parameters()))
            if not ids.isdisjoint(frozen_ids):
                found |= ids
    return found


def _is_under_deepspeed(optimizer: FusedOptimizer) -> bool:
    return core_of(optimizer).wrapper is not None
