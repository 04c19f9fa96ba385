"""Load machine code into this process, and tell which code this CPU runs."""

import ctypes
import functools
import itertools
import platform

from optgraph.base.errors import OptgraphError
from optgraph.base.system import system
from optgraph.format.plan import Cpu
from optgraph.native import runtime


@functools.cache
def host_cpu() -> Cpu:
    """This machine's CPU, with those of its extensions that kernels may use."""
    features = itertools.takewhile(bool, map(runtime.cpu_feature, itertools.count()))
    name = runtime.cpu_name().strip() or platform.machine()
    return Cpu(system.PLATFORM, name, tuple(map(str, features)))


@functools.cache
def load_kernel(library: bytes, symbol: str) -> int:
    """The address of a function in a shared library, which is never unloaded."""
    try:
        function = system.load_library(library, symbol)[symbol]
    except OSError as error:
        raise OptgraphError(f"cannot load a kernel through a temporary file: {error}") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0
