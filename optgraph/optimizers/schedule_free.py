"""Schedule-free AdamW (Defazio et al., 2024). v and c2 are Adam's.

    a = lr min(1, t / warmup_steps)         lr_max is the largest a so far
    w = t^r lr_max^weight_lr_power          c = w / weight_sum, the sum of every w so far
    u = g / (sqrt(v / c2) + eps) + wd p
    p = p + c (z - p) + a (b1 (1 - c) - 1) u
    z = z - a u                             z starts as p

The weights to evaluate are the average x, where p = b1 x + (1 - b1) z.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_finite_part, finite_part, if_finite
from optgraph.language.definition import Number, Optimizer, Real, Scalar, Slot
from optgraph.language.symbolic import Symbol, clamp, equal, sqrt, where

# With 0, p would be z, and x could not be found from them.
_BETA1 = values.Range(0, 1, open_low=True, open_high=True)


def schedule_free_adamw(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    z: Symbol,
    v: Symbol,
    lr_max: Symbol,
    weight_sum: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
    warmup_steps: Symbol,
    r: Symbol,
    weight_lr_power: Symbol,
) -> dict[str, Symbol]:
    a = lr * (t / clamp(warmup_steps, low=t))
    lr_max = clamp(lr_max, low=a)
    w = t**r * lr_max**weight_lr_power
    weight_sum = weight_sum + w
    c = where(weight_sum > 0, w / weight_sum, 0)
    z = where(equal(t, 1), p, z)
    v = beta2 * v + (1 - beta2) * g * g
    u = g / (sqrt(1 / (1 - beta2**t) * v) + eps) + weight_decay * finite_part(p)
    p = p + (c * if_finite(p, z - p) + a * (beta1 * (1 - c) - 1) * u)
    return {"p": p, "z": z - a * u, "v": v, "lr_max": lr_max, "weight_sum": weight_sum}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    rate = h["lr"] * (t / h["warmup_steps"] if t < h["warmup_steps"] else 1)
    slots["lr_max"] = np.maximum(slots["lr_max"], rate)
    weight = t ** h["r"] * slots["lr_max"] ** h["weight_lr_power"]
    total = slots["weight_sum"] = slots["weight_sum"] + weight
    c, z = weight / total if total else 0, slots["z"] if t > 1 else p
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u = g / (np.sqrt(v / (1 - b2**t)) + h["eps"]) + h["weight_decay"] * array_finite_part(p)
    slots["z"] = z - rate * u
    return np.where(np.isinf(p), p, (1 - c) * p + c * z) - rate * (1 - b1 * (1 - c)) * u


class ScheduleFreeAdamW(Optimizer):
    kind = formula = "schedule_free_adamw"
    update, reference = staticmethod(schedule_free_adamw), staticmethod(_reference)
    settings = {
        "lr": definition.rate(0.0025),
        "betas": Number((0.9, 0.999), values.BETA, ((0.5, 0.6),), ("beta1", "beta2")),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "warmup_steps": Number(0, values.COUNT, (4,)),
        "r": Number(0, values.NOT_NEGATIVE, (0.5,)),
        "weight_lr_power": Number(2.0, values.NOT_NEGATIVE, (1,)),
    }
    slots = {"z": Slot("z", is_weight=True), "v": definition.ADAM_MOMENTS["v"]}
    scalars = {"lr_max": Scalar(), "weight_sum": Scalar()}
    has_modes = True
    oracle, torch_name = "schedulefree.AdamWScheduleFree", "AdamWScheduleFree"
    torch_arguments = "lr betas eps weight_decay warmup_steps r weight_lr_power foreach"
    torch_defaults = {"foreach": True}

    def read(self, key: str, value: Any) -> Any:
        value = super().read(key, value)
        return (_BETA1(value[0]), value[1]) if key == "betas" else value

    def range_of(self, key: str) -> Callable[[Any], float]:
        return _BETA1 if key == "beta1" else super().range_of(key)

    def change_of_mode(self, numbers: Mapping[str, Real], is_training: bool) -> tuple[str, Real]:
        return "z", 1 - numbers["beta1"] if is_training else 1 - 1 / numbers["beta1"]
