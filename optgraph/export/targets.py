"""The machines that `--triple` and `--cpu` name."""

import json
import re
from dataclasses import dataclass

from optgraph.base.errors import OptgraphError, suggestion
from optgraph.compiler import jobs
from optgraph.compiler.process import in_child
from optgraph.format.plan import Cpu
from optgraph.runtime.backends.library import host_cpu

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# Each with zig's name and LLVM's.
_SYSTEMS = {
    "linux": ("linux-gnu.2.17", "unknown-linux-gnu"),
    "musl": ("linux-musl", "unknown-linux-musl"),
    "darwin": ("macos.11.0", "apple-macosx11.0"),
    "windows": ("windows-gnu", "w64-windows-gnu"),
}
_VENDORS = ("unknown", "pc", "apple", "w64")
_SPELLINGS = {"linux-gnu": "linux", "linux-musl": "musl", "macos": "darwin", "macosx": "darwin"}
# A DLL serves a program of either compiler.
_SPELLINGS |= dict.fromkeys(("windows-gnu", "windows-msvc", "mingw32"), "windows")
_SHARED_SUFFIXES = {"linux": ".so", "musl": ".so", "darwin": ".dylib", "windows": ".dll"}
# The best first. Their features are those that native/cpu.c can detect.
_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "f16c", "fma", "bmi", "bmi2", "avx2")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_DETECTABLE = (*_AVX512, "avx512vbmi", "avx512vbmi2")
# LLVM takes these, but lists them under other names.
_APPLE = ("apple-m1", "apple-m2", "apple-m3", "apple-m4")
_LEVELS = {
    "avx512": ("x86-64-v4", _AVX512),
    "avx2": ("x86-64-v3", _AVX2),
    "baseline": ("x86-64", ()),
}


@dataclass(frozen=True)
class Target:
    """The machines that a library is built for."""

    zig_triple: str
    # One of "linux", "musl", "darwin" and "windows".
    system: str
    # Whether the user named a triple.
    is_given: bool
    # A library has kernels for each, and takes the first that its CPU runs.
    cpus: tuple[Cpu, ...]

    @property
    def shared_suffix(self) -> str:
        return _SHARED_SUFFIXES[self.system]

    def __str__(self) -> str:
        return f"{self.cpus[0].platform} ({', '.join(cpu.name for cpu in self.cpus)})"


def find_target(triple: str | None, cpu: str | None) -> Target:
    """Read `--triple` and `--cpu`. Without them it is this system, with every level of its CPUs."""
    here = host_cpu().platform
    architecture, system = _parse(triple or here)
    zig, llvm = (f"{architecture}-{name}" for name in _SYSTEMS[system])
    name = (cpu or "").strip().lower()
    machine = f"{architecture}-{system}"
    levels = _LEVELS if architecture == "x86_64" else {"baseline": ("generic", ("neon",))}
    if name == "native":
        if (architecture, system) != _parse(here):
            raise OptgraphError(f"--cpu native is this machine's, which is not {triple}")
        cpus = [host_cpu()]
    elif not name or name in levels:
        chosen = {name: levels[name]} if name else levels
        cpus = [Cpu(machine, x, features, llvm, model) for x, (model, features) in chosen.items()]
    else:
        known, features = json.loads(in_child(jobs.cpu_model, llvm, name))
        if name not in known and not (architecture == "aarch64" and name in _APPLE):
            raise OptgraphError(
                f"--cpu: {architecture} has no {name!r}{suggestion(name, [*levels, *known])}; give "
                f"{', '.join(levels)}, native or one of LLVM's names"
            )
        if architecture == "x86_64":
            model, used = name, tuple(x for x in _DETECTABLE if x in features)
        else:  # No kernel gains from what later Arm cores add.
            model, used = levels["baseline"]
        cpus = [Cpu(machine, name, used, llvm, model)]
    return Target(zig, system, triple is not None, tuple(cpus))


def _parse(triple: str) -> tuple[str, str]:
    """A triple's architecture and system, from zig's, LLVM's or Rust's spelling."""
    first, *rest = triple.strip().lower().split("-")
    system = "-".join(word for word in rest if word not in _VENDORS)
    system = re.sub(r"^darwin[\d.]+$", "darwin", system)
    system = _SPELLINGS.get(system, system)
    architecture = _ARCHITECTURES.get(first)
    if (
        not architecture
        or system not in _SYSTEMS
        or (architecture, system) == ("aarch64", "windows")
    ):
        raise OptgraphError(
            f"--triple: cannot build for {triple!r}; give x86_64 or aarch64, and then "
            "-linux-gnu, -linux-musl or -macos; or give x86_64-windows-gnu"
        )
    return architecture, system
