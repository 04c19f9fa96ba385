"""What the callbacks for trainers share."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from optgraph.errors import OptgraphError
from optgraph.torch._base import Base
from optgraph.torch._drop_in import NO_LIMIT
from optgraph.torch._state import warn


class Run:
    """The optimizers of a run that are optgraph's."""

    def __init__(self, optimizers: Iterable[Any] = ()) -> None:
        self.optimizers = [x for x in map(unwrapped, optimizers) if isinstance(x, Base)]
        # Once training has ended: the parameters' versions, which any later write changes.
        self._versions: list[int] | None = None

    @classmethod
    def start(cls, optimizers: Iterable[Any]) -> "Run":
        run = cls(optimizers := list(optimizers))
        if not run.optimizers:
            kinds = ", ".join(type(unwrapped(x)).__name__ for x in optimizers) or "none"
            raise OptgraphError(
                f"OptgraphCallback needs an optimizer of optgraph.torch, not {kinds}"
            )
        return run

    def end(self) -> None:
        self._versions = self._current_versions()

    @property
    def averaging(self) -> list[Base]:
        """None once other weights have been loaded, which the averages would hide."""
        if self._versions not in (None, self._current_versions()):
            self.optimizers = []
        return [optimizer for optimizer in self.optimizers if hasattr(optimizer, "ema")]

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        optimizers, has_ended = self.averaging, self._versions is not None
        self._versions = None
        try:
            with contextlib.ExitStack() as stack:
                for optimizer in optimizers:
                    stack.enter_context(optimizer.ema.applied())
                yield
        finally:
            if has_ended:
                self.end()

    def _current_versions(self) -> list[int]:
        return [p._version for optimizer in self.optimizers for p in optimizer._parameters()]


def unwrapped(wrapper: Any, key: str = "optimizer") -> Any:
    while not isinstance(wrapper, Base) and hasattr(wrapper, key):
        wrapper = getattr(wrapper, key)
    return wrapper


def takes_over_clip(optimizer: Base, setting: str, limit: float, default: float | None) -> bool:
    """Whether the optimizer clips. Warns if that overrides a limit which the user has chosen."""
    hyper = optimizer._spec.hyper
    own = hyper.get("clip_norm", hyper.get("clip_value", NO_LIMIT))
    if own != NO_LIMIT and limit and limit not in (own, default):
        warn(f"{setting}={limit:g} is ignored, since the optimizer clips to {own:g} itself")
    return own != NO_LIMIT


def undo_scheduler(optimizer: Base) -> None:
    """Making a scheduler has already set the first rate of its own schedule."""
    for group in optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
