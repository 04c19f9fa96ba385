"""Race AdamW, Muon, NorMuon and SOAP to one loss, by steps and by seconds, on train.py's GPT.

Only the optimizer of the hidden layers' matrices and its rate differ. The goal is the held-out loss
with which AdamW ends. `--sweep` tries several rates for each, and the chart needs matplotlib.

    python examples/gpt/compare.py [--sweep] [--chart FILE]
"""

import argparse
import time

import numpy as np
from train import TRAINING, held_out_loss, loss_of, new_model

import optgraph.torch

BATCH, EVERY = 16, 10
# Each one's settings for the matrices. The rates are the best that `--sweep` finds.
OPTIMIZERS = {
    "AdamW": {"kind": "adamw", "betas": [0.9, 0.95], "lr": 4e-3},
    "Muon": {"kind": "muon", "lr": 0.04},
    "NorMuon": {"kind": "normuon", "lr": 0.04},
    "SOAP": {"kind": "soap", "lr": 8e-3},
    "KL-SOAP": {"kind": "soap", "kl": True, "lr": 8e-3},
}


def run(settings, steps, seed=0):
    """The step, the seconds of training and the average's held-out loss, after each few steps."""
    manifest = {
        "optimizer": {**settings, "weight_decay": 0},
        "groups": [
            {**selector, "kind": "adamw", "lr": 3e-3, "betas": [0.9, 0.95], "weight_decay": 0}
            for selector in ({"match": ["*.wte.*", "*.wpe.*"]}, {"ndim": 1})
        ],
        "schedule": {"kind": "constant", "warmup_steps": 20},
        "clip": {"norm": 1.0},
        "ema": {"decay": 0.9},
    }
    model = new_model(seed)
    optimizer, curve, seconds = optgraph.torch.Optimizer(model, manifest), [], 0
    order = np.random.default_rng(seed).permutation(len(TRAINING))
    for step, rows in enumerate(TRAINING[order].split(BATCH)[:steps], 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss_of(model, rows).backward()
        optimizer.step()
        seconds += time.perf_counter() - start
        if step % EVERY == 0:
            with optimizer.ema.applied():
                curve.append((step, seconds, held_out_loss(model)))
    return np.array(curve)


def sweep(steps):
    for name, settings in OPTIMIZERS.items():
        rates = [factor * settings["lr"] for factor in (0.5, 1, 2)]
        losses = [f"{x:g}: {run(settings | {'lr': x}, steps)[-1, 2]:.3f}" for x in rates]
        print(f"{name:8}", *losses, sep="   ", flush=True)


def reaching(curve, goal):
    """The step and the second at which a curve first comes down to the goal, or NaNs."""
    reached = np.flatnonzero(curve[:, 2] <= goal)
    if not len(reached):
        return np.nan, np.nan
    steps, seconds, losses = curve[max(reached[0] - 1, 0) : reached[0] + 1].T
    return np.interp(-goal, -losses, steps), np.interp(-goal, -losses, seconds)


def draw(curves, goal, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(8, 3.2), layout="constrained")
    for column, (axes, label) in enumerate(zip(panels, ("Steps", "Seconds"), strict=True)):
        axes.axhline(goal, color="0.6", linewidth=0.8, linestyle="--")
        for name, curve in curves.items():
            (line,) = axes.plot(curve[:, column], curve[:, 2], label=name)
            axes.plot(reaching(curve, goal)[column], goal, "o", color=line.get_color(), ms=4)
        axes.set(xlabel=label, ylim=(None, goal + 1))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Held-out loss")
    panels[1].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def race(steps, seeds, chart):
    # The optimizers take turns, so that a slow spell of the machine falls on them all.
    runs = [[run(x, steps, seed) for x in OPTIMIZERS.values()] for seed in range(seeds)]
    curves = dict(zip(OPTIMIZERS, np.mean(runs, axis=0), strict=True))
    goal = curves["AdamW"][-1, 2]
    print(f"To a loss of {goal:.3f}:\n\noptimizer  steps  seconds  last loss")
    for name, curve in curves.items():
        step, second = reaching(curve, goal)
        print(f"{name:9}  {step:5.0f}  {second:7.1f}  {curve[-1, 2]:9.3f}")
    if chart:
        draw(curves, goal, chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--chart")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.sweep:
        sweep(arguments.steps)
    else:
        race(arguments.steps, arguments.seeds, arguments.chart)
