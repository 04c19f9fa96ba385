"""Bring `optimizer.state` into line with the parameters as they are now.

A parameter's state is in `state[parameter]`, as in torch. The rest is in one more dict, `shared`,
under the graph's names.
"""

from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief, listing, warn
from optgraph.compiler import codecs, optimizers
from optgraph.compiler.optimizers.prodigy import SAMPLED
from optgraph.format import contract
from optgraph.format.contract import Count, Role, owner_of, role_of, slot_of
from optgraph.format.spec import SCALES, Parameter, Tensor, scales_shape
from optgraph.manifest.torch_names import match_names
from optgraph.runtime.arrays.layout import overlaps
from optgraph.torch.distributed.shards import stand_in
from optgraph.torch.groups.description import Description
from optgraph.torch.memory import tensors as _tensors
from optgraph.torch.memory.tensors import is_sharded, is_shared, local
from optgraph.torch.state import precision as _precision
from optgraph.torch.state import sampling as _sampling

States: TypeAlias = MutableMapping[Any, dict[str, Any]]


class MissingAttributeError(OptgraphError, AttributeError):
    pass


def follows_weights(slot: str) -> bool:
    """And so can start again from them."""
    return slot == "ema" or codecs.is_weight_part(slot)


@dataclass(frozen=True)
class Slot:
    """One tensor of state, and the dict that holds it."""

    # With the graph's name, and the whole shape.
    wanted: Tensor
    home: dict[str, Any]
    key: str
    # The model's tensor that it belongs to, or a stand-in for one that only the optimizer keeps.
    like: Any

    @property
    def kind(self) -> str:
        return slot_of(self.wanted.name)

    @property
    def owner(self) -> str:
        return owner_of(self.wanted.name)

    @property
    def tensor(self) -> Any:
        return self.home.get(self.key)

    @property
    def label(self) -> str:
        return f"the {slot_of(self.key)} of {self.owner!r}"

    @property
    def part(self) -> Tensor:
        """What this rank holds of it."""
        rows = self.wanted.shape[: len(self.wanted.shape) - self.like.ndim]
        return Tensor(self.wanted.name, (*rows, *local(self.like).shape), self.wanted.dtype)


def slots_of(description: Description, states: States, shared: dict[str, Any]) -> list[Slot]:
    """Kind by kind, the order in which a sweep walks through memory."""
    spec, tensors, slots = description.spec, description.tensors, []
    homes = {p.name: states.setdefault(tensors[p.name], {}) for p in description.trained}
    keys = {
        contract.tensor_name(slot, p.name): key
        for p in description.trained
        for slot, key in _precision.keys_of(spec, p, tensors[p.name]).items()
    }
    device = description.device
    parameters, coarse = {p.name: p for p in spec.parameters}, contract.coarse_slots(spec)
    for wanted in contract.state_tensors(spec):
        owner = owner_of(wanted.name)
        if role_of(wanted.name) in contract.WEIGHTS and owner in tensors:
            continue
        like = tensors.get(owner)
        if like is None:
            like = torch.empty(wanted.shape, device=device)
        elif contract.is_scales(wanted.name):  # each rank has blocks of its own
            wanted = replace(wanted, shape=scales_shape(local(like).shape))
            like = torch.empty((), device=local(like).device).expand(wanted.shape)
        elif wanted.name in coarse:
            like = stand_in(parameters[owner], contract.key_of(wanted.name), like)
        home, key = (homes[owner], keys[wanted.name]) if owner in homes else (shared, wanted.name)
        slots.append(Slot(wanted, home, key, like))
    return sorted(slots, key=lambda slot: slot_of(slot.wanted.name))


def check(
    description: Description, states: States, shared: dict[str, Any]
) -> tuple[list[Slot], list[Slot]]:
    """Refuse a state that cannot go on. Returns the slots that stay, and those to be made."""
    spec, tensors = description.spec, description.tensors
    steps = {
        p.name: _steps(description, p, states.get(tensors[p.name], {})) for p in description.trained
    }
    for name, like in contract.counters(spec).items():
        if name in shared and torch.as_tensor(shared[name]).shape != like.shape:
            raise OptgraphError(f"the state's {name} is not for this manifest's running states")
    for name in (x for x in contract.scalar_states(spec) if role_of(x) is Role.OVERALL):
        word = owner_of(name)
        users = (
            p for p in description.trained if (x := spec.groups[p.group].rule) and word in x.overall
        )
        if name not in shared and any(steps[p.name] for p in users):
            raise OptgraphError(f"the state has stepped, but its first group lacks {name!r}")
    slots = slots_of(description, states, shared)
    _rename_strays(slots, shared)
    kept, fresh = [], []
    for slot in slots:
        tensor, has_stepped = slot.tensor, steps.get(slot.owner, 0) > 0
        if tensor is None:
            fresh.append(slot)
        elif not isinstance(tensor, torch.Tensor):
            raise MissingAttributeError(f"{slot.label} is {brief(tensor)}, not a tensor")
        elif problem := _misfit(slot):
            if slot.kind == "running" or (has_stepped and not follows_weights(slot.kind)):
                raise OptgraphError(
                    f"{slot.label} {problem}; if the parameter was resized, resize its state "
                    "too, or delete optimizer.state[parameter] to start it afresh"
                )
            fresh.append(slot)
        else:
            kept.append(slot)
    return kept, fresh


def complete(description: Description, states: States, shared: dict[str, Any]) -> None:
    """Make what is missing. Tensors that are there stay as they are, offloaded ones too."""
    spec, tensors = description.spec, description.tensors
    _precision.convert(description, states)
    fresh = check(description, states, shared)[1]
    resized = [x.owner for x in fresh if x.kind == "ema" and x.tensor is not None]
    if resized and _averages(shared):
        warn(f"{listing(resized)} changed shape, so the average restarts from the weights")
    initial = {running.name: running.initial for running in spec.running}
    with torch.inference_mode(False), torch.no_grad():
        made = _tensors.zeros([slot.part for slot in fresh], [slot.like for slot in fresh])
        for slot, tensor in zip(fresh, made, strict=True):
            if slot.owner not in tensors:
                tensor.fill_(initial[slot.owner])
            elif codecs.is_copy(slot.kind) or (slot.kind == "ema" and _averages(shared)):
                _tensors.require_memory(slot.like, f"the parameter {slot.owner!r}")
                local(tensor).copy_(local(slot.like))
        for parameter in description.trained:
            _settle_counter(description, parameter, states[tensors[parameter.name]])
        for slot, tensor in zip(fresh, made, strict=True):
            slot.home[slot.key] = tensor
            if contract.is_scales(slot.wanted.name):
                slot.home[_precision.BLOCK_ORDER] = _precision.block_order(tensors[slot.owner])
        for parameter in description.trained:
            rule, tensor = spec.groups[parameter.group].rule, tensors[parameter.name]
            if rule and SAMPLED in rule.switches and not states[tensor]["step"]:
                _sampling.mark_left_out(states[tensor]["p0"], tensor, rule[SAMPLED])
        for name, zeros in contract.counters(spec).items():
            if not contract.is_by_parameter(name) and not torch.is_tensor(shared.get(name)):
                shared[name] = torch.tensor(shared.get(name, zeros), device="cpu")
        # Other processes may have begun an average that they share with this one.
        for state in (states[tensors[p.name]] for p in description.trained if spec.ema):
            if is_shared(state["ema"]) and not _averages(shared):
                shared[Count.EMA] += int(state["step"])


def unstarted(states: States, shared: Mapping[str, Any]) -> set[int]:
    """The `id`s of the tensors that no step has used yet."""
    homes = [x for x in states.values() if isinstance(x, dict) and not x.get("step", 1)]
    values = (x for home in homes for x in home.values())
    others = () if shared.get(Count.APPLIED) else shared.values()
    return {id(x) for x in (*values, *others) if torch.is_tensor(x) and not is_shared(x)}


def fit(description: Description, slots: Iterable[Slot], foreign: Collection[int] = ()) -> None:
    """Replace, one at a time, each tensor that a kernel cannot use or whose `id` is `foreign`."""
    slots = list(slots)
    spans = {slot.wanted.name: _tensors.span(slot.tensor) for slot in slots}
    spans |= {
        Role.PARAM.of(p.name): _tensors.span(description.tensors[p.name])
        for p in description.spec.parameters
    }
    for slot in slots:
        _tensors.require_memory(slot.tensor, slot.label)
    entangled = {name for pair in overlaps(spans) for name in pair}
    with torch.inference_mode(False), torch.no_grad():
        for slot in slots:
            old, like = local(slot.tensor), local(slot.like)
            is_alike = (dtypes.name_of(old), old.device) == (slot.wanted.dtype, like.device)
            is_own = id(slot.tensor) not in foreign and slot.wanted.name not in entangled
            if not (is_own and is_alike and _tensors.is_dense(old, like)):
                part = _tensors.empty(slot.part, like).copy_(old)
                slot.home[slot.key] = _tensors.sharded_like(part, slot.like)


def drop_strays(description: Description, slots: Iterable[Slot], shared: dict[str, Any]) -> None:
    """Loaded averages wait for `include_buffers` until the next step."""
    strays = _strays(slots, shared) if description.spec.ema else []
    lost = [owner_of(key) for key in strays if slot_of(key) in ("ema", "running")]
    if waiting := [name for name in lost if name not in description.disposable]:
        raise OptgraphError(
            f"the loaded state has averages of {listing(waiting)}; call ema.include_buffers(model) "
            "to go on with them, or load it with keep_settings=True to drop them"
        )
    if lost:
        warn(f"the optimizer has no buffer for the averages of {listing(lost)}, which are dropped")
    for key in strays:
        del shared[key]


def postpone_averages(
    description: Description, states: States, shared: dict[str, Any], loaded: Iterable[Slot]
) -> None:
    """One that a load lacked must start from the model's weights, which may be loaded later."""
    names = {slot.wanted.name for slot in loaded}
    for slot in slots_of(description, states, shared) if _averages(shared) else ():
        if slot.kind == "ema" and slot.wanted.name not in names:
            del slot.home[slot.key]


def weight_parts(state: Mapping[Any, Any]) -> set[str]:
    return {key for key in state if codecs.is_weight_part(str(key))}


def drop_weight_parts(description: Description, states: States) -> None:
    """Those of another precision or dtype, which the next step would leave behind."""
    for parameter in description.trained:
        state = states[description.tensors[parameter.name]]
        if parts := weight_parts(state):
            kept = {_precision.key_of(description.spec, parameter, x) for x in parameter.slots}
            for key in parts - kept:
                del state[key]


def _averages(shared: Mapping[str, Any]) -> bool:
    return bool(shared.get(Count.EMA, 0))


def _misfit(slot: Slot) -> str | None:
    if tuple(slot.tensor.shape) != slot.wanted.shape:
        return f"has the shape {list(slot.tensor.shape)}, expected {list(slot.wanted.shape)}"
    if tuple(local(slot.tensor).shape) != slot.part.shape or (
        is_sharded(slot.tensor) != is_sharded(slot.like)
    ):
        return "is not sharded as its parameter is"
    return None


def _steps(description: Description, parameter: Parameter, state: Mapping[str, Any]) -> int:
    """Refuses a moment that would restart from zero at a late step, and give huge updates."""
    optimizer = optimizers.of_group(description.spec.groups[parameter.group])
    every = _precision.keys_of(description.spec, parameter, description.tensors[parameter.name])
    moments = {slot: key for slot, key in every.items() if not follows_weights(slot)}
    if optimizer.torch_first_step:
        first = optimizer.torch_first_step[0]
        has_begun = state.get(first, state.get(first + _precision.CODES)) is not None
        steps = int(state.get("step", has_begun)) * (has_begun or not moments)
        if not (has_begun and parameter.has_blocks):
            return steps
        state = {**state, "step": steps}
    if not optimizer.torch_needs_step:
        state = {"step": any(state.get(key) is not None for key in moments.values()), **state}
    keys = [key for slot, key in moments.items() if not optimizer.slot(slot).may_restart]
    keys += _scalars(description, parameter)
    steps = int(state.get("step", 0))
    lacking = [key for key in (*keys, "step") if state.get(key) is None]
    if lacking and (steps or set(keys) - set(lacking)):
        raise OptgraphError(
            f"the state of {parameter.name!r} lacks {listing(lacking)}; "
            "is it another kind of optimizer's?"
        )
    return steps


def _scalars(description: Description, parameter: Parameter) -> tuple[str, ...]:
    rule = description.spec.groups[parameter.group].rule
    return rule.scalars if rule else ()


def _settle_counter(description: Description, parameter: Parameter, state: dict[str, Any]) -> None:
    spec, steps = description.spec, _steps(description, parameter, state)
    if not torch.is_tensor(state.get("step")) or int(state["step"]) != steps:
        state["step"] = torch.tensor(steps, device="cpu")
    optimizer = optimizers.of_group(spec.groups[parameter.group])
    for key in _scalars(description, parameter):
        if getattr(value := state.get(key), "dtype", None) != torch.float64:
            state[key] = torch.tensor(float(value or 0), dtype=torch.float64, device="cpu")
    first = optimizer.torch_first_step
    if first and not steps and all(map(follows_weights, parameter.slots)):
        # Never filled, though steps will now be counted.
        for key in (first[0], first[0] + _precision.CODES, first[0] + SCALES):
            state.pop(key, None)


def _strays(slots: Iterable[Slot], shared: Mapping[str, Any]) -> list[str]:
    wanted = {slot.key for slot in slots if slot.home is shared}
    return [key for key in shared if contract.is_tensor(key) and key not in wanted]


def _rename_strays(slots: list[Slot], shared: dict[str, Any]) -> None:
    """They were saved under another wrapper's names."""
    strays = _strays(slots, shared)
    lacking = {slot.owner for slot in slots if slot.home is shared and slot.tensor is None}
    owners = match_names({owner_of(key) for key in strays}, lacking)
    for key in strays:
        if new := owners.get(owner_of(key)):
            shared[contract.with_owner(key, new)] = shared.pop(key)
