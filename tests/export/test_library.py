"""An exported library beside the runtime."""

import ctypes
import dataclasses
import errno
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from examples.rules import lstm
from optgraph import OptgraphError
from optgraph.base.system import system
from tests.export.host import Buffer, Host, Refused, export
from tests.runtime.test_stepping import MIXED
from tests.support import (
    PACKED,
    ROOT,
    assert_identical,
    compiled,
    random_grads,
    random_params,
    run_command,
    spec_of,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
NATIVE = ("--cpu", "native")
PACKED_MUON = pytest.param(
    PACKED | {"optimizer": "muon", "clip": {"value": 0.5}}, marks=pytest.mark.slow
)
NAME = 'w"\\n*/ ü??/ %s @ALL@ optgraph_step'
SMALL = {
    "parameters": {
        NAME: [300, 1001],
        "half": {"shape": [5], "dtype": "float16"},
        "tied": {"tied_to": "half"},
        "e": [0],
    },
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "groups": [{"name": "own", "match": "half", "lr": 0.5}],
    "schedule": {"kind": "cosine", "warmup_steps": 2, "total_steps": 9},
    "clip": {"norm": 1},
    "ema": {"min_decay": 0.5},
    "running_state": {"r": {"shape": [3], "dtype": "bfloat16"}},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    export(SMALL, folder := tmp_path_factory.mktemp("small"))
    return folder


def twins(manifest, folder, **options):
    program = compiled(manifest)

    def tensors():
        running = {x.name: np.ones(x.shape, x.dtype) for x in spec_of(program).running}
        return random_params(program) | running

    return program, Host(folder, tensors(), **options), program.bind(tensors())


def assert_same_state(host, state):
    assert_identical(host.buffers(), {n: x for n, x in state.state_dict().items() if n != "info"})


def assert_trains_alike(program, host, state, steps=range(6)):
    reports = [dataclasses.astuple(x) for x in train(program, state, steps)]
    assert train(program, host, steps) == reports
    assert_same_state(host, state)


@pytest.mark.parametrize("threads", [1, 3])
def test_it_has_the_runtimes_bits_with_settings_and_a_skip(small, threads):
    program, host, state = twins(SMALL, small, threads=threads)
    assert_same_state(host, state)
    assert_trains_alike(program, host, state)
    host.call("set", "lr", "own", 0.25)
    host.call("set", "ema_decay", None, 0.75)
    state.groups["own"].lr, state.hyper["ema_decay"] = 0.25, 0.75
    assert_trains_alike(program, host, state, range(6, 8))

    grads = random_grads(program, 0)
    host.call("set", "grad_scale", None, 8.0)
    for scale in (1, np.inf):
        given = grads | {NAME: grads[NAME] * np.float32(scale)}
        assert host.step(given)[0] == state.step(given, grad_scale=8).applied == (scale == 1)
    assert_same_state(host, state)
    host.call("get", "lr", None, ctypes.byref(value := ctypes.c_double()))
    assert value.value == 0.1 and host.index("tied") == host.index("half") == 1


@pytest.mark.slow
def test_it_has_the_guards_the_averages_and_the_norms(small):
    averages = [{}, {"name": "long", "schedule": "power", "precision": "float64"}]
    guards = {"clip": {"kind": "adagc", "warmup_steps": 2}, "skip_spikes": {"window": 8}}
    manifest = SMALL | guards | {"ema": averages, "norms": True}
    export(manifest, "out", *NATIVE)
    program, host, state = twins(manifest, "out", threads=2)
    norms = np.zeros(3)
    with pytest.raises(Refused, match="before the first step"):
        host.call("get_norms", 0, norms)
    assert_same_state(host, state)
    host.call("set", "ema_decay:long", None, 0.75)
    state.emas["long"].decay = 0.75
    assert_trains_alike(program, host, state)
    for scale in (1, 1000):
        grads = {NAME: random_grads(program, 0, scale)[NAME]}
        report = state.step(grads)
        assert host.step(grads)[0] == report.applied == (scale == 1)
        host.call("get_norms", host.index(NAME), norms)
        assert tuple(norms) == (report.norms.get(NAME) or (report.skipped[NAME], -1, -1))
        host.call("get_norms", host.index("half"), norms)
        assert (norms < 0).all()
    assert_same_state(host, state)
    with pytest.raises(Refused, match="give the manifest `norms: true`"):
        twins(SMALL, small)[1].call("get_norms", 0, norms)


def test_the_baseline_has_them_without_instructions_for_float16():
    export(SMALL, "out", "--cpu", "baseline")
    assert_trains_alike(*twins(SMALL, "out"))


@pytest.mark.parametrize("manifest", [MIXED, PACKED | {"clip": {"value": 0.5}}, PACKED_MUON])
def test_any_rule_and_precision_whole_and_tensor_by_tensor(manifest):
    export(manifest, "out", *NATIVE)
    program, host, state = twins(manifest, "out")
    assert_trains_alike(program, host, state)
    for step in range(3):
        grads = random_grads(program, step)
        for one in (host, state) if step == 1 else ():
            one.accumulate(random_grads(program, 9))
        *early, late = list(grads)[step // 2 :][::-1]
        for name in early:
            host.call("apply", host.index(name), grads[name])
        for refused, message in [
            (lambda: host.call("apply", host.index(name), grads[name]), "stepped already"),  # noqa: B023
            (lambda: host.call("set", "lr", None, 1.0), "part-way"),
            (lambda: host.call("get_buffer", 0, ctypes.byref(Buffer())), "part-way"),
        ] * bool(early):
            with pytest.raises(Refused, match=message):
                refused()
        host.step({late: grads[late]})
        state.step({name: grads[name] for name in (*early, late)})
        assert_same_state(host, state)


@pytest.mark.parametrize("without", [("optimizer",), ("optimizer", "parameters", "ema")])
def test_a_step_without_an_optimizer(without):
    manifest = {"parameters": {"w": [9]}, "ema": {}, "running_state": {"r": [3]}}
    export(
        manifest := {key: x for key, x in manifest.items() if key not in without}, "out", *NATIVE
    )
    assert_trains_alike(*twins(manifest, "out"), steps=[0, 1, 3])


def test_a_rule_that_reads_the_loss_needs_it_each_step():
    onnx.save(lstm.OPTIMIZER["graph"], path := str(Path("rule.onnx").resolve()))
    export(
        manifest := {"parameters": {"w": [9]}, "optimizer": lstm.OPTIMIZER | {"graph": path}},
        "out",
        *NATIVE,
    )
    program, host, state = twins(manifest, "out")
    for loss in (0.5, 2.0):
        with pytest.raises(Refused, match='reads "loss"'):
            host.step(grads := random_grads(program, 0))
        host.call("set", "loss", None, loss)
        host.step(grads)
        state.step(grads, loss=loss)
    assert_same_state(host, state)


def test_bad_calls_say_why_and_change_nothing(small):
    program, host, state = twins(SMALL, small)
    w, grads = host.params[NAME], random_grads(program, 0)
    for call, message in [
        (("bind", -1, w, w.nbytes), "-1 is not the index of a tensor"),
        (("bind", 0, w, 4), f"'{NAME}' has 1201200 bytes, not 4"),
        (("bind", 0, None, w.nbytes), "is NULL"),
        (("bind", 1, w, 10), "overlap in memory"),
        (("step", None, None), "the list of gradients is NULL"),
        (("step", host.pointers({NAME: w}), None), "memory that the step writes"),
        (("accumulate", None), "is NULL"),
        (("apply", 3, w), "3 is not the index of a parameter"),
        (("apply", 0, grads[NAME]), "global norm needs all gradients first"),
        (("statistics", 0, w, 6), "not the index of a running state"),
        (("statistics", 3, w, 7), "no whole number"),
        (("set", "lr", "other", 1.0), "no setting 'lr' in the group other"),
        (("set", None, None, 1.0), "no setting"),
        (("set", "beta1", None, 1.0), "beta1 must be at least 0 and below 1, got 1"),
        (("set", "lr", None, float("nan")), "lr must be"),
        (("set", "warmup_steps", None, 1.5), "a whole number"),
        (("set", "warmup_steps", None, 9.0), "total_steps must be more"),
        (("set", "ema_decay", None, 0.25), "min_decay must be at most"),
        (("get", "lr", None, None), "is NULL"),
        (("get_buffer", 99, ctypes.byref(Buffer())), "not the index of a buffer"),
    ]:
        with pytest.raises(Refused, match=re.escape(message)):
            host.call(*call)
    with pytest.raises(Refused, match="'half' is not bound"):
        Host(small, {NAME: w.copy()}).call("step", host.pointers(grads), None)
    library = host.library
    assert library.optgraph_step(None, None, None) and not library.optgraph_create(-1)
    assert b"no state" in library.optgraph_error(None) and library.optgraph_index(None) == -1
    assert_trains_alike(program, host, state)


def test_python_loads_a_hosts_plain_file_and_refuses_one_of_another_step(small):
    program, host, state = twins(SMALL, small)
    train(program, host, range(3))
    save_file(host.buffers(), "plain.safetensors")
    state.load("plain.safetensors")
    assert_trains_alike(program, host, state, range(3, 5))
    with pytest.raises(OptgraphError, match="does not fit"):
        compiled(PACKED).bind(random_params(compiled(PACKED))).load("plain.safetensors")


def ordered(*names):
    return {
        "parameters": {name: [3] for name in names},
        "optimizer": {"kind": "nadam", "lr": 0.1},
        "groups": [{"name": name, "match": name} for name in names],
        "running_state": {f"mean of {x}": {"shape": [3], "momentum": "cumulative"} for x in names},
        "ema": {"decay": 0.5},
    }


def load(host, arrays):
    for name, buffer in host.buffers().items():
        buffer[...] = arrays[name]


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    folders = {names: tmp_path_factory.mktemp(names) for names in ("ab", "ba")}
    for names, folder in folders.items():
        export(ordered(*names), folder, *NATIVE)
    return lambda names: twins(ordered(*names), folders[names])[1:]


def test_counters_and_changed_settings_follow_their_names_into_another_order(orders):
    (host, state), ones = orders("ab"), np.ones(3, "float32")
    host.call("set", "lr", "a", 0.5)
    host.call("set", "ema_decay", None, 0.75)
    state.groups["a"].lr, state.hyper["ema_decay"] = 0.5, 0.75
    for one in (host, state) * 3:
        one.step({"a": ones}, stats={"mean of a": [ones]})
    save_file(host.buffers(), "plain.safetensors")
    (from_host, python), (from_python, _) = orders("ba"), orders("ba")
    from_host.call("set", "lr", "b", 9.0)
    load(from_host, host.buffers())
    load(from_python, state.state_dict())
    python.load("plain.safetensors")
    from_host.call("get", "lr", "a", ctypes.byref(rate := ctypes.c_double()))
    assert rate.value == 0.5

    for one in (host, from_host, from_python, python):
        one.step({"a": ones, "b": ones}, stats={"mean of a": [3 * ones], "mean of b": [3 * ones]})
    assert_same_state(from_host, python)
    assert_same_state(from_python, python)
    assert from_host.buffers()["count/steps"].tolist() == [1, 4]
    tensors = {n: x for n, x in host.buffers().items() if n.endswith(("a", "b")) and x.ndim}
    assert_identical({name: from_host.buffers()[name] for name in tensors}, tensors)


def test_a_file_without_the_librarys_own_buffers_loads_in_both(orders):
    (host, _), (resumed, state), grads = orders("ab"), orders("ab"), {"a": np.ones(3, "float32")}
    host.step(grads)
    saved = {name: x for name, x in host.buffers().items() if not name.startswith("library/")}
    save_file(saved, "plain.safetensors")
    state.load("plain.safetensors")
    load(resumed, resumed.buffers() | saved)
    for one in (host, resumed, state):
        one.step(grads)
    assert_same_state(host, state)
    assert_same_state(resumed, state)


def test_a_run_that_a_library_cannot_go_on_with_is_refused(orders):
    (host, state), grads = orders("ab"), {"a": np.ones(3, "float32")}
    usable = state.state_dict()
    renamed = ordered("a", "b") | {"groups": [{"name": n, "match": x} for n, x in ("xa", "yb")]}
    other = compiled(renamed).bind({n: x.copy() for n, x in host.params.items()})
    other.groups["x"].lr = 0.5
    state.accumulate(grads)
    for saved, message in [(other, "changed a setting"), (state, "between micro-batches")]:
        load(host, saved.state_dict())
        with pytest.raises(Refused, match=message):
            host.step(grads)
    load(host, usable)
    assert host.step(grads)[0]


def test_the_average_reads_as_the_weights_until_the_first_step(small):
    _, host, _ = twins(SMALL, small)
    for name in (NAME, "half"):
        assert np.array_equal(host.buffers()[f"ema/{name}"], host.params[name])
    # A host may look a buffer up again while it loads.
    host.buffers()["ema/half"][...] = 7
    assert host.buffers()["ema/half"].tolist() == [7] * 5


def test_threads_come_and_go_with_the_state(small):
    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    program, before = compiled(SMALL), threads()
    tensors = random_params(program) | {"r": np.ones(3, "bfloat16")}
    for count in (1, 3):
        train(program, host := Host(small, tensors, count), range(2))
        assert threads() == before + count - 1
        del host


@pytest.mark.needs("readelf", "nm")
def test_it_needs_only_the_c_library_and_shows_only_its_own_names(small):
    def output(*command):
        return subprocess.check_output([*command, small / "liboptgraph.so"], text=True)

    needed = re.findall(r"NEEDED.*\[(\w+)", output("readelf", "-d"))
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread"}
    defined = subprocess.check_output(
        ["nm", "-gj", "--defined-only", small / "liboptgraph.a"], text=True
    )
    assert "hfsf2" not in defined and "sfhf2" not in defined
    shown = set(output("nm", "-D", "--defined-only", "-j").split())
    assert shown == set(
        re.findall(r"^\w.*?(optgraph_\w+)\(", (small / "optgraph.h").read_text(), re.M)
    )


@pytest.mark.needs("cmake", "pkg-config", "g++")
def test_two_libraries_in_one_program_by_cmake_and_pkg_config(small):
    export(SMALL, "second", *NATIVE, "--prefix", "second")
    Path("main.cpp").write_text("""
        #include "optgraph.h"
        #include "second.h"
        int main() {
          optgraph_state *a = optgraph_create(1);
          second_state *b = second_create(1);
          return !(a && b && optgraph_index("half") == 1 && second_index("r") == 3);
        }
    """)
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(both CXX)
        find_package(optgraph REQUIRED PATHS {small})
        find_package(second REQUIRED PATHS second)
        add_executable(both main.cpp)
        target_compile_options(both PRIVATE -Wall -Wextra -Werror -trigraphs)
        target_link_libraries(both optgraph::static second::static)
    """)
    paths = os.environ | dict.fromkeys(("PKG_CONFIG_PATH", "LD_LIBRARY_PATH"), f"{small}:second")
    flags = subprocess.check_output(
        ["pkg-config", "--cflags", "--libs", "optgraph", "second"], env=paths
    )
    for command in (
        *(["cmake", "-B", "build"], ["cmake", "--build", "build"], ["build/both"]),
        *(["g++", "main.cpp", *flags.split()], ["./a.out"]),
    ):
        subprocess.run(command, env=paths, check=True)


def test_the_command_refuses_what_it_cannot_build_and_keeps_others_files(monkeypatch):
    command = ["export", ROOT / "examples/export/manifest.yaml", "-o", "out"]
    for options, message in [
        (["--triple", "riscv64-linux-gnu"], "cannot build for"),
        (["--triple", "aarch64-windows-gnu"], "give x86_64-windows-gnu"),
        (["--cpu", "haswel"], "did you mean 'haswell'"),
        (["--triple", "arm64-macos", "--cpu", "avx2"], "aarch64 has no 'avx2'"),
        (["--triple", "arm64-macos", *NATIVE], "native is this machine's"),
        (["--triple", "x86_64-linux-gnu.2.12"], "cannot build for"),
        (["--prefix", "m"], "names that start with"),
        (["--prefix", "../x"], "expected a C name"),
    ]:
        assert message in run_command(*command, *options, status=2)
    assert not Path("out").exists()
    Path("out").mkdir()
    Path("out/optgraph.h").write_text("mine")
    assert "already has 'optgraph.h'" in run_command(*command, status=2)
    run_command(*command, *NATIVE, "--force")
    run_command(*command, *NATIVE)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "'no-such-compiler' failed" in run_command(*command, *NATIVE, status=2)


def test_an_export_changes_nothing_while_the_old_library_is_in_use(monkeypatch):
    command = ["export", ROOT / "examples/export/manifest.yaml", "-o", "out", *NATIVE]
    Path("out").mkdir()
    before = {Path("out", name): b"old" for name in ("optgraph.h", "liboptgraph.so")}
    for path, data in before.items():
        path.write_bytes(data)

    def move_as_on_windows(source, target):
        if target.name == "liboptgraph.so":
            raise PermissionError(errno.EACCES, "it is open in a program")
        source.replace(target)

    monkeypatch.setattr(system, "move", move_as_on_windows)
    assert "nothing was changed" in run_command(*command, "--force", status=2)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
