"""Adamax (Kingma and Ba, 2015), as in PyTorch.

g = g + wd p
m = b1 m + (1 - b1) g
u = max(b2 u, |g| + eps)
p = p - lr / (1 - b1^t) m / u
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, with_l2_decay
from optgraph.language.definition import Optimizer, Slot
from optgraph.language.symbolic import Symbol, maximum


def adamax(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    peak: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    g = with_l2_decay(-g if rule["maximize"] else g, p, weight_decay)
    m = beta1 * m + (1 - beta1) * g
    peak = maximum(beta2 * peak, abs(g) + eps)
    return {"p": p - lr / (1 - beta1**t) * (m / peak), "m": m, "peak": peak}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g, b1 = array_with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["beta1"]
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    peak = slots["peak"] = np.maximum(h["beta2"] * slots["peak"], np.abs(g) + h["eps"])
    return p - h["lr"] * m / (peak * (1 - b1 ** h["step"]))


class Adamax(Optimizer):
    kind = formula = "adamax"
    update, reference = staticmethod(adamax), staticmethod(_reference)
    settings = {
        "lr": definition.rate(2e-3),
        "betas": definition.betas(0.9, 0.999),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "maximize": definition.MAXIMIZE,
    }
    slots = {"m": Slot("exp_avg", "mean", fits_a_byte=True), "peak": Slot("exp_inf")}
    has_l2_decay = True
    oracle, torch_name = "torch.optim.Adamax", "Adamax"
    torch_arguments = "lr betas eps weight_decay foreach * maximize differentiable capturable"
