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
from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import checked
from optgraph.format import values
from optgraph.format.contract import OVERALL, TERM
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import (
    array_with_l2_decay,
    finite_part,
    if_finite,
    with_l2_decay,
)
from optgraph.language.definition import Number, Optimizer, Scalar, Slot, Switch
from optgraph.language.sums import overall, wide_total
from optgraph.language.symbolic import Symbol, clamp, equal, sqrt, where

# With the switch `SAMPLED`, the sums pass over each element whose `p0` is this. Only the PyTorch
# class sets that switch, for `slice_p`.
SAMPLED, LEFT_OUT = "is_sampled", 2.0**127


def prodigy(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    v: Symbol,
    s: Symbol,
    p0: Symbol,
    d: Symbol,
    d_max: Symbol,
    d_numerator: Symbol,
    k: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    beta3: Symbol | None = None,
    eps: Symbol,
    weight_decay: Symbol,
    d0: Symbol,
    d_coef: Symbol,
    growth_rate: Symbol | None = None,
) -> dict[str, Symbol]:
    beta3 = sqrt(beta2) if beta3 is None else beta3
    is_sample = p0 < LEFT_OUT if SAMPLED in rule.switches else None

    def sampled(x: Symbol, otherwise: float) -> Symbol:
        return x if is_sample is None else where(is_sample, x, otherwise)

    p0, d = where(equal(t, 1), sampled(p, LEFT_OUT), p0), where(d > 0, d, d0)
    if not rule["decouple"]:
        g = with_l2_decay(g, p, weight_decay)
    a, is_on = d * lr, lr > 0
    if rule["use_bias_correction"]:
        a = a * (sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)))

    # A rate of 0 keeps a moment as it is, at no cost for each element.
    b1, b2, b3 = (where(is_on, beta, 1) for beta in (beta1, beta2, beta3))
    m = b1 * m + (1 - b1) * d * g
    v = b2 * v + (1 - b2) * d * d * g * g
    s = b3 * s + d / d0 * (where(is_on, d, 0) if rule["safeguard_warmup"] else a) * sampled(g, 0)
    progress = sampled(g * if_finite(p, p0 - p), 0)
    numerator = beta3 * d_numerator + overall(d / d0 * a * wide_total(progress))
    denominator = overall(where(is_on, wide_total(abs(s)), 0))

    moves = denominator != 0
    estimate = where(moves, d_coef * numerator / denominator, 0)
    new_d = d_max = clamp(clamp(d_max, low=d0), low=estimate)
    if growth_rate is not None:
        new_d = clamp(d_max, high=growth_rate * where(equal(d, d0), d_max, d))
    new_d = where(moves, new_d, d)

    # With no average, prodigyopt scales the gradient by the new d.
    u = where(beta1 > 0, 1, new_d / d) * m / (sqrt(v) + new_d * eps)
    if rule["decouple"]:
        u = u + weight_decay * finite_part(p)
    scalars = {"d": new_d, "d_max": d_max, "d_numerator": where(moves, numerator, d_numerator)}
    return {
        "p": p - where(moves, a, 0) * u,
        "m": m,
        "v": v,
        "s": s,
        "p0": p0,
        "k": k + moves,
        **scalars,
    }


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Any], h: dict[str, float]) -> Any:
    b1, b2, b3, d0 = h["beta1"], h["beta2"], h.get("beta3", math.sqrt(h["beta2"])), h["d0"]
    d, d_max, k = slots["d"] or d0, slots["d_max"] or d0, slots["k"] + 1
    p0 = slots["p0"] = slots["p0"] if h["step"] > 1 else p
    g = g if rule["decouple"] else array_with_l2_decay(g, p, h["weight_decay"])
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
    return p * (1 - rate * h["weight_decay"] * rule["decouple"]) - rate * u


class Prodigy(Optimizer):
    kind = formula = "prodigy"
    update, reference = staticmethod(prodigy), staticmethod(_reference)
    settings = {
        "lr": Number(1.0, values.RANGES["lr"], (0.5, 2)),
        "betas": definition.betas(0.9, 0.999),
        "beta3": Number(None, values.BETA, (0.7,)),
        "eps": Number(1e-8, values.POSITIVE, (1e-3, 0.1)),
        "weight_decay": definition.WEIGHT_DECAY,
        "decouple": Switch(dict(reversed(definition.DECOUPLED.phrases.items()))),
        "use_bias_correction": Switch(
            {False: "the bias is not corrected", True: "the bias is corrected"}
        ),
        "safeguard_warmup": Switch(
            {False: "the rate is part of s", True: "the rate is not part of s"}
        ),
        "d0": Number(1e-6, values.POSITIVE, (1e-2, 1e-3)),
        "d_coef": Number(1.0, values.POSITIVE, (2, 0.5)),
        "growth_rate": Number(math.inf, values.Range(1), (1.1,)),
    }
    slots = {**definition.ADAM_MOMENTS, "s": Slot("s"), "p0": Slot("p0", is_weight=True)}
    scalars = {
        "d": Scalar(is_overall=True, torch_shown="d0"),
        **dict.fromkeys(("d_max", "d_numerator", "k"), Scalar(is_overall=True)),
    }
    common = ("beta2", "beta3", "d0", "d_coef", "growth_rate")
    sums_tensors = sums_all = True
    oracle, torch_name = "prodigyopt.Prodigy", "Prodigy"
    torch_arguments = """lr betas beta3 eps weight_decay decouple use_bias_correction
        safeguard_warmup d0 d_coef growth_rate fsdp_in_use slice_p"""
    torch_defaults = {"fsdp_in_use": False, "slice_p": 1}

    def sampling(self, group: Mapping[str, Any]) -> int:
        every = group.get("slice_p", 1)
        return 1 if every == 1 else int(checked("slice_p", every, values.POSITIVE_COUNT))
