"""Put an average in the place of the weights for a while."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from optgraph.dtypes import Array
from optgraph.errors import OptgraphError, listing
from optgraph.guest import uninterrupted
from optgraph.runtime.arrays import as_array, mark_written
from optgraph.runtime.devices import copies_on, device_among
from optgraph.runtime.layout import same_view


def assign(targets: Mapping[str, Array], sources: Mapping[str, Array]) -> None:
    """Rounds to nearest where a target is narrower."""
    with uninterrupted(), np.errstate(over="ignore"):
        for name, target in targets.items():
            target[...] = sources[name]


def refusal(action: str) -> OptgraphError:
    return OptgraphError(f"cannot {action} inside ema.applied(): the parameters hold the average")


class Swap:
    """Blocks may nest or overlap; the weights return when the last one ends."""

    def __init__(self) -> None:
        # Copies, not an exchange: the average of a 16-bit weight does not fit in its place.
        self.originals: dict[str, Array] = {}
        self._given: Mapping[str, Any] = {}
        self._blocks: set[object] = set()

    def holds_others_than(self, given: Mapping[str, Any]) -> bool:
        return bool(self._blocks) and not all(
            name in self._given and same_view(as_array(x, name), as_array(self._given[name], name))
            for name, x in given.items()
        )

    def refuse(self, action: str) -> None:
        if self._blocks:
            raise refusal(action)

    @contextlib.contextmanager
    def applied(
        self,
        lock: AbstractContextManager[Any],
        prepare: Callable[[], tuple[Mapping[str, Any], Mapping[str, Array]]],
    ) -> Iterator[None]:
        """`prepare` gives the user's arrays, checked, and the average."""
        block = object()
        try:
            with lock:
                given, average = prepare()
                targets = {name: as_array(value, name) for name, value in given.items()}
                originals = {} if self._blocks else copies_on(device_among(targets), targets)
                with uninterrupted():
                    self._blocks.add(block)
                    if len(self._blocks) == 1:
                        self.originals, self._given = originals, given
                        mark_written(given.values())
                        assign(targets, average)
            yield
        finally:
            with uninterrupted(), lock:
                was_last = self._blocks == {block}
                self._blocks.discard(block)
                if was_last:
                    self._restore()

    def _restore(self) -> None:
        """Into the memory that each tensor has now, which torch may have replaced meanwhile."""
        given, originals = self._given, self.originals
        self.originals, self._given, targets = {}, {}, {}
        for name, value in given.items():
            with contextlib.suppress(OptgraphError):
                if (view := as_array(value, name)).shape == originals[name].shape:
                    targets[name] = view
        mark_written(given.values())
        assign(targets, originals)
        if lost := {name: array for name, array in originals.items() if name not in targets}:
            error = OptgraphError(
                f"{listing(list(lost))} changed device or shape inside ema.applied(), and so still "
                "hold the average; this error's `weights` has their own values"
            )
            vars(error)["weights"] = lost
            raise error
