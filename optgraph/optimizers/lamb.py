"""LAMB (You et al., 2020), as in Optax. m, v, c1 and c2 are Adam's.

u = (m / c1) / (sqrt(v / c2 + eps_root) + eps) + wd p
p = p - lr (|p| / |u|) u            the ratio is 1 if either norm is 0
"""

from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_finite_part, finite_part
from optgraph.language.definition import Optimizer
from optgraph.language.sums import norm
from optgraph.language.symbolic import Symbol, equal, sqrt, where


def lamb(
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
    eps_root: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    c1, c2 = 1 - beta1**t, 1 - beta2**t
    u = 1 / c1 * m / (sqrt(1 / c2 * v + eps_root) + eps) + weight_decay * finite_part(p)
    size, length = norm(finite_part(p)), norm(u)
    trust = where(equal(size, 0) | equal(length, 0), 1, size / length)
    return {"p": p - lr * trust * u, "m": m, "v": v}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t) + h["eps_root"]) + h["eps"])
    u = u + h["weight_decay"] * array_finite_part(p)
    size, length = np.linalg.norm(array_finite_part(p)), np.linalg.norm(u)
    return p - h["lr"] * u * (size / length if size and length else 1)


class Lamb(Optimizer):
    kind = formula = "lamb"
    update, reference = staticmethod(lamb), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "betas": definition.betas(0.9, 0.999),
        "eps": definition.eps(1e-6),
        "eps_root": definition.eps(0),
        "weight_decay": definition.WEIGHT_DECAY,
    }
    slots = definition.ADAM_MOMENTS
    sums_tensors = True
    oracle, torch_name = "optax.lamb", "Lamb"
