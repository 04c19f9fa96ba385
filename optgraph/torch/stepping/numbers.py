"""Carries the groups' numbers to the step. They are its inputs, so a change needs no compile."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from optgraph.format import values
from optgraph.format.averages import is_decay
from optgraph.format.contract import Role
from optgraph.format.spec import Group
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.backends.backend import NumberOnDevice
from optgraph.runtime.state.stepper import Stepper
from optgraph.torch.algorithm import Algorithm, algorithm_of
from optgraph.torch.aliases import ParamGroup, SharedState
from optgraph.torch.groups import hyperparameters
from optgraph.torch.groups.description import Description
from optgraph.torch.groups.hyperparameters import Snapshot, TupleKeys, is_number_on, number_on

_RATE = Role.HYPER.of("lr")


class FreeRate(NamedTuple):
    """A group's rate that needs no check but that it lies between two bounds."""

    # The group's index in `param_groups`.
    place: int
    # The address of the step's input.
    address: int
    low: float
    high: float


class _Route(NamedTuple):
    """Where the numbers of one of torch's groups go."""

    # Its index in `param_groups`.
    place: int
    group: Group
    algorithm: Algorithm
    tuples: TupleKeys
    # Its entry in the graph's vectors of hyperparameters.
    row: int


class StepNumbers:
    """Sends the numbers that have changed since the last step, and shows some states in return."""

    def __init__(self, description: Description, shared: SharedState, stepper: Stepper) -> None:
        self._stepper, self._device = stepper, description.device
        self._routes = _routes(description)
        # The input for each average's decay, by its key in the shared state.
        decays = filter(is_decay, stepper.spec.hyper)
        self._decays = {key: stepper.arrays[Role.HYPER.of(key)] for key in decays}
        # By a group's place: the numbers that were last sent, and those that the GPU reads itself.
        self._sent: dict[int, dict[str, float]] = {}
        self._sent_on_gpu: dict[int, dict[str, torch.Tensor]] = {}
        self._pinned: dict[int, Snapshot] = {}
        # The states that the groups show for users' logs, such as Prodigy's `d`, by place and key.
        self._shown = [
            (place, word)
            for place, group in zip(description.groups, description.spec.groups, strict=True)
            if place is not None
            for word in algorithm_of(group).shown
            if Role.OVERALL.of(word) in shared
        ]
        self._last_shown: dict[tuple[int, str], object] = {}
        # As in prodigyopt, a program may set such a state in the first group that shows it.
        self._first_showing = {word: place for place, word in reversed(self._shown)}

    def send(self, groups: Sequence[ParamGroup], shared: SharedState) -> None:
        """Write the groups' present numbers into the step's inputs, checking those that changed."""
        stepper, on_device = self._stepper, list[NumberOnDevice]()
        for route in self._routes:
            numbers, tensors = self._read(groups[route.place], route)
            self._sent_on_gpu[route.place] = tensors
            for key, tensor in tensors.items():
                name, source = Role.HYPER.of(key), as_array(tensor, key, stepper.device)
                on_device.append(NumberOnDevice(name, slice(route.row, route.row + 1), source))
            if numbers != self._sent.get(route.place):
                hyperparameters.check_ranges(numbers, route.algorithm)
                # Until all are written, an interruption must leave the group as not sent.
                self._sent.pop(route.place, None)
                for key, value in numbers.items():
                    stepper.arrays[Role.HYPER.of(key)][route.row] = value
                self._sent[route.place] = numbers
            else:  # A replayed step may have written another rate.
                stepper.arrays[_RATE][route.row] = numbers["lr"]
        stepper.numbers = on_device
        for word, place in self._first_showing.items():
            if groups[place][word] is not self._last_shown.get((place, word)):
                self._set_state(word, groups[place][word], shared)
        for key, decay in self._decays.items():
            decay[()] = shared[key]

    @property
    def shows_states(self) -> bool:
        """Whether a step writes to the groups, in `show_states`."""
        return bool(self._shown)

    def free_rates(self) -> list[FreeRate]:
        """Each group's rate, or nothing if a change of some rate may mean more than a new input."""
        if self._stepper.spec.schedule:  # It refuses a scheduler.
            return []
        inputs, rates = self._stepper.arrays[_RATE], []
        for route in self._routes:
            allowed = route.algorithm.range_of("lr")
            is_switch = "lr" in route.algorithm.definition.choices()
            if is_switch or not isinstance(allowed, values.Range) or allowed.whole:
                return []
            address = inputs[route.row :].ctypes.data
            rates.append(FreeRate(route.place, address, allowed.low, allowed.high))
        return rates

    def read_on_device(self, name: str, number: torch.Tensor) -> None:
        """Have the step take one of its options from a tensor on the GPU, until the next `send`."""
        stepper = self._stepper
        source = as_array(number, name, stepper.device)
        stepper.numbers = [*stepper.numbers, NumberOnDevice(name, slice(0, 1), source)]

    def pin(self) -> None:
        """Note the values of the numbers on the GPU, so that `are_as_sent` can compare them."""
        self._pinned = {place: Snapshot(tensors) for place, tensors in self._sent_on_gpu.items()}

    def are_as_sent(self, groups: Sequence[ParamGroup], shared: SharedState) -> bool:
        """Whether no number has changed since `send` and `pin`."""
        if any(decay != shared[key] for key, decay in self._decays.items()):
            return False
        for route in self._routes:
            numbers, tensors = self._read(groups[route.place], route)
            if numbers != self._sent.get(route.place):
                return False
            if not self._pinned[route.place].equals(tensors):
                return False
        return True

    def show_states(self, groups: Sequence[ParamGroup], shared: SharedState) -> None:
        """After a step, copy into the groups the states that users' logs read there."""
        for place, word in self._shown:
            state = shared[Role.OVERALL.of(word)]
            # A GPU's stays a tensor, since to read it would be to wait. A 0 means "not yet set".
            shown = (float(state) or groups[place][word]) if state.is_cpu else state.clone()
            groups[place][word] = self._last_shown[place, word] = shown

    def _read(
        self, live: ParamGroup, route: _Route
    ) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
        """A group's numbers, and those of them that stay on the GPU and here read as defaults."""
        group = route.group
        given = hyperparameters.numbers_for_graph(live, route.algorithm, group.hyper, route.tuples)
        on_gpu = {}
        if self._device.type == "cuda":
            # Only the host can check that the groups agree on a number that they must share.
            compared = group.rule.common if group.rule and not live.get("capturable") else ()
            for key, value in given.items():
                if key not in compared and is_number_on(value, self._device):
                    on_gpu[key] = value
            given |= {key: group.hyper[key] for key in on_gpu}
        return hyperparameters.as_floats(given), on_gpu

    def _set_state(self, word: str, value: object, shared: SharedState) -> None:
        if is_number_on(value, self._device):
            number = number_on(self._device, value)
        else:
            checked = hyperparameters.checked_number(word, value, values.POSITIVE)
            number = number_on(self._device, checked)
        shared[Role.OVERALL.of(word)].copy_(number)


def used_groups(description: Description) -> list[int]:
    """The indices of the spec's groups that have parameters. Only those are in the step."""
    return list(dict.fromkeys(parameter.group for parameter in description.spec.parameters))


def _routes(description: Description) -> list[_Route]:
    """One for each group with parameters."""
    routes = []
    for row, index in enumerate(used_groups(description)):
        place, group = description.groups[index], description.spec.groups[index]
        assert place is not None
        algorithm = algorithm_of(group)
        tuples = algorithm.definition.tuples(group.hyper)
        routes.append(_Route(place, group, algorithm, tuples, row))
    return routes
