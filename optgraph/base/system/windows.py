"""Files, processes and memory on Windows. `posix.py` says what each name is for."""

import contextlib
import ctypes
import errno
import hashlib
import io
import mmap
import os
import re
import secrets
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO

assert sys.platform == "win32"

from multiprocessing.connection import Pipe, PipeConnection  # noqa: E402

# Python's own architecture counts, since an Arm machine may be emulating it.
PLATFORM = "x86_64-windows" if sysconfig.get_platform() == "win-amd64" else "aarch64-windows"
CUDA_DRIVER = "nvcuda.dll"
STANDARD_EXTENSIONS = Path(sys.base_prefix, "DLLs")
DETACHED: dict[str, Any] = {
    "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
}

# A device, with any suffix; a character that is forbidden, or starts a hidden stream; or an ending
# that Windows would drop.
_RESERVED_NAME = re.compile(
    r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\..*)?|.*[<>:\"|?*].*|.*[. ]", re.I
)
# How long to wait for a virus scanner, an indexer or a reader to close a file.
_PATIENCE_SECONDS = 5
# PAGE_READWRITE, PAGE_WRITECOPY, and the two that also allow running code.
_WRITABLE_PAGES = 0x04 | 0x08 | 0x40 | 0x80

_kernel32 = ctypes.WinDLL("kernel32")
_seeking = threading.Lock()


# Files


def check_name(path: Path) -> None:
    names = path.parts[1:] if path.anchor else path.parts
    for name in names:
        if name != ".." and _RESERVED_NAME.fullmatch(name):
            raise OSError(errno.EINVAL, f"Windows does not allow the name {name!r}")


def open_to_read(path: Path) -> int:
    if path.is_dir():  # Windows would say that permission is denied.
        raise IsADirectoryError(errno.EISDIR, "not a file")
    return os.open(path, os.O_RDONLY | os.O_BINARY)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer) or 0


def allow_open_files(count: int) -> None:
    """The limit is 8,192, and cannot be raised."""


def move(source: Path, target: Path) -> None:
    """Windows refuses while any program has either file open, so this tries for a while."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                cause = f"{target.name} is open in a program, or is read-only"
                raise PermissionError(errno.EACCES, cause) from None
        time.sleep(0.02)


@contextlib.contextmanager
def replacing(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    with scratch.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    move(scratch, path)


@contextlib.contextmanager
def folder_lock(folder: Path, exclusive: bool) -> Iterator[None]:
    """A folder cannot be locked, so a file in the user's temporary folder stands for it.

    Readers take turns too.
    """
    import filelock  # Importing it takes a while, and a warm start locks nothing else.

    name = hashlib.sha256(os.fsencode(os.path.normcase(folder.absolute()))).hexdigest()[:32]
    with filelock.FileLock(Path(tempfile.gettempdir(), f"optgraph-{name}.lock")):
        yield


def removed_if_killed(folder: Path) -> contextlib.AbstractContextManager[None]:
    """The folder stays, until Windows cleans the temporary folder."""
    return contextlib.nullcontext()


# Processes


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """Windows has no fork."""


def start_with_pipe(
    command: Sequence[str], log: IO[bytes]
) -> tuple[subprocess.Popen[bytes], PipeConnection]:
    ours, theirs = Pipe()
    with theirs:
        os.set_handle_inheritable(theirs.fileno(), True)
        process = subprocess.Popen(
            [*command, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=sys.base_prefix,  # A process's working directory cannot be removed.
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]}),
            **DETACHED,
        )
    return process, ours


def inherited_pipe(argument: str) -> PipeConnection:
    return PipeConnection(int(argument))


def split_command(text: str) -> list[str]:
    """A backslash is part of a path here."""
    return shlex.split(text.replace("\\", "/"))


def native_handler(number: int) -> object:
    """Nothing stands in front of Python's handlers here: `faulthandler` cannot register one."""
    return None


def restore_native_handler(number: int, handler: object) -> None:
    """There is none to restore."""


# Machine code


def load_library(library: bytes, name: str) -> ctypes.CDLL:
    """A loaded library's file cannot be removed, so each load removes those that are now free."""
    folder = Path(tempfile.gettempdir(), "optgraph-kernels")
    folder.mkdir(exist_ok=True)
    with folder_lock(folder, exclusive=True):
        for earlier in folder.glob("kernel-*.dll"):
            with contextlib.suppress(OSError):
                earlier.unlink()
        path = folder / f"kernel-{secrets.token_hex(8)}.dll"
        path.write_bytes(library)
        return ctypes.CDLL(str(path))


def kernel_link_arguments(object_file: str, output: str) -> list[str]:
    """A DLL must name the home of each symbol. In MinGW's mode, lld reads them from other DLLs."""
    libraries = Path(os.environ["SYSTEMROOT"], "System32")
    inputs = [object_file, libraries / "ucrtbase.dll", libraries / "ntdll.dll"]
    options = ["-lldmingw", "-dll", "-noentry", "-nodefaultlib", "-brepro", f"-out:{output}"]
    return ["lld-link", *options, *map(str, inputs)]


def torch_library(extension_module: str) -> ctypes.CDLL:
    """A lookup does not search the libraries that a DLL depends on."""
    return ctypes.CDLL(str(Path(extension_module).parent / "lib" / "torch_cpu.dll"))


# Memory


class _Pages(ctypes.Structure):
    """Windows' MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        ("place", ctypes.c_uint64 * 4),
        ("state", ctypes.c_uint32),
        ("protection", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
    )


def can_write(byte: memoryview) -> bool:
    address, pages = ctypes.byref(ctypes.c_char.from_buffer(byte)), _Pages()
    _kernel32.VirtualQuery(address, ctypes.byref(pages), ctypes.c_size_t(ctypes.sizeof(pages)))
    return bool(pages.protection & _WRITABLE_PAGES)


def untouched_zeros(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def advise_huge_pages(address: int, size: int) -> None:
    """Windows gives them only to privileged users, and only when memory is allocated."""


def trim_heap() -> None:
    """Windows' heap returns large blocks by itself."""
