"""Builds the C runtime in place, with no system compiler. Run it again after editing the C."""

import importlib.util
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path(__file__).parent / "optgraph" / "native"
LIBRARY = NATIVE / "runtime.abi3.so"
ZIG = (sys.executable, "-m", "ziglang", "cc")
_SOURCES = ("python", "python_protocol", "protocol", "locator", "tasks", "threads", "cpu", "quota")
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def build(library: Path, compiler: Sequence[str]) -> None:
    """Compile the Python front into `library`, with this compiler and its options."""
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise SystemExit(
            f"building optgraph needs Python's headers, and {python} lacks them; "
            "install them (python3-dev on Debian), or install a wheel of optgraph"
        )
    ffi = importlib.util.find_spec("tvm_ffi")
    assert ffi and ffi.origin
    headers = (python, numpy.get_include(), Path(ffi.origin).parent / "include")
    command = [*compiler, "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
    command += ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    command += ["-DPy_LIMITED_API=0x030b0000", "-DPY_SSIZE_T_CLEAN"]
    command += [f"-isystem{folder}" for folder in headers]
    command += [f"{NATIVE / name}.c" for name in _SOURCES]
    subprocess.run([*command, "-lm", "-o", str(library)], check=True)


def build_portable() -> None:
    """Build the Python front for any CPU of this architecture, and for glibc 2.17 or newer."""
    flags = ["-s", "-mcpu=baseline"]
    if _IS_GLIBC:
        flags += ["-target", f"{platform.machine()}-linux-gnu.2.17", "-idirafter", "/usr/include"]
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    build(LIBRARY, [*ZIG, *flags])


class NativeRuntime(BuildHookInterface):
    """Puts the built runtime into a wheel, and tags that for this platform."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_portable()
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        if _IS_GLIBC:
            system = system.replace("linux", "manylinux_2_17")
        build_data.update(tag=f"cp311-abi3-{system}", pure_python=False)
        build_data["artifacts"].append(f"optgraph/native/{LIBRARY.name}")


if __name__ == "__main__":
    build_portable()
