"""Run by torchrun on two ranks: `zero.py FOLDER`. Prints "agreed" for each check on each rank."""

import copy
import os
import sys

os.environ |= {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint import ds_to_universal
from torch import nn

import optgraph.torch
from optgraph import OptgraphError, custom
from optgraph.torch.trainers.callbacks import ours_among
from optgraph.torch.versions import LEAST

POISONED, STEPS = 2, 8
IS_OLDEST = deepspeed.__version__.startswith(LEAST["deepspeed"])
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 301), nn.Tanh(), nn.Linear(301, 64), nn.Linear(64, 3))


def groups(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim == 1]
    return [{"params": matrices}, {"params": others, "weight_decay": 0, "lr": 0.02}]


def loss_of(model, step, rank=0, ranks=1):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    x = x.to(next(model.parameters()).dtype)
    is_hit = step == POISONED and rank == ranks - 1
    return (model(x) - x[:, :3]).square().mean() * (torch.inf if is_hit else 1)


def wrapped(make, zero, **settings):
    optimizer = make(model := network())
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.1, **settings}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config |= {"zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


def train(engine, steps):
    for step in steps:
        if step == POISONED and IS_OLDEST and not engine.bfloat16_enabled():
            continue  # That version looks for no overflow in float32.
        engine.backward(loss_of(engine, step, dist.get_rank(), 2))
        engine.step()


def outcome(engine, optimizer):
    with optimizer.ema.applied():
        averages = [p.detach().clone() for p in engine.parameters()]
    return [*averages, *(p.detach().clone() for p in engine.parameters())]


def in_torch():
    optimizer, averages = torch.optim.AdamW(groups(model := network()), 0.01, eps=1e-4), None
    for step in set(range(STEPS)) - {POISONED}:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        pairs = zip(averages or model.parameters(), model.parameters(), strict=True)
        averages = [torch.lerp(new, old, 0.75).detach() for old, new in pairs]
    return [*averages, *model.parameters()]


def check(name, zero, precision=None, tolerance=1e-5, **settings):
    def make(model):
        return optgraph.torch.AdamW(
            groups(model), 0.01, eps=1e-4, ema_decay=0.75, precision=precision
        )

    check_runs(name, make, zero, tolerance, **settings)


def check_runs(name, make, zero, tolerance=1e-5, **settings):
    """The run follows torch's AdamW, and resumes exactly."""
    engine, optimizer = wrapped(make, zero, **settings)
    train(engine, range(4))
    engine.save_checkpoint(folder := f"{sys.argv[1]}/{name}")
    saved = outcome(engine, optimizer)
    train(engine, range(4, STEPS))
    for found, expected in zip(outcome(engine, optimizer), in_torch(), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm(), name

    resumed = wrapped(make, zero, **settings)
    resumed[0].load_checkpoint(folder)
    torch.testing.assert_close(outcome(*resumed), saved, rtol=0, atol=0)
    train(resumed[0], range(4, STEPS))
    torch.testing.assert_close(outcome(*resumed), outcome(engine, optimizer), rtol=0, atol=0)
    print("agreed")


@custom.rule
def own_adamw(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=0.01,
    betas=(0.9, 0.999),
    weight_decay=0.01,
):
    m, v = custom.moving_average(m, grad, betas[0]), custom.moving_square(v, grad, betas[1])
    update = custom.scale_by_adam(m, v, step, betas, 1e-4) + weight_decay * param
    return {"param": param - lr * update, "m": m, "v": v}


@custom.rule
def normalized(param, grad, lr=0.01):
    return {"param": param - lr * grad / custom.norm(grad)}


def check_users_rule():
    """One group has the rule from its class, and the other as its `kind`."""

    def make(model):
        first, second = groups(model)
        make_class = optgraph.torch.optimizer_class(own_adamw)
        return make_class([first, second | {"kind": custom.rule(own_adamw)}], ema_decay=0.75)

    check_runs("users", make, {"stage": 2})


def check_wide_gradients():
    """Here ZeRO 1 has another class, which steps all its partitions in one call."""

    def make(model):
        return optgraph.torch.AdamW(groups(model), 0.01, ema_decay=0.5)

    settings = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine, optimizer = wrapped(make, {"stage": 1}, **settings)
    assert type(engine.optimizer).__name__ == "BF16_Optimizer"
    weights = []
    for step in range(2):
        train(engine, [step])
        weights.append([deepspeed.utils.safe_get_full_fp32_param(p) for p in engine.parameters()])
    averages = [torch.lerp(*pair, 0.5) for pair in zip(*weights, strict=True)]
    expected = [x.bfloat16() for x in (*averages, *weights[1])]
    torch.testing.assert_close(outcome(engine, optimizer), expected)
    print("agreed")


def check_modes():
    """With a group that is taken out."""

    def make(model):
        optimizer = optgraph.torch.AdamWScheduleFree([*groups(model), {"params": []}], eps=1e-4)
        optimizer.param_groups = optimizer.param_groups[:2]
        return optimizer

    engine, optimizer = wrapped(make, {"stage": 2}, gradient_clipping=0)
    alone, steps = make(model := network()), range(POISONED + 1, STEPS)
    train(engine, steps)
    for step in steps:
        alone.zero_grad()
        loss_of(model, step).backward()
        alone.step()
    for each in (optimizer, alone):
        each.eval()
    torch.testing.assert_close(engine.module.state_dict(), model.state_dict())
    print("agreed")


def check_universal():
    """Such a checkpoint has Adam's moments and nothing else."""

    def engine_with(ema_decay, **settings):
        def make(model):
            return optgraph.torch.AdamW(groups(model), 0.01, eps=1e-4, ema_decay=ema_decay)

        return wrapped(make, {"stage": 2}, **settings)[0]

    train(engine := engine_with(0.75), range(4))
    engine.save_checkpoint(folder := f"{sys.argv[1]}/converted", tag="saved")
    if dist.get_rank() == 0:
        paths = ["--input_folder", f"{folder}/saved", "--output_folder", f"{folder}/universal"]
        workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["convert", *paths, *workers, "--inject_missing_state"])
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
    averaging, plain = (engine_with(x, checkpoint={"load_universal": True}) for x in (0.75, None))
    for resumed in (averaging, plain):
        resumed.load_checkpoint(folder, tag="universal")
    with pytest.raises(OptgraphError, match="'ema' cannot go on.*without ema_decay"):
        train(averaging, [4])
    for each in (engine, plain):
        train(each, range(4, STEPS))
    torch.testing.assert_close(
        plain.module.state_dict(), engine.module.state_dict(), rtol=0, atol=0
    )
    print("agreed")


def check_refusals():
    adamw = optgraph.torch.AdamW
    for cause, make, stage in [
        ("set gradient_clipping", lambda x: adamw(x.parameters(), max_grad_norm=1), 2),
        ("set gradient_clipping", lambda x: adamw(x.parameters(), skip_nonfinite="tensor"), 1),
        ("lamb needs whole tensors", lambda x: optgraph.torch.Lamb(x.parameters()), 2),
        ("adopt needs whole", lambda x: optgraph.torch.Adopt(x.parameters(), caution=True), 2),
        ("normalized needs", lambda x: adamw([{"params": x.parameters(), "kind": normalized}]), 2),
        ("manifest", lambda x: optgraph.torch.Optimizer(x, {"optimizer": "adamw"}), 2),
        ("in_backward", lambda x: adamw(x.parameters(), in_backward=True), 2),
        ("ZeRO 3", lambda x: adamw(x.parameters()), 3),
    ]:
        with pytest.raises(OptgraphError, match=cause):
            train(wrapped(make, {"stage": stage})[0], [0])
    train(wrapped(lambda x: optgraph.torch.Adopt(x.parameters()), {"stage": 2})[0], [0])
    engine, optimizer = wrapped(lambda x: adamw(x.parameters(), ema_decay=0.9), {"stage": 2})
    with pytest.raises(OptgraphError, match="cannot save an average under DeepSpeed"):
        ours_among([engine.optimizer])
    with pytest.raises(OptgraphError, match="inside ema.applied"):
        optimizer.ema.export(f"{sys.argv[1]}/average.safetensors", model=engine.module)
    with optimizer.ema.applied(), pytest.raises(OptgraphError, match="cannot save a checkpoint"):
        engine.save_checkpoint(f"{sys.argv[1]}/averaged")
    print("agreed")


def check_unseen_edits():
    """Groups that are edited just before DeepSpeed replaces them, which the optimizer misses."""

    def grown(model):
        optimizer = optgraph.torch.AdamW([model[2].weight], ema_decay=0.5)
        # Each of the two partitions gets some parameters that the optimizer has never had.
        optimizer.param_groups[0]["params"] = list(model.parameters())
        return optimizer

    def copied(model):
        optimizer = optgraph.torch.AdamW(groups(model))
        optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
        return optimizer

    _engine, optimizer = wrapped(grown, {"stage": 2})
    with pytest.raises(OptgraphError, match="cannot tell"), optimizer.ema.applied():
        pass
    with pytest.raises(OptgraphError, match="cannot tell"):
        train(wrapped(copied, {"stage": 2})[0], [0])
    print("agreed")


def check_failed_load():
    """After it, the step must read the groups that the optimizer has, and not the refused ones."""

    def make(model):
        return optgraph.torch.AdamW(groups(model), 0.01, ema_decay=0.5)

    (engine, optimizer), twin = wrapped(make, {"stage": 2}), wrapped(make, {"stage": 2})
    for each in (engine, twin[0]):
        train(each, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = torch.zeros(1)
    with pytest.raises(OptgraphError, match="has the shape"):
        optimizer.load_state_dict(saved)
    for each in (engine, twin[0]):
        each.optimizer.param_groups[1]["lr"] = 0.5
        train(each, [1])
    torch.testing.assert_close(outcome(engine, optimizer), outcome(*twin), rtol=0, atol=0)
    print("agreed")


def check_copies():
    """Without ZeRO, float16 gives the optimizer a whole float32 copy of each parameter."""
    engine, optimizer = wrapped(
        lambda x: optgraph.torch.Lamb(x.parameters(), max_grad_norm=1, ema_decay=0.5),
        {"stage": 0},
        fp16={"enabled": True, "loss_scale": 8},
    )
    train(engine, [0])
    assert optimizer.report.applied
    with pytest.raises(OptgraphError, match="only with ZeRO 1 or 2"), optimizer.ema.applied():
        pass
    print("agreed")


if __name__ == "__main__":
    # DeepSpeed would compile a faster all-reduce, which takes a minute.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    get_accelerator().is_bf16_supported = get_accelerator().is_fp16_supported = lambda: True
    check("one", {"stage": 1})
    check("two", {"stage": 2})
    check("offloaded", {"stage": 2, **OFFLOAD})
    check("packed", {"stage": 2, **OFFLOAD}, {"moments": "8bit"}, 0.05)
    check("bfloat16", {"stage": 2}, None, 0.05, bf16={"enabled": True, "check_grad_overflow": True})
    check_users_rule()
    check_wide_gradients()
    check_modes()
    check_universal()
    check_refusals()
    check_unseen_edits()
    check_failed_load()
    check_copies()
