"""Graphs and kernels on disk, by the digest of all that went into them.

An entry is one file that appears whole and starts with its own checksum. So processes need no
lock, and a damaged entry is simply made again.
"""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from optgraph.base.errors import OptgraphWarning
from optgraph.base.files import replacing
from optgraph.format.artifact import compiler_identity, digest, tvm_version


def cache_folder() -> Path:
    return Path(os.environ.get("OPTGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("optgraph"))


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    path = (
        cache_folder()
        / f"{kind}-{digest(repr((compiler_identity(), tvm_version(), key)).encode())}"
    )
    with contextlib.suppress(OSError):
        checksum, _, data = path.read_bytes().partition(b"\n")
        if checksum == digest(data).encode():
            return data
    data = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as file:
            file.write(digest(data).encode() + b"\n" + data)
    except OSError as error:
        warnings.warn(
            f"cannot write to the cache in {path.parent} ({error.strerror}), so every run will "
            "compile again; OPTGRAPH_CACHE_DIR chooses another folder",
            OptgraphWarning,
            stacklevel=1,
        )
    return data
