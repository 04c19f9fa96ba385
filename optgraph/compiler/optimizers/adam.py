"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), in every convention.

    m = b1 m + (1 - b1) g           c1 = 1 - b1^t
    v = b2 v + (1 - b2) g^2         c2 = 1 - b2^t
    u = (m / c1) / (sqrt(v / c2) + e)
    p = p - lr u - decay

`e` is eps, or eps / sqrt(c2) where a library adds eps before it corrects the bias.
"""

from optgraph.compiler.ir.symbolic import Symbol, equal, maximum, sqrt, where
from optgraph.format.spec import Rule


def adam(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    v: Symbol,
    vmax: Symbol | None = None,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    eps: Symbol,
    weight_decay: Symbol | None = None,
) -> dict[str, Symbol]:
    if rule.maximize:
        g = -g
    if weight_decay is not None and rule.decay == "l2":
        g = g + weight_decay * p

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    slots = {"m": m, "v": v}

    one = lr.constant(1)
    c1, c2 = (1 - beta1**t, 1 - beta2**t) if rule.bias_correction else (one, one)
    e = eps if rule.eps_mode == "corrected" else eps / sqrt(c2)

    # The variance is w / c. Keeping c out of the root saves a division for each element.
    w, c = v, c2
    if vmax is not None and rule.amsgrad == "raw":
        w = slots["vmax"] = maximum(vmax, v)
    elif vmax is not None:
        w = slots["vmax"] = maximum(vmax, (1 / c2) * v)
        c = one
    change = (lr * sqrt(c) / c1) * (m / (sqrt(w) + e * sqrt(c)))

    # The decay joins the change, since on its own 1 - k can round to 1.
    if weight_decay is not None and rule.decay in ("before", "after"):
        k = lr * weight_decay if rule.decay_scaled_by_lr else weight_decay
        decay = k * (p if rule.decay == "before" else p - change)
        if rule.cautious:
            decay = where(equal(p >= 0, m >= 0), decay, 0)
        change = change + decay
    return {"p": p - change, **slots}
