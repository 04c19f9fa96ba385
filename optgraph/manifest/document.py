"""A manifest's file or dict as plain containers, and the place of a mistake in them.

A file's scalars stay text, and the schema reads each as the type that its key needs. That is why
a tensor may be named `no` or `010`, and why `1e-3` and `"1e-3"` are the same rate.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from optgraph.base.errors import OptgraphError
from optgraph.format import limits
from optgraph.manifest.containers import TextError
from optgraph.manifest.model_files import not_a_manifest, refuse_model_folder

# The keys and list positions that lead to a value of a manifest.
Location = Sequence[str | int]


@dataclass(frozen=True)
class Document:
    """A manifest's content, and where it came from."""

    content: Any
    path: Path | None = None

    @property
    def folder(self) -> Path:
        """The folder that the manifest's paths are relative to."""
        return self.path.parent if self.path else Path()

    def describe(self, location: Location, problem: str) -> str:
        """`file:line: key.path: problem`, with as much of that as is known."""
        node, line, keys = self.content, None, ""
        for key in location:
            line = getattr(node, "lines", {}).get(key, line)
            if isinstance(key, int):
                keys += f"[{key}]"
            else:
                keys += f".{key}" if key.isidentifier() else f"[{key[:200]!r}]"
            with contextlib.suppress(LookupError, TypeError):
                node = node[key]
        place = f"{self.path}:{line}" if line else str(self.path or "manifest")
        return ": ".join(part for part in (place, keys.lstrip("."), problem) if part)

    def fail(self, location: Location, problem: str) -> NoReturn:
        raise OptgraphError(self.describe(location, problem))


def from_mapping(content: Mapping[Any, Any]) -> Document:
    """A manifest given in Python. Integer keys become names, as they do in a file."""
    budget = limits.MAX_VALUES

    def plain(value: object, depth: int) -> object:
        nonlocal budget
        if not isinstance(value, Mapping | list | tuple):
            return value
        budget -= len(value)
        if depth > limits.MAX_DEPTH or budget < 0:
            problem = limits.TOO_MANY_VALUES if budget < 0 else limits.TOO_DEEP
            raise OptgraphError(f"manifest: {problem}")
        if not isinstance(value, Mapping):
            return [plain(item, depth + 1) for item in value]
        result = {}
        for key, item in value.items():
            if not isinstance(key, str | int) or isinstance(key, bool):
                raise OptgraphError(f"manifest: the key {key!r} is not text")
            if str(key) in result:
                raise OptgraphError(f"manifest: the key {str(key)!r} is given twice")
            result[str(key)] = plain(item, depth + 1)
        return result

    return Document(plain(content, 1))


def from_file(path: Path) -> Document:
    """Read a manifest's file: as JSON if its name ends in .json, and else as YAML."""
    from optgraph.manifest import json_reader, yaml_reader  # A dict needs neither of them.

    if path.name == "step.onnx":
        raise OptgraphError(f"{path}: is a step graph; give its manifest, or the folder it is in")
    if path.name.lower().endswith((".safetensors", ".safetensors.index.json", ".onnx")):
        raise not_a_manifest(path)
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".gguf"):
        raise OptgraphError(
            f"{path}: is not a manifest; `optgraph init` writes one for a model that is saved as "
            ".safetensors or .onnx"
        )
    refuse_model_folder(path)
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptgraphError(f"{path}: cannot read the manifest: {reason}") from None
    if len(data) > limits.MAX_BYTES:
        raise OptgraphError(f"{path}: larger than the limit of 16 MiB for a manifest")
    reader = json_reader if path.suffix.lower() == ".json" else yaml_reader
    try:
        return Document(reader.read(data), path)
    except TextError as error:
        raise OptgraphError(f"{path}:{error.line}: {error.problem}") from None
