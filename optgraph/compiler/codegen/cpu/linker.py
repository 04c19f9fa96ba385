"""Link an object file into a shared library, with the linker of the `ziglang` package."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from optgraph.base.errors import OptgraphError
from optgraph.base.files import temporary_folder

_SHARED = ("cc", "-shared") if sys.platform == "darwin" else ("ld.lld", "-shared", "-s")


def zig() -> str:
    """The path of the `zig` program, which is a C compiler and a linker."""
    found = importlib.util.find_spec("ziglang")
    if not found or not found.origin:
        raise OptgraphError("building kernels needs a linker: pip install ziglang")
    return str(Path(found.origin).with_name("zig"))


def link(object_file: bytes) -> bytes:
    """The shared library of a kernel's object file.

    Symbols that the object leaves undefined, such as `pow`, come from the process that loads it.
    """
    command = [zig(), *_SHARED, "-o", "out", "kernel.o"]
    try:
        with temporary_folder() as folder:
            (folder / "kernel.o").write_bytes(object_file)
            subprocess.run(
                command,
                cwd=folder,
                check=True,
                capture_output=True,
                text=True,
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )
            return (folder / "out").read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise OptgraphError(f"cannot link a kernel in a temporary folder: {cause}") from None
