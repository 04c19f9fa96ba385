"""Compile CUDA source to machine code, with NVRTC or nvcc. This needs no GPU."""

import functools
import importlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

from optgraph.base.cuda_extra import install_advice
from optgraph.base.errors import OptgraphError

# These keep each operator one IEEE operation, as on the CPU.
_FLAGS = ("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false", "--std=c++17", "-w")


class Compiler(Protocol):
    @property
    def identity(self) -> str:
        """Text that changes with the compiler's version, for the cache's keys."""

    def compile(self, source: str, architecture: str) -> bytes:
        """A cubin for `sm_90`, or PTX for `compute_90`."""


def find_compiler() -> Compiler:
    """The nvcc that `OPTGRAPH_NVCC` names, or else NVRTC, or else the nvcc on the PATH.

    That one comes last because it may be too old.
    """
    if named := os.environ.get("OPTGRAPH_NVCC"):
        if not (path := shutil.which(named)):
            raise OptgraphError(f"OPTGRAPH_NVCC is {named!r}, which is no program")
        return Nvcc(path)
    try:
        return Nvrtc()
    except OptgraphError:
        if path := shutil.which("nvcc"):
            return Nvcc(path)
        raise


def _refusal(compiler: str, architecture: str, log: str) -> OptgraphError:
    """The error for a failed compile, with a remedy if the GPU is too old for CUDA 13."""
    cause = log.strip()[:2000]
    capability = int(architecture.rpartition("_")[2])
    if 50 <= capability < 75 and "arch" in log:
        cause += f"\nCUDA 13 starts at sm_75, so this GPU needs {install_advice('cuda12')}"
    return OptgraphError(f"{compiler} cannot compile for {architecture}: {cause}")


class Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path

    @functools.cached_property
    def identity(self) -> str:
        return self._run(["--version"]).stdout

    def compile(self, source: str, architecture: str) -> bytes:
        form = "--ptx" if architecture.startswith("compute") else "--cubin"
        with tempfile.TemporaryDirectory(prefix="optgraph-") as folder:
            Path(folder, "kernels.cu").write_text(source, "utf-8")
            arguments = [form, f"-arch={architecture}", *_FLAGS, "-o", "out", "kernels.cu"]
            result = self._run(arguments, folder)
            if result.returncode:
                raise _refusal("nvcc", architecture, result.stderr + result.stdout)
            return Path(folder, "out").read_bytes()

    def _run(
        self, arguments: list[str], folder: str | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Its output need not be in the locale's encoding: MSVC writes in the console's."""
        command = [self._path, *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


class Nvrtc:
    def __init__(self) -> None:
        try:
            self._api = importlib.import_module("cuda.bindings.nvrtc")
            self.identity = f"nvrtc {self._api.nvrtcVersion()[1:]}"
        except (ImportError, RuntimeError):
            raise OptgraphError(
                f"compiling for CUDA needs nvcc on the PATH, or {install_advice()}"
            ) from None

    def compile(self, source: str, architecture: str) -> bytes:
        api, flags = self._api, [flag.encode() for flag in (f"-arch={architecture}", *_FLAGS)]
        _, program = api.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

        def fetch(kind: str) -> bytes:
            buffer = bytearray(getattr(api, f"nvrtcGet{kind}Size")(program)[1])
            getattr(api, f"nvrtcGet{kind}")(program, buffer)
            return bytes(buffer)

        try:
            if api.nvrtcCompileProgram(program, len(flags), flags)[0]:
                raise _refusal("NVRTC", architecture, fetch("ProgramLog").rstrip(b"\0").decode())
            return fetch("PTX").rstrip(b"\0") if "compute" in architecture else fetch("CUBIN")
        finally:
            api.nvrtcDestroyProgram(program)
