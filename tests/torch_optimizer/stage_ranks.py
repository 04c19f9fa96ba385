"""Jobs of ranks.py in which each rank holds other layers, or its shards are offloaded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

import optgraph.torch


def layers(numbers):
    """Unlike each other, in their shapes and in their number of tensors."""
    model = nn.ModuleDict()
    for number in numbers:
        torch.manual_seed(number)
        parts = (nn.Linear(3 + number, 5) for _ in range(16 if number == 1 else 1))
        model[str(number)] = nn.Sequential(*parts)
    return model


def whole(model):
    return {
        name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach()
        for name, p in model.named_parameters()
    }


def train(model, stages, **options):
    optimizer = optgraph.torch.SGD(model.parameters(), 0.1, max_grad_norm=0.5, **options)
    reports = []
    for step in range(5):
        for name, p in model.named_parameters():
            stage, generator = int(name[0]), torch.Generator().manual_seed(step + len(name))
            grad = torch.randn(p.shape, generator=generator) * 3**stage
            grad *= torch.inf if (step, stage) == (2, stages - 1) else 1
            if hasattr(p, "device_mesh"):
                grad = distribute_tensor(grad, p.device_mesh, p.placements)
            p.grad = None if (step, stage) == (3, 0) else grad
        optimizer.step()
        reports.append((optimizer.report.applied, optimizer.report.grad_norm))
    return reports, whole(model)


def plain(folder):
    return train(layers([dist.get_rank()]), dist.get_world_size(), norm_group=dist.group.WORLD)


def sharded(folder):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "shards"))
    model = layers([dist.get_rank()])
    fully_shard(model[str(dist.get_rank())], mesh=mesh["shards"])
    with pytest.raises(optgraph.OptgraphError, match="give the stages' group as norm_group"):
        train(model, 2)
    return train(model, 2, norm_group=mesh.get_group("stages"))


def train_whole(shard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 4))
    shard and shard(model)
    manifest = {
        "optimizer": "adamw",
        "groups": [{"ndim": 2, "kind": "muon"}],
        "clip": {"norm": 0.1},
    }
    optimizer = optgraph.torch.Optimizer(model, manifest | {"running_state": {"mean": [5]}})
    for _ in range(3):
        optimizer.zero_grad()
        model(x := torch.randn(8, 5)).square().mean().backward()
        with pytest.MonkeyPatch.context() as patch:
            shard and _as_if_nccl(patch)
            optimizer.step(stats={"mean": x.mean(0)})
    return whole(model)


def _as_if_nccl(patch):
    """gloo does the sending, but takes only tensors that are on a card."""
    from tests.cuda.frameworks import install_torch

    install_torch(patch)
    all_reduce, batch = dist.all_reduce, dist.batch_isend_irecv

    def reduce_on_card(tensor, group=None):
        assert tensor.is_cuda, "NCCL cannot reduce a tensor of the host"
        all_reduce(host := tensor.cpu(), group=group)
        tensor.copy_(host)

    def send_on_card(operations):
        cards = [x.tensor for x in operations]
        for x in operations:
            assert x.tensor.is_cuda, "NCCL cannot send a tensor of the host"
            x.tensor = x.tensor.cpu()
        for request in batch(operations):
            request.wait()
        for x, card in zip(operations, cards, strict=True):
            card.copy_(x.tensor)
        return []

    patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    patch.setattr(dist, "all_reduce", reduce_on_card)
    patch.setattr(dist, "batch_isend_irecv", send_on_card)


def offloaded(folder):
    mesh, policy = init_device_mesh("cpu", (2,)), CPUOffloadPolicy(pin_memory=False)
    return train_whole(lambda model: fully_shard(model, mesh=mesh, offload_policy=policy))


JOBS = {"plain": plain, "sharded": sharded, "offloaded": offloaded}
