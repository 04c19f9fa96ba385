"""Locks that a forked child never inherits in the middle of someone's change."""

import threading
import weakref
from contextlib import AbstractContextManager

from optgraph.base.system import system

_registry_lock = threading.RLock()
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
# Those that the forking thread has taken.
_held: "list[threading.RLock]" = []


def new_lock() -> AbstractContextManager[bool]:
    """A re-entrant lock. A fork waits for it, so the child gets whole state and a free lock."""
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    """Take every lock.

    The holder of a busy lock may need one that we have taken. So after a while we give all of them
    back, wait for the busy one, and start again with more patience.
    """
    patience = 0.1
    while busy := _take_all(patience):
        _release_held()
        with busy:
            patience *= 2


def _take_all(timeout: float) -> "threading.RLock | None":
    """Take the locks in turn. Returns the first that stays busy, or None once all are held."""
    _registry_lock.acquire()
    _held.append(_registry_lock)
    for lock in list(_locks):
        if not lock.acquire(timeout=timeout):
            return lock
        _held.append(lock)
    return None


def _release_held() -> None:
    held = _held[::-1]
    _held.clear()
    for lock in held:
        lock.release()


system.register_at_fork(
    before=_before_fork, after_in_parent=_release_held, after_in_child=_release_held
)
