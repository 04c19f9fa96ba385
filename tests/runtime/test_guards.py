"""zclip against its package, and adagc and skip_spikes against their equations."""

import statistics

import numpy as np
import pytest

from optgraph import OptgraphError
from tests.support import (
    assert_close,
    assert_identical,
    assert_states_close,
    bound,
    compiled,
    contents,
    random_grads,
    run_command,
)

# With this rule, a step takes the clipped gradient off the weight.
PLAIN = {
    "parameters": {name: {"shape": [n], "dtype": "float64"} for name, n in (("a", 9), ("b", 4))},
    "optimizer": {"kind": "sgd", "lr": 1},
}
ZCLIP = {"clip": {"kind": "zclip", "warmup_steps": 8, "norm": 5}}
ADAGC = {"clip": {"kind": "adagc", "warmup_steps": 4}}
SPIKES = {"skip_spikes": {"window": 12, "sigmas": 3, "loss": True}}
GUARDS = {"zclip": ZCLIP, "adagc": ADAGC, "skip_spikes": SPIKES}


def gradients(program, step):
    """Noisy ones with spikes, of which some are small enough for a fixed clip to miss."""
    return random_grads(program, step, {3: 9, 14: 30, 20: 1.2, 27: 1e4}.get(step, 0.3))


def take(state, grads, **options):
    """The gradients as the rule got them."""
    before = {name: x.copy() for name, x in state.params.items()}
    state.step(grads, **options)
    return {name: before[name] - x for name, x in state.params.items()}


def test_zclip_is_that_of_its_package(backend):
    torch, zclip = pytest.importorskip("torch"), pytest.importorskip("zclip")
    program, state = bound(PLAIN | ZCLIP, backend)
    model = torch.nn.ParameterDict({n: torch.from_numpy(x.copy()) for n, x in state.params.items()})
    oracle, clipped_steps = zclip.ZClip(warmup_steps=8, max_grad_norm=5), []
    for step in range(40):
        grads = gradients(program, step)
        for name, grad in grads.items():
            model[name].grad = torch.from_numpy(grad.copy())
        oracle.step(model)
        used = take(state, {name: 4 * x for name, x in grads.items()}, grad_scale=4)
        for name in grads:
            assert_close(used[name], model[name].grad.numpy(), f"{name} in step {step}", "float32")
        if not np.allclose(used["a"], grads["a"]):
            clipped_steps.append(step)
    assert {3, 14, 27} <= set(clipped_steps) and len(clipped_steps) < 8
    assert_close(contents(state)["overall/zclip:mean"], oracle.mean, dtype="float32")
    assert_close(contents(state)["overall/zclip:variance"], oracle.var, dtype="float32")


def test_zclips_defaults_are_its_packages():
    oracle = pytest.importorskip("zclip").ZClip()
    _, state = bound(PLAIN | {"clip": "zclip"}, "reference")
    keys = ("alpha", "z_thresh", "eps", "warmup_steps")
    expected = {f"clip_{key}": getattr(oracle, key) for key in keys}
    assert dict(state.hyper) == expected | {"clip_norm": oracle.max_grad_norm}


def test_adagc_follows_its_equations(backend):
    program, state = bound(PLAIN | ADAGC, backend)
    usual, seen = {}, dict.fromkeys("ab", 0)
    for step in range(30):
        grads = gradients(program, step)
        if step in (0, 9):
            del grads["b"]
        used = take(state, grads)
        for name, grad in grads.items():
            norm, seen[name] = np.linalg.norm(grad), seen[name] + 1
            if seen[name] <= 4:
                expected = grad * min(1, 1 / (norm + 1e-8))
                usual[name] = min(usual.get(name, np.inf), np.linalg.norm(expected))
            else:
                expected = grad * min(1, 1.05 * usual[name] / norm)
                usual[name] = 0.98 * usual[name] + 0.02 * np.linalg.norm(expected)
            assert_close(used[name], expected, f"{name} in step {step}", factor=100)
    assert_close(contents(state)["scalar/adagc:norm"], [usual["a"], usual["b"]])


def test_adagc_does_not_freeze_a_tensor_whose_first_gradients_are_zero(backend):
    program, state = bound(PLAIN | ADAGC, backend)
    for step in range(10):
        grads = gradients(program, 0)
        used = take(state, grads | {"b": grads["b"] * (step > 6)})
    assert_close(used["b"], grads["b"], factor=100)


def test_skip_spikes_follows_its_equations(backend):
    program, state = bound(PLAIN | SPIKES, backend)
    norms, losses, skipped = [], [], []
    for step in range(45):
        # From step 32 on the gradients stay larger, which must not be skipped for ever.
        grads = {n: x * (20 if step >= 32 else 1) for n, x in gradients(program, step).items()}
        loss = 9.0 if step == 24 else 1 + np.sin(step) / 10
        before = contents(state)
        report = state.step(grads, loss=loss)
        expected = len(norms) >= 5 and any(
            x - statistics.mean(last[-12:]) > 3 * statistics.stdev(last[-12:])
            for x, last in ((report.grad_norm, norms), (loss, losses))
        )
        assert report.applied != expected, step
        norms.append(report.grad_norm)
        losses.append(loss)
        if expected:
            skipped.append(step)
            after = contents(state)
            changed = {name for name in after if not np.array_equal(after[name], before[name])}
            assert {name for name in changed if "spikes:" not in name} == {"count/skipped"}
    assert {14, 24, 27} <= set(skipped) and state.skip_count == len(skipped) < 8


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_learns_nothing_from_gradients_that_are_not_finite(guard, backend):
    program, state = bound(PLAIN | GUARDS[guard], backend)
    for step in range(12):
        state.step(gradients(program, step), loss=1)
        before = contents(state)
        state.step({name: x * np.nan for name, x in gradients(program, step).items()}, loss=1)
        after = contents(state)
        for name in before.keys() - {"count/skipped", "count/applied"}:
            np.testing.assert_array_equal(after[name], before[name], name)


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_resumes_exactly(guard, tmp_path):
    (program, state), (_, resumed) = (bound(PLAIN | GUARDS[guard], "reference") for _ in "ab")
    for step in range(30):
        if step == 13:
            state.save(tmp_path / "run")
            resumed.load(tmp_path / "run")
        for each in (state, resumed):
            each.step(gradients(program, step + (step < 13 and each is resumed)), loss=1)
    assert_identical(contents(resumed), contents(state))
    assert guard.removeprefix("skip_") in run_command("inspect", tmp_path / "run")


def test_adagc_steps_each_tensor_alone_with_the_same_bits():
    (program, whole), (_, in_parts) = (bound(PLAIN | ADAGC) for _ in "ab")
    for step in range(16):
        grads = gradients(program, step)
        grads["a"][0] *= np.inf if step == 7 else 1
        whole.step(grads)
        with in_parts.stepping() as stepping:
            for name in "ba":
                stepping.apply({name: grads[name]})
    assert_identical(contents(in_parts), contents(whole))


@pytest.mark.parametrize("guard", ["zclip", "skip_spikes"])
def test_the_guards_of_whole_steps_name_the_clips_that_work_in_parts(guard):
    _, state = bound(PLAIN | GUARDS[guard])
    with pytest.raises(OptgraphError, match=f"{guard}.*adagc"), state.stepping(loss=1):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lamb", "prodigy", "muon", "adafactor"])
@pytest.mark.parametrize("clip", [ZCLIP, ADAGC])
def test_guards_go_with_rules_that_have_sums_and_matrices(optimizer, clip, backend):
    manifest = {"parameters": {"a": [6, 4], "b": [3, 5]}, "optimizer": optimizer} | SPIKES | clip
    (program, state), (_, expected) = bound(manifest, backend), bound(manifest, "reference")
    for step in range(16):
        reports = [x.step(gradients(program, step), loss=1) for x in (state, expected)]
        assert reports[0].applied == reports[1].applied
    assert state.skip_count
    assert_states_close(contents(state), contents(expected))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"clip": "zklip"}, "did you mean 'zclip'"),
        ({"clip": {"kind": "zclip", "beta": 0.9}}, "clip.beta: has no effect on zclip"),
        ({"clip": {"kind": "adagc", "scope": "tensor"}}, "clip.scope: has no effect on adagc"),
        ({"clip": {"norm": 1, "alpha": 0.9}}, "without `kind: zclip`"),
        ({"clip": "zclip", "skip_nonfinite": "tensor"}, "cannot go with a global clip"),
        ({"skip_spikes": True, "skip_nonfinite": False}, "must be true with `skip_spikes`"),
        ({"skip_spikes": {"window": 3}}, "at least 8"),
        ({"skip_spikes": "often"}, "expected true or false"),
        ({"skip_spikes": True, "optimizer": None, "ema": {}}, "no effect without an `optimizer`"),
    ],
)
def test_mistakes(keys, problem):
    with pytest.raises(OptgraphError, match=problem):
        compiled(PLAIN | keys)


def test_skip_spikes_that_is_off_changes_nothing():
    graphs = [compiled(PLAIN | keys).model for keys in ({}, {"skip_spikes": False})]
    assert graphs[0].SerializeToString() == graphs[1].SerializeToString()
