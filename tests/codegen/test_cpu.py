import platform
import re
from dataclasses import replace

import onnx
import pytest

from optgraph import OptgraphError
from optgraph.api.program import Program
from optgraph.compiler.codegen import cpu
from optgraph.compiler.codegen.function import bodies_of
from optgraph.format.artifact import Artifact, Kernels
from optgraph.format.plan import Schedule
from tests.support import assert_identical, compiled, contents, random_params, train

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
    bodies = bodies_of(program.model)
    sources = {
        name: cpu.build(bodies[kernel.function], kernel, machine, schedule)
        for name, kernel in program._plan().kernels.items()
    }
    return Program(replace(program._artifact, kernels=Kernels(machine, sources)))


def test_a_schedule_never_changes_a_result():
    program = compiled(MANIFEST)
    other = rebuilt(program, cpu.host_cpu(), Schedule(lanes=4, prefetch_bytes=0))
    assert_identical(result_of(other), result_of(program))


@x86
def test_the_oldest_x86_gives_the_same_bits():
    program = compiled(MANIFEST)
    oldest = replace(cpu.host_cpu(), name="x86-64", features=("64bit", "cmov", "sse", "sse2"))
    other = rebuilt(program, oldest, Schedule())
    assert_identical(result_of(other), result_of(program))
    assert other._kernels().cpu == oldest


@x86
def test_the_sweep_is_vectorised_and_assumes_no_alignment(tmp_path):
    program = compiled(MANIFEST)
    source = program._kernels().sources[program._plan().sweeps[0].kernel]
    alignments = set(re.findall(r"(?:load|store) <(?:16|32) x float>.*?align (\d+)", source))
    assert alignments and alignments <= {"1", "4"}
    (tmp_path / "k.ll").write_text(source)
    assembly = cpu.tvm.runtime.load_module(str(tmp_path / "k.ll")).inspect_source("asm")
    assert "sqrtps" in assembly and "prefetch" in assembly
    assert not re.search("fmadd|fnmadd|rsqrt|rcpps", assembly)


def edited(program, old, new):
    model = program.model
    (sweep,) = (function for function in model.functions if function.name == "sweep")
    next(node for node in sweep.node if node.op_type == old).op_type = new
    return Program(Artifact(program._artifact.spec, onnx.ModelProto.SerializeToString(model)))


def test_kernels_come_from_the_graph_alone():
    program = compiled({"parameters": {"w": [20]}, "optimizer": {"kind": "sgd", "lr": 0.5}})
    ascent = compiled(
        {"parameters": {"w": [20]}, "optimizer": {"kind": "sgd", "lr": 0.5, "maximize": True}}
    )
    assert_identical(result_of(edited(program, "Sub", "Add")), result_of(ascent))
    with pytest.raises(OptgraphError, match=r"cannot lower 'node_Sub.*' \(Mod\)"):
        result_of(edited(program, "Sub", "Mod"))
