"""The registers and the stack of each kernel, as NVRTC's assembler reports them. Needs no card."""

import re

import pytest

from optgraph.api import build
from optgraph.api.program import compiled_step
from optgraph.compiler.codegen.cuda.compiler import _FLAGS
from tests.rules.oracles import KINDS
from tests.support import LEAN, compiled

pytestmark = pytest.mark.needs("NVRTC")
# With this many, 20 warps fit on a multiprocessor.
MOST_REGISTERS = 96
WITHOUT_8_BITS = ("adagrad", "adadelta", "adamax", "ademamix", "prodigy", "came", "soap", "normuon")
FORMS = {
    "float32": ("float32", {}),
    "a master": ("bfloat16", {}),
    "bfloat16": ("bfloat16", LEAN),
    "8 bits": ("float32", {"moments": "8bit"}),
    "8 bits and split8": ("bfloat16", {"moments": "8bit", "master": "split8"}),
}


def resources(source, architecture):
    """For each kernel, its registers and its bytes of stack."""
    from cuda.bindings import nvrtc

    flags = [flag.encode() for flag in (f"-arch={architecture}", "--ptxas-options=-v", *_FLAGS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    entry = r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    found = re.findall(entry, log.decode(), re.S)
    return {name: (int(registers), int(stack)) for name, stack, registers in found}


def cases():
    for kind in ("adamw", "sgd", *KINDS):
        takes_a_byte = kind not in WITHOUT_8_BITS
        for form in (form for form in FORMS if takes_a_byte or "8 bits" not in form):
            is_quick = kind == "adamw" and form in ("float32", "8 bits and split8")
            yield pytest.param(kind, form, marks=[] if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "form"), list(cases()))
def test_a_sweep_takes_few_registers_and_no_stack(kind, form):
    dtype, precision = FORMS[form]
    manifest = {
        "parameters": {"w": {"shape": [64, 128], "dtype": dtype}},
        "optimizer": kind,
        "clip": {"norm": 1},
        "ema": {},
        "precision": precision,
    }
    step = compiled_step(compiled(manifest))
    plan = step.cuda_plan()
    source = build.build_cuda_source(step.graph, plan)
    sweeps = [name for name, kernel in plan.kernels.items() if kernel.kind == "sweep"]
    assert sweeps
    for architecture in ("sm_80", "sm_90"):
        used = resources(source, architecture)
        for name in sweeps:
            registers, stack = used[name]
            assert registers <= MOST_REGISTERS and not stack, (name, architecture, used[name])
