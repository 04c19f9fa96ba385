"""Muon's momentum in 8 bits, and every rule's 8 bits on a language model's gradients."""

import json
import math
import pickle
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import optgraph
import optgraph.torch
from optgraph.compiler.ir.rounding import number_of
from optgraph.format import codecs
from optgraph.reference.stochastic import fractions
from tests.rules import language_model
from tests.rules.test_packed import EIGHT_BIT, bits, drawn, every_kind_of_block, number
from tests.support import BFLOAT16, ROOT, compiled, contents, one_tensor, run_command, run_python

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
MUON = {"parameters": {"w": [67, 71]}, "optimizer": "muon", "precision": EIGHT_BIT}
OLD = ROOT / "tests/fixtures/muon-8bit-second-release"


def as_documented(values):
    """The codes, scales and decoded values of docs/reference/formats.md, one number at a time."""
    draws = fractions(
        0, number_of("p"), 1, number_of("slot/velocity.codes"), np.arange(len(values))
    )
    codes, scales, decoded = [], [], []
    for start in range(0, len(values), 64):
        block = values[start : start + 64]
        levels = [0x7FC0 if math.isnan(x) else bits(abs(x)) >> 16 for x in block]
        top = max(levels)
        second = max((x for x in levels if x < min(top, 0x7F80)), default=0)
        scales.append(65536 * top + second)
        largest, bound = (np.float32(number(x << 16)) for x in (top, second))
        for x, level, draw in zip(block, levels, draws[start:], strict=False):
            place = 127 if level > second else abs(x) / (bound or 1) * np.float32(126)
            sign = -1 if x < 0 else 1
            # The old codes are zeros.
            nearest = abs(math.floor(sign * place + np.float32(0.5)))
            code = math.floor(float(place) + draw) if place < 0.5 else nearest
            codes.append(sign * code)
            decoded.append(sign * (largest if code == 127 else np.float32(code) / 126 * bound))
    return codes, scales, np.array(decoded, "f")


def muon_on(shape, backend, momentum):
    optimizer = {"kind": "muon", "momentum": momentum}
    return one_tensor(np.ones(shape), backend, optimizer=optimizer, precision=EIGHT_BIT)[1]


@np.errstate(all="ignore")
def test_it_is_stored_as_documented(backend):
    g = every_kind_of_block()
    state = muon_on((53, 241), backend, momentum=0)
    state.step({"p": g.reshape(53, 241)})
    codes, scales, decoded = as_documented(drawn(g, "bfloat16", "slot/velocity"))
    stored = contents(state)
    assert stored["slot/velocity/p"].ravel().tolist() == codes
    assert stored["slot/velocity.linear.scales/p"].tolist() == scales
    np.testing.assert_array_equal(state.slots["p"]["velocity"].ravel(), decoded)


def test_a_slow_average_keeps_its_mean_and_forgets():
    g = np.tile(np.linspace(-1, 1, 241, dtype="f") ** 3, (53, 1))
    state = muon_on(g.shape, "tvm", momentum=0.99)
    for _ in range(600):
        state.step({"p": g})
    g[:, ::2] = 0
    for _ in range(600):
        state.step({"p": g})
    # Rounded to nearest, an average this slow would stop 50 codes short.
    assert np.abs(state.slots["p"]["velocity"].mean(0) - g[0]).max() < 3 / 126


@np.errstate(all="ignore")
def test_a_shard_that_is_saved_as_bfloat16_gets_its_codes_back():
    x = np.random.default_rng(0).standard_normal(1 << 16).astype("f") ** 3
    once = codecs.LINEAR.nearest(x, "int8")
    again = codecs.LINEAR.nearest(codecs.LINEAR.decode_array(*once).astype(BFLOAT16), "int8")
    for found, expected in zip(again, once, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_a_sharded_state_resumes_with_the_same_bits():
    run_python("""
        import copy, torch, torch.distributed as dist, optgraph.torch
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        models = [fully_shard(torch.nn.Linear(71, 67, bias=False)) for _ in range(2)]
        muons = [optgraph.torch.Muon(x.parameters(), precision={"moments": "8bit"}) for x in models]

        def step(place, seed):
            torch.manual_seed(seed)
            muons[place].zero_grad()
            models[place](torch.randn(8, 71)).square().sum().backward()
            muons[place].step()
            return models[place].weight.full_tensor()

        step(0, 0), step(0, 1)
        content = copy.deepcopy(muons[0].state_dict())
        assert content["state"][0].keys() == {"momentum_buffer", "step"}
        models[1].load_state_dict(models[0].state_dict())
        muons[1].load_state_dict(content)
        assert torch.equal(step(0, 2), step(1, 2))
        dist.destroy_process_group()
    """)


def assert_is_the_old_momentum(found):
    """Within half a step of the new code."""
    expected = np.load(OLD / "momentum.npy").astype("f")
    np.testing.assert_allclose(found, expected, rtol=0, atol=np.abs(expected).max() / 252)


def from_old_record(program, path=OLD / "record.safetensors"):
    state = program.bind({"w": np.zeros((67, 71), "f")})
    state.load(path)
    assert_is_the_old_momentum(state.slots["w"]["velocity"])
    return contents(state)


def test_an_old_record_and_an_old_folder_take_the_linear_code():
    for program in (compiled(MUON), optgraph.load(OLD / "folder")):
        stored = from_old_record(program)
        assert "slot/velocity.linear.scales/w" in stored and stored["count/steps"] == 3
    assert "velocity.linear.scales" in run_command("inspect", OLD / "folder")


def test_an_old_c_hosts_buffers_load_and_an_old_record_converts():
    save_file(load_file(OLD / "record.safetensors"), "buffers.safetensors")
    from_old_record(compiled(MUON), "buffers.safetensors")
    Path("m.json").write_text(json.dumps(MUON))
    source = OLD / "record.safetensors"
    run_command("convert", source, "--to", "optgraph", "--manifest", "m.json", "-o", "new")
    assert "slot/velocity.linear.scales/w" in load_file("new")
    from_old_record(compiled(MUON), "new")


def torchs_muon(precision=EIGHT_BIT):
    model = torch.nn.ParameterDict({"w": torch.zeros(67, 71)})
    return model, optgraph.torch.Muon(model.named_parameters(), precision=precision)


@pytest.mark.parametrize("source", ["state_dict", "pickle"])
def test_an_old_state_in_pytorch_takes_the_linear_code(source):
    if source == "pickle":
        optimizer = pickle.loads((OLD / "optimizer.pickle").read_bytes())
    else:
        (optimizer := torchs_muon()[1]).load_state_dict(torch.load(OLD / "state-dict.pt"))
    content, (model, wide) = optimizer.state_dict(), torchs_muon(None)
    assert "momentum_buffer.linear.scales" in content["state"][0]
    wide.load_state_dict(content)
    assert_is_the_old_momentum(wide.state[model["w"]]["momentum_buffer"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_old_codes_that_a_partial_load_leaves_without_scales_are_refused():
    _, optimizer = torchs_muon()
    content, old = optimizer.state_dict(), torch.load(OLD / "state-dict.pt")["state"][0]
    for key in old.keys() & content["state"][0].keys():
        content["state"][0][key].copy_(old[key])
    with pytest.raises(optgraph.OptgraphError, match="dcp_to_torch_save"):
        optimizer.load_state_dict(content)


LEARNING = {"kind": "muon", "lr": 0.02}
OTHER_RULES = [
    {"kind": "adamw", "lr": 3e-3},
    {"kind": "sgd", "lr": 0.1, "momentum": 0.9},
    {"kind": "rmsprop", "lr": 1e-3, "momentum": 0.5},
    {"kind": "nadam", "lr": 3e-3},
    {"kind": "radam", "lr": 6e-3},
    {"kind": "lion", "lr": 1e-3},
    {"kind": "lamb", "lr": 1e-2},
    {"kind": "stable_adamw", "lr": 3e-3},
    {"kind": "schedule_free_adamw", "lr": 5e-3, "warmup_steps": 10},
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", OTHER_RULES, ids=lambda settings: settings["kind"])
def test_a_language_model_learns_as_well_in_8_bits_under_each_other_rule(settings):
    wide, packed = (
        language_model.trained(settings, moments, 0, 300).final_loss()
        for moments in ("float32", "8bit")
    )
    assert 0 < abs(packed - wide) < 0.01


@pytest.mark.slow
def test_muons_update_stays_near_float32s():
    *_, errors = language_model.update_errors(LEARNING, 200)
    print(errors)
    assert 0 < max(errors) < 0.25


@pytest.mark.slow
def test_a_language_model_under_muon_ends_within_the_spread_of_float32s_seeds():
    wide, packed = (
        [language_model.trained(LEARNING, moments, seed, 300).final_loss() for seed in range(5)]
        for moments in ("float32", "8bit")
    )
    print(wide, packed)
    assert min(wide) < statistics.mean(packed) < max(wide)
    assert all(abs(a - b) < (max(wide) - min(wide)) / 2 for a, b in zip(wide, packed, strict=True))
