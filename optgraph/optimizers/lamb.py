"""LAMB (You et al., 2020), as in Optax. m, v, c1 and c2 are Adam's.

u = (m / c1) / (sqrt(v / c2 + eps_root) + eps) + wd p
p = p - lr (|p| / |u|) u            the ratio is 1 if either norm is 0
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask, finite_part


@custom.rule(guards=["eps"], sums_tensors=True)
def lamb(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-6,
    eps_root=custom.number(0, at_least=0),
    weight_decay=0,
    cautious=False,
):
    m = custom.moving_average(m, grad, betas[0])
    v = custom.moving_square(v, grad, betas[1])
    u = custom.scale_by_adam(m, v, step, betas, eps, eps_root)
    u = u + decay_term(param, weight_decay, m, cautious)
    size, length = custom.norm(custom.finite_part(param)), custom.norm(u)
    trust = custom.where((size == 0) | (length == 0), 1, size / length)
    return {"param": param - lr * trust * u, "m": m, "v": v}


@lamb.checked_by(deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    b1, b2, t = h["beta1"], h["beta2"], h["step"]
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g**2
    u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t) + h["eps_root"]) + h["eps"])
    u = u + h["weight_decay"] * decay_mask(rule, p, m) * finite_part(p)
    size, length = np.linalg.norm(finite_part(p)), np.linalg.norm(u)
    return p - h["lr"] * u * (size / length if size and length else 1)
