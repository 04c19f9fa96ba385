"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), in every convention.

    m = b1 m + (1 - b1) g           c1 = 1 - b1^t
    v = b2 v + (1 - b2) g^2         c2 = 1 - b2^t
    u = (m / c1) / (sqrt(v / c2) + e)
    p = p - lr u - decay

`e` is eps, or eps / sqrt(c2) where a library adds eps before it corrects the bias.
"""

from collections.abc import Mapping

import numpy as np

from optgraph import custom
from optgraph.format import values
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Settings
from optgraph.optimizers.references import decay_mask, with_l2_decay

_CONVENTIONS: dict[str, Settings] = {
    "torch": {},
    "burn": {"eps": 1e-5},
    "keras": {"eps": 1e-7, "eps_mode": "raw", "decay": "before"},
    "optax": {"decay": "none"},
    "onnx": {"eps": 1e-6, "eps_mode": "raw", "decay_scaled_by_lr": False},
    "onnxruntime": {"eps": 1e-6, "eps_mode": "raw", "decay": "after"},
    "transformers": {"eps": 1e-6, "eps_mode": "raw", "decay": "after"},
}
_OF_ADAMW = _CONVENTIONS | {
    "torch": {"decay": "before", "weight_decay": 0.01},
    "burn": _CONVENTIONS["burn"] | {"decay": "before", "weight_decay": 1e-4},
    "keras": _CONVENTIONS["keras"] | {"weight_decay": 0.004},
    "optax": {"decay": "before", "weight_decay": 1e-4},
    "onnx": _CONVENTIONS["onnx"] | {"decay": "after"},
}


def _read_amsgrad(value: object) -> str | bool:
    return values.word_or(value, ("raw", "corrected"), values.flag)


def _settle(settings: Settings, given: Mapping[str, object]) -> Settings:
    decay, amsgrad = settings["decay"], settings["amsgrad"]
    if settings["cautious"] and decay not in ("before", "after"):
        problem = f"needs `decay: before` or `decay: after`, but the decay is {decay}"
        raise SettingError("cautious", problem)
    if decay == "none" and settings["weight_decay"] and "weight_decay" in given:
        problem = "has no effect, because the decay is `none`; use `kind: adamw` or set `decay`"
        raise SettingError("weight_decay", problem)
    usual = "corrected" if given.get("convention") == "optax" else "raw"
    return settings | {"amsgrad": {False: "off", True: usual}.get(amsgrad, amsgrad)}


@custom.rule(conventions=_CONVENTIONS, settle=_settle, guards=["eps"])
def adam(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    vmax=custom.state(holds="square", needs="amsgrad", may_restart=True, fits_a_byte=False),
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=custom.number(0, needs="decay"),
    decay=custom.fixed("l2", "none", "before", "after"),
    eps_mode=custom.fixed("corrected", "raw"),
    amsgrad=custom.fixed("off", "raw", "corrected", read=_read_amsgrad),
    maximize=False,
    cautious=False,
    bias_correction=True,
    decay_scaled_by_lr=True,
):
    beta1, beta2 = betas
    g = -grad if maximize else grad
    if decay == "l2":
        g = custom.with_l2_decay(g, param, weight_decay)
    m = custom.moving_average(m, g, beta1)
    v = custom.moving_square(v, g, beta2)

    one = lr.constant(1)
    c1, c2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (one, one)
    e = eps if eps_mode == "corrected" else eps / custom.sqrt(c2)

    # The variance is w / c. Keeping c out of the root saves a division for each element.
    w, c = v, c2
    if amsgrad == "raw":
        w = vmax = custom.maximum(vmax, v)
    elif amsgrad == "corrected":
        w = vmax = custom.maximum(vmax, (1 / c2) * v)
        c = one
    change = (lr * custom.sqrt(c) / c1) * (m / (custom.sqrt(w) + e * custom.sqrt(c)))

    # The decay joins the change, since on its own 1 - k can round to 1.
    if decay in ("before", "after"):
        k = lr * weight_decay if decay_scaled_by_lr else weight_decay
        shrinking = k * custom.if_finite(param, param if decay == "before" else param - change)
        change = change + (custom.cautious_decay(shrinking, param, m) if cautious else shrinking)
    return {"param": param - change, "m": m, "v": v, "vmax": vmax}


@adam.checked_by(has_l2_decay=True, deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    b1, b2, lr = h["beta1"], h["beta2"], h["lr"]
    g = -g if rule["maximize"] else g
    if rule["decay"] == "l2":
        g = with_l2_decay(g, p, h["weight_decay"])
    c1, c2 = (1 - b1 ** h["step"], 1 - b2 ** h["step"]) if rule["bias_correction"] else (1, 1)
    m = slots["m"] = b1 * slots["m"] + (1 - b1) * g
    v = slots["v"] = b2 * slots["v"] + (1 - b2) * g * g
    w = v / c2
    if rule["amsgrad"] == "raw":
        slots["vmax"] = np.maximum(slots["vmax"], v)
        w = slots["vmax"] / c2
    if rule["amsgrad"] == "corrected":
        w = slots["vmax"] = np.maximum(slots["vmax"], v / c2)
    e = h["eps"] if rule["eps_mode"] == "corrected" else h["eps"] / np.sqrt(c2)
    u = (m / c1) / (np.sqrt(w) + e)
    k = h.get("weight_decay", 0) * (lr if rule["decay_scaled_by_lr"] else 1)
    mask = decay_mask(rule, p, m)
    if rule["decay"] == "before":
        return p * (1 - k * mask) - lr * u
    return (p - lr * u) * (1 - k * mask if rule["decay"] == "after" else 1)


adamw = adam.with_conventions("adamw", _OF_ADAMW)
# torch's SparseAdam adds eps before it corrects the bias.
sparse_adam = adam.with_conventions("sparse_adam", {"torch": {"eps_mode": "raw", "decay": "none"}})
