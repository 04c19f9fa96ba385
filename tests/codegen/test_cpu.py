import platform
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tvm

from optgraph import OptgraphError
from optgraph.api.build import build_kernels
from optgraph.api.program import Program, compiled_step
from optgraph.compiler.codegen.cpu import schedule as cpu
from optgraph.compiler.codegen.planning.function import Bodies
from optgraph.format.artifact import Artifact
from optgraph.format.plan import Schedule
from optgraph.runtime.backends.library import host_cpu
from tests.support import PACKED, ROOT, assert_identical, compiled, contents, random_params, train

MANIFEST = {
    "parameters": {
        "a": [1003],
        "b": {"shape": [1003], "dtype": "float16"},
        "c": {"shape": [1003], "dtype": "bfloat16"},
    },
    "optimizer": {"kind": "adamw"},
    "clip": {"norm": 1},
    "ema": {},
}
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instructions")


def result_of(program):
    state = program.bind(random_params(program))
    train(program, state, range(4))
    return contents(state)


def rebuilt(program, machine, schedule):
    step = compiled_step(program)
    kernels = build_kernels(step.graph, step.plan(), machine, schedule)
    return Program(replace(step.artifact, kernels=kernels))


def sweep_module(machine, program=None):
    program = program or compiled(MANIFEST)
    plan = compiled_step(program).plan()
    kernel = plan.kernels[plan.sweeps[0].kernel]
    return cpu.build(Bodies(program.model).of(kernel), kernel, machine, Schedule())


def test_a_schedule_never_changes_a_result():
    program = compiled(MANIFEST)
    other = rebuilt(program, host_cpu(), Schedule(lanes=4, prefetch_bytes=0))
    assert_identical(result_of(other), result_of(program))


@x86
@pytest.mark.parametrize(("lanes", "features"), [(None, ()), (8, ("sse4.1", "avx", "avx2"))])
@pytest.mark.slow
def test_packed_state_has_the_same_bits_with_any_instructions(lanes, features):
    # With float32 gradients a sweep has no twins. Other tests read 16-bit ones on such a CPU.
    program = compiled(PACKED | {"precision": PACKED["precision"] | {"grads": "float32"}})
    machine = replace(host_cpu(), features=tuple(x for x in host_cpu().features if x in features))
    other = rebuilt(program, machine, Schedule(lanes=lanes))
    assert_identical(result_of(other), result_of(program))


@x86
def test_the_oldest_x86_gives_the_same_bits():
    program = compiled(MANIFEST)
    oldest = replace(host_cpu(), features=())
    other = rebuilt(program, oldest, Schedule())
    assert_identical(result_of(other), result_of(program))
    assert compiled_step(other).kernels().cpu == oldest


@x86
@pytest.mark.parametrize(
    "optimizer",
    [{"kind": "adamw", "eps": 1}, {"kind": "sgd", "momentum": 0.9}],
    ids=["adamw", "sgd"],
)
def test_a_subnormal_update_has_the_same_bits_through_float64(optimizer):
    program = compiled({"parameters": {"p": [1003]}, "optimizer": optimizer})
    # Rising, so that some vectors hold tiny updates only, some none, and some both.
    gradient = np.geomspace(1e-44, 1e-25, 1003).astype("f") * np.resize(np.int8([1, -1]), 1003)
    gradient[5::97], gradient[6::97], gradient[7::97] = 0, -0.0, 1
    results = []
    for model, is_widened in (("haswell", True), ("znver2", False)):
        machine = replace(host_cpu(), model=model, features=())
        assembly = sweep_module(machine, program).inspect_source("asm")
        assert ("cvtpd2ps" in assembly) == is_widened
        state = rebuilt(program, machine, Schedule()).bind({"p": (p := np.zeros(1003, "f"))})
        for _ in range(3):
            state.step({"p": gradient})
        assert ((p != 0) & (abs(p) < np.finfo("f").smallest_normal)).sum() > 50
        results.append(contents(state))
    assert_identical(*results)


@x86
def test_the_sweep_is_vectorised_and_assumes_no_alignment():
    module = sweep_module(host_cpu())
    source, assembly = module.inspect_source("ll"), module.inspect_source("asm")
    alignments = set(re.findall(r"(?:load|store) <(?:16|32) x float>.*?align (\d+)", source))
    assert alignments and alignments <= {"1", "4"}
    assert "sqrtps" in assembly and "prefetch" in assembly
    assert not re.search("fmadd|fnmadd|rsqrt|rcpps", assembly)


@x86
def test_the_runtime_and_llvm_agree_on_this_cpu():
    known = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    listed = re.findall(r'{"([\w.]+)", ', (ROOT / "optgraph/native/cpu.c").read_text())
    assert list(host_cpu().features) == [name for name in listed if known[name]] != []


@x86
@pytest.mark.parametrize(
    ("features", "registers"),
    [((), "x"), (("avx", "avx2"), "xy"), (("avx2", "avx512f", "avx512bw", "avx512vl"), "xyz")],
)
def test_a_kernel_uses_the_features_that_it_records_and_no_others(features, registers):
    assembly = sweep_module(replace(host_cpu(), features=features)).inspect_source("asm")
    assert max(re.findall(r"%([xyz])mm", assembly)) == max(registers)
    assert bool(re.search(r"^\s+v[a-z]", assembly, re.MULTILINE)) == bool(features)


def edited(program, old, new):
    model = program.model
    (sweep,) = (function for function in model.functions if function.name == "sweep")
    next(node for node in sweep.node if node.op_type == old).op_type = new
    return Program(Artifact(compiled_step(program).spec, onnx.ModelProto.SerializeToString(model)))


def test_kernels_come_from_the_graph_alone():
    program = compiled({"parameters": {"w": [20]}, "optimizer": {"kind": "sgd", "lr": 0.5}})
    ascent = compiled(
        {"parameters": {"w": [20]}, "optimizer": {"kind": "sgd", "lr": 0.5, "maximize": True}}
    )
    assert_identical(result_of(edited(program, "Sub", "Add")), result_of(ascent))
    with pytest.raises(OptgraphError, match=r"cannot lower 'node_Sub.*' \(Mod\)"):
        result_of(edited(program, "Sub", "Mod"))
