"""Link an object file into a shared library, with the linker of the `ziglang` package."""

import importlib.util
import subprocess
from pathlib import Path

from optgraph.base.errors import OptgraphError
from optgraph.base.files import temporary_folder
from optgraph.base.system import system


def zig() -> str:
    """The path of the `zig` program, which is a C compiler and a linker."""
    found = importlib.util.find_spec("ziglang")
    if not found or not found.origin:
        raise OptgraphError("building kernels needs a linker: pip install ziglang")
    return str(Path(found.origin).with_name("zig"))


def link(object_file: bytes) -> bytes:
    """The shared library of a kernel's object file."""
    command = [zig(), *system.kernel_link_arguments("kernel.o", "out")]
    try:
        with temporary_folder() as folder:
            (folder / "kernel.o").write_bytes(object_file)
            subprocess.run(
                command,
                cwd=folder,
                check=True,
                capture_output=True,
                text=True,
                errors="replace",
                **system.DETACHED,  # Ctrl-C is for the parent to act on
            )
            return (folder / "out").read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise OptgraphError(f"cannot link a kernel in a temporary folder: {cause}") from None
