"""Sparse tables under DDP. The job returns the weights with our optimizer and with torch's."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import optgraph.torch
from optgraph.torch.backward import early_step
from tests.torch_optimizer.test_sparse import Recommender


def train(make_optimizer):
    early_step._BUCKET, model = 1, Recommender()
    wrapped, optimizer = DistributedDataParallel(model), make_optimizer(model.parameters())
    for step in range(4):
        wrapped(10 * dist.get_rank() + step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def tables(folder):
    return {
        "torch": train(lambda params: torch.optim.SGD(params, 0.1)),
        "ordinary": train(lambda params: optgraph.torch.SGD(params, 0.1)),
        "in backward": train(lambda params: optgraph.torch.SGD(params, 0.1, in_backward=True)),
    }


JOBS = {"tables": tables}
