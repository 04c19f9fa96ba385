"""AdEMAMix (Pagliardini, Ablin and Grangier, 2025), as in Optax. m, v, c1 and c2 are Adam's.

s = b3 s + (1 - b3) g
u = (m / c1 + alpha s) / (sqrt(v / c2 + eps_root) + eps)
p = p - lr (u + wd p)
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import finite_part
from optgraph.language.definition import Number, Optimizer, Slot
from optgraph.language.symbolic import Symbol, sqrt


def ademamix(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    v: Symbol,
    slow: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    beta3: Symbol,
    alpha: Symbol,
    eps: Symbol,
    eps_root: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    # As a change, since float32 cannot hold 0.9999 to a part in 10,000 of its distance from 1.
    slow = slow + (1 - beta3) * (g - slow)
    c1, c2 = 1 - beta1**t, 1 - beta2**t
    u = (1 / c1 * m + alpha * slow) / (sqrt(1 / c2 * v + eps_root) + eps)
    return {"p": p - lr * (u + weight_decay * finite_part(p)), "m": m, "v": v, "slow": slow}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    for slot, key, x in (("m", "beta1", g), ("v", "beta2", g**2), ("slow", "beta3", g)):
        slots[slot] = h[key] * slots[slot] + (1 - h[key]) * x
    m, v = slots["m"] / (1 - h["beta1"] ** h["step"]), slots["v"] / (1 - h["beta2"] ** h["step"])
    u = (m + h["alpha"] * slots["slow"]) / (np.sqrt(v + h["eps_root"]) + h["eps"])
    return p * (1 - h["lr"] * h["weight_decay"]) - h["lr"] * u


class AdEMAMix(Optimizer):
    kind = formula = "ademamix"
    update, reference = staticmethod(ademamix), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "betas": definition.betas(0.9, 0.999, 0.9999),
        "alpha": Number(5.0, values.NOT_NEGATIVE, (0.5, 8)),
        "eps": definition.eps(1e-8),
        "eps_root": definition.eps(0),
        "weight_decay": definition.WEIGHT_DECAY,
    }
    # In 8 bits the rounding's noise would outgrow an average this slow.
    slots = definition.ADAM_MOMENTS | {"slow": Slot("exp_avg_slow", "mean")}
    oracle, torch_name = "optax.contrib.ademamix", "AdEMAMix"
