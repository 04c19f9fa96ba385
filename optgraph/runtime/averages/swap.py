"""Put an average in the place of the weights for a while."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.runtime.arrays.devices import copies_on, device_among
from optgraph.runtime.arrays.layout import same_view
from optgraph.runtime.arrays.views import as_array, mark_written


def assign(targets: Mapping[str, Array], sources: Mapping[str, Array]) -> None:
    """Rounds to nearest where a target is narrower."""
    with uninterrupted(), np.errstate(over="ignore"):
        for name, target in targets.items():
            target[...] = sources[name]


def report_unrestored(weights: dict[str, Any], cause: str) -> None:
    if weights:
        error = OptgraphError(
            f"{listing(list(weights))} {cause} hold the average; "
            "this error's `weights` has their own values"
        )
        vars(error)["weights"] = weights
        raise error


class NestedSwap:
    """The open blocks of `applied()`. They may nest or overlap, and the last to end restores."""

    def __init__(self) -> None:
        self._blocks: set[object] = set()
        # The tensors' own values meanwhile. Copies, not an exchange: the average of a 16-bit
        # weight does not fit in its place.
        self.originals: dict[str, Any] = {}

    @property
    def is_on(self) -> bool:
        return bool(self._blocks)

    def refuse(self, action: str) -> None:
        if self._blocks:
            raise OptgraphError(
                f"cannot {action} inside ema.applied(): the parameters hold the average"
            )

    @contextlib.contextmanager
    def _block(
        self,
        lock: AbstractContextManager[Any],
        prepare: Callable[[], Callable[[], None]],
        restore: Callable[[], None],
    ) -> Iterator[None]:
        """`prepare` does all that can fail, and gives the means to swap the average in."""
        block = object()
        try:
            with lock:
                swap_in = prepare()
                with uninterrupted():
                    self._blocks.add(block)
                    if len(self._blocks) == 1:
                        swap_in()
                del swap_in  # it holds the model's memory
            yield
        finally:
            with uninterrupted(), lock:
                was_last = self._blocks == {block}
                self._blocks.discard(block)
                if was_last:
                    restore()


class Swap(NestedSwap):
    _given: Mapping[str, Any]

    def holds_others_than(self, given: Mapping[str, Any]) -> bool:
        return self.is_on and not all(
            name in self._given and same_view(as_array(x, name), as_array(self._given[name], name))
            for name, x in given.items()
        )

    def applied(
        self,
        lock: AbstractContextManager[Any],
        find: Callable[[], tuple[Mapping[str, Any], Mapping[str, Array]]],
    ) -> AbstractContextManager[None]:
        """`find` gives the user's arrays, checked, and the average."""

        def prepare() -> Callable[[], None]:
            given, average = find()
            targets = {name: as_array(value, name) for name, value in given.items()}
            originals = {} if self.is_on else copies_on(device_among(targets), targets)

            def swap_in() -> None:
                self.originals, self._given = originals, given
                mark_written(given.values())
                assign(targets, average)

            return swap_in

        return self._block(lock, prepare, self._restore)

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
        lost = {name: array for name, array in originals.items() if name not in targets}
        report_unrestored(lost, "changed device or shape inside ema.applied(), and so still")
