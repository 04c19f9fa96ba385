"""Programs in C and Rust, here and on other machines under qemu-user."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import hatch_build
from examples.export import train
from tests.export.host import export
from tests.native.test_sanitizers import MEMORY, STRICT
from tests.runtime.test_stepping import MIXED
from tests.support import ROOT, assert_identical, compiled, run_command, run_python, spec_of

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
EXAMPLE = ROOT / "examples/export"
C = [*STRICT, "-ffp-contract=off", "-Istep", EXAMPLE / "train.c", "step/liboptgraph.a"]
C += ["-lm", "-pthread", "-o", "train"]
MISUSE = Path(__file__).with_name("misuse.c")
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def export_example(*options):
    run_command("export", EXAMPLE / "manifest.yaml", "-o", "step", *options)


def assert_trains_as_python(*program):
    train.main(400, "python")
    printed = run(*program, 100, "first") + run(*program, 100, "second", "first")
    train.main(100, "third", "second")
    printed += run(*program, 100, "last", "third")
    assert_identical(
        *({n: np.array(x) for n, x in load_file(f).items()} for f in ("last", "python"))
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 100


@pytest.mark.parametrize("cpu", [[], ["--cpu", "sandybridge"]])
@pytest.mark.needs("gcc")
def test_c_trains_saves_and_resumes_with_pythons_bits(cpu):
    export_example(*cpu)
    run("gcc", "-O2", *C)
    assert_trains_as_python("./train")


def test_the_manuals_program_runs():
    page = (ROOT / "docs/guides/c.md").read_text()
    for name, language in (("net.yaml", "yaml"), ("main.c", "c")):
        Path(name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    run_command("export", "net.yaml", "-o", "step")
    run("cc", "-Istep", "main.c", "step/liboptgraph.a", "-lm", "-pthread")
    assert run("./a.out") == "norm 2, weight 0.9899\naverage 0.9899\n"


@pytest.mark.needs("rustc")
def test_rust_does_too():
    export_example()
    run(
        "rustc",
        "-O",
        "-Dwarnings",
        "--edition=2021",
        EXAMPLE / "train.rs",
        "-Lstep",
        "-lstatic=optgraph",
    )
    assert_trains_as_python("./train")


@pytest.mark.needs("gcc's sanitizers", "setarch")
def test_it_is_clean_under_the_sanitizers_and_a_step_allocates_nothing(monkeypatch):
    monkeypatch.setenv("CC", " ".join(["gcc", *MEMORY, *STRICT]))
    export(MIXED, "step", "--cpu", "native")
    run("gcc", *MEMORY, *STRICT, "-Istep", MISUSE, "step/liboptgraph.a", "-lm", "-pthread")
    spec = spec_of(compiled(MIXED))
    run("setarch", "-R", "./a.out", *(4 * x.size for x in (*spec.parameters, *spec.running)))


def test_a_program_may_fork_with_a_state_and_after_it_has_unloaded_the_library():
    export({"parameters": {"w": [600, 1000]}, "optimizer": "sgd"}, "step", "--cpu", "native")
    code = """
        import _ctypes, ctypes, os
        library = ctypes.CDLL("step/liboptgraph.so")
        library.optgraph_create.restype = ctypes.c_void_p
        state = ctypes.c_void_p(library.optgraph_create(2))
        for is_loaded in (True, False):
            if not os.fork():
                if is_loaded:
                    library.optgraph_destroy(state)
                os._exit(0)
            assert os.wait()[1] == 0
            if is_loaded:
                library.optgraph_destroy(state)
                _ctypes.dlclose(library._handle)
    """
    run_python(code, cwd=Path.cwd(), timeout=60)


def test_adamws_library_is_small():
    run_command("export", ROOT / "tools/workloads/minilm.yaml", "-o", "step")
    assert max(path.stat().st_size for path in Path("step").iterdir()) < 300 << 10


@pytest.mark.cross
@pytest.mark.parametrize("libc", ["gnu", "musl"])
def test_arm64_gives_the_same_bits_from_vectorised_sweeps(libc):
    export_example("--triple", triple := f"aarch64-linux-{libc}")
    run(*hatch_build.ZIG, "-target", triple, "-O2", *C)
    assert_trains_as_python(*ARM, "./train")
    # A sweep's root and division, on four floats at once: FSQRT and FDIV with the arrangement 4S.
    code = Path("step/liboptgraph.so").read_bytes()
    words = np.frombuffer(code[: len(code) // 4 * 4], "<u4")
    assert (words & 0xFFFFFC00 == 0x6EA1F800).any() and (words & 0xFFE0FC00 == 0x6E20FC00).any()


@pytest.mark.cross
def test_an_older_x86_gets_its_own_kernels_or_an_error():
    export_example()
    run("gcc", "-O2", *C)
    for model in ("qemu64", "Haswell"):
        assert_trains_as_python("qemu-x86_64", "-cpu", model, "./train")
    export_example("--cpu", "avx2")
    run("gcc", "-O2", *C)
    command = ["qemu-x86_64", "-cpu", "Nehalem", "./train", "1", "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "this CPU lacks instructions" in result.stderr


@pytest.mark.cross
def test_an_older_x86_converts_float16_without_newer_instructions():
    export({"parameters": {"h": {"shape": [99], "dtype": "float16"}}, "optimizer": "adamw"}, "step")
    run("gcc", "-Istep", MISUSE, "step/liboptgraph.a", "-lm", "-pthread", "-DUNSANITIZED")
    run("qemu-x86_64", "-cpu", "qemu64", "./a.out", 198)


@pytest.mark.cross
def test_macos_links_and_so_does_an_embedded_step():
    export_example("--triple", "arm64-apple-darwin", "--cpu", "apple-m1")
    run(*hatch_build.ZIG, "-target", "aarch64-macos", *C)
    run_command("embed", EXAMPLE / "manifest.yaml", "-o", "step", "--triple", "arm64-macos")
    for name in ("train", "step/liboptgraph.dylib", "step/liboptgraph_step.dylib"):
        assert re.match(rb"\xcf\xfa\xed\xfe\x0c\0\0\x01", Path(name).read_bytes())
