"""Run by torchrun: `ranks.py FOLDER KIND-RULE...`. Rank 0 leaves each result in FOLDER."""

import os
import runpy
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optgraph import custom
from optgraph.torch import Optimizer

MANIFEST = {
    "optimizer": {"kind": "adamw", "lr": 0.01, "eps": 1e-3},
    "groups": [{"match": "2.*", "lr": 0.02}],
    "schedule": {"kind": "cosine", "warmup_steps": 2, "total_steps": 12},
    "clip": {"norm": 0.1},
    "ema": {"schedule": "ratio"},
    "running_state": {"input_mean": [5]},
}
POISONED = 3
RULES = Path(__file__).parents[2] / "examples" / "rules"


def centred(param, grad, lr):
    """A mean needs the length of the whole tensor."""
    return {"param": param - lr * (grad - custom.mean(grad) / 2)}


def manifest_of(rule):
    if rule == "centred":
        return MANIFEST | {
            "optimizer": {"kind": "custom", "graph": custom.trace(centred), "lr": 0.1}
        }
    if rule == "mixed":
        groups = [
            {"match": "0.*", "kind": "lamb", "lr": 0.02, "eps": 1e-3},
            {"match": "2.*", "kind": "stable_adamw", "betas": [0.9, 0.5], "eps": 1e-3},
            {"match": "3.weight", "kind": "nadam", "eps": 1e-3},
            {"match": "3.bias", "kind": "adagrad", "initial_accumulator_value": 0.1},
        ]
        return MANIFEST | {"groups": groups}
    if rule == "matrices":
        groups = [
            {"match": "0.*", "kind": "muon", "lr": 0.02},
            {"match": ["2.weight", "3.weight"], "kind": "adafactor"},
        ]
        return MANIFEST | {"groups": groups, "optimizer": {"kind": "prodigy", "d0": 0.003}}
    if rule == "adamw":
        return MANIFEST
    example = runpy.run_path(str(RULES / f"{rule}.py"))
    return MANIFEST | {"optimizer": example.get("OPTIMIZER") or {"kind": example[rule]}}


def network():
    torch.manual_seed(0)
    # 7 rows shard unevenly, and 1 leaves ranks with nothing.
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 4))


def train(model, optimizer, steps, rank=0, ranks=1):
    reports = []
    for step in steps:
        x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
        optimizer.zero_grad()
        loss = (model(x) - x[:, :4]).square().mean()
        is_hit, is_sharded = step == POISONED and rank == ranks - 1, hasattr(model, "unshard")
        (loss * (torch.inf if is_hit and not is_sharded else 1)).backward()
        if is_hit and is_sharded:  # after the gradients were exchanged, so no other rank has it
            model[0].weight.grad.to_local()[0, 0] = torch.inf
        optimizer.step(stats={"input_mean": x.mean(0)}, loss=loss)
        reports.append((optimizer.report.applied, optimizer.report.grad_norm))
    return reports


def outcome(model, optimizer):
    def whole(tensors):
        return {
            n: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
            for n, x in tensors
        }

    mean = optimizer.state_dict()["param_groups"][0]["optgraph"]["running/input_mean"]
    # FSDP2's root keeps what a forward gathered, and the next forward would use that.
    x, outputs = torch.ones(2, 5), {}
    with torch.no_grad():
        model(x)
        with optimizer.ema.applied():
            averages = whole((f"ema {name}", p) for name, p in model.state_dict().items())
        model(x)
        with optimizer.ema.applied():
            outputs["averaged output"] = model(x)
        outputs["output"] = model(x)
    weights = whole(model.state_dict().items())
    slots = whole(
        (f"{key} {name}", value)
        for name, p in model.named_parameters()
        for key, value in optimizer.state[p].items()
        if key in ("h", "c")
    )
    return weights | averages | outputs | slots | {"mean": mean}


def job(name, folder):
    kind, rule = name.split("-")
    rank, ranks, model = dist.get_rank(), dist.get_world_size(), network()
    wrapped = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
    if kind != "ddp":
        shape = (ranks, 1) if kind == "replicated" else (ranks,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    optimizer, first = Optimizer(model, manifest_of(rule)), 0

    options = StateDictOptions(flatten_optimizer_state_dict=rule == "lstm")

    def checkpoint():
        return dict(
            zip(
                ("model", "optimizer"),
                get_state_dict(model, optimizer, options=options),
                strict=True,
            )
        )

    if kind == "resumed":
        dcp.load(content := checkpoint(), checkpoint_id=folder / "checkpoints" / rule)
        set_state_dict(
            model,
            optimizer,
            model_state_dict=content["model"],
            optim_state_dict=content["optimizer"],
            options=options,
        )
        first = 5
    if kind in ("saved", "killed"):
        train(model, optimizer, range(first := 5), rank, ranks)
        dcp.save(checkpoint(), checkpoint_id=folder / "checkpoints" / rule)
    if kind == "killed":
        train(model, optimizer, [5], rank, ranks)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    calls, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: (
        calls.append(tensor.dtype) or all_reduce(tensor, **options)
    )
    reports = train(wrapped, optimizer, range(first, 10), rank, ranks)
    dist.all_reduce = all_reduce
    return reports, outcome(model, optimizer), calls.count(torch.float64)


def job_elsewhere(name, folder):
    kind, topic = name.split("-")
    jobs = runpy.run_path(str(Path(__file__).with_name(f"{topic}_ranks.py")))["JOBS"]
    return jobs[kind](folder / "checkpoints" / topic)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, everyones = Path(sys.argv[1]), [None] * dist.get_world_size()
    for name in sys.argv[2:]:
        is_elsewhere = name.endswith(
            ("-packed", "-matrix", "-backward", "-stage", "-rule", "-sparse")
        )
        result = (job_elsewhere if is_elsewhere else job)(name, folder)
        dist.all_gather_object(everyones, result)
        if dist.get_rank() == 0:
            torch.save(everyones, folder / f"{name}.pt")
    dist.destroy_process_group()
