"""Files: writing one so that it appears whole or not at all, and reading a graph."""

import contextlib
import fcntl
import glob
import os
import secrets
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from optgraph.base.errors import OptgraphError, brief

if TYPE_CHECKING:
    import onnx

# This script removes a folder once its input ends. It tries twice, since a compiler may still be
# writing there.
_REMOVER = 'read -r _; rm -rf -- "$0" || { sleep 2; rm -rf -- "$0"; }'


def as_path(value: object) -> Path:
    """A user's argument as a path. Anything else raises `OptgraphError`."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise OptgraphError(f"expected a path, got {brief(value)}")
    return Path(value)


def scratch_beside(path: Path) -> Path:
    """An unused name on the same file system, from which a rename is atomic."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.tmp")


def scratch_left_beside(path: Path) -> list[Path]:
    """The files and folders with names from `scratch_beside(path)` that still exist."""
    return list(path.parent.glob(f".{glob.escape(path.name[:40])}.{'[0-9a-f]' * 12}.tmp"))


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A new folder that is removed afterwards, even if this process is killed.

    A shell waits for the end of this process, and then removes it.
    """
    folder = Path(tempfile.gettempdir(), f"optgraph-{secrets.token_hex(8)}")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # not every container has a shell
            remover = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVER, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that it outlives a kill of our process group
            )
            stack.callback(stack.enter_context(remover).kill)
        folder.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Hold a lock on a folder against other processes. Where that fails, go on without one."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            # Closing is not enough: a child forked meanwhile shares the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        except TimeoutError:
            raise  # from the program's own signal handler
        except OSError:
            pass
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete and on the disk."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    scratch = scratch_beside(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        nameless = _open_nameless(path.parent)
        with nameless or scratch.open("xb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                os.link(f"/proc/self/fd/{file.fileno()}", scratch.name, dst_dir_fd=folder)
        scratch.replace(path)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(folder)
    finally:
        os.close(folder)
        scratch.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A new file without a name, where Linux allows it, so that a kill leaves nothing behind."""
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Like `replacing`, but a failure raises `OptgraphError`."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        reason = error.strerror or error
        raise OptgraphError(f"{path}: cannot write: {reason}; nothing was changed") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptgraphError(f"{path}: cannot make the folder: {error.strerror}") from None


def read_graph(path: Path) -> "onnx.ModelProto":
    """Read an ONNX model from an `.onnx` or `.onnxtxt` file."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if path.suffix == ".onnxtxt":
            return onnx.parser.parse_model(path.read_text("utf-8-sig"))
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise OptgraphError(f"{path}: cannot read: {error.strerror}") from None
    except (DecodeError, ValueError, onnx.parser.ParseError, onnx.checker.ValidationError):
        raise OptgraphError(f"{path}: not a whole ONNX model") from None
