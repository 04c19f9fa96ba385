"""Stepping during backward on several ranks. Each job returns the outcomes with and without it."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from optgraph import OptgraphError
from optgraph.torch import AdamW, Optimizer
from optgraph.torch.backward import early_step as _early_step

MANIFEST = {
    "optimizer": {"kind": "adamw", "lr": 0.01},
    "groups": [{"match": "2.weight", "kind": "muon"}, {"match": "4.*", "kind": "lamb"}],
    "clip": {"norm": 0.05, "scope": "tensor"},
    "skip_nonfinite": "tensor",
    "ema": {},
}


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        first = [nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 9)]
        super().__init__(*first, nn.Linear(9, 1))
        self.sometimes, self.never = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))

    def forward(self, x, is_scaled):
        return super().forward(x) * (self.sometimes if is_scaled else 1)


def train(wrap, in_backward):
    _early_step._BUCKET, model, early = 20, Network(), []
    wrapped, no_sync, optimizer = wrap(model, in_backward)
    for step in range(4):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        *firsts, last = torch.randn(1 + step % 2, 4, 2, 3, 3, generator=generator)
        is_scaled = wrapped is model or dist.get_rank() == 0
        for x in firsts:
            with optimizer.accumulating(), no_sync() if step == 1 else contextlib.nullcontext():
                wrapped(x, is_scaled).square().mean().backward()
        before = whole(model)["4.weight"]
        wrapped(last, is_scaled).square().mean().backward()
        early.append(not torch.equal(before, whole(model)["4.weight"]))
        if in_backward:
            with pytest.raises(OptgraphError, match="its gradient is freed"):
                nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    if wrapped is not model:
        copy.deepcopy(wrapped)
    with optimizer.ema.applied():
        averages = whole(model)
    return early, (whole(model), averages, optimizer.report.grad_norm)


def whole(model):
    return {
        name: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().clone()
        for name, x in model.named_parameters()
    }


def replicated(model, in_backward, **options):
    # The optimizer comes first, as under accelerate.
    optimizer = Optimizer(
        model.to(memory_format=torch.channels_last), MANIFEST, in_backward=in_backward
    )
    options |= {"bucket_cap_mb": 1e-5, "find_unused_parameters": True}
    return (ddp := nn.parallel.DistributedDataParallel(model, **options)), ddp.no_sync, optimizer


def viewed(model, in_backward):
    return replicated(model, in_backward, gradient_as_bucket_view=True)


def sharded(model, in_backward):
    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    for module in (model[2], model[4], model):
        fully_shard(module)
    return model, no_sync, Optimizer(model, MANIFEST, in_backward=in_backward)


def unreduced(folder):
    _optimizer = AdamW((model := nn.Linear(2, 2)).parameters(), in_backward=True)
    try:
        model(torch.ones(2)).sum().backward()
    except OptgraphError as error:
        return str(error)


def twice(folder):
    """What a second backward says, under DDP and under FSDP2."""
    _early_step._BUCKET, said, x = 20, [], torch.ones(4, 2, 3, 3)
    for wrap in (replicated, sharded):
        wrapped, _, _optimizer = wrap(Network(), True)
        wrapped(x, True).sum().backward()
        with pytest.raises(OptgraphError) as caught:
            wrapped(x, True).sum().backward()
        said.append(str(caught.value))
    return said


JOBS = {"unreduced": unreduced, "twice": twice} | {
    wrap.__name__: lambda folder, wrap=wrap: [train(wrap, x) for x in (True, False)]
    for wrap in (replicated, viewed, sharded)
}
