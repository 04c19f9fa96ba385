"""StableAdamW (Wortsman et al., 2023), as in optimi. Its moments are stored with no bias.

m = (1 - w1) m + w1 g               w1 = (1 - b1) / (1 - b1^t)
v = (1 - w2) v + w2 g^2             w2 = (1 - b2) / (1 - b2^t)
r = sqrt(mean(g^2 / max(v, eps^2)))
p = p - lr / max(1, r) (m / (sqrt(v) + eps) + wd p)
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask


@custom.rule(guards=["eps"], sums_tensors=True)
def stable_adamw(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-3,
    betas=(0.9, 0.99),
    weight_decay=0.01,
    eps=1e-6,
    cautious=False,
):
    w1, w2 = ((1 - beta) / (1 - beta**step) for beta in betas)
    m = (1 - w1) * m + w1 * grad
    v = (1 - w2) * v + w2 * grad * grad
    rms = custom.sqrt(custom.mean(grad * grad / custom.clamp(v, low=eps * eps), like=grad))
    # A NaN counts as 1, and so stays in its own element.
    rate = lr / custom.where(rms > 1, rms, 1)
    change = rate * (m / (custom.sqrt(v) + eps) + decay_term(param, weight_decay, m, cautious))
    return {"param": param - change, "m": m, "v": v}


@stable_adamw.checked_by(deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    for slot, beta, x in (("m", h["beta1"], g), ("v", h["beta2"], g**2)):
        kept = beta * (1 - beta ** (h["step"] - 1)) / (1 - beta ** h["step"])
        slots[slot] = kept * slots[slot] + (1 - kept) * x
    rms = np.sqrt(np.sum(g**2 / np.maximum(slots["v"], h["eps"] ** 2)) / np.float64(g.size))
    rate = h["lr"] / np.fmax(1, rms)
    shrinking = rate * h["weight_decay"] * decay_mask(rule, p, slots["m"])
    return p * (1 - shrinking) - rate * slots["m"] / (np.sqrt(slots["v"]) + h["eps"])
