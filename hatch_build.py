"""Builds the C runtime in place, with no system compiler. Run it again after editing the C.

A wheel is for this machine, unless OPTGRAPH_BUILD_FOR names one of `WHEELS`. OPTGRAPH_BUILD_PYTHON
is then the folder of a Python for that platform, with NumPy. `make wheels` sets both.
"""

import importlib.util
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path(__file__).parent / "optgraph" / "native"
ZIG = (sys.executable, "-m", "ziglang", "cc")
#: Each wheel's platform tag, with zig's name for that platform.
WHEELS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
_SOURCES = ("python", "python_protocol", "python_replay", "python_watch", "python_collector")
_SOURCES += ("locator", "protocol", "rows", "tasks", "threads", "cpu", "quota")


def build(library: Path, compiler: Sequence[str], headers: Sequence[Path] = ()) -> None:
    """Compile the Python front into `library`, with this compiler and its options.

    `headers` are the folders of Python's and NumPy's headers, by default those that run this.
    """
    ffi = importlib.util.find_spec("tvm_ffi")
    assert ffi and ffi.origin
    headers = [*(headers or _own_headers()), Path(ffi.origin).parent / "include"]
    command = [*compiler, "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
    command += ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    command += ["-DPy_LIMITED_API=0x030b0000", "-DPY_SSIZE_T_CLEAN"]
    command += ["-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION"]  # or NumPy before 2.3 warns
    command += [f"-isystem{folder}" for folder in headers]
    command += [f"{NATIVE / name}.c" for name in _SOURCES]
    # For Windows the linker also writes an import library, which nobody needs.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, library.name)
        subprocess.run([*command, "-lm", "-o", str(output)], check=True)
        library.unlink(missing_ok=True)  # A running process may have the old one mapped.
        library.write_bytes(output.read_bytes())


def _own_headers() -> list[Path]:
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise SystemExit(
            f"building optgraph needs Python's headers, and {python} lacks them; "
            "install them (python3-dev on Debian), or install a wheel of optgraph"
        )
    return [python, Path(numpy.get_include())]


def _headers_in(python: Path) -> list[Path]:
    """The folders of Python's and NumPy's headers, in another platform's installation."""
    patterns = ("include/**/Python.h", "**/numpy/_core/include/numpy")
    found = [next(python.glob(pattern), None) for pattern in patterns]
    if not all(found):
        raise SystemExit(f"OPTGRAPH_BUILD_PYTHON: {python} lacks the headers of Python or NumPy")
    return [path.parent for path in found if path]


def own_tag() -> str:
    tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    # From macOS 11 on, installers accept only a tag whose minor version is 0.
    tag = re.sub(r"^macosx_(?!10_)(\d+)_\d+", r"macosx_\1_0", tag)
    return tag.replace("linux", "manylinux_2_17") if platform.libc_ver()[0] == "glibc" else tag


def build_portable() -> tuple[Path, str]:
    """Build the Python front for any CPU of a platform. Returns it, and the platform's tag."""
    flags = ["-s", "-mcpu=baseline"]
    if tag := os.environ.get("OPTGRAPH_BUILD_FOR"):
        python = Path(os.environ["OPTGRAPH_BUILD_PYTHON"])
        headers = _headers_in(python)
    else:
        tag, python, headers = own_tag(), Path(sys.base_prefix), _own_headers()
        if tag.startswith("manylinux"):
            flags += ["-idirafter", "/usr/include"]  # Debian keeps a part of pyconfig.h there.
    if tag in WHEELS:
        flags += ["-target", WHEELS[tag]]
    elif tag.startswith("manylinux"):
        flags += ["-target", f"{platform.machine()}-linux-gnu.2.17"]
    if tag.startswith("macosx"):
        flags += ["-undefined", "dynamic_lookup"]
    if tag.startswith("win"):
        flags.append(str(python / "libs" / "python3.lib"))
    library = NATIVE / ("runtime.pyd" if tag.startswith("win") else "runtime.abi3.so")
    build(library, [*ZIG, *flags], headers)
    return library, tag


class NativeRuntime(BuildHookInterface):
    """Puts the built runtime into a wheel, and tags that for its platform."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library, tag = build_portable()
        build_data.update(tag=f"cp311-abi3-{tag}", pure_python=False)
        build_data["artifacts"].append(f"optgraph/native/{library.name}")


if __name__ == "__main__":
    build_portable()
