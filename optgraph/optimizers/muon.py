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

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import finite_part
from optgraph.language.definition import Number, Optimizer, Slot, Switch
from optgraph.language.sums import length, norm
from optgraph.language.symbolic import Symbol, clamp, sqrt
from optgraph.optimizers.adam import AdamW

_ADAMW, _ADAMW_NUMBERS = AdamW().resolve({})
# In more iterations on one Gram matrix, float32 would lose its small eigenvalues.
_MOST_ON_ONE_GRAM = 3


def muon(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    velocity: Symbol | None = None,
    lr: Symbol,
    weight_decay: Symbol,
    momentum: Symbol,
    eps: Symbol,
    ns_a: Symbol,
    ns_b: Symbol,
    ns_c: Symbol,
    **moments: Symbol,
) -> dict[str, Symbol]:
    if velocity is None:
        numbers = {key: lr.constant(x) for key, x in _ADAMW_NUMBERS.items()}
        numbers |= {"lr": lr, "weight_decay": weight_decay}
        return AdamW.update(_ADAMW, p=p, g=g, t=t, **moments, **numbers)

    velocity = momentum * velocity + (1 - momentum) * g
    x = momentum * velocity + (1 - momentum) * g if rule["nesterov"] else velocity
    x = x / clamp(norm(x, axis=(0, 1)), low=eps)
    full_runs, remainder = divmod(rule["ns_steps"], _MOST_ON_ONE_GRAM)
    runs = [_MOST_ON_ONE_GRAM] * full_runs
    if remainder:
        runs.insert(0, remainder)
    for steps in runs:
        x = _newton_schulz(x, steps, ns_a, ns_b, ns_c, rule["is_tall"])

    rows, columns = length(p, 0), length(p, 1)
    if rule["adjust_lr_fn"] == "match_rms_adamw":
        k = 0.2 * sqrt(clamp(rows, low=columns))
    else:
        k = sqrt(clamp(rows / columns, low=1))
    return {"p": p - (lr * k * x + lr * weight_decay * finite_part(p)), "velocity": velocity}


def _newton_schulz(x: Symbol, steps: int, a: Symbol, b: Symbol, c: Symbol, is_tall: bool) -> Symbol:
    """Some Newton-Schulz iterations on `x`, with only two products that involve `x` itself.

    Each iteration multiplies X by a + W, where W is a polynomial in its Gram matrix, so it is
    enough to follow that smaller matrix. All the iterations together multiply X by s + Q.
    """
    gram = x.T @ x if is_tall else x @ x.T
    s = a
    q = w = b * gram + c * (gram @ gram)
    for _ in range(steps - 1):
        half = a * gram + w @ gram
        gram = a * half + w @ half
        w = b * gram + c * (gram @ gram)
        s, q = a * s, a * q + s * w + w @ q
    return s * x + (x @ q if is_tall else q @ x)


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    if "velocity" not in slots:
        return AdamW.reference(
            _ADAMW, p, g, slots, _ADAMW_NUMBERS | h | {"eps": _ADAMW_NUMBERS["eps"]}
        )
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


_RATES = {
    "original": "the rate grows with a matrix's height",
    "match_rms_adamw": "the rate matches AdamW's size of update",
}


class Muon(Optimizer):
    kind = formula = "muon"
    update, reference = staticmethod(muon), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "weight_decay": Number(0.1, values.NOT_NEGATIVE, (0.3, 0)),
        "momentum": Number(0.95, values.FRACTION, (0.5, 0)),
        "nesterov": Switch({True: "the momentum is Nesterov's", False: "the momentum is plain"}),
        "ns_coefficients": Number(
            (3.4445, -4.775, 2.0315), values.ANY, ((2, -1.5, 0.5),), ("ns_a", "ns_b", "ns_c")
        ),
        "eps": definition.eps(1e-7),
        "ns_steps": definition.count(5, 99, "there are {} Newton-Schulz steps", 1),
        "adjust_lr_fn": Switch(_RATES, lambda x: values.choice(x or "original", list(_RATES))),
        "batch_axes": definition.BATCH_AXES,
    }
    slots = {
        "velocity": Slot("momentum_buffer", "direction", fits_a_byte=True, only="matrices"),
        "m": Slot("exp_avg", "mean", fits_a_byte=True, only="others"),
        "v": Slot("exp_avg_sq", "square", fits_a_byte=True, only="others"),
    }
    sums_tensors = True
    # X has a norm of at most 1, and an entry too small for float16 is too small to matter.
    products_fit_16_bits = True
    oracle, torch_name = "torch.optim.Muon", "Muon"
    torch_arguments = "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn"
    torch_defaults = {"adjust_lr_fn": None}
    torch_ranges = {"momentum": values.NOT_NEGATIVE}
    torch_marks = ("ns_steps",)
    torch_needs_step = False

    def from_torch(self, group: Mapping[str, Any]) -> dict[str, Any]:
        if not group.get("use_muon", True):
            raise OptgraphError('Muon does not support use_muon=False; give "kind": "adamw"')
        return super().from_torch(group)

    def batch_axes(self, rule: Rule, rank: int) -> int | None:
        return int(rule["batch_axes"]) if rank >= rule["batch_axes"] + 2 else None
