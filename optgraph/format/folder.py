"""A compiled folder: `step.onnx`, the kernels and `program.json`.

A folder is replaced where it stands, since it may hold the user's files or be a working directory.
The new files are first put whole into a hidden folder inside it, and then move out: `step.onnx`
first and `program.json` last. Once the graph has moved, a reader takes the rest from there, so a
writer that is killed at any point leaves the old program or the new. The next writer tidies up.
"""

import contextlib
import functools
import json
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optgraph import __version__
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.files import locked, scratch_beside, scratch_left_beside
from optgraph.base.signals import uninterrupted
from optgraph.base.system import system
from optgraph.format import summing
from optgraph.format.artifact import (
    Artifact,
    CudaKernels,
    Kernels,
    compiler_identity,
    digest,
)
from optgraph.format.plan import Cpu, Plan
from optgraph.format.spec import Spec

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# The format that is written. Format 1 had no packed state, and is read in the same way.
FORMAT = 2
GRAPH = "step.onnx"
INDEX = "program.json"
_CUDA_SOURCE = "kernels.cu"
_INCOMING = ".optgraph-incoming"

_FILE_NAME = re.compile(r"\w+\.\w+")


@functools.cache
def _adapter(kind: type) -> "TypeAdapter[Any]":
    """pydantic's reader and writer of a dataclass."""
    from pydantic import TypeAdapter  # Few training processes touch a folder.

    return TypeAdapter(kind)


def _as_json(value: object) -> object:
    """One of our dataclasses as plain JSON data. None stays None."""
    kind: type = type(value)
    return None if value is None else _adapter(kind).dump_python(value, mode="json")


def read_folder(folder: Path, edited: bool = False) -> Artifact:
    """Read a compiled folder, and check each file against its checksum.

    With `edited`, the graph need not be the one that was compiled.
    """
    with locked(Path(os.path.realpath(folder)).parent, exclusive=False):
        return _read_artifact(folder, edited)


def _read_artifact(folder: Path, edited: bool) -> Artifact:
    index = _read_index(folder, _current_path(folder, INDEX))

    def read(name: str) -> bytes:
        try:
            data = _current_path(folder, name).read_bytes()
        except OSError as error:
            raise _damaged(folder, f"cannot read {name}: {error.strerror}") from None
        if digest(data) != index["files"][name] and not (edited and name == GRAPH):
            raise _damaged(folder, f"{name} is not the file that was compiled")
        return data

    try:
        files = {name: read(name) for name in index["files"]}
        spec = _adapter(Spec).validate_python(index["manifest"])
        if index["compiler"] != compiler_identity():
            return Artifact(spec, files[GRAPH], is_outdated=True)
        plan, kernels = _adapter(Plan).validate_python(index["plan"]), None
        if index["cpu"]:
            more = (x.name for x in summing.all_for(spec, plan) if f"{x.name}.so" in files)
            libraries = {name: files[f"{name}.so"] for name in (*plan.kernels, *more)}
            kernels = Kernels(_adapter(Cpu).validate_python(index["cpu"]), libraries)
        images = {name: files[_image_file(name)] for name in index["cuda"]}
        cuda = CudaKernels(files[_CUDA_SOURCE].decode(), images) if images else None
        cuda_plan = _adapter(Plan).validate_python(index["cuda_plan"]) if cuda else None
        return Artifact(spec, files[GRAPH], plan, kernels, cuda_plan, cuda)
    except (ValueError, LookupError, TypeError):
        raise _damaged(folder, f"{INDEX} lacks what it should hold") from None


def _is_half_moved(folder: Path) -> bool:
    """Whether a writer has moved the new graph out of the hidden folder, but not the index."""
    incoming = folder / _INCOMING
    return os.path.lexists(incoming / INDEX) and not os.path.lexists(incoming / GRAPH)


def _current_path(folder: Path, name: str) -> Path:
    """Where the current version of a file is, which may still be the hidden folder."""
    waiting = folder / _INCOMING / name
    return waiting if _is_half_moved(folder) and waiting.exists() else folder / name


def _read_index(folder: Path, path: Path) -> dict[str, Any]:
    """The checked content of the `program.json` at `path`. Errors name `folder`."""
    try:
        index = json.loads(path.read_bytes())
        version, checksum = index["format"], index.pop("checksum", None)
        if version > FORMAT:
            raise OptgraphError(
                f"{folder}: has format {version}, and this optgraph reads up to {FORMAT}; "
                "upgrade optgraph, or compile the manifest again"
            )
    except OSError as error:
        cause = f"cannot read {INDEX} there" if folder.is_dir() else "it is not a folder"
        raise OptgraphError(
            f"{folder}: not a compiled folder: {cause} ({error.strerror})"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _damaged(folder, f"{INDEX} cannot be parsed") from None
    if checksum != _checksum(index) or not all(map(_FILE_NAME.fullmatch, index.get("files", ()))):
        raise _damaged(folder, f"{INDEX} is not the file that was compiled")
    return dict(index)


def _damaged(folder: Path, cause: str) -> OptgraphError:
    return OptgraphError(f"{folder}: damaged: {cause}; compile the manifest again, with --force")


def _checksum(index: dict[str, Any]) -> str:
    return digest(json.dumps(index, sort_keys=True).encode())


def write_folder(folder: Path, artifact: Artifact, force: bool = False) -> None:
    """Write a compiled folder, whole or not at all.

    Files in it that are not ours are never removed, and are overwritten only with `force`.
    """
    files = _contents(artifact)
    try:
        system.check_name(folder)
        folder = Path(os.path.realpath(folder))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.parent, exclusive=True):
            _write_files(folder, files, force)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptgraphError(f"{folder}: cannot write the folder: {reason}") from None


def _write_files(folder: Path, files: dict[str, bytes], force: bool) -> None:
    _finish_or_undo(folder)
    exists = folder.exists()
    if exists:
        _refuse_overwriting(folder, set(files), force)
    scratch = scratch_beside(folder / INDEX if exists else folder)
    try:
        scratch.mkdir()
        for name, data in files.items():
            (scratch / name).write_bytes(data)
        if exists:
            system.move(scratch, folder / _INCOMING)
            system.move(folder / _INCOMING / GRAPH, folder / GRAPH)
        else:
            system.move(scratch, folder)
    finally:
        with uninterrupted():
            _finish_or_undo(folder)


def _refuse_overwriting(folder: Path, names: set[str], force: bool) -> None:
    taken = sorted(names & {path.name for path in folder.iterdir()})
    if folders := [name for name in taken if (folder / name).is_dir()]:
        raise OptgraphError(
            f"{folder}: has a folder named {listing(folders)}; move it, or choose another folder"
        )
    ours = _own_files(folder)
    foreign = [name for name in taken if name not in ours]
    if foreign and not force:
        raise OptgraphError(
            f"{folder}: would overwrite {listing(foreign)}, which optgraph did not make or "
            "which changed since; choose another folder, or force it (--force)"
        )


def _finish_or_undo(folder: Path) -> None:
    """Finish a write whose graph has moved, undo any other, and leave no scratch files."""
    if _is_half_moved(folder):
        _move_the_rest(folder)
    # It is renamed first, since with its graph removed and its index left it would look half moved.
    with contextlib.suppress(FileNotFoundError):
        system.move(folder / _INCOMING, scratch_beside(folder / INDEX))
    for scratch in (*scratch_left_beside(folder / INDEX), *scratch_left_beside(folder)):
        shutil.rmtree(scratch, ignore_errors=True)


def _move_the_rest(folder: Path) -> None:
    """Move the new files into place, and remove the old ones that have no successor.

    The old index is replaced last, since it says which files are ours to remove.
    """
    incoming = folder / _INCOMING
    names = _listed_files(incoming).keys()
    for name in _listed_files(folder).keys() - names:
        (folder / name).unlink(missing_ok=True)
    for name in (*names, INDEX):
        with contextlib.suppress(FileNotFoundError):
            system.move(incoming / name, folder / name)


def _listed_files(folder: Path) -> dict[str, str]:
    """The checksums that a folder's index lists, by file. Empty if it cannot be read."""
    try:
        return dict(_read_index(folder, folder / INDEX)["files"])
    except (OptgraphError, KeyError):
        return {}


def _own_files(folder: Path) -> set[str]:
    """The files that an earlier compile made. A graph that was edited since is the user's."""
    listed, graph = _listed_files(folder), folder / GRAPH
    if GRAPH not in listed:
        return set()
    edited = graph.exists() and digest(graph.read_bytes()) != listed[GRAPH]
    return {INDEX, *listed} - ({GRAPH} if edited else set())


def _image_file(architecture: str) -> str:
    return f"{architecture}.{'cubin' if architecture.startswith('sm') else 'ptx'}"


def _contents(artifact: Artifact) -> dict[str, bytes]:
    """The bytes of each file of an artifact's folder, by name."""
    kernels = artifact.kernels
    files = {GRAPH: artifact.graph}
    if kernels:
        files |= {f"{name}.so": library for name, library in kernels.libraries.items()}
    if artifact.cuda:
        files[_CUDA_SOURCE] = artifact.cuda.source.encode()
        files |= {_image_file(name): image for name, image in artifact.cuda.images.items()}
    index = {
        "format": FORMAT,
        "optgraph": __version__,
        "compiler": compiler_identity(),
        "files": {name: digest(data) for name, data in files.items()},
        "cpu": _as_json(kernels.cpu if kernels else None),
        "cuda": list(artifact.cuda.images if artifact.cuda else ()),
        "manifest": _as_json(artifact.spec),
        "plan": _as_json(artifact.plan),
        "cuda_plan": _as_json(artifact.cuda_plan if artifact.cuda else None),
    }
    index["checksum"] = _checksum(index)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in index.items())
    return files | {INDEX: ("{\n" + ",\n".join(lines) + "\n}\n").encode()}
