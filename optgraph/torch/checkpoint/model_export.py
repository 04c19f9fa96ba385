"""The averaged model under the names by which the plain model loads it."""

import gc
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, listing, warn
from optgraph.manifest.torch_names import uncompiled, unwrapped
from optgraph.runtime.arrays.views import as_array

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise OptgraphError(f"expected a torch.nn.Module, got {brief(model)}")


def unwrap(model: Any) -> Any:
    while True:
        inner = model._modules.get("module" if isinstance(model, _PARALLEL) else "_orig_mod")
        if inner is None:
            return model
        model = inner


def of_model(
    model: Any, averages: Mapping[int, Any], applied: Callable[[], AbstractContextManager[None]]
) -> dict[str, Any]:
    """Its `state_dict` with the averages, which go by `id`. Of a PEFT model, the adapter's part."""
    require_module(model)
    model = unwrap(model)
    own = {uncompiled(name): x for name, x in model.state_dict(keep_vars=True).items()}
    if averages.keys().isdisjoint(map(id, own.values())):
        raise OptgraphError("the optimizer averages none of this model's tensors")
    averaged = {name: averages.get(id(x), x) for name, x in own.items() if torch.is_tensor(x)}
    peft = sys.modules.get("peft")
    if peft and isinstance(model, peft.PeftModel):
        adapter = model.active_adapter
        with applied():  # PEFT computes a learned prompt from the model itself
            return dict(peft.get_peft_model_state_dict(model, averaged, adapter_name=adapter))
    return averaged


def of_optimizer(
    tensors: Mapping[str, Any], named: Mapping[str, Any], averages: Mapping[int, Any], model: Any
) -> dict[str, Any]:
    """The optimizer's `tensors` and their model's buffers. The parameters that it was given
    names for are `named`."""
    if named and (source := _named_by(named)) is not None:
        model = source
    if model is None and not named:
        raise OptgraphError(
            "the optimizer was given no names, so no model could load the file; say "
            "ema.export(path, model=model), or make the optimizer from model.named_parameters()"
        )
    if model is None:
        values = (averages.get(id(tensor), tensor) for tensor in tensors.values())
        return dict(zip(unwrapped(tensors), values, strict=True))

    model, held = unwrap(model), set(map(id, tensors.values()))
    persistent = {uncompiled(name) for name in model.state_dict(keep_vars=True)}
    own = {uncompiled(name): x for name, x in model.named_parameters()}
    buffers = ((uncompiled(name), x) for name, x in model.named_buffers(remove_duplicate=False))
    if others := [name for name, x in own.items() if x.requires_grad and id(x) not in held]:
        warn(f"the export lacks {listing(others)}, which the optimizer has not; give model=")
    wanted = {name: x for name, x in own.items() if id(x) in held}
    wanted |= {name: x for name, x in buffers if name in persistent}
    placed = set(map(id, wanted.values()))
    wanted |= {name: x for name, x in tensors.items() if id(x) not in placed and name not in wanted}
    return {name: averages.get(id(tensor), tensor) for name, tensor in wanted.items()}


def _named_by(named: Mapping[str, Any]) -> Any:
    """The live module whose `named_parameters` these are. A parameter does not lead to it."""
    head = next(iter(named)).partition(".")[0]
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module) and any(
            head in vars(module).get(part, ()) for part in ("_modules", "_parameters")
        ):
            own = dict(module.named_parameters(remove_duplicate=False))
            if all(own.get(name) is parameter for name, parameter in named.items()):
                return module
    plain = dict(zip(unwrapped(named), named.values(), strict=True))
    return None if plain.keys() == named.keys() else _named_by(plain)


def as_arrays(tensors: Mapping[str, Any]) -> dict[str, Array]:
    def array(name: str, tensor: Any) -> Array:
        if dtypes.name_of(tensor) in dtypes.NUMPY or tensor.is_floating_point():
            return as_array(tensor, repr(name))
        other: Array = tensor.numpy(force=True)
        return other

    return {name: array(name, tensor) for name, tensor in tensors.items()}
