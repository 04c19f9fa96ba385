"""The stages of compiling, each through the cache. The heavy imports wait for a miss."""

import contextlib
import functools
import gc
import json
from collections.abc import Iterator

import onnx

from optgraph.api.cache import cached
from optgraph.base.errors import OptgraphError
from optgraph.base.signals import import_tvm
from optgraph.compiler.codegen.cuda_compiler import find_compiler
from optgraph.compiler.codegen.function import bodies_of
from optgraph.compiler.ir import rounding
from optgraph.format import contract
from optgraph.format.artifact import Kernels
from optgraph.format.folder import spec_as_json
from optgraph.format.plan import Kernel, Plan, Schedule
from optgraph.format.spec import Spec


def build_graph(spec: Spec) -> bytes:
    def make() -> bytes:
        import onnx_ir as ir

        from optgraph.compiler.graph.step import build_step
        from optgraph_passes import step_pipeline

        with _collector_paused():
            model = step_pipeline(contract.is_tensor, rounding.NAMES.values())(
                build_step(spec)
            ).model
            data: bytes = ir.to_proto(model).SerializeToString(deterministic=True)
        return data

    return cached("graph", json.dumps(spec_as_json(spec)), make)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of new objects that all stay alive: collecting would take half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def build_kernels(model: onnx.ModelProto, plan: Plan, schedule: Schedule) -> Kernels:
    require_tvm()
    from optgraph.compiler.codegen import cpu

    bodies, host = bodies_of(model), cpu.host_cpu()

    def source(kernel: Kernel) -> str:
        def make() -> bytes:
            return cpu.build(bodies[kernel.function], kernel, host, schedule).encode()

        loop = (schedule.lanes, schedule.unroll, schedule.prefetch_bytes) * (kernel.kind == "sweep")
        return cached("kernel", repr((kernel.digest, host, loop)), make).decode()

    return Kernels(host, {name: source(kernel) for name, kernel in plan.kernels.items()})


def build_cuda_source(model: onnx.ModelProto, plan: Plan) -> str:
    def make() -> bytes:
        require_tvm()
        from optgraph.compiler.codegen import cuda

        return cuda.generate(bodies_of(model), plan.kernels).encode()

    return cached(
        "cuda", repr([(name, k.digest) for name, k in plan.kernels.items()]), make
    ).decode()


def build_cuda_image(source: str, architecture: str) -> bytes:
    compiler = find_compiler()
    key = repr((compiler.identity, architecture, source))
    return cached("image", key, functools.partial(compiler.compile, source, architecture))


def require_tvm() -> None:
    try:
        import_tvm()
    except (ImportError, OSError) as error:
        raise OptgraphError(f"building kernels needs a working apache-tvm: {error}") from error
