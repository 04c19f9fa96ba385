"""Muon (Jordan et al., 2024), as in PyTorch but in float32. It sees [first axis, the rest].

    b = momentum b + (1 - momentum) g
    X = momentum b + (1 - momentum) g       with Nesterov, and else b
    X = X / max(|X|, eps)
    X = ns_a X + (ns_b A + ns_c A^2) X      ns_steps times, with A = X X^T
    p = p - lr (k X + wd p)

k is sqrt(max(1, rows / columns)), or 0.2 sqrt(max(rows, columns)) with `match_rms_adamw`. A tensor
of fewer than two axes takes AdamW's step instead, with this rate and decay, and its own defaults
for the rest.
"""

import numpy as np

from optgraph import custom
from optgraph.format import values
from optgraph.optimizers.adam import adamw

_RATES = ("original", "match_rms_adamw")
_STEPS = values.Range(0, 99, whole=True)


def _read_rate(value: object) -> str:
    return values.choice(value or "original", _RATES)


# X has a norm of at most 1, and an entry too small for float16 is too small to matter.
@custom.rule(matrix=True, flat_vectors=True, guards=["eps"], products_fit_16_bits=True)
def muon(
    param,
    grad,
    step,
    velocity=custom.state(holds="direction", only="matrices"),
    m=custom.state(holds="mean", only="others"),
    v=custom.state(holds="square", only="others"),
    lr=1e-3,
    weight_decay=0.1,
    momentum=custom.number(0.95, at_least=0, at_most=1),
    nesterov=True,
    ns_coefficients=custom.number((3.4445, -4.775, 2.0315), parts=("ns_a", "ns_b", "ns_c")),
    eps=1e-7,
    ns_steps=custom.fixed(5, allowed=_STEPS),
    adjust_lr_fn=custom.fixed(*_RATES, read=_read_rate),
):
    if velocity is None:
        return adamw(param, grad, step, m, v, lr=lr, weight_decay=weight_decay)

    velocity = custom.moving_average(velocity, grad, momentum)
    x = custom.moving_average(velocity, grad, momentum) if nesterov else velocity
    x = custom.orthogonalize(x, ns_steps, ns_coefficients, eps)

    rows, columns = custom.length(param, 0), custom.length(param, 1)
    if adjust_lr_fn == "match_rms_adamw":
        k = 0.2 * custom.sqrt(custom.clamp(rows, low=columns))
    else:
        k = custom.sqrt(custom.clamp(rows / columns, low=1))
    change = lr * k * x + custom.decoupled_decay(param, lr * weight_decay)
    return {"param": param - change, "velocity": velocity}


@muon.checked_by()
def _reference(rule, p, g, slots, h):
    if "velocity" not in slots:
        own_rule, numbers = adamw.resolve({})
        return adamw.reference(own_rule, p, g, slots, numbers | h | {"eps": numbers["eps"]})
    mu, (rows, columns) = h["momentum"], p.shape[-2:]
    x = slots["velocity"] = mu * slots["velocity"] + (1 - mu) * g
    x = (1 - mu) * g + mu * x if rule["nesterov"] else x
    x = x / np.maximum(np.sqrt(np.sum(x**2, (-2, -1), keepdims=True)), h["eps"])
    x = x.swapaxes(-2, -1) if rows > columns else x
    for _ in range(rule["ns_steps"]):
        gram = x @ x.swapaxes(-2, -1)
        x = h["ns_a"] * x + (h["ns_b"] * gram + h["ns_c"] * gram @ gram) @ x
    x = x.swapaxes(-2, -1) if rows > columns else x
    k = {"original": max(1, rows / columns), "match_rms_adamw": 0.04 * max(rows, columns)}
    return p * (1 - h["lr"] * h["weight_decay"]) - h["lr"] * np.sqrt(k[rule["adjust_lr_fn"]]) * x
