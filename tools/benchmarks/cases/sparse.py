"""Times the steps of embedding tables with sparse gradients, and a recommender's iteration."""

import itertools
import statistics
import time

import torch
from torch import nn

import optgraph.torch
from tools.benchmarks.cells import compared, times

WIDTH = 64
BATCHES = 64


def skewed_batches(rows, size):
    """Endless batches of rows. A row's share falls with its rank, and ranks lie anywhere."""
    generator = torch.Generator().manual_seed(0)
    ranks = (rows ** torch.rand(BATCHES, size, generator=generator)).long() - 1
    return itertools.cycle(torch.randperm(rows, generator=generator)[ranks])


def table_alone(run, name):
    """The cells for one class, on a new gradient in each round."""
    rows, size = run.size((1_000_000, 8192), (100, 16))
    steps, before = {}, {}
    for module in (optgraph.torch, torch.optim):
        table = nn.Embedding(rows, WIDTH, sparse=True, _weight=torch.full((rows, WIDTH), 0.1))
        batches, errors = skewed_batches(rows, size), torch.randn(size, WIDTH)

        def new_gradient(table=table, batches=batches, errors=errors):
            table.zero_grad()
            table(next(batches)).backward(errors.clone())

        steps[module], before[module] = getattr(module, name)(table.parameters()).step, new_gradient
    found = run.medians(steps, 3, before)
    return compared(found[optgraph.torch], found[torch.optim])


class Factorisation:
    """Matrix factorisation, with a SparseAdam from `module`."""

    def __init__(self, run, module):
        lengths, size = run.size(((200_000, 50_000), 4096), ((80, 20), 16))
        self.tables = [nn.Embedding(rows, WIDTH, sparse=True) for rows in lengths]
        self.batches = [skewed_batches(rows, size) for rows in lengths]
        self.ratings = torch.randn(size)
        self.optimizer = module.SparseAdam([table.weight for table in self.tables])
        self.step_times = []

    def __call__(self):
        self.optimizer.zero_grad()
        users, items = (x(next(ids)) for x, ids in zip(self.tables, self.batches, strict=True))
        nn.functional.mse_loss((users * items).sum(1), self.ratings).backward()
        start = time.perf_counter()
        self.optimizer.step()
        self.step_times.append(1000 * (time.perf_counter() - start))


def measure(run):
    torch.sparse.check_sparse_tensor_invariants.disable()  # torch's default, without its warning
    for name in ("SparseAdam", "Adagrad"):
        yield "sparse", "One table", name, *table_alone(run, name), ""
    loops = {module: Factorisation(run, module) for module in (optgraph.torch, torch.optim)}
    whole = run.medians(loops, 4)
    steps = (statistics.median(loop.step_times) for loop in loops.values())
    speed_up = times(whole[torch.optim] / whole[optgraph.torch])
    yield "sparse", "Matrix factorisation", "SparseAdam", *compared(*steps), speed_up
