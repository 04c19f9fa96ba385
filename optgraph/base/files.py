"""Files: writing one so that it appears whole or not at all, and reading a graph."""

import contextlib
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from optgraph.base.errors import OptgraphError, brief
from optgraph.base.system import system

if TYPE_CHECKING:
    import onnx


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
    """A new folder that is removed afterwards, and on POSIX even if this process is killed."""
    folder = Path(tempfile.gettempdir(), f"optgraph-{secrets.token_hex(8)}")
    with system.removed_if_killed(folder):
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Hold a lock on a folder against other processes. Where that fails, go on without one."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(system.folder_lock(folder, exclusive))
        except TimeoutError:
            raise  # from the program's own signal handler
        except OSError:
            pass
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete and on the disk."""
    system.check_name(path)
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    scratch = scratch_beside(path)
    try:
        with system.replacing(path, scratch) as file:
            yield file
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Like `replacing`, but a failure raises `OptgraphError`."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        reason = error.strerror or error
        raise OptgraphError(f"{path}: cannot write: {reason}; nothing was changed") from None


def read_part(descriptor: int, offset: int, length: int) -> bytes:
    """Some bytes of an open file, which are fewer than `length` if it ends first."""
    buffer = memoryview(bytearray(length))
    return bytes(buffer[: system.read_at(descriptor, buffer, offset)])


def make_folder(path: Path) -> None:
    try:
        system.check_name(path)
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
