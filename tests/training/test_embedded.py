"""The step inside the training graph."""

from pathlib import Path

import numpy as np
import pytest

import optgraph
from optgraph.embed import checkpoint as checkpoints
from optgraph.ort import CheckpointState, Optimizer
from tests.rules.custom_rules import RULES, saved
from tests.support import LEAN, assert_close, run_command, run_python
from tests.training.support import (
    FULL,
    STOCK,
    artifacts,
    assert_weights_close,
    batch,
    embed,
    load,
)
from tests.training.test_optimizer import ADAMW, stock_run

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
both_kernels = pytest.mark.parametrize("kernel", ["native", "portable"])


def micro_batches(step):
    if step == 5:
        return [(np.full((16, 4), np.nan, "f"), batch(5)[1])]
    return [batch(10 * step + part) for part in range(1 + step % 3)]


def run_embedded(module, steps):
    reports = []
    for step in steps:
        *first, last = micro_batches(step)
        for data in first:
            assert not module(*data, np.array([False]))[1]
        reports.append(module(*last, np.array([True]))[1:])
    return reports


def run_python_route(module, optimizer, steps):
    reports = []
    for step in steps:
        losses = [module(*data) for data in micro_batches(step)]
        reports.append(optimizer.step(len(losses), loss=float(losses[-1])))
        module.lazy_reset_grad()
    return reports


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@both_kernels
def test_both_routes_agree_across_a_save_and_resume(kernel):
    artifacts(FULL)
    before = snapshot("plain")
    embed(FULL, kernel)
    assert snapshot("plain") == before
    expected, module = load()
    optimizer = Optimizer(FULL, expected)
    wanted = run_python_route(module, optimizer, range(20))

    state, module = load("embedded")
    reports = run_embedded(module, range(10))
    CheckpointState.save_checkpoint(state, "half")
    state, module = load("embedded", "half")
    reports += run_embedded(module, range(10, 20))
    assert_weights_close(state, expected)
    assert_close(state.parameters["optgraph/ema/w"].data, optimizer.state.slots["w"]["ema"])
    assert [bool(applied) for applied, _, _ in reports] == [step != 5 for step in range(20)]
    assert_close([lr[-1] for _, lr, _ in reports], [report.lr for report in wanted])
    assert 0 < module.eval()(*batch(0)) < np.inf


@both_kernels
def test_a_run_moves_between_the_routes_with_its_changed_settings(kernel):
    artifacts(FULL)
    embed(FULL, kernel)
    expected, module = load()
    (optimizer := Optimizer(FULL, expected)).state.groups["flat"].lr = 0.03
    run_python_route(module, optimizer, range(12))

    state, module = load("embedded")
    state.parameters["optgraph/hyper/lr"].data[0] = 0.03
    run_embedded(module, range(4))
    CheckpointState.save_checkpoint(state, "first")
    run_command("convert", "first", "--to", "optgraph", "-o", "record")
    state, module = load(checkpoint="first")
    (optimizer := Optimizer(FULL, state)).state.load("record")
    run_python_route(module, optimizer, range(4, 8))
    optimizer.state.save("record")
    CheckpointState.save_checkpoint(state, "first")
    template = ["--checkpoint", "first"]
    run_command("convert", "record", "--to", "onnxruntime", *template, "-o", "second")
    state, module = load("embedded", "second")
    run_embedded(module, range(8, 12))
    assert_weights_close(state, expected)


@both_kernels
@pytest.mark.parametrize("rule", ["lamb", "lstm"])
def test_both_routes_agree_on_a_custom_rule(kernel, rule):
    artifacts(manifest := FULL | {"optimizer": saved(RULES[rule][0], "rule.onnx")})
    embed(manifest, kernel)
    expected, module = load()
    run_python_route(module, Optimizer(manifest, expected), range(8))
    state, module = load("embedded")
    run_embedded(module, range(8))
    assert_weights_close(state, expected)
    assert not np.allclose(state.parameters["w"].data, load()[0].parameters["w"].data)


@pytest.mark.parametrize(
    ("kernel", "kinds", "schedule"),
    [
        ("native", ["nadam", "lamb", "lion", "rmsprop"], {"kind": "polynomial", "power": 2}),
        ("native", ["muon", "prodigy", "prodigy", "adafactor"], {"kind": "cosine"}),
        ("portable", ["adafactor", "muon", "adafactor", "muon"], {"kind": "cosine"}),
        ("portable", ["radam", "stable_adamw", "lamb", "adagrad"], {"kind": "cosine_restarts"}),
        ("portable", ["adamax", "adadelta", "ademamix", "lion"], {"kind": "wsd", "decay_steps": 5}),
    ],
)
def test_both_routes_agree_on_the_other_optimizers(kernel, kinds, schedule):
    names = ["w", "gain", "shift", "out"]
    groups = [{"match": name, "kind": kind} for name, kind in zip(names, kinds, strict=True)]
    manifest = FULL | {"groups": groups, "schedule": schedule | {"total_steps": 9}}
    artifacts(manifest)
    embed(manifest, kernel)
    expected, module = load()
    run_python_route(module, Optimizer(manifest, expected), range(10))
    state, module = load("embedded")
    run_embedded(module, range(4))
    CheckpointState.save_checkpoint(state, "first")
    run_command("convert", "first", "--to", "optgraph", "-o", "record")
    run_command("convert", "record", "--to", "onnxruntime", "--checkpoint", "first", "-o", "second")
    state, module = load("embedded", "second")
    run_embedded(module, range(4, 10))
    assert_weights_close(state, expected)


@pytest.mark.parametrize(
    ("kernel", "guards"),
    [
        ("native", {"clip": {"kind": "adagc", "warmup_steps": 2}, "skip_spikes": {"window": 8}}),
        ("portable", {}),
    ],
)
def test_both_routes_agree_on_norms_guards_and_several_averages(kernel, guards):
    averages = [{"decay": 0.5}, {"name": "long", "schedule": "power"}]
    artifacts(manifest := FULL | guards | {"norms": True, "ema": averages})
    embed(manifest, kernel)
    expected, module = load()
    optimizer = Optimizer(manifest, expected)
    wanted = run_python_route(module, optimizer, range(10))
    state, module = load("embedded")
    run_embedded(module, range(4))
    CheckpointState.save_checkpoint(state, "first")
    run_command("convert", "first", "--to", "optgraph", "-o", "record")
    run_command("convert", "record", "--to", "onnxruntime", "--checkpoint", "first", "-o", "second")
    state, module = load("embedded", "second")
    reports = run_embedded(module, range(4, 10))
    assert_weights_close(state, expected)
    long = optimizer.state.emas["long"].get_params()["w"]
    assert_close(state.parameters["optgraph/ema:long/w"].data, long)
    norms = np.array([wanted[-1].norms[name] for name in ("w", "gain", "shift", "out")]).T
    np.testing.assert_allclose(reports[-1][3:6], norms, 1e-3)


def test_no_other_rules_moments_pass_for_adams():
    artifacts(manifest := {"optimizer": "stable_adamw"})
    Optimizer(manifest, load()[0]).state.save("record")
    convert = ["convert", "record", "--to", "onnxruntime", "-o", "out", "--checkpoint"]
    assert "stable_adamw, not Adam" in run_command(*convert, "plain/checkpoint", status=2)
    embed({"optimizer": "adamw"}, "portable")
    assert "was stable_adamw" in run_command(*convert, "embedded/checkpoint", status=2)
    assert "state.eval()" in embed(
        {"optimizer": "schedule_free_adamw"}, "native", "other", status=2
    )
    assert "scalar/mu_product" in embed({"optimizer": "nadam"}, "portable", "other", status=2)


def test_a_rate_that_was_set_moves_too():
    artifacts(FULL)
    embed(FULL, "native")
    (optimizer := Optimizer(FULL, load()[0])).set_learning_rate(1e-5)
    optimizer.state.save("record")
    run_command(
        "convert", "record", "--to=onnxruntime", "--checkpoint=embedded/checkpoint", "-o", "c"
    )
    assert run_embedded(load("embedded", "c")[1], [0])[0][1][-1] == pytest.approx(1e-5)
    run_command("convert", "c", "--to=optgraph", "-o", "back")
    optimizer.set_learning_rate(None)
    optimizer.state.load("back")
    assert optimizer.get_learning_rate() == pytest.approx(1e-5)


def test_embedding_goes_on_from_the_stock_optimizers_state():
    artifacts(STOCK, optimizer=ADAMW)
    expected, *alive = stock_run(range(8))
    half, *alive = stock_run(range(4))
    CheckpointState.save_checkpoint(half, "plain/checkpoint", include_optimizer_state=True)
    embed(STOCK, "native")
    state, module = load("embedded")
    for step in range(4, 8):
        module(*batch(step), np.array([True]))
    assert_weights_close(state, expected)
    assert alive


def test_a_portable_counter_passes_what_float32_can_count():
    artifacts(FULL)
    embed(FULL, "portable")
    state, module = load("embedded")
    (count := state.parameters["optgraph/count/applied"].data)[:] = 1, 2**24 - 1
    run_embedded(module, range(2))
    assert count.tolist() == [2, 1]


@both_kernels
def test_running_needs_neither_optgraph_nor_tvm(kernel):
    artifacts(FULL)
    embed(FULL, kernel)
    code = """
        import glob, sys, types, numpy as np, onnxruntime
        sys.modules["onnxruntime.training.optim"] = types.ModuleType("optim")
        from onnxruntime.training.api import CheckpointState, Module
        options = onnxruntime.SessionOptions()
        for library in glob.glob("./*.so"):
            options.register_custom_ops_library(library)
        state = CheckpointState.load_checkpoint("checkpoint")
        module = Module("training_model.onnx", state, session_options=options)
        data = np.eye(4, dtype="f"), np.ones((4, 3), "f"), np.array([True])
        losses = [module(*data)[0] for _ in range(20)]
        assert losses[-1] < losses[0] / 2 and "optgraph" not in sys.modules
        assert "tvm" not in open("/proc/self/maps").read()
    """
    run_python(code, cwd="embedded")


def test_refusals():
    artifacts(FULL)
    assert "'m/w'" in embed(FULL | {"precision": {"moments": "float64"}}, "portable", status=2)
    assert "choose another" in embed(FULL, "portable", output="plain", status=2)
    embed(FULL, "portable")
    assert "--force" in embed(FULL, "portable", status=2)
    for form in ("optgraph", "onnxruntime"):
        Path("m.json").write_text('{"parameters": {"w": [1]}, "optimizer": "adamw"}')
        options = ["--to", form, "--manifest", "m.json", "-o", "record"]
        assert "--manifest" in run_command("convert", "embedded/checkpoint", *options, status=2)
    assert "already has a step" in embed(FULL, "portable", "again", "embedded", status=2)
    artifacts(STOCK, "other")
    Path("other/training_model.onnx").replace("plain/training_model.onnx")
    assert "differ in 'cold'" in embed(FULL, "portable", "again", status=2)
    data = Path("plain/checkpoint").read_bytes()
    for length in range(8, len(data) - 8, 53):
        Path("plain/checkpoint").write_bytes(data[:length])
        assert "damaged" in embed(FULL, "portable", "again", status=2)


def test_a_missing_compiler_is_named(monkeypatch):
    artifacts(FULL)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "Without CC" in embed(FULL, "native", status=2)


@pytest.mark.parametrize("most_inline", [checkpoints.MOST_INLINE_BYTES, 0])
def test_onnxruntime_reads_our_checkpoints_and_we_its(most_inline, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_INLINE_BYTES", most_inline)
    artifacts(FULL)
    state, _ = load()
    properties = {"epoch": 3, "best": 0.5, "note": "größe"}
    for key, value in properties.items():
        state.properties[key] = value
    CheckpointState.save_checkpoint(state, "theirs")
    checkpoints.write_checkpoint(Path("ours"), checkpoints.read_checkpoint(Path("theirs")))
    assert checkpoints.read_checkpoint(Path("ours")).properties == properties
    again = CheckpointState.load_checkpoint("ours")
    assert dict(iter(again.properties)) == properties
    assert_weights_close(again, state)


@pytest.mark.filterwarnings("ignore::optgraph.OptgraphWarning")
@pytest.mark.parametrize("precision", [LEAN, {"ema": "float16"}])
def test_16_bit_state_rounds_alike_in_both_routes_and_moves_through_a_record(precision):
    artifacts(manifest := FULL | {"precision": precision})
    assert "only float32" in embed(manifest, "portable", status=2)
    embed(manifest, "native")
    expected, module = load()
    run_python_route(module, optimizer := Optimizer(manifest, expected), range(8))
    state, module = load("embedded")
    run_embedded(module, range(4))
    CheckpointState.save_checkpoint(state, "half")
    run_command("convert", "half", "--to", "optgraph", "-o", "record")
    run_command("convert", "record", "--to", "onnxruntime", "--checkpoint", "half", "-o", "again")
    state, module = load("embedded", "again")
    run_embedded(module, range(4, 8))
    assert_weights_close(state, expected)
    average = optimizer.state.slots["w"]["ema"]
    assert average.dtype.name == precision["ema"]
    assert np.array_equal(state.parameters["optgraph/ema/w"].data.view(average.dtype), average)
    assert 0 < module.eval()(*batch(0)) < np.inf


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_checkpoint_that_onnxruntime_could_not_load_is_not_written(dtype):
    manifest = {"parameters": {"w": {"shape": [3], "dtype": dtype}}, "optimizer": "adamw"}
    program = optgraph.compile(manifest | {"precision": {"master": False}})
    program.bind({"w": np.ones(3, dtype)}).save("record")
    output = run_command("convert", "record", "--to", "onnxruntime", "-o", "out", status=2)
    assert "16-bit" in output
    assert not Path("out").exists()
