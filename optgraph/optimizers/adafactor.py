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

from collections.abc import Mapping

import numpy as np

from optgraph import custom
from optgraph.language.declarations import SettingError, derived
from optgraph.language.definition import Settings
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask, finite_part

_ONLY_IN = {
    "beta2_decay": "torch",
    "d": "torch",
    "clip_threshold": "transformers",
    "decay_rate": "transformers",
    "beta1": "transformers",
    "scale_parameter": "transformers",
    "relative_step": "transformers",
    "warmup_init": "transformers",
}


def _settle(settings: Settings, given: Mapping[str, object]) -> Settings:
    is_relative = settings.get("relative_step")
    if is_relative is not None and is_relative == ("lr" in given):
        problem = "chooses the rate itself; set it to false, or leave out `lr`"
        raise SettingError("relative_step", problem if is_relative else "is false, so give `lr`")
    if settings.get("warmup_init") and not is_relative:
        raise SettingError("warmup_init", "needs `relative_step`")
    return settings | {"convention": given.get("convention", "torch")}


@custom.rule(
    matrix="last_two",
    flat_vectors=True,
    conventions={"torch": {}, "transformers": {"lr": 1.0, "eps": (1e-30, 1e-3)}},
    only_in=_ONLY_IN,
    settle=_settle,
    # In transformers eps1 joins g^2, so a variance is never smaller.
    guards={"torch": ["eps1"], "transformers": []},
)
def adafactor(
    param,
    grad,
    step,
    machine_epsilon,
    row_var=custom.state(("rows", 1), holds="square"),
    col_var=custom.state((1, "columns"), holds="square"),
    v=custom.state(holds="square", only="others"),
    m=custom.state(needs="beta1"),
    lr=0.01,
    beta2_decay=custom.number(-0.8, at_most=0),
    eps=(None, 1e-3),
    d=custom.number(1.0, at_least=1),
    weight_decay=0,
    maximize=False,
    clip_threshold=custom.number(1.0, above=0),
    decay_rate=custom.number(-0.8, at_most=0),
    beta1=custom.number(None, at_least=0, below=1, needs="beta1"),
    scale_parameter=True,
    relative_step=True,
    warmup_init=False,
    cautious=False,
    convention=derived("torch"),
):
    g, is_torch = -grad if maximize else grad, convention == "torch"
    eps1, eps2 = machine_epsilon if eps[0] is None else eps[0], eps[1]
    square, w = (g * g, step**beta2_decay) if is_torch else (g * g + eps1, step**decay_rate)
    if v is None:
        row_var, col_var = custom.factored_moments(row_var, col_var, square, w)
        scale = custom.factored_scale(row_var, col_var, eps1 if is_torch else None)
    else:
        v = (1 - w) * v + w * square
        scale = 1 / custom.sqrt(v)

    if is_torch:
        u = g * custom.clamp(scale, high=1 / eps1)
        rate = _size(param, eps2) * custom.clamp(lr, high=1 / custom.sqrt(step))
        u = rate / custom.clamp(custom.rms(u, like=param) / d, low=1) * u
    else:
        if relative_step:
            lr = lr * custom.clamp(1 / custom.sqrt(step), high=1e-6 * step if warmup_init else 1e-2)
        if scale_parameter:
            lr = lr * _size(param, eps2)
        u = g * scale
        u = lr / custom.clamp(custom.rms(u, like=param) / clip_threshold, low=1) * u
        if m is not None:
            u = m = custom.moving_average(m, u, beta1)
    change = u + decay_term(param, lr * weight_decay, u, cautious)
    return {"param": param - change, "row_var": row_var, "col_var": col_var, "v": v, "m": m}


def _size(param, least):
    return custom.clamp(custom.rms(custom.finite_part(param), like=param), low=least)


@adafactor.checked_by()
def _reference(rule, p, g, slots, h):
    g, t, is_torch = -g if rule["maximize"] else g, h["step"], rule["convention"] == "torch"
    eps1, w = (
        h.get("eps1", h["machine_epsilon"]),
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
    size, length = (np.sqrt(np.sum(x**2) / np.float64(p.size)) for x in (finite_part(p), u))
    u = u / np.maximum(1, length / h["d" if is_torch else "clip_threshold"])
    size, lr = np.maximum(size, h["eps2"]), h["lr"]
    if is_torch:
        shrinking = lr * h["weight_decay"] * decay_mask(rule, p, u)
        return p * (1 - shrinking) - size * min(lr, t**-0.5) * u
    if rule["relative_step"]:
        lr = lr * min(1e-6 * t if rule["warmup_init"] else 1e-2, t**-0.5)
    lr = lr * (size if rule["scale_parameter"] else 1)
    u = lr * u
    if "m" in slots:
        u = slots["m"] = h["beta1"] * slots["m"] + (1 - h["beta1"]) * u
    return p * (1 - lr * h["weight_decay"] * decay_mask(rule, p, u)) - u
