"""Run by torchrun: `guard_ranks.py FOLDER`. Each rank leaves its reports in FOLDER."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import optgraph.torch

JOBS = {
    "zclip": {"clip": {"kind": "zclip", "warmup_steps": 3}, "skip_spikes": {"window": 8}},
    "adagc": {"clip": {"kind": "adagc", "warmup_steps": 3}},
}
SPIKE = 6


def reports_of(job, rank=0, ranks=1):
    torch.manual_seed(0)
    # 7 rows shard unevenly, and 1 leaves a rank with nothing.
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    if ranks > 1:
        fully_shard(model)
    optimizer = optgraph.torch.AdamW(model.named_parameters(), 0.01, norms=True, **JOBS[job])
    reports = []
    for step in range(9):
        x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step))
        # The spike is in the last rank's part of the batch.
        weights = torch.tensor([1.0] * 11 + [1000.0 if step == SPIKE else 1.0])
        optimizer.zero_grad()
        losses = weights * (model(x) - x[:, :1]).square().flatten()
        losses.chunk(ranks)[rank].mean().backward()
        optimizer.step()
        report = optimizer.report
        norms = {name: list(three) for name, three in report.norms.items()}
        reports.append((report.applied, norms, report.skipped))
    return reports


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {job: reports_of(job, rank, dist.get_world_size()) for job in JOBS}
    torch.save(results, Path(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()
