"""Lets the step run on torch's own OpenMP threads.

Those spin for a while after each operator, and so would take cores from any other threads.
"""

import ctypes
import functools
import os

import torch

from optgraph.base.cores import local_ranks
from optgraph.base.system import system
from optgraph.runtime.backends.backend import OpenMp
from optgraph.torch import private


@functools.cache
def torch_openmp() -> OpenMp:
    """Returns torch's OpenMP runtime. On Windows, and without one, only its size is used."""
    # It is looked up through torch's library, since a process may hold several OpenMP runtimes.
    parallel = getattr(system.torch_library(private.native_library_path()), "GOMP_parallel", None)
    if parallel is None or not torch.backends.openmp.is_available():
        return OpenMp(0, _thread_count)
    return OpenMp(ctypes.cast(parallel, ctypes.c_void_p).value or 0, _thread_count)


def _thread_count() -> int:
    """Returns how many of torch's threads a step uses, or 0 to use optgraph's own."""
    count = torch.get_num_threads()
    # torchrun sets one thread, which would leave most cores idle during an offloaded step.
    if count == 1 and os.environ.get("OMP_NUM_THREADS") == "1" and local_ranks() > 1:
        return 0
    return count
