"""What the callbacks for trainers share."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.signals import uninterrupted
from optgraph.manifest.torch_names import match_names
from optgraph.torch.average import CurrentAverages
from optgraph.torch.checkpoint.saved_settings import NO_LIMIT
from optgraph.torch.distributed.fsdp import reshard
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.tensors import local
from optgraph.torch.optimizer import FusedOptimizer, core_of

# For each model that was left with its average: the trained weights, and the average's digest.
_set_aside = WeakIdKeyDictionary()


def ours_among(optimizers: Iterable[Any]) -> list[FusedOptimizer]:
    inner = list(map(unwrapped, optimizers))
    if ours := [optimizer for optimizer in inner if isinstance(optimizer, FusedOptimizer)]:
        if any(core_of(x).wrapper is not None for x in averaging(ours)):
            raise OptgraphError(
                "OptgraphCallback cannot save an average under DeepSpeed; leave it out, and "
                "evaluate and save inside optimizer.ema.applied()"
            )
        return ours
    kinds = ", ".join(type(optimizer).__name__ for optimizer in inner) or "none"
    raise OptgraphError(f"OptgraphCallback needs an optimizer of optgraph.torch, not {kinds}")


def averaging(optimizers: Iterable[Any]) -> list[FusedOptimizer]:
    return [
        x for x in map(unwrapped, optimizers) if isinstance(x, FusedOptimizer) and hasattr(x, "ema")
    ]


@contextlib.contextmanager
def averaged(optimizers: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in averaging(optimizers):
            stack.enter_context(optimizer.ema.applied())
        yield


def trained_weights(model: Any, optimizers: Iterable[Any]) -> dict[str, Any]:
    """The own values of the tensors that have averages, even while those stand in."""
    return {name: own for name, (own, _) in _pairs(model, optimizers).items()}


def leave_average(model: Any, optimizers: Iterable[Any]) -> None:
    """Training has ended. From here on, whatever is done with the model is done with its EMA."""
    reshard(p for optimizer in averaging(optimizers) for p in core_of(optimizer).parameters())
    pairs, tensors = _pairs(model, optimizers), _tensors(model)
    trained = {name: local(own).to("cpu", copy=True) for name, (own, _) in pairs.items()}
    with uninterrupted():
        for name, (_, average) in pairs.items():
            TORCH_TENSORS.write(tensors[name], local(average))
        _set_aside[model] = trained, _digest(model, trained)


def weights_set_aside(model: Any) -> dict[str, Any]:
    """Those that `leave_average` replaced, unless the model has been given others since."""
    trained, digest = _set_aside.get(model, ({}, None))
    return trained if _digest(model, trained) == digest else {}


def take_up_training(model: Any, weights: Mapping[str, Any] | None = None) -> None:
    """Put back these weights, or else those that were set aside."""
    weights, tensors = weights_set_aside(model) if weights is None else weights, _tensors(model)
    names = match_names(weights, tensors)
    fitting = {n for n, own in names.items() if local(tensors[own]).shape == weights[n].shape}
    if unlike := [name for name in weights if name not in fitting]:
        raise OptgraphError(f"the model has no place for the trained weights of {listing(unlike)}")
    _set_aside.pop(model, None)
    for name, own in names.items():
        TORCH_TENSORS.write(tensors[own], weights[name])


def _tensors(model: Any) -> dict[str, Any]:
    return dict(model.named_buffers()) | dict(model.named_parameters())


def _pairs(model: Any, optimizers: Iterable[Any]) -> dict[str, tuple[Any, Any]]:
    pairs: dict[int, tuple[Any, Any]] = {}
    for optimizer in averaging(optimizers):
        pairs |= CurrentAverages(core_of(optimizer)).beside_weights()
    return {name: pairs[id(x)] for name, x in _tensors(model).items() if id(x) in pairs}


def _digest(model: Any, names: Iterable[str]) -> int | None:
    tensors, digest = _tensors(model), xxhash.xxh3_64()
    for name in names:
        if name not in tensors or tensors[name].is_meta:
            return None
        digest.update(local(tensors[name]).detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.intdigest()


def unwrapped(wrapper: Any, key: str = "optimizer") -> Any:
    while not isinstance(wrapper, FusedOptimizer) and hasattr(wrapper, key):
        wrapper = getattr(wrapper, key)
    return wrapper


def takes_over_clip(
    optimizer: FusedOptimizer, setting: str, limit: float | None, default: float | None
) -> bool:
    """Whether the optimizer clips. Warns if that overrides a limit which the user has chosen."""
    hyper = core_of(optimizer).spec.hyper
    own = hyper.get("clip_norm", hyper.get("clip_value", NO_LIMIT))
    if own != NO_LIMIT and limit and limit not in (own, default):
        warn(f"{setting}={limit:g} is ignored, since the optimizer clips to {own:g} itself")
    return own != NO_LIMIT


def prepare_in_backward(
    optimizer: FusedOptimizer, setting: str, limit: float | None, scaler: Any
) -> None:
    """Refuses what a trainer does between backward and the step, where there are no gradients."""
    if not optimizer.in_backward:
        return
    if limit:
        raise OptgraphError(
            f"with in_backward, the trainer's {setting}={limit:g} would find no gradients to clip; "
            "set it to 0, and for a clip give the optimizer a manifest with `clip: {value: V}` or "
            "`clip: {norm: N, scope: tensor}`"
        )
    if scaler is not None and scaler.is_enabled():
        raise OptgraphError(
            "float16 training scales the loss and needs all gradients first, so it cannot go with "
            "in_backward; use bfloat16"
        )
    # The trainer may have replaced the parameters, as by fully_shard.
    optimizer.in_backward = True


def refuse_outdated(optimizers: Iterable[Any], model: Any) -> None:
    """Refuses optimizers that were made before the model got its adapters or its shards."""
    inner = list(map(unwrapped, optimizers))
    if any(isinstance(x, FusedOptimizer) and core_of(x).wrapper is not None for x in inner):
        return  # DeepSpeed gives the optimizer copies.
    held = {id(p) for x in inner for group in x.param_groups for p in group["params"]}
    trainable = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    lacking = trainable.keys() - held
    if not held.isdisjoint(trainable):
        # To train a part of a model is fine. But PEFT may have frozen all but a few of those held.
        adapted = (
            set(map(id, x.parameters())) for x in model.modules() if hasattr(x, "peft_config")
        )
        lacking &= {key for own in adapted if (held & own) - trainable.keys() for key in own}
    if names := [name for key, name in trainable.items() if key in lacking]:
        raise OptgraphError(
            f"the optimizer lacks {listing(names)}, and holds parameters that are frozen or no "
            "longer in the model. If the model has got adapters or shards since the optimizer was "
            "made, make it after that, or give a Trainer optimizer_cls_and_kwargs"
        )


def replace_for_now(until: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        until.callback(setattr, owner, name, getattr(owner, name))
    else:
        until.callback(delattr, owner, name)
    setattr(owner, name, value)


def has_schedule(optimizer: FusedOptimizer) -> bool:
    return bool(core_of(optimizer).spec.schedule)


def undo_scheduler(optimizer: FusedOptimizer) -> None:
    """Making a scheduler has already set the first rate of its own schedule."""
    for group in optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
