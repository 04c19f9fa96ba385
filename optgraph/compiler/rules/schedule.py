"""Learning-rate schedules: a factor on every group's rate, after `done` applied steps.

They equal the `get_*_schedule_with_warmup` functions of transformers, and stay at `min_factor`
after `total_steps`.
"""

import math
from collections.abc import Mapping

from optgraph.compiler.ir.symbolic import Symbol, clamp, sin, where


def schedule_factor(kind: str, done: Symbol, hyper: Mapping[str, Symbol]) -> Symbol:
    warmup = hyper["warmup_steps"]
    rising = done / clamp(warmup, low=1)
    if kind == "constant":
        return where(done < warmup, rising, 1)

    progress = clamp((done - warmup) / clamp(hyper["total_steps"] - warmup, low=1), high=1)
    # (1 + cos(pi x)) / 2, through the sine: onnxruntime 1.19 has no float64 Cos.
    falling = 1 - progress if kind == "linear" else (1 + sin(math.pi * (0.5 - progress))) / 2
    floor = hyper["min_factor"]
    return where(done < warmup, rising, floor + (1 - floor) * falling)
