"""Whose a loaded state is, whether it is whole, and what it leaves to be inferred."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, checked, listing, warn
from optgraph.compiler import codecs
from optgraph.compiler.optimizers import OPTIMIZERS, owners_of
from optgraph.compiler.optimizers.definition import Optimizer
from optgraph.format import values
from optgraph.format.contract import AVERAGED, SHARED, Count
from optgraph.format.spec import SCALES
from optgraph.manifest.torch_names import match_names
from optgraph.torch.groups.description import Description
from optgraph.torch.groups.kinds import named_by
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.state.precision import CODES, from_portable, keys_of
from optgraph.torch.state.slots import Slot, States, follows_weights, weight_parts

Groups = Sequence[dict[str, Any]]


def aligned(saved: Groups, live: Groups) -> Groups:
    """The saved groups and their keys in the order of the live ones, which torch goes by."""
    keys = [key for group in saved for key in group["params"]]
    # torch.distributed.checkpoint has names for keys, and has put only those in order.
    has_own_names = all(isinstance(key, str) for key in keys)
    theirs, ours = keys if has_own_names else _names(saved), _names(live)
    if not theirs or not ours or theirs == ours or len(theirs) != len(ours):
        return saved
    pairs = match_names(ours, theirs)
    if len(pairs) < len(ours):
        unlike = ((a, b) for a, b in zip(theirs, ours, strict=True) if pairs.get(b) != a != b)
        if not has_own_names and (first := next(unlike, None)):
            warn(
                "the state's parameter names are not this optimizer's, so it is matched by "
                f"position: the state of {first[0]!r} goes to {first[1]!r}, and so on"
            )
        return saved
    key_of = dict(zip(theirs, keys, strict=True))
    members = [[key_of[pairs[name]] for name in group.get("param_names", ())] for group in live]
    unused, groups = list(saved), []
    for own in members:
        twin = next((n for n, x in enumerate(unused) if set(x["params"]) == set(own)), None)
        if twin is not None:
            groups.append(unused.pop(twin))
    if len(saved) != len(live):
        return saved
    if unused:
        warn(
            "the parameters were saved in other groups; each gets its own state, and each group "
            "the settings of the saved one in its position"
        )
    ordered = zip(saved if unused else groups, members, strict=True)
    return [group | {"params": own} for group, own in ordered]


def _names(groups: Groups) -> list[str]:
    names = [str(name) for group in groups for name in group.get("param_names") or ()]
    return names if len(names) == sum(len(group["params"]) for group in groups) else []


def by_parameter(content: Mapping[str, Any], parameters: Iterable[Any]) -> dict[Any, Any]:
    keys = [key for group in content["param_groups"] for key in group["params"]]
    # JSON and torch's `dcp_to_torch_save` turn a dict's numbers into text, but not a list's.
    by_text = {str(key): key for key in keys if key not in content["state"]}
    states = {by_text.get(key, key): state for key, state in content["state"].items()}
    known = {*keys, *of_no_parameter(content)}
    if strays := [key for key, state in states.items() if key not in known and state]:
        warn(f"the state under {listing(strays)} belongs to no parameter, and is left out")
    pairs = zip(keys, parameters, strict=False)
    return {parameter: _present(states[key]) for key, parameter in pairs if key in states}


def of_no_parameter(content: Mapping[str, Any]) -> dict[str, Any]:
    """What a program keeps in the state under words of its own, where parameters have numbers."""
    if any(isinstance(key, str) for group in content["param_groups"] for key in group["params"]):
        return {}
    return {k: x for k, x in content["state"].items() if isinstance(k, str) and not k.isdigit()}


def _present(state: Mapping[str, Any]) -> dict[str, Any]:
    """For what it lacks, torch's SGD may have None, and a flattened checkpoint an empty dict."""
    own = {k: x for k, x in state.items() if x is not None and not (isinstance(x, dict) and not x)}
    return from_portable(own) | ({"step": int(own["step"])} if "step" in own else {})


def require_kind(record: Optimizer, loaded: Mapping[str, Any]) -> None:
    """Between torch's own optimizers the keys of the state decide, as they do there."""
    if (named := named_by(loaded)) and named.formula != record.formula:
        raise OptgraphError(f"the state is {named.kind}'s, and this group's kind is {record.kind}")
    own = (*record.settings, *record.scalars)
    foreign = [key for key in loaded if owners_of(key) and key not in own]
    # Some of torch's have no counter, so their state would look like one that has not started.
    uncounted = (x for x in OPTIMIZERS.values() if x.torch_first_step or not x.torch_needs_step)
    is_uncounted = any(x.is_in_torch and x.torch_marks[-1] in foreign for x in uncounted)
    is_mistakable = is_uncounted and record.is_in_torch and "betas" not in record.settings
    is_marked = any(
        owners_of(key) == [x.kind]
        for x in OPTIMIZERS.values()
        for key in x.torch_marks
        if key in foreign
    )
    if foreign and not named and (record.saves_kind or is_mistakable or is_marked):
        cause = f"its groups have {listing(foreign)}"
        raise OptgraphError(f"the state is another kind of optimizer's: {cause}")


def merged_group(
    live: dict[str, Any], loaded: dict[str, Any], own: Sequence[str]
) -> dict[str, Any]:
    """The loaded numbers win, as in torch. The keys in `own` say what the live group is."""
    if {"betas", "beta1"} <= live.keys():  # a custom rule has both forms, and a file either
        if "betas" in loaded:
            loaded = loaded | dict(zip(("beta1", "beta2"), loaded["betas"], strict=True))
        elif {"beta1", "beta2"} <= loaded.keys():
            loaded = loaded | {"betas": (loaded["beta1"], loaded["beta2"])}
    marks = dict.fromkeys(key for x in OPTIMIZERS.values() for key in x.torch_marks)
    lacking = [key for key in marks if key in live.keys() - loaded]
    of_a_convention = (key for x in OPTIMIZERS.values() for key in x.only_in if key in marks)
    extra = [key for key in ("betas", *of_a_convention) if key in loaded.keys() - live]
    if lacking or extra:
        cause = f"lack {listing(lacking)}" if lacking else f"have {listing(extra)}"
        raise OptgraphError(f"the state is another kind of optimizer's: its groups {cause}")
    numbers = {key: value for key, value in loaded.items() if key not in own}
    return numbers | {key: live[key] for key in own if key in live}


def count_first_steps(groups: Groups, states: States, sharded: bool) -> None:
    """torch may fill a buffer without counting, where only the first step is unlike the others.

    Shards too are looked at only where all ranks are sure to call this.
    """
    for group, key, _ in _first_steps(groups):
        for parameter in group["params"]:
            state = states.get(parameter, {})
            buffer = state.get(key)
            if (
                buffer is not None
                and not state.get("step", 1)
                and (sharded or not is_sharded(buffer))
            ):
                is_filled = buffer.any()
                state["step"] = int(is_filled.full_tensor() if is_sharded(is_filled) else is_filled)


def shared_state(groups: Groups, live: Mapping[str, Any], states: States) -> dict[str, Any]:
    """Takes it out of the groups."""
    shared = {key: live[key] for key in live.keys() & {"ema_decay"}}
    for group in groups:
        shared |= group.pop(SHARED, None) or {}
    shared.pop(AVERAGED, None)
    if "ema_decay" in shared:
        shared["ema_decay"] = checked("the state's ema_decay", shared["ema_decay"], values.FRACTION)
    # torch's optimizers advance only the parameters' own counters.
    steps = [state.get("step", 0) for state in states.values()]
    shared[Count.APPLIED] = max([int(shared.get(Count.APPLIED, 0)), *steps])
    return shared


def warn_of_rounding(slots: Sequence[Slot], states: States, packed: list[str]) -> None:
    """As in torch, a load casts. Unlike there, it says so when digits are lost."""
    narrow = (slot for slot in slots if dtypes.is_narrow(slot.wanted.dtype))
    rounded = packed + [slot.key for slot in narrow if getattr(slot.tensor, "itemsize", 0) > 2]
    kept = {(id(slot.home), slot.key) for slot in slots}
    rounded += [
        key
        for parameter, state in states.items()
        for key in weight_parts(state)
        if (id(state), key) not in kept and parameter.itemsize == 2
    ]
    if rounded:
        warn(
            f"{listing(list(dict.fromkeys(rounded)))} had more digits than this optimizer's "
            f"`precision` keeps, and were rounded{'' if packed else ' to 16 bits'}"
        )


def refuse_unloaded(description: Description, states: States, unstarted: set[int]) -> None:
    """A partial load fills the counters, and passes over moments that were saved under other keys.

    `unstarted` has the `id`s of the zeros that were handed out to be filled. A precision is a whole
    group's, so one parameter's zeros beside another's moments are just those of its gradients.
    """
    zeros, filled_groups = [], set()
    for parameter in description.trained if unstarted else ():
        tensor = description.tensors[parameter.name]
        state, keys = states.get(tensor, {}), keys_of(description.spec, parameter, tensor)
        moments = [state.get(key) for slot, key in keys.items() if not follows_weights(slot)]
        may_be_packed = parameter.size >= codecs.EIGHT_BIT.least_size and not is_sharded(tensor)
        are_ours = moments and all(torch.is_tensor(x) and id(x) in unstarted for x in moments)
        if may_be_packed and are_ours and state.get("step"):
            # Codes that were loaded without their scales mean nothing.
            scales = [state[key] for key in keys.values() if key.endswith(SCALES)]
            if any(map(torch.any, scales or moments)):
                filled_groups.add(parameter.group)
            else:
                zeros.append(parameter)
    if empty := [p.name for p in zeros if p.group not in filled_groups]:
        raise OptgraphError(
            f"{listing(empty)} have stepped, but their loaded moments are all zero; "
            "torch.distributed.checkpoint does not convert, so load with the `precision` that "
            "was saved and change it afterwards, or give load_state_dict the file that its "
            "dcp_to_torch_save makes"
        )


def count_averages(states: States) -> int:
    return sum("ema" in state for state in states.values() if isinstance(state, dict))


def check_averages(
    states: States, shared: Mapping[str, Any], lost: int, members: Iterable[torch.Tensor]
) -> None:
    if Count.EMA not in shared and count_averages(states):
        raise OptgraphError(
            f"the state has averages but not their counter, which is saved under {SHARED!r} "
            "in its first group"
        )
    if lost > 0 and any(not p.requires_grad and "ema" not in states.get(p, ()) for p in members):
        raise OptgraphError(
            f"the averages of {lost} parameters were saved but not loaded; "
            "torch.distributed.checkpoint leaves out frozen parameters, so freeze those that once "
            "trained only after loading, or load with keep_settings=True to restart their averages"
        )


def require_step_count(groups: Groups, states: States) -> None:
    """Some of torch's optimizers count no steps, and a schedule would then start again."""
    has_begun = any(states.values()) or any(x.get("initial_lr", x["lr"]) != x["lr"] for x in groups)
    if has_begun and not any("step" in state for state in states.values()):
        raise OptgraphError(
            "the state does not say how many steps it has taken, which the manifest's schedule "
            "needs; load it with keep_settings=True to start the schedule again"
        )


def refuse_lost_momentum(groups: Groups, states: States) -> None:
    """A checkpoint fills only the tensors that a `state_dict` has, and see `without_unstarted`."""
    for group, key, setting in _first_steps(groups):
        for state in (states.get(p, {}) for p in group["params"] if group.get("momentum")):
            if state.get("step") and not state.keys() & {key, key + CODES}:
                raise OptgraphError(
                    f"the state has stepped, but lacks {key!r}; with {setting}, load a "
                    "torch.distributed.checkpoint through get_state_dict and set_state_dict"
                )


def without_unstarted(content: Mapping[str, Any]) -> None:
    """Drops each buffer that no step has filled, where torch would take it for one that has."""
    for group, key, _ in _first_steps(content["param_groups"]):
        for member in group["params"]:
            if not (state := content["state"].get(member, {})).get("step", 1):
                kept = {k: x for k, x in state.items() if str(k).partition(".")[0] != key}
                content["state"][member] = kept


def _first_steps(groups: Groups) -> Iterator[tuple[dict[str, Any], str, str]]:
    """The groups whose first step is unlike the others, with the key and the setting of that."""
    firsts = [x.torch_first_step for x in OPTIMIZERS.values() if x.torch_first_step]
    for group, (key, setting) in itertools.product(groups, firsts):
        if group.get(setting):
            yield group, key, setting
