"""Learns when a backward ends, and whether it ends in an error.

Autograd calls queued callbacks at the end of a backward, and after an error it just drops them. So
a callback that is destroyed without having been called means that the backward failed.

A reentrant checkpoint runs a backward of its own inside the outer one. When such an inner backward
ends, the callback is queued again in the outer one.
"""

import weakref
from collections.abc import Callable

import torch

from optgraph.torch import private


def is_in_backward() -> bool:
    return private.current_backward_id() != private.NO_BACKWARD


def after_queued_callbacks(function: Callable[[], None]) -> None:
    """Runs a function at the very end of this backward, after DDP has written the gradients."""
    private.call_at_end_of_backward(torch.compiler.disable(function))


class BackwardPass:
    """Reports the end of one backward, with all that run inside it."""

    def __init__(self, on_end: Callable[[bool], None]) -> None:
        """`on_end` is a method, held weakly, that is told whether the backward succeeded."""
        self._on_end: weakref.WeakMethod[Callable[[bool], None]] | None = weakref.WeakMethod(on_end)
        # A pipeline may call FSDP2's hooks outside any backward, where nothing can be queued.
        self._watched_ids = {private.NO_BACKWARD}

    def watch(self) -> None:
        """Queues the callback in the backward that is running, unless it has one already."""
        backward_id = private.current_backward_id()
        if self._on_end and backward_id not in self._watched_ids:
            self._watched_ids.add(backward_id)
            private.call_at_end_of_backward(_EndCallback(self))

    def end(self, has_succeeded: bool) -> None:
        """Calls `on_end`, at most once."""
        on_end = self._on_end() if self._on_end else None
        self.cancel()
        if on_end:
            on_end(has_succeeded)

    def cancel(self) -> None:
        """Makes sure that `on_end` is not called from now on."""
        self._on_end = None


class _EndCallback:
    """Ends a `BackwardPass` as a success if it is called, and as a failure if it is dropped."""

    def __init__(self, backward: BackwardPass) -> None:
        self._backward = backward
        self._was_called = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self) -> None:
        self._was_called = True
        backward = self._backward
        enclosing_checkpoint = private.current_autograd_node()
        if enclosing_checkpoint is None:
            backward.end(has_succeeded=True)
        else:
            enclosing_checkpoint.register_hook(lambda *_: backward.watch())

    def __del__(self) -> None:
        if not self._was_called:
            self._backward.end(has_succeeded=False)
