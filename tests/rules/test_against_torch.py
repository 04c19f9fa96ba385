"""Every back end against live PyTorch and transformers."""

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.support import (
    BACKENDS,
    assert_close,
    assert_same_update,
    compiled,
    one_tensor,
    random_grads,
    random_params,
)

# A scalar, empty tensors, both sides of a vector, and both sides of a chunk.
SHAPES = [[], [0], [2, 0, 3], [1], [15], [16], [17], [3, 1, 5, 7], [32767], [32768], [2, 32769]]
OPTIMIZERS = [
    ("adam", {}),
    ("adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
    ("adam", {"weight_decay": 0.1, "maximize": True, "eps": 1e-2}),
    ("adamw", {}),
    ("adamw", {"weight_decay": 0.3, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5)}),
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.25, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
]
CLIPS = [None, {"norm": 30.0}, {"norm": 2.0, "scope": "tensor"}, {"value": 0.2}]
TORCH_SLOTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "vmax", "momentum_buffer": "m"}
TORCH_KINDS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
DTYPES = ["float32", "float64", "float16", "bfloat16"]


def wide(array):
    """16-bit parameters are compared through their masters. Torch computes in float64."""
    return torch.tensor(array.astype(np.float64))


def cases():
    """The quick half has each optimizer in 16 bits and in more, and each dtype with each clip."""
    for case in range(len(OPTIMIZERS)):
        for number, dtype in enumerate(DTYPES):
            is_quick = (case + case // len(CLIPS) + number) % 2 == 0
            yield pytest.param(case, dtype, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("case", "dtype"), list(cases()))
def test_follows_torch(case, dtype):
    kind, options = OPTIMIZERS[case]
    clip = CLIPS[(case + DTYPES.index(dtype)) % len(CLIPS)]
    program = compiled(
        {
            "parameters": {f"t{n}": {"shape": s, "dtype": dtype} for n, s in enumerate(SHAPES)},
            "optimizer": {"kind": kind, "lr": 0.02, **options},
            "groups": [{"ndim": [0, 1], "lr": 0.005}],
            "clip": clip,
            "ema": {"decay": 0.6},
        }
    )
    states = [program.bind(random_params(program), backend=backend) for backend in BACKENDS]
    model = torch.nn.ParameterDict({k: wide(v) for k, v in random_params(program).items()})
    groups = [
        {"params": [p for p in model.values() if p.ndim < 2], "lr": 0.005},
        {"params": [p for p in model.values() if p.ndim >= 2]},
    ]
    optimizer = TORCH_KINDS[kind](groups, lr=0.02, **options)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))

    for step in range(8):
        grads = random_grads(program, step, scale=0.6**step)
        if step in (0, 3):
            grads["t4"] = None
        for name, parameter in model.items():
            parameter.grad = None if grads[name] is None else wide(grads[name])
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.values() if p.grad is not None])
        if clip and "value" in clip:
            torch.nn.utils.clip_grad_value_(model.values(), clip["value"])
        elif clip:
            for scope in model.values() if "scope" in clip else [model.values()]:
                torch.nn.utils.clip_grad_norm_(scope, clip["norm"])
        optimizer.step()
        average.update_parameters(model)
        for state in states:
            report = state.step(grads)
            if clip and "norm" in clip:
                assert report.grad_norm == pytest.approx(norm.item(), rel=1e-12)

    def joined(arrays):
        """Judged together, since a lone number can cancel to nearly 0."""
        return np.concatenate([np.asarray(array).ravel() for array in arrays])

    start = joined(random_params(program)[name] for name in model)
    for state in states:
        weights = joined(p.detach() for p in model.values())
        assert_close(joined(state.params[name] for name in model), weights)
        widest = joined(state.slots[name].get("master", state.params[name]) for name in model)
        assert_same_update(widest, weights, start, 8)
        expected = {"ema": joined(p.detach() for p in average.module.values())}
        if dtype in ("float16", "bfloat16"):
            expected["master"] = weights
        for theirs in TORCH_SLOTS.keys() & optimizer.state[model["t0"]].keys():
            expected[TORCH_SLOTS[theirs]] = joined(
                optimizer.state[p][theirs] for p in model.values()
            )
        assert expected.keys() == state.slots["t0"].keys()
        for slot, values in expected.items():
            assert_close(joined(state.slots[name][slot] for name in model), values, slot)


def test_follows_torchs_own_float32_for_a_hundred_steps():
    program = compiled({"parameters": {"w": [40, 33]}, "optimizer": {"kind": "adamw", "lr": 0.01}})
    state = program.bind(random_params(program))
    weight = torch.tensor(state.params["w"])
    optimizer = torch.optim.AdamW([weight], lr=0.01)
    for step in range(100):
        grads = random_grads(program, step)
        weight.grad = torch.tensor(grads["w"])
        optimizer.step()
        state.step(grads)
    assert_same_update(state.params["w"], weight, random_params(program)["w"], 100)


@pytest.mark.parametrize("every", [1, 3])
def test_swa_is_torchs_equal_average(backend, every):
    p, state = one_tensor([0.0] * 5, backend, ema={"schedule": "swa", "update_every": every})
    model = torch.nn.ParameterList([torch.zeros(5)])
    average = AveragedModel(model)
    for step in range(11):
        p[:] = np.random.default_rng(step).standard_normal(5)
        state.step()
        if step % every == 0:
            model[0].data = torch.tensor(p)
            average.update_parameters(model)
    assert_close(state.slots["p"]["ema"], average.module[0].detach())


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_state_follows_batch_norm(backend, momentum):
    entry = {"shape": [6], "momentum": momentum or "cumulative"}
    state = compiled({"running_state": {"running_{mean,var}": entry}}).bind({}, backend=backend)
    layer = torch.nn.BatchNorm2d(6, momentum=momentum)
    torch.manual_seed(0)
    for _ in range(5):
        batch = torch.randn(4, 6, 3, 3) * 2 + 1
        layer(batch)
        axes = (0, 2, 3)
        state.step(stats={"running_mean": batch.mean(axes), "running_var": batch.var(axes)})
    for name in ("running_mean", "running_var"):
        assert_close(state.running[name].value(), getattr(layer, name))
