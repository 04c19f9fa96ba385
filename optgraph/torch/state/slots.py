"""Where each tensor of a step's state is kept.

A parameter's state is in `optimizer.state[parameter]`, as in torch. The rest is in one more dict,
the shared state, under the graph's names.
"""

import operator
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from optgraph.format import contract
from optgraph.format.contract import CUSTOM_SLOT, Role, owner_of, role_of, slot_of, tensor_name
from optgraph.format.matrices import ELEMENT
from optgraph.format.spec import SCALES, Parameter, Tensor, scales_shape
from optgraph.runtime.arrays.store import Store
from optgraph.torch.aliases import SharedState, State, States
from optgraph.torch.distributed.shards import stand_in
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.library import TORCH_TENSORS
from optgraph.torch.memory.tensors import is_sharded, local
from optgraph.torch.state.keys import keys_of


class Slot(NamedTuple):
    """The place of one tensor of state, and what should be in it."""

    # With the graph's name, and the whole shape.
    wanted: Tensor
    # Such as "m", "ema" or "running".
    kind: str
    # The name of the model's tensor that it belongs to.
    owner: str
    # The dict that holds it, under `key`.
    home: State | SharedState
    key: str
    # What it is laid out and sharded like: its weight, or a stand-in without memory.
    like: torch.Tensor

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
        if self.wanted.shape == local(self.like).shape:
            return self.wanted
        rows = self.wanted.shape[: len(self.wanted.shape) - self.like.ndim]
        return Tensor(self.wanted.name, (*rows, *local(self.like).shape), self.wanted.dtype)


def slots_of(description: Description, states: States, shared: SharedState) -> list[Slot]:
    """All the slots of a step, kind by kind, which is the order in which a sweep walks memory."""
    spec, tensors, keys = description.spec, description.tensors, _keys_by_owner(description)
    slots = []
    for parameter in spec.parameters:
        owner, weight = parameter.name, tensors[parameter.name]
        own_keys = keys.get(owner)
        home = shared if own_keys is None else states.setdefault(weight, {})
        for slot, dtype in parameter.slots.items():
            name, (shape, like) = tensor_name(slot, owner), _shape_and_like(parameter, slot, weight)
            kind, key = slot.removeprefix(CUSTOM_SLOT), name if own_keys is None else own_keys[slot]
            slots.append(Slot(Tensor(name, shape, dtype), kind, owner, home, key, like))
    for wanted in contract.state_tensors(replace(spec, parameters=())):
        name, owner = wanted.name, owner_of(wanted.name)
        if owner not in tensors:
            like = torch.empty(wanted.shape, device=description.device)
        elif role_of(name) is Role.RUNNING:
            continue  # The model holds it.
        else:
            like = tensors[owner]
        slots.append(Slot(wanted, slot_of(name), owner, shared, name, like))
    return sorted(slots, key=operator.attrgetter("kind"))


def _shape_and_like(
    parameter: Parameter, slot: str, weight: torch.Tensor
) -> tuple[tuple[int, ...], torch.Tensor]:
    """The shape of one of a parameter's slots, and what it is laid out and sharded like."""
    if slot.endswith(SCALES):
        # Each rank has blocks of its own.
        shape = scales_shape(local(weight).shape)
        return shape, torch.empty((), device=local(weight).device).expand(shape)
    if parameter.matrices and parameter.matrices.extent_of(slot) != ELEMENT:
        return parameter.shape_of(slot), stand_in(parameter, slot, weight)
    return parameter.shape_of(slot), weight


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
    for owner, keys in _keys_by_owner(description).items():
        if state := states.get(description.tensors[owner]):
            tensors |= {tensor_name(slot, owner): state.get(key) for slot, key in keys.items()}
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return Store(
        description.spec, present | model_inputs(description) | {**(new or {})}, TORCH_TENSORS
    )


def _keys_by_owner(description: Description) -> dict[str, dict[str, str]]:
    """What `keys_of` gives for each trained parameter, by the parameter's name."""
    by_kind: dict[Hashable, dict[str, str]] = {}
    by_owner = {}
    for parameter in description.trained:
        weight = description.tensors[parameter.name]
        kind = parameter.group, is_sharded(weight), *parameter.slots.items()
        if kind not in by_kind:
            by_kind[kind] = keys_of(description.spec, parameter, weight)
        by_owner[parameter.name] = by_kind[kind]
    return by_owner
