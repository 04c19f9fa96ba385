"""Masters that a load has joined from split ones, while the model may still be loaded.

A split master is its bfloat16 weight and a *rest* of 8 or 16 more bits, and only the rest is in the
optimizer's state. A load into an optimizer with whole masters joins each rest to the weight that
the model has then. If the model is loaded afterwards, that master is wrong. So the rests are kept
until the first step, and a master that no longer rounds to its weight is joined again.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

from optgraph.format import codecs
from optgraph.torch.aliases import States
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import local, require_memory
from optgraph.torch.state.precision import how_held, unpacked

(_MASTER,) = codecs.MASTER.parts


class Rest(NamedTuple):
    codec: codecs.Codec
    tensor: torch.Tensor


# By the parameter.
Rests: TypeAlias = dict[torch.Tensor, Rest]
# With each codec's name in its place, so that a pickle names no class of ours.
PlainRests: TypeAlias = Mapping[torch.Tensor, tuple[str, torch.Tensor]]


def set_aside(description: Description, loaded: States) -> Rests:
    """Copies of the loaded rests that are about to become whole masters."""
    rests = {}
    for parameter in description.trained:
        if _MASTER not in parameter.slots:
            continue
        weight = description.tensors[parameter.name]
        held = how_held(description.spec, parameter, "param", loaded.get(weight, {}))
        if held and held.codec.is_packed and held.codec.dtype == parameter.dtype:
            rests[weight] = Rest(held.codec, local(loaded[weight][held.parts[0]]).cpu().clone())
    return rests


def still_needed(rests: Rests, old: States, loaded: States) -> Rests:
    """The rests whose masters a further load brings back, as one that only moves them does."""
    return {
        weight: rest
        for weight, rest in rests.items()
        if loaded.get(weight, {}).get(_MASTER) is old.get(weight, {}).get(_MASTER)
    }


def rejoin(rests: Rests, states: States, is_glance: bool = False) -> None:
    """Join each master again where its weight has changed.

    With `is_glance`, only a weight's last row shows whether it has changed, which is quick.
    """
    for parameter, (codec, rest) in rests.items():
        stored = states.get(parameter, {}).get(_MASTER)
        if not isinstance(stored, torch.Tensor):
            continue
        weight, master = local(parameter).detach(), local(stored)
        if not (master.shape == weight.shape == rest.shape and weight.dtype == torch.bfloat16):
            continue
        for tensor in (weight, master):
            require_memory(tensor, "a weight or its master")
        rows = slice(-1, None) if is_glance and weight.ndim else ...
        if not _rounds_to(master[rows], weight[rows]).all():
            joined = unpacked(codec, [weight, rest], "float32").to(master.device)
            master.copy_(torch.where(_rounds_to(master, weight), master, joined))


def as_plain(rests: Rests) -> PlainRests:
    return {weight: (rest.codec.name, rest.tensor) for weight, rest in rests.items()}


def from_plain(rests: PlainRests) -> Rests:
    return {weight: Rest(codecs.CODECS[name], tensor) for weight, (name, tensor) in rests.items()}


def _rounds_to(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return master.to(weight.dtype) == weight.to(master.device)
