"""Pinned memory through which steps return their reports without waiting."""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.runtime.arrays import cuda_driver, layout
from optgraph.runtime.arrays.cuda_context import Context

_STEPS_AHEAD = 32


class _PinnedMemory:
    """Host memory that a GPU can copy to without waiting. It is freed with this object."""

    def __init__(self, context: Context, length: int) -> None:
        self.address = cuda_driver.allocate_pinned(length)
        free = functools.partial(cuda_driver.free_pinned, self.address)
        weakref.finalize(self, context.free, free).atexit = False


class PinnedBuffer:
    """One step's reports on the host, and an event that says when the GPU is done with them."""

    def __init__(self, context: Context, words: int) -> None:
        self._context = context
        memory = _PinnedMemory(context, 8 * words)
        self.address, self.event = memory.address, cuda_driver.create_event()
        destroy = functools.partial(cuda_driver.destroy_event, self.event)
        weakref.finalize(self, context.free, destroy).atexit = False
        # A view of the words may outlive the buffer, so it is the words that own the memory.
        self.words = layout.view(self.address, [words], [8], np.dtype(np.int64), memory)
        # A captured step has no reports until its first replay.
        self.words[:] = 0
        #: A weak reference to the reports that read this buffer.
        self.reports: Callable[[], StagedReports | None] = lambda: None

    def wait(self, for_all_streams: bool) -> None:
        """Wait until the GPU has written the reports. A graph may be replayed on any stream."""
        with self._context.current():
            if for_all_streams:
                cuda_driver.synchronize_context()
            else:
                # Another thread may be capturing a graph.
                with cuda_driver.outside_capture():
                    cuda_driver.synchronize_event(self.event)


class StagedReports:
    """A step's reports, fetched when first wanted. A captured step's are its last replay's."""

    def __init__(self, buffer: PinnedBuffer, views: Mapping[str, Array], is_captured: bool) -> None:
        self._buffer, self._views, self.is_captured = buffer, views, is_captured
        self.is_ready, buffer.reports = False, weakref.ref(self)

    def keep(self) -> None:
        """Copy the reports out of the buffer, before that is used again."""
        self._views, self.is_ready = {name: x.copy() for name, x in self._views.items()}, True

    def __call__(self) -> Mapping[str, Array]:
        if not self.is_ready:
            self._buffer.wait(for_all_streams=self.is_captured)
        # The buffer may have been kept, on another thread, while these were being copied.
        copies = {name: x.copy() for name, x in self._views.items()}
        return self._views if self.is_ready else copies


class Staging:
    """A ring of buffers. The host waits only when it is that many steps ahead of the GPU."""

    def __init__(self, context: Context, words: int) -> None:
        context.make_room()
        self._buffers = collections.deque(PinnedBuffer(context, words) for _ in range(_STEPS_AHEAD))

    def take(self) -> PinnedBuffer:
        """The oldest buffer, once the GPU is done with it and its reports have been kept."""
        self._buffers.rotate(-1)
        buffer = self._buffers[-1]
        buffer.wait(for_all_streams=False)
        if reports := buffer.reports():
            reports.keep()
        return buffer
