"""Put the average in the place of a model's tensors for a while."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from optgraph.base.errors import OptgraphError
from optgraph.runtime.averages.swap import NestedSwap, report_unrestored
from optgraph.torch.memory.tensors import has_values, local, require_memory

_CASTS = (torch.float16, torch.bfloat16, torch.float32)


class Swap(NestedSwap):
    # The model's other tensors, which a cast inside the block may round.
    _bystanders: dict[str, Any]

    def applied(
        self,
        lock: AbstractContextManager[Any],
        find_averages: Callable[[], Mapping[str, Any]],
        find_model: Callable[[], Mapping[str, Any]],
    ) -> AbstractContextManager[None]:
        """`find_model` gives all of its tensors as they are now, since a cast replaces buffers."""

        def prepare() -> Callable[[], None]:
            averages, model = ({}, {}) if self.is_on else (find_averages(), find_model())
            for name in averages:
                require_memory(model[name], f"the parameter {name!r}")
            originals = {name: local(model[name]).detach().clone() for name in averages}
            others = (name for name, x in model.items() if name not in averages and has_values(x))
            bystanders = {name: local(model[name]).detach() for name in others}

            def swap_in() -> None:
                self.originals, self._bystanders = originals, bystanders
                for name, average in averages.items():
                    write(model[name], local(average))

            return swap_in

        return self._block(lock, prepare, lambda: self._restore(find_model()))

    def _restore(self, model: Mapping[str, Any]) -> None:
        originals, bystanders, lost = self.originals, self._bystanders, {}
        self.originals, self._bystanders = {}, {}
        for name, original in originals.items():
            if _has_room(model.get(name), original):
                write(model[name], original)
            else:
                lost[name] = original
        for name, old in bystanders.items():
            if _has_room(model.get(name), old) and _was_rounded(local(model[name]), old):
                write(model[name], old)
        cause = "changed shape or lost their memory inside ema.applied(), and so may still"
        report_unrestored(lost, cause)


def _has_room(tensor: Any, values: Any) -> bool:
    try:
        if tensor is None or local(tensor).shape != values.shape:
            return False
        require_memory(tensor, "")
    except (OptgraphError, RuntimeError):
        return False
    return True


def _was_rounded(now: Any, old: Any) -> bool:
    """By a cast there and back, as for an evaluation in 16 bits. Any other change stays."""
    if now.data_ptr() == old.data_ptr() or now.dtype != old.dtype or not _has_room(old, old):
        return False
    casts = (old.to(dtype).to(now.device, now.dtype) for dtype in _CASTS)
    return old.is_floating_point() and any(torch.equal(now, cast) for cast in casts)


def write(tensor: Any, values: Any) -> None:
    part = local(tensor)
    # An expanded buffer is written once.
    once = tuple(slice(None if stride else 1) for stride in part.stride())
    with torch.inference_mode():
        part.detach()[once].copy_(values[once])
    torch.autograd.graph.increment_version(tensor)
