"""NAdam (Dozat, 2016), as in PyTorch. m, v and c2 are Adam's.

mu(t) = b1 (1 - 0.96^(t momentum_decay) / 2)
P = P mu(t)                         one number for a tensor, which starts from 1
u = (1 - mu(t)) g / (1 - P) + mu(t + 1) m / (1 - P mu(t + 1))
p = p - lr u / (sqrt(v / c2) + eps)
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import cautious_needs, decay_term
from optgraph.optimizers.references import decay_mask, with_l2_decay


@custom.rule(settle=cautious_needs("decoupled_weight_decay"), guards=["eps"])
def nadam(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    mu_product=custom.state(shape=(), start=1),
    lr=2e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    momentum_decay=custom.number(4e-3, at_least=0),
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

    mu, next_mu = (beta1 * (1 - 0.96 ** (t * momentum_decay) / 2) for t in (step, step + 1))
    mu_product = mu_product * mu
    u = (1 - mu) / (1 - mu_product) * g + next_mu / (1 - mu_product * next_mu) * m
    root = custom.sqrt(1 - beta2**step)
    change = lr * root * (u / (custom.sqrt(v) + eps * root))
    if decoupled_weight_decay:
        change = change + decay_term(param, lr * weight_decay, u, cautious)
    return {"param": param - change, "m": m, "v": v, "mu_product": mu_product}


@nadam.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    g = -g if rule["maximize"] else g
    if not rule["decoupled_weight_decay"]:
        g = with_l2_decay(g, p, h["weight_decay"])
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    now, later = b1 * (1 - 0.5 * 0.96 ** (np.array([t, t + 1]) * h["momentum_decay"]))
    product = slots["mu_product"] = now * (slots["mu_product"] if t > 1 else 1)
    u = g * (1 - now) / (1 - product) + m * later / (1 - product * later)
    if rule["decoupled_weight_decay"]:
        p = p * (1 - h["lr"] * h["weight_decay"] * decay_mask(rule, p, u))
    return p - h["lr"] * u / (np.sqrt(v / (1 - b2**t)) + h["eps"])
