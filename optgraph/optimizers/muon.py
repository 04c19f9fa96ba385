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

from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph import custom
from optgraph.format import values
from optgraph.language import steps
from optgraph.language.declarations import Number, SettingError, derived
from optgraph.language.definition import Settings
from optgraph.optimizers.adam import adamw
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask

_RATES = ("original", "match_rms_adamw")
_STEP_COUNTS = values.Range(0, 99, whole=True)


def _read_rate(value: object) -> str:
    return values.choice(value or "original", _RATES)


class _Coefficients(Number):
    """Three numbers, or a table of them. `settle` turns a table into the switch `ns_table`."""

    def read(self, value: Any) -> Any:
        if isinstance(value, str):
            return values.choice(value, list(steps.NAMED_TABLES))
        value = value.tolist() if getattr(value, "ndim", 0) > 1 else value
        if not steps.is_table(value):
            return super().read(value)
        if len(value) not in _STEP_COUNTS:
            raise ValueError(f"expected at most {_STEP_COUNTS.high} triples, got {len(value)}")
        return tuple(Number.read(self, triple) for triple in value)


def settle(settings: Settings, given: Mapping[str, object]) -> Settings:
    """Make a table of coefficients a part of the graph. A list has a triple for each iteration."""
    table, count = settings["ns_coefficients"], settings["ns_steps"]
    if not steps.is_table(table):
        return settings
    if not isinstance(table, str):
        if count not in (steps.USUAL_STEPS, len(table)):
            problem = f"is {count}, but ns_coefficients has triples for {len(table)} iterations"
            raise SettingError("ns_steps", problem)
        count = len(table)
    others = {key: value for key, value in settings.items() if key != "ns_coefficients"}
    return others | {"ns_steps": count, "ns_table": table}


# The declarations that Muon's variants share with it.
MOMENTUM = custom.number(0.95, at_least=0, at_most=1)
COEFFICIENTS = _Coefficients(steps.USUAL_COEFFICIENTS, (None,) * 3, ("ns_a", "ns_b", "ns_c"))
TABLE = derived(False, stands_for="ns_coefficients")
STEP_COUNT = custom.fixed(steps.USUAL_STEPS, allowed=_STEP_COUNTS)
RATE_RULE = custom.fixed(*_RATES, read=_read_rate)


# X has a norm of at most 1, and an entry too small for float16 is too small to matter.
@custom.rule(
    matrix=True, flat_vectors=True, settle=settle, guards=["eps"], products_fit_16_bits=True
)
def muon(
    param,
    grad,
    step,
    velocity=custom.state(holds="direction", only="matrices"),
    m=custom.state(holds="mean", only="others"),
    v=custom.state(holds="square", only="others"),
    lr=1e-3,
    weight_decay=0.1,
    momentum=MOMENTUM,
    nesterov=True,
    ns_coefficients=COEFFICIENTS,
    eps=1e-7,
    ns_steps=STEP_COUNT,
    adjust_lr_fn=RATE_RULE,
    cautious=False,
    ns_table=TABLE,
):
    if velocity is None:
        return adamw(param, grad, step, m, v, lr=lr, weight_decay=weight_decay, cautious=cautious)

    velocity = custom.moving_average(velocity, grad, momentum)
    x = custom.moving_average(velocity, grad, momentum) if nesterov else velocity
    x = custom.orthogonalize(x, ns_steps, ns_table or ns_coefficients, eps)
    param = moved(param, x, lr, weight_decay, adjust_lr_fn, cautious)
    return {"param": param, "velocity": velocity}


def moved(param, x, lr, weight_decay, adjust_lr_fn, cautious):
    """The weights after a step along the orthogonal matrix `x`, at the rate for their shape."""
    rows, columns = custom.length(param, 0), custom.length(param, 1)
    if adjust_lr_fn == "match_rms_adamw":
        k = 0.2 * custom.sqrt(custom.clamp(rows, low=columns))
    else:
        k = custom.sqrt(custom.clamp(rows / columns, low=1))
    return param - (lr * k * x + decay_term(param, lr * weight_decay, x, cautious))


def reference(rule, p, g, slots, h, rescaled=lambda x: x):
    """Muon in float64. A variant gives `rescaled`, which acts on the orthogonal matrix."""
    if "velocity" not in slots:
        own_rule, numbers = adamw.resolve({"cautious": bool(rule.switches.get("cautious"))})
        shared = {key: h[key] for key in ("lr", "weight_decay", "step")}
        return adamw.reference(own_rule, p, g, slots, numbers | shared)
    mu, (rows, columns) = h["momentum"], p.shape[-2:]
    x = slots["velocity"] = mu * slots["velocity"] + (1 - mu) * g
    x = (1 - mu) * g + mu * x if rule["nesterov"] else x
    x = x / np.maximum(np.sqrt(np.sum(x**2, (-2, -1), keepdims=True)), h["eps"])
    x = x.mT if rows > columns else x
    table = rule.switches.get("ns_table") or [(h["ns_a"], h["ns_b"], h["ns_c"])]
    table = steps.NAMED_TABLES[table] if isinstance(table, str) else table
    for number in range(rule["ns_steps"]):
        (a, b, c), gram = table[min(number, len(table) - 1)], x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = rescaled(x.mT if rows > columns else x)
    k = {"original": max(1, rows / columns), "match_rms_adamw": 0.04 * max(rows, columns)}
    shrinking = h["lr"] * h["weight_decay"] * decay_mask(rule, p, x)
    return p * (1 - shrinking) - h["lr"] * np.sqrt(k[rule["adjust_lr_fn"]]) * x


muon.checked_by()(reference)
