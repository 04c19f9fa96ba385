"""torch's own threads. They spin after each operator, and so would take cores from any others."""

import ctypes
import functools

import torch

from optgraph.runtime.backends.pool import Team


@functools.cache
def torch_team() -> Team | None:
    """None for a torch that was built without OpenMP."""
    # Looked up through torch's library, since a process may hold several OpenMP runtimes.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None or not torch.backends.openmp.is_available():
        return None
    return Team(parallel, torch.get_num_threads)
