"""State in 16 bits, rounded stochastically."""

import json

import numpy as np
import onnx
import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning, custom
from optgraph.api.program import compiled_step
from optgraph.api.step import CompiledStep
from optgraph.base import dtypes
from optgraph.compiler.ir import primitives, rounding
from optgraph.format.artifact import Artifact
from optgraph.reference.stochastic import fractions, rounded
from tests.rules.custom_rules import RULES
from tests.support import (
    BFLOAT16,
    LEAN,
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    one_tensor,
    random_params,
    run_command,
    train,
)

MANIFEST = {
    "parameters": {
        "a": {"shape": [33_001], "dtype": "bfloat16"},
        "b": {"shape": [7, 5], "dtype": "float16"},
        "c": [300],
        "s": {"shape": [], "dtype": "bfloat16"},
        "e": [0, 2],
    },
    "optimizer": {"kind": "adamw", "amsgrad": True},
    "clip": {"norm": 1},
    "ema": {"decay": 0.9, "update_every": 2},
    "precision": LEAN,
}
COPY = {"kind": "custom", "graph": custom.trace(lambda grad: {"param": grad})}
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def stored(x, dtype, backend):
    """What a parameter with no master holds after a step that sets it to `x`."""
    precision = {"master": False, "grads": "float32", "seed": 7}
    p, state = one_tensor(np.zeros(len(x)), backend, dtype, optimizer=COPY, precision=precision)
    state.step({"p": x})
    return p


@each_dtype
def test_kernels_and_the_graph_round_every_kind_of_number_alike(backend, dtype):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        exact = np.arange(1 << 16, dtype=np.uint16).view(dtypes.NUMPY[dtype]).astype("f").view("u4")
        any_bits = rng.integers(2**32, size=20_003, dtype="u4")
        near_half = (rng.standard_normal(20_000) * 2.0 ** rng.integers(-30, 18, 20_000)).astype("f")
        x = np.concatenate([exact, exact - 1, any_bits, near_half.view("u4")]).view("f")
        key = 7, rounding.number_of("p"), 1, rounding.number_of("param")
        expected = rounded(x, dtype, fractions(*key, np.arange(len(x)))).astype("f")
        np.testing.assert_array_equal(stored(x, dtype, backend).astype("f"), expected)
    np.testing.assert_array_equal(expected[: len(exact)], exact.view("f"))


@each_dtype
@pytest.mark.parametrize("value", [1.0001, -2.7, 0.999, 3e-6, 1e-39])
def test_the_result_is_a_neighbour_and_its_mean_is_the_value(dtype, value):
    x = np.full(1 << 20, value, "f")
    results = stored(x, dtype, "tvm").astype(float)
    low, high = results.min(), results.max()
    nearest = np.array(low, dtypes.NUMPY[dtype])
    gap = float(np.nextafter(nearest, np.array(np.inf, nearest.dtype))) - low
    assert low <= x[0] < low + gap and high in (low, low + gap)
    assert abs(results.mean() - x[0]) < 4 * gap / 2 / len(x) ** 0.5


def test_draws_are_uniform_and_unrelated_along_everything_that_keys_them():
    count = 1 << 16
    keys = np.array([3, 5, 11, 17, 29])[:, None] + np.zeros(count, int)
    for varied in range(5):
        along = keys + np.arange(count) * (np.arange(5) == varied)[:, None]
        draws = fractions(*along)
        tally = np.bincount((draws * 64).astype(int))
        assert ((tally - count / 64) ** 2 / (count / 64)).sum() < 120  # 63 degrees of freedom
        for lag in (1, 2, 16, 384, 768, 4096):
            assert abs(np.corrcoef(draws[lag:], draws[:-lag])[0, 1]) < 5 / count**0.5, (varied, lag)
    steps = np.arange(count)
    two_slots = [fractions(3, 5, steps, slot, np.array(9)) for slot in (1, 2)]
    assert abs(np.corrcoef(*two_slots)[0, 1]) < 5 / count**0.5


def assert_mean(array, expected):
    values = np.asarray(array, float)
    error = values.std() / values.size**0.5
    assert abs(values.mean() - expected) < 4 * error < 0.01 * expected


@pytest.mark.slow_on_cuda
def test_a_bfloat16_average_moves_in_the_mean(backend):
    size = 1024
    p, state = one_tensor(np.full(size, 2), backend, "bfloat16", ema={}, precision=LEAN)
    state.slots["p"]["ema"][...] = 1
    state.ema.copy_from({"p": np.ones(size, BFLOAT16)})
    for _ in range(1000):
        state.step()
    assert state.slots["p"]["ema"].dtype == BFLOAT16 and (p == 2).all()
    assert_mean(state.slots["p"]["ema"], 2 - 0.999**1000)


@each_dtype
@pytest.mark.slow_on_cuda
def test_small_decay_adds_up_in_the_mean_with_no_master(backend, dtype):
    optimizer = {"kind": "adamw", "weight_decay": 0.1}
    p, state = one_tensor(np.ones(1024), backend, dtype, optimizer=optimizer, precision=LEAN)
    for _ in range(1000):
        state.step({"p": np.zeros_like(p)})
    assert "master" not in state.slots["p"]
    assert_mean(p, (1 - 1e-4) ** 1000)


def test_an_average_of_rounded_weights_is_not_drawn_along_with_them():
    """With the same bits for both, the average would rise only when its weight does."""
    precision = LEAN | {"grads": "float32"}
    p, state = one_tensor(
        np.ones(4096), "tvm", "bfloat16", optimizer=COPY, ema={"decay": 0.99}, precision=precision
    )
    for _ in range(1000):
        state.step({"p": np.full(4096, target := 1 + 2**-7 / 4, "f")})
    assert abs(state.slots["p"]["ema"].astype(float).mean() - target) < 2**-7 / 30
    assert len(np.unique(p)) == 2


@pytest.mark.parametrize("rule", [None, "lamb", pytest.param("lstm", marks=pytest.mark.slow)])
@pytest.mark.slow_on_cuda
def test_back_ends_draw_the_same_bits_and_resume_exactly(rule, backend, tmp_path):
    manifest = MANIFEST
    if rule:  # whose kernels are long, and would be built for each dtype
        parameters = {name: MANIFEST["parameters"][name] for name in "as"}
        manifest = MANIFEST | {"optimizer": RULES[rule][0], "parameters": parameters}
    (program, state), (_, expected) = bound(manifest, backend), bound(manifest, "reference")
    for run in (state, expected):
        train(program, run, range(3))
    for name, array in contents(state).items():
        if dtypes.is_narrow(array.dtype.name):
            assert (array != contents(expected)[name]).sum() <= 1 + array.size / 100, name
            assert_close(array, contents(expected)[name], name)
    state.save(tmp_path / "r")
    (resumed := program.bind(random_params(program, 9), backend=backend)).load(tmp_path / "r")
    for run in (state, resumed):
        train(program, run, range(3, 6))
    assert_identical(contents(resumed), contents(state))


def after_training(manifest, **options):
    program, state = bound(manifest, **options)
    train(program, state, range(4))
    return contents(state)


def test_only_the_seed_changes_the_bits():
    manifest = MANIFEST | {"parameters": {"{a,b}": {"shape": [140_001], "dtype": "bfloat16"}}}
    one = after_training(manifest, threads=1)
    assert_identical(after_training(manifest, threads=2), one)
    other = after_training(manifest | {"precision": LEAN | {"seed": 1}})
    assert 0.1 < (other["m/a"] != one["m/a"]).mean() < 0.9


def test_a_skipped_step_and_an_absent_gradient_round_nothing(backend):
    program, state = bound(MANIFEST, backend)
    train(program, state, range(3))
    before = contents(state)
    assert not state.step({"c": np.full(300, np.inf, "f")}).applied
    state.step({})
    for name, array in contents(state).items():
        if name.startswith(("param/", "m/", "v/", "ema/")):
            assert array.tobytes() == before[name].tobytes(), name


def test_groups_have_their_own_precision_and_inspect_counts_the_bytes(tmp_path):
    manifest = {
        "parameters": {"{a,b}": {"shape": [100], "dtype": "bf16"}},
        "optimizer": "adamw",
        "ema": {},
        "precision": LEAN,
    }
    groups = [{"match": "b", "precision": {"master": True, "moments": "float32"}}]
    slots = bound(manifest | {"groups": groups})[1].slots
    kinds = {name: {slot: x.dtype.name for slot, x in slots[name].items()} for name in "ab"}
    assert kinds["a"] == dict.fromkeys(("m", "v", "ema"), "bfloat16")
    assert kinds["b"] == dict.fromkeys(("master", "m", "v"), "float32") | {"ema": "bfloat16"}
    manifest |= {"clip": {"norm": 1}}
    for precision, held, moved in (({}, 20, 40), (LEAN, 10, 20)):
        (path := tmp_path / "m.json").write_text(json.dumps(manifest | {"precision": precision}))
        summary = json.loads(run_command("inspect", path, "--json"))
        assert summary["bytes_per_parameter"] == {"held": held, "moved": moved}
    assert "Rounded stochastically: param, m, v, ema" in run_command("inspect", path)


@pytest.mark.parametrize(
    ("settings", "arithmetic"),
    [
        ({"ema": {}, "precision": {"ema": "float16"}}, "underflow.*under 6.1e-05"),
        ({"ema": {"decay": 0.999999}}, "EMA can stall.*may stop 5.96% short"),
        ({"optimizer": {"kind": "adam", "betas": [0.9, 0.9999999]}}, "moment can stall"),
        ({"optimizer": {"kind": "adam", "lr": 1e-9}}, "over 0.017 may not move"),
        ({"optimizer": {"kind": "adam", "eps": 1e-40}}, "0/0"),
    ],
)
def test_settings_that_lose_updates_are_warned_of(settings, arithmetic):
    manifest = {"parameters": {"w": [3]}, "optimizer": "adam"} | settings
    with pytest.warns(OptgraphWarning, match=arithmetic):
        compiled(manifest)
    compiled(manifest | {"parameters": {"w": {"shape": [3], "dtype": "float64"}}, "precision": {}})


def test_the_rounding_is_a_named_function_of_standard_operators():
    model = compiled(MANIFEST).model
    onnx.checker.check_model(model, full_check=True)
    assert list(primitives.defined_in(model)) == ["stochastic_bfloat16", "stochastic_float16"]
    for function in model.functions[:2]:
        assert function.name.startswith("stochastic_") and not any(x.domain for x in function.node)


def test_kernels_refuse_a_rounding_that_was_edited():
    program = compiled(MANIFEST)
    model = program.model
    next(x for x in model.functions[0].node if x.output == ["raised"]).op_type = "Sub"
    with pytest.raises(OptgraphError, match="cannot lower.*stochastic_bfloat16"):
        CompiledStep(Artifact(compiled_step(program).spec, model.SerializeToString())).kernels()


def test_two_such_steps_merge_into_one_model():
    def host(opset):
        return onnx.parser.parse_model(f'<opset_import: ["": {opset}]> g () => () {{}}')

    program, model = compiled(MANIFEST), host(18)
    for prefix in ("one/", "two/"):
        program.merge_into(model, prefix)
    onnx.checker.check_model(model, full_check=True)
    assert len(primitives.defined_in(model)) == 4
    with pytest.raises(OptgraphError, match="needs 18"):
        program.merge_into(host(17))


def test_in_pytorch():
    def run(reload_at):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 40), torch.nn.BatchNorm1d(40)).bfloat16()
        manifest = {"optimizer": "adamw", "ema": {}, "precision": LEAN}
        optimizer = optgraph.torch.Optimizer(model, manifest)
        for step in range(6):
            if step == reload_at:
                saved, optimizer = optimizer.state_dict(), optgraph.torch.Optimizer(model, manifest)
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            model(torch.randn(5, 9).bfloat16()).exp().mean().backward()
            optimizer.step()
        return {"weight": model[0].weight, **optimizer.state[model[0].weight]}

    straight, resumed = run(None), run(3)
    assert straight["exp_avg"].dtype == straight["ema"].dtype == torch.bfloat16
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_in_pytorch_a_wider_state_loads_with_a_warning_and_leaves_no_master():
    model = torch.nn.Linear(3, 4).bfloat16()
    wide, lean = (
        optgraph.torch.Optimizer(model, {"optimizer": "adamw", "precision": x}) for x in ({}, LEAN)
    )
    with pytest.warns(OptgraphWarning, match="'master'.*rounded to 16 bits"):
        lean.load_state_dict(wide.state_dict())
    assert lean.state[model.weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    wide.load_state_dict(lean.state_dict())


def test_an_average_alone_resumes_exactly_from_its_own_record(backend, tmp_path):
    manifest = {"parameters": {"w": [1003]}, "ema": {"decay": 0.5}, "precision": LEAN}
    (_, state), (_, resumed), (_, expected) = (bound(manifest, x) for x in ("tvm", "tvm", backend))
    for run in (state, expected):
        run.step()
    state.ema.save(tmp_path / "r")
    resumed.ema.load(tmp_path / "r")
    for run in (resumed, expected):
        run.params["w"][...] = 3
        run.step()
    assert resumed.slots["w"]["ema"].tobytes() == expected.slots["w"]["ema"].tobytes()
    wide = bound(manifest | {"precision": {}})[1]
    wide.ema.load(tmp_path / "r", convert=True)
    assert (wide.slots["w"]["ema"] == state.slots["w"]["ema"]).all()
