"""The order of our work on one GPU's streams, and the memory that unfinished work holds.

A mark is an event at the end of a piece of our work. A stream waits for the last mark before it
gets a new one, so a mark that has passed vouches for all earlier work on every stream. Only the
last mark matters, then, and those that hold memory: as a rule, one event serves every step.
"""

import collections
import threading
from dataclasses import dataclass, field

from optgraph.runtime.arrays import cuda_driver
from optgraph.runtime.arrays.cuda_driver import Event


@dataclass
class _Mark:
    stream: int
    event: Event
    #: What is kept alive until the mark has passed.
    owners: list[object] = field(default_factory=list, repr=False)


class Marks:
    """The marks of one GPU, oldest first.

    Any thread may use it. `follow`, `record` and `release` need the GPU's context to be current.
    """

    def __init__(self) -> None:
        self._marks, self._spare_events = collections.deque[_Mark](), list[Event]()
        self._lock = threading.Lock()
        # Finalizers add to this without the lock, which their own thread may be holding.
        self._dropped = collections.deque[object]()

    def is_all_ordered_on(self, stream: int | None) -> bool:
        """Whether new work on this stream would come after all of ours."""
        try:
            return self._marks[-1].stream == stream
        except IndexError:
            return True

    def hold(self, owner: object) -> None:
        """Keeps `owner` until the work that has been marked so far is done."""
        self._dropped.append(owner)

    @property
    def holds_memory(self) -> bool:
        try:
            return bool(self._dropped or self._marks[0].owners)
        except IndexError:
            return False

    def follow(self, stream: int) -> None:
        """Makes the stream wait for all work that has been marked."""
        with self._lock:
            self._follow(stream)

    def record(self, stream: int) -> None:
        """Marks the end of what the stream has been given."""
        with self._lock:
            # Another thread may have marked its own stream since this one's work began.
            self._follow(stream)
            if self._marks and not self._marks[-1].owners:
                last = self._marks[-1]
                cuda_driver.record_event(last.event, stream)
                last.stream = stream
                return
            event = self._spare_events.pop() if self._spare_events else cuda_driver.create_event()
            cuda_driver.record_event(event, stream)
            self._marks.append(_Mark(stream, event))

    def release(self, wait: bool) -> None:
        """Drops what finished work held. With `wait`, it first waits for work that holds any."""
        # Otherwise a question about an event would spoil a graph that any thread is capturing.
        with cuda_driver.outside_capture():
            if wait and (event := self._last_event_with_owners()):
                cuda_driver.synchronize_event(event)
            # A finalizer must not wait for the lock. What it leaves goes at our next call.
            if not self._lock.acquire(blocking=False):
                return
            try:
                owners = self._take_passed()
            finally:
                self._lock.release()
        # Their own finalizers run now, without the lock.
        owners.clear()

    def _follow(self, stream: int) -> None:
        self._give_dropped_to_last_mark()
        if self._marks and self._marks[-1].stream != stream:
            cuda_driver.stream_wait_event(stream, self._marks[-1].event)

    def _give_dropped_to_last_mark(self) -> None:
        while self._dropped and self._marks:
            self._marks[-1].owners.append(self._dropped.popleft())

    def _last_event_with_owners(self) -> Event | None:
        with self._lock:
            self._give_dropped_to_last_mark()
            return next((mark.event for mark in reversed(self._marks) if mark.owners), None)

    def _take_passed(self) -> list[object]:
        """Remove the marks that the GPU has passed, and return what they kept alive."""
        self._give_dropped_to_last_mark()
        owners = []
        while self._marks and cuda_driver.is_event_reached(self._marks[0].event):
            mark = self._marks.popleft()
            self._spare_events.append(mark.event)
            owners += mark.owners
        while self._dropped and not self._marks:
            owners.append(self._dropped.popleft())
        return owners
