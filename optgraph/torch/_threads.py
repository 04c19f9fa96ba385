"""torch's own threads. They spin after each operator, and so would take cores from any others."""

import ctypes
import functools

import torch

from optgraph.runtime.backends.cpu import OpenMp


@functools.cache
def torch_openmp() -> OpenMp | None:
    """None for a torch that was built without OpenMP."""
    # Looked up through torch's library, since a process may hold several OpenMP runtimes.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None or not torch.backends.openmp.is_available():
        return None
    return OpenMp(ctypes.cast(parallel, ctypes.c_void_p).value or 0, torch.get_num_threads)
