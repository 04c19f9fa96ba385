"""The cores that this process may use, by its affinity and by the quotas of control groups."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")
# Of each mounted hierarchy: the group that it shows, where, its type and its controllers.
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.M)
# As torchrun, DeepSpeed's launcher and Open MPI give it.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cpu_quota() -> int | None:
    """In cores, rounded up: the least of its own group's and those of the groups above it."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        for folder, names in _groups():
            # A group with no quota has no such file, or "max" or -1 in it.
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(x) for name in names for x in _read(folder / name).split())
                if quota > 0 and period > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _groups() -> Iterator[tuple[Path, list[str]]]:
    """The folder of each group that holds this process, and the files that have its quota."""
    own = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for shown, place, kind, controllers in _MOUNT.findall(_read(_PROCESS / "mountinfo")):
        has_cpu, top = kind == "cgroup2" or "cpu" in controllers.split(","), _unescaped(shown)
        if has_cpu and kind in own and own[kind].is_relative_to(top):
            inner = own[kind].relative_to(top)
            for group in (inner, *inner.parents):
                yield _unescaped(place) / group, _QUOTA_FILES[kind]


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def _unescaped(field: str) -> Path:
    """mountinfo has octal escapes for spaces and backslashes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def available_cores(process: int = 0) -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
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
    with contextlib.suppress(OSError):  # it has ended
        launchers = max(own, available_cores(os.getppid()))
    return min(own, max(launchers // ranks, 1))
