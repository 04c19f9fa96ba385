"""Adamax (Kingma and Ba, 2015), as in PyTorch.

g = g + wd p
m = b1 m + (1 - b1) g
u = max(b2 u, |g| + eps)
p = p - lr / (1 - b1^t) m / u
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.references import with_l2_decay


@custom.rule(guards=["eps"])
def adamax(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    peak=custom.state(),
    lr=2e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    maximize=False,
):
    beta1, beta2 = betas
    g = custom.with_l2_decay(-grad if maximize else grad, param, weight_decay)
    m = custom.moving_average(m, g, beta1)
    peak = custom.maximum(beta2 * peak, abs(g) + eps)
    return {"param": param - lr / (1 - beta1**step) * (m / peak), "m": m, "peak": peak}


@adamax.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    g, b1 = with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"]), h["beta1"]
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    peak = slots["peak"] = np.maximum(h["beta2"] * slots["peak"], np.abs(g) + h["eps"])
    return p - h["lr"] * m / (peak * (1 - b1 ** h["step"]))
