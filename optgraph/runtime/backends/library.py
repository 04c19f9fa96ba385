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


@functools.cache
def host_cpu() -> Cpu:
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
            if sys.platform == "linux":  # where a temporary folder may forbid running code
                stack.callback(os.close, descriptor := os.memfd_create(symbol))
                path.symlink_to(f"/proc/self/fd/{descriptor}")
            path.write_bytes(library)
            return ctypes.cast(ctypes.CDLL(str(path))[symbol], ctypes.c_void_p).value or 0
    except OSError as error:
        raise OptgraphError(f"cannot load a kernel through a temporary file: {error}") from None
