"""torch's own threads. They spin after each operator, and so would take cores from any others."""

import ctypes
import functools
import os

import torch

from optgraph.base.cores import local_ranks
from optgraph.runtime.backends.backend import OpenMp


@functools.cache
def torch_openmp() -> OpenMp | None:
    """None for a torch that was built without OpenMP."""
    # Looked up through torch's library, since a process may hold several OpenMP runtimes.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None or not torch.backends.openmp.is_available():
        return None
    return OpenMp(ctypes.cast(parallel, ctypes.c_void_p).value or 0, _team)


def _team() -> int:
    """torchrun sets one thread, which would leave most cores idle during an offloaded step."""
    size: int = torch.get_num_threads()
    is_launchers = size == 1 and os.environ.get("OMP_NUM_THREADS") == "1" and local_ranks() > 1
    return 0 if is_launchers else size
