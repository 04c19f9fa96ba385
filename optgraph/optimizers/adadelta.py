"""Adadelta (Zeiler, 2012), as in PyTorch.

g = g + wd p
v = rho v + (1 - rho) g^2
u = g sqrt(d + eps) / sqrt(v + eps)
d = rho d + (1 - rho) u^2
p = p - lr u
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, with_l2_decay
from optgraph.language.definition import Number, Optimizer, Slot
from optgraph.language.symbolic import Symbol, sqrt


def adadelta(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    v: Symbol,
    deltas: Symbol,
    lr: Symbol,
    rho: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    g = with_l2_decay(-g if rule["maximize"] else g, p, weight_decay)
    v = rho * v + (1 - rho) * g * g
    u = sqrt(deltas + eps) / sqrt(v + eps) * g
    return {"p": p - lr * u, "v": v, "deltas": rho * deltas + (1 - rho) * u * u}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g, rho = array_with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["rho"]
    slots["v"] = rho * slots["v"] + (1 - rho) * g**2
    u = g * np.sqrt((slots["deltas"] + h["eps"]) / (slots["v"] + h["eps"]))
    slots["deltas"] = rho * slots["deltas"] + (1 - rho) * u**2
    return p - h["lr"] * u


class Adadelta(Optimizer):
    kind = formula = "adadelta"
    update, reference = staticmethod(adadelta), staticmethod(_reference)
    settings = {
        "lr": definition.rate(1.0),
        "rho": Number(0.9, values.FRACTION, (0.6, 0.95)),
        "eps": definition.eps(1e-6),
        "weight_decay": definition.WEIGHT_DECAY,
        "maximize": definition.MAXIMIZE,
    }
    slots = {
        "v": Slot("square_avg", "square", fits_a_byte=True),
        # Not in 8 bits, which raise a small square: here that would lengthen a step.
        "deltas": Slot("acc_delta", "square"),
    }
    has_l2_decay = True
    oracle, torch_name = "torch.optim.Adadelta", "Adadelta"
    torch_arguments = "lr rho eps weight_decay foreach * capturable maximize differentiable"
