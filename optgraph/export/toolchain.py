"""A step's kernels for a target, compiled and linked with a C front."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import optgraph.native
from optgraph.api.build import build_object
from optgraph.api.cache import cache_folder
from optgraph.api.step import CompiledStep
from optgraph.base.errors import OptgraphError, checked
from optgraph.base.files import temporary_folder
from optgraph.base.system import system
from optgraph.compiler.codegen.cpu.linker import zig
from optgraph.export import c_text
from optgraph.export.targets import Target
from optgraph.format.artifact import digest
from optgraph.format.plan import Kernel, Schedule
from optgraph.runtime.arrays.devices import CPU

NATIVE = Path(optgraph.native.__file__).parent
# Half of TVM's objects is debugging information, which --strip-debug would keep in an archive. Its
# float16 functions are for one CPU, and would take the place of the C compiler's in a host's code.
_DROP_UNUSED = "SECTIONS { /DISCARD/ : { *(.debug*) *(.text.tvm.fp16.conv) } }"
_IMPORT_LIBRARY = "imports.lib"


def kernel_objects(
    step: CompiledStep,
    kernels: Sequence[Kernel],
    target: Target,
    prefix: str = "",
    other_graphs: Mapping[str, bytes] | None = None,
) -> tuple[dict[str, bytes], str]:
    """Compile kernels for each of a target's CPUs.

    Returns their object files by name, and the C that lists them and the features of each CPU.
    `other_graphs` has, by a kernel's name, the model with its function if that is not the step's.
    """
    graphs = other_graphs or {}
    objects: dict[str, bytes] = {}
    symbols_of_cpus = []
    for cpu in target.cpus:
        schedule = Schedule() if cpu.triple else step.tuning(CPU).load()
        own = [_with_own_symbol(kernel, prefix + cpu.model) for kernel in kernels]
        for kernel in own:
            graph = graphs.get(kernel.name, step.graph)
            objects[kernel.symbol] = build_object(graph, kernel, cpu, schedule)
        symbols_of_cpus.append([kernel.symbol for kernel in own])
    features = (c_text.string(" ".join(cpu.features)) for cpu in target.cpus)
    problem = f"this CPU lacks instructions that the library needs; it was built for {target}"
    rows = map(c_text.braced, symbols_of_cpus)
    lines = [
        *(f'__attribute__((visibility("hidden"))) Kernel {symbol};' for symbol in objects),
        c_text.defines({"VARIANTS": len(target.cpus), "WRONG_CPU": c_text.string(problem)}),
        c_text.array(f"Kernel *const kernels[][{len(kernels)}]", rows),
        c_text.array("const char *const features[]", features),
    ]
    # The oldest CPU's go first, since a linker keeps the first of the float16 functions that TVM
    # defines in every object. No kernel calls them, but on macOS a host's own code could.
    files = {f"{symbol}.o": data for symbol, data in reversed(objects.items())}
    return files, "\n".join(lines)


def _with_own_symbol(kernel: Kernel, salt: str) -> Kernel:
    """The kernel under another symbol: a program may hold it for several CPUs and libraries."""
    return replace(kernel, digest=digest((kernel.digest + salt).encode())) if salt else kernel


def _zig_cache() -> str:
    """The first of zig's own cache and ours that can be written, or one in the build's folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    usual = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or Path(home, "zig"))
    for folder in (usual, cache_folder() / "zig"):
        with contextlib.suppress(OSError):
            if not str(folder).startswith("~"):  # The user has no home.
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                return str(folder.absolute())
    return "zig-cache"


class BuildFolder:
    """A temporary folder in which to compile. `CC` names the compiler, unless a triple does."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        given = "" if target.is_given else os.environ.get("CC", "")
        users = checked("CC", given, system.split_command)
        self._compiler = users or [zig(), "cc", "-target", target.zig_triple, "-g0"]
        self._is_users_compiler = bool(users)
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), _zig_cache())
        self._environment = os.environ | caches | {"TMPDIR": str(folder)}

    def compile(self, source: str, flags: Iterable[str] = ()) -> str:
        """Compile a C file of the folder, and return the name of its object file."""
        common = ["-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-pthread", "-I."]
        common += ["-isystem", str(NATIVE / "vendor")]
        self._run([*self._compiler, *common, *flags, "-c", source, "-o", f"{source}.o"])
        return f"{source}.o"

    def shared_library(self, name: str, objects: Iterable[str], shown: Sequence[str]) -> bytes:
        """Link a shared library. `shown` are the functions that a program may call."""
        flags = ["-shared", "-pthread"]
        if self._target.system == "darwin":
            flags.append(f"-Wl,-install_name,@rpath/{name}")
        elif self._target.system == "windows":
            (self._folder / "symbols.def").write_text("\n".join(["EXPORTS", *shown]), "ascii")
            flags += ["symbols.def", f"-Wl,--out-implib,{_IMPORT_LIBRARY}"]
        else:
            script = f"{{ global: {'; '.join(shown)}; local: *; }};"
            (self._folder / "symbols").write_text(script, "ascii")
            flags.append(f"-Wl,-soname,{name},--version-script=symbols")
        if not self._is_users_compiler:
            flags.append("-s")
        self._run([*self._compiler, *flags, "-o", name, *objects, "-lm"])
        return (self._folder / name).read_bytes()

    def import_library(self) -> bytes:
        """What a program on Windows links with, to use the last `shared_library`."""
        return (self._folder / _IMPORT_LIBRARY).read_bytes()

    def static_library(self, name: str, objects: Iterable[str]) -> bytes:
        """Make an archive of these objects."""
        if self._target.system != "darwin":
            (self._folder / "script").write_text(_DROP_UNUSED, "ascii")
            self._run([zig(), "ld.lld", "--relocatable", "-T", "script", "-o", "step.o", *objects])
            objects = ["step.o"]
        self._run([zig(), "ar", "rcsD", name, *objects])
        return (self._folder / name).read_bytes()

    def _run(self, command: list[str]) -> None:
        try:
            subprocess.run(
                command,
                cwd=self._folder,
                env=self._environment,
                check=True,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or getattr(error, "strerror", error)
            message = f"the C compiler {command[0]!r} failed for {self._target}: {cause}"
            if self._is_users_compiler:
                message += "\nWithout CC, optgraph uses a compiler of its own"
            raise OptgraphError(message) from None


@contextlib.contextmanager
def build_folder(target: Target, files: Mapping[str, bytes]) -> Iterator[BuildFolder]:
    """A new folder with the runtime's sources, and these files in their place or beside them."""
    sources = {path.name: path.read_bytes() for path in NATIVE.glob("*.[ch]")}
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(temporary_folder())
            for name, data in (sources | dict(files)).items():
                (folder / name).write_bytes(data)
        except OSError as error:
            raise OptgraphError(
                f"cannot build in a temporary folder: {error}; TMPDIR chooses another"
            ) from None
        yield BuildFolder(target, folder)
