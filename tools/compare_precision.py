"""Train in float32, with packed state and with 16-bit state. Prints the docs' table.

A seed decides the new weights, the dropout, the order of the batches and the rounding. A run is
within float32's spread if its mean held-out loss lies between float32's lowest and highest.

Usage: python tools/compare_precision.py [--steps N] [--seeds N] [--tasks NAME...] [--runs NAME...]
                                         [--keep FOLDER] [--curves FILE]
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from training_tasks import TASKS
from transformers import logging

import optgraph.torch

DECAY, CLIP = 0.98, 1


class Run(NamedTuple):
    title: str
    dtype: torch.dtype
    # The manifest's. None is torch's AdamW, which rounds to nearest.
    precision: dict | None
    tasks: tuple[str, ...] = tuple(TASKS)


RUNS = {
    "float32": Run("float32", torch.float32, {}),
    "8bit": Run("float32 weights, `8bit`", torch.float32, {"moments": "8bit"}),
    "split8": Run(
        "bfloat16 weights, `split8`, `8bit`",
        torch.bfloat16,
        {"moments": "8bit", "master": "split8"},
    ),
    "16bit": Run(
        "bfloat16 weights, moments and EMA, and no master",
        torch.bfloat16,
        {"moments": "bfloat16", "ema": "bfloat16", "master": False},
        ("minilm",),
    ),
    "torch": Run(
        "torch's AdamW in bfloat16, which rounds to nearest", torch.bfloat16, None, ("minilm",)
    ),
}
DRAWN = ("float32", "8bit", "split8")


def train(task, run, seed, steps):
    """The loss of each batch, and the held-out loss of the weights and of the EMA."""
    torch.manual_seed(seed)
    model, manifest = task.model().to(run.dtype).train(), task.manifest(steps)
    if run.precision is None:
        optimizer = torch.optim.AdamW(model.parameters(), manifest["optimizer"]["lr"], fused=True)
    else:
        manifest |= {"clip": {"norm": CLIP}, "ema": {"decay": DECAY}}
        manifest |= {"precision": run.precision | {"seed": seed}}
        optimizer = optgraph.torch.Optimizer(model, manifest)
    order, seen, losses = random.Random(seed), range(task.held_out, task.rows), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = task.loss(model, order.sample(seen, task.batch))
        loss.backward()
        if run.precision is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        losses.append(loss.item())
    model.eval().requires_grad_(False)
    result = {"losses": losses, "held_out": held_out_loss(task, model)}
    if run.precision is not None:
        with optimizer.ema.applied():
            result["ema"] = held_out_loss(task, model)
    return result


def held_out_loss(task, model):
    batches = torch.arange(task.held_out).view(-1, task.batch)
    return fmean(task.loss(model, rows).item() for rows in batches)


def result_of(arguments, task, key, name, seed):
    """The result of one run, from the folder `--keep` if it is there, and else by training."""
    path = arguments.keep and arguments.keep / f"{key}-{name}-{arguments.steps}-{seed}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    result = train(task, RUNS[name], seed, arguments.steps)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result


def verdict(results, baseline):
    """The mean held-out loss less float32's, and whether it is within float32's spread."""
    ours, theirs = fmean(x["held_out"] for x in results), [x["held_out"] for x in baseline]
    beyond = max(min(theirs) - ours, ours - max(theirs))
    place = "within" if beyond <= 0 else f"outside by {beyond:.4f}"
    return f"{ours - fmean(theirs):+.4f}, {place}"


def print_row(title, results, baseline):
    columns = [
        [fmean(x["losses"][-50:]) for x in results],
        [x["held_out"] for x in results],
        [x["ema"] for x in results if "ema" in x],
    ]
    cells = [", ".join(f"{x:.3f}" for x in column) for column in columns]
    cells.append("" if results is baseline else verdict(results, baseline))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="beside float32")
    parser.add_argument("--keep", type=Path, help="a folder of finished runs, to reuse and add to")
    parser.add_argument("--curves", type=Path, help="where to draw them; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.curves:  # now, so that a missing matplotlib costs no training
        from training_curves import draw
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    tasks, curves = {key: TASKS[key]() for key in arguments.tasks}, {}
    print(*(f"{task.title}: {task.summary}" for task in tasks.values()), "", sep="\n")
    print("| Run | Last 50 batches | Held out | Held out, EMA | Beside float32 |")
    print("|---|---|---|---|---|")
    for key, task in tasks.items():
        print(f"| **{task.title}** | | | | |")
        results = {}
        for name in dict.fromkeys(["float32", *arguments.runs]):
            if key in RUNS[name].tasks:
                seeds = range(arguments.seeds)
                results[name] = [result_of(arguments, task, key, name, seed) for seed in seeds]
                print_row(RUNS[name].title, results[name], results["float32"])
        curves[task.title] = {
            RUNS[name].title: [x["losses"] for x in results[name]]
            for name in DRAWN
            if name in results
        }
    if arguments.curves:
        draw(curves, arguments.curves)


if __name__ == "__main__":
    main()
