"""Races AdamW and the matrix rules to one loss, as `examples/gpt/compare.py` does."""

import runpy
import sys

import numpy as np

from tools.benchmarks.harness import ROOT

EXAMPLE = ROOT / "examples/gpt"
SEEDS = 3


def load_example():
    sys.path.insert(0, str(EXAMPLE))  # for its `import train`
    try:
        return runpy.run_path(str(EXAMPLE / "compare.py"))
    finally:
        sys.path.remove(str(EXAMPLE))


def measure(run):
    example = load_example()
    optimizers, steps = dict(run.each(example["OPTIMIZERS"].items())), run.size(300, 10)
    # The optimizers take turns, so that a slow spell of the machine falls on them all.
    runs = [
        [example["run"](settings, steps, seed) for settings in optimizers.values()]
        for seed in run.each(range(SEEDS))
    ]
    curves = dict(zip(optimizers, np.mean(runs, axis=0), strict=True))
    goal = curves["AdamW"][-1, 2]
    for name, curve in curves.items():
        step, seconds = example["reaching"](curve, goal)
        rate = optimizers[name]["lr"]
        yield "race", name, f"{step:.0f}", f"{seconds:.1f}", f"{curve[-1, 2]:.3f}", f"{rate:g}"
    if run.charts:
        example["draw"](curves, goal, run.charts / "race.svg")
