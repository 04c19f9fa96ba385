"""`train()` and `eval()`, for rules whose weights differ between the two."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from optgraph.base.signals import uninterrupted
from optgraph.compiler import codecs, optimizers
from optgraph.format.contract import Role, slot_name
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.averages.modes import interpolate
from optgraph.torch.distributed import fsdp as _fsdp
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import plain, require_memory
from optgraph.torch.state.precision import keys_of
from optgraph.torch.state.slots import States
from optgraph.torch.state.swap import write

# The key of a group, as in the package `schedulefree`.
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


def switch(
    description: Description | None,
    states: States,
    groups: Sequence[dict[str, Any]],
    changing: Sequence[int],
    is_training: bool,
) -> None:
    """`changing` has the places in `groups` of those that are in the other mode."""
    moves = list(_moves(description, states, groups, changing, is_training)) if description else []
    with uninterrupted():
        for codec, tensors, share in moves:
            hosts = [plain(tensor).detach().cpu() for tensor in tensors]
            *stored, towards = (as_array(host, "a tensor of the state") for host in hosts)
            interpolate(codec, stored, towards, share)
            for tensor, host in zip(tensors[:-1], hosts, strict=False):
                write(tensor, host)
        for place in changing:
            groups[place][TRAIN_MODE] = is_training
    _fsdp.reshard(tensors[0] for _, tensors, _ in moves)


def _moves(
    description: Description,
    states: States,
    groups: Sequence[dict[str, Any]],
    changing: Sequence[int],
    is_training: bool,
) -> Iterator[tuple[codecs.Codec, list[Any], float]]:
    """For each weight: its codec, its tensors and then the one to move towards, and how far."""
    spec = description.spec
    for parameter in description.trained:
        place, weight = description.groups[parameter.group], description.tensors[parameter.name]
        if place is None or place not in changing or not states[weight]["step"]:
            continue
        group, keys = spec.groups[parameter.group], keys_of(spec, parameter, weight)
        record = optimizers.of_group(group)
        given = _numbers.read(groups[place], group.hyper, record.tuples(group.hyper))
        numbers = dict(zip(group.hyper, given, strict=True))
        _numbers.check(numbers, record)
        word, share = record.change_of_mode(numbers, is_training)
        codec = codecs.storages(Spec((parameter,), ()))[Role.PARAM.of(parameter.name)].codec
        slots = (*codec.beside("param"), slot_name(word))
        tensors = [weight, *(states[weight][keys[slot]] for slot in slots)]
        for tensor in tensors:
            require_memory(tensor, f"the parameter {parameter.name!r} or its state")
        yield codec, tensors, share
