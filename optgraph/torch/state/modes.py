"""An optimizer's `train()` and `eval()`. The runtime's `plan_moves` says what they do."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from optgraph.base.signals import uninterrupted
from optgraph.runtime.averages.modes import WeightMove, plan_moves
from optgraph.torch.algorithm import algorithm_of
from optgraph.torch.aliases import ParamGroup, States
from optgraph.torch.distributed.fsdp import reshard
from optgraph.torch.groups import hyperparameters
from optgraph.torch.groups.description import Description
from optgraph.torch.state.slots import store_of

# The key of a group that says which mode it is in, as in the package `schedulefree`.
TRAIN_MODE = "train_mode"


class ModeHold:
    """While a trainer's callback holds the mode, `train()` and `eval()` do nothing."""

    def __init__(self) -> None:
        self.holders = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.holders += 1
        try:
            yield
        finally:
            self.holders -= 1


def switch_mode(
    description: Description | None,
    states: States,
    groups: Sequence[ParamGroup],
    changing: Sequence[int],
    is_training: bool,
) -> None:
    """Bring into this mode the groups whose places in `groups` are listed in `changing`."""
    moves: list[WeightMove] = []
    written: list[torch.Tensor] = []
    if description:
        store = store_of(description, states, {})
        stepped = [p for p in description.trained if states[description.tensors[p.name]]["step"]]
        numbers = _numbers_by_group(description, groups, changing)
        moves = plan_moves(store, stepped, numbers, is_training)
        written = [store.tensors[name] for move in moves for name in move.weight.names]
    with uninterrupted():
        torch.autograd.graph.increment_version(written)
        for move in moves:
            move.apply()
        for place in changing:
            groups[place][TRAIN_MODE] = is_training
    reshard(written)


def _numbers_by_group(
    description: Description, groups: Sequence[ParamGroup], changing: Sequence[int]
) -> dict[int, dict[str, float]]:
    """The checked hyperparameters of the groups that change, by their indices in the spec."""
    numbers = {}
    for index, place in enumerate(description.groups):
        if place is not None and place in changing:
            names = description.spec.groups[index].hyper
            algorithm = algorithm_of(description.spec.groups[index])
            given = hyperparameters.given_numbers(
                groups[place], names, algorithm.definition.tuples(names)
            )
            numbers[index] = hyperparameters.as_floats(given)
            hyperparameters.check_ranges(numbers[index], algorithm)
    return numbers
