"""The cores that this process may use, by its affinity and by its container's quota."""

import contextlib
import os
from pathlib import Path

from optgraph.native import runtime

_PROCESS = Path("/proc/self")
# As torchrun, DeepSpeed's launcher and Open MPI give it.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def cpu_quota() -> int | None:
    """The container's quota in cores, rounded up, by the reader that exported libraries use."""
    return runtime.cpu_quota(os.fsencode(_PROCESS)) or None


def available_cores(process: int = 0) -> int:
    """The cores that a process may use, by its affinity and the quota. 0 means this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(process)) if has_affinity else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def local_ranks() -> int:
    """How many ranks a launcher has started on this host, or 0 without one."""
    given = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return next((int(x) for x in given if x.isdecimal()), 0)


def cores_of_rank() -> int:
    """This rank's share of its launcher's cores, or those that it is bound to if they are fewer."""
    own, ranks = available_cores(), local_ranks()
    if ranks < 2:
        return own
    launchers = own
    with contextlib.suppress(OSError):  # The launcher has ended.
        launchers = max(own, available_cores(os.getppid()))
    return min(own, max(launchers // ranks, 1))
