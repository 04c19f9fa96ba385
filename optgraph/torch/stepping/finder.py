"""Finds a step's tensors again, so that nothing need hold them between steps."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from optgraph.torch.aliases import SharedState, State, States
from optgraph.torch.memory.tensors import needs_state
from optgraph.torch.state.keys import CODES
from optgraph.torch.state.slots import Slot
from optgraph.torch.stepping.counters import Counters

# The parameters of the groups, and then the buffers that a step uses, if their modules have them.
Members = Sequence[torch.Tensor | None]


class TensorFinder:
    """Remembers where each tensor was: its place among the members, or its dict and its key.

    It may run at every step, so it leaves its loops to `map` and `itemgetter`, which are in C.
    """

    def __init__(
        self,
        members: Members,
        model: Mapping[str, torch.Tensor],
        slots: Sequence[Slot],
        counters: Counters,
        homes: Sequence[State | SharedState],
    ) -> None:
        """`model` has the trained tensors first. `homes` has their states, and then the shared."""
        places = {id(tensor): place for place, tensor in enumerate(members)}
        model_places = [places[id(tensor)] for tensor in model.values()]
        self._pick_model, self._trained_count = _picker(model_places), len(homes) - 1
        self.trained_places = model_places[: self._trained_count]
        # Of the members that the step does not use: the second mentions of one that it does, with
        # the places of their twins, and those that have no state.
        self._repeats: list[tuple[int, int]] = []
        self.idle_places: list[int] = []
        used = set(model_places)
        for place, member in enumerate(members):
            if place in used or member is None:
                continue
            if places[id(member)] in used:
                self._repeats.append((place, places[id(member)]))
            else:
                self.idle_places.append(place)

        home_numbers = {id(home): number for number, home in enumerate(homes)}
        in_slots = [(home_numbers[id(slot.home)], slot.key) for slot in slots]
        entries = in_slots + counters.views
        self._pick_homes = _picker([number for number, _ in entries])
        self._keys = [key for _, key in entries]
        self._shared_counters = counters.of_other_processes
        # A moment that is assigned under torch's key, beside its codes, must not go unnoticed.
        self._forbidden = [
            (n, key.removesuffix(CODES)) for n, key in in_slots if key.endswith(CODES)
        ]

    def find(self, members: Members, states: States, shared: SharedState) -> list[torch.Tensor]:
        """The trained tensors, the model's others, the slots' tensors, and then the counters."""
        model = self._pick_model(members)
        # By `id`, since a tensor's hash is a function in Python.
        by_id = dict(zip(map(id, states), states.values(), strict=True))
        homes = [*map(by_id.get, map(id, model[: self._trained_count])), shared]
        return [*model, *map(operator.getitem, self._pick_homes(homes), self._keys)]

    def find_if_unchanged(
        self, members: Members, states: States, shared: SharedState
    ) -> list[torch.Tensor] | None:
        """As `find`, but None if a step would now need other tensors than those."""
        for place in self.idle_places:
            member = members[place]
            if member is None or needs_state(member):
                return None
        for place, twin in self._repeats:
            if members[place] is not members[twin]:
                return None
        tensors = self.find(members, states, shared)
        for number, key in self._forbidden:
            if key in states[tensors[number]]:
                return None
        for (number, key), counter in self._shared_counters.items():
            if states[tensors[number]].get(key) is not counter:
                return None
        return tensors


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from a list to its items in these places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    # For one place, `itemgetter` would give the item and not a tuple.
    return lambda items: [items[place] for place in places]
