"""What the real compilers make of the generated source. Needs no card."""

import re
import shutil
import sys

import pytest

import optgraph
from optgraph import OptgraphError
from optgraph.api.program import compiled_step
from optgraph.compiler.codegen.cuda.compiler import Nvcc, Nvrtc, find_compiler
from tests.support import HAS_A_CARD, LEAN, bound, run_command, run_python

MANIFEST = {
    "parameters": {
        x: {"shape": [9], "dtype": x} for x in ("float32", "bfloat16", "float16", "float64")
    },
    "optimizer": {"kind": "adamw", "amsgrad": True},
    "schedule": {"kind": "cosine", "total_steps": 9},
    "clip": {"norm": 1},
    "ema": {"schedule": "warm"},
}


@pytest.fixture(scope="module")
def cuda():
    """float16 uses all of the prelude. NVRTC gets the other dtypes in the test of accesses."""
    manifest = MANIFEST | {"parameters": {"w": {"shape": [9], "dtype": "float16"}}}
    return compiled_step(optgraph.compile(manifest, target="cuda")).artifact.cuda


@pytest.mark.parametrize("precision", [{}, LEAN])
@pytest.mark.needs("NVRTC")
@pytest.mark.slow
def test_accesses_are_wide_and_global_and_arithmetic_is_exact(precision):
    program = optgraph.compile(MANIFEST | {"precision": precision}, target="cuda", arch="sm_80")
    ptx = compiled_step(program).artifact.cuda.images["compute_80"]
    entries = dict(re.findall(r"\.entry (\w+)(.*?)^}", ptx.decode(), re.S | re.M))
    assert sum(name.startswith("sweep") for name in entries) == 6
    wide = r"\.global\.(v4\.[ufb]32|v2\.[ufb]64)"
    for name, code in entries.items():
        assert not re.search(r"(div|sqrt)\.(approx|full)", code), name
        if name.startswith(("sweep", "reduce")):
            assert re.search("ld" + wide, code), name
            assert not re.search(r"\.local|\.approx|\.ftz|fma\.|\b(ld|st)\.(v\d|[ufbs]\d)", code), (
                name
            )
        if name.startswith("sweep"):
            # A thread takes as many elements as fill one access of a float32 sum of gradients.
            is_narrower = precision is LEAN and name.endswith("_wide")
            assert re.search(r"st\.global\.v2\.[ufb]32" if is_narrower else "st" + wide, code), name
            assert "div.rn" in code and "sqrt.rn" in code, name


@pytest.mark.needs("NVRTC")
def test_an_nvcc_on_the_path_serves_only_by_name_or_without_nvrtc(tmp_path, monkeypatch):
    (tmp_path / "nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert isinstance(find_compiler(), Nvrtc)
    with monkeypatch.context() as patch:
        patch.setenv("OPTGRAPH_NVCC", "nvcc")
        assert isinstance(find_compiler(), Nvcc)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert isinstance(find_compiler(), Nvcc)


def test_nvcc_may_write_in_another_encoding_than_the_locales(tmp_path):
    (script := tmp_path / "nvcc").write_bytes(b"#!/bin/sh\necho 'ung\x81ltige Option'\nexit 1\n")
    script.chmod(0o755)
    assert "ltige Option" in Nvcc(str(script)).identity
    with pytest.raises(OptgraphError, match="nvcc cannot compile for sm_80: ung.ltige Option"):
        Nvcc(str(script)).compile("", "sm_80")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.needs("NVRTC")
@pytest.mark.slow
def test_nvcc_compiles_the_same_source(cuda):
    assert Nvcc("nvcc").compile(cuda.source, "sm_80").startswith(b"\x7fELF")


@pytest.mark.needs("NVRTC")
def test_cubins_and_what_to_do_for_an_older_card(cuda):
    assert list(cuda.images) == ["sm_80", "sm_90", "compute_80"]
    assert all(cuda.images[name].startswith(b"\x7fELF") for name in ("sm_80", "sm_90"))
    with pytest.raises(OptgraphError, match="`cuda12` extra"):
        Nvrtc().compile(cuda.source, "sm_70")
    with pytest.raises(OptgraphError, match="NVRTC cannot compile for sm_12"):
        Nvrtc().compile(cuda.source, "sm_12")


@pytest.mark.usefixtures("in_scratch_folder")
@pytest.mark.needs("NVRTC")
def test_the_command_writes_a_folder_that_opens_without_tvm(tmp_path):
    (tmp_path / "m.yaml").write_text("parameters: {w: [4]}\noptimizer: sgd")
    assert "sm_75, compute_75" in run_command("compile", "m.yaml", "--target=cuda", "--arch=sm_75")
    names = {path.name for path in (tmp_path / "build/m").iterdir()}
    assert names == {"step.onnx", "program.json", "kernels.cu", "sm_75.cubin", "compute_75.ptx"}
    code = """
        import sys, optgraph.api.program
        sys.modules["tvm"] = None
        step = optgraph.api.program.compiled_step(optgraph.load(sys.argv[1]))
        assert next(step.cuda_images(75)).startswith(b"\\x7fELF")
        assert b".target sm_75" in next(step.cuda_images(120))
    """
    run_python(code, tmp_path / "build/m")
    for arch, cause in (("ampere", "such as sm_80"), ("sm_12", "cannot compile for sm_12")):
        assert cause in run_command("compile", "m.yaml", "--target=cuda", "--arch", arch, status=2)
    assert "target cuda" in run_command("compile", "m.yaml", "--arch=sm_80", status=2)


@pytest.mark.skipif(HAS_A_CARD, reason="is about machines without one")
@pytest.mark.needs("NVRTC")
def test_no_driver_is_a_clear_error():
    _, state = bound(MANIFEST)
    with pytest.raises(OptgraphError, match="no CUDA driver|starting the driver"):
        state.to("cuda:0")
    assert state.step().applied


def test_without_the_bindings_the_error_names_the_extras():
    code = """
        import sys
        sys.modules["cuda"] = None
        from optgraph import OptgraphError, RunningState
        import numpy as np
        try:
            RunningState(np.zeros(3, "f")).to("cuda")
        except OptgraphError as error:
            print(error)
    """
    assert '` extra: pip install "cuda-bindings>=' in run_python(code)
