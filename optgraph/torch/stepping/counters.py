"""A step's counters. The kernels want a vector of each, and torch a number for each parameter."""

from collections.abc import Sequence

import torch

from optgraph.format import contract
from optgraph.format.contract import Count, Role
from optgraph.format.spec import Rule, Spec
from optgraph.runtime.state.starting import follows_weights
from optgraph.torch.aliases import SharedState, State
from optgraph.torch.memory.tensors import is_shared
from optgraph.torch.state.keys import guard_keys

# A parameter's index in the spec, and a key of its state.
Entry = tuple[int, str]


class Counters:
    """Makes the vectors, and puts views of their entries into the parameters' states.

    A state that other processes share keeps its own counters, which they advance too. Those are
    copied into the vectors before each step, and back after it.
    """

    def __init__(
        self, spec: Spec, states: Sequence[State], shared: SharedState, device: torch.device
    ) -> None:
        """`states` are those of the first parameters of `spec`."""
        counters, of_guards = contract.counters(spec), guard_keys(spec)
        entries = [
            (index, key, name)
            for index, parameter in enumerate(spec.parameters[: len(states)])
            for key, name in _vector_names(spec.groups[parameter.group].rule, of_guards).items()
        ]
        for index, key, name in entries:
            counters[name][index] = float(states[index][key])
        #: By their names in the graph.
        self.tensors: dict[str, torch.Tensor] = {}
        for name, initial in counters.items():
            values, dtype = shared.get(name, initial), getattr(torch, initial.dtype.name)
            self.tensors[name] = torch.as_tensor(values, dtype=dtype, device=device).clone()
            if not contract.is_by_parameter(name):
                shared[name] = self.tensors[name]

        #: The entries that are now views of the vectors.
        self.views: list[Entry] = []
        #: The entries that other processes advance too, with their tensors.
        self.of_other_processes: dict[Entry, torch.Tensor] = {}
        self._private_copies: list[torch.Tensor] = []
        are_shared = list(map(_is_shared, states))
        for index, key, name in entries:
            if are_shared[index]:
                self.of_other_processes[index, key] = states[index][key]
                self._private_copies.append(self.tensors[name][index])
            else:
                states[index][key] = self.tensors[name][index]
                self.views.append((index, key))

    def fetch(self) -> list[float]:
        """Copy the counters that other processes advance into the vectors, and return them."""
        fetched = [entry.item() for entry in self.of_other_processes.values()]
        for copy, value in zip(self._private_copies, fetched, strict=True):
            copy.fill_(value)
        return fetched

    def publish(self, fetched: list[float]) -> None:
        """After a step, show the other processes what has changed since `fetch` gave this."""
        entries = self.of_other_processes.values()
        for entry, copy, old in zip(entries, self._private_copies, fetched, strict=True):
            if copy.is_floating_point():
                entry.fill_(copy.item())
            else:
                # A count is added to, since the others may have stepped meanwhile.
                entry.add_(copy.item() - int(old))


def _vector_names(rule: Rule | None, of_guards: Sequence[str]) -> dict[str, str]:
    """The graph's name for each key of a parameter's state that holds one number."""
    scalars = rule.scalars if rule else ()
    return {"step": Count.STEPS} | {key: Role.SCALAR.of(key) for key in (*scalars, *of_guards)}


def _is_shared(state: State) -> bool:
    """Whether other processes step this parameter too.

    The moments must be shared as well, since to share one view is to share its whole vector.
    """
    tensors = (x for key, x in state.items() if torch.is_tensor(x) and not follows_weights(key))
    return all(map(is_shared, tensors))
