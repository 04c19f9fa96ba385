"""Train a small recommender: two sparse tables and a dense head, under one clip, beside torch.

    python examples/recommender.py

The ratings are made up here, from hidden tastes and some noise. torch needs two optimizers and a
clip written by hand for this, since `clip_grad_norm_` takes no sparse gradients.
"""

import copy
import time

import torch
from torch import nn

import optgraph.torch

USERS, ITEMS, WIDTH = 20_000, 5_000, 32
BATCH, STEPS, RATE, MAX_NORM = 2048, 300, 0.01, 0.2


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(n, WIDTH, sparse=True) for n in (USERS, ITEMS))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def forward(self, users, items):
        user, item = self.tables[0](users), self.tables[1](items)
        return self.head(torch.cat([user, item, user * item], dim=1)).squeeze(1)


def made_up_ratings():
    """Batches of users, items and ratings. A few users and items come far more often than most."""
    tastes, traits = torch.randn(USERS, 4), torch.randn(ITEMS, 4)
    for _ in range(STEPS):
        users, items = ((n ** torch.rand(BATCH)).long() - 1 for n in (USERS, ITEMS))
        ratings = (tastes[users] * traits[items]).sum(1) / 2
        yield users, items, ratings + 0.1 * torch.randn(BATCH)


def optgraph_step(model):
    groups = [
        {"params": model.head.parameters()},
        {"params": model.tables.parameters(), "kind": "sparse_adam", "lr": RATE},
    ]
    return optgraph.torch.AdamW(groups, RATE, max_grad_norm=MAX_NORM).step


def torch_step(model):
    for_head = torch.optim.AdamW(model.head.parameters(), RATE, fused=True)
    for_tables = torch.optim.SparseAdam(model.tables.parameters(), RATE)

    def step():
        for table in model.tables:
            table.weight.grad = table.weight.grad.coalesce()
        grads = [p.grad.values() if p.grad.is_sparse else p.grad for p in model.parameters()]
        factor = (MAX_NORM / (nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
        for grad in grads:
            grad *= factor
        for_head.step()
        for_tables.step()

    return step


def main():
    torch.manual_seed(0)
    model = Recommender()
    twin = copy.deepcopy(model)
    runs = {"optgraph": (model, optgraph_step(model)), "torch": (twin, torch_step(twin))}
    seconds = {name: [] for name in runs}
    print(f"{'step':>5} {'optgraph':>9} {'torch':>9}")
    for number, (users, items, ratings) in enumerate(made_up_ratings(), 1):
        losses = []
        for name, (own, step) in runs.items():
            start = time.perf_counter()
            own.zero_grad()
            loss = nn.functional.mse_loss(own(users, items), ratings)
            loss.backward()
            step()
            seconds[name].append(time.perf_counter() - start)
            losses.append(loss.item())
        if number == 1 or number % 50 == 0:
            print(f"{number:5} {losses[0]:9.4f} {losses[1]:9.4f}")
    for name, own in seconds.items():
        print(f"A typical iteration with {name} takes {1000 * sorted(own)[STEPS // 2]:.2f} ms.")


if __name__ == "__main__":
    main()
