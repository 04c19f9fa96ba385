"""Generate the CUDA source of a plan's kernels. Each block of threads runs one task."""

import functools
import os
from collections.abc import Mapping, Sequence
from importlib import resources

import tvm
import tvm_ffi
from tvm import tirx

from optgraph.compiler.codegen.cuda.products import emit_product
from optgraph.compiler.codegen.cuda.sums import emit_fold, emit_rows, emit_total
from optgraph.compiler.codegen.cuda.sweeps import Chunk
from optgraph.compiler.codegen.cuda.threads import Threads
from optgraph.compiler.codegen.emitter import Memory, PrimFunc
from optgraph.compiler.codegen.lowering.kernel import Schedules, emit_kernel
from optgraph.compiler.codegen.planning.function import Bodies, Body
from optgraph.format.plan import CUDA_THREADS, LIBRARY_PRODUCT, Kernel, Task

_MOST_BLOCKS = 2**31 - 1
# The threads of a block, and the blocks that must share a multiprocessor's 65,536 registers. These
# hold a sweep to 96 registers. With no bound, ptxas would spill some to fit still more blocks.
_SWEEP_BOUNDS, _OTHER_BOUNDS = (320, 2), (CUDA_THREADS, 1)
# TVM calls the function that is registered under this name for the top of a CUDA file.
_HEADER_HOOK = "tirx.intrinsics.cuda.header_generator"


def generate(bodies: Bodies, kernels: Mapping[str, Kernel]) -> str:
    """CUDA source with a function for each kernel, which takes the address of its first task.

    Call it only in the compiler's own process, since it changes two of TVM's global settings.
    """
    # TVM's own header needs the CUDA toolkit's, which NVRTC does not come with.
    tvm_ffi.register_global_func(_HEADER_HOOK, _header, override=True)
    # Without this, TVM compiles the source at once if it finds a driver, and with fast math.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"

    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    attributes = {"calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH, "target": target}
    functions = {
        kernel.name: _function(bodies.of(kernel), kernel).with_attr(attributes)
        for kernel in kernels.values()
        if kernel.kind != LIBRARY_PRODUCT
    }
    module = tvm.target.codegen.build_module(tvm.IRModule(functions), target)
    return str(module.inspect_source("cuda"))


def _header(features: Sequence[str]) -> str:
    """Our prelude. It serves all kernels, whichever `features` TVM has seen them use."""
    return resources.files(__package__).joinpath("prelude.cu").read_text("utf-8")


def _function(body: Body, kernel: Kernel) -> PrimFunc:
    """The TVM function of one kernel, with its launch bounds."""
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
