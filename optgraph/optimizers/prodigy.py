"""Prodigy (Mishchenko and Defazio, 2024), as in prodigyopt. Its sums are over all its tensors.

    a = d lr                                with use_bias_correction, times sqrt(c2) / c1 at step k
    m = b1 m + (1 - b1) d g
    v = b2 v + (1 - b2) d^2 g^2
    s = beta3 s + (d / d0) a g              with safeguard_warmup, d in the place of a
    n = beta3 n + (d / d0) a sum(g (p0 - p))
    d_max = max(d_max, d_coef n / sum(|s|))
    d = min(d_max, d growth_rate)           with no limit while d is still d0
    p = p - a (m / (sqrt(v) + d eps) + wd p)

`p0` starts as p, and `d` and `d_max` as `d0`. A `beta3` of null is sqrt(b2). Without `decouple`,
`wd p` is added to g instead. Nothing moves while every s is 0. A group rests while its rate is 0.
"""

import math

import numpy as np

from optgraph import custom
from optgraph.format.contract import OVERALL, TERM
from optgraph.language.declarations import derived
from optgraph.optimizers.decay import cautious_needs, decay_term
from optgraph.optimizers.references import decay_mask, with_l2_decay

# With the switch `SAMPLED`, the sums pass over each element whose `p0` is this. Only the PyTorch
# class sets that switch, for `slice_p`.
SAMPLED, LEFT_OUT = "is_sampled", 2.0**127


@custom.rule(
    settle=cautious_needs("decouple"),
    guards=["eps"],
    sums_tensors=True,
    sums_all=True,
    common=("beta2", "beta3", "d0", "d_coef", "growth_rate"),
)
def prodigy(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    s=custom.state(),
    p0=custom.state(holds="weight"),
    d=custom.state(shape=(), overall=True),
    d_max=custom.state(shape=(), overall=True),
    d_numerator=custom.state(shape=(), overall=True),
    k=custom.state(shape=(), overall=True),
    lr=1.0,
    betas=(0.9, 0.999),
    beta3=custom.number(None, at_least=0, below=1),
    eps=custom.number(1e-8, above=0),
    weight_decay=0,
    decouple=True,
    use_bias_correction=False,
    safeguard_warmup=False,
    d0=custom.number(1e-6, above=0),
    d_coef=custom.number(1.0, above=0),
    growth_rate=custom.number(math.inf, at_least=1),
    cautious=False,
    is_sampled=derived(False),
):
    where, clamp = custom.where, custom.clamp
    beta1, beta2 = betas
    beta3 = custom.sqrt(beta2) if beta3 is None else beta3
    is_sample = p0 < LEFT_OUT if is_sampled else None

    def sampled(x, otherwise):
        return x if is_sample is None else where(is_sample, x, otherwise)

    p0, d = where(step == 1, sampled(param, LEFT_OUT), p0), where(d > 0, d, d0)
    g = grad if decouple else custom.with_l2_decay(grad, param, weight_decay)
    a, is_on = d * lr, lr > 0
    if use_bias_correction:
        a = a * (custom.sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)))

    # A rate of 0 keeps a moment as it is, at no cost for each element.
    b1, b2, b3 = (where(is_on, beta, 1) for beta in (beta1, beta2, beta3))
    m = b1 * m + (1 - b1) * d * g
    v = b2 * v + (1 - b2) * d * d * g * g
    s = b3 * s + d / d0 * (where(is_on, d, 0) if safeguard_warmup else a) * sampled(g, 0)
    progress = sampled(g * custom.if_finite(param, p0 - param), 0)
    numerator = beta3 * d_numerator + custom.overall(d / d0 * a * custom.total(progress))
    denominator = custom.overall(where(is_on, custom.total(abs(s)), 0))

    moves = denominator != 0
    estimate = where(moves, d_coef * numerator / denominator, 0)
    new_d = d_max = clamp(clamp(d_max, low=d0), low=estimate)
    if growth_rate is not None:
        new_d = clamp(d_max, high=growth_rate * where(d == d0, d_max, d))
    new_d = where(moves, new_d, d)

    # With no average, prodigyopt scales the gradient by the new d.
    u = where(beta1 > 0, 1, new_d / d) * m / (custom.sqrt(v) + new_d * eps)
    if decouple:
        u = u + decay_term(param, weight_decay, m, cautious)
    return {
        "param": param - where(moves, a, 0) * u,
        "m": m,
        "v": v,
        "s": s,
        "p0": p0,
        "d": new_d,
        "d_max": d_max,
        "d_numerator": where(moves, numerator, d_numerator),
        "k": k + moves,
    }


@prodigy.checked_by(deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    b1, b2, b3, d0 = h["beta1"], h["beta2"], h.get("beta3", math.sqrt(h["beta2"])), h["d0"]
    d, d_max, k = slots["d"] or d0, slots["d_max"] or d0, slots["k"] + 1
    p0 = slots["p0"] = slots["p0"] if h["step"] > 1 else p
    g = g if rule["decouple"] else with_l2_decay(g, p, h["weight_decay"])
    rate = d * h["lr"] * (np.sqrt(1 - b2**k) / (1 - b1**k) if rule["use_bias_correction"] else 1)
    if h["lr"] > 0:
        slots["m"] = b1 * slots["m"] + d * (1 - b1) * g
        slots["v"] = b2 * slots["v"] + d * d * (1 - b2) * g**2
        slots["s"] = b3 * slots["s"] + (d / d0) * (d if rule["safeguard_warmup"] else rate) * g
        slots[f"{TERM}0"] = (d / d0) * rate * np.sum(g * np.where(np.isfinite(p), p0 - p, 0))
        slots[f"{TERM}1"] = np.sum(np.abs(slots["s"]))
    slots |= {"d": d, "d_max": d_max}
    denominator = h.get(f"{OVERALL}1")
    if not denominator:
        return p

    slots["d_numerator"] = b3 * slots["d_numerator"] + h[f"{OVERALL}0"]
    estimate = h["d_coef"] * slots["d_numerator"] / denominator
    d = max(d, estimate) if d == d0 else d
    d_max = max(d_max, estimate)
    slots |= {"d": min(d_max, d * h.get("growth_rate", math.inf)), "d_max": d_max, "k": k}
    u = (slots["m"] if b1 else slots["d"] * g) / (np.sqrt(slots["v"]) + slots["d"] * h["eps"])
    shrinking = rate * h["weight_decay"] * rule["decouple"] * decay_mask(rule, p, u)
    return p * (1 - shrinking) - rate * u
