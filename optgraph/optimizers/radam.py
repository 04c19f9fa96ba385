"""RAdam (Liu et al., 2020), as in PyTorch. m, v, c1 and c2 are Adam's.

R = 2 / (1 - b2) - 1                r = R - 2 t b2^t / c2
k = sqrt((r - 4) (r - 2) R / ((R - 4) (R - 2) r))
p = p - lr (m / c1) k sqrt(c2) / (sqrt(v) + eps)        once r > 5
p = p - lr (m / c1)                                     until then
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, finite_part, with_l2_decay
from optgraph.language.definition import Optimizer
from optgraph.language.symbolic import Symbol, clamp, sqrt, where


def radam(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    v: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    if rule["maximize"]:
        g = -g
    if not rule["decoupled_weight_decay"]:
        g = with_l2_decay(g, p, weight_decay)
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g

    c1, c2 = 1 - beta1**t, 1 - beta2**t
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * t * beta2**t / c2
    is_adaptive = rho > 5
    k = sqrt(_rectifier(rho) / _rectifier(rho_inf))
    rate = lr / c1 * where(is_adaptive, k * sqrt(c2), 1)
    change = rate * (m / where(is_adaptive, sqrt(v) + eps, 1))
    if rule["decoupled_weight_decay"]:
        change = change + lr * weight_decay * finite_part(p)
    return {"p": p - change, "m": m, "v": v}


def _rectifier(rho: Symbol) -> Symbol:
    rho = clamp(rho, low=5)  # so that it is defined where it is not used, too
    return (rho - 4) * (rho - 2) / rho


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    g = -g if rule["maximize"] else g
    if rule["decoupled_weight_decay"]:
        p = p * (1 - h["lr"] * h["weight_decay"])
    else:
        g = array_with_l2_decay(g, p, h["weight_decay"])
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u, limit = m / (1 - b1**t), 2 / (1 - b2) - 1
    r = limit - 2 * t * b2**t / (1 - b2**t)
    if r > 5:
        k = np.sqrt((r - 4) * (r - 2) * limit / ((limit - 4) * (limit - 2) * r))
        u = u * k * np.sqrt(1 - b2**t) / (np.sqrt(v) + h["eps"])
    return p - h["lr"] * u


class RAdam(Optimizer):
    kind = formula = "radam"
    update, reference = staticmethod(radam), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "betas": definition.betas(0.9, 0.999),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "decoupled_weight_decay": definition.DECOUPLED,
        "maximize": definition.MAXIMIZE,
    }
    slots = definition.ADAM_MOMENTS
    has_l2_decay = True
    oracle, torch_name = "torch.optim.RAdam", "RAdam"
    torch_arguments = """lr betas eps weight_decay decoupled_weight_decay
        * foreach maximize capturable differentiable"""
