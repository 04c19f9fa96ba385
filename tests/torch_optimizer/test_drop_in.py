"""What people do with an optimizer."""

import copy
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import AdamW, Optimizer
from tests.support import assert_close
from tests.torch_optimizer.models import (
    assert_models_close,
    assert_models_equal,
    loss_of,
    network,
    run,
)

OPTIONS = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.3}),
    ("AdamW", {"lr": torch.tensor(0.003), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
]


def pair(kind="AdamW", dtype=torch.float32, **options):
    for library in (optgraph.torch, torch.optim):
        model = network(dtype)
        yield model, getattr(library, kind)(model.named_parameters(), **options)


def random_steps(model, optimizer, steps):
    """Gradients that do not depend on the weights, so that rounding does not feed back."""
    for step in steps:
        torch.manual_seed(step)
        for index, p in enumerate(model.parameters()):
            p.grad = (
                None if (step + index) % 7 == 0 else (torch.randn(p.shape) * 0.97**step).to(p.dtype)
            )
        optimizer.step()


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_100_steps_follow_torch_state_included(kind, options):
    (model, ours), (expected, theirs) = pair(kind, **options)
    random_steps(model, ours, range(100))
    # In float32, torch's own rounding of 1 - lr * weight_decay would be the larger error.
    random_steps(expected.double(), theirs, range(100))
    assert_models_close(model, expected)
    for key, state in theirs.state_dict()["state"].items():
        for name, value in state.items():
            assert_close(ours.state_dict()["state"][key][name], value, name)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_the_arguments_and_defaults_are_torchs(kind):
    (_, ours), (model, theirs) = pair(kind)
    assert isinstance(ours, torch.optim.Optimizer) and ours.defaults == theirs.defaults
    parameters = inspect.signature(type(theirs)).parameters
    given = {name: x.default for name, x in parameters.items() if name != "params"}
    assert type(ours)(model.parameters(), **given).defaults == theirs.defaults


@pytest.mark.parametrize(("kind", "options"), [OPTIONS[1], OPTIONS[6]])
def test_a_state_dict_moves_both_ways(kind, options):
    (model, ours), (expected, theirs) = pair(kind, **options)
    random_steps(expected, theirs, range(30))
    stock = getattr(torch.optim, kind)(model.named_parameters())
    for first, (source, target) in zip((0, 10), ((ours, stock), (stock, ours)), strict=True):
        random_steps(model, source, range(first, first + 10))
        torch.save(source.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    random_steps(model, ours, range(20, 30))
    assert_models_close(model, expected)


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_one_cycle_changes_rates_and_betas_without_recompiling(kind):
    (model, ours), (expected, theirs) = pair(kind, **({"momentum": 0.9} if kind == "SGD" else {}))
    for m, optimizer in ((model, ours), (expected, theirs)):
        run(m, optimizer, [0])
        binding = ours._core.binding
        run(m, optimizer, range(12), lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12))
    assert_models_close(model, expected)
    assert ours._core.binding is binding


def test_clip_and_average_follow_torchs_with_buffers():
    (model, _), (expected, theirs) = pair()
    ours = AdamW(model.named_parameters(), max_grad_norm=0.1, ema_decay=0.8)
    ours.ema.include_buffers(model)
    average = AveragedModel(expected, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    for step in range(10):
        run(model, ours, [step])
        run(expected, theirs, [step], clip=0.1)
        average.update_parameters(expected)
    assert ours.report.applied and ours.report.grad_norm > 0.1
    with ours.ema.applied():
        assert_models_close(model, average.module)
        assert_close(model[1].running_var, average.module[1].running_var)
        with pytest.raises(OptgraphError, match="applied"):
            ours.step()
    assert_models_close(model, expected)
    assert_close(ours.ema.get_params()["1.running_mean"], average.module[1].running_mean)


def test_groups_are_added_and_parameters_freeze_and_thaw():
    models = network(), network()
    for library, model in zip((optgraph.torch, torch.optim), models, strict=True):
        model[0].requires_grad_(False)
        optimizer = library.AdamW([{"params": model[:2].parameters(), "lr": 0.01}, {"params": []}])
        assert model[0].weight not in optimizer.state
        run(model, optimizer, [0, 2])
        optimizer.add_param_group({"params": model[2:].parameters(), "amsgrad": True})
        run(model, optimizer, [4, 6])
        model[0].requires_grad_(True)
        model[1].requires_grad_(False)
        run(model, optimizer, [8, 10])
    assert_models_close(*models)


def test_closures_and_hooks():
    (model, ours), _ = pair()
    calls = []
    for kind in ("step_pre", "step_post", "state_dict_post", "load_state_dict_post"):
        getattr(ours, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))

    def closure():
        (loss := loss_of(model, 0)).backward()
        return loss

    with torch.no_grad():
        assert ours.step(closure) > ours.step(closure)
    ours.load_state_dict(ours.state_dict())
    assert calls == ["step_pre", "step_post"] * 2 + ["state_dict_post", "load_state_dict_post"]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_the_grad_scaler(skip, unscale_first):
    (model, _), (expected, theirs) = pair()
    ours = AdamW(model.parameters(), skip_nonfinite=skip)
    for m, optimizer in ((model, ours), (expected, theirs)):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(m, step) * (np.inf if step == 2 else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaled = m[0].weight.grad.clone()
            scaler.step(optimizer)
            scaler.update()
            assert optimizer is theirs or ours.report.applied == (step != 2)
        assert scaler.get_scale() == 512
        assert optimizer is theirs or torch.equal(m[0].weight.grad, scaled)
    assert_models_close(model, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.to(memory_format=torch.channels_last),
        lambda model, _: model.share_memory(),
        lambda model, _: setattr(model[4].bias, "data", model[4].bias.data + 1),
        lambda model, _: model.double().float(),
        lambda _, optimizer: optimizer.state.clear(),
        lambda m, o: o.state[m[4].bias].update(exp_avg=torch.ones(16)),
        lambda m, o: o.state[m[4].bias]["exp_avg"].zero_(),
        lambda m, o: setattr(o.state[m[4].bias]["exp_avg"], "data", torch.ones(16)),
        lambda m, o: setattr(o.state[m[4].bias]["step"], "data", torch.tensor(0.0)),
        lambda m, o: [x.share_memory_() for x in o.state[m[4].bias].values()],
    ],
)
def test_changes_after_construction_are_followed(change):
    (model, ours), (expected, theirs) = pair()
    for m, optimizer in ((model, ours), (expected, theirs)):
        random_steps(m, optimizer, range(3))
        change(m, optimizer)
        random_steps(m, optimizer, range(3, 6))
    assert_models_close(model, expected)
    for key, value in theirs.state[expected[4].bias].items():
        assert_close(ours.state[model[4].bias][key], value, key)


@pytest.mark.parametrize("momenta", [(0, 0.9), (0.9, 0, 0.9), (0, 0.9, 0, 0.5)])
def test_a_dampened_momentum_starts_late_as_torchs_does(momenta):
    (model, ours), (expected, theirs) = pair("SGD", lr=0.1, momentum=0.9, dampening=0.5)
    for m, optimizer in ((model, ours), (expected, theirs)):
        for index, momentum in enumerate(momenta):
            optimizer.param_groups[0]["momentum"] = momentum
            random_steps(m, optimizer, range(2 * index, 2 * index + 2))
    assert_models_close(model, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_train_as_float32_does_and_resume_exactly(dtype):
    model, exact = network(), network(dtype).float()
    ours, theirs = (
        AdamW(model.parameters(), 1e-4, ema_decay=0.9),
        torch.optim.AdamW(exact.parameters(), 1e-4),
    )
    model.to(dtype)
    for step in range(20):
        random_steps(model, ours, [step])
        for p, q in zip(model.parameters(), exact.parameters(), strict=True):
            q.grad = None if p.grad is None else p.grad.float()
        theirs.step()
    for p, q in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(ours.state[p]["master"], q.detach())

    ours.ema.decay = 0.5
    (resumed := AdamW((twin := copy.deepcopy(model)).parameters(), ema_decay=0.9)).load_state_dict(
        ours.state_dict()
    )
    for m, optimizer in ((model, ours), (twin, resumed)):
        random_steps(m, optimizer, range(20, 40))
    assert_models_equal(model, twin)
    assert all(map(torch.equal, *(x.ema.get_params().values() for x in (ours, resumed))))


MANIFEST = {
    "optimizer": {"kind": "adamw", "lr": 0.01, "convention": "keras"},
    "groups": [{"match": "0.*", "frozen": True}, {"name": "flat", "ndim": 1, "weight_decay": 0}],
    "schedule": {"kind": "linear", "warmup_steps": 2, "total_steps": 9},
    "ema": {"schedule": "ratio"},
    "running_state": {"loss_mean": []},
}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "make", [lambda m: AdamW(m.parameters(), ema_decay=0.5), lambda m: Optimizer(m, MANIFEST)]
)
def test_copies_are_independent_and_go_on_alike(make, duplicate):
    run(model := network(), optimizer := make(model), range(3))
    twin, its_optimizer = duplicate((model, optimizer))
    for m, o in ((model, optimizer), (twin, its_optimizer)):
        run(m, o, [4, 6])
    assert_models_equal(model, twin)
    assert all(map(torch.equal, *(x.ema.get_params().values() for x in (optimizer, its_optimizer))))


def test_a_manifest_gives_what_its_state_would(tmp_path):
    model, expected = network(), network()
    optimizer = Optimizer(model, MANIFEST)
    params = dict(expected.named_parameters())
    shapes = {name: p.shape for name, p in params.items()}
    state = optgraph.compile(MANIFEST | {"parameters": shapes}).bind(params)
    assert [group["name"] for group in optimizer.param_groups] == ["flat", "default"]
    optimizer.param_groups[0]["lr"] = state.groups["flat"].lr = 0.05
    for step in range(6):
        for m in (model, expected):
            m.zero_grad()
            (loss := loss_of(m, step)).backward()
        optimizer.step(stats={"loss_mean": loss})
        assert optimizer.report == state.step(
            {n: p.grad for n, p in params.items()}, stats={"loss_mean": loss}
        )
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_models_equal(model, expected)
    shared = optimizer.state_dict()["param_groups"][0]["optgraph"]
    assert shared["running/loss_mean"].item() == state.running["loss_mean"].value() > 0
    optimizer.ema.export(tmp_path / "m")
    with pytest.raises(OptgraphError, match="only the model has"):
        Optimizer(model, {"parameters": {"0.weight": [4, 2, 2, 2]}, "optimizer": "sgd"})


def test_the_profiler_sees_the_step():
    (model, ours), _ = pair()
    loss_of(model, 0).backward()
    with torch.profiler.profile() as profile:
        ours.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]


def test_autograd_sees_the_update():
    (model, ours), _ = pair()
    run(model, ours, [0])
    loss = loss_of(model, 1)
    ours.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_without_any_gradient_warns_once():
    (_, ours), _ = pair()
    with pytest.warns(OptgraphWarning, match="fully_shard") as caught:
        ours.step()
    assert caught[0].filename == __file__
    ours.step()


def test_an_infinite_limit_only_reports_the_norm():
    (model, _), (expected, theirs) = pair()
    run(model, ours := AdamW(model.parameters(), max_grad_norm=np.inf), range(2))
    run(expected, theirs, range(2))
    assert_models_close(model, expected)
    assert ours.report.grad_norm > 0 and not hasattr(ours, "ema")


def test_lazy_modules_are_trained_once_they_have_shapes():
    model = torch.nn.LazyLinear(2)
    with pytest.raises(OptgraphError, match="'weight' is of a lazy module"):
        Optimizer(model, {"optimizer": "sgd"})
    ours = AdamW(model.named_parameters())
    with pytest.raises(OptgraphError, match="'weight' is of a lazy module"):
        ours.state_dict()
    model(torch.ones(3)).sum().backward()
    ours.step()
    assert ours.state[model.weight]["exp_avg"].all()


def test_no_parameters_and_norms_of_a_part_of_the_model_are_refused():
    with pytest.raises(OptgraphError, match="no parameter that requires"):
        Optimizer(torch.nn.Tanh(), {"optimizer": "sgd"})
    (model, ours), _ = pair()
    with pytest.raises(OptgraphError, match="max_grad_norm is for all"):
        AdamW([{"params": model.parameters(), "max_grad_norm": 1.0}])
    ours.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(OptgraphError, match="max_grad_norm is for all"):
        ours.step()
    _set_fsdp_flattened(model[0].weight)  # FSDP1 itself needs an accelerator
    with pytest.raises(OptgraphError, match="FullyShardedDataParallel"):
        AdamW(model.parameters(), max_grad_norm=1.0)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(OptgraphError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(network().parameters(), AdamW, lr=0.1, max_grad_norm=1.0)
    finally:
        torch.distributed.destroy_process_group()


def test_what_is_not_supported_is_named_and_changes_nothing():
    (model, ours), _ = pair()
    for key, value in [
        ("differentiable", True),
        ("lr", -1),
        ("max_grad_norm", 0),
        ("ema_decay", 2),
    ]:
        with pytest.raises(OptgraphError, match=key):
            AdamW(model.parameters(), **{key: value})
    with pytest.raises(OptgraphError, match="complex"):
        ours.add_param_group(
            {"params": [("z", torch.ones(2, dtype=torch.cfloat, requires_grad=True))]}
        )
    with pytest.raises(OptgraphError, match="ema_decay"):
        ours.ema.applied()
    run(model, ours, [0])
    wrong = copy.deepcopy(ours.state_dict())
    wrong["state"][1]["exp_avg"], wrong["param_groups"][0]["lr"] = torch.zeros(1), 7
    with pytest.raises(OptgraphError, match="exp_avg of '1.weight'"):
        ours.load_state_dict(wrong)
    run(model, ours, [2])
    assert [(g["lr"], int(ours.state[g["params"][0]]["step"])) for g in ours.param_groups] == [
        (1e-3, 2)
    ]
