"""Masters that a load joined from split ones, while the model's weights may still be loaded.

A split master is its weight and a *rest*, and only the rest is in the optimizer's state. So the
rests are kept until the first step, and a master that no longer fits its weight is joined again.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

from optgraph.compiler import codecs
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import local, require_memory
from optgraph.torch.state import precision as _precision
from optgraph.torch.state.slots import States

(_MASTER,) = codecs.MASTER.parts


class Rest(NamedTuple):
    codec: codecs.Codec
    tensor: torch.Tensor


# By the parameter.
Rests: TypeAlias = dict[torch.Tensor, Rest]


def set_aside(description: Description, loaded: States) -> Rests:
    """Copies of those that are about to become whole masters."""
    rests = {}
    for parameter in (p for p in description.trained if _MASTER in p.slots):
        weight = description.tensors[parameter.name]
        held = _precision.weight_storage(description.spec, parameter, loaded.get(weight, {}))
        if held and held.codec.is_packed and held.codec.dtype == parameter.dtype:
            rests[weight] = Rest(held.codec, local(loaded[weight][held.parts[0]]).cpu().clone())
    return rests


def still_needed(rests: Rests, old: States, loaded: States) -> Rests:
    """Those whose masters a load brings back, as when a framework saves and loads to move them."""
    return {
        weight: rest
        for weight, rest in rests.items()
        if loaded.get(weight, {}).get(_MASTER) is old.get(weight, {}).get(_MASTER)
    }


def rejoin(rests: Mapping[torch.Tensor, Rest], states: States, glance: bool = False) -> None:
    """With `glance`, only a weight's last row shows whether it has changed, which is quick."""
    for parameter, (codec, rest) in rests.items():
        weight, master = local(parameter).detach(), local(states.get(parameter, {}).get(_MASTER))
        is_alike = torch.is_tensor(master) and master.shape == weight.shape == rest.shape
        if not (is_alike and weight.dtype == torch.bfloat16):
            continue
        for tensor in (weight, master):
            require_memory(tensor, "a weight or its master")
        rows = slice(-1, None) if glance and weight.ndim else ...
        if not _fits(master[rows], weight[rows]).all():
            joined = _precision.joined(codec, weight, rest).to(master.device)
            master.copy_(torch.where(_fits(master, weight), master, joined))


def _fits(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return master.to(weight.dtype) == weight.to(master.device)
