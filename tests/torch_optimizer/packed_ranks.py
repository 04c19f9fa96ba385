"""The jobs of `ranks.py` that have packed state. Each returns its tensors whole."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optgraph import OptgraphWarning
from optgraph.torch import AdamW

PRECISION = {"moments": "8bit", "master": "split16"}
WAYS = {
    "nested": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
}


def made(is_sharded, precision=PRECISION):
    torch.manual_seed(0)
    # The first weight's shards are uneven and under 4,096 elements. Most of the second's are empty.
    model = nn.Sequential(nn.Linear(70, 67), nn.Linear(4100, 1)).bfloat16()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, AdamW(model.named_parameters(), 0.01, precision=precision)


def train(model, optimizer, steps):
    """With the same gradients on any number of ranks."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
            grad = (torch.randn(p.shape, generator=generator) + 1).bfloat16()
            if not hasattr(p, "to_local"):
                p.grad.copy_(grad)
            elif p.to_local().numel():
                p.grad.to_local().copy_(grad.chunk(dist.get_world_size())[dist.get_rank()])
        optimizer.step()
    return whole(model, optimizer)


def whole(model, optimizer):
    weights, content = get_state_dict(model, optimizer, options=WAYS["full"])
    states = content["state"].items()
    tensors = weights | {f"{name} {key}": x for name, state in states for key, x in state.items()}
    # A shard's low bits are saved as a float16, and may look like a NaN.
    return {
        n: x.view(torch.int16).clone() if "low16" in n else x.clone() for n, x in tensors.items()
    }


def resumed(folder, way):
    pair = made(True)
    if way == "full":
        weights, content = torch.load(folder / way)
    else:
        weights, content = get_state_dict(*pair, options=WAYS[way])
        dcp.load({"model": weights, "optimizer": content}, checkpoint_id=folder / way)
    set_state_dict(*pair, model_state_dict=weights, optim_state_dict=content, options=WAYS[way])
    return pair


def saving(folder):
    pair = made(True)
    results = {"saved": train(*pair, range(3))}
    assert pair[1].state[pair[0][0].weight]["exp_avg"].dtype == torch.int8
    for way, options in WAYS.items():
        weights, content = get_state_dict(*pair, options=options)
        if way != "full":
            dcp.save({"model": weights, "optimizer": content}, checkpoint_id=folder / way)
        elif dist.get_rank() == 0:
            torch.save((weights, content), folder / way)
    dist.barrier()
    return results | {"later": train(*pair, range(3, 6))} | resuming(folder)


def resuming(folder):
    results = {}
    for way in WAYS:
        with warnings.catch_warnings():
            warnings.simplefilter("error", OptgraphWarning)
            pair = resumed(folder, way)
        results |= {f"{way} saved": whole(*pair), f"{way} later": train(*pair, range(3, 6))}
    pair[1].param_groups[0]["precision"] = {"moments": "float32", "master": True}
    return results | {"widened": whole(*pair)}


def replicas(folder):
    model, optimizer = made(False)
    layer = nn.parallel.DistributedDataParallel(model[0])
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        layer(torch.randn(4, 70).bfloat16()).square().sum().backward()
        optimizer.step()
    return whole(model, optimizer)


JOBS = {"saving": saving, "resuming": resuming, "replicas": replicas}
