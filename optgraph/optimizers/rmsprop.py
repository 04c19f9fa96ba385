"""RMSprop (Tieleman and Hinton, 2012), as in PyTorch.

g = g + wd p
v = alpha v + (1 - alpha) g^2
m = alpha m + (1 - alpha) g         if centered, and else 0
u = g / (sqrt(v - m^2) + eps)
b = momentum b + u                  with a momentum, and else u
p = p - lr b
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.references import with_l2_decay


@custom.rule(guards=["eps"])
def rmsprop(
    param,
    grad,
    v=custom.state(holds="square"),
    m=custom.state(
        holds="mean",
        needs="centered",
        fits_a_byte=False,
        needs_float32="once rounded, the centered variance v - m^2 can be negative",
    ),
    velocity=custom.state(needs="momentum", may_restart=True, fits_a_byte=True),
    lr=0.01,
    alpha=custom.number(0.99, at_least=0, at_most=1),
    eps=1e-8,
    weight_decay=0,
    momentum=custom.number(0, at_least=0, at_most=1, needs="momentum"),
    centered=False,
    maximize=False,
):
    g = custom.with_l2_decay(-grad if maximize else grad, param, weight_decay)
    v = variance = custom.moving_square(v, g, alpha)
    if centered:
        m = custom.moving_average(m, g, alpha)
        # Where v has overflowed, m^2 may have too.
        variance = custom.where(v == np.inf, v, v - m * m)
    u = g / (custom.sqrt(variance) + eps)
    if velocity is not None:
        u = velocity = momentum * velocity + u
    return {"param": param - lr * u, "v": v, "m": m, "velocity": velocity}


@rmsprop.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    g, a = with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["alpha"]
    slots["v"] = a * slots["v"] + (1 - a) * g**2
    if "m" in slots:
        slots["m"] = a * slots["m"] + (1 - a) * g
    u = g / (np.sqrt(slots["v"] - slots.get("m", 0) ** 2) + h["eps"])
    if "velocity" in slots:
        u = slots["velocity"] = h["momentum"] * slots["velocity"] + u
    return p - h["lr"] * u
