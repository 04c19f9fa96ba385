"""`compile` and `load`."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optgraph.api.build import build_graph
from optgraph.api.earlier_releases import upgraded_spec
from optgraph.api.program import Program, compiled_step
from optgraph.base.errors import OptgraphError, brief
from optgraph.base.files import as_path
from optgraph.format.artifact import Artifact
from optgraph.format.folder import read_folder
from optgraph.format.spec import Spec

if TYPE_CHECKING:
    from optgraph.manifest.resolve import ManifestSource

TARGETS = ("cpu", "cuda", "onnx")
_USUAL_ARCHITECTURES = ("sm_80", "sm_90")


def compile(
    manifest: "ManifestSource", *, target: str = "cpu", arch: str | Sequence[str] | None = None
) -> Program:
    """Compile a manifest into a `Program`. The work is cached on disk by content.

    Args:
        manifest: The path of a YAML or JSON file, or a dict with the same content.
        target: "cpu" builds kernels for this machine, and "cuda" for GPUs. "onnx" stops after the
            graph, and kernels are then built if `bind` needs them.
        arch: With the target "cuda", the GPUs to build for. By default, sm_80 and sm_90.
    """
    from optgraph.manifest.resolve import read_manifest  # A drop-in optimizer does not need it.

    if not isinstance(target, str) or target not in TARGETS:
        raise OptgraphError(f"target: expected one of {', '.join(TARGETS)}, got {brief(target)}")
    if arch is not None and target != "cuda":
        raise OptgraphError("arch goes with the target cuda")
    capabilities = _capabilities(_USUAL_ARCHITECTURES if arch is None else arch)
    program = compile_spec(read_manifest(manifest), for_kernels=target != "onnx")
    if target == "cuda":
        compiled_step(program).build_for_cuda(capabilities)
    if target == "cpu":
        compiled_step(program).kernels()
    return program


def _capabilities(arch: str | Sequence[str]) -> list[int]:
    """The compute capabilities that architectures name: "sm_80,sm_90" gives [80, 90]."""
    names = arch if isinstance(arch, list | tuple) else str(arch).split(",")
    found = [re.fullmatch(r"(?:sm_)?([1-9][0-9]{1,2})", str(name).strip()) for name in names]
    if not names or not all(found):
        raise OptgraphError(f"arch: expected names such as sm_80,sm_90, got {brief(arch)}")
    return sorted({int(match[1]) for match in found if match})


def compile_spec(spec: Spec, for_kernels: bool = False) -> Program:
    """The program of a resolved manifest. `for_kernels` says that they will be needed soon."""
    return Program(Artifact(spec, build_graph(spec, for_kernels)))


def load(folder: str | os.PathLike[str]) -> Program:
    """Open a compiled folder. It holds machine code, so load only folders that you trust.

    Kernels from another CPU are rebuilt from its `step.onnx`. What another version of optgraph
    compiled is compiled again from the folder's manifest. The folder itself stays as it is.

    Args:
        folder: What `Program.save` or `optgraph compile` wrote.
    """
    artifact = read_folder(as_path(folder))
    if artifact.is_outdated:
        # The stored graph would keep faults that have been fixed since.
        return compile_spec(upgraded_spec(artifact.spec))
    return Program(artifact)
