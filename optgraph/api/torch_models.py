"""A PyTorch model's tensors with averages in their places. Its user has imported torch already."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, listing
from optgraph.manifest.torch_names import match_names, uncompiled
from optgraph.runtime.arrays.views import as_array, torch_tensor_type

# torch's types, which this layer cannot name.
Module: TypeAlias = Any
TorchTensor: TypeAlias = Any


def require_module(model: object) -> None:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise OptgraphError(f"expected a torch.nn.Module, got {brief(model)}")


def as_tensor(array: Array) -> TorchTensor:
    """A tensor on the host, which shares the array's memory if that is there too."""
    torch, array = sys.modules["torch"], np.asarray(array)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_arrays(tensors: Mapping[str, TorchTensor]) -> dict[str, Array]:
    """The tensors as the arrays that a `.safetensors` file is written from."""
    arrays = {}
    for name, tensor in tensors.items():
        if dtypes.name_of(tensor) in dtypes.NUMPY or tensor.is_floating_point():
            arrays[name] = as_array(tensor, repr(name))
        else:
            arrays[name] = tensor.numpy(force=True)
    return arrays


def state_of(model: Module) -> dict[str, TorchTensor]:
    """The model's own tensors, by their names in its `state_dict`."""
    state = model.state_dict(keep_vars=True)
    return {uncompiled(name): x for name, x in state.items() if isinstance(x, torch_tensor_type())}


def with_averages(
    tensors: Mapping[str, TorchTensor], averages: Mapping[int, TorchTensor]
) -> dict[str, TorchTensor]:
    """The tensors, of which each whose `id` is a key of `averages` is replaced by its average."""
    return {name: averages.get(id(tensor), tensor) for name, tensor in tensors.items()}


def averaged_state(
    model: Module,
    averages: Mapping[int, TorchTensor],
    applied: Callable[[], AbstractContextManager[None]],
) -> dict[str, TorchTensor]:
    """A model's `state_dict` with the averages in it, or only a PEFT model's adapter.

    Args:
        model: The model.
        averages: Each average, by the `id` of the tensor that it is the average of.
        applied: Opens a block in which the model holds the averages.
    """
    averaged = with_averages(state_of(model), averages)
    peft = sys.modules.get("peft")
    if peft and isinstance(model, peft.PeftModel):
        adapter = model.active_adapter
        # PEFT computes a learned prompt from the model itself.
        with applied():
            return dict(peft.get_peft_model_state_dict(model, averaged, adapter_name=adapter))
    return averaged


def owners_in(
    model: Module, averages: Mapping[str, Array], sources: Mapping[str, object], is_list: bool
) -> dict[str, TorchTensor]:
    """For each average of a stand-alone EMA, the model's tensor that it is the average of.

    That is the one in the memory of its source, which is what its last update was given. Without
    such sources, averages go by their names, and those of a list by their order.
    """
    state = {name: x for name, x in state_of(model).items() if x.is_floating_point()}
    by_address = {x.data_ptr(): x for x in state.values() if x.numel()}
    addresses = {n: x.data_ptr() for n, x in sources.items() if isinstance(x, torch_tensor_type())}
    if all(addresses.get(name) in by_address for name in averages):
        owners = {name: by_address[addresses[name]] for name in averages}
    elif is_list:
        parameters = [p for p in model.parameters() if p.is_floating_point()]
        if len(parameters) != len(averages):
            parameters = [p for p in parameters if p.requires_grad]
        owners = (
            dict(zip(averages, parameters, strict=False))
            if len(parameters) == len(averages)
            else {}
        )
    else:
        owners = {ours: state[theirs] for ours, theirs in match_names(averages, state).items()}
    placed = {name for name, x in owners.items() if tuple(x.shape) == averages[name].shape}
    if lost := [name for name in averages if name not in placed]:
        raise OptgraphError(f"the model has no tensor for the averages of {listing(lost)}")
    return owners
