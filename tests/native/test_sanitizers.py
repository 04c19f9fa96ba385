"""The C runtime and both of its fronts under ASan, UBSan and TSan."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import hatch_build
from optgraph.format.plan import Task
from optgraph.runtime.backends.library import host_cpu
from tests.support import ROOT, run_command, run_python

pytestmark = pytest.mark.needs("gcc's sanitizers", "setarch")
NATIVE = ROOT / "optgraph/native"
MEMORY = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
MANIFEST = {
    "parameters": {"w": [700, 301], "h": {"shape": [5], "dtype": "float16"}, "s": [], "e": [0]},
    "optimizer": "adamw",
    "clip": {"norm": 1},
}


def stress(folder, flags, *arguments):
    sources = [Path(__file__).with_name("stress.c")]
    sources += [NATIVE / name for name in ("tasks.c", "threads.c", "cpu.c")]
    command = ["gcc", "-O1", *flags, *STRICT, f"-I{NATIVE}", *sources, "-lm", "-o", folder / "run"]
    subprocess.run(command, check=True)
    # Older sanitizers cannot start in a widely randomised address space.
    command = ["setarch", "-R", folder / "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("flags", [MEMORY, ["-fsanitize=thread"]], ids=["memory", "threads"])
def test_tasks_and_threads(tmp_path, flags):
    result = stress(tmp_path, flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert tuple(result.stdout.split()) == host_cpu().features


def test_a_race_would_be_seen(tmp_path):
    assert "data race" in stress(tmp_path, ["-fsanitize=thread"], "unordered").stderr


def run_sanitized(code, *arguments):
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(libraries), "PYTHONMALLOC": "malloc"}
    settings["ASAN_OPTIONS"] = "detect_leaks=0:alloc_dealloc_mismatch=0"
    return run_python(code, *arguments, env=os.environ | settings)


@pytest.mark.slow
def test_the_python_front(tmp_path):
    hatch_build.build(tmp_path / "runtime.abi3.so", ["gcc", *MEMORY])
    code = """
        import sys, numpy as np, torch, optgraph.native
        optgraph.native.__path__.insert(0, sys.argv[2])
        from optgraph.native import runtime
        from optgraph.runtime.arrays import locator
        assert runtime.__file__.startswith(sys.argv[2])

        shapes = {"w": ((700, 301), "f"), "h": (5, "e"), "s": ((), "f"), "e": (0, "f")}
        def ones():
            return {name: np.ones(*x) for name, x in shapes.items()}
        def tensors():
            return {name: torch.from_numpy(x) for name, x in ones().items()}
        state = optgraph.load(sys.argv[1]).bind(tensors())
        odd = {"w": torch.ones(301, 700).T, "h": None, "s": state.params["s"]}
        for grads in (ones(), tensors(), odd, {}):
            assert state.step(grads).applied
        for wrong in (torch.ones(3).to_sparse(), np.ones((700, 301, 1), "f"), "text"):
            try:
                state.step({"w": wrong})
            except optgraph.OptgraphError:
                continue
            sys.exit("accepted")

        summing = optgraph.compile({"parameters": {"a": [3], "b": [2, 2]}, "optimizer": "adamw"})
        summing = summing.bind({"a": np.ones(3, "f"), "b": np.ones((2, 2), "f")})
        summing.groups["default"].betas = 0.5, 0.6
        summing.accumulate({"a": np.ones(3, "f")})
        with summing.stepping() as step:
            step.apply({"a": np.ones(3, "f"), "b": np.ones((2, 2), "f").T})
        assert step.report.applied and runtime.cpu_quota(b"/proc/self") >= 0

        listed = [torch.ones(4) for _ in range(9)]
        finder = locator.Locator([(None, x.numpy(), "float32") for x in listed])
        for functions in (locator.tensor_functions, tuple):
            locator.tensor_functions = functions
            assert finder.locate(listed) == 9
            assert finder.addresses.tolist() == [x.data_ptr() for x in listed]
        try:
            finder.locate(listed[:2])
        except IndexError:
            print(state.step_count)
    """
    (tmp_path / "m.json").write_text(json.dumps(MANIFEST))
    run_command("compile", tmp_path / "m.json", "-o", tmp_path / "step")
    assert run_sanitized(code, tmp_path / "step", tmp_path) == "4\n"


def test_the_onnxruntime_front(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", " ".join(["gcc", *MEMORY, *STRICT]))
    (tmp_path / "m.json").write_text(json.dumps(MANIFEST))
    run_command("embed", tmp_path / "m.json", "-o", tmp_path / "out")
    code = """
        import sys, numpy as np, onnxruntime
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(f"{sys.argv[1]}/liboptgraph_step.so")
        session = onnxruntime.InferenceSession(f"{sys.argv[1]}/step_in_place.onnx", options)
        types = {"float": "f", "float16": "e", "int64": "q"}
        feeds = {x.name: np.ones(x.shape, types[x.type[7:-1]]) for x in session.get_inputs()}
        print(bool(session.run(None, feeds)[0]), (feeds["param/w"] < 1).all())
    """
    assert run_sanitized(code, tmp_path / "out") == "True True\n"


def test_the_compiler_and_the_runtime_agree_on_a_task():
    lines = ['#include "runtime.h"', f'_Static_assert(sizeof(Task) == {8 * len(Task)}, "");']
    lines += [f'_Static_assert(offsetof(Task, {x.name.lower()}) == {8 * x}, "");' for x in Task]
    command = ["gcc", "-fsyntax-only", f"-I{NATIVE}", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@pytest.mark.slow
def test_the_replay_and_the_collector(tmp_path):
    hatch_build.build(tmp_path / "runtime.abi3.so", ["gcc", *MEMORY])
    code = """
        import sys, torch, optgraph.native
        optgraph.native.__path__.insert(0, sys.argv[1])
        import optgraph.torch
        assert optgraph.native.runtime.__file__.startswith(sys.argv[1])

        model = torch.nn.Sequential(*(torch.nn.Linear(800, 800) for _ in range(4)))
        optimizer = optgraph.torch.AdamW(model.parameters())
        for step in range(12):
            optimizer.in_backward = step >= 6
            optimizer.param_groups[0]["lr"] *= 0.5
            if step % 6 == 3:
                model[1].weight.data = model[1].weight.data.clone()
            optimizer.zero_grad()
            model(torch.ones(800)).sum().backward()
            optimizer.step()
        print(int(optimizer.state[model[0].weight]["step"]))
    """
    assert run_sanitized(code, tmp_path) == "12\n"
