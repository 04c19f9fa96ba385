"""Rules that decompose matrices, and states of every shape, in PyTorch's optimizers."""

import contextlib
import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import optgraph.torch
from optgraph import OptgraphError
from optgraph.torch.distributed import deepspeed
from tests.rules.linear_rules import assorted
from tests.support import ROOT, assert_close, spec_of
from tests.warm import run_ranks

Assorted = optgraph.torch.optimizer_class(assorted)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 5, bias=False), nn.Linear(5, 5, bias=False))


def train(model, optimizer, steps, around=contextlib.nullcontext):
    for step in steps:
        x = torch.randn(8, 9, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x).tanh().square().sum().backward()
        with around(step):
            optimizer.step()
    return [p.detach().clone() for p in model.parameters()]


def plain_run():
    return train(model := network(), Assorted(model.parameters()), range(5))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_torch_decomposes_and_follows_the_reference(monkeypatch):
    shapes, qr = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda x: shapes.append(tuple(x.shape)) or qr(x))
    optimizer = Assorted((model := network()).named_parameters())
    weights = {name: p.detach().numpy().copy() for name, p in model.named_parameters()}
    expected = optimizer.program.bind(weights, backend="reference")
    for step in range(4):
        train(model, optimizer, [step])
        expected.step({name: p.grad.numpy() for name, p in model.named_parameters()})
    assert shapes == [(2, 5, 5)] * 2
    for name, p in model.named_parameters():
        assert_close(p.detach(), weights[name], name)
    state = {key: tuple(x.shape) for key, x in optimizer.state[model[0].weight].items()}
    assert state.items() >= {"basis": (5, 5), "turned": (9, 5), "size": (1, 1)}.items()


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference_mode", "autocast", "another default device"],
)
def test_torchs_modes_change_nothing(mode):
    def around(step):
        """The first decomposition runs in the mode, and the second outside it."""
        return mode() if step == 1 else contextlib.nullcontext()

    found = train(model := network(), Assorted(model.parameters()), range(5), around)
    assert_same(found, plain_run())


@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_a_run_resumes_exactly(way):
    train(model := network(), optimizer := Assorted(model.parameters()), range(3))
    if way == "state_dict":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = Assorted(model.parameters())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif way == "pickle":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        model, optimizer = copy.deepcopy((model, optimizer))
    assert_same(train(model, optimizer, range(3, 5)), plain_run())


def test_a_step_in_backward_is_the_ordinary_one():
    found = train(model := network(), Assorted(model.parameters(), in_backward=True), range(5))
    assert all(p.grad is None for p in model.parameters())
    for ours, wanted in zip(found, plain_run(), strict=True):
        assert_close(ours, wanted)


@pytest.mark.parametrize("make", [optgraph.torch.SOAP, Assorted])
def test_deepspeeds_flat_partitions_are_refused(make):
    spec = spec_of(make(network().parameters()).program)
    with pytest.raises(OptgraphError, match="(soap|assorted) needs whole tensors"):
        deepspeed.refuse_wrong(deepspeed.Replacement(deepspeed.Layout.PARTITIONS), spec)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), [("soap", {}), ("muon", {"split_rows": [4, 1]})])
def test_an_averaged_buffer_gets_no_squares_and_no_pieces(kind, settings):
    (model := network()).register_buffer("table", torch.ones(300, 7))
    groups = [{"params": model.parameters(), "kind": kind, **settings}]
    optimizer = optgraph.torch.AdamW(groups, ema_decay=0.5)
    optimizer.ema.include_buffers(model)
    train(model, optimizer, [0])
    model.table.fill_(3)
    train(model, optimizer, [1])
    with optimizer.ema.applied():
        assert (model.table == 2).all()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < 4 * 300 * 300


@pytest.mark.slow
def test_ranks_follow_one_process_across_a_checkpoint(tmp_path):
    script = ROOT / "tests/torch_optimizer/decomposing_ranks.py"
    for count, jobs in ((2, ["saving", "replicas"]), (3, ["resuming", "columns"])):
        result = run_ranks(count, script, tmp_path, *jobs)
        assert result.returncode == 0 and result.stdout.count("agreed") == 2 * count, result.stderr


@pytest.mark.filterwarnings("ignore:backward raised an error")
@pytest.mark.parametrize("in_backward", [False, True])
def test_after_a_failed_decomposition_only_a_checkpoint_goes_on(monkeypatch, in_backward):
    def fail(x):
        raise RuntimeError("did not converge")

    model, unbroken = network(), network()
    train(unbroken, Assorted(unbroken.parameters()), range(4))
    optimizer = Assorted(model.parameters(), in_backward=in_backward)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with monkeypatch.context() as patch:
        for library in (torch, np):
            patch.setattr(library.linalg, "eigh", fail)
            patch.setattr(library.linalg, "qr", fail)
        with pytest.raises(OptgraphError, match="in float64 too: did not converge"):
            train(model, optimizer, range(4))
    for use in (optimizer.step, optimizer.state_dict):
        with pytest.raises(OptgraphError, match="an earlier step failed"):
            use()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(model, optimizer, range(4))
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
