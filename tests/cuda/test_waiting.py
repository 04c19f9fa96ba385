"""An ordinary step of PyTorch's optimizers leaves the host free to run ahead of the card."""

import contextlib

import pytest
import torch

import optgraph.torch
from optgraph import custom
from optgraph.format.contract import SHARED
from optgraph.torch.distributed import ranks as _ranks
from tests.cuda import torch_extras
from tests.cuda.waiting import IS_EMULATED, no_waiting

pytestmark = pytest.mark.gpu
CLIPPED = {"max_grad_norm": 1.0, "ema_decay": 0.5}


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    if IS_EMULATED:
        torch_extras.install(monkeypatch)


def values(seed, device):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in [(7, 9), (5,)]]


def parameters(device):
    return list(map(torch.nn.Parameter, values(0, device)))


def watched(device, step):
    """The first steps make the tables, and have a real card load torch's kernels."""
    return no_waiting() if device == "cuda" and step > 1 else contextlib.nullcontext()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7, check_device=False)


def train_scaled(device, options, scales, overflowing, unscale_first=False):
    """Gives the optimizer and its reports."""
    optimizer = optgraph.torch.AdamW(params := parameters(device), 0.1, eps=0.1, **options)
    # A torch without CUDA turns the other kind off. Both keep their tensors beside the loss.
    scaler, reports = torch.amp.GradScaler("cpu" if IS_EMULATED else device), []
    scaler.scale(torch.ones(()).to(device))
    for step, scale in enumerate(scales):
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        for p, grad in zip(params, values(step + 1, "cpu"), strict=True):
            p.grad = (grad / 4 * scale).to(device)
        if step == overflowing:
            params[1].grad.fill_(torch.inf)
        if unscale_first:
            scaler.unscale_(optimizer)
            # This hides the overflow from all but the scaler.
            params[1].grad.clamp_(-9, 9)
        with watched(device, step):
            scaler.step(optimizer)
        scaler.update(scale)
        reports.append(optimizer.report)
    return optimizer, reports


def assert_same_runs(found, expected):
    (ours, our_reports), (theirs, their_reports) = found, expected
    assert_same(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert_same(*(x.state_dict()["param_groups"][0][SHARED] for x in (ours, theirs)))
    for one, other in zip(our_reports, their_reports, strict=True):
        assert (one.applied, one.lr) == (other.applied, other.lr)
        assert one.grad_norm == pytest.approx(other.grad_norm, nan_ok=True)


@pytest.mark.parametrize("options", [{}, CLIPPED, {"skip_nonfinite": "tensor"}])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_the_scaler_is_obeyed_on_the_card(options, unscale_first):
    scales = [1024.0, 1024.0, 1024.0, 3.0]
    runs = [train_scaled(x, options, scales, 2, unscale_first) for x in ("cuda", "cpu")]
    assert [report.applied for report in runs[0][1]] == [True, True, False, True]
    assert_same_runs(*runs)


@pytest.mark.parametrize("options", [{}, CLIPPED | {"max_grad_norm": 1e-3}])
def test_extreme_scales_give_what_they_give_on_the_cpu(options):
    scales = [2.0**127, 2.0**-130, 2.0**127, 0.0, 2.0**-130]
    runs = [train_scaled(device, options, scales, None) for device in ("cuda", "cpu")]
    assert [report.applied for report in runs[0][1]] == [True, True, True, False, True]
    assert_same_runs(*runs)


def test_the_skip_for_the_scaler_ends_with_the_scaler():
    optimizer, _ = train_scaled("cuda", {}, [8.0], None)
    (weight := optimizer.param_groups[0]["params"][0]).grad.fill_(torch.nan)
    optimizer.step()
    assert optimizer.report.applied and weight.detach().cpu().isnan().all()


def train(device, manifest, arguments):
    """`arguments` gives those of a step, from the optimizer and the step's number."""
    model = torch.nn.ParameterList(parameters(device))
    model.register_buffer("mean", torch.zeros(3).to(device))
    optimizer = optgraph.torch.Optimizer(model, manifest)
    for step in range(3):
        for p, grad in zip(model, values(step + 1, device), strict=True):
            p.grad = grad
        given = arguments(optimizer, step)
        with watched(device, step):
            optimizer.step(**given)
    return model.state_dict()


def test_a_rate_on_the_card_is_read_there():
    def trained(device):
        def set_rate(optimizer, step):
            optimizer.param_groups[0]["lr"] = torch.tensor(0.5**step).to(device)
            return {}

        schedule = {"kind": "linear", "total_steps": 5}
        return train(device, {"optimizer": "sgd", "schedule": schedule}, set_rate)

    assert_same(trained("cuda"), trained("cpu"))


def damped(param, grad, lr, loss):
    return {"param": param - lr * grad / (1 + loss)}


@pytest.mark.parametrize("is_distributed", [False, True])
def test_the_loss_and_the_statistics_stay_on_the_card(monkeypatch, is_distributed):
    if is_distributed:  # The other rank has the same numbers.
        monkeypatch.setattr(_ranks, "is_distributed", lambda: True)
        monkeypatch.setattr(_ranks, "_all_reduce", lambda tensor: 2 * tensor)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)

    def trained(device):
        def arguments(optimizer, step):
            replicas = [torch.arange(3.0).add(step + n).to(device) for n in range(2)]
            return {"loss": torch.tensor(step + 1.0).to(device), "stats": {"mean": replicas}}

        rule = {"kind": "custom", "graph": custom.trace(damped), "lr": 0.1}
        return train(device, {"optimizer": rule, "running_state": {"mean": [3]}}, arguments)

    assert_same(trained("cuda"), trained("cpu"))
