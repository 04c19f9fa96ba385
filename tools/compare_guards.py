"""Train a small language model on text with poisoned batches, under each guard.

Usage: python tools/compare_guards.py [--steps N] [--seeds N] [--chart FILE]
"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from benchmarks.cells import table_row
from torch import nn

import optgraph.torch

CONTEXT, BATCH, RATE, HELD_OUT = 8, 128, 5e-3, 2048
FIRST_POISONED, POISONED_EVERY, EVALUATED_EVERY = 300, 50, 10
UNPOISONED = "No poison"
RUNS = {
    UNPOISONED: {},
    "No guard": {},
    "`max_grad_norm=1`": {"max_grad_norm": 1.0},
    '`clip="zclip"`': {"clip": "zclip"},
    '`clip="adagc"`': {"clip": "adagc"},
    '`clip="adagc"`, in backward': {"clip": "adagc", "in_backward": True},
    "`skip_spikes=True`": {"skip_spikes": True},
}
CHART = Path(__file__).parents[1] / "docs" / "guides" / "guards.svg"


def windows():
    """Python's own help texts, as rows of some bytes and the one that follows them."""
    text = "".join(topics.values()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(rows, run, seed, steps):
    """The held-out loss as training goes on, and how many steps were skipped."""
    torch.manual_seed(seed)
    layers = [nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128))
    optimizer = optgraph.torch.AdamW(model.parameters(), RATE, **RUNS[run])

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])

    losses, skipped = [], 0
    for step in range(steps):
        batch = rows[torch.randint(HELD_OUT, len(rows), (BATCH,))]
        if run != UNPOISONED and step >= FIRST_POISONED and step % POISONED_EVERY == 0:
            # One corrupt row, over and over, as from a broken loader.
            batch[:] = batch[0]
            batch[:, -1] = 0
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
        skipped += not optimizer.report.applied
        if (step + 1) % EVALUATED_EVERY == 0:
            with torch.no_grad():
                losses.append(loss_of(rows[:HELD_OUT]).item())
    return losses, skipped


def draw(curves, path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    first = FIRST_POISONED // EVALUATED_EVERY // 2
    for run, losses in curves.items():
        style = {"linewidth": 1.1, "linestyle": ":" if "backward" in run else "-"}
        style |= {"color": "0.8", "linewidth": 4} if run == UNPOISONED else {}
        steps = torch.arange(1, len(losses) + 1) * EVALUATED_EVERY
        axes.plot(steps[first:], losses[first:], label=run.replace("`", ""), **style)
    axes.set(xlabel="Step", ylabel="Held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=CHART)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    rows, curves = windows(), {}
    for run in RUNS:
        results = [train(rows, run, seed, arguments.steps) for seed in range(arguments.seeds)]
        losses = torch.tensor([x for x, _ in results])
        curves[run], last = losses.mean(0), losses[:, -1]
        skipped = statistics.mean(x for _, x in results)
        ends = f"{last.mean():.2f} ({last.min():.2f} to {last.max():.2f})"
        rise = losses[:, FIRST_POISONED // EVALUATED_EVERY - 1 :].diff().max()
        print(table_row(run, ends, f"{rise:.2f}", f"{skipped:.0f}"), flush=True)
    draw(curves, arguments.chart)


if __name__ == "__main__":
    main()
