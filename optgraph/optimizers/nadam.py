"""NAdam (Dozat, 2016), as in PyTorch. m, v and c2 are Adam's.

mu(t) = b1 (1 - 0.96^(t momentum_decay) / 2)
P = P mu(t)                         one number for a tensor, which starts from 1
u = (1 - mu(t)) g / (1 - P) + mu(t + 1) m / (1 - P mu(t + 1))
p = p - lr u / (sqrt(v / c2) + eps)
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, finite_part, with_l2_decay
from optgraph.language.definition import Number, Optimizer, Scalar
from optgraph.language.symbolic import Symbol, equal, sqrt, where


def nadam(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    v: Symbol,
    mu_product: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
    momentum_decay: Symbol,
) -> dict[str, Symbol]:
    if rule["maximize"]:
        g = -g
    if not rule["decoupled_weight_decay"]:
        g = with_l2_decay(g, p, weight_decay)
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g

    mu, next_mu = (beta1 * (1 - 0.96 ** (n * momentum_decay) / 2) for n in (t, t + 1))
    mu_product = where(equal(t, 1), 1, mu_product) * mu
    u = (1 - mu) / (1 - mu_product) * g + next_mu / (1 - mu_product * next_mu) * m
    root = sqrt(1 - beta2**t)
    change = lr * root * (u / (sqrt(v) + eps * root))
    if rule["decoupled_weight_decay"]:
        change = change + lr * weight_decay * finite_part(p)
    return {"p": p - change, "m": m, "v": v, "mu_product": mu_product}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    g = -g if rule["maximize"] else g
    if rule["decoupled_weight_decay"]:
        p = p * (1 - h["lr"] * h["weight_decay"])
    else:
        g = array_with_l2_decay(g, p, h["weight_decay"])
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    now, later = b1 * (1 - 0.5 * 0.96 ** (np.array([t, t + 1]) * h["momentum_decay"]))
    product = slots["mu_product"] = now * (slots["mu_product"] if t > 1 else 1)
    u = g * (1 - now) / (1 - product) + m * later / (1 - product * later)
    return p - h["lr"] * u / (np.sqrt(v / (1 - b2**t)) + h["eps"])


class NAdam(Optimizer):
    kind = formula = "nadam"
    update, reference = staticmethod(nadam), staticmethod(_reference)
    settings = {
        "lr": definition.rate(2e-3),
        "betas": definition.betas(0.9, 0.999),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "momentum_decay": Number(4e-3, values.NOT_NEGATIVE, (0.5, 3)),
        "decoupled_weight_decay": definition.DECOUPLED,
        "maximize": definition.MAXIMIZE,
    }
    slots, scalars = definition.ADAM_MOMENTS, {"mu_product": Scalar(torch_start=1)}
    has_l2_decay = True
    oracle, torch_name = "torch.optim.NAdam", "NAdam"
    torch_arguments = """lr betas eps weight_decay momentum_decay decoupled_weight_decay
        * foreach maximize capturable differentiable"""
