"""SOAP (Vyas et al., 2024), as in `pytorch_optimizer`. It sees [first axis, the rest].

It is Adam in the eigenbases U and V of the gradient's two Gram matrices. The first step only finds
those, and t counts the later ones:

    r = U^T g V
    m = beta1 m + (1 - beta1) r
    v = beta2 v + (1 - beta2) r^2
    p = (p - lr sqrt(1 - beta2^t) / (1 - beta1^t) U (m / (sqrt(v) + eps)) V^T) (1 - lr wd)
    L = shampoo_beta L + (1 - shampoo_beta) g g^T,  and R likewise with g^T g

Every `precondition_frequency` steps, U takes one step of power iteration: it becomes the Q of L U,
whose columns are first sorted by diag(U^T L U). The rows of v are sorted alike, and m is turned
into the new basis. So it is for V. A vector is not turned, nor is an axis that is longer than
`max_precondition_dim`.
"""

import numpy as np

from optgraph import custom
from optgraph.base import linear_algebra
from optgraph.format import values

_ROWS, _COLUMNS = ("rows", "rows"), ("columns", "columns")


@custom.rule(
    matrix=True,
    flat_vectors="precondition_1d",
    longest_square="max_precondition_dim",
    guards=["eps"],
)
def soap(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    left=custom.state(_ROWS),
    right=custom.state(_COLUMNS),
    left_basis=custom.state(_ROWS, start="identity"),
    right_basis=custom.state(_COLUMNS, start="identity"),
    lr=3e-3,
    betas=(0.95, 0.95),
    shampoo_beta=custom.number(None, at_least=0, at_most=1),
    weight_decay=0.01,
    precondition_frequency=custom.number(10, at_least=1, whole=True),
    max_precondition_dim=custom.fixed(10000, allowed=values.POSITIVE_COUNT),
    precondition_1d=False,
    correct_bias=True,
    normalize_gradient=False,
    eps=1e-8,
    maximize=False,
):
    (beta1, beta2), t, is_first = betas, step - 1, step == 1
    g = -grad if maximize else grad

    turned = _into(g, left_basis, right_basis)
    m = custom.where(is_first, m, custom.moving_average(m, turned, beta1))
    v = custom.where(is_first, v, custom.moving_square(v, turned, beta2))
    update = _out_of(m / (custom.sqrt(v) + eps), left_basis, right_basis)
    if normalize_gradient:
        update = update / (custom.rms(update, like=param) + eps)
    rate = lr * custom.sqrt(1 - beta2**t) / (1 - beta1**t) if correct_bias else lr
    change = rate * update
    change = change + custom.decoupled_decay(param - change, lr * weight_decay)
    param = custom.where(is_first, param, param - change)

    beta = beta2 if shampoo_beta is None else shampoo_beta
    if left is not None:
        left = custom.moving_average(left, g @ g.T, beta)
    if right is not None:
        right = custom.moving_average(right, g.T @ g, beta)

    def refreshed():
        new_left, new_right, sorted_v = None, None, v
        if left is not None:
            new_left, order = _next_basis(left, left_basis, is_first)
            sorted_v = custom.sort_columns(sorted_v.T, order).T
        if right is not None:
            new_right, order = _next_basis(right, right_basis, is_first)
            sorted_v = custom.sort_columns(sorted_v, order)
        turned_m = _into(_out_of(m, left_basis, right_basis), new_left, new_right)
        return turned_m, sorted_v, new_left, new_right

    is_due = t % precondition_frequency == 0
    m, v, left_basis, right_basis = custom.when(is_due, refreshed, (m, v, left_basis, right_basis))
    bases = {"left_basis": left_basis, "right_basis": right_basis}
    return {"param": param, "m": m, "v": v, "left": left, "right": right} | bases


def _into(x, left_basis, right_basis):
    """`x` in these bases. None stands for the identity."""
    x = x if left_basis is None else left_basis.T @ x
    return x if right_basis is None else x @ right_basis


def _out_of(x, left_basis, right_basis):
    x = x if left_basis is None else left_basis @ x
    return x if right_basis is None else x @ right_basis.T


def _next_basis(factor, basis, is_first):
    """A factor's next basis, and the keys by which the old one's columns were sorted."""

    def exact():
        eigenvalues, vectors = custom.eigh(factor)
        return custom.sort_columns(vectors, eigenvalues)

    power = factor @ basis
    estimates = custom.total(basis * power, axis=0)
    return custom.when(is_first, exact, custom.qr(custom.sort_columns(power, estimates))), estimates


@soap.checked_by()
def _reference(rule, p, g, slots, h):
    g, t = -g if rule["maximize"] else g, h["step"] - 1
    sides = [side for side in ("left", "right") if side in slots]

    def along(side, x):
        """`x` with the axis of this side first."""
        return x if side == "left" else x.mT

    def turned(x, is_back=False):
        for side in sides:
            basis = slots[f"{side}_basis"]
            x = along(side, (basis if is_back else basis.mT) @ along(side, x))
        return x

    if t:
        slots["m"] = h["beta1"] * slots["m"] + (1 - h["beta1"]) * turned(g)
        slots["v"] = h["beta2"] * slots["v"] + (1 - h["beta2"]) * turned(g) ** 2
        update = turned(slots["m"] / (np.sqrt(slots["v"]) + h["eps"]), is_back=True)
        if rule["normalize_gradient"]:
            update = update / (np.sqrt(np.mean(update**2)) + h["eps"])
        if rule["correct_bias"]:
            update = update * np.sqrt(1 - h["beta2"] ** t) / (1 - h["beta1"] ** t)
        p = (p - h["lr"] * update) * (1 - h["lr"] * h["weight_decay"])

    beta = h.get("shampoo_beta", h["beta2"])
    for side in sides:
        slots[side] = beta * slots[side] + (1 - beta) * along(side, g) @ along(side, g).mT
    if t % h["precondition_frequency"]:
        return p
    plain_m = turned(slots["m"], is_back=True)
    for side in sides:
        if t:
            power = slots[side] @ slots[f"{side}_basis"]
            keys = np.sum(slots[f"{side}_basis"] * power, -2, keepdims=True)
            (basis,) = linear_algebra.qr(np, *linear_algebra.sort_columns(np, power, keys))
            (v,) = linear_algebra.sort_columns(np, along(side, slots["v"]).mT, keys)
            slots["v"] = along(side, v.mT)
        else:
            (basis,) = linear_algebra.sort_columns(np, *linear_algebra.eigh(np, slots[side]))
        slots[f"{side}_basis"] = basis
    slots["m"] = turned(plain_m)
    return p
