"""Lion (Chen et al., 2023).

p = p - lr (sign(b1 m + (1 - b1) g) + wd p)
m = b2 m + (1 - b2) g
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.references import decay_mask


@custom.rule
def lion(
    param,
    grad,
    m=custom.state(holds="mean"),
    lr=1e-4,
    betas=(0.9, 0.99),
    weight_decay=0,
    cautious=False,
):
    beta1, beta2 = betas
    direction = custom.sign(custom.moving_average(m, grad, beta1))
    decay = custom.decoupled_decay(param, weight_decay)
    if cautious:
        decay = custom.cautious_decay(decay, param, direction)
    return {"param": param - lr * (direction + decay), "m": custom.moving_average(m, grad, beta2)}


@lion.checked_by(may_jump=True)
def _reference(rule, p, g, slots, h):
    m, b1, b2 = slots["m"], h["beta1"], h["beta2"]
    slots["m"] = b2 * m + (1 - b2) * g
    u = np.sign(b1 * m + (1 - b1) * g)
    return p * (1 - h["lr"] * h["weight_decay"] * decay_mask(rule, p, u)) - h["lr"] * u
