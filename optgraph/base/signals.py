"""Hold back signals while several changes are made that must all happen or none."""

import importlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import TypeAlias

from optgraph.base.system import system

# The C half of `signal`, whose enum conversions would add 0.1 ms to every step.
_signal = importlib.import_module("_signal")
_SIGNALS = sorted(_signal.valid_signals())
_NO_GUARD = nullcontext()
_Handler: TypeAlias = Callable[[int, FrameType | None], object]


def uninterrupted_if(is_needed: object) -> AbstractContextManager[None]:
    """`uninterrupted`, or a block that costs nothing if `is_needed` is false."""
    return uninterrupted() if is_needed else _NO_GUARD


class uninterrupted:
    """Hold back Ctrl-C, and every other signal that Python handles, until the block has ended."""

    def __enter__(self) -> None:
        self._caught: dict[int, FrameType | None] = {}
        self._handlers: dict[int, _Handler] = {}
        self._holding = True
        handled = map(callable, map(_signal.getsignal, _SIGNALS))
        try:
            for number in itertools.compress(_SIGNALS, handled):
                self._handlers[number] = _signal.getsignal(number)
                if not _set_handler(number, self._receive):
                    self._handlers.clear()
                    break
        except BaseException:
            self.__exit__()
            raise

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Stand in for the program's handler, and keep the signal for later."""
        if self._holding:
            self._caught[number] = frame
        else:  # Another handler raised before this one was put back.
            self._handlers[number](number, frame)

    def __exit__(self, *exception: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _set_handler(number, handler)
        finally:
            self._holding = False
            self._deliver()

    def _deliver(self) -> None:
        """Call the handler of each signal that came, even if an earlier handler raises."""
        if self._caught:
            number, frame = self._caught.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()


def _set_handler(number: int, handler: _Handler) -> bool:
    """Replace Python's handler alone. One in C, such as `faulthandler`'s, stays in front of it.

    Returns False outside the main thread, which alone is ever interrupted.
    """
    native = system.native_handler(number)
    try:
        _signal.signal(number, handler)
    except ValueError:
        return False
    system.restore_native_handler(number, native)
    return True
