"""Where each tensor of a step's state is kept.

A parameter's state is in `optimizer.state[parameter]`, as in torch. The rest is in one more dict,
the shared state, under the graph's names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of, slot_of, tensor_name
from optgraph.format.spec import Tensor, scales_shape
from optgraph.runtime.arrays.store import Store
from optgraph.torch.aliases import SharedState, State, States
from optgraph.torch.distributed.shards import stand_in
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.tensors import local
from optgraph.torch.state.keys import keys_of


@dataclass(frozen=True)
class Slot:
    """The place of one tensor of state, and what should be in it."""

    # With the graph's name, and the whole shape.
    wanted: Tensor
    # The dict that holds it, under `key`.
    home: State | SharedState
    key: str
    # What it is laid out and sharded like: its weight, or a stand-in without memory.
    like: torch.Tensor

    @property
    def kind(self) -> str:
        """Such as "m", "ema" or "running"."""
        return slot_of(self.wanted.name)

    @property
    def owner(self) -> str:
        """The name of the model's tensor that it belongs to."""
        return owner_of(self.wanted.name)

    @property
    def tensor(self) -> Any:
        """What is there now. Until the state has been checked, that may be anything or None."""
        return self.home.get(self.key)

    @property
    def label(self) -> str:
        """How errors name it."""
        return f"the {slot_of(self.key)} of {self.owner!r}"

    @property
    def wanted_part(self) -> Tensor:
        """What this rank should hold of it."""
        rows = self.wanted.shape[: len(self.wanted.shape) - self.like.ndim]
        return Tensor(self.wanted.name, (*rows, *local(self.like).shape), self.wanted.dtype)


def slots_of(description: Description, states: States, shared: SharedState) -> list[Slot]:
    """All the slots of a step, kind by kind, which is the order in which a sweep walks memory."""
    spec, tensors, device = description.spec, description.tensors, description.device
    parameters, coarse = {p.name: p for p in spec.parameters}, contract.coarse_slots(spec)
    homes = {p.name: states.setdefault(tensors[p.name], {}) for p in description.trained}
    keys = _keys_by_name(description)
    slots = []
    for wanted in contract.state_tensors(spec):
        name, owner = wanted.name, owner_of(wanted.name)
        if role_of(name) in contract.WEIGHTS and owner in tensors:
            continue  # The model holds it.
        if owner not in tensors:
            like = torch.empty(wanted.shape, device=device)
        elif contract.is_scales(name):
            # Each rank has blocks of its own.
            part = local(tensors[owner])
            wanted = replace(wanted, shape=scales_shape(part.shape))
            like = torch.empty((), device=part.device).expand(wanted.shape)
        elif name in coarse:
            like = stand_in(parameters[owner], contract.key_of(name), tensors[owner])
        else:
            like = tensors[owner]
        home, key = (homes[owner], keys[name]) if owner in homes else (shared, name)
        slots.append(Slot(wanted, home, key, like))
    return sorted(slots, key=lambda slot: slot.kind)


def model_inputs(description: Description) -> dict[str, torch.Tensor]:
    """The model's own tensors that a step reads, by their names in the graph."""
    spec, tensors = description.spec, description.tensors
    weights = {Role.PARAM.of(p.name): tensors[p.name] for p in spec.parameters}
    running = [x.name for x in spec.running if x.name in tensors]
    return weights | {Role.RUNNING.of(name): tensors[name] for name in running}


def store_of(
    description: Description,
    states: States,
    shared: SharedState,
    new: Mapping[str, torch.Tensor] | None = None,
) -> Store[torch.Tensor]:
    """The model and the state for the runtime, with `new` tensors that are not in place yet."""
    tensors = dict(shared)
    for name, key in _keys_by_name(description).items():
        tensors[name] = states.get(description.tensors[owner_of(name)], {}).get(key)
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return Store(
        description.spec, present | model_inputs(description) | {**(new or {})}, TORCH_TENSORS
    )


def _keys_by_name(description: Description) -> dict[str, str]:
    """The key in its parameter's state of each tensor that the graph names."""
    return {
        tensor_name(slot, p.name): key
        for p in description.trained
        for slot, key in keys_of(description.spec, p, description.tensors[p.name]).items()
    }
