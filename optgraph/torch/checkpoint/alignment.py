"""Which saved group and which saved state belongs to which live one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from optgraph.base.errors import listing, warn
from optgraph.manifest.torch_names import match_names
from optgraph.torch.aliases import ParamGroup, State, StateDict
from optgraph.torch.checkpoint.portable import from_portable


def aligned_groups(saved: list[ParamGroup], live: Sequence[ParamGroup]) -> list[ParamGroup]:
    """The saved groups and their members in the order of the live ones, which torch goes by.

    Without names on both sides that all match, they stay in their own order.
    """
    keys = [key for group in saved for key in group["params"]]
    # torch.distributed.checkpoint has names for keys, and has put only those in order.
    are_keys_names = all(isinstance(key, str) for key in keys)
    theirs, ours = keys if are_keys_names else _all_names(saved), _all_names(live)
    if not theirs or not ours or theirs == ours or len(theirs) != len(ours):
        return saved
    matches = match_names(ours, theirs)
    if len(matches) < len(ours):
        if not are_keys_names:
            _warn_of_matching_by_position(theirs, ours, matches)
        return saved
    if len(saved) != len(live):
        return saved

    key_of = dict(zip(theirs, keys, strict=True))
    members = [[key_of[matches[name]] for name in group.get("param_names", ())] for group in live]
    twins = _groups_with_same_members(saved, members)
    if twins is None:
        warn(
            "the parameters were saved in other groups; each gets its own state, and each group "
            "the settings of the saved one in its position"
        )
    return [group | {"params": own} for group, own in zip(twins or saved, members, strict=True)]


def states_by_parameter(
    content: StateDict, parameters: Iterable[torch.Tensor]
) -> dict[torch.Tensor, State]:
    """The saved states under the live parameters. The groups must be aligned already."""
    keys = [key for group in content["param_groups"] for key in group["params"]]
    # JSON and torch's `dcp_to_torch_save` turn a dict's numbers into text, but not a list's.
    by_text = {str(key): key for key in keys if key not in content["state"]}
    states = {by_text.get(key, key): state for key, state in content["state"].items()}
    known = {*keys, *entries_of_no_parameter(content)}
    if strays := [key for key, state in states.items() if key not in known and state]:
        warn(f"the state under {listing(strays)} belongs to no parameter, and is left out")
    pairs = zip(keys, parameters, strict=False)
    return {parameter: _as_live_state(states[key]) for key, parameter in pairs if key in states}


def entries_of_no_parameter(content: StateDict) -> dict[str, Any]:
    """What a program keeps in the state under words of its own, where parameters have numbers."""
    if any(isinstance(key, str) for group in content["param_groups"] for key in group["params"]):
        return {}
    return {k: x for k, x in content["state"].items() if isinstance(k, str) and not k.isdigit()}


def _all_names(groups: Sequence[ParamGroup]) -> list[str]:
    """The names of the groups' parameters, or none unless every one has a name."""
    names = [str(name) for group in groups for name in group.get("param_names") or ()]
    return names if len(names) == sum(len(group["params"]) for group in groups) else []


def _warn_of_matching_by_position(
    theirs: list[str], ours: list[str], matches: dict[str, str]
) -> None:
    for saved, live in zip(theirs, ours, strict=True):
        if saved not in (live, matches.get(live)):
            warn(
                "the state's parameter names are not this optimizer's, so it is matched by "
                f"position: the state of {saved!r} goes to {live!r}, and so on"
            )
            return


def _groups_with_same_members(
    saved: list[ParamGroup], members: list[list[object]]
) -> list[ParamGroup] | None:
    """For each list of members, the saved group that has just those. None if one has none."""
    unused, twins = list(saved), []
    for own in members:
        place = next((n for n, x in enumerate(unused) if set(x["params"]) == set(own)), None)
        if place is None:
            return None
        twins.append(unused.pop(place))
    return twins


def _as_live_state(saved: State) -> State:
    state = from_portable({key: value for key, value in saved.items() if not _is_absent(value)})
    # torch's SGD keeps a sparse momentum for a sparse gradient.
    state |= {key: x.to_dense() for key, x in state.items() if torch.is_tensor(x) and x.is_sparse}
    if "step" in state:
        state["step"] = int(state["step"])
    return state


def _is_absent(value: object) -> bool:
    """For what it lacks, torch's SGD may save None, and a flattened checkpoint an empty dict."""
    return value is None or (isinstance(value, dict) and not value)
