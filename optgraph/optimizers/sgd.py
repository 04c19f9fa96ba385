"""Stochastic gradient descent with momentum, as in PyTorch.

g = g + wd p
m = momentum m + (1 - dampening) g      the first m is g itself
p = p - lr m                            with Nesterov: p - lr (g + momentum m)
"""

from collections.abc import Mapping

from optgraph import custom
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Settings
from optgraph.optimizers.references import with_l2_decay


def _settle(settings: Settings, given: Mapping[str, object]) -> Settings:
    if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
        raise SettingError("nesterov", "needs a momentum above 0 and no dampening")
    return settings | {"decay": "l2"}


# As in torch, a row's momentum keeps moving it while no sparse gradient names it.
@custom.rule(settle=_settle, guards=[], steps_all_rows_with="m")
def sgd(
    param,
    grad,
    step,
    m=custom.state(needs="momentum", fits_a_byte=True),
    lr=1e-3,
    weight_decay=0,
    momentum=custom.number(0, at_least=0, at_most=1, needs="momentum"),
    dampening=custom.number(0, at_least=0, at_most=1, needs="momentum"),
    maximize=False,
    nesterov=False,
):
    g = custom.with_l2_decay(-grad if maximize else grad, param, weight_decay)
    if m is None:
        return {"param": param - lr * g}

    is_undamped = (step == 1) | (momentum == 0)
    m = momentum * m + custom.where(is_undamped, 1, 1 - dampening) * g
    return {"param": param - lr * (g + momentum * m if nesterov else m), "m": m}


@sgd.checked_by(has_l2_decay=True)
def _reference(rule, p, g, slots, h):
    g = with_l2_decay(-g if rule["maximize"] else g, p, h["weight_decay"])
    if "m" in slots:
        plain = h["step"] == 1 or h["momentum"] == 0
        m = slots["m"] = h["momentum"] * slots["m"] + (1 if plain else 1 - h["dampening"]) * g
        g = g + h["momentum"] * m if rule["nesterov"] else m
    return p - h["lr"] * g
