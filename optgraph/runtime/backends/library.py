"""Load machine code into this process, and tell which code this CPU runs."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import sys
import tempfile
from pathlib import Path

from optgraph.base.errors import OptgraphError
from optgraph.format.plan import Cpu
from optgraph.native import runtime

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


@functools.cache
def host_cpu() -> Cpu:
    """This machine's CPU, with those of its extensions that kernels may use."""
    features = itertools.takewhile(bool, map(runtime.cpu_feature, itertools.count()))
    name = runtime.cpu_name().strip() or platform.machine()
    return Cpu(f"{platform.machine()}-{sys.platform}", name, tuple(map(str, features)))


@functools.cache
def load_kernel(library: bytes, symbol: str) -> int:
    """The address of a function in a shared library, which is never unloaded."""
    try:
        with contextlib.ExitStack() as stack:
            # The loader knows a library by its path, so each needs a new one.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optgraph-")), "k")
            # A temporary folder may forbid running code.
            descriptor = _file_in_memory(symbol)
            if descriptor >= 0:
                stack.callback(os.close, descriptor)
                path.symlink_to(f"/proc/self/fd/{descriptor}")
            path.write_bytes(library)
            return ctypes.cast(ctypes.CDLL(str(path))[symbol], ctypes.c_void_p).value or 0
    except OSError as error:
        raise OptgraphError(f"cannot load a kernel through a temporary file: {error}") from None


def _file_in_memory(name: str) -> int:
    """Make a file that is only in memory, and return its descriptor, or -1 if there are none.

    The Python of conda has no `os.memfd_create`, even on a new Linux.
    """
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return int(create(name.encode(), _CLOSE_ON_EXEC)) if create and sys.platform == "linux" else -1
