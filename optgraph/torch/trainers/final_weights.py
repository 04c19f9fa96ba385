"""Leaves a model with its average when training ends, and takes that back if it goes on.

The trained weights are set aside in host memory, with a digest of the average. If the model no
longer has that digest, the user has given it other weights, and those stay.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.manifest.torch_names import match_names
from optgraph.torch.average import CurrentAverages
from optgraph.torch.distributed.fsdp import reshard
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.tensors import local
from optgraph.torch.optimizer import core_of
from optgraph.torch.trainers.callbacks import averaging


class _SetAside(NamedTuple):
    trained_weights: dict[str, torch.Tensor]
    digest_of_average: int | None


# A `_SetAside` for each model that was left with its average.
_set_aside = WeakIdKeyDictionary()


def trained_weights(model: nn.Module, optimizers: Iterable[object]) -> dict[str, torch.Tensor]:
    """Returns the trained values of the tensors that have averages, even in `ema.applied()`."""
    return {name: weight for name, (weight, _) in _weights_and_averages(model, optimizers).items()}


def leave_average(model: nn.Module, optimizers: Iterable[object]) -> None:
    """Writes the average into the model, and sets the trained weights aside."""
    reshard(p for optimizer in averaging(optimizers) for p in core_of(optimizer).parameters())
    pairs = _weights_and_averages(model, optimizers)
    tensors = _named_tensors(model)
    trained = {name: local(weight).to("cpu", copy=True) for name, (weight, _) in pairs.items()}
    with uninterrupted():
        for name, (_, average) in pairs.items():
            TORCH_TENSORS.write(tensors[name], local(average))
        _set_aside[model] = _SetAside(trained, _digest(model, trained))


def weights_set_aside(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the weights that `leave_average` replaced, unless the model has changed since."""
    saved: _SetAside | None = _set_aside.get(model)
    if saved is None or _digest(model, saved.trained_weights) != saved.digest_of_average:
        return {}
    return saved.trained_weights


def restore_trained(model: nn.Module, weights: Mapping[str, torch.Tensor] | None = None) -> None:
    """Writes these weights into the model, or by default those that were set aside."""
    if weights is None:
        weights = weights_set_aside(model)
    tensors = _named_tensors(model)
    targets = {name: tensors[own] for name, own in match_names(weights, tensors).items()}
    misfits = [
        name
        for name, weight in weights.items()
        if name not in targets or local(targets[name]).shape != weight.shape
    ]
    if misfits:
        raise OptgraphError(f"the model has no place for the trained weights of {listing(misfits)}")
    _set_aside.pop(model, None)
    for name, target in targets.items():
        TORCH_TENSORS.write(target, weights[name])


def _named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_buffers()) | dict(model.named_parameters())


def _weights_and_averages(
    model: nn.Module, optimizers: Iterable[object]
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns each averaged tensor's trained values and its average, by the model's names."""
    by_id: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for optimizer in averaging(optimizers):
        by_id |= CurrentAverages(core_of(optimizer)).beside_weights()
    return {name: by_id[id(x)] for name, x in _named_tensors(model).items() if id(x) in by_id}


def _digest(model: nn.Module, names: Iterable[str]) -> int | None:
    """Hashes the values of these tensors of the model. Returns None if it lacks one."""
    tensors, digest = _named_tensors(model), xxhash.xxh3_64()
    for name in names:
        if name not in tensors or tensors[name].is_meta:
            return None
        digest.update(
            local(tensors[name]).detach().cpu().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.intdigest()
