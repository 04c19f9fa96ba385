"""What compiling makes, and a compiled folder holds."""

import functools
import hashlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from optgraph.format.plan import Cpu, Plan
from optgraph.format.spec import Spec


@dataclass(frozen=True)
class Kernels:
    """The CPU kernels of a step, and the CPU that they were built for."""

    cpu: Cpu
    # A shared library for each kernel, by its name in the plan; in a folder, also for those of
    # `summing`, which are otherwise built when they are first needed.
    libraries: dict[str, bytes]


@dataclass(frozen=True)
class CudaKernels:
    """The source of a step's GPU kernels, and its compiled forms."""

    source: str
    # A cubin for each architecture such as "sm_90", and PTX for one such as "compute_90".
    images: dict[str, bytes]


@dataclass(frozen=True)
class Artifact:
    """A compiled step: its manifest, the bytes of `step.onnx`, and what was built from them."""

    spec: Spec
    graph: bytes
    # These follow from the graph, and are made again when they are missing or do not fit.
    plan: Plan | None = None
    kernels: Kernels | None = None
    # A GPU's plan may leave products to a library.
    cuda_plan: Plan | None = None
    cuda: CudaKernels | None = None
    # Whether another version of optgraph made the graph.
    is_outdated: bool = False


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def compiler_identity() -> str:
    """A hash of optgraph's own source. Any edit changes it, so stale kernels are never run."""
    parts: list[bytes] = []
    for package in ("optgraph", "optgraph_passes"):
        found = importlib.util.find_spec(package)
        assert found and found.origin
        files = Path(found.origin).parent.rglob("*")
        parts += [
            path.read_bytes() for path in sorted(files) if path.suffix in (".py", ".h", ".cu")
        ]
    return digest(b"\0".join(parts))
