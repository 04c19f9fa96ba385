"""A whole optimizer in one file: PyTorch's RMSprop, without its centred form.

s = alpha s + (1 - alpha) g^2
b = momentum b + g / (sqrt(s) + eps)
p = p - lr b
"""

import numpy as np

from optgraph import optimizers
from optgraph.format import values
from optgraph.language import definition
from optgraph.language.definition import Number, Optimizer, Slot
from optgraph.language.symbolic import sqrt


def rmsprop(rule, *, p, g, t, s, b=None, lr, alpha, eps, momentum):
    g = -g if rule["maximize"] else g
    s = alpha * s + (1 - alpha) * g * g
    u = g / (sqrt(s) + eps)
    if b is None:
        return {"p": p - lr * u, "s": s}
    b = momentum * b + u
    return {"p": p - lr * b, "s": s, "b": b}


def reference(rule, p, g, slots, h):
    slots["s"] = h["alpha"] * slots["s"] + (1 - h["alpha"]) * g**2
    u = (-g if rule["maximize"] else g) / (np.sqrt(slots["s"]) + h["eps"])
    if "b" in slots:
        u = slots["b"] = h["momentum"] * slots["b"] + u
    return p - h["lr"] * u


class ToyRMSprop(Optimizer):
    kind = formula = "toy_rmsprop"
    update, reference = staticmethod(rmsprop), staticmethod(reference)
    settings = {
        "lr": Number(0.01, values.NOT_NEGATIVE, (0.1,)),
        "alpha": Number(0.99, values.BETA, (0.5,)),
        "eps": Number(1e-8, values.NOT_NEGATIVE, (0.1,)),
        "momentum": Number(0, values.FRACTION, (0.9,)),
        "maximize": definition.MAXIMIZE,
    }
    slots = {"s": Slot("square_avg", "square"), "b": Slot("momentum_buffer", needs="momentum")}
    torch_name = "ToyRMSprop"


optimizers.register(ToyRMSprop)
