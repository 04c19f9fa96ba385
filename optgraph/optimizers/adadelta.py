"""Adadelta (Zeiler, 2012), as in PyTorch.

g = g + wd p
v = rho v + (1 - rho) g^2
u = g sqrt(d + eps) / sqrt(v + eps)
d = rho d + (1 - rho) u^2
p = p - lr u
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.references import with_l2_decay


@custom.rule(guards=["eps"])
def adadelta(
    param,
    grad,
    v=custom.state(holds="square"),
    # 8 bits raise a small square, and here that would lengthen a step.
    deltas=custom.state(holds="square", fits_a_byte=False),
    lr=1.0,
    rho=custom.number(0.9, at_least=0, at_most=1),
    eps=1e-6,
    weight_decay=0,
    maximize=False,
):
    g = custom.with_l2_decay(-grad if maximize else grad, param, weight_decay)
    v = custom.moving_square(v, g, rho)
    u = custom.sqrt(deltas + eps) / custom.sqrt(v + eps) * g
    return {"param": param - lr * u, "v": v, "deltas": custom.moving_square(deltas, u, rho)}


@adadelta.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    g, rho = with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["rho"]
    slots["v"] = rho * slots["v"] + (1 - rho) * g**2
    u = g * np.sqrt((slots["deltas"] + h["eps"]) / (slots["v"] + h["eps"]))
    slots["deltas"] = rho * slots["deltas"] + (1 - rho) * u**2
    return p - h["lr"] * u
