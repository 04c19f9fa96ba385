"""A step's counters, in one block of memory of which the optimizer's state holds views."""

from collections.abc import Sequence
from typing import Any

import torch

from optgraph.format import contract
from optgraph.format.contract import Count, Role
from optgraph.format.spec import Rule, Spec
from optgraph.torch.memory.tensors import is_shared
from optgraph.torch.state.slots import follows_weights


class Counters:
    def __init__(
        self, spec: Spec, states: Sequence[dict[str, Any]], shared: dict[str, Any], device: Any
    ) -> None:
        """`states` are those of the first parameters of `spec`."""
        counters = contract.counters(spec)
        entries = [
            (number, key, name)
            for number, parameter in enumerate(spec.parameters[: len(states)])
            for key, name in _vectors(spec.groups[parameter.group].rule).items()
        ]
        for number, key, name in entries:
            counters[name][number] = float(states[number][key])
        self.tensors = {
            name: torch.as_tensor(
                shared.get(name, zeros), dtype=getattr(torch, zeros.dtype.name), device=device
            ).clone()
            for name, zeros in counters.items()
        }
        shared |= {n: x for n, x in self.tensors.items() if not contract.is_by_parameter(n)}
        #: By a parameter's number and a key of its state: the entries that are now views, and those
        #: that other processes advance too, which stay.
        self.views, self.of_others = list[tuple[int, str]](), dict[tuple[int, str], Any]()
        self._copies, are_shared = [], list(map(_is_shared, states))
        for number, key, name in entries:
            if are_shared[number]:
                self.of_others[number, key] = states[number][key]
                self._copies.append(self.tensors[name][number])
            else:
                states[number][key] = self.tensors[name][number]
                self.views.append((number, key))

    def fetch(self) -> list[float]:
        fetched = [entry.item() for entry in self.of_others.values()]
        for copy, value in zip(self._copies, fetched, strict=True):
            copy.fill_(value)
        return fetched

    def publish(self, fetched: list[float]) -> None:
        for entry, copy, old in zip(self.of_others.values(), self._copies, fetched, strict=True):
            if copy.is_floating_point():
                entry.fill_(copy.item())
            else:  # by adding, since the others may have stepped meanwhile
                entry.add_(copy.item() - int(old))


def _vectors(rule: Rule | None) -> dict[str, str]:
    """The graph's name for each key of a parameter's state that holds one number."""
    return {"step": Count.STEPS} | {
        key: Role.SCALAR.of(key) for key in (rule.scalars if rule else ())
    }


def _is_shared(state: dict[str, Any]) -> bool:
    """To share one view is to share the whole block, so the moments decide too."""
    tensors = (x for key, x in state.items() if torch.is_tensor(x) and not follows_weights(key))
    return all(map(is_shared, tensors))
