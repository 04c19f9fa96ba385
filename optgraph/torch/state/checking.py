"""Whether `optimizer.state` can go on with the parameters as they are now."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from optgraph.base.errors import OptgraphError, brief, listing
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.spec import Parameter
from optgraph.manifest.torch_names import match_names
from optgraph.runtime.state.starting import essential_slots, follows_weights
from optgraph.torch.aliases import SharedState, State, States
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import is_sharded, local
from optgraph.torch.state.keys import CODES, PIECE_ROWS, key_of, keys_of, piece_rows
from optgraph.torch.state.slots import Slot, slots_of


class MissingAttributeError(OptgraphError, AttributeError):
    """Raised where torch would raise an `AttributeError`, or where `hasattr` must say no."""


class CheckedSlots(NamedTuple):
    # Those whose tensors stay.
    kept: list[Slot]
    # Those that need a new tensor.
    missing: list[Slot]


def check_state(description: Description, states: States, shared: SharedState) -> CheckedSlots:
    """Refuse a state that cannot go on, and sort the slots of one that can."""
    steps = {
        p.name: steps_taken(description, p, states.get(description.tensors[p.name], {}))
        for p in description.trained
    }
    _check_shared_state(description, shared, steps)
    slots = slots_of(description, states, shared)
    _rename_strays(slots, shared)
    checked = CheckedSlots([], [])
    for slot in slots:
        if slot.tensor is None:
            checked.missing.append(slot)
        elif not isinstance(slot.tensor, torch.Tensor):
            raise MissingAttributeError(f"{slot.label} is {brief(slot.tensor)}, not a tensor")
        elif problem := _misfit(slot):
            has_stepped = steps.get(slot.owner, 0) > 0
            if slot.kind == "running" or (has_stepped and not follows_weights(slot.kind)):
                raise OptgraphError(
                    f"{slot.label} {problem}; if the parameter was resized, resize its state "
                    "too, or delete optimizer.state[parameter] to start it afresh"
                )
            checked.missing.append(slot)
        else:
            checked.kept.append(slot)
    return checked


def steps_taken(description: Description, parameter: Parameter, state: State) -> int:
    """A parameter's count of steps, which is inferred where torch's class keeps none.

    It refuses a state that has only some of what its rule needs to go on.
    """
    if not state:
        return 0
    spec, algorithm = description.spec, description.algorithm_of(parameter)
    keys = keys_of(spec, parameter, description.tensors[parameter.name])
    moments = [key for slot, key in keys.items() if not follows_weights(slot)]
    count = state.get("step")
    if count and algorithm.definition.matrix:
        _require_same_matrices(description, parameter, state)
    if algorithm.first_step:
        buffer = algorithm.first_step[0]
        has_buffer = state.get(buffer, state.get(buffer + CODES)) is not None
        if moments and not has_buffer:
            return 0
        count = int(state.get("step", has_buffer))
        # A plain buffer is all of its state. Codes need their scales too.
        if not (has_buffer and parameter.has_blocks):
            return count
    elif "step" not in state and not algorithm.needs_step:
        count = any(state.get(key) is not None for key in moments)

    needed = [keys[slot] for slot in essential_slots(spec, parameter)]
    needed += scalar_keys(description, parameter)
    lacking = [key for key in needed if state.get(key) is None]
    is_partial = len(lacking) < len(needed)
    if count is None:
        lacking.append("step")
    steps = 0 if count is None else int(count)
    if lacking and (steps or is_partial):
        raise OptgraphError(
            f"the state of {parameter.name!r} lacks {listing(lacking)}; "
            "is it another kind of optimizer's?"
        )
    return steps


def _require_same_matrices(description: Description, parameter: Parameter, state: State) -> None:
    """Refuse settings that add, drop or cut anew a matrix rule's states once those have stepped.

    The others may have no meaning without them, as SOAP's moments have none without its bases.
    """
    spec, definition = description.spec, description.algorithm_of(parameter).definition
    remedy = "restore that, or delete optimizer.state[parameter] to start it afresh"
    # Without states that are by piece, any split can go on from any other.
    had, has = torch.as_tensor(state.get(PIECE_ROWS, ())).tolist(), piece_rows(parameter)
    if had != has:
        raise OptgraphError(
            f"the state of {parameter.name!r} is for split_rows={had or None}, and its group has "
            f"{has or None}; {remedy}"
        )
    for word in definition.slots:
        slot, settings = definition.key_of(word), definition.settings_that_keep(word)
        key, is_kept = key_of(spec, parameter, slot), slot in parameter.slots
        if settings and (key in state) != is_kept:
            found = (
                f"lacks {key!r}, which its group"
                if is_kept
                else f"has {key!r}, which its group no longer"
            )
            raise OptgraphError(
                f"the state of {parameter.name!r} {found} keeps; if {' or '.join(settings)} has "
                f"changed, {remedy}"
            )


def scalar_keys(description: Description, parameter: Parameter) -> tuple[str, ...]:
    """The keys of the states that hold one number for this parameter."""
    rule = description.spec.groups[parameter.group].rule
    return rule.scalars if rule else ()


def stray_keys(slots: Iterable[Slot], shared: SharedState) -> list[str]:
    """The keys of the tensors in the shared state for which the step has no slot."""
    wanted = {slot.key for slot in slots if slot.home is shared}
    return [key for key in shared if contract.is_tensor(key) and key not in wanted]


def _check_shared_state(
    description: Description, shared: SharedState, steps: dict[str, int]
) -> None:
    spec = description.spec
    for name, like in contract.counters(spec).items():
        if name in shared and torch.as_tensor(shared[name]).shape != like.shape:
            raise OptgraphError(f"the state's {name} is not for this manifest's running states")
        if role_of(name) is not Role.OVERALL or name in shared:
            continue
        for parameter in description.trained:
            rule = spec.groups[parameter.group].rule
            if rule and owner_of(name) in rule.overall and steps[parameter.name]:
                raise OptgraphError(f"the state has stepped, but its first group lacks {name!r}")


def _misfit(slot: Slot) -> str | None:
    """Why the slot's tensor cannot serve, if it cannot."""
    tensor = slot.tensor
    if tuple(tensor.shape) != slot.wanted.shape:
        return f"has the shape {list(tensor.shape)}, expected {list(slot.wanted.shape)}"
    has_own_part = tuple(local(tensor).shape) == slot.wanted_part.shape
    if not has_own_part or is_sharded(tensor) != is_sharded(slot.like):
        return "is not sharded as its parameter is"
    return None


def _rename_strays(slots: list[Slot], shared: SharedState) -> None:
    """Find the buffers' tensors that were saved under a wrapper's names, such as DDP's."""
    strays = stray_keys(slots, shared)
    lacking = {slot.owner for slot in slots if slot.home is shared and slot.tensor is None}
    owners = match_names({owner_of(key) for key in strays}, lacking)
    for key in strays:
        if new := owners.get(owner_of(key)):
            shared[contract.with_owner(key, new)] = shared.pop(key)
