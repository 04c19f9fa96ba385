"""Schedule-free AdamW (Defazio et al., 2024). v and c2 are Adam's.

    a = lr min(1, t / warmup_steps)         lr_max is the largest a so far
    w = t^r lr_max^weight_lr_power          c = w / weight_sum, the sum of every w so far
    u = g / (sqrt(v / c2) + eps) + wd p
    p = p + c (z - p) + a (b1 (1 - c) - 1) u
    z = z - a u                             z starts as p

The weights to evaluate are the average x, where p = b1 x + (1 - b1) z.
"""

import numpy as np

from optgraph import custom
from optgraph.format.traits import Modes
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask, finite_part


@custom.rule(guards=["eps"], modes=Modes(towards="z", weight="beta1"))
def schedule_free_adamw(
    param,
    grad,
    step,
    z=custom.state(start="param"),
    v=custom.state(holds="square"),
    lr_max=custom.state(shape=()),
    weight_sum=custom.state(shape=()),
    lr=0.0025,
    # With a first beta of 0, p would be z, and x could not be found from them.
    betas=(custom.number(0.9, above=0, below=1), 0.999),
    eps=1e-8,
    weight_decay=0,
    warmup_steps=custom.number(0, at_least=0, whole=True),
    r=custom.number(0, at_least=0),
    weight_lr_power=custom.number(2.0, at_least=0),
    cautious=False,
):
    beta1, beta2 = betas
    a = lr * (step / custom.clamp(warmup_steps, low=step))
    lr_max = custom.clamp(lr_max, low=a)
    w = step**r * lr_max**weight_lr_power
    weight_sum = weight_sum + w
    c = custom.where(weight_sum > 0, w / weight_sum, 0)
    v = custom.moving_square(v, grad, beta2)
    u = grad / (custom.sqrt(custom.debiased(v, beta2, step)) + eps)
    u = u + decay_term(param, weight_decay, grad, cautious)
    change = c * custom.if_finite(param, z - param) + a * (beta1 * (1 - c) - 1) * u
    return {
        "param": param + change,
        "z": z - a * u,
        "v": v,
        "lr_max": lr_max,
        "weight_sum": weight_sum,
    }


@schedule_free_adamw.checked_by()
def _reference(rule, p, g, slots, h):
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    rate = h["lr"] * (t / h["warmup_steps"] if t < h["warmup_steps"] else 1)
    slots["lr_max"] = np.maximum(slots["lr_max"], rate)
    weight = t ** h["r"] * slots["lr_max"] ** h["weight_lr_power"]
    total = slots["weight_sum"] = slots["weight_sum"] + weight
    c, z = weight / total if total else 0, slots["z"] if t > 1 else p
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u = g / (np.sqrt(v / (1 - b2**t)) + h["eps"])
    u = u + h["weight_decay"] * decay_mask(rule, p, g) * finite_part(p)
    slots["z"] = z - rate * u
    return np.where(np.isinf(p), p, (1 - c) * p + c * z) - rate * (1 - b1 * (1 - c)) * u
