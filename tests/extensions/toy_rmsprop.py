"""A whole optimizer in one file: PyTorch's RMSprop, without its centred form.

s = alpha s + (1 - alpha) g^2
b = momentum b + g / (sqrt(s) + eps)
p = p - lr b
"""

import numpy as np

from optgraph import custom, optimizers


@custom.rule
def toy_rmsprop(
    param,
    grad,
    s=custom.state(holds="square", fits_a_byte=False),
    b=custom.state(needs="momentum"),
    lr=0.01,
    alpha=custom.number(0.99, at_least=0, below=1),
    eps=1e-8,
    momentum=custom.number(0, at_least=0, at_most=1),
    maximize=False,
):
    g = -grad if maximize else grad
    s = custom.moving_square(s, g, alpha)
    u = g / (custom.sqrt(s) + eps)
    if b is not None:
        u = b = momentum * b + u
    return {"param": param - lr * u, "s": s, "b": b}


@toy_rmsprop.checked_by()
def reference(rule, p, g, slots, h):
    slots["s"] = h["alpha"] * slots["s"] + (1 - h["alpha"]) * g**2
    u = (-g if rule["maximize"] else g) / (np.sqrt(slots["s"]) + h["eps"])
    if "b" in slots:
        u = slots["b"] = h["momentum"] * slots["b"] + u
    return p - h["lr"] * u


optimizers.register(toy_rmsprop)
