"""An optimizer and a storage format that one file registers have all that the built-in ones do."""

import contextlib
import copy
import importlib
import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import optgraph
import optgraph.torch
from optgraph import OptgraphError, optimizers
from optgraph.base import extensions
from optgraph.compiler.codecs import register as register_codec
from optgraph.format import codecs
from optgraph.manifest.resolve import read_manifest
from optgraph.torch.rule_classes import optimizer_class
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    run_command,
    run_python,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SETTINGS = {"lr": 0.1, "alpha": 0.8, "momentum": 0.5, "maximize": True}
RMSPROP = {"parameters": {"w": [5, 7], "b": [33]}, "optimizer": {"kind": "toy_rmsprop", **SETTINGS}}
# A step far below bfloat16's last place, which only the second part can hold.
SLOW = {"lr": 2**-12, "momentum": 0.5}
PLAIN = {"parameters": {"w": {"shape": [5, 7], "dtype": "bfloat16"}}}
PLAIN |= {"optimizer": {"kind": "sgd", **SLOW}, "ema": {"decay": 0.5}}
PAIRED = PLAIN | {"precision": {"master": "toy_pair", "moments": "toy_pair"}}


@contextlib.contextmanager
def registered(name):
    with (
        mock.patch.dict(optimizers.OPTIMIZERS),
        mock.patch.dict(codecs.CODECS),
        mock.patch.dict(extensions._modules),
    ):
        module = importlib.import_module(f"tests.extensions.{name}")
        try:
            assert extensions.modules() == (module.__name__,)
            yield module
        finally:
            del sys.modules[module.__name__]


@pytest.fixture
def rmsprop():
    with registered("toy_rmsprop") as module:
        yield module


@pytest.fixture
def pair():
    with registered("toy_pair") as module:
        yield module


def saved(manifest):
    Path("m.json").write_text(json.dumps(manifest))
    return "m.json"


def assert_resumes(manifest):
    (program, state), (_, resumed) = bound(manifest), bound(manifest)
    train(program, state, range(3))
    state.save("record.safetensors")
    resumed.load("record.safetensors")
    for one in (state, resumed):
        train(program, one, range(3, 6))
    assert_identical(contents(resumed), contents(state))


def step_in_torch(optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.randn(p.shape, generator=generator).bfloat16().to(p.dtype)
    optimizer.step()


@pytest.mark.usefixtures("rmsprop")
class TestAnOptimizer:
    @pytest.mark.parametrize("momentum", [0, 0.5])
    def test_steps_as_torch_does(self, backend, momentum):
        optimizer = RMSPROP["optimizer"] | {"momentum": momentum}
        program = compiled(RMSPROP | {"optimizer": optimizer})
        params = random_params(program)
        theirs = {name: torch.tensor(x) for name, x in params.items()}
        oracle = torch.optim.RMSprop(theirs.values(), **SETTINGS | {"momentum": momentum})
        state = program.bind(params, backend=backend)
        for step in range(4):
            for name, grad in (grads := random_grads(program, step)).items():
                theirs[name].grad = torch.tensor(grad)
            state.step(grads)
            oracle.step()
        for name, p in theirs.items():
            assert_close(params[name], p)
            assert_close(state.slots[name]["s"], oracle.state[p]["square_avg"])
            assert ("b" in state.slots[name]) == bool(momentum)

    def test_its_settings_are_checked(self):
        for optimizer, message in [
            ({"kind": "toy_rmsprop", "alpha": 1}, "alpha: must be at least 0 and below 1"),
            ({"kind": "toy_rmsprop", "betas": [0, 0]}, "setting of adam, not of toy_rmsprop"),
            ({"kind": "adam", "alpha": 0.5}, "setting of rmsprop, not of adam"),
        ]:
            with pytest.raises(OptgraphError, match=message):
                read_manifest(RMSPROP | {"optimizer": optimizer})
        with pytest.raises(OptgraphError, match="alpha.*below 1"):
            bound(RMSPROP)[1].groups["default"].alpha = 1

    def test_records(self):
        assert_resumes(RMSPROP)
        with pytest.raises(OptgraphError, match="the optimizer was toy_rmsprop, and is adam"):
            bound(RMSPROP | {"optimizer": "adam"})[1].load("record.safetensors")

    def test_inspect(self):
        summary = json.loads(run_command("inspect", saved(RMSPROP), "--json"))
        assert summary["memory"] == dict.fromkeys(["param", "s", "b", "grad"], 4 * 68)
        assert "alpha 0.8" in run_command("inspect", "m.json")

    def test_verify(self, rmsprop, monkeypatch):
        run_command("compile", saved(RMSPROP | {"clip": {"norm": 1}}), "-o", "folder")
        assert json.loads(run_command("verify", "folder", "--json"))["verdict"] == "agrees"
        monkeypatch.setattr(rmsprop.toy_rmsprop, "reference", staticmethod(lambda _, p, *rest: p))
        run_command("verify", "folder", status=1)

    def test_verify_names_its_switch(self):
        other = RMSPROP | {"optimizer": RMSPROP["optimizer"] | {"maximize": False}}
        compiled(other).save("other")
        output = run_command("verify", saved(RMSPROP), "other", status=1)
        assert "the loss is minimised in other" in output

    def test_its_class_in_pytorch_follows_torch(self, rmsprop):
        make = optimizer_class(optimizers.find("toy_rmsprop"))
        ours, theirs = torch.ones(5, 7, requires_grad=True), torch.ones(5, 7, requires_grad=True)
        a = make([ours], **SETTINGS)
        b = torch.optim.RMSprop([theirs], **SETTINGS)
        for step in range(4):
            if step == 2:
                saved, a = copy.deepcopy(a.state_dict()), make([ours])
                a.load_state_dict(saved)
            step_in_torch(a, step)
            step_in_torch(b, step)
            assert_close(ours.detach(), theirs.detach())
        for slot, key in (("s", "square_avg"), ("b", "momentum_buffer")):
            assert_close(a.state[ours][slot], b.state[theirs][key])


def paired(x):
    """What the format keeps of a float32 value."""
    high = x.astype(BFLOAT16).astype(np.float32)
    return high + (x - high).astype(BFLOAT16).astype(np.float32)


def slow_sgd(p, grads):
    """With each value stored as a pair. The rate and the momentum multiply exactly."""
    p, m = p.astype(np.float32), np.float32(0)
    for g in grads:
        m = m / 2 + g.astype(np.float32)
        p, m = paired(p - m * SLOW["lr"]), paired(m)
    return p, m


def joined(high, rest):
    return np.asarray(high).astype(np.float32) + np.asarray(rest).astype(np.float32)


@pytest.mark.usefixtures("pair")
class TestACodec:
    def test_steps_keep_what_bfloat16_would_lose(self, backend):
        program = compiled(PAIRED)
        params, grads = random_params(program), [random_grads(program, n) for n in range(12)]
        p, m = slow_sgd(params["w"], [x["w"] for x in grads])
        state = program.bind(params, backend=backend)
        for given in grads:
            state.step(given)
        slots = state.slots["w"]
        np.testing.assert_array_equal(joined(params["w"], slots["param.rest"]), p)
        np.testing.assert_array_equal(joined(slots["m"], slots["m.rest"]), m)
        assert slots["param.rest"].dtype == BFLOAT16 and np.all(p != params["w"])

    def test_a_tensor_with_no_gradient_keeps_its_parts(self, backend):
        two = PAIRED | {"parameters": {"{w,x}": PLAIN["parameters"]["w"]}}
        program, state = bound(two, backend)
        train(program, state, [0, 3])
        before = contents(state)
        state.step({"x": random_grads(program, 0)["x"]})
        kept = [name for name in before if name.endswith("/w") and name != "ema/w"]
        assert len(kept) == 4
        assert_identical(*({name: x[name] for name in kept} for x in (contents(state), before)))

    def test_it_is_refused_where_it_does_not_serve(self):
        with pytest.raises(OptgraphError, match="is for bfloat16, and 'w' is float16"):
            read_manifest(PAIRED | {"parameters": {"w": {"shape": [], "dtype": "float16"}}})
        with pytest.raises(OptgraphError, match="precision.ema: expected one of"):
            read_manifest(PLAIN | {"precision": {"ema": "toy_pair"}})

    def test_records_resume_and_change_precision_both_ways(self):
        assert_resumes(PAIRED)
        (_, first), (_, wide), (_, back) = bound(PAIRED), bound(PLAIN), bound(PAIRED)
        first.load("record.safetensors")
        with pytest.raises(OptgraphError, match="convert=True"):
            wide.load("record.safetensors")
        wide.load("record.safetensors", convert=True)
        wide.save("wide.safetensors")
        back.load("wide.safetensors", convert=True)
        for x in map(contents, (first, back)):
            for own, whole in (("param", "master"), ("m", "m")):
                value = joined(x[f"{own}/w"], x[f"slot/{own}.rest/w"])
                np.testing.assert_array_equal(value, wide.slots["w"][whole])

    def test_inspect(self):
        summary = json.loads(run_command("inspect", saved(PAIRED), "--json"))
        halves = dict.fromkeys(["param", "param.rest", "m", "m.rest", "grad"], 2 * 35)
        assert summary["memory"] == halves | {"ema": 4 * 35}
        assert summary["rounded_stochastically"] == []

    @pytest.mark.parametrize("optimizer", [PLAIN["optimizer"], "adamw"], ids=["sgd", "adamw"])
    def test_verify(self, pair, monkeypatch, optimizer):
        run_command("compile", saved(PAIRED | {"optimizer": optimizer}), "-o", "folder")
        assert json.loads(run_command("verify", "folder", "--json"))["verdict"] == "agrees"
        monkeypatch.setattr(pair.ToyPair, "encode_array", lambda _, x, *rest: (x, 0 * x))
        run_command("verify", "folder", status=1)

    def test_in_pytorch(self):
        model = torch.nn.Linear(7, 5, bias=False).bfloat16()
        manifest = {key: x for key, x in PAIRED.items() if key != "parameters"}
        optimizer = optgraph.torch.Optimizer(model, manifest)
        start, grads = model.weight.detach().float().numpy(), []
        for step in range(6):
            if step == 3:
                content = copy.deepcopy(optimizer.state_dict())
                optimizer = optgraph.torch.Optimizer(model, manifest)
                optimizer.load_state_dict(content)
            step_in_torch(optimizer, step)
            grads.append(model.weight.grad.float().numpy())
        p, m = slow_sgd(start, grads)
        state = {key: x.float() for key, x in optimizer.state[model.weight].items()}
        np.testing.assert_array_equal(model.weight.detach() + state["param.rest"], p)
        np.testing.assert_array_equal(state["momentum_buffer"] + state["momentum_buffer.rest"], m)
        wide = optgraph.torch.SGD(model.parameters(), **SLOW, ema_decay=0.5)
        wide.load_state_dict(optimizer.state_dict())
        assert wide.state[model.weight].keys() == {"step", "master", "momentum_buffer", "ema"}
        np.testing.assert_array_equal(wide.state[model.weight]["master"], p)
        np.testing.assert_array_equal(wide.state[model.weight]["momentum_buffer"], m)


def test_what_is_not_registered_is_refused():
    with registered("toy_rmsprop"):
        bound(RMSPROP)[1].save("record.safetensors")
    with pytest.raises(
        OptgraphError, match="expected one of adam, adamw, sparse_adam, sgd, .*custom, got"
    ):
        read_manifest(RMSPROP | {"optimizer": "toy_rmsprop"})
    with pytest.raises(OptgraphError, match="the optimizer was toy_rmsprop, and is adam"):
        bound(RMSPROP | {"optimizer": "adam"})[1].load("record.safetensors")
    with pytest.raises(OptgraphError, match="precision.moments: expected one of"):
        read_manifest(PAIRED)


def test_a_name_is_registered_once(rmsprop):
    with pytest.raises(OptgraphError, match="already"):
        optimizers.register(rmsprop.toy_rmsprop)
    with pytest.raises(OptgraphError, match="its own name and parts"):
        register_codec(type(codecs.MASTER))


def test_a_spec_is_the_same_in_another_process_that_imports_little(rmsprop):
    manifest = RMSPROP | {"groups": [{"match": "b", "momentum": 0, "eps": 1}], "ema": {}}
    code = f"""
        import sys, {rmsprop.__name__}
        from optgraph.manifest.resolve import read_manifest
        print(read_manifest({manifest}))
        assert not {{"onnx", "onnx_ir", "tvm", "pydantic", "yaml"}} & sys.modules.keys()
    """
    spec = read_manifest(manifest)
    assert pickle.loads(pickle.dumps(spec)) == spec
    for seed in "12":
        assert run_python(code, env=os.environ | {"PYTHONHASHSEED": seed}) == f"{spec!r}\n"
