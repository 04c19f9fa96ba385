"""Lion (Chen et al., 2023).

p = p - lr (sign(b1 m + (1 - b1) g) + wd p)
m = b2 m + (1 - b2) g
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import finite_part
from optgraph.language.definition import Guards, Optimizer, Slot
from optgraph.language.symbolic import Symbol, sign


def lion(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol,
    lr: Symbol,
    beta1: Symbol,
    beta2: Symbol,
    weight_decay: Symbol,
) -> dict[str, Symbol]:
    u = sign(beta1 * m + (1 - beta1) * g)
    change = lr * (u + weight_decay * finite_part(p))
    return {"p": p - change, "m": beta2 * m + (1 - beta2) * g}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    m, b1, b2 = slots["m"], h["beta1"], h["beta2"]
    slots["m"] = b2 * m + (1 - b2) * g
    return p * (1 - h["lr"] * h["weight_decay"]) - h["lr"] * np.sign(b1 * m + (1 - b1) * g)


class Lion(Optimizer):
    kind = formula = "lion"
    update, reference = staticmethod(lion), staticmethod(_reference)
    settings = {
        "lr": definition.rate(1e-4),
        "betas": definition.betas(0.9, 0.99),
        "weight_decay": definition.WEIGHT_DECAY,
    }
    slots = {"m": Slot("exp_avg", fits_a_byte=True)}
    may_jump = True
    oracle, torch_name = "lion_pytorch.Lion", "Lion"
    torch_arguments = "lr betas weight_decay use_triton decoupled_weight_decay"
    torch_defaults = {"use_triton": False, "decoupled_weight_decay": False}
    torch_needs_step = False

    def settle_group(self, group: dict[str, Any]) -> None:
        if group.get("decoupled_weight_decay") and "init_lr" not in group:
            group["init_lr"] = float(group["lr"])

    def decay_divisor(self, group: Mapping[str, Any]) -> str | None:
        return "init_lr" if group.get("decoupled_weight_decay") else None

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        """The sign of a subnormal m still gives a whole step."""
        return None
