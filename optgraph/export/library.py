"""`optgraph export`: a header, two libraries, and the files by which build systems find them."""

import contextlib
import re
from pathlib import Path

from optgraph import __version__
from optgraph.api.step import CompiledStep
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.files import make_folder, writing
from optgraph.base.signals import uninterrupted
from optgraph.export import c_text
from optgraph.export.tables import StepTables
from optgraph.export.targets import Target
from optgraph.export.toolchain import NATIVE, build_folder, kernel_objects
from optgraph.format.spec import Parameter
from optgraph.runtime.backends.library_stages import require_none

# The header of an earlier export has this, and so its files may be replaced.
_MARK = "made by `optgraph export`"
# These prefixes would hide a system's library or header, or meet a name in native/library.c.
_SYSTEM_NAMES = ("c", "m", "dl", "rt", "math", "pthread", "stddef", "stdint", "stdio", "stdlib")
_TAKEN = (*_SYSTEM_NAMES, "check", "protocol")
_PKG_CONFIG = """\
Name: {prefix}
Description: One model's optimizer step, {mark}
Version: {version}
Cflags: -I${{pcfiledir}}
Libs: -L${{pcfiledir}} -l{prefix}
Libs.private: -lm -pthread
"""
_CMAKE = """\
# find_package({prefix}) gives {prefix}::static and {prefix}::shared; {mark}.
if(NOT TARGET {prefix}::static)
  find_package(Threads REQUIRED)
  add_library({prefix}::static STATIC IMPORTED)
  set_target_properties({prefix}::static PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{prefix}.a"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}"
    INTERFACE_LINK_LIBRARIES "m;Threads::Threads")
  add_library({prefix}::shared SHARED IMPORTED)
  set_target_properties({prefix}::shared PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{prefix}{suffix}"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
endif()
"""
# An archive of MinGW's would suit few programs on Windows, and a DLL suits them all.
_CMAKE_FOR_WINDOWS = """\
# find_package({prefix}) gives {prefix}::shared; {mark}.
if(NOT TARGET {prefix}::shared)
  add_library({prefix}::shared SHARED IMPORTED)
  set_target_properties({prefix}::shared PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/{prefix}.dll"
    IMPORTED_IMPLIB "${{CMAKE_CURRENT_LIST_DIR}}/{prefix}.lib"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
endif()
"""


def export(step: CompiledStep, folder: Path, target: Target, prefix: str, force: bool) -> list[str]:
    """Write a step's C library into a folder, and return the names of the files.

    `prefix` starts the names of the files and symbols. With `force`, files that no earlier export
    made are replaced too.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise OptgraphError(
            f"--prefix: expected a C name that starts with a letter, got {prefix!r}"
        )
    if prefix in _TAKEN:
        raise OptgraphError(f"--prefix: the C library or ours has names that start with {prefix!r}")
    header, is_windows = f"{prefix}.h", target.system == "windows"
    # The second is a static library, or on Windows the DLL's import library.
    if is_windows:
        shared, archive, cmake = f"{prefix}.dll", f"{prefix}.lib", _CMAKE_FOR_WINDOWS
    else:
        shared, archive, cmake = f"lib{prefix}{target.shared_suffix}", f"lib{prefix}.a", _CMAKE
    words = {
        "prefix": prefix,
        "mark": _MARK,
        "version": __version__,
        "suffix": target.shared_suffix,
    }
    files = {f"{prefix}.pc": _PKG_CONFIG, f"{prefix}Config.cmake": cmake}
    if not force:
        _refuse_overwriting(folder, header, [header, archive, shared, *files])

    require_none(step.plan().routines, "an exported library")
    tables = StepTables(step.spec, step.plan())
    objects, kernels = kernel_objects(step, tables.kernels, target, prefix, tables.other_graphs)
    # library.c is compiled with its own names, which macros turn into those with the prefix.
    own_header = _header(tables, "optgraph")
    sources = {
        "optgraph.h": own_header.encode(),
        "step.h": f"{kernels}\n{tables.text()}\n".encode(),
    }
    functions = re.findall(r"^\w.*?\boptgraph_(\w+)\(", own_header, re.M)
    renames = [f"-Doptgraph_{function}={prefix}_{function}" for function in functions]
    with build_folder(target, sources | objects) as build:
        names = [build.compile("library.c", renames), *objects]
        library = build.shared_library(shared, names, [f"{prefix}_{x}" for x in functions])
        made = {
            archive: build.import_library() if is_windows else build.static_library(archive, names),
            shared: library,
        }
    texts = {header: _header(tables, prefix)} | {n: x.format(**words) for n, x in files.items()}
    made = {name: text.encode() for name, text in texts.items()} | made
    make_folder(folder)
    # A header must not meet another step's library. So all files are written before any moves into
    # place, and the shared library moves first, since Windows refuses that while a program uses it.
    with uninterrupted(), contextlib.ExitStack() as moves:
        for name, data in made.items():
            file = moves.enter_context(writing(folder / name))
            file.write(data)
            file.flush()
    return list(made)


def _refuse_overwriting(folder: Path, header: str, names: list[str]) -> None:
    """Raise if the folder has any of these files, unless its header is from an earlier export."""
    present = [name for name in names if (folder / name).exists()]
    is_ours = (folder / header).is_file() and _MARK.encode() in (folder / header).read_bytes()
    if present and not is_ours:
        raise OptgraphError(
            f"{folder}: already has {listing(present)}; choose another, or use --force"
        )


def _header(tables: StepTables, prefix: str) -> str:
    """The template optgraph.h with this prefix, and with its @NAME@ fields filled in."""
    text = (NATIVE / "optgraph.h").read_text("utf-8")
    prefixes = {"optgraph_": f"{prefix}_", "OPTGRAPH_": f"{prefix.upper()}_"}
    text = re.sub("|".join(prefixes), lambda match: prefixes[match[0]], text)
    fields = {
        "PARAMETERS": sum(isinstance(x, Parameter) for x in tables.tensors),
        "ALL": len(tables.tensors),
        "BUFFERS": len(tables.buffers),
        "TENSORS": _tensor_list(tables),
    }
    return re.sub(r"@(\w+)@", lambda match: str(fields[match[1]]), text)


def _tensor_list(tables: StepTables) -> str:
    """The lines of the header's comment that describe each tensor."""
    rows = [" * Index, name, dtype and shape of each tensor:"]
    for index, x in enumerate(tables.tensors):
        row = f" * {index:5}  {c_text.string(x.name)}  {x.dtype} {list(x.shape)}"
        if not isinstance(x, Parameter):
            row += ", a running state"
        elif x.grad_dtype not in (None, x.dtype):
            row += f", with a {x.grad_dtype} gradient"
        if isinstance(x, Parameter) and x.is_sparse:
            row += ", sparse"
        rows.append(row)
        ties = (name for name, owner in tables.ties.items() if owner == x.name)
        rows += [f" *        {c_text.string(name)}  is tied to it" for name in ties]
    return "\n".join(rows)
