"""StableAdamW (Wortsman et al., 2023), as in optimi. Its moments are stored with no bias.

m = (1 - w1) m + w1 g               w1 = (1 - b1) / (1 - b1^t)
v = (1 - w2) v + w2 g^2             w2 = (1 - b2) / (1 - b2^t)
r = sqrt(mean(g^2 / max(v, eps^2)))
p = p - lr / max(1, r) (m / (sqrt(v) + eps) + wd p)
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import finite_part
from optgraph.language.definition import Number, Optimizer
from optgraph.language.sums import mean
from optgraph.language.symbolic import Symbol, clamp, sqrt, where


def stable_adamw(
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
    weight_decay: Symbol,
    eps: Symbol,
) -> dict[str, Symbol]:
    w1, w2 = (1 - beta1) / (1 - beta1**t), (1 - beta2) / (1 - beta2**t)
    m = (1 - w1) * m + w1 * g
    v = (1 - w2) * v + w2 * g * g
    rms = sqrt(mean(g * g / clamp(v, low=eps * eps), like=g))
    # A NaN counts as 1, and so stays in its own element.
    rate = lr / where(rms > 1, rms, 1)
    change = rate * (m / (sqrt(v) + eps) + weight_decay * finite_part(p))
    return {"p": p - change, "m": m, "v": v}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    for slot, beta, x in (("m", h["beta1"], g), ("v", h["beta2"], g**2)):
        kept = beta * (1 - beta ** (h["step"] - 1)) / (1 - beta ** h["step"])
        slots[slot] = kept * slots[slot] + (1 - kept) * x
    rms = np.sqrt(np.sum(g**2 / np.maximum(slots["v"], h["eps"] ** 2)) / np.float64(g.size))
    rate = h["lr"] / np.fmax(1, rms)
    return p * (1 - rate * h["weight_decay"]) - rate * slots["m"] / (np.sqrt(slots["v"]) + h["eps"])


class StableAdamW(Optimizer):
    kind = formula = "stable_adamw"
    update, reference = staticmethod(stable_adamw), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "betas": definition.betas(0.9, 0.99),
        "weight_decay": Number(0.01, values.NOT_NEGATIVE, (0.1,)),
        "eps": definition.eps(1e-6),
    }
    slots = definition.ADAM_MOMENTS
    sums_tensors = True
    oracle, torch_name = "optimi.StableAdamW", "StableAdamW"
    torch_arguments = """lr betas weight_decay eps decouple_lr max_lr kahan_sum
        foreach triton gradient_release"""
    torch_defaults = {"decouple_lr": False, "triton": None, "gradient_release": False}
    torch_defaults |= {"max_lr": None, "kahan_sum": None}
    torch_refused = {"gradient_release": "use in_backward=True"}

    def settle_group(self, group: dict[str, Any]) -> None:
        if group.get("decouple_lr") and group.get("max_lr") is None:
            group["max_lr"] = float(group["lr"])

    def decay_divisor(self, group: Mapping[str, Any]) -> str | None:
        return "max_lr" if group.get("decouple_lr") else None
