"""Graphs and kernels on disk, by the digest of all that went into them.

An entry is one file that appears whole and starts with its own checksum. So reading needs no
lock, and a damaged entry is simply made again.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from optgraph.base.errors import OptgraphWarning
from optgraph.base.files import locked, replacing
from optgraph.compiler.process import refuse_if_child
from optgraph.format.artifact import compiler_identity, digest

LARGEST_SIZE = 256 << 20
_ENTRY = re.compile(r"(graph|plan|object|kernel|cuda|image)-[0-9a-f]{64}")
# For each folder, its size when this process last measured it, and what it has written there since.
_sizes: dict[Path, int] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("OPTGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("optgraph"))


def cached(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, from the disk or else from `make`. The key counts by its `repr`.

    TVM's version is no part of it, so that an entry serves where TVM is not installed.
    """
    name = digest(repr((compiler_identity(), key)).encode())
    path = cache_folder() / f"{kind}-{name}"
    if data := _read(path):
        return data
    refuse_if_child()
    with _turn_to_make(path):
        return _read(path) or _write(path, make())


def _read(path: Path) -> bytes | None:
    """The content of an entry, or None if it is missing or damaged."""
    try:
        checksum, _, data = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `_trim` takes this for the time of the last use.
    return data if checksum == digest(data).encode() else None


@contextlib.contextmanager
def _turn_to_make(path: Path) -> Iterator[None]:
    """Lock one entry, so that of the ranks that start together only one builds it."""
    lock = path.with_suffix(".lock")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock.mkdir()
    with locked(lock, exclusive=True):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.rmdir()


def _write(path: Path, data: bytes) -> bytes:
    """Store an entry and return `data`. A cache that cannot be written gives a warning."""
    try:
        with replacing(path) as file:
            file.write(digest(data).encode() + b"\n" + data)
    except OSError as error:
        warnings.warn(
            f"cannot write to the cache in {path.parent} ({error.strerror}), so every run will "
            "compile again; OPTGRAPH_CACHE_DIR chooses another folder",
            OptgraphWarning,
            stacklevel=1,
        )
    # Measuring a large folder takes longer than building a kernel, so it is not done every time.
    folder = path.parent
    _sizes[folder] = _sizes.get(folder, LARGEST_SIZE) + len(data)
    if _sizes[folder] > LARGEST_SIZE:
        with contextlib.suppress(OSError):  # as when another process is trimming too
            _sizes[folder] = _trim(folder)
    return data


def _trim(folder: Path) -> int:
    """Keep the entries that were used last, and return their size. Other files are not ours."""
    with os.scandir(folder) as files:
        entries = [(x.stat(), x.path) for x in files if _ENTRY.fullmatch(x.name)]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        size += status.st_size
        if size > LARGEST_SIZE:
            Path(path).unlink()
    return min(size, LARGEST_SIZE)
