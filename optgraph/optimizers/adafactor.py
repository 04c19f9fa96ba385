"""Adafactor (Shazeer and Stern, 2018). It factors the last two axes; `rms` is of the whole tensor.

    w = t^beta2_decay
    r = (1 - w) r + w mean(g^2, along each row)
    c = (1 - w) c + w mean(g^2, down each column)
    v = r c / max(mean(r), eps1)            for a vector, (1 - w) v + w g^2
    u = g / max(sqrt(v), eps1)
    u = u / max(1, rms(u) / d)
    p = p - max(eps2, rms(p)) min(lr, 1 / sqrt(t)) u - lr wd p

`eps` is [eps1, eps2], and an eps1 of null is the machine epsilon of the step's arithmetic.
`convention: transformers` follows that library's class and takes its settings. It adds eps1 to g^2
in the place of both limits, may average its updates in `m`, and scales the decay as it does the
step. With `relative_step` it chooses its own rate, so leave `lr` out.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.matrices import COLUMN, ROW
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_finite_part, finite_part
from optgraph.language.definition import (
    Guards,
    Number,
    Optimizer,
    SettingError,
    Slot,
    Switch,
)
from optgraph.language.sums import count, mean, norm
from optgraph.language.symbolic import Symbol, clamp, sqrt


def adafactor(
    rule: Rule, *, g: Symbol, eps1: Symbol | None = None, **given: Any
) -> dict[str, Symbol]:
    eps1 = given["lr"].constant(dtypes.LIMITS[g.dtype].eps) if eps1 is None else eps1
    form = _as_transformers if rule["convention"] == "transformers" else _as_torch
    return form(rule, g=-g if rule["maximize"] else g, eps1=eps1, **given)


def _as_torch(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    lr: Symbol,
    beta2_decay: Symbol,
    eps1: Symbol,
    eps2: Symbol,
    d: Symbol,
    weight_decay: Symbol,
    **variances: Symbol,
) -> dict[str, Symbol]:
    slots, scale = _inverse_root(g * g, t**beta2_decay, eps1, **variances)
    u = g * clamp(scale, high=1 / eps1)
    rate = clamp(_rms(finite_part(p), p), low=eps2) * clamp(lr, high=1 / sqrt(t))
    change = rate / clamp(_rms(u, p) / d, low=1) * u + lr * weight_decay * finite_part(p)
    return {"p": p - change, **slots}


def _as_transformers(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol | None = None,
    lr: Symbol,
    decay_rate: Symbol,
    eps1: Symbol,
    eps2: Symbol,
    clip_threshold: Symbol,
    weight_decay: Symbol,
    beta1: Symbol | None = None,
    **variances: Symbol,
) -> dict[str, Symbol]:
    slots, scale = _inverse_root(g * g + eps1, t**decay_rate, None, **variances)
    if rule["relative_step"]:
        lr = lr * clamp(1 / sqrt(t), high=1e-6 * t if rule["warmup_init"] else 1e-2)
    if rule["scale_parameter"]:
        lr = lr * clamp(_rms(finite_part(p), p), low=eps2)
    u = g * scale
    u = lr / clamp(_rms(u, p) / clip_threshold, low=1) * u
    if m is not None and beta1 is not None:
        u = slots["m"] = beta1 * m + (1 - beta1) * u
    return {"p": p - (u + lr * weight_decay * finite_part(p)), **slots}


def _inverse_root(
    square: Symbol, w: Symbol, least_mean: Symbol | None, **old: Symbol
) -> tuple[dict[str, Symbol], Symbol]:
    """The next variances, and 1 / sqrt(v). Each root is taken alone, or float32 could overflow."""
    if "v" in old:
        v = (1 - w) * old["v"] + w * square
        return {"v": v}, 1 / sqrt(v)
    r = (1 - w) * old["row_var"] + w * mean(square, axis=1)
    c = (1 - w) * old["col_var"] + w * mean(square, axis=0)
    scale = sqrt(clamp(mean(r, axis=0), low=least_mean)) / sqrt(r) * (1 / sqrt(c))
    return {"row_var": r, "col_var": c}, scale


def _rms(x: Symbol, like: Symbol) -> Symbol:
    return norm(x) / sqrt(count(like))


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g, t, is_torch = -g if rule["maximize"] else g, h["step"], rule["convention"] == "torch"
    eps1, w = (
        h.get("eps1", h["machine epsilon"]),
        t ** h["beta2_decay" if is_torch else "decay_rate"],
    )
    square, least = (g**2, eps1) if is_torch else (g**2 + eps1, 0)
    if "v" in slots:
        v = slots["v"] = (1 - w) * slots["v"] + w * square
    else:
        r = slots["row_var"] = (1 - w) * slots["row_var"] + w * square.mean(-1, keepdims=True)
        c = slots["col_var"] = (1 - w) * slots["col_var"] + w * square.mean(-2, keepdims=True)
        v = r @ c / np.maximum(r.mean(-2, keepdims=True), least)
    u = g / np.sqrt(np.maximum(v, least**2))
    size, length = (np.sqrt(np.sum(x**2) / np.float64(p.size)) for x in (array_finite_part(p), u))
    u = u / np.maximum(1, length / h["d" if is_torch else "clip_threshold"])
    size, lr = np.maximum(size, h["eps2"]), h["lr"]
    if is_torch:
        return p * (1 - lr * h["weight_decay"]) - size * min(lr, t**-0.5) * u
    if rule["relative_step"]:
        lr = lr * min(1e-6 * t if rule["warmup_init"] else 1e-2, t**-0.5)
    lr = lr * (size if rule["scale_parameter"] else 1)
    u = lr * u
    if "m" in slots:
        u = slots["m"] = h["beta1"] * slots["m"] + (1 - h["beta1"]) * u
    return p * (1 - lr * h["weight_decay"]) - u


_EXPONENT = Number(-0.8, values.Range(-np.inf, 0), (-0.5, -1))
_OF_TRANSFORMERS: dict[str, Number | Switch] = {
    "clip_threshold": Number(1.0, values.POSITIVE, (0.5, 2)),
    "decay_rate": _EXPONENT,
    "beta1": Number(None, values.BETA, (0.5,)),
    "scale_parameter": Switch(
        {True: "the step grows with the weights", False: "the step is absolute"}
    ),
    "relative_step": Switch({True: "the rate depends on the step", False: "the rate is given"}),
    "warmup_init": Switch({False: "the rate starts at 0.01", True: "the rate warms up"}),
}


class Adafactor(Optimizer):
    kind = formula = "adafactor"
    update, reference = staticmethod(adafactor), staticmethod(_reference)
    settings = {
        "lr": definition.rate(0.01),
        "beta2_decay": _EXPONENT,
        "eps": Number((None, 1e-3), values.NOT_NEGATIVE, ((0.1, 2), (1e-3, 0.1)), ("eps1", "eps2")),
        "d": Number(1.0, values.Range(1), (1.1, 2)),
        "weight_decay": definition.WEIGHT_DECAY,
        "maximize": definition.MAXIMIZE,
        **_OF_TRANSFORMERS,
    }
    conventions = {"torch": {}, "transformers": {"lr": 1.0, "eps": (1e-30, 1e-3)}}
    only_in = {"beta2_decay": "torch", "d": "torch"} | dict.fromkeys(
        _OF_TRANSFORMERS, "transformers"
    )
    slots = {
        "row_var": Slot("row_var", "square", extent=ROW, only="matrices"),
        "col_var": Slot("col_var", "square", extent=COLUMN, only="matrices"),
        "v": Slot("variance", "square", fits_a_byte=True, only="others"),
        "m": Slot("exp_avg", needs="beta1"),
    }
    sums_tensors = True
    oracle, torch_name = "torch.optim.Adafactor", "Adafactor"
    torch_arguments = "lr beta2_decay eps d weight_decay * foreach maximize"
    torch_marks = ("beta2_decay",)

    def settle(self, settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        is_relative = settings.get("relative_step")
        if is_relative is not None and is_relative == ("lr" in given):
            problem = "chooses the rate itself; set it to false, or leave out `lr`"
            raise SettingError(
                "relative_step", problem if is_relative else "is false, so give `lr`"
            )
        if settings.get("warmup_init") and not is_relative:
            raise SettingError("warmup_init", "needs `relative_step`")
        if not settings.get("beta1"):
            settings.pop("beta1", None)
        return settings | {"convention": given.get("convention", "torch")}

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        """In transformers eps1 joins g^2, so a variance is never smaller."""
        return ("eps1",) if "eps1" in numbers and rule["convention"] == "torch" else ()

    def batch_axes(self, rule: Rule, rank: int) -> int | None:
        return rank - 2 if rank >= 2 else None
