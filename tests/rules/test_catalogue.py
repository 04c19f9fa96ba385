"""The optimizers besides Adam and SGD, and several kinds in one step."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from optgraph import OptgraphError, custom
from optgraph.format import values
from optgraph.manifest.resolve import read_manifest
from optgraph.optimizers import OPTIMIZERS, common_range
from optgraph.testing import assert_equivalent
from optgraph.verify.symbolic.expressions import Expressions, Leaf
from optgraph.verify.symbolic.smt import Formula
from tests.rules import oracles
from tests.support import (
    assert_close,
    assert_identical,
    assert_same_update,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


# SOAP's first basis is partly arbitrary on these shapes, so test_soap.py has its cases.
KINDS = [kind for kind in oracles.KINDS if kind != "soap"]


def mixed(kinds=KINDS, shape=(5, 7), **more):
    """A tensor for each kind, which is named after it, and one for AdamW."""
    return {
        "parameters": {name: list(shape) for name in (*kinds, "rest")},
        "optimizer": {"kind": "adamw", "lr": 0.1, "eps": 0.5},
        "groups": [{"name": kind, "match": kind, "kind": kind} for kind in kinds],
        **more,
    }


FULL = mixed(clip={"norm": 1}, ema={"decay": 0.9})


@pytest.fixture(scope="module")
def optax_results(tmp_path_factory):
    path = tmp_path_factory.mktemp("optax") / "results"
    subprocess.run([sys.executable, oracles.__file__, path], check=True)
    return pickle.loads(path.read_bytes())


# test_matrices.py has these: torch's Muon is bfloat16, and all of Prodigy's groups act together.
# NorMuon's oracle is in test_muon_variants.py.
@pytest.mark.parametrize("kind", [x for x in KINDS if x not in ("muon", "prodigy", "normuon")])
@pytest.mark.slow_on_cuda
def test_each_equals_its_oracle(backend, kind, request):
    groups = oracles.groups_of(kind)
    if kind in oracles.IN_OPTAX:
        results = request.getfixturevalue("optax_results")[kind]
    else:
        results = [oracles.in_pytorch(kind, settings) for settings in groups]

    def in_each_group(step):
        tensors = oracles.tensors(step).items()
        return {f"{n}.{name}": np.array(x) for n in range(len(groups)) for name, x in tensors}

    params = in_each_group(None)
    manifest = {"parameters": {name: list(x.shape) for name, x in params.items()}}
    manifest["groups"] = [{"match": f"{n}.*", **settings} for n, settings in enumerate(groups)]
    state = compiled(manifest | {"optimizer": kind}).bind(params, backend=backend)
    for step in range(len(oracles.SCALES)):
        state.step(in_each_group(step))
    for n, expected in enumerate(results):
        for name, p in expected.items():
            start, label = oracles.tensors(None)[name], f"{name} with {groups[n]}"
            assert_same_update(params[f"{n}.{name}"], p, start, len(oracles.SCALES), label)


def test_kinds_share_one_clip_skip_and_average(backend):
    program, state = bound(FULL, backend)
    # With no clip or average of their own, and each from its own defaults.
    alone = {kind: {"kind": kind} for kind in KINDS} | {"rest": FULL["optimizer"]}
    params = random_params(program)
    states = {
        name: compiled({"parameters": {name: [5, 7]}, "optimizer": optimizer}).bind(
            {name: params[name]}, backend="reference"
        )
        for name, optimizer in alone.items()
    }
    averages = {}
    for step in range(4):
        grads = random_grads(program, step)
        assert not state.step(grads | {"lion": grads["lion"] * np.float32("inf")}).applied
        norm = np.linalg.norm(list(grads.values()))
        assert state.step(grads).grad_norm == pytest.approx(norm, rel=1e-6)
        for name, own in states.items():
            own.step({name: grads[name] / (norm + np.float32(1e-6))})
            evaluated = own.fork()
            if name == "schedule_free_adamw":
                evaluated.eval()
            weights = evaluated.params[name]
            averages[name] = 0.9 * averages.get(name, weights) + 0.1 * weights
    for name, start in random_params(program).items():
        assert_same_update(state.params[name], params[name], start, 4, name)
        assert_close(state.slots[name]["ema"], averages[name], name)


def test_a_record_resumes_and_knows_each_tensors_kind(backend):
    (program, state), (_, resumed) = bound(FULL, backend), bound(FULL, backend)
    state.groups["ademamix"].betas = 0.5, 0.6, 0.7
    train(program, state, range(3))
    state.save("record.safetensors")
    resumed.load("record.safetensors")
    assert resumed.groups["ademamix"].betas == (0.5, 0.6, 0.7)
    for one in (state, resumed):
        train(program, one, range(3, 6))
    assert_identical(contents(resumed), contents(state))
    # Its slots have the same names and shapes as AdamW's.
    groups = [x for x in FULL["groups"] if x["kind"] != "stable_adamw"]
    with pytest.raises(OptgraphError, match="was stable_adamw, and is adamw, for 'stable_adamw'"):
        bound(FULL | {"groups": groups}, "reference")[1].load("record.safetensors")


def test_a_scalar_state_goes_with_its_tensor(backend):
    manifest = {"parameters": {"a": [3], "b": [3], "c": [3]}, "optimizer": "nadam"}
    manifest["groups"] = [{"match": "c", "betas": [0.5, 0.9], "maximize": True}]
    (_, state), grad = bound(manifest, backend), np.ones(3, "f")
    for names in ("ac", "a", "a"):
        state.step(dict.fromkeys(names, grad))
    state.save("record.safetensors")
    _, other = bound(manifest | {"parameters": {"c": [3], "a": [3], "b": [3]}}, backend)
    other.load("record.safetensors")
    mu = 1 - 0.96 ** (0.004 * np.arange(1, 4)) / 2
    found = [float(np.asarray(other.slots[name]["mu_product"])) for name in "abc"]
    assert found == pytest.approx([np.prod(0.9 * mu), 0, 0.5 * mu[0]], rel=1e-14)


@pytest.mark.slow
def test_the_commands():
    Path("m.json").write_text(json.dumps(FULL))
    run_command("compile", "m.json", "-o", "folder")
    assert "lion, lr 0.0001" in run_command("inspect", "folder")
    assert json.loads(run_command("verify", "folder", "--json"))["verdict"] == "agrees"
    bound(FULL, "reference")[1].save("record.safetensors")
    refusal = run_command("convert", "record.safetensors", "--to", "torch", "-o", "x.pt", status=2)
    assert "rmsprop, not Adam" in refusal


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ("adam", "radam", "the rule is Adam in A, and RAdam in B"),
        ("rmsprop", {"kind": "rmsprop", "maximize": True}, "the loss is maximised in B"),
        (
            "nadam",
            {"kind": "nadam", "decoupled_weight_decay": True},
            "comes before the update in B",
        ),
        ("lamb", "stable_adamw", "differ"),
    ],
)
def test_verify_tells_them_apart(a, b, cause):
    with pytest.raises(AssertionError, match=cause):
        assert_equivalent(*(compiled({"parameters": {"w": [9]}, "optimizer": x}) for x in (a, b)))


@pytest.mark.parametrize("clip", [{}, {"clip": {"norm": 1e-9}}])
@pytest.mark.slow
def test_verify_lets_lions_sign_go_either_way_where_16_bit_gradients_cancel_it(clip):
    manifest = {"parameters": {"w": {"shape": [64, 70], "dtype": "bfloat16"}}, "ema": {}} | clip
    manifest |= {"optimizer": "lion", "precision": {"moments": "8bit", "master": "split8"}}
    Path("m.json").write_text(json.dumps(manifest))
    assert json.loads(run_command("verify", "m.json", "--json"))["verdict"] == "agrees"


def test_a_proof_does_not_hold_a_custom_rules_number_to_a_built_in_ones_range():
    leaf = Expressions().make("Leaf", (), "float64", Leaf("hyper/r", "default", -1.0))
    assert not [line for line in Formula([leaf], ()).lines if "assert" in line]


def test_a_proof_may_assume_the_widest_range_that_a_name_has():
    assert common_range("beta1") == values.BETA
    assert common_range("alpha") == values.NOT_NEGATIVE


def test_a_key_of_other_kinds_is_not_held_to_the_first_ones_range():
    graph = custom.trace(lambda param, grad, alpha: {"param": param - alpha * grad})
    manifest = {"parameters": {"w": [3]}, "groups": [{"match": "w", "alpha": 5}]}
    own = {"kind": "custom", "graph": graph, "hyperparameters": {"alpha": 2}}
    assert read_manifest(manifest | {"optimizer": own}).groups[0].hyper["alpha"] == 5
    with pytest.raises(OptgraphError, match="alpha: is a setting of rmsprop, not of adamw"):
        read_manifest(manifest | {"optimizer": "adamw"})


def test_a_custom_rule_beside_a_built_in_one(backend):
    def scaled(param, grad, lr, loss):
        return {"param": param - lr * loss * grad}

    optimizer = {"kind": "custom", "graph": custom.trace(scaled), "lr": 0.5}
    params = {"lion": np.zeros(3, "f"), "rest": np.zeros(3, "f")}
    manifest = mixed(["lion"], [3]) | {"optimizer": optimizer}
    state = compiled(manifest).bind(params, backend=backend)
    state.step({name: np.full(3, 2, "f") for name in params}, loss=3)
    assert (params["rest"] == -3).all() and (params["lion"] == np.float32(-1e-4)).all()


IN_A_BYTE = ["rmsprop", "nadam", "radam", "lion", "lamb", "stable_adamw", "schedule_free_adamw"]
IN_A_BYTE += ["muon", "adafactor", "adopt"]


@pytest.mark.slow_on_cuda
def test_8_bit_moments_stay_near_float32(backend):
    manifest = mixed(IN_A_BYTE, (67, 71))
    manifest["parameters"]["adafactor"] = [67 * 71]  # a matrix's state is small as it is
    changes = []
    for precision, on in (({}, "reference"), ({"moments": "8bit"}, backend)):
        program, state = bound(manifest | {"precision": precision}, on)
        for step in range(12):
            state.step({name: x + 1 for name, x in random_grads(program, step).items()})
        changes.append({n: state.params[n] - x for n, x in random_params(program).items()})
    for name, (wide, packed) in ((name, [x[name] for x in changes]) for name in IN_A_BYTE):
        # Muon raises a momentum's small directions, and the rounding in them too.
        share = 0.1 if name == "muon" else 0.06
        assert 0 < np.linalg.norm(packed - wide) < share * np.linalg.norm(wide), name


@pytest.mark.parametrize("kind", sorted({*oracles.KINDS} - {*IN_A_BYTE}))
def test_8_bits_are_refused_where_they_are_not_sound(kind):
    with pytest.raises(OptgraphError, match=f"`moments: 8bit` cannot hold.*group '{kind}'"):
        read_manifest(mixed([kind], precision={"moments": "8bit"}))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"kind": "lion", "eps": 0.1}, "eps: is a setting of adam, not of lion"),
        ({"kind": "ademamix", "betas": [0.9, 0.99]}, "expected three numbers"),
        ({"kind": "lion", "betas": [0.9, 0.99, 0.9]}, "expected two numbers"),
        ({"kind": "rmsprop", "alpha": 5}, "alpha: must be at least 0 and at most 1"),
        (
            {"kind": "lamb", "mask": None},
            "unknown key 'mask'; the keys here are convention, lr, betas, eps, ",
        ),
        ({"kind": "loin"}, "did you mean 'lion'"),
        ({"kind": "custom"}, "a custom optimizer needs a `graph`"),
        ({"kind": "lion", "frozen": True}, "kind: has no effect on a frozen group"),
        (
            {"kind": "rmsprop", "centered": True, "precision": {"moments": "bfloat16"}},
            "variance v - m\\^2 can be negative",
        ),
    ],
)
def test_a_bad_group_is_refused(group, message):
    with pytest.raises(OptgraphError, match=message):
        read_manifest(mixed(["lion"]) | {"groups": [{"match": "lion", **group}]})


def test_only_a_group_of_the_same_kind_inherits():
    groups = [{"match": "lion", "kind": "AdamW"}, {"match": "lamb", "kind": "adam"}]
    same, other, default = read_manifest(mixed(["lion", "lamb"]) | {"groups": groups}).groups
    assert (same.rule, same.hyper) == (default.rule, default.hyper)
    assert (other.rule, other.hyper) == OPTIMIZERS["adam"].resolve({})
