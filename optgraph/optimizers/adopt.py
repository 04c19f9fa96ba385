"""ADOPT (Taniguchi et al., 2024), as in timm. The first step only sets v to g^2.

    g = g + wd p                            with decoupled, p = p - lr wd p instead
    u = g / max(sqrt(v), eps)               within (t - 1)^clip_exp of 0
    m = b1 m + (1 - b1) u
    p = p - lr m
    v = b2 v + (1 - b2) g^2

A `clip_exp` of `off` leaves u unbounded. With `caution`, p moves only where m and g agree in sign,
and by m divided by the share of the tensor where they do. `corrected_weight_decay` multiplies a
decoupled decay by lr / `max_lr_snapshot`, which is `lr` unless you give it.
"""

from collections.abc import Mapping

import numpy as np

from optgraph import custom
from optgraph.format import values
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Settings
from optgraph.optimizers.decay import cautious_needs, decay_term
from optgraph.optimizers.references import decay_mask, with_l2_decay


def _read_exponent(value: object) -> float | str:
    # A file's scalars arrive as text.
    if str(value).strip().lower() == "false":
        return "off"
    return values.word_or(value, ["off"], values.NOT_NEGATIVE)


def _settle(settings: Settings, given: Mapping[str, object]) -> Settings:
    cautious_needs("decoupled")(settings, given)
    if "max_lr_snapshot" in given or not settings["corrected_weight_decay"]:
        return settings
    if not settings["lr"]:
        raise SettingError("corrected_weight_decay", "needs a highest rate, and `lr` is 0")
    return settings | {"max_lr_snapshot": settings["lr"]}


@custom.rule(settle=_settle, guards=["eps"], sums_tensors="caution")
def adopt(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-3,
    betas=(0.9, 0.9999),
    eps=1e-6,
    clip_exp=custom.fixed(0.333, "off", read=_read_exponent),
    weight_decay=0,
    decoupled=False,
    corrected_weight_decay=False,
    max_lr_snapshot=custom.number(1e-3, above=0, needs="corrected_weight_decay"),
    caution=False,
    maximize=False,
    cautious=False,
):
    g, is_first = -grad if maximize else grad, custom.equal(step, 1)
    if not decoupled:
        g = custom.with_l2_decay(g, param, weight_decay)
    u = g / custom.clamp(custom.sqrt(v), low=eps)
    if clip_exp != "off":
        limit = (step - 1) ** clip_exp
        u = custom.clamp(u, -limit, limit)
    m = custom.where(is_first, m, custom.moving_average(m, u, betas[0]))

    update = custom.cautious(m, g) if caution else m
    if decoupled:
        share = lr / max_lr_snapshot if corrected_weight_decay else 1
        update = update + decay_term(param, share * weight_decay, m, cautious)
    return {
        "param": param - custom.where(is_first, 0, lr) * update,
        "m": m,
        "v": custom.moving_square(v, g, custom.where(is_first, 0, betas[1])),
    }


@adopt.checked_by(has_l2_decay=True, deciding_slot=("caution", "m"))
def _reference(rule, p, g, slots, h):
    g, v, lr = -g if rule["maximize"] else g, slots["v"], h["lr"]
    if not rule["decoupled"]:
        g = with_l2_decay(g, p, h["weight_decay"])
    if h["step"] == 1:
        slots["v"] = g**2
        return p
    slots["v"] = h["beta2"] * v + (1 - h["beta2"]) * g**2
    limit = np.inf if rule["clip_exp"] == "off" else (h["step"] - 1) ** rule["clip_exp"]
    u = np.clip(g / np.maximum(np.sqrt(v), h["eps"]), -limit, limit)
    m = slots["m"] = slots["m"] + (1 - h["beta1"]) * (u - slots["m"])
    if rule["caution"]:
        agrees = np.sign(m) * np.sign(g) > 0
        m = np.where(agrees, m, 0) / max(agrees.sum() / max(p.size, 1), 1e-3)
    if rule["decoupled"]:
        rate = lr**2 / h["max_lr_snapshot"] if rule["corrected_weight_decay"] else lr
        p = p * (1 - rate * h["weight_decay"] * decay_mask(rule, p, slots["m"]))
    return p - lr * m
