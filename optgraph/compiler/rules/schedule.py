"""Learning-rate schedules: a factor on every group's rate, after `done` applied steps.

They equal the schedules of transformers, and `multi_step` PyTorch's. Those with an end stay at
`min_factor` after `total_steps`.
"""

import math
from collections.abc import Mapping

from optgraph.format.values import MILESTONE
from optgraph.language.symbolic import Symbol, clamp, sin, sqrt, where


def schedule_factor(kind: str, done: Symbol, hyper: Mapping[str, Symbol]) -> Symbol:
    """The factor on the rate after `done` steps. WSD's kind names its decay: "wsd linear"."""
    warmup = hyper["warmup_steps"]
    rising = done / clamp(warmup, low=1)
    if kind == "constant":
        return where(done < warmup, rising, 1)
    if kind == "inverse_sqrt":
        falling = 1 / sqrt(1 + clamp(done - warmup, low=0) / hyper["schedule_timescale"])
        return where(done < warmup, rising, falling)
    if kind == "multi_step":
        factor = where(done < warmup, rising, 1)
        for key in sorted(key for key in hyper if key.startswith(MILESTONE)):
            factor *= where(done < hyper[key], 1, hyper["schedule_gamma"])
        return factor

    total, floor = hyper["total_steps"], hyper["min_factor"]
    if kind.startswith("wsd "):
        length = hyper["schedule_decay_steps"]
        progress = clamp((done - (total - length)) / length, low=0, high=1)
        falling = _decay(kind.removeprefix("wsd "), progress, hyper)
        return floor + (1 - floor) * where(done < warmup, rising, falling)

    falling = _decay(kind, clamp((done - warmup) / clamp(total - warmup, low=1), high=1), hyper)
    return where(done < warmup, rising, floor + (1 - floor) * falling)


def _decay(shape: str, progress: Symbol, hyper: Mapping[str, Symbol]) -> Symbol:
    """From 1 to 0, as `progress` goes from 0 to 1."""
    if shape == "linear":
        return 1 - progress
    if shape == "1-sqrt":
        return 1 - sqrt(progress)
    if shape == "polynomial":
        return (1 - progress) ** hyper["schedule_power"]
    if shape == "cosine_restarts":
        progress = where(progress < 1, hyper["schedule_cycles"] * progress % 1, 1)
    # (1 + cos(pi x)) / 2, through the sine: onnxruntime 1.19 has no float64 Cos.
    return (1 + sin(math.pi * (0.5 - progress))) / 2
