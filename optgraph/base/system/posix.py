"""Files, processes and memory on Linux and macOS. `windows.py` has the same names."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import platform
import resource
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, BinaryIO

assert sys.platform != "win32"

#: The architecture and the operating system, as `Cpu.platform` has them.
PLATFORM = f"{platform.machine()}-{sys.platform}"
CUDA_DRIVER = "libcuda.so.1"
#: The standard library's compiled modules.
STANDARD_EXTENSIONS = Path(os.__file__).with_name("lib-dynload")
#: Options of `subprocess` for a child that Ctrl-C does not reach.
DETACHED: dict[str, Any] = {"start_new_session": True}

_LIBC = ctypes.CDLL(None)
_sigaction = ctypes.PyDLL(None).sigaction
# Room for any platform's `struct sigaction`.
_Action = ctypes.c_uint64 * 32
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
# Linux's MADV_COLLAPSE, for memory that the heap has used before.
_COLLAPSE = 25
_HUGE_PAGE_ADVICE = (mmap.MADV_HUGEPAGE, _COLLAPSE) if hasattr(mmap, "MADV_HUGEPAGE") else ()
# This script removes a folder once its input ends. It tries twice, since a compiler may still be
# writing there.
_REMOVER = 'read -r _; rm -rf -- "$0" || { sleep 2; rm -rf -- "$0"; }'


# Files


def check_name(path: Path) -> None:
    """Raise `OSError` if writing to this path would not make a file of that name."""


def open_to_read(path: Path) -> int:
    """A descriptor for `read_at`. Opening a named pipe does not wait for its writer."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into a buffer, from any thread, and return the number of bytes."""
    return os.preadv(descriptor, [buffer], offset)


def allow_open_files(count: int) -> None:
    """Raise this process's limit on open files to `count`, if it is lower and may be raised."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):  # Opening then names the file that failed.
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder in one step. A file takes the place of any that is there."""
    source.replace(target)


@contextlib.contextmanager
def replacing(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    """A new file that is synced, named `scratch` and then moved to `path` when the block ends."""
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
        move(scratch, path)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(folder)
    finally:
        os.close(folder)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A new file without a name, where Linux allows it, so that a kill leaves nothing behind."""
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


@contextlib.contextmanager
def folder_lock(folder: Path, exclusive: bool) -> Iterator[None]:
    """Hold a lock on a folder against other processes."""
    with contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        # Closing is not enough: a child forked meanwhile shares the lock.
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


@contextlib.contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    """During the block, a shell waits for the end of this process, and then removes the folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # not every container has a shell
            remover = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVER, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **DETACHED,  # so that it outlives a kill of our process group
            )
            stack.callback(stack.enter_context(remover).kill)
        yield


# Processes

register_at_fork = os.register_at_fork


def start_with_pipe(
    command: Sequence[str], log: IO[bytes]
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a detached process, and return it with our end of a pipe to it.

    It gets one more argument, which `inherited_pipe` turns into the other end.
    """
    ours, theirs = map(_above_standard_streams, Pipe())
    with theirs:
        process = subprocess.Popen(
            [*command, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            **DETACHED,
        )
    return process, ours


def _above_standard_streams(end: Connection) -> Connection:
    """The number of a closed standard stream would not do, since others write to or replace it."""
    with end:
        return Connection(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))


def inherited_pipe(argument: str) -> Connection:
    return Connection(int(argument))


def split_command(text: str) -> list[str]:
    """The words of a command that a user has put in a variable, such as CC."""
    return shlex.split(text)


def native_handler(number: int) -> object:
    """A signal's handler in C, for `restore_native_handler`."""
    action = _Action()
    _sigaction(number, None, action)
    return action


def restore_native_handler(number: int, handler: object) -> None:
    _sigaction(number, handler, None)


# Machine code


def load_library(library: bytes, name: str) -> ctypes.CDLL:
    """Load a shared library, for good. On Linux, `name` is what a profiler shows for it."""
    with contextlib.ExitStack() as stack:
        # The loader knows a library by its path, so each needs a new one.
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optgraph-")), "k")
        # A temporary folder may forbid running code.
        descriptor = _file_in_memory(name)
        if descriptor >= 0:
            stack.callback(os.close, descriptor)
            path.symlink_to(f"/proc/self/fd/{descriptor}")
        path.write_bytes(library)
        return ctypes.CDLL(str(path))


def _file_in_memory(name: str) -> int:
    """Make a file that is only in memory, and return its descriptor, or -1 if there are none.

    The Python of conda has no `os.memfd_create`, even on a new Linux.
    """
    create = getattr(_LIBC, "memfd_create", None)
    return int(create(name.encode(), _CLOSE_ON_EXEC)) if create and sys.platform == "linux" else -1


def kernel_link_arguments(object_file: str, output: str) -> list[str]:
    """zig's arguments that link a kernel. Symbols such as `pow` come from whoever loads it."""
    linker = ["cc", "-shared"] if sys.platform == "darwin" else ["ld.lld", "-shared", "-s"]
    return [*linker, "-o", output, object_file]


def torch_library(extension_module: str) -> ctypes.CDLL:
    """The library in which to look up torch's C functions, given the file of `torch._C`."""
    return ctypes.CDLL(extension_module)


# Memory


def can_write(byte: memoryview) -> bool:
    """Whether the page of this byte may be written.

    The system is asked to rewrite it through a pipe, which fails with an error where our own write
    would crash.
    """
    source, sink = os.pipe()
    try:
        os.write(sink, byte)
        os.readv(source, [byte])
    except OSError as error:
        return error.errno != errno.EFAULT
    finally:
        os.close(source)
        os.close(sink)
    return True


def untouched_zeros(size: int) -> mmap.mmap:
    """A read-only mapping, which takes up no memory."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


def advise_huge_pages(address: int, size: int) -> None:
    for advice in _HUGE_PAGE_ADVICE:
        _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def trim_heap() -> None:
    """Return the free memory that glibc keeps between live blocks."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))
