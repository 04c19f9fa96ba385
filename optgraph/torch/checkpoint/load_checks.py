"""Whether a loaded state is this kind of optimizer's, and whether it is whole."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.format import codecs
from optgraph.format.contract import SHARED, Count
from optgraph.format.spec import SCALES
from optgraph.language.definition import Definition
from optgraph.optimizers import owners_of
from optgraph.runtime.state.starting import follows_weights
from optgraph.torch.algorithm import BUILT_IN, Algorithm, identity_of, is_users_kind
from optgraph.torch.aliases import ParamGroup, SharedState, States
from optgraph.torch.checkpoint.saving import count_averages
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.state.keys import keys_of, master_keys
from optgraph.torch.state.slots import Slot

_ANOTHER_KIND = "the state is another kind of optimizer's"


def require_same_kind(algorithm: Algorithm, loaded: ParamGroup, saved_formula: str | None) -> None:
    """Refuse a saved group that another algorithm has stepped.

    torch's classes save no kind. Between those, the keys of the states decide later, as they do in
    torch, unless this group's keys already show that the states would mislead.

    `saved_formula` is from our saved settings. A flattened checkpoint keeps those, but not a `kind`
    that the live group lacks.
    """
    named = _saved_kind(algorithm, loaded, saved_formula)
    formula = BUILT_IN[named].formula if named in BUILT_IN else named
    if formula and identity_of(formula) != identity_of(algorithm.formula):
        raise OptgraphError(f"the state is {named}'s, and this group's kind is {algorithm.kind}")
    own = (*algorithm.definition.settings, *algorithm.definition.scalars)
    foreign = [key for key in loaded if owners_of(key) and key not in own]
    if foreign and not named and (algorithm.saves_kind or _would_mislead(algorithm, foreign)):
        raise OptgraphError(f"{_ANOTHER_KIND}: its groups have {listing(foreign)}")
    if algorithm.needs_named_state and not named:
        raise OptgraphError(
            f"the state does not say that it is {algorithm.name}'s; if it is, give its group "
            f"the key 'kind' with the value {algorithm.kind!r}"
        )


def _saved_kind(algorithm: Algorithm, loaded: ParamGroup, saved_formula: str | None) -> str | None:
    """The kind that a saved group names. Any other word under `kind` is a program's own label."""
    kind = loaded.get("kind")
    if isinstance(kind, Definition):
        return kind.kind
    if is_users_kind(kind):
        return kind
    if isinstance(kind, str) and kind.lower() in BUILT_IN:
        return kind.lower()
    # torch's classes go on from each other's states, and leave our saved settings as they were.
    if algorithm.needs_named_state or is_users_kind(saved_formula):
        return saved_formula
    return None


def _would_mislead(algorithm: Algorithm, foreign: Sequence[str]) -> bool:
    """Whether a group with these foreign settings has states that could pass for `algorithm`'s.

    An algorithm's marks are the settings that all its groups have, the most distinctive last.
    """
    for other in BUILT_IN.values():
        marks = [key for key in other.marks if key in foreign]
        if any(owners_of(key) == [other.kind] for key in marks):
            return True
        # A state without a counter would look like one of ours that has not started.
        counts_no_steps = other.first_step or not other.needs_step
        is_uncounted = counts_no_steps and other.is_in_torch and other.marks[-1] in foreign
        if is_uncounted and algorithm.is_in_torch and "betas" not in algorithm.definition.settings:
            return True
    return False


def require_same_settings(live: ParamGroup, loaded: ParamGroup) -> None:
    """Refuse a saved group that lacks or adds a setting by which an algorithm is known."""
    marks = dict.fromkeys(key for x in BUILT_IN.values() for key in x.marks)
    if lacking := [key for key in marks if key in live and key not in loaded]:
        raise OptgraphError(f"{_ANOTHER_KIND}: its groups lack {listing(lacking)}")
    of_a_convention = [
        key for x in BUILT_IN.values() for key in x.definition.only_in if key in marks
    ]
    if extra := [key for key in ("betas", *of_a_convention) if key in loaded and key not in live]:
        raise OptgraphError(f"{_ANOTHER_KIND}: its groups have {listing(extra)}")


def require_step_count(groups: Sequence[ParamGroup], states: States) -> None:
    """Refuse a state that has stepped without counting, since a schedule would start again."""
    has_begun = any(states.values()) or any(x.get("initial_lr", x["lr"]) != x["lr"] for x in groups)
    if has_begun and not any("step" in state for state in states.values()):
        raise OptgraphError(
            "the state does not say how many steps it has taken, which the manifest's schedule "
            "needs; load it with keep_settings=True to start the schedule again"
        )


def require_whole_average(
    states: States, shared: SharedState, saved_count: int, parameters: Iterable[torch.Tensor]
) -> None:
    """Refuse averages without their counter, and fewer than the `saved_count` that were saved."""
    loaded_count = count_averages(states)
    if loaded_count and Count.EMA not in shared:
        raise OptgraphError(
            f"the state has averages but not their counter, which is saved under {SHARED!r} "
            "in its first group"
        )
    lost = saved_count - loaded_count
    if lost > 0 and any(not p.requires_grad and "ema" not in states.get(p, ()) for p in parameters):
        raise OptgraphError(
            f"the averages of {lost} parameters were saved but not loaded; "
            "torch.distributed.checkpoint leaves out frozen parameters, so freeze those that once "
            "trained only after loading, or load with keep_settings=True to restart their averages"
        )


def refuse_unfilled_moments(description: Description, states: States, handed_out: set[int]) -> None:
    """Refuse a partial load that has filled the counters and passed over the moments.

    It does so when they were saved in another precision, and so under other keys. `handed_out` has
    the `id`s of the zeros that a `state_dict` gave to be filled. A precision is a whole group's, so
    one parameter's zeros beside another's moments are just those of its gradients.
    """
    if not handed_out:
        return
    all_zero, filled_groups = [], set()
    for parameter in description.trained:
        tensor = description.tensors[parameter.name]
        state, keys = states.get(tensor, {}), keys_of(description.spec, parameter, tensor)
        moments: list[Any] = [
            state.get(key) for slot, key in keys.items() if not follows_weights(slot)
        ]
        may_be_packed = parameter.size >= codecs.EIGHT_BIT.least_size and not is_sharded(tensor)
        were_handed_out = moments and all(id(moment) in handed_out for moment in moments)
        if may_be_packed and were_handed_out and state.get("step"):
            # Codes that were loaded without their scales mean nothing.
            scales = [state[key] for key in keys.values() if key.endswith(SCALES)]
            if any(map(torch.any, scales or moments)):
                filled_groups.add(parameter.group)
            else:
                all_zero.append(parameter)
    if empty := [p.name for p in all_zero if p.group not in filled_groups]:
        raise OptgraphError(
            f"{listing(empty)} have stepped, but their loaded moments are all zero; "
            "torch.distributed.checkpoint does not convert, so load with the `precision` that "
            "was saved and change it afterwards, or give load_state_dict the file that its "
            "dcp_to_torch_save makes"
        )


def warn_of_rounding(slots: Sequence[Slot], states: States, packed: list[str]) -> None:
    """Say which loaded values lose digits. `packed` has the keys of those that packing rounded."""
    rounded = list(packed)
    for slot in slots:
        if dtypes.is_narrow(slot.wanted.dtype) and slot.tensor.itemsize > 2:
            rounded.append(slot.key)
    # A 16-bit weight is rounded too if its master is dropped.
    kept = {(id(slot.home), slot.key) for slot in slots}
    for parameter, state in states.items():
        if parameter.itemsize == 2:
            rounded += [key for key in master_keys(state) if (id(state), key) not in kept]
    if rounded:
        warn(
            f"{listing(list(dict.fromkeys(rounded)))} had more digits than this optimizer's "
            f"`precision` keeps, and were rounded{'' if packed else ' to 16 bits'}"
        )
