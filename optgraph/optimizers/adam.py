"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), in every convention.

    m = b1 m + (1 - b1) g           c1 = 1 - b1^t
    v = b2 v + (1 - b2) g^2         c2 = 1 - b2^t
    u = (m / c1) / (sqrt(v / c2) + e)
    p = p - lr u - decay

`e` is eps, or eps / sqrt(c2) where a library adds eps before it corrects the bias.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, if_finite, with_l2_decay
from optgraph.language.definition import Optimizer, SettingError, Slot, Switch
from optgraph.language.symbolic import Symbol, equal, maximum, sqrt, where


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
    if rule["maximize"]:
        g = -g
    if weight_decay is not None and rule["decay"] == "l2":
        g = with_l2_decay(g, p, weight_decay)

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    slots = {"m": m, "v": v}

    one = lr.constant(1)
    c1, c2 = (1 - beta1**t, 1 - beta2**t) if rule["bias_correction"] else (one, one)
    e = eps if rule["eps_mode"] == "corrected" else eps / sqrt(c2)

    # The variance is w / c. Keeping c out of the root saves a division for each element.
    w, c = v, c2
    if vmax is not None and rule["amsgrad"] == "raw":
        w = slots["vmax"] = maximum(vmax, v)
    elif vmax is not None:
        w = slots["vmax"] = maximum(vmax, (1 / c2) * v)
        c = one
    change = (lr * sqrt(c) / c1) * (m / (sqrt(w) + e * sqrt(c)))

    # The decay joins the change, since on its own 1 - k can round to 1.
    if weight_decay is not None and rule["decay"] in ("before", "after"):
        k = lr * weight_decay if rule["decay_scaled_by_lr"] else weight_decay
        decay = k * if_finite(p, p if rule["decay"] == "before" else p - change)
        if rule["cautious"]:
            decay = where(equal(p >= 0, m >= 0), decay, 0)
        change = change + decay
    return {"p": p - change, **slots}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    b1, b2, lr = h["beta1"], h["beta2"], h["lr"]
    g = -g if rule["maximize"] else g
    if rule["decay"] == "l2":
        g = array_with_l2_decay(g, p, h["weight_decay"])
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
    mask = (p >= 0) == (m >= 0) if rule["cautious"] else 1
    if rule["decay"] == "before":
        return p * (1 - k * mask) - lr * u
    return (p - lr * u) * (1 - k if rule["decay"] == "after" else 1)


class Adam(Optimizer):
    kind = formula = "adam"
    update, reference = staticmethod(adam), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "betas": definition.betas(0.9, 0.999),
        "eps": definition.eps(1e-8),
        "weight_decay": definition.WEIGHT_DECAY,
        "decay": Switch(
            {
                "l2": "the weight decay is added to the gradient",
                "none": "there is no weight decay",
                "before": "the weight decay comes before the update",
                "after": "the weight decay comes after the update",
            }
        ),
        "eps_mode": Switch(
            {
                "corrected": "eps is added after the bias correction",
                "raw": "eps is added before the bias correction",
            }
        ),
        "amsgrad": Switch(
            {
                "off": "amsgrad is off",
                "raw": "amsgrad keeps the maximum of v",
                "corrected": "amsgrad keeps the maximum of the corrected v",
            },
            lambda value: values.word_or(value, ("raw", "corrected"), values.flag),
        ),
        "maximize": definition.MAXIMIZE,
        "cautious": Switch(
            {False: "the weight decay is not cautious", True: "the weight decay is cautious"}
        ),
        "bias_correction": Switch(
            {True: "the bias is corrected", False: "the bias is not corrected"}
        ),
        "decay_scaled_by_lr": Switch(
            {
                True: "the weight decay is multiplied by the rate",
                False: "the weight decay is not multiplied by the rate",
            }
        ),
    }
    slots = {
        **definition.ADAM_MOMENTS,
        "vmax": Slot("max_exp_avg_sq", "square", needs="amsgrad", may_restart=True),
    }
    conventions = {
        "torch": {},
        "burn": {"eps": 1e-5},
        "keras": {"eps": 1e-7, "eps_mode": "raw", "decay": "before"},
        "optax": {"decay": "none"},
        "onnx": {"eps": 1e-6, "eps_mode": "raw", "decay_scaled_by_lr": False},
        "onnxruntime": {"eps": 1e-6, "eps_mode": "raw", "decay": "after"},
        "transformers": {"eps": 1e-6, "eps_mode": "raw", "decay": "after"},
    }
    has_l2_decay = True
    oracle, torch_name = "torch.optim.Adam", "Adam"
    torch_arguments = """lr betas eps weight_decay amsgrad
        * foreach maximize capturable differentiable fused decoupled_weight_decay"""
    torch_defaults = {"amsgrad": False, "decoupled_weight_decay": False}
    torch_marks = ("betas",)

    def settle(self, settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        decay, amsgrad = settings["decay"], settings["amsgrad"]
        if settings["cautious"] and decay != "before":
            raise SettingError("cautious", f"needs `decay: before`, but the decay is {decay}")
        if decay == "none" and settings.pop("weight_decay") and "weight_decay" in given:
            problem = "has no effect, because the decay is `none`; use `kind: adamw` or set `decay`"
            raise SettingError("weight_decay", problem)
        usual = "corrected" if given.get("convention") == "optax" else "raw"
        return settings | {"amsgrad": {False: "off", True: usual}.get(amsgrad, amsgrad)}

    def decay_sign(self, rule: Rule) -> int:
        return super().decay_sign(rule) if rule["decay"] == "l2" else 0

    def deciding_slot(self, rule: Rule) -> str | None:
        return "m" if rule["cautious"] else None

    def from_torch(self, group: Mapping[str, Any]) -> dict[str, Any]:
        switches = {key: bool(group.get(key)) for key in ("amsgrad", "maximize")}
        return switches | {"decay": "before" if group.get("decoupled_weight_decay") else "l2"}

    def to_torch(self, rule: Rule) -> dict[str, Any]:
        own = {"amsgrad": rule["amsgrad"] != "off", "decoupled_weight_decay": rule["decay"] != "l2"}
        return own | {"maximize": rule["maximize"]}


class AdamW(Adam):
    kind = "adamw"
    conventions = Adam.conventions | {
        "torch": {"decay": "before", "weight_decay": 0.01},
        "burn": Adam.conventions["burn"] | {"decay": "before", "weight_decay": 1e-4},
        "keras": Adam.conventions["keras"] | {"weight_decay": 0.004},
        "optax": {"decay": "before", "weight_decay": 1e-4},
        "onnx": Adam.conventions["onnx"] | {"decay": "after"},
    }
    oracle, torch_name = "torch.optim.AdamW", "AdamW"
    torch_arguments = """lr betas eps weight_decay amsgrad
        * maximize foreach capturable differentiable fused"""
    torch_defaults = {"amsgrad": False, "decoupled_weight_decay": True}
