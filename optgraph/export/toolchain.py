"""A step's kernels for a target, compiled and linked with a C front."""

import contextlib
import os
import shlex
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
from optgraph.compiler.codegen.cpu.linker import zig
from optgraph.export import c_text
from optgraph.export.targets import Target
from optgraph.format.artifact import digest
from optgraph.format.plan import Kernel, Schedule
from optgraph.runtime.arrays.devices import CPU

NATIVE = Path(optgraph.native.__file__).parent


def kernel_objects(
    step: CompiledStep, kernels: Sequence[Kernel], target: Target, prefix: str = ""
) -> tuple[dict[str, bytes], str]:
    """Their object files, and the C that lists them and the features of each CPU."""
    objects, rows = dict[str, bytes](), []
    for cpu in target.cpus:
        schedule = Schedule() if cpu.triple else step.tuning(CPU).load()
        # One program may hold a kernel for several CPUs, and in several libraries.
        salt = prefix + cpu.model
        own = [
            replace(x, digest=digest((x.digest + salt).encode())) if salt else x for x in kernels
        ]
        objects |= {
            x.symbol: _with_own_helpers(build_object(step.graph, x, cpu, schedule), salt)
            for x in own
        }
        rows.append([x.symbol for x in own])
    features = (c_text.string(" ".join(cpu.features)) for cpu in target.cpus)
    problem = f"this CPU lacks instructions that the library needs; it was built for {target}"
    lines = [
        *(f'__attribute__((visibility("hidden"))) Kernel {symbol};' for symbol in objects),
        c_text.defines({"VARIANTS": len(rows), "WRONG_CPU": c_text.string(problem)}),
        c_text.array(f"Kernel *const kernels[][{len(kernels)}]", map(c_text.braced, rows)),
        c_text.array("const char *const features[]", features),
    ]
    return {f"{symbol}.o": data for symbol, data in objects.items()}, "\n".join(lines)


def _with_own_helpers(object_file: bytes, salt: str) -> bytes:
    """Renames, in place, the float16 conversions that TVM defines in every object for its CPU.

    A linker keeps only one of each name, and would give it to older CPUs and to the host's code.
    """
    for name in (b"__extendhfsf2", b"__truncsfhf2"):
        own = f"__h{digest(name + salt.encode())}".encode()[: len(name)]
        object_file = object_file.replace(name + b"\0", own + b"\0")
    return object_file


def _zig_cache() -> str:
    """The first of zig's own cache and ours that can be written, or one in the build's folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    usual = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or Path(home, "zig"))
    for folder in (usual, cache_folder() / "zig"):
        with contextlib.suppress(OSError):
            if not str(folder).startswith("~"):  # the user has no home
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                return str(folder.absolute())
    return "zig-cache"


class Workshop:
    """A temporary folder in which to compile. `CC` names the compiler, unless a triple does."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target, self._folder = target, folder
        own = [] if target.is_given else checked("CC", os.environ.get("CC", ""), shlex.split)
        self._compiler = own or [zig(), "cc", "-target", target.zig_triple, "-g0"]
        self._is_users = bool(own)
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), _zig_cache())
        self._environment = os.environ | caches | {"TMPDIR": str(folder)}

    def compile(self, source: str, flags: Iterable[str] = ()) -> str:
        """Returns the name of the object file."""
        common = ["-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-pthread", "-I."]
        self._run([*self._compiler, *common, *flags, "-c", source, "-o", f"{source}.o"])
        return f"{source}.o"

    def shared_library(self, name: str, objects: Iterable[str], shown: str) -> bytes:
        """`shown` is a pattern of the symbols that a program may use."""
        naming = f"-install_name,@rpath/{name}"
        if not self._target.is_apple:
            (self._folder / "symbols").write_text(f"{{ global: {shown}; local: *; }};")
            naming = f"-soname,{name},--version-script=symbols"
        flags = ["-shared", *["-s"] * (not self._is_users), f"-Wl,{naming}", "-pthread"]
        self._run([*self._compiler, *flags, "-o", name, *objects, "-lm"])
        return (self._folder / name).read_bytes()

    def static_library(self, name: str, objects: Iterable[str]) -> bytes:
        if not self._target.is_apple:
            # Half of TVM's objects is debugging information, which --strip-debug would keep here.
            (self._folder / "script").write_text("SECTIONS { /DISCARD/ : { *(.debug*) } }")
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
            )
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or getattr(error, "strerror", error)
            remedy = "\nWithout CC, optgraph uses a compiler of its own" * self._is_users
            raise OptgraphError(
                f"the C compiler {command[0]!r} failed for {self._target}: {cause}{remedy}"
            ) from None


@contextlib.contextmanager
def workshop(target: Target, files: Mapping[str, bytes]) -> Iterator[Workshop]:
    """It holds the runtime's sources, and these files in their place or beside them."""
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
        yield Workshop(target, folder)
