"""The rules that see rows and columns, or all tensors at once: Muon, Adafactor and Prodigy."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from optgraph import OptgraphError
from optgraph.testing import assert_equivalent
from tests.rules import oracles
from tests.support import (
    PACKED,
    assert_close,
    assert_identical,
    assert_same_update,
    bound,
    compiled,
    contents,
    one_tensor,
    random_grads,
    random_params,
    run_command,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
# Past a tile, a band and a block of a product's sum, each way, and with every kind of tail.
EDGES = {"wide": [201, 403], "tall": [390, 197], "row": [1, 37], "column": [37, 1], "e": [0, 4]}
# Muon's five iterations make what is small in a matrix 485 times larger, and its rounding with it.
PRODUCT_FACTOR = 128
EVERY = {
    "parameters": {"m": [70, 67], "a": [3, 9, 20], "b": [20], "p": [4, 6], "q": [5]},
    "optimizer": {"kind": "muon", "lr": 0.02},
    "groups": [
        {"match": ["a", "b"], "kind": "adafactor"},
        {"match": ["p", "q"], "kind": "prodigy"},
    ],
    "clip": {"norm": 1},
    "ema": {"decay": 0.9},
}


def stepped(optimizer, backend, dtype="float32", **more):
    """The oracles' tensors after the oracles' steps."""
    params = oracles.tensors(None, dtype)
    parameters = {name: {"shape": list(x.shape), "dtype": dtype} for name, x in params.items()}
    program = compiled({"parameters": parameters, "optimizer": optimizer, **more})
    state = program.bind(params, backend=backend)
    for step in range(len(oracles.SCALES)):
        state.step(oracles.tensors(step, dtype))
    return params


def by_pytorch(make, shaped=lambda x: x, dtype="float32"):
    params = {n: torch.tensor(x) for n, x in oracles.tensors(None, dtype).items() if x.size}
    views = {name: x for name, p in params.items() if (x := shaped(p)) is not None}
    optimizer = make(list(views.values()))
    for step in range(len(oracles.SCALES)):
        for name, view in views.items():
            view.grad = shaped(torch.tensor(oracles.tensors(step, dtype)[name]))
        optimizer.step()
    return {name: params[name].numpy() for name in views}


def as_matrix(x):
    return x.view(len(x), -1) if x.ndim > 1 else None


@pytest.mark.parametrize("settings", oracles.groups_of("muon")[::2])
@pytest.mark.slow_on_cuda
def test_muon_is_torchs_in_float64_and_near_it_in_bfloat16(backend, settings, monkeypatch):
    found, start = stepped({"kind": "muon", **settings}, backend), oracles.tensors(None)
    for name, p in by_pytorch(lambda x: torch.optim.Muon(x, **settings), as_matrix).items():
        assert np.linalg.norm(found[name] - p) < 0.03 * np.linalg.norm(p - start[name]), name

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    exact = by_pytorch(lambda x: torch.optim.Muon(x, **settings), as_matrix, "float64")
    rest = {"lr": settings.get("lr", 1e-3), "weight_decay": settings.get("weight_decay", 0.1)}
    exact |= by_pytorch(lambda x: torch.optim.AdamW(x, **rest), lambda x: x if x.ndim < 2 else None)
    assert len(exact) == 4
    for name, p in exact.items():
        assert_same_update(found[name], p, start[name], len(oracles.SCALES), name)


@pytest.mark.parametrize("kind", ["muon", "adafactor"])
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow_on_cuda)]
)
def test_every_edge_of_a_matrix(backend, kind, dtype):
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in EDGES.items()}
    program = compiled({"parameters": parameters, "optimizer": {"kind": kind, "lr": 0.1}})
    changes = []
    for on in (backend, "reference"):
        # From zeros, so that the whole value is the update.
        params = {name: np.zeros(shape, dtype) for name, shape in EDGES.items()}
        state = program.bind(params, backend=on)
        for step in range(2):
            state.step(random_grads(program, step))
        changes.append(contents(state))
    assert np.abs(changes[1]["param/wide"]).min() > 0
    for name, expected in changes[1].items():
        assert_close(changes[0][name], expected, name, factor=8 if kind == "muon" else 1)


@pytest.mark.parametrize("spectrum", ["rank 1", "rank 8", "falling", "tiny", "huge", "zero"])
def test_muon_is_accurate_on_gradients_as_training_gives_them(backend, spectrum):
    """They are far from full rank, which is where the Gram form could lose its digits."""
    rng, side = np.random.default_rng(0), 96
    u, v = (np.linalg.qr(rng.standard_normal((n, side)))[0] for n in (side, 3 * side))
    values = {
        "rank 1": np.arange(side) < 1,
        "rank 8": np.arange(side) < 8,
        "falling": np.geomspace(1, 1e-5, side),
        "tiny": np.full(side, 1e-30),
        "huge": np.full(side, 1e30),
        "zero": np.zeros(side),
    }[spectrum]
    grad, results = ((u * values) @ v.T).astype("f"), []
    program = compiled({"parameters": {"w": grad.shape}, "optimizer": {"kind": "muon", "lr": 1}})
    for on in (backend, "reference"):
        results.append(np.zeros_like(grad))
        program.bind({"w": results[-1]}, backend=on).step({"w": grad})
    assert np.isfinite(results[0]).all() and results[0].any() == grad.any()
    assert_close(*results, factor=PRODUCT_FACTOR)


def test_a_batch_is_its_matrices_alone(backend):
    parameters = {"experts": [3, 9, 4, 5], **{f"{n}": [9, 4, 5] for n in range(3)}}
    groups = [{"match": "experts", "batch_axes": 1}]
    program = compiled({"parameters": parameters, "optimizer": "muon", "groups": groups})

    def alike(tensors):
        return tensors | {f"{n}": x.copy() for n, x in enumerate(tensors["experts"])}

    state = program.bind(params := alike(random_params(program)), backend=backend)
    for step in range(3):
        state.step(alike(random_grads(program, step)))
    assert_close(params["experts"], np.stack([params[f"{n}"] for n in range(3)]))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"warmup_init": True, "beta1": 0.9, "weight_decay": 0.1},
        {"relative_step": False, "scale_parameter": False, "lr": 0.1, "clip_threshold": 0.5},
        {"relative_step": False, "lr": 0.1, "decay_rate": -0.5, "eps": (0.1, 2), "beta1": 0.5},
    ],
)
@pytest.mark.slow_on_cuda
def test_adafactor_follows_transformers(backend, settings):
    from transformers.optimization import Adafactor

    found = stepped({"kind": "adafactor", "convention": "transformers", **settings}, backend)
    for name, p in by_pytorch(lambda x: Adafactor(x, **settings)).items():
        assert_same_update(found[name], p, oracles.tensors(None)[name], len(oracles.SCALES), name)


def prodigy_settings():
    """Each switch and number both ways, in fewer runs than all their combinations take."""
    return [{"d0": 1e-3}, *(oracles.groups_of("prodigy")[n] for n in (0, 6, 11, 20, 29))]


@pytest.mark.parametrize("settings", prodigy_settings())
@pytest.mark.slow_on_cuda
def test_prodigy_follows_its_package(backend, settings):
    """On a real loss, since on noise its estimate would never grow."""
    from prodigyopt import Prodigy

    ours, targets = oracles.tensors(None, "float64"), oracles.tensors(0, "float64")
    theirs = {name: torch.tensor(x) for name, x in ours.items()}
    parameters = {name: {"shape": list(x.shape), "dtype": "float64"} for name, x in ours.items()}
    manifest = {"parameters": parameters, "optimizer": {"kind": "prodigy", **settings}}
    # The package decays even a group whose rate is 0, and with no average it steps it.
    rests = {"lr": 0} if "betas" not in settings else {}
    manifest["groups"] = [{"match": "conv", **rests}]
    state, resting = compiled(manifest).bind(ours, backend=backend), theirs["conv"]
    moving = [p for p in theirs.values() if p is not resting]
    oracle = Prodigy([{"params": moving}, {"params": [resting], **rests}], **settings)
    for _ in range(12):
        state.step({name: np.array(p - targets[name]) for name, p in ours.items()})
        for name, p in theirs.items():
            p.grad = p - torch.tensor(targets[name])
        oracle.step()
    d = float(contents(state)["overall/d"])
    assert d == pytest.approx(oracle.param_groups[0]["d"], rel=1e-9)
    assert d > 2 * oracle.defaults["d0"]
    for name, p in theirs.items():
        assert_close(ours[name], p.numpy(), name, factor=100)


@pytest.mark.parametrize(
    "precision",
    [
        {"moments": "bfloat16", "master": False},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"master": "split16"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_on_cuda
def test_absent_and_summed_gradients_in_16_bits(backend, precision):
    parameters = {n: {"shape": x, "dtype": "bfloat16"} for n, x in EVERY["parameters"].items()}
    manifest = EVERY | {"parameters": parameters, "precision": precision}
    (program, state), (_, reference) = bound(manifest, backend), bound(manifest, "reference")
    for one in (state, reference):
        train(program, one, range(4))
    found = contents(state)
    for name, expected in contents(reference).items():
        if expected.dtype.kind not in "iu":
            assert_close(found[name], expected, name, "bfloat16")


def test_a_skipped_step_and_an_absent_gradient_change_nothing(backend):
    program, state = bound(EVERY | {"ema": None}, backend)
    train(program, state, range(3))
    before, grads = contents(state), random_grads(program, 9)
    assert not state.step(grads | {"b": grads["b"] * np.float32("nan")}).applied
    state.step({})
    after = contents(state)
    lasting = [name for name in before if not name.startswith("count/")]
    assert_identical(*({name: x[name] for name in lasting} for x in (before, after)))


def test_threads_change_no_bit():
    manifest = {"parameters": EDGES | {"a": [300, 700]}, "optimizer": "muon"}
    manifest["groups"] = [{"match": "a", "kind": "adafactor"}]
    pairs = [bound(manifest, threads=threads) for threads in (1, 3)]
    for program, state in pairs:
        train(program, state, range(3))
    assert_identical(*(contents(state) for _, state in pairs))


@pytest.mark.parametrize("kind", ["muon", "adafactor"])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_any_order_in_memory(backend, kind, order):
    program, state = bound({"parameters": {"w": [6, 5, 3, 4]}, "optimizer": kind}, backend)
    w = random_params(program)["w"].transpose(order).copy().transpose(np.argsort(order))
    other = program.bind({"w": w}, backend=backend)
    for one in (state, other):
        train(program, one, range(4))
    for name, expected in contents(state).items():
        assert_close(contents(other)[name], expected, name)


def test_adafactor_holds_nothing_of_a_tensors_size():
    program = compiled({"parameters": {"w": [2048, 2048]}, "optimizer": "adafactor"})
    params, grads = random_params(program), random_grads(program, 0)
    program.bind(params)
    tracemalloc.start()
    program.bind(params).step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < params["w"].nbytes / 8


@pytest.mark.parametrize(
    "manifest",
    [
        EVERY,
        PACKED | {"optimizer": "muon"},
        pytest.param(EVERY | {"precision": {"moments": "bfloat16"}}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_commands(manifest):
    Path("m.json").write_text(json.dumps(manifest))
    run_command("compile", "m.json", "-o", "folder")
    assert "product" in run_command("inspect", "folder")
    assert json.loads(run_command("verify", "folder", "--json"))["verdict"] == "agrees"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("muon", {"kind": "muon", "ns_steps": 4}),
        ("muon", {"kind": "muon", "nesterov": False}),
        ("muon", {"kind": "muon", "adjust_lr_fn": "match_rms_adamw"}),
        ("muon", {"kind": "muon", "batch_axes": 1}),
        ("adafactor", {"kind": "adafactor", "convention": "transformers"}),
        ("adafactor", {"kind": "adafactor", "maximize": True}),
        ("prodigy", {"kind": "prodigy", "safeguard_warmup": True}),
    ],
)
def test_verify_tells_them_apart(a, b):
    first, same, second = (
        compiled({"parameters": {"w": [4, 5, 6]}, "optimizer": x}) for x in (a, a, b)
    )
    assert_equivalent(first, same)
    with pytest.raises(AssertionError, match="differ"):
        assert_equivalent(first, second)


@pytest.mark.parametrize(
    ("optimizer", "group", "message"),
    [
        ("adafactor", {"beta1": 0.9}, "beta1: is a setting of `convention: transformers`"),
        ({"kind": "adafactor", "convention": "transformers", "lr": 1}, {}, "chooses the rate"),
        ("adafactor", {"batch_axes": 1}, "batch_axes: is a setting of muon, not of adafactor"),
        ("muon", {"ns_steps": 2.5}, "ns_steps"),
        ("muon", {"ns_coefficients": [1, 2]}, "expected three numbers"),
        ("prodigy", {"beta3": 0.5}, "give beta3 to all of prodigy's groups"),
        ("prodigy", {"decouple": False}, "may differ only in their numbers"),
    ],
)
def test_a_bad_setting_is_refused(optimizer, group, message):
    manifest = {"parameters": {"a": [3, 3], "b": [3, 3]}, "optimizer": optimizer}
    with pytest.raises(OptgraphError, match=message):
        compiled(manifest | {"groups": [{"match": "a", **group}]})


def test_a_record_refuses_another_shape_with_as_many_rows():
    manifests = [{"parameters": {"w": x}, "optimizer": "adafactor"} for x in ([4, 6], [4, 5])]
    bound(manifests[0], "reference")[1].save("record.safetensors")
    with pytest.raises(OptgraphError, match=r"col_var/w. is float32 \[1, 6\]"):
        bound(manifests[1], "reference")[1].load("record.safetensors")


def test_groups_cannot_differ_in_what_an_overall_state_reads():
    manifest = {"parameters": {"a": [3], "b": [3]}, "optimizer": "prodigy"}
    with pytest.raises(OptgraphError, match="cannot differ in d_coef"):
        compiled(manifest | {"groups": [{"match": "a", "d_coef": 4}]})
    _, state = bound(manifest | {"groups": [{"name": "a", "match": "a", "lr": 2}]})
    state.groups["a"].d0 = 0.1
    with pytest.raises(OptgraphError, match="cannot differ in d0"):
        state.step()
    state.groups["default"].d0 = 0.1
    assert state.step().applied


def test_adafactor_bears_a_spike_beside_an_unused_row(backend):
    from transformers.optimization import Adafactor

    (grad := np.full((6, 5), 1e6, "f"))[0] = 0
    (theirs := torch.ones(6, 5)).grad = torch.tensor(grad)
    Adafactor([theirs]).step()
    optimizer = {"kind": "adafactor", "convention": "transformers"}
    p, state = one_tensor(np.ones((6, 5)), backend, optimizer=optimizer)
    state.step({"p": grad})
    assert_close(p, theirs.numpy())


@pytest.mark.parametrize(("shape", "has_peer"), [([9, 8], True), ([9], False), ([9, 2, 2], False)])
def test_bench_times_torchs_muon_only_where_it_runs(shape, has_peer):
    Path("m.json").write_text(json.dumps({"parameters": {"w": shape}, "optimizer": "muon"}))
    assert ("torch-default" in run_command("bench", "m.json", "--seconds", "0.01")) == has_peer
