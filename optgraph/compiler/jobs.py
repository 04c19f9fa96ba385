"""What the compiler's process does. Each job imports what it needs: ONNX and TVM take seconds."""

import functools
import importlib
import json
import pickle
import sys
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.plan import Cpu, Kernel, Schedule
from optgraph.format.spec import Spec

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from optgraph.compiler.codegen.planning.function import Bodies


def graph(spec: Spec) -> bytes:
    """The bytes of `step.onnx`: the plain graph, after the passes."""
    from optgraph.compiler.graph.kinds import kinds_of, repeat_for_all
    from optgraph.compiler.graph.rows import with_front
    from optgraph.compiler.graph.step import build_step

    kinds = kinds_of(spec)
    whole = with_front(repeat_for_all(_optimised(build_step(spec, kinds)), spec, kinds))
    return bytes(whole.SerializeToString(deterministic=True))


def sample_graph(sample: Spec) -> bytes:
    """The graph of a few tensors, whose functions serve any number of tensors of their kinds."""
    from optgraph.compiler.graph.kinds import require_any_count
    from optgraph.compiler.graph.step import build_step

    model = _optimised(build_step(sample, for_any_count=True), whole_vectors=True)
    require_any_count(model)
    return bytes(model.SerializeToString(deterministic=True))


def _optimised(plain: "ir.Model", whole_vectors: bool = False) -> "onnx.ModelProto":
    """A plain graph after the passes."""
    import onnx_ir as ir

    from optgraph.compiler.graph.builder import restore_primitives
    from optgraph.compiler.ir import primitives
    from optgraph.language.graphs import functions
    from optgraph.language.linear_algebra import FUNCTIONS
    from optgraph_passes import step_pipeline

    # To the passes, a decomposition is an operator. They would not see into its loops.
    for key in [key for key, function in plain.functions.items() if function.name in FUNCTIONS]:
        del plain.functions[key]
    model = step_pipeline(contract.is_tensor, primitives.NAMES, whole_vectors)(plain).model
    restore_primitives(model)
    proto: onnx.ModelProto = ir.to_proto(model)
    called = functions.called_by(node for function in proto.functions for node in function.node)
    # ONNX's own evaluator needs a function to come before those that call it.
    for name in reversed(called):
        proto.functions.insert(0, functions.definition(name))
    return proto


def plan(graph: bytes, narrow: Collection[str]) -> bytes:
    """The pickled plan of a graph. The tensors in `narrow` get 16-bit products."""
    from optgraph.compiler.codegen.planning.planner import make_plan

    return pickle.dumps(make_plan(_parsed(graph)[0], narrow))


def object_file(graph: bytes, kernel: Kernel, machine: Cpu, schedule: Schedule) -> bytes:
    """One kernel of a graph as an object file for a CPU."""
    _import_tvm()
    from optgraph.compiler.codegen.cpu import schedule as cpu

    return cpu.object_file(cpu.build(_parsed(graph)[1].of(kernel), kernel, machine, schedule))


def cpu_model(triple: str, name: str) -> bytes:
    """A JSON pair: LLVM's CPU models for a target triple, and the features of the one named."""
    _import_tvm()
    from optgraph.compiler.codegen.cpu import schedule as cpu

    known = cpu.models_of(triple)
    return json.dumps([known, cpu.features_of(triple, name) if name in known else []]).encode()


def cuda_source(graph: bytes, kernels: Mapping[str, Kernel]) -> bytes:
    """The CUDA source of these kernels of a graph."""
    _import_tvm()
    from optgraph.compiler.codegen.cuda.source import generate

    return generate(_parsed(graph)[1], kernels).encode()


def load_tvm() -> bytes:
    """Import what building a kernel needs, so that a later job finds it loaded."""
    _import_tvm()
    importlib.import_module("optgraph.compiler.codegen.cpu.schedule")
    return b""


@functools.lru_cache(maxsize=1)
def _parsed(graph: bytes) -> tuple["onnx.ModelProto", "Bodies"]:
    """The model, and the bodies of its functions."""
    import onnx

    from optgraph.compiler.codegen.planning.function import Bodies
    from optgraph.compiler.graph.rows import without_front

    model = without_front(onnx.load_model_from_string(graph))
    return model, Bodies(model)


def _import_tvm() -> None:
    """Import TVM with torch hidden, since TVM would import it and compile an add-on for it."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        importlib.import_module("tvm")
    except (ImportError, OSError) as error:
        raise OptgraphError(f"building kernels needs a working apache-tvm: {error}") from None
    finally:
        if modules["torch"] is None:
            del modules["torch"]
