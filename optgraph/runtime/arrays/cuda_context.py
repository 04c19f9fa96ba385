"""One GPU's context: how we enter it, queue work on it, and give its memory back.

A finalizer runs on whichever thread collects, at any moment: in a step, in a forked child, or while
some thread captures a CUDA graph. The driver's frees wait for the whole GPU and can spoil a
capture, so a finalizer only queues them. They are made where we wait for the GPU anyway.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from optgraph.base.errors import OptgraphError
from optgraph.runtime.arrays import cuda_driver
from optgraph.runtime.arrays.cuda_marks import Marks


class _Current:
    """Makes a context current for a block. It is a class because a generator takes longer."""

    def __init__(self, handle: cuda_driver.ContextHandle) -> None:
        self._handle, self._process = handle, os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise OptgraphError("CUDA cannot be used in a forked child; start it with `spawn`")
        cuda_driver.push_context(self._handle)

    def __exit__(self, *error: object) -> None:
        cuda_driver.pop_context()


class _Queue:
    """The context manager of `Context.queue`. It marks no work that a graph is capturing."""

    __slots__ = ("_current", "_is_captured", "_marks", "_stream")

    def __init__(self, current: _Current, marks: Marks, stream: int) -> None:
        self._current, self._marks, self._stream = current, marks, stream

    def __enter__(self) -> None:
        self._current.__enter__()
        try:
            self._is_captured = cuda_driver.is_capturing(self._stream)
            if not self._is_captured:
                self._marks.follow(self._stream)
        except BaseException:
            self._current.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            if not self._is_captured:
                self._marks.record(self._stream)
                if self._marks.holds_memory:
                    self._marks.release(wait=False)
        finally:
            self._current.__exit__()


class Context:
    """A device's primary context, which torch and CuPy use too. Any thread may use it."""

    def __init__(self, number: int) -> None:
        self.number, self.capability = number, cuda_driver.compute_capability(number)
        #: `copy_strided`, once a step has brought it.
        self.copy_kernel: cuda_driver.Function | None = None
        #: What captured graphs use. Nothing says when they have gone, so it is kept for good.
        self.captured: list[object] = []
        self._current, self._marks = _Current(cuda_driver.retain_primary_context(number)), Marks()
        self._frees = collections.deque[Callable[[], None]]()

    def current(self) -> AbstractContextManager[None]:
        """A `with` block in which this thread's calls of the driver go to this GPU."""
        return self._current

    def queue(self, stream: int) -> AbstractContextManager[None]:
        """A `with` block whose work on `stream` follows all our earlier work, on any stream."""
        return _Queue(self._current, self._marks, stream)

    def synchronize(self) -> None:
        """Waits for all work on the GPU, and gives back all memory that has been dropped."""
        # Those that are queued during the wait may belong to work that came after it.
        frees = []
        with contextlib.suppress(IndexError):
            while True:
                frees.append(self._frees.popleft())
        try:
            with self._current:
                cuda_driver.synchronize_context()
                self._marks.release(wait=False)
                # Another thread may have begun a capture since the wait.
                with cuda_driver.outside_capture():
                    while frees:
                        frees.pop()()
        finally:
            self._frees.extend(frees)

    def make_room(self) -> None:
        """Free the memory that has been dropped, before asking for more. Not during a capture."""
        if self._frees:
            self.synchronize()

    def collect(self, wait: bool = False) -> None:
        """Lets go of other libraries' memory that our work is done with. It spoils no capture.

        With `wait`, it waits for the work that holds any. It is cheap when nothing is held.
        """
        if self._marks.holds_memory:
            with self._current:
                self._marks.release(wait)

    def free(self, *calls: Callable[[], None]) -> None:
        """Queue calls of the driver that free something, for `synchronize`. Finalizers use it."""
        self._frees.extend(calls)

    def let_go(self, owner: object, pool_stream: int | None) -> None:
        """Keep another library's memory alive until our work on it is done. Finalizers use it.

        That is needless if all our work is on `pool_stream`, since the library's pool reuses memory
        only for later work on that stream.
        """
        if not self._marks.is_all_ordered_on(pool_stream):
            self._marks.hold(owner)
            # This may be our last call, and the library's pool should have its memory again.
            with contextlib.suppress(OptgraphError):
                self.collect()


class Lease:
    """Owns a view of another library's memory, which must outlast the kernels that read it."""

    def __init__(self, context: Context, owner: object, pool_stream: int | None) -> None:
        self._context, self._owner, self._pool_stream = context, owner, pool_stream

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the modules that `let_go` uses may be gone already.
        if not is_finalizing():
            self._context.let_go(self._owner, self._pool_stream)
