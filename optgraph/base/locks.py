"""Locks that a forked child never inherits in the middle of someone's change."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

_registry = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held: list[Any] = []


def new_lock() -> AbstractContextManager[Any]:
    """A re-entrant lock. A fork waits for it, so the child gets whole state and a free lock."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    # The holder of one lock may need another that we hold, so give all back now and then.
    patience = 0.1
    while True:
        _registry.acquire()
        _held.append(_registry)
        for lock in list(_locks):
            if not lock.acquire(timeout=patience):
                break
            _held.append(lock)
        else:
            return
        _release_held()
        with lock:
            patience *= 2


def _release_held() -> None:
    held = _held[::-1]
    _held.clear()
    for lock in held:
        lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_release_held, after_in_child=_release_held
)
