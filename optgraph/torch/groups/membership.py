"""Follow parameters that change places in the groups, leave them, or get another rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, warn
from optgraph.compiler.optimizers.definition import Optimizer
from optgraph.torch.groups.kinds import change_kind
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.state.slots import States


class Membership:
    """The state of a parameter that has left goes out of `optimizer.state`, and ends with it.

    Until then a parameter that returns goes on where it was, as in torch.
    """

    def __init__(self, groups: Sequence[dict[str, Any]] = ()) -> None:
        self._departed = WeakIdKeyDictionary()
        # By `id`, the members when they were last seen, and their names.
        self._known = _names_by_id(groups)
        # The rule that each parameter's state is of, in words, and each group's kind. They go by
        # `id`, since torch cannot swap a tensor that has a weak reference.
        self._rules, self._kinds = dict[int, str](), dict[int, tuple[object, Optimizer]]()

    def follow_kinds(
        self, groups: Sequence[dict[str, Any]], records: Sequence[Optimizer], states: States
    ) -> None:
        """Refuses to give one rule's moments to another, which may mean other things by them."""
        rules: dict[int, str] = {}
        for group, record in zip(groups, records, strict=True):
            for parameter in group["params"]:
                # A parameter that is listed twice steps in its first group.
                rule = rules.setdefault(id(parameter), _in_words(record, group))
                old = self._rules.get(id(parameter), rule)
                if old != rule and self._has_stepped(parameter, states):
                    raise OptgraphError(
                        f"a parameter has stepped with {old}, and its group now has {rule}; change "
                        "that back, or delete optimizer.state[parameter] to start it afresh"
                    )
        may_return = self._rules.keys() & map(id, (*states, *self._departed))
        self._rules = {key: self._rules[key] for key in may_return} | rules
        for group, record in zip(groups, records, strict=True):
            if (kind := self._kinds.get(id(group), (group, record))[1]) is not record:
                change_kind(group, kind, record)
        # Each group is held, so that no other can get its `id`.
        self._kinds = {id(x): (x, record) for x, record in zip(groups, records, strict=True)}

    def follow(self, groups: Sequence[dict[str, Any]], states: States) -> None:
        parameters = [parameter for group in groups for parameter in group["params"]]
        if not states:  # it has been reset
            self._departed.clear()
        for parameter in parameters if self._departed else ():
            if not states.get(parameter) and parameter in self._departed:
                states[parameter] = self._departed[parameter]
            self._departed.pop(parameter, None)
        self._move_names(groups, states)

        # Other keys are another optimizer's, which shares this state.
        present = _names_by_id(groups)
        left = self._known.keys() - present.keys()
        gone = [key for key in states if torch.is_tensor(key) and id(key) in left]
        trained = [key for key in gone if states[key].get("step", len(states[key]))]
        new_shards = {p.shape for p in parameters if is_sharded(p) and not states.get(p)}
        if any(not is_sharded(key) and key.shape in new_shards for key in trained):
            warn(
                "parameters that have state were replaced by shards, which start afresh; load "
                "the optimizer's state after the model is sharded"
            )
        self._departed.update({key: states[key] for key in trained})
        for key in gone:
            del states[key]
        self._known = present

    def _has_stepped(self, parameter: torch.Tensor, states: States) -> bool:
        state = states.get(parameter) or self._departed.get(parameter, {})
        return bool(states and state.get("step"))

    def _move_names(self, groups: Sequence[dict[str, Any]], states: States) -> None:
        """Code that reorders `params` does not know of `param_names`."""
        old = set(self._known.values())
        for group in groups:
            # Only a parameter with state is sure to be the one that had this `id`.
            names = [self._known.get(id(p)) if states.get(p) else None for p in group["params"]]
            given = group.get("param_names")
            if given and None not in names and set(given) <= old:
                group["param_names"] = names


def _in_words(record: Optimizer, group: dict[str, Any]) -> str:
    every = record.sampling(group)
    return f"the rule {record.formula}" + f" and slice_p={every}" * (every > 1)


def _names_by_id(groups: Sequence[dict[str, Any]]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for group in groups:
        members, names = group["params"], group.get("param_names") or ()
        found |= dict.fromkeys(map(id, members))
        if len(names) == len(members):
            found |= zip(map(id, members), names, strict=True)
    return found
