"""AdEMAMix (Pagliardini, Ablin and Grangier, 2025), as in Optax. m, v, c1 and c2 are Adam's.

s = b3 s + (1 - b3) g
u = (m / c1 + alpha s) / (sqrt(v / c2 + eps_root) + eps)
p = p - lr (u + wd p)
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask


@custom.rule(guards=["eps"])
def ademamix(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    # In 8 bits the rounding's noise would outgrow an average this slow.
    slow=custom.state(holds="mean", fits_a_byte=False),
    lr=1e-3,
    betas=(0.9, 0.999, 0.9999),
    alpha=custom.number(5.0, at_least=0),
    eps=1e-8,
    eps_root=custom.number(0, at_least=0),
    weight_decay=0,
    cautious=False,
):
    beta1, beta2, beta3 = betas
    m = custom.moving_average(m, grad, beta1)
    v = custom.moving_square(v, grad, beta2)
    # As a change, since float32 cannot hold 0.9999 to a part in 10,000 of its distance from 1.
    slow = slow + (1 - beta3) * (grad - slow)
    root = custom.sqrt(custom.debiased(v, beta2, step) + eps_root)
    u = (custom.debiased(m, beta1, step) + alpha * slow) / (root + eps)
    change = lr * (u + decay_term(param, weight_decay, u, cautious))
    return {"param": param - change, "m": m, "v": v, "slow": slow}


@ademamix.checked_by()
def _reference(rule, p, g, slots, h):
    for slot, key, x in (("m", "beta1", g), ("v", "beta2", g**2), ("slow", "beta3", g)):
        slots[slot] = h[key] * slots[slot] + (1 - h[key]) * x
    m, v = slots["m"] / (1 - h["beta1"] ** h["step"]), slots["v"] / (1 - h["beta2"] ** h["step"])
    u = (m + h["alpha"] * slots["slow"]) / (np.sqrt(v + h["eps_root"]) + h["eps"])
    return p * (1 - h["lr"] * h["weight_decay"] * decay_mask(rule, p, u)) - h["lr"] * u
