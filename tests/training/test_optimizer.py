"""From Python, beside onnxruntime's own optimizer."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from optgraph import OptgraphError
from optgraph.format import codecs
from optgraph.ort import CheckpointState, Optimizer, make_artifacts
from optgraph.ort._installation import import_training
from tests.support import assert_close, run_command
from tests.training.support import (
    FULL,
    STOCK,
    artifacts,
    assert_weights_close,
    batch,
    embed,
    forward_model,
    load,
    run,
    weights,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
StockOptimizer = import_training("api").Optimizer
ADAMW = import_training("artifacts").OptimType.AdamW


def stock_run(steps, folder="plain", checkpoint=None):
    state, module = load(folder, checkpoint)
    run(module, optimizer := StockOptimizer(f"{folder}/optimizer_model.onnx", module), steps)
    return state, module, optimizer


def test_there_is_no_torch_here():
    assert importlib.util.find_spec("torch") is None


def test_8_bit_moments_stay_near_float32(monkeypatch):
    monkeypatch.setattr(codecs.eight_bit.EightBit, "least_size", 0)
    artifacts(STOCK)
    results = []
    for manifest in (STOCK, STOCK | {"precision": {"moments": "8bit"}}):
        state, module = load()
        start = weights(state)["w"]
        run(module, Optimizer(manifest, state), range(20))
        results.append(weights(state)["w"] - start)
    assert 0 < np.linalg.norm(results[1] - results[0]) < 0.15 * np.linalg.norm(results[0])


def test_100_steps_follow_the_stock_optimizer():
    artifacts(STOCK, optimizer=ADAMW)
    expected, *alive = stock_run(range(100))
    state, module = load()
    start = weights(state)
    run(module, Optimizer(STOCK, state), range(100))
    assert_weights_close(state, expected)
    assert np.abs(weights(state)["w"] - start["w"]).max() > 0.05 and alive


def test_a_run_moves_between_the_two_both_ways():
    artifacts(STOCK, optimizer=ADAMW)
    expected, *alive = stock_run(range(100))

    half, *alive = stock_run(range(50))
    CheckpointState.save_checkpoint(half, "half", include_optimizer_state=True)
    run_command("convert", "half", "--to", "optgraph", "-o", "record")
    state, module = load(checkpoint="half")
    (optimizer := Optimizer(STOCK, state)).state.load("record")
    run(module, optimizer, range(50, 100))
    assert_weights_close(state, expected)

    state, module = load()
    run(module, optimizer := Optimizer(STOCK, state), range(50))
    optimizer.state.save("record")
    CheckpointState.save_checkpoint(state, "weights")
    run_command("convert", "record", "--to", "onnxruntime", "--checkpoint", "weights", "-o", "back")
    state, *alive = stock_run(range(50, 100), checkpoint="back")
    assert_weights_close(state, expected)
    assert alive


@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "adamw", "lr": 0.01, "weight_decay": 0.1},
        {"kind": "adamw", "lr": 0.01, "convention": "transformers", "weight_decay": 0.1},
        {"kind": "adam", "lr": 0.003, "bias_correction": False},
        {"kind": "sgd", "lr": 0.1},
    ],
)
def test_a_model_for_the_stock_optimizer_clips_schedules_and_skips(optimizer):
    # The stock operator takes its betas as float32, which these are exactly.
    betas = {"betas": [0.875, 0.9375]} if optimizer["kind"] != "sgd" else {}
    manifest = {key: FULL[key] for key in ("schedule", "clip")} | {"optimizer": optimizer | betas}
    artifacts(manifest)
    assert f"set_learning_rate({optimizer['lr']})" in embed(manifest, "stock")
    (theirs, their_module), (ours, our_module) = load("embedded"), load()
    pairs = [
        (their_module, StockOptimizer("embedded/optimizer_model.onnx", their_module)),
        (our_module, Optimizer(manifest, ours)),
    ]
    pairs[0][1].set_learning_rate(optimizer["lr"])
    for module, stepper in pairs:
        run(module, stepper, range(6))
        module(batch(0)[0], np.full((16, 3), np.nan, "f"))
        stepper.step()
        module.lazy_reset_grad()
        run(module, stepper, range(6, 20))
    assert_weights_close(ours, theirs)
    assert np.isfinite(weights(theirs)["w"]).all()


def test_what_the_stock_optimizer_cannot_do_is_named():
    artifacts(FULL)
    message = embed(FULL, "stock", status=2)
    assert all(part in message for part in ("groups", "ema", "amsgrad"))
    assert not Path("embedded").exists()


def test_it_goes_on_from_the_stock_optimizers_moments_or_refuses_them():
    artifacts(STOCK, optimizer=ADAMW)
    expected, module, stock = stock_run(range(5))
    CheckpointState.save_checkpoint(expected, "saved", include_optimizer_state=True)
    run(module, stock, range(5, 9))
    state, module = load(checkpoint="saved")
    with pytest.raises(OptgraphError, match="stock optimizer's state"):
        Optimizer({"optimizer": "lion"}, state)
    optimizer = Optimizer(STOCK | {"ema": {}}, state)
    assert optimizer.state.step_count == 5
    assert np.array_equal(optimizer.state.ema.get_params()["w"], weights(state)["w"])
    run(module, optimizer, range(5, 9))
    assert_weights_close(state, expected)


def test_it_goes_on_from_an_embedded_step():
    artifacts(FULL)
    embed(FULL, "portable")
    expected, embedded = load("embedded")
    for step in range(8):
        if step == 4:
            CheckpointState.save_checkpoint(expected, "saved")
        embedded(*batch(step), np.array([True]))
    state, module = load(checkpoint="saved")
    run(module, optimizer := Optimizer(FULL, state), range(4, 8))
    assert_weights_close(state, expected)
    assert_close(optimizer.state.ema.get_params()["w"], expected.parameters["optgraph/ema/w"].data)


def test_batches_are_averaged():
    manifest = {"optimizer": {"kind": "sgd", "lr": 0.1}}
    artifacts(manifest)
    (once, first), (twice, second) = load(), load()
    run(first, Optimizer(manifest, once), [0])
    for _ in range(2):
        second(*batch(0))
    Optimizer(manifest, twice).step(2)
    assert_close(weights(twice)["w"], weights(once)["w"])


def test_the_rate_can_be_read_and_set_and_survives_a_record():
    artifacts(FULL)
    state, module = load()
    run(module, optimizer := Optimizer(FULL, state), range(1))
    assert optimizer.get_learning_rate() == 0.01 == optimizer.step().lr
    optimizer.set_learning_rate(0.5)
    optimizer.state.save("record")
    (resumed := Optimizer(FULL, state)).state.load("record")
    assert resumed.get_learning_rate() == 0.5 == resumed.step().lr
    with pytest.raises(OptgraphError, match="lr"):
        resumed.set_learning_rate(-1)


def test_evaluation_and_export_inside_applied_use_the_average():
    artifacts(FULL)
    state, module = load()
    run(module, optimizer := Optimizer(FULL, state), range(8))
    x, target = batch(99)
    last = module.eval()(x, target)
    with optimizer.state.ema.applied():
        averaged = module(x, target)
        module.export_model_for_inferencing("model.onnx", ["y"])
    (y,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
    assert np.square(y - target).mean() == pytest.approx(averaged, 1e-5)
    assert averaged != last == module(x, target)
    exported = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load("model.onnx").graph.initializer
    }
    np.testing.assert_array_equal(exported["w"], optimizer.state.slots["w"]["ema"])
    assert not np.array_equal(exported["mean"], weights(load()[0])["mean"])


def test_mistakes_are_named():
    artifacts(FULL)
    state = CheckpointState.load_checkpoint("plain/checkpoint")
    with pytest.raises(OptgraphError, match="make a Module"):
        Optimizer(FULL, state).step()
    other = {"parameters": {"w": [8, 4], "z": [1], "cold": [3]}, "optimizer": "sgd"}
    cause = r"(?s)model has .*'out'.*manifest has 'z'.*'cold' get no.*'w' is float32 \[4, 8\]"
    with pytest.raises(OptgraphError, match=cause):
        Optimizer(other, state)
    assert "only the manifest has 'z'" in embed(other, "native", status=2)
    with pytest.raises(OptgraphError, match="force=True"):
        artifacts(FULL)


@pytest.mark.parametrize("opset", [13, 22])
def test_models_that_generate_artifacts_chokes_on_are_mended(opset):
    model = forward_model(opset)
    model.ir_version = onnx.IR_VERSION
    norm, tanh = model.graph.node[1], model.graph.node[2]
    tanh.op_type = "Dropout"
    if opset > 17:
        norm.output.extend(["next_mean", "next_variance"])
        norm.attribute.append(onnx.helper.make_attribute("training_mode", 1))
        model.graph.node[3].input[0] = "normed"
        model.graph.node.insert(
            3, onnx.parser.parse_node("normed = LayerNormalization(t, gain, shift)")
        )
    make_artifacts(model, STOCK, "plain", loss="MSELoss")
    state, module = load()
    before = module.eval()(*batch(0))
    run(module.train(), Optimizer(STOCK, state), [0] * 50)
    assert module.eval()(*batch(0)) < before


def test_tensors_that_an_exporter_merged_are_separated_and_unused_ones_left():
    model = forward_model()
    graph = model.graph
    graph.initializer[3].name = "unused"
    graph.node.insert(0, onnx.parser.parse_node("mean = Identity(shift)"))
    graph.node[2].input[4] = "gain"
    assert make_artifacts(model, STOCK, "plain", loss="MSELoss") == [
        "w",
        "gain",
        "shift",
        "out",
        "cold",
    ]
    state, module = load()
    before = weights(state)
    module(*batch(0))
    assert {n for n, x in weights(state).items() if (x != before[n]).any()} == {"mean", "gain.1"}
