"""The state of parameters that are in no group any more."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.torch._state import States, warn
from optgraph.torch._tensors import is_sharded


class Departed:
    """It leaves `optimizer.state`, and goes when its parameter does.

    Until then a parameter that returns goes on where it was, as in torch.
    """

    def __init__(self) -> None:
        self._states = WeakIdKeyDictionary()

    def sort_out(self, parameters: Sequence[Any], states: States) -> None:
        for parameter in parameters if self._states else ():
            if (state := self._states.pop(parameter, None)) and not states.get(parameter):
                states[parameter] = state
        present = set(map(id, parameters))
        gone = [key for key in states if torch.is_tensor(key) and id(key) not in present]
        trained = [key for key in gone if _has_stepped(states[key])]
        new_shards = {p.shape for p in parameters if is_sharded(p) and not states.get(p)}
        if any(not is_sharded(key) and key.shape in new_shards for key in trained):
            warn(
                "parameters that have state were replaced by shards, which start afresh; load "
                "the optimizer's state after the model is sharded"
            )
        self._states.update({key: states[key] for key in trained})
        for key in gone:
            del states[key]

    def clear(self) -> None:
        self._states.clear()


def _has_stepped(state: dict[str, Any]) -> bool:
    return bool(state.get("step", len(state)))
