"""Follow parameters that change places in the groups, leave them, or get another rule."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, warn
from optgraph.torch.algorithm import Algorithm, identity_of
from optgraph.torch.aliases import ParamGroup, States
from optgraph.torch.groups.kinds import change_kind
from optgraph.torch.groups.members import parameters_of
from optgraph.torch.memory.tensors import is_sharded


@dataclass(frozen=True)
class _Rule:
    """All that decides what a parameter's state means."""

    identity: str
    sampling: int
    words: str = field(compare=False)


class Membership:
    """What the groups were when they were last seen.

    The state of a parameter that has left goes out of `optimizer.state`, and is freed with the
    parameter. Until then a parameter that returns goes on where it was, as in torch.

    Members go by `id`, since torch cannot swap a tensor that has a weak reference.
    """

    def __init__(self, groups: Sequence[ParamGroup] = ()) -> None:
        self._departed_states = WeakIdKeyDictionary()
        self._names = _names_by_id(groups)
        # The rule that each parameter's state is of.
        self._rules: dict[int, _Rule] = {}
        # Each group's algorithm. The group is held too, so that no other can get its `id`.
        self._algorithms: dict[int, tuple[ParamGroup, Algorithm]] = {}

    def follow_kinds(
        self, groups: Sequence[ParamGroup], algorithms: Sequence[Algorithm], states: States
    ) -> None:
        """Take note of each group's algorithm.

        It refuses to give one rule's moments to another, which may mean other things by them.
        """
        rules: dict[int, _Rule] = {}
        for group, algorithm in zip(groups, algorithms, strict=True):
            own = _rule_of(algorithm, group)
            for parameter in group["params"]:
                # A parameter that is listed twice steps in its first group.
                rule = rules.setdefault(id(parameter), own)
                old = self._rules.get(id(parameter), rule)
                if old != rule and self._has_stepped(parameter, states):
                    raise OptgraphError(
                        f"a parameter has stepped with {old.words}, and its group now has "
                        f"{rule.words}; change that back, or delete optimizer.state[parameter] "
                        "to start it afresh"
                    )
        may_return = self._rules.keys() & map(id, (*states, *self._departed_states))
        self._rules = {key: self._rules[key] for key in may_return} | rules

        present = {id(x): (x, algorithm) for x, algorithm in zip(groups, algorithms, strict=True)}
        for key in present.keys() & self._algorithms.keys():
            (group, old_algorithm), (_, algorithm) = self._algorithms[key], present[key]
            if old_algorithm is not algorithm:
                change_kind(group, old_algorithm, algorithm)
        self._algorithms = present

    def follow_members(self, groups: Sequence[ParamGroup], states: States) -> None:
        """Set aside the state of parameters that have left, and restore that of those returned."""
        parameters = parameters_of(groups)
        if not states:  # The user has reset the optimizer.
            self._departed_states.clear()
        if self._departed_states:
            for parameter in parameters:
                returned = self._departed_states.pop(parameter, None)
                if returned is not None and not states.get(parameter):
                    states[parameter] = returned
        self._move_names(groups, states)

        # Any further keys of `states` are another optimizer's, which shares this state.
        present = _names_by_id(groups)
        left = self._names.keys() - present.keys()
        gone = [key for key in states if torch.is_tensor(key) and id(key) in left]
        trained = [key for key in gone if states[key].get("step", len(states[key]))]
        new_shards = {p.shape for p in parameters if is_sharded(p) and not states.get(p)}
        if any(not is_sharded(key) and key.shape in new_shards for key in trained):
            warn(
                "parameters that have state were replaced by shards, which start afresh; load "
                "the optimizer's state after the model is sharded"
            )
        self._departed_states.update({key: states[key] for key in trained})
        for key in gone:
            del states[key]
        self._names = present

    def _has_stepped(self, parameter: torch.Tensor, states: States) -> bool:
        state = states.get(parameter) or self._departed_states.get(parameter, {})
        return bool(states and state.get("step"))

    def _move_names(self, groups: Sequence[ParamGroup], states: States) -> None:
        """Reorder `param_names` after `params`. Code that reorders the one forgets the other."""
        old = set(self._names.values())
        for group in groups:
            # Only a parameter with state is sure to be the one that had this `id`.
            names = [self._names.get(id(p)) if states.get(p) else None for p in group["params"]]
            given = group.get("param_names")
            if given and None not in names and set(given) <= old:
                group["param_names"] = names


def _rule_of(algorithm: Algorithm, group: ParamGroup) -> _Rule:
    words, every = f"the rule {algorithm.formula}", algorithm.sampling(group)
    if every > 1:
        words += f" and slice_p={every}"
    return _Rule(identity_of(algorithm.formula), every, words)


def _names_by_id(groups: Sequence[ParamGroup]) -> dict[int, str | None]:
    """Every member of the groups, with its name if it has one."""
    found: dict[int, str | None] = {}
    for group in groups:
        members, names = group["params"], group.get("param_names") or ()
        found |= dict.fromkeys(map(id, members))
        if len(names) == len(members):
            found |= zip(map(id, members), names, strict=True)
    return found
