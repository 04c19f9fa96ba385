"""The checkpoint of `optgraph.torch.AdamW` keeps its EMA, masters and counters, both ways."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import optgraph
import optgraph.torch
from optgraph.runtime.records.record import open_record
from tests.support import compiled, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SHAPES = {"0.weight": [4, 3], "0.bias": [4], "1.weight": [4], "1.bias": [4]}
SETTINGS = {"optimizer": {"kind": "adamw", "lr": 0.05}, "clip": {"norm": 1}, "ema": {"decay": 0.5}}


def manifest(dtype="float32", without=(), **more):
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in SHAPES.items()}
    content = {key: value for key, value in SETTINGS.items() if key not in without}
    content |= {"parameters": parameters, **more}
    Path("m.json").write_text(json.dumps(content))
    return compiled(content)


def network(dtype="float32"):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    return model.to(getattr(torch, dtype))


def drop_in(model, buffers=False, named=True):
    params = model.named_parameters() if named else model.parameters()
    optimizer = optgraph.torch.AdamW(params, lr=0.05, max_grad_norm=1, ema_decay=0.5)
    if buffers:
        optimizer.ema.include_buffers(model)
    return optimizer


def run(model, stepper, steps):
    """Step 2 is skipped."""
    for step in steps:
        model.zero_grad()
        x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
        loss = model(x.to(model[0].weight.dtype)).sin().mean()
        (loss * (torch.inf if step == 2 else 1)).backward()
        if isinstance(stepper, torch.optim.Optimizer):
            stepper.step()
        else:
            stepper.step({name: p.grad for name, p in model.named_parameters()})


def trained(dtype="float32", **options):
    run(model := network(dtype), optimizer := drop_in(model, **options), range(4))
    torch.save(optimizer.state_dict(), "in.pt")
    return model, optimizer


def convert(*options):
    return run_command("convert", "in.pt", "--to", "optgraph", "-o", "r", *options)


def exported():
    (ema := optgraph.EMA(decay=0.5)).load("r")
    ema.export("ema.safetensors")
    return load_file("ema.safetensors")


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("options", [(), ("--manifest", "m.json")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_goes_on_exactly_in_a_state_and_back(dtype, options):
    run(expected := network(dtype), whole := drop_in(expected), range(12))
    program, (model, _) = manifest(dtype), trained(dtype)
    assert "Warning" not in convert(*options)
    (state := program.bind(dict(model.named_parameters()))).load("r")
    assert (state.step_count, state.skip_count) == (3, 1)
    run(model, state, range(4, 8))

    state.save("r", params=False)
    assert "Warning" not in run_command("convert", "r", "--to", "torch", "-o", "out.pt")
    (optimizer := drop_in(model)).load_state_dict(torch.load("out.pt", weights_only=True))
    run(model, optimizer, range(8, 12))
    assert_equal(model.state_dict(), expected.state_dict())
    assert_equal(optimizer.state_dict()["state"], whole.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"][0]["optgraph"]["count/skipped"] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_average_is_exported_and_returns_with_its_buffers(dtype):
    model, optimizer = trained(dtype, buffers=True)
    assert "Warning" not in convert()
    averages = optimizer.ema.get_params()
    assert averages.keys() == {*SHAPES, "1.running_mean", "1.running_var"}
    assert_equal(exported(), averages)

    assert "Warning" not in run_command("convert", "r", "--to", "torch", "-o", "out.pt")
    resumed = drop_in(other := copy.deepcopy(model), buffers=True)
    resumed.ema.decay = 0.9
    resumed.load_state_dict(torch.load("out.pt", weights_only=True))
    run(model, optimizer, range(4, 6))
    run(other, resumed, range(4, 6))
    assert_equal(resumed.ema.get_params(), optimizer.ema.get_params())


def test_torchs_own_optimizer_loads_the_way_back_and_its_stale_average_is_pointed_out():
    model, ours = trained()
    convert()
    run_command("convert", "r", "--to", "torch", "-o", "out.pt")
    (theirs := torch.optim.AdamW(model.named_parameters())).load_state_dict(torch.load("out.pt"))
    assert torch.equal(*(x.state[model[0].weight]["exp_avg"] for x in (ours, theirs)))
    run(model, theirs, [5])
    torch.save(theirs.state_dict(), "in.pt")
    assert "averages are those of step 3" in convert("--force")


@pytest.mark.parametrize("options", [(), ("--manifest", "m.json")])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module."])
def test_the_names_of_wrappers_are_removed(prefix, options):
    _, optimizer = trained(buffers=True)
    manifest()
    content = torch.load("in.pt")
    (group,) = content["param_groups"]
    group["param_names"] = [prefix + name for name in group["param_names"]]
    group["optgraph"] = {
        key.replace("/1.", f"/{prefix}1."): x for key, x in group["optgraph"].items()
    }
    torch.save(content, "in.pt")
    convert(*options)
    assert_equal(exported(), optimizer.ema.get_params())


def test_a_manifest_with_no_place_for_them_still_names_and_keeps_the_averages():
    model, optimizer = trained(named=False)
    program = manifest(without=["ema", "clip"])
    assert "keeps its averages, but the manifest has none" in convert("--manifest", "m.json")
    averages = [optimizer.state[p]["ema"] for p in model.parameters()]
    assert_equal(exported(), zip(SHAPES, averages, strict=True))
    (state := program.bind(dict(model.named_parameters()))).load("r")
    assert state.step_count == 3


def test_averaged_buffers_that_the_manifest_lacks_are_pointed_out():
    (model, optimizer), program = trained(buffers=True), manifest()
    output = convert("--manifest", "m.json")
    assert "'1.running_mean', '1.running_var'" in output and "strict=False" in output
    report = (state := program.bind(dict(model.named_parameters()))).load("r", strict=False)
    assert sorted(report.extra) == ["ema/1.running_mean", "ema/1.running_var"]
    assert state.slots["0.bias"]["ema"].tolist() == optimizer.ema.get_params()["0.bias"].tolist()


def test_the_manifest_sets_the_precision_and_may_freeze():
    model, _ = trained("bfloat16")
    precision = {"master": False, "ema": "bfloat16"}
    program = manifest("bfloat16", precision=precision, groups=[{"match": "1.*", "frozen": True}])
    output = convert("--manifest", "m.json")
    assert "keeps its masters" in output and "'1.weight', '1.bias' is left out" in output
    with open_record("r") as record:
        assert record.tensors["ema/0.bias"].dtype == "bfloat16"
    assert program.bind(dict(model.named_parameters())).load("r") == ([], [])


def test_averages_without_their_counter_are_refused():
    trained()
    content = torch.load("in.pt")
    del content["param_groups"][0]["optgraph"]
    torch.save(content, "in.pt")
    output = run_command("convert", "in.pt", "--to", "optgraph", "-o", "r", status=2)
    assert "not their counter" in output
