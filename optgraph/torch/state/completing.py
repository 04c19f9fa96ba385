"""Bring `optimizer.state` into line with the parameters as they are now."""

import itertools
from collections.abc import Collection, Iterable

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.format import codecs, contract
from optgraph.format.averages import decay_of, is_average
from optgraph.format.contract import Role, owner_of, role_of, slot_of, updates_of
from optgraph.format.spec import SCALES, Parameter
from optgraph.optimizers.prodigy import SAMPLED
from optgraph.runtime.arrays.layout import overlaps
from optgraph.runtime.state.starting import follows_weights, give_starting_values
from optgraph.torch.aliases import SharedState, State, States
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import (
    empty_part,
    is_dense,
    is_shared,
    local,
    require_memory,
    sharded_like,
    span,
    zeros_like_each,
)
from optgraph.torch.state.checking import check_state, scalar_keys, steps_taken, stray_keys
from optgraph.torch.state.keys import (
    BLOCK_ORDER,
    CODES,
    PIECE_ROWS,
    guard_keys,
    key_of,
    master_keys,
    piece_rows,
)
from optgraph.torch.state.precision import block_order_of, convert_states
from optgraph.torch.state.sampling import mark_left_out
from optgraph.torch.state.slots import Slot, slots_of, store_of


def complete_state(
    description: Description, states: States, shared: SharedState
) -> list[torch.Tensor]:
    """Make the state that is missing, and return the new tensors, which need no `lay_out`.

    Tensors that are there stay, offloaded ones too.
    """
    spec, tensors = description.spec, description.tensors
    convert_states(description, states)
    missing = check_state(description, states, shared).missing
    begun = _begun_averages(description, shared)
    resized = {x.owner: None for x in missing if x.kind in begun and x.tensor is not None}
    if resized:
        warn(f"{listing([*resized])} changed shape, so the average restarts from the weights")

    # The state has no history, and stays usable even if it is made under inference_mode.
    with torch.inference_mode(False), torch.no_grad():
        made = _new_tensors(description, missing, states, shared)
        # The counters come first, since a count may be inferred from which moments are there.
        for parameter in description.trained:
            _settle_counters(description, parameter, states[tensors[parameter.name]])
        for slot, tensor in zip(missing, made, strict=True):
            slot.home[slot.key] = tensor
            if slot.kind.endswith(SCALES):
                slot.home[BLOCK_ORDER] = block_order_of(tensors[slot.owner])
        for parameter in description.trained:
            rule, weight = spec.groups[parameter.group].rule, tensors[parameter.name]
            if rule and SAMPLED in rule.switches and not states[weight]["step"]:
                mark_left_out(states[weight]["p0"], weight, rule[SAMPLED])
            if rows := piece_rows(parameter):
                states[weight][PIECE_ROWS] = torch.tensor(rows)
            else:
                states[weight].pop(PIECE_ROWS, None)
        _settle_shared_counters(description, states, shared)
    return made


def lay_out(description: Description, slots: Iterable[Slot], foreign: Collection[int] = ()) -> None:
    """Replace by a copy each tensor that a kernel cannot use, or whose `id` is in `foreign`.

    They go one at a time, so that an old tensor can be freed before the next copy is made.
    """
    slots = list(slots)
    if not slots:
        return
    for slot in slots:
        require_memory(slot.tensor, slot.label)
    spans = {slot.wanted.name: span(slot.tensor) for slot in slots}
    for parameter in description.spec.parameters:
        spans[Role.PARAM.of(parameter.name)] = span(description.tensors[parameter.name])
    overlapping = {name for pair in overlaps(spans) for name in pair}
    with torch.inference_mode(False), torch.no_grad():
        for slot in slots:
            old, like = local(slot.tensor), local(slot.like)
            is_alike = (dtypes.name_of(old), old.device) == (slot.wanted.dtype, like.device)
            is_own = id(slot.tensor) not in foreign and slot.wanted.name not in overlapping
            if not (is_own and is_alike and is_dense(old, like)):
                part = empty_part(slot.wanted_part, like).copy_(old)
                slot.home[slot.key] = sharded_like(part, slot.like)


def drop_outdated_masters(description: Description, states: States) -> None:
    """Remove masters of another precision or dtype, which the next step would leave behind."""
    for parameter in description.trained:
        state = states[description.tensors[parameter.name]]
        if present := master_keys(state):
            kept = {key_of(description.spec, parameter, slot) for slot in parameter.slots}
            for key in present - kept:
                del state[key]


def drop_stray_averages(
    description: Description, slots: Iterable[Slot], shared: SharedState
) -> None:
    """Remove the averages of buffers that are gone. A step calls this.

    Loaded averages wait until then for `include_buffers`, and are refused if it has not come.
    """
    if not description.spec.ema:
        return
    strays = stray_keys(slots, shared)
    kinds = {"running", *(ema.slot for ema in description.spec.emas)}
    lost = [*dict.fromkeys(owner_of(key) for key in strays if slot_of(key) in kinds)]
    if waiting := [name for name in lost if name not in description.disposable]:
        raise OptgraphError(
            f"the loaded state has averages of {listing(waiting)}; call ema.include_buffers(model) "
            "to go on with them, or load it with keep_settings=True to drop them"
        )
    if lost:
        warn(f"the optimizer has no buffer for the averages of {listing(lost)}, which are dropped")
    for key in strays:
        del shared[key]


def drop_unkept_averages(description: Description, states: States, shared: SharedState) -> None:
    """Remove the loaded averages that this optimizer does not keep. A step calls this.

    The step leaves them behind, and a later run that has them again would take them for current.
    """
    kept = {ema.slot for ema in description.spec.emas}
    counted = (owner_of(key) for key in shared if role_of(key) is Role.COUNT)
    for slot in [x for x in counted if is_average(x) and x not in kept]:
        for state in states.values():
            if isinstance(state, dict):
                state.pop(slot, None)
        for key in [x for x in shared if contract.is_tensor(x) and slot_of(x) == slot]:
            del shared[key]
        del shared[updates_of(slot)]
        shared.pop(decay_of(slot), None)


def postpone_new_averages(
    description: Description, states: States, shared: SharedState, loaded: Iterable[Slot]
) -> None:
    """Remove the averages that a load lacked, so that they start from the weights later.

    The model may be loaded after the optimizer.
    """
    if not (begun := _begun_averages(description, shared)):
        return
    names = {slot.wanted.name for slot in loaded}
    for slot in slots_of(description, states, shared):
        if slot.kind in begun and slot.wanted.name not in names:
            del slot.home[slot.key]


def _begun_averages(description: Description, shared: SharedState) -> set[str]:
    """The slots of the averages that have had their first update."""
    return {ema.slot for ema in description.spec.emas if shared.get(updates_of(ema.slot), 0)}


def _new_tensors(
    description: Description, slots: list[Slot], states: States, shared: SharedState
) -> list[torch.Tensor]:
    """A tensor for each slot, with its starting values."""
    if not slots:
        return []
    begun = _begun_averages(description, shared)
    for slot in slots:
        if codecs.is_copy(slot.kind) or slot.kind in begun:
            require_memory(slot.like, f"the parameter {slot.owner!r}")
    made = zeros_like_each([slot.wanted_part for slot in slots], [slot.like for slot in slots])
    by_name = {slot.wanted.name: tensor for slot, tensor in zip(slots, made, strict=True)}
    give_starting_values(store_of(description, states, shared, by_name), by_name)
    return made


def _settle_counters(description: Description, parameter: Parameter, state: State) -> None:
    """Give a parameter's count of steps and its other single numbers the form of ours."""
    steps = steps_taken(description, parameter, state)
    if not torch.is_tensor(state.get("step")) or int(state["step"]) != steps:
        state["step"] = torch.tensor(steps, device="cpu")
    for key in (*scalar_keys(description, parameter), *guard_keys(description.spec)):
        value = state.get(key)
        if getattr(value, "dtype", None) != torch.float64:
            state[key] = torch.tensor(float(value or 0), dtype=torch.float64, device="cpu")
    first_step = description.algorithm_of(parameter).first_step
    if first_step and not steps and all(map(follows_weights, parameter.slots)):
        # The rule has no use for this buffer now. Left empty, it would later pass for a filled one.
        buffer = first_step[0]
        for key in (buffer, buffer + CODES, buffer + SCALES):
            state.pop(key, None)


def _settle_shared_counters(description: Description, states: States, shared: SharedState) -> None:
    for name, zeros in contract.counters(description.spec).items():
        if not contract.is_by_parameter(name) and not torch.is_tensor(shared.get(name)):
            shared[name] = torch.tensor(shared.get(name, zeros), device="cpu")
    # Other processes may have begun an average that they share with this one.
    for ema, parameter in itertools.product(description.spec.emas, description.trained):
        state, counter = states[description.tensors[parameter.name]], updates_of(ema.slot)
        if is_shared(state[ema.slot]) and not shared[counter]:
            shared[counter] += int(state["step"])
