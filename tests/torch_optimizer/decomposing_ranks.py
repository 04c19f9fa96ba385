"""States of every shape, decompositions and pieces on several ranks, against one process."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from optgraph.torch import SOAP
from tests.rules.linear_rules import assorted
from tests.support import assert_close
from tests.torch_optimizer.matrix_ranks import checkpoint

SOAP_SETTINGS = {"precondition_frequency": 2, "max_precondition_dim": 8}
# Some have fewer rows than there are ranks. No factor of SOAP's is singular.
GROUPS = {
    "soap": (SOAP_SETTINGS, [(7, 7), (2, 2), (1, 20), (70, 5)]),
    "kl": (SOAP_SETTINGS | {"kl": True}, [(5, 5)]),
    "normuon": ({"kind": "normuon"}, [(5, 7)]),
    "assorted": ({"kind": assorted}, [(5, 9), (1, 6), (70, 2, 2)]),
    "stacked": ({"kind": assorted, "batch_axes": 1}, [(2, 4, 9)]),
    "split": ({"kind": assorted, "split_rows": [9, 4]}, [(13, 6)]),
}


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{name} {shape}": torch.randn(shape, generator=generator, dtype=torch.float64)
        for name, (_, shapes) in GROUPS.items()
        for shape in shapes
    }


class Weights(nn.Module):
    def __init__(self, place=lambda x: x):
        super().__init__()
        for name, value in drawn(99).items():
            self.register_parameter(name, nn.Parameter(place(value)))

    def forward(self, grads):
        return sum((p * grads[name]).sum() for name, p in self.named_parameters())


def optimizer_of(model, **options):
    groups = [
        {"params": [x for x in model.named_parameters() if x[0].startswith(name)], **settings}
        for name, (settings, _) in GROUPS.items()
    ]
    return SOAP(groups, lr=0.02, **options)


def train(model, optimizer, steps):
    for step in steps:
        for number, (name, grad) in enumerate(drawn(step).items()):
            p = model.get_parameter(name)
            if hasattr(p, "device_mesh"):
                grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = None if (step + number) % 5 == 0 else grad
        optimizer.step()
    return model


def assert_agree(model, expected):
    for (name, p), wanted in zip(model.named_parameters(), expected.parameters(), strict=True):
        whole = p.full_tensor() if hasattr(p, "full_tensor") else p
        assert_close(whole.detach(), wanted.detach(), name, factor=1000)
    print("agreed")


def finish(model, optimizer):
    alone = Weights()
    assert_agree(train(model, optimizer, range(3, 7)), train(alone, optimizer_of(alone), range(7)))


def resume(model, folder):
    optimizer = optimizer_of(model)
    dcp.load(content := checkpoint(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=content["model"], optim_state_dict=content["optimizer"]
    )
    finish(model, optimizer)


def saving(mesh, folder):
    fully_shard(model := Weights(), mesh=mesh)
    train(model, optimizer := optimizer_of(model), range(3))
    dcp.save(checkpoint(model, optimizer), checkpoint_id=folder)
    finish(model, optimizer)


def resuming(mesh, folder):
    fully_shard(model := Weights(), mesh=mesh)
    resume(model, folder)


def columns(mesh, folder):
    resume(Weights(lambda x: distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None)), folder)


def replicas(mesh, folder):
    """Under DDP and in backward. The replicas must keep the same bits."""
    model, alone = Weights(), Weights()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = optimizer_of(model, in_backward=True)
    for step in range(4):
        wrapped(drawn(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer = optimizer_of(alone)
    for step in range(4):
        for p, grad in zip(alone.parameters(), drawn(step).values(), strict=True):
            p.grad = grad
        optimizer.step()
    dist.all_gather_object(everyones := [None] * mesh.size(), model.state_dict())
    torch.testing.assert_close(everyones[0], everyones[-1], rtol=0, atol=0)
    assert_agree(model, alone)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for job in sys.argv[2:]:
        globals()[job](init_device_mesh("cpu", (dist.get_world_size(),)), sys.argv[1])
    dist.destroy_process_group()
