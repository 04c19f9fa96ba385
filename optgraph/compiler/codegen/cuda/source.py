"""A plan's kernels as CUDA source. Each block of threads runs one task."""

import functools
import os
from collections.abc import Mapping
from importlib import resources

import tvm
from tvm import tirx

from optgraph.compiler.codegen.cuda.products import emit_product
from optgraph.compiler.codegen.cuda.sums import emit_fold, emit_rows, emit_total
from optgraph.compiler.codegen.cuda.sweeps import Chunk
from optgraph.compiler.codegen.cuda.threads import Threads
from optgraph.compiler.codegen.lowering.emitter import Expr, Memory
from optgraph.compiler.codegen.lowering.kernel import Schedules, emit_kernel
from optgraph.compiler.codegen.planning.function import Bodies, Body
from optgraph.format.plan import CUDA_THREADS, LIBRARY_PRODUCT, Kernel, Task

_MOST_BLOCKS = 2**31 - 1
# The threads of a block, and the blocks that must share a multiprocessor's 65,536 registers. These
# hold a sweep to 96 registers. With no bound, ptxas would spill some to fit still more blocks.
_SWEEP_BOUNDS, _OTHER_BOUNDS = (320, 2), (CUDA_THREADS, 1)
_NO_DRIVER = "TVM_COMPILE_FORCE_FALLBACK"


def generate(bodies: Bodies, kernels: Mapping[str, Kernel]) -> str:
    """CUDA source with a function for each kernel, which takes the address of its first task."""
    parts = [resources.files(__package__).joinpath("prelude.cu").read_text()]
    for kernel in kernels.values():
        if kernel.kind != LIBRARY_PRODUCT:
            source = _source_of(_function(bodies.of(kernel), kernel))
            # Ours takes the place of TVM's own prelude, which needs the toolkit's headers.
            parts.append(source[source.rindex('extern "C" __global__') :])
    return "\n".join(parts)


def _source_of(function: Expr) -> str:
    # Or, where there is a driver, TVM would compile at once, and with fast math.
    before, os.environ[_NO_DRIVER] = os.environ.get(_NO_DRIVER), "1"
    try:
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
        launchable = function.with_attr({"calling_conv": 2, "target": target})
        module = tvm.IRModule({function.attrs["global_symbol"]: launchable})
        return str(tvm.target.codegen.build_module(module, target).inspect_source("cuda"))
    finally:
        os.environ.pop(_NO_DRIVER)
        os.environ.update({} if before is None else {_NO_DRIVER: before})


def _function(body: Body, kernel: Kernel) -> Expr:
    threads, first = Threads(kernel), tirx.Var("tasks", "int64")
    address = first + tirx.Cast("int64", threads.block_index) * (8 * len(Task))
    task = Memory(threads, address, "int64", "task")
    schedules = Schedules(
        walk=functools.partial(Chunk, threads, task),
        rows=functools.partial(emit_rows, threads, task),
        product=functools.partial(emit_product, thread=threads.thread),
        fold=functools.partial(emit_fold, threads, task),
        total=functools.partial(emit_total, threads, task),
    )
    emit_kernel(threads, body, kernel, task, schedules)
    function = threads.function(kernel.name, first)
    most_threads, least_blocks = _SWEEP_BOUNDS if kernel.kind == "sweep" else _OTHER_BOUNDS
    function = function.with_attr("tirx.launch_bounds_min_blocks_per_sm", least_blocks)
    code = function.body
    for index, extent in (
        (threads.thread_index, most_threads),
        (threads.block_index, _MOST_BLOCKS),
    ):
        axis = tirx.IterVar(None, index, tirx.IterVar.ThreadIndex, index.name)
        code = tirx.AttrStmt(axis, "thread_extent", tirx.const(extent, "int32"), code)
    return function.with_body(code)
