"""RMSprop (Tieleman and Hinton, 2012), as in PyTorch.

g = g + wd p
v = alpha v + (1 - alpha) g^2
m = alpha m + (1 - alpha) g         if centered, and else 0
u = g / (sqrt(v - m^2) + eps)
b = momentum b + u                  with a momentum, and else u
p = p - lr b
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, with_l2_decay
from optgraph.language.definition import Guards, Number, Optimizer, Slot, Switch
from optgraph.language.symbolic import Symbol, equal, sqrt, where


def rmsprop(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    v: Symbol,
    m: Symbol | None = None,
    velocity: Symbol | None = None,
    lr: Symbol,
    alpha: Symbol,
    eps: Symbol,
    weight_decay: Symbol,
    momentum: Symbol | None = None,
) -> dict[str, Symbol]:
    g = with_l2_decay(-g if rule["maximize"] else g, p, weight_decay)
    variance = alpha * v + (1 - alpha) * g * g
    slots = {"v": variance}
    if m is not None:
        m = slots["m"] = alpha * m + (1 - alpha) * g
        # Where v has overflowed, m^2 may have too.
        variance = where(equal(variance, np.inf), variance, variance - m * m)
    u = g / (sqrt(variance) + eps)
    if velocity is not None and momentum is not None:
        u = slots["velocity"] = momentum * velocity + u
    return {"p": p - lr * u, **slots}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g, a = array_with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["alpha"]
    slots["v"] = a * slots["v"] + (1 - a) * g**2
    if "m" in slots:
        slots["m"] = a * slots["m"] + (1 - a) * g
    u = g / (np.sqrt(slots["v"] - slots.get("m", 0) ** 2) + h["eps"])
    if "velocity" in slots:
        u = slots["velocity"] = h["momentum"] * slots["velocity"] + u
    return p - h["lr"] * u


class RMSprop(Optimizer):
    kind = formula = "rmsprop"
    update, reference = staticmethod(rmsprop), staticmethod(_reference)
    settings = {
        "lr": definition.rate(0.01),
        "alpha": Number(0.99, values.FRACTION, (0.8, 0.95)),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "momentum": Number(0, values.FRACTION, (0.9, 0.5)),
        "centered": Switch({False: "v is a mean square", True: "v is centred on the mean"}),
        "maximize": definition.MAXIMIZE,
    }
    slots = {
        "v": Slot("square_avg", "square", fits_a_byte=True),
        "m": Slot(
            "grad_avg",
            "mean",
            needs="centered",
            needs_float32="once rounded, the centered variance v - m^2 can be negative",
        ),
        "velocity": Slot("momentum_buffer", needs="momentum", may_restart=True, fits_a_byte=True),
    }
    has_l2_decay = True
    oracle, torch_name = "torch.optim.RMSprop", "RMSprop"
    torch_arguments = """lr alpha eps weight_decay momentum centered
        capturable foreach maximize differentiable"""
    torch_ranges = {"momentum": values.NOT_NEGATIVE}

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        """With v stored as 0, the centered variance would be negative."""
        return None if rule["centered"] else super().guards(rule, numbers)

    def settle(self, settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in settings.items() if key != "momentum" or x}
