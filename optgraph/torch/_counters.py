"""A step's counters, in one block of memory of which the optimizer's state holds views."""

from collections.abc import Sequence
from typing import Any

import torch

from optgraph.format import contract
from optgraph.format.contract import Count
from optgraph.format.spec import Spec
from optgraph.torch._state import follows_weights
from optgraph.torch._tensors import is_shared


class Counters:
    def __init__(
        self, spec: Spec, states: Sequence[dict[str, Any]], shared: dict[str, Any], device: Any
    ) -> None:
        """`states` are those of the first parameters of `spec`."""
        counters = contract.counters(spec)
        steps = [int(state["step"]) for state in states]
        counters[Count.STEPS][: len(steps)] = steps
        self.tensors = {
            name: torch.as_tensor(shared.get(name, value), dtype=torch.int64, device=device).clone()
            for name, value in counters.items()
        }
        shared |= {name: tensor for name, tensor in self.tensors.items() if name != Count.STEPS}
        self._steps = self.tensors[Count.STEPS]
        #: Those that other processes count in too, by their parameters' numbers. They stay.
        self.of_others = {n: state["step"] for n, state in enumerate(states) if _is_shared(state)}
        for number, (state, view) in enumerate(zip(states, self._steps, strict=False)):
            if number not in self.of_others:
                state["step"] = view

    def fetch(self) -> list[int]:
        counts = list(map(int, self.of_others.values()))
        self._steps[list(self.of_others)] = self._steps.new_tensor(counts)
        return counts

    def publish(self, fetched: list[int]) -> None:
        """By adding, since the others may have stepped meanwhile."""
        counts = self._steps[list(self.of_others)].tolist()
        for counter, new, old in zip(self.of_others.values(), counts, fetched, strict=True):
            counter.add_(new - old)


def _is_shared(state: dict[str, Any]) -> bool:
    """To share one view is to share the whole block, so the moments decide too."""
    tensors = (x for key, x in state.items() if torch.is_tensor(x) and not follows_weights(key))
    return all(map(is_shared, tensors))
