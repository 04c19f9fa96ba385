"""Collects the averaged model's tensors, under the names by which the plain model loads them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from torch import nn

from optgraph.api.torch_models import averaged_state, require_module, state_of, with_averages
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.manifest.torch_names import uncompiled, unwrapped
from optgraph.torch import modules, private

NamedTensors: TypeAlias = Mapping[str, torch.Tensor]
#: Each average, by the `id` of the tensor that it is the average of.
Averages: TypeAlias = Mapping[int, torch.Tensor]

_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model inside any layers of `DataParallel`, DDP and `torch.compile`."""
    inner = model.module if isinstance(model, _PARALLEL_WRAPPERS) else private.compiled_child(model)
    return model if inner is None else unwrap(inner)


def watch_for_named_model(optimizer: torch.optim.Optimizer) -> None:
    """Makes sure that `of_optimizer` can find the model of named parameters once it has run."""
    for group in optimizer.param_groups:
        if group.get("param_names") and group["params"]:
            modules.watch_for_model(group["params"][0], owner=optimizer)
            return


def of_model(
    model: nn.Module, averages: Averages, applied: Callable[[], AbstractContextManager[None]]
) -> dict[str, torch.Tensor]:
    """Returns a model's `state_dict` with the averages in it, or only a PEFT model's adapter.

    Args:
        model: The model, wrapped or not.
        averages: The optimizer's averages.
        applied: Opens a block in which the model holds the averages.
    """
    require_module(model)
    model = unwrap(model)
    if averages.keys().isdisjoint(map(id, state_of(model).values())):
        raise OptgraphError("the optimizer averages none of this model's tensors")
    return averaged_state(model, averages, applied)


def of_optimizer(
    tensors: NamedTensors, named: NamedTensors, averages: Averages, model: nn.Module | None
) -> dict[str, torch.Tensor]:
    """Returns an optimizer's tensors with the averages in them, and their model's buffers.

    Args:
        tensors: All that the optimizer holds, by its own names for them.
        named: Its parameters if it was given names for them, and otherwise nothing.
        averages: Its averages.
        model: The model that it was given, if any. The model that `named` came from goes first.
    """
    named_model = _find_model(named) if named else None
    if named_model is not None:
        model = named_model
    if model is not None:
        return with_averages(_under_model_names(tensors, unwrap(model)), averages)
    if not named:
        raise OptgraphError(
            "the optimizer was given no names, so no model could load the file; say "
            "ema.export(path, model=model), or make the optimizer from model.named_parameters()"
        )
    # Plain tensors are no module's parameters, so with those there are no buffers to miss.
    parameters = [tensor for tensor in named.values() if isinstance(tensor, nn.Parameter)]
    if parameters and not modules.has_known_module(parameters[0]):
        raise OptgraphError(
            "no model is known that has the optimizer's parameters, so the file could lack its "
            "buffers; say ema.export(path, model=model), or save ema.get_params() for the "
            "parameters alone"
        )
    if parameters:
        warn(
            "the optimizer's names are not those of one model, so the file has no buffers; for a "
            "whole model, say ema.export(path, model=model)"
        )
    return with_averages(_without_wrapper_names(tensors), averages)


def _without_wrapper_names(tensors: NamedTensors) -> dict[str, torch.Tensor]:
    return dict(zip(unwrapped(tensors), tensors.values(), strict=True))


def _under_model_names(tensors: NamedTensors, model: nn.Module) -> dict[str, torch.Tensor]:
    """Renames an optimizer's tensors as the model has them, and adds its persistent buffers."""
    held_ids = set(map(id, tensors.values()))
    parameters = {uncompiled(name): x for name, x in model.named_parameters()}
    lacking = [name for name, x in parameters.items() if x.requires_grad and id(x) not in held_ids]
    if lacking:
        warn(f"the export lacks {listing(lacking)}, which the optimizer has not; give model=")
    result: dict[str, torch.Tensor] = {n: x for n, x in parameters.items() if id(x) in held_ids}

    persistent = {uncompiled(name) for name in model.state_dict(keep_vars=True)}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if uncompiled(name) in persistent:
            result[uncompiled(name)] = buffer

    # What the model does not have, such as a running state, keeps the optimizer's name.
    placed_ids = set(map(id, result.values()))
    for name, tensor in tensors.items():
        if id(tensor) not in placed_ids:
            result.setdefault(name, tensor)
    return result


def _find_model(named: NamedTensors) -> nn.Module | None:
    """Returns the known module whose `named_parameters()` these are, or are a part of."""
    # The wrapper that gave them their names may be gone, while the model inside it lives.
    for spelling in (named, _without_wrapper_names(named)):
        models = [x for x in modules.known_modules() if _has_parameters(x, spelling)]
        if models:
            # A slice of a Sequential keeps the names too, but may lack some buffers.
            return max(models, key=lambda model: len(list(model.modules())))
    return None


def _has_parameters(module: nn.Module, named: NamedTensors) -> bool:
    """Whether the module has exactly these tensors under these names."""
    # Nearly every module fails this quick test of the first name's first part.
    head = next(iter(named)).partition(".")[0]
    members = (*module.named_children(), *nn.Module.named_parameters(module, recurse=False))
    if not any(name == head for name, _ in members):
        return False
    own = dict(module.named_parameters(remove_duplicate=False))
    return all(own.get(name) is parameter for name, parameter in named.items())
