"""Stochastic gradient descent with momentum, as in PyTorch.

g = g + wd p
m = momentum m + (1 - dampening) g      the first m is g itself
p = p - lr m                            with Nesterov: p - lr (g + momentum m)
"""

from collections.abc import Mapping
from typing import Any

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.spec import Rule
from optgraph.language import definition
from optgraph.language.decay import array_with_l2_decay, with_l2_decay
from optgraph.language.definition import Number, Optimizer, SettingError, Slot, Switch
from optgraph.language.symbolic import Symbol, equal, where


def sgd(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol | None = None,
    lr: Symbol,
    weight_decay: Symbol,
    momentum: Symbol | None = None,
    dampening: Symbol | None = None,
) -> dict[str, Symbol]:
    if rule["maximize"]:
        g = -g
    g = with_l2_decay(g, p, weight_decay)
    if m is None or momentum is None or dampening is None:
        return {"p": p - lr * g}

    undamped = equal(t, 1) | equal(momentum, 0)
    m = momentum * m + where(undamped, 1, 1 - dampening) * g
    return {"p": p - lr * (g + momentum * m if rule["nesterov"] else m), "m": m}


def _reference(rule: Rule, p: Array, g: Array, slots: dict[str, Array], h: dict[str, float]) -> Any:
    g = array_with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"])
    if "m" in slots:
        plain = h["step"] == 1 or h["momentum"] == 0
        m = slots["m"] = h["momentum"] * slots["m"] + (1 if plain else 1 - h["dampening"]) * g
        g = g + h["momentum"] * m if rule["nesterov"] else m
    return p - h["lr"] * g


class SGD(Optimizer):
    kind = formula = "sgd"
    update, reference = staticmethod(sgd), staticmethod(_reference)
    settings = {
        "lr": definition.LR,
        "weight_decay": definition.WEIGHT_DECAY,
        "momentum": Number(0, values.FRACTION, (0.9, 0.5)),
        "dampening": Number(0, values.FRACTION, (0.3,)),
        "maximize": definition.MAXIMIZE,
        "nesterov": Switch({False: "the momentum is plain", True: "the momentum is Nesterov's"}),
    }
    slots = {"m": Slot("momentum_buffer", needs="momentum", fits_a_byte=True)}
    has_l2_decay = True
    oracle, torch_name = "torch.optim.SGD", "SGD"
    torch_arguments = """lr momentum dampening weight_decay nesterov
        * maximize foreach differentiable fused"""
    torch_ranges = {"momentum": values.NOT_NEGATIVE, "dampening": values.number}
    torch_marks = ("momentum", "dampening")
    torch_first_step = ("momentum_buffer", "dampening")

    def settle(self, settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
            raise SettingError("nesterov", "needs a momentum above 0 and no dampening")
        if not settings["momentum"]:
            del settings["momentum"], settings["dampening"]
        return settings | {"decay": "l2"}

    def from_torch(self, group: Mapping[str, Any]) -> dict[str, Any]:
        moves = bool(group.get("momentum"))
        own = {"momentum": 0.9 * moves, "nesterov": moves and bool(group.get("nesterov"))}
        return own | {"maximize": bool(group.get("maximize"))}
