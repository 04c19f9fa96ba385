"""Put an average in the place of the weights for a while, as `ema.applied()` does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic

from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted
from optgraph.runtime.arrays.store import TensorLibrary, TensorT


@dataclass(frozen=True)
class SwapRequest(Generic[TensorT]):
    """What to swap. Both sides go by the same names."""

    averages: Mapping[str, TensorT]
    # Gives the model's tensors. It is called again to restore them, since a cast may replace some.
    find_weights: Callable[[], Mapping[str, TensorT]]
    # Runs once the weights have their own values again.
    after_restoring: Callable[[], None] = lambda: None


class UnrestoredWeightsError(OptgraphError):
    """Some tensors could not be given their own values back. `weights` has those values."""

    weights: Mapping[str, object]


class Swap(Generic[TensorT]):
    """The open blocks of `applied()`. They may nest or overlap, and the last to end restores."""

    def __init__(self, library: TensorLibrary[TensorT]) -> None:
        self._library = library
        self._open_blocks: set[object] = set()
        self._slot = ""
        self._request: SwapRequest[TensorT] | None = None
        # The weights' own values meanwhile. They are copies and not an exchange, since the average
        # of a 16-bit weight does not fit in its place.
        self.originals: dict[str, TensorT] = {}

    @property
    def is_on(self) -> bool:
        return bool(self._open_blocks)

    def swapped_weights(self) -> Mapping[str, TensorT]:
        """The model's tensors that now hold the average."""
        return self._request.find_weights() if self._request else {}

    def refuse(self, action: str) -> None:
        """Raise an error that names `action` if the weights hold the average."""
        if self._open_blocks:
            raise OptgraphError(
                f"cannot {action} inside ema.applied(): the parameters hold the average"
            )

    @contextlib.contextmanager
    def applied(
        self,
        lock: AbstractContextManager[object],
        slot: str,
        prepare: Callable[[], SwapRequest[TensorT]],
    ) -> Iterator[None]:
        """One block for the average with this slot.

        `prepare` runs under the lock, and may refuse before anything changes.
        """
        block = object()
        try:
            with lock:
                if slot != self._slot:
                    self.refuse("apply another average")
                self._slot = slot
                self._open(block, prepare())
            yield
        finally:
            with uninterrupted(), lock:
                is_last = self._open_blocks == {block}
                self._open_blocks.discard(block)
                if is_last:
                    self._restore()

    def _open(self, block: object, request: SwapRequest[TensorT]) -> None:
        if self.is_on:
            self._open_blocks.add(block)
            return
        weights = request.find_weights()
        originals = self._library.copies({name: weights[name] for name in request.averages})
        with uninterrupted():
            self._open_blocks.add(block)
            # The averages are not kept, so that a host may free or move them inside the block.
            self._request = SwapRequest({}, request.find_weights, request.after_restoring)
            self.originals = originals
            for name, average in request.averages.items():
                self._library.write(weights[name], average)

    def _restore(self) -> None:
        request, originals = self._request, self.originals
        assert request
        self._request, self.originals = None, {}
        weights = request.find_weights()
        unrestored = {}
        for name, original in originals.items():
            if name in weights and self._library.can_hold(weights[name], original):
                self._library.write(weights[name], original)
            else:
                unrestored[name] = original
        request.after_restoring()
        if unrestored:
            error = UnrestoredWeightsError(
                f"{listing(list(unrestored))} changed shape or device or lost their memory inside "
                "ema.applied(), and so may still hold the average; this error's `weights` has "
                "their own values"
            )
            error.weights = unrestored
            raise error
