"""The jobs of `ranks.py` in which a user's rule is a class, and another is a group's kind."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optgraph import custom
from optgraph.torch import optimizer_class


@custom.rule
def softsign(param, grad, m=custom.state(holds="mean"), lr=0.02, beta=0.8):
    m = custom.moving_average(m, grad, beta)
    return {"param": param - lr * m / (abs(m) + 0.1), "m": m}


@custom.rule(matrix="wide")
def by_rows(param, grad, v=custom.state(shape=("rows", 1), start=0.1), lr=0.05):
    v = v + custom.mean(grad * grad, axis=1)
    return {"param": param - lr * grad / custom.sqrt(v), "v": v}


def network():
    """The first weight is tall, and on two ranks its shards are wide."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4))


def loss_of(model, step, rank=0, ranks=1):
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    return (model(x) - x[:, :4]).square().mean()


def in_torch():
    """The parameters after four steps of the same equations in one process."""
    model, states = network(), {}
    for step in range(4):
        model.zero_grad()
        loss_of(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for p in model.parameters():
            if p.ndim == 1:
                m = states[p] = 0.8 * states.get(p, 0) + 0.2 * p.grad
                p.data -= 0.02 * m / (m.abs() + 0.1)
            else:
                longer = p.shape.index(max(p.shape))
                v = states[p] = states.get(p, 0.1) + p.grad.square().mean(longer, keepdim=True)
                p.data -= 0.05 * p.grad / v.sqrt()
    return [p.detach() for p in model.parameters()]


def made(is_sharded):
    model = network()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    vectors, matrices = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
    groups = [{"params": vectors}, {"params": matrices, "kind": by_rows}]
    return model, optimizer_class(softsign)(groups, max_grad_norm=0.3)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, dist.get_rank(), dist.get_world_size()).backward()
        optimizer.step()


def resumed_midway(folder, is_sharded):
    source, target = made(is_sharded), made(is_sharded)
    train(*source, range(2))
    saved, loaded = (dict(zip("mo", get_state_dict(*x), strict=True)) for x in (source, target))
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    train(*target, range(2, 4))
    return [(p.full_tensor() if is_sharded else p).detach() for p in target[0].parameters()]


JOBS = {
    "replicated": lambda folder: resumed_midway(folder / "replicated", is_sharded=False),
    "sharded": lambda folder: resumed_midway(folder / "sharded", is_sharded=True),
}
