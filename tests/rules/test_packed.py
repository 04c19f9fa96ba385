"""Moments in 8 bits, and masters that are split into a weight and a rest."""

import hashlib
import json
import math
import struct

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optgraph import OptgraphError, custom
from optgraph.compiler.ir import primitives, rounding
from optgraph.format import codecs
from optgraph.reference.stochastic import fractions, rounded
from tests.support import (
    BFLOAT16,
    PACKED,
    assert_identical,
    bound,
    compiled,
    contents,
    one_tensor,
    random_grads,
    random_params,
    run_command,
    train,
)

EIGHT_BIT = {"moments": "8bit"}
COPY = {"kind": "custom", "graph": custom.trace(lambda grad: {"param": grad})}
SIZE = 4096


def bits(x):
    return struct.unpack("I", struct.pack("f", x))[0]


def number(word):
    return struct.unpack("f", struct.pack("I", word))[0]


def drawn(x, grid, slot):
    key = 0, rounding.number_of("p"), 1, rounding.number_of(slot)
    return rounded(x, grid, fractions(*key, np.arange(len(x)))).astype("f")


def as_documented(values, largest):
    """The codes, scales and decoded values of docs/reference/formats.md, one number at a time."""
    codes, scales, decoded = [], [], []
    for start in range(0, len(values), 64):
        block = values[start : start + 64].tolist()
        levels = [2044 if math.isnan(x) else bits(abs(x)) >> 20 for x in block]
        top = max(levels)
        second = max((x for x in levels if x < min(top, 2040)), default=0)
        base = max(second - (largest - 1), 0)
        scales.append(65536 * top + second)
        for x, level in zip(block, levels, strict=True):
            code, sign = min(max(level - base, 0), largest), -1 if x < 0 else 1
            size = number((top if code == largest else base + code) << 20)
            codes.append(sign * code)
            decoded.append(sign * size if code or largest == 255 else 0)
    return codes, scales, np.array(decoded, "f")


def every_kind_of_block():
    """Narrow and wide ranges at every height, zeros, ties for the top, and what is not finite."""
    rng = np.random.default_rng(0)
    heights = rng.uniform(-126, 127, (200, 1))
    depths = rng.choice([0, 3, 16, 17, 33, 250], (200, 1)) * rng.random((200, 64))
    x = (rng.choice([-1, 1], depths.shape) * 2.0 ** (heights - depths)).astype("f")
    x[np.abs(x) < 2.0**-126] = 0
    x[::3, ::5], x[7], x[8, 1:] = 0, 0, 0
    x[10:20, 3], x[15:30, 40], x[25:35, 9] = np.inf, np.nan, -3.4e38
    x[40] = np.nan
    return x.ravel()[:-27]


@np.errstate(all="ignore")
@pytest.mark.parametrize("slot", ["m", "v"])
def test_8_bits_are_stored_as_documented(backend, slot):
    g = every_kind_of_block()
    g = g if slot == "m" else np.sqrt(np.abs(g))
    optimizer = {"kind": "adam", "betas": [0, 0], "decay": "none"}
    _, state = one_tensor(np.ones(len(g)), backend, optimizer=optimizer, precision=EIGHT_BIT)
    state.step({"p": g})
    value = g if slot == "m" else np.where(g * g < 2.0**-126, 0, g * g)
    codes, scales, decoded = as_documented(drawn(value, "4_bits", slot), {"m": 127, "v": 255}[slot])
    stored = contents(state)
    assert stored[f"{slot}/p"].tolist() == codes
    assert stored[f"slot/{slot}.scales/p"].tolist() == scales
    np.testing.assert_array_equal(state.slots["p"][slot], decoded)


@np.errstate(all="ignore")
@pytest.mark.parametrize("master", ["split16", "split8"])
def test_a_weight_is_its_master_to_nearest_and_the_rest_makes_it_whole(backend, master):
    exact = np.arange(0, 1 << 16, 7, dtype="u4") << 16
    any_bits = np.random.default_rng(0).integers(2**32, size=10_001, dtype="u4")
    edges = np.array([0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF, 1], "u4")
    x = np.concatenate([exact, exact - 1, exact + 0x8000, any_bits, edges]).view("f")
    precision = {"master": master, "grads": "float32"}
    p, state = one_tensor(np.ones(len(x)), backend, "bfloat16", optimizer=COPY, precision=precision)
    state.step({"p": x})
    x = x if master == "split16" else drawn(x, "16_bits", "param")
    is_tie = x.view("u4") & 0xFFFF == 0x8000
    nearest = np.where(is_tie, np.nextafter(x, 2 * x), x).astype(BFLOAT16).astype("f")
    np.testing.assert_array_equal(p.astype("f"), nearest)
    takes_rest = np.isfinite(nearest) & (nearest != 0)
    np.testing.assert_array_equal(state.slots["p"]["master"], np.where(takes_rest, x, nearest))


def test_split16_follows_a_float32_master_to_its_last_bit():
    manifest = {"parameters": {"w": {"shape": [5001], "dtype": "bfloat16"}}, "optimizer": "adamw"}
    (program, split), (_, whole) = (
        bound(manifest | {"precision": {"master": "split16"}}),
        bound(manifest),
    )
    for step in range(300):
        for state in (split, whole):
            state.step(random_grads(program, step))
    assert split.slots["w"]["master"].tobytes() == whole.slots["w"]["master"].tobytes()


def test_split8_keeps_a_slow_weight_decay():
    optimizer = {"kind": "adamw", "lr": 1e-4, "weight_decay": 0.01}
    _, state = one_tensor(
        np.full(SIZE, 1.5), "tvm", "bfloat16", optimizer=optimizer, precision={"master": "split8"}
    )
    for _ in range(2000):
        state.step({"p": np.zeros(SIZE, BFLOAT16)})
    # A step takes a twentieth of the last place of 16 bits.
    lost = 1.5 - state.slots["p"]["master"].astype(float).mean()
    assert lost == pytest.approx(1.5 * (1 - (1 - 1e-6) ** 2000), rel=0.05)


@pytest.mark.parametrize("master", ["split16", "split8"])
def test_an_edited_weight_is_off_by_less_than_its_last_place(backend, master):
    manifest = PACKED | {"precision": {"master": master}}
    program, state = bound(manifest, backend)
    train(program, state, range(3))
    edited = random_params(program, 1)["a"]
    edited[::2] = 0
    state.params["a"][...] = edited
    state.step(random_grads(program, 5), lr=0)
    error = np.abs(state.slots["a"]["master"] - edited.astype("f"))
    assert error.any() and np.all(error <= np.abs(edited.astype("f")) * 2**-8)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, torch's threads would wait for each other at each small step."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def updates(gradients):
    """The largest update and the RMS of the last quarter, in rates: ours, then torch's float32."""
    optimizer = {"kind": "adam", "lr": 1}
    p, state = one_tensor(np.zeros(SIZE), "tvm", optimizer=optimizer, precision=EIGHT_BIT)
    theirs = torch.zeros(SIZE)
    oracle, steps = torch.optim.Adam([theirs], lr=1), []
    for g in gradients:
        theirs.grad = torch.tensor(g := g.astype("f"))
        state.step({"p": g})
        oracle.step()
        steps.append(np.stack([p, theirs.numpy()]))
        p[...] = theirs[...] = 0
    steps = np.array(steps, float)
    return np.abs(steps).max((0, 2)), np.sqrt((steps[-len(steps) // 4 :] ** 2).mean((0, 2)))


def assert_like_float32(gradients):
    largest, late = updates(gradients)
    assert largest[0] <= 1.5 * largest[1]
    assert late[0] == pytest.approx(late[1], rel=0.15)


def outliers(rng):
    sizes = np.where(np.arange(SIZE) % 32, 1e-5, 1e-2)
    return (sizes * rng.standard_normal(SIZE) * (rng.random(SIZE) < 0.1) for _ in range(1000))


def tiny(rng):
    return (3e-7 * rng.standard_normal(SIZE) * (step % 50 == 0) for step in range(400))


def falling(rng):
    return (0.01 ** (step / 1000) * rng.standard_normal(SIZE) for step in range(1000))


@pytest.mark.parametrize("gradients", [outliers, tiny, falling])
def test_hard_gradients_get_float32s_updates(gradients):
    assert_like_float32(gradients(np.random.default_rng(0)))


@settings(max_examples=20)
@given(
    height=st.floats(-10, 8),
    decades=st.floats(0, 4),
    density=st.sampled_from([1, 0.3, 0.03, 0.003]),
    drift=st.sampled_from([0, 0.3, 3]),
)
def test_so_do_gradients_of_any_scale_and_sparsity(height, decades, density, drift):
    rng = np.random.default_rng(0)
    sizes = 10 ** (height - decades * rng.random(SIZE))
    assert_like_float32(
        sizes * (drift + rng.standard_normal(SIZE)) * (rng.random(SIZE) < density)
        for _ in range(400)
    )


def test_steady_gradients_keep_their_mean_step_and_show_the_documented_noise():
    sizes = 10 ** -np.random.default_rng(0).random(SIZE)
    largest, late = updates(sizes for _ in range(400))
    assert largest[0] < 1.7 and late[0] == pytest.approx(1, abs=0.03)


def test_beyond_a_blocks_range_updates_are_too_small_and_never_too_large():
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-7, 7, SIZE)
    largest, late = updates(sizes * rng.standard_normal(SIZE) for _ in range(300))
    assert largest[0] <= 1.5 * largest[1] and late[0] < late[1]


@pytest.mark.parametrize("spike", [[1e15], [np.inf, np.nan, -np.inf], [1e30] * 5])
def test_a_spike_leaves_its_neighbours_as_they_were(backend, spike):
    results = []
    for values in (spike, [1] * len(spike)):
        p, state = one_tensor(np.zeros(SIZE), backend, optimizer="adam", precision=EIGHT_BIT)
        for step in range(3):
            g = np.random.default_rng(step).uniform(1, 2, SIZE).astype("f")
            g[: len(values)] = values if step == 1 else 1
            with np.errstate(all="ignore"):
                state.step({"p": g})
        results.append([x[len(spike) :].tobytes() for x in (p, *state.slots["p"].values())])
    assert results[0] == results[1]


def test_with_a_tiny_eps_v_is_never_0_beside_an_m(backend):
    optimizer = {"kind": "adam", "eps": 1e-30, "lr": 1}
    p, state = one_tensor(np.zeros(SIZE), backend, optimizer=optimizer, precision=EIGHT_BIT)
    for g in (3e-19, 0, 0):
        state.step({"p": np.full(SIZE, g, "f")})
    assert state.slots["p"]["v"].min() > 0 and np.abs(p).max() < 3


def in_layout(params, order):
    return {name: np.array(x, order=order) for name, x in params.items()}


@pytest.mark.parametrize("order", "CF")
def test_back_ends_give_the_same_bits(backend, order):
    """With no norm to sum in another order, only the reference's float64 is left to differ."""
    program, results = compiled(PACKED | {"clip": None}), []
    for one in ("tvm", backend):
        state = program.bind(in_layout(random_params(program), order), backend=one)
        train(program, state, range(5))
        results.append(contents(state))
    if backend != "reference":
        assert_identical(*results)
    for name in ("param/a", "m/a", "v/a", "slot/v.scales/a"):
        assert np.mean(results[0][name] != results[1][name]) < 0.001


def test_threads_change_no_bit():
    manifest = PACKED | {"parameters": {"a{1..2}": {"shape": [301, 1001], "dtype": "bfloat16"}}}
    results = []
    for threads in (1, 3):
        train(*(made := bound(manifest, threads=threads)), range(3))
        results.append(contents(made[1]))
    assert_identical(*results)


def test_a_skipped_step_and_an_absent_gradient_change_nothing(backend):
    program, state = bound(PACKED | {"ema": None}, backend)
    train(program, state, range(3))
    before, grads = contents(state), random_grads(program, 0)
    state.step({"b": grads["b"]})
    grads["b"][0] = np.nan
    assert not state.step(grads).applied
    names = [name for name in before if name.endswith("/a")]
    assert len(names) == 6
    assert_identical(*({name: x[name] for name in names} for x in (before, contents(state))))


def test_slots_read_as_float32_and_small_tensors_keep_it():
    program, state = bound(PACKED)
    grads = random_grads(program, 0, scale=1e-3)
    state.step(grads)
    slots = state.slots["a"]
    assert {key: x.dtype.name for key, x in slots.items()} == dict.fromkeys(
        ["master", "m", "v", "ema"], "float32"
    )
    np.testing.assert_allclose(slots["m"], 0.1 * grads["a"].astype("f"), rtol=1 / 8, atol=1e-8)
    with pytest.raises(ValueError, match="read-only"):
        slots["m"][...] = 0
    state.slots["b"]["m"][...] = 7
    assert np.all(contents(state)["m/b"] == 7)


def test_inspect_counts_the_scales(tmp_path):
    parameters = {"w": {"shape": [64, 100], "dtype": "bfloat16"}}
    manifest = {key: x for key, x in PACKED.items() if key != "ema"} | {"parameters": parameters}
    (path := tmp_path / "m.json").write_text(json.dumps(manifest))
    summary = json.loads(run_command("inspect", path, "--json"))
    assert summary["bytes_per_parameter"] == {"held": 7.125, "moved": 14.25}
    assert summary["rounded_stochastically"] == ["param", "m", "v"]
    assert "m.scales" in run_command("inspect", path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"kind": "adam", "amsgrad": True}}, "cannot hold 'vmax'.*amsgrad"),
        (
            {
                "optimizer": {
                    "kind": "custom",
                    "graph": custom.trace(
                        lambda grad, h: {"param": h, "h": grad}, hidden_states=["h"]
                    ),
                    "hidden_states": ["h"],
                }
            },
            "cannot hold 'h'.*bfloat16",
        ),
        ({"parameters": {"w": {"shape": [9], "dtype": "float16"}}}, "split8.*'w' is float16"),
        ({"parameters": {"w": {"shape": [SIZE], "dtype": "float64"}}}, "8bit.*'w' is float64"),
        ({"precision": {"ema": "8bit"}}, "precision.ema: expected one of"),
        ({"precision": {"moments": "4bit"}}, "8bit"),
    ],
)
def test_what_is_not_sound_is_refused(change, message):
    with pytest.raises(OptgraphError, match=message):
        compiled(PACKED | change)


def test_embed_refuses_them_by_name(tmp_path):
    (path := tmp_path / "m.json").write_text(json.dumps(PACKED))
    assert "moments: 8bit" in run_command("embed", path, "-o", tmp_path / "out", status=2)


def test_the_codecs_are_functions_of_standard_operators_that_never_change():
    model = compiled(PACKED).model
    onnx.checker.check_model(model, full_check=True)
    known = primitives.defined_in(model)
    assert len(known) == 10 and all(name == x for name, x in known.items())
    assert not any(x.domain for f in model.functions if f.name in known for x in f.node)

    def digest(names):
        bodies = [primitives.canonical(primitives.definition(x)) for x in sorted(names)]
        return hashlib.sha256(repr(bodies).encode()).hexdigest()[:16]

    linear = {"linear_places", "linear_scales", "linear_values", "stochastic_whole"}
    assert digest(set(primitives.NAMES) - linear) == "5097c61d8ec16853"
    assert digest(linear) == "2f709b99a7f7fbe3"


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_packing_what_was_unpacked_changes_nothing(dtype):
    x = every_kind_of_block()
    once = codecs.EIGHT_BIT.nearest(np.abs(x) if dtype == "uint8" else x, dtype)
    values = codecs.EIGHT_BIT.decode_array(*once)
    again = codecs.EIGHT_BIT.nearest(values.astype(BFLOAT16), dtype)
    np.testing.assert_array_equal(codecs.EIGHT_BIT.decode_array(*again), values)
