"""RAdam (Liu et al., 2020), as in PyTorch. m, v, c1 and c2 are Adam's.

R = 2 / (1 - b2) - 1                r = R - 2 t b2^t / c2
k = sqrt((r - 4) (r - 2) R / ((R - 4) (R - 2) r))
p = p - lr (m / c1) k sqrt(c2) / (sqrt(v) + eps)        once r > 5
p = p - lr (m / c1)                                     until then
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import cautious_needs, decay_term
from optgraph.optimizers.references import decay_mask, with_l2_decay


@custom.rule(settle=cautious_needs("decoupled_weight_decay"), guards=["eps"])
def radam(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    decoupled_weight_decay=False,
    maximize=False,
    cautious=False,
):
    beta1, beta2 = betas
    g = -grad if maximize else grad
    if not decoupled_weight_decay:
        g = custom.with_l2_decay(g, param, weight_decay)
    m = custom.moving_average(m, g, beta1)
    v = custom.moving_square(v, g, beta2)

    c1, c2 = 1 - beta1**step, 1 - beta2**step
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * step * beta2**step / c2
    is_adaptive = rho > 5
    k = custom.sqrt(_rectifier(rho) / _rectifier(rho_inf))
    rate = lr / c1 * custom.where(is_adaptive, k * custom.sqrt(c2), 1)
    change = rate * (m / custom.where(is_adaptive, custom.sqrt(v) + eps, 1))
    if decoupled_weight_decay:
        change = change + decay_term(param, lr * weight_decay, m, cautious)
    return {"param": param - change, "m": m, "v": v}


def _rectifier(rho):
    rho = custom.clamp(rho, low=5)  # so that it is defined where it is not used, too
    return (rho - 4) * (rho - 2) / rho


@radam.checked_by(has_l2_decay=True, deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    g = -g if rule["maximize"] else g
    if not rule["decoupled_weight_decay"]:
        g = with_l2_decay(g, p, h["weight_decay"])
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u, limit = m / (1 - b1**t), 2 / (1 - b2) - 1
    r = limit - 2 * t * b2**t / (1 - b2**t)
    if r > 5:
        k = np.sqrt((r - 4) * (r - 2) * limit / ((limit - 4) * (limit - 2) * r))
        u = u * k * np.sqrt(1 - b2**t) / (np.sqrt(v) + h["eps"])
    if rule["decoupled_weight_decay"]:
        p = p * (1 - h["lr"] * h["weight_decay"] * decay_mask(rule, p, u))
    return p - h["lr"] * u
