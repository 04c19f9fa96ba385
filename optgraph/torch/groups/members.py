"""The model's tensors that an optimizer knows of."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from optgraph.torch.aliases import ParamGroup

# A buffer's module and its key there. The tensor itself is not kept, since `.to()` replaces it.
BufferPlace: TypeAlias = tuple[torch.nn.Module, str]


def parameters_of(groups: Sequence[ParamGroup]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def parameter_names(groups: Sequence[ParamGroup]) -> list[str]:
    """In the order of `parameters_of`. A parameter that was given no name has its number."""
    names: list[str] = []
    for group in groups:
        given, count = group.get("param_names") or (), len(group["params"])
        numbers = range(len(names), len(names) + count)
        names += map(str, given if len(given) == count else numbers)
    return names


def place_of_buffer(model: torch.nn.Module, name: str) -> BufferPlace:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def buffers_at(places: Mapping[str, BufferPlace]) -> dict[str, torch.Tensor | None]:
    """The tensors that are in these places now. A module may have dropped one."""
    return {name: getattr(module, key, None) for name, (module, key) in places.items()}


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and parameters, a tied parameter under each of its names."""
    return dict(model.named_buffers()) | dict(model.named_parameters(remove_duplicate=False))
