"""Rules for which torch counts no steps, though their first step is unlike the others.

`torch.optim.SGD` with `dampening` is one. It knows a first step by the missing "momentum_buffer",
where we know it by a "step" of 0. These functions translate between the two.
"""

from collections.abc import Iterator, Sequence

from optgraph.base.errors import OptgraphError
from optgraph.torch.algorithm import BUILT_IN
from optgraph.torch.aliases import ParamGroup, States
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.state.keys import CODES


def optional_keys() -> set[str]:
    """The keys of the moments that torch takes to be zero if they are missing."""
    return {x.first_step[0] for x in BUILT_IN.values() if x.first_step}


def count_filled_buffers(groups: Sequence[ParamGroup], states: States, with_shards: bool) -> None:
    """Count one step for each buffer that torch has filled without counting.

    To look at shards is a collective call, so use `with_shards` only where all ranks do.
    """
    for group, key, _ in _affected_groups(groups):
        for parameter in group["params"]:
            state = states.get(parameter, {})
            buffer = state.get(key)
            if buffer is None or state.get("step", 1) or (is_sharded(buffer) and not with_shards):
                continue
            is_filled = buffer.any()
            state["step"] = int(is_filled.full_tensor() if is_sharded(is_filled) else is_filled)


def drop_unfilled_buffers(saved_groups: Sequence[ParamGroup], saved_states: States) -> None:
    """Remove each buffer that no step has filled, which torch would take for one that has."""
    for group, key, _ in _affected_groups(saved_groups):
        for member in group["params"]:
            state = saved_states.get(member, {})
            if not state.get("step", 1):
                kept = {k: x for k, x in state.items() if str(k).partition(".")[0] != key}
                saved_states[member] = kept


def refuse_lost_buffers(groups: Sequence[ParamGroup], states: States) -> None:
    """Refuse a state that has stepped but lacks its buffer.

    torch.distributed.checkpoint fills only the tensors of the `state_dict` that it is given, and
    `drop_unfilled_buffers` may have taken the buffer out of that.
    """
    for group, key, setting in _affected_groups(groups):
        if not group.get("momentum"):
            continue
        for parameter in group["params"]:
            state = states.get(parameter, {})
            if state.get("step") and key not in state and key + CODES not in state:
                raise OptgraphError(
                    f"the state has stepped, but lacks {key!r}; with {setting}, load a "
                    "torch.distributed.checkpoint through get_state_dict and set_state_dict"
                )


def _affected_groups(groups: Sequence[ParamGroup]) -> Iterator[tuple[ParamGroup, str, str]]:
    """Each such group, with its buffer's key and the setting that makes its first step special."""
    first_steps = [x.first_step for x in BUILT_IN.values() if x.first_step]
    for group in groups:
        for key, setting in first_steps:
            if group.get(setting):
                yield group, key, setting
