"""The stages of compiling, each through the cache. Only a miss starts the compiler's process."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from optgraph.api.cache import cache_folder, cached
from optgraph.base import extensions
from optgraph.base.cores import available_cores
from optgraph.compiler import jobs
from optgraph.compiler.codegen.cpu.linker import link
from optgraph.compiler.codegen.cuda.compiler import find_compiler
from optgraph.compiler.process import in_child, keep_only_preloaded, start_preloading
from optgraph.format.artifact import Kernels, digest
from optgraph.format.plan import SPARSE_SWEEP, Cpu, Kernel, Plan, Schedule
from optgraph.format.spec import Spec


def build_graph(spec: Spec, for_kernels: bool = False) -> bytes:
    """The bytes of `step.onnx` for a manifest.

    With `for_kernels`, TVM is imported meanwhile, which takes as long as building the graph.
    """
    return _graph_from(jobs.graph, spec, for_kernels)


def build_sample_graph(sample: Spec) -> bytes:
    """The graph of a few tensors, whose kernels serve any number of tensors of their kinds."""
    return _graph_from(jobs.sample_graph, sample, for_kernels=True)


def _graph_from(job: Callable[[Spec], bytes], spec: Spec, for_kernels: bool) -> bytes:
    def make() -> bytes:
        if for_kernels:
            _announce()
            if available_cores() > 1:
                start_preloading(jobs.load_tvm)
        return in_child(job, spec)

    # An extension's source decides the graph too.
    sources = [Path(sys.modules[name].__file__ or "").read_bytes() for name in extensions.modules()]
    return cached("graph", (job.__name__, spec, sources), make)


def build_plan(graph: bytes, narrow: Sequence[str] = ()) -> Plan:
    """The plan of a graph. The products of the tensors in `narrow` go to a library, in 16 bits."""
    key = digest(graph), tuple(narrow)
    plan: Plan = pickle.loads(cached("plan", key, lambda: in_child(jobs.plan, graph, narrow)))
    return plan


def build_object(graph: bytes, kernel: Kernel, cpu: Cpu, schedule: Schedule) -> bytes:
    """One kernel as an object file."""
    key = _kernel_key(kernel, cpu, schedule)
    return cached("object", key, lambda: _with_tvm(jobs.object_file, graph, kernel, cpu, schedule))


def build_library(graph: bytes, kernel: Kernel, cpu: Cpu, schedule: Schedule) -> bytes:
    """One kernel as a shared library."""
    key = _kernel_key(kernel, cpu, schedule)
    return cached("kernel", key, lambda: link(build_object(graph, kernel, cpu, schedule)))


def build_kernels(graph: bytes, plan: Plan, cpu: Cpu, schedule: Schedule) -> Kernels:
    """A shared library for each kernel of the plan."""
    return Kernels(
        cpu, {n: build_library(graph, x, cpu, schedule) for n, x in plan.kernels.items()}
    )


def _with_tvm(job: Callable[..., bytes], *arguments: object) -> bytes:
    _announce()
    keep_only_preloaded()
    return in_child(job, *arguments)


@functools.cache
def _announce() -> None:
    """Tell a terminal, once, why the program is about to be silent for some seconds."""
    # The stream may be missing, closed or a stand-in, and a notice is not worth an error.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty():
            notice = f"optgraph: compiling kernels, which are cached in {str(cache_folder())!r}"
            print(notice, file=sys.stderr, flush=True)


def _kernel_key(kernel: Kernel, cpu: Cpu, schedule: Schedule) -> object:
    """All that decides a kernel's machine code. The graph that it came from does not."""
    loop = schedule.lanes, schedule.unroll, schedule.prefetch_bytes
    return kernel.digest, cpu, loop if kernel.kind in ("sweep", SPARSE_SWEEP) else None


def build_cuda_source(graph: bytes, plan: Plan) -> str:
    key = [(name, kernel.digest) for name, kernel in plan.kernels.items()]
    return cached("cuda", key, lambda: _with_tvm(jobs.cuda_source, graph, plan.kernels)).decode()


def build_cuda_image(source: str, architecture: str) -> bytes:
    """A cubin for an architecture such as "sm_90", or PTX for one such as "compute_90"."""
    compiler = find_compiler()
    key = compiler.identity, architecture, source

    def make() -> bytes:
        _announce()
        return compiler.compile(source, architecture)

    return cached("image", key, make)
