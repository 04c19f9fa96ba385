"""Adagrad (Duchi, Hazan and Singer, 2011), as in PyTorch.

g = g + wd p
v = v + g^2                         v starts from initial_accumulator_value
p = p - lr / (1 + (t - 1) lr_decay) g / (sqrt(v) + eps)
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, with_l2_decay
from optgraph.language.definition import Number, Optimizer, Slot
from optgraph.language.symbolic import Symbol, clamp, equal, sqrt, where


def adagrad(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    v: Symbol,
    lr: Symbol,
    lr_decay: Symbol,
    weight_decay: Symbol,
    initial_accumulator_value: Symbol,
    eps: Symbol,
) -> dict[str, Symbol]:
    g = with_l2_decay(-g if rule["maximize"] else g, p, weight_decay)
    # Our state starts as zeros and torch's as that value, and either may be loaded.
    v = clamp(v, low=where(equal(t, 1), initial_accumulator_value, 0)) + g * g
    return {"p": p - lr / (1 + (t - 1) * lr_decay) * (g / (sqrt(v) + eps)), "v": v}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g = array_with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"])
    start = h["initial_accumulator_value"] if h["step"] == 1 else 0
    v = slots["v"] = np.maximum(slots["v"], start) + g**2
    return p - h["lr"] * g / ((np.sqrt(v) + h["eps"]) * (1 + (h["step"] - 1) * h["lr_decay"]))


class Adagrad(Optimizer):
    kind = formula = "adagrad"
    update, reference = staticmethod(adagrad), staticmethod(_reference)
    settings = {
        "lr": definition.rate(0.01),
        "lr_decay": Number(0, values.NOT_NEGATIVE, (0.3,)),
        "weight_decay": definition.WEIGHT_DECAY,
        "initial_accumulator_value": Number(0, values.NOT_NEGATIVE, (0.1,)),
        "eps": definition.eps(1e-10),
        "maximize": definition.MAXIMIZE,
    }
    slots = {"v": Slot("sum", "square", torch_start="initial_accumulator_value")}
    has_l2_decay = True
    oracle, torch_name = "torch.optim.Adagrad", "Adagrad"
    torch_arguments = """lr lr_decay weight_decay initial_accumulator_value eps foreach
        * maximize differentiable fused"""
