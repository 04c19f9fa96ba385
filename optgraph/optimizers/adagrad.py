"""Adagrad (Duchi, Hazan and Singer, 2011), as in PyTorch.

g = g + wd p
v = v + g^2                         v starts from initial_accumulator_value
p = p - lr / (1 + (t - 1) lr_decay) g / (sqrt(v) + eps)
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.references import with_l2_decay


@custom.rule(guards=["eps"], starts_at_least={"v": "initial_accumulator_value"})
def adagrad(
    param,
    grad,
    step,
    v=custom.state(holds="square", fits_a_byte=False),
    lr=0.01,
    lr_decay=custom.number(0, at_least=0),
    weight_decay=0,
    initial_accumulator_value=custom.number(0, at_least=0),
    eps=1e-10,
    maximize=False,
):
    g = custom.with_l2_decay(-grad if maximize else grad, param, weight_decay)
    # Our state starts as zeros and torch's as that value, and either may be loaded.
    v = custom.clamp(v, low=custom.where(step == 1, initial_accumulator_value, 0)) + g * g
    rate = lr / (1 + (step - 1) * lr_decay)
    return {"param": param - rate * (g / (custom.sqrt(v) + eps)), "v": v}


@adagrad.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    g = with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"])
    start = h["initial_accumulator_value"] if h["step"] == 1 else 0
    v = slots["v"] = np.maximum(slots["v"], start) + g**2
    return p - h["lr"] * g / ((np.sqrt(v) + h["eps"]) * (1 + (h["step"] - 1) * h["lr_decay"]))
