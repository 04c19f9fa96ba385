"""SOAP (Vyas et al., 2024), as in `pytorch_optimizer`. It sees [first axis, the rest].

    r = U^T g V
    m = b1 m + (1 - b1) r
    v = b2 v + (1 - b2) r^2
    p = (p - lr sqrt(1 - b2^s) / (1 - b1^s) U (m / (sqrt(v) + eps)) V^T) (1 - lr wd)
    L = L + w (g g^T - L)           w = 1 - shampoo_beta, or 1 - b2 if that is null
    R = R + w (g^T g - R)

This is Adam in the eigenbases U and V of the factors L and R. The first step only finds those, so
s = t - 1. Every `precondition_frequency` steps, U takes one step of power iteration: it becomes the
Q of L U, whose columns are first sorted by diag(U^T L U). The rows of v are sorted alike, and m is
turned into the new basis. So it is for V. A vector is not turned, nor is an axis that is longer
than `max_precondition_dim`. A gradient that would overflow a factor is left out of it.

With `kl` (Lin et al., 2025), L averages g R^-1 g^T / columns and R averages g^T L^-1 g / rows. The
inverse of L is U diag(1 / max(l, eps)) U^T, where l = diag(U^T L U), and w is divided by
1 - (1 - w)^t. The first step sets both factors to the identity times the gradient's root mean
square, or times 0.1 if that is not above eps. A tensor without both factors ignores `kl`.
"""

import math

import numpy as np

from optgraph import custom
from optgraph.base import linear_algebra
from optgraph.format import values
from optgraph.language.function import IS_TALL
from optgraph.optimizers.references import decay_mask, finite_part

_ROWS, _COLUMNS = ("rows", "rows"), ("columns", "columns")
# The paper's first eigenvalues. They serve where the first gradient is 0, as a LoRA's is.
_KL_START = 0.1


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
    # Beside the factors, 8 bits would save little, and each new basis would round these again.
    m=custom.state(holds="mean", fits_a_byte=False),
    v=custom.state(holds="square", fits_a_byte=False),
    left=custom.state(_ROWS),
    right=custom.state(_COLUMNS),
    left_basis=custom.state(_ROWS, start="identity"),
    right_basis=custom.state(_COLUMNS, start="identity"),
    left_values=custom.state(("rows", 1), needs="kl"),
    right_values=custom.state((1, "columns"), needs="kl"),
    lr=3e-3,
    betas=(0.95, 0.95),
    shampoo_beta=custom.number(None, at_least=0, below=1),
    weight_decay=0.01,
    precondition_frequency=custom.number(10, at_least=1, whole=True),
    max_precondition_dim=custom.fixed(10000, allowed=values.POSITIVE_COUNT),
    precondition_1d=False,
    correct_bias=True,
    normalize_gradient=False,
    eps=1e-8,
    maximize=False,
    kl=False,
    cautious=False,
):
    (beta1, beta2), t, is_first = betas, step - 1, step == 1
    g, bases = -grad if maximize else grad, (left_basis, right_basis)
    beta = beta2 if shampoo_beta is None else shampoo_beta
    is_kl = kl and left is not None and right is not None

    if is_kl:
        turned, grams, (left, right), (left_values, right_values) = _kl_factors(
            g, (left, right), bases, (left_values, right_values), beta, step, eps
        )
    else:
        turned = _into(g, *bases)
        left, right = grams = _plain_factors(g, left, right, beta)

    m = custom.where(is_first, m, custom.moving_average(m, turned, beta1))
    v = custom.where(is_first, v, custom.moving_square(v, turned, beta2))
    update = _out_of(m / (custom.sqrt(v) + eps), *bases)
    if normalize_gradient:
        update = update / (_rms_of_each(update, param) + eps)
    change = (lr * custom.sqrt(1 - beta2**t) / (1 - beta1**t) if correct_bias else lr) * update
    decay = custom.decoupled_decay(param - change, lr * weight_decay)
    change = change + (custom.cautious_decay(decay, param, update) if cautious else decay)
    param = custom.where(is_first, param, param - change)

    def refreshed():
        new_left, new_right, sorted_v = None, None, v
        if left is not None:
            new_left, order = _next_basis(left, left_basis, grams[0], is_first)
            sorted_v = custom.sort_columns(sorted_v.T, order).T
        if right is not None:
            new_right, order = _next_basis(right, right_basis, grams[1], is_first)
            sorted_v = custom.sort_columns(sorted_v, order)
        return _into(_out_of(m, *bases), new_left, new_right), sorted_v, new_left, new_right

    is_due = t % precondition_frequency == 0
    m, v, left_basis, right_basis = custom.when(is_due, refreshed, (m, v, *bases))
    if is_kl:
        left_values, right_values = custom.when(
            is_due & ~is_first,
            lambda: (_eigenvalues(left, left_basis).T, _eigenvalues(right, right_basis)),
            (left_values, right_values),
        )
    return {
        "param": param,
        "m": m,
        "v": v,
        "left": left,
        "right": right,
        "left_basis": left_basis,
        "right_basis": right_basis,
        "left_values": left_values,
        "right_values": right_values,
    }


def _into(x, left_basis, right_basis):
    """`x` in these bases. None stands for the identity."""
    x = x if left_basis is None else left_basis.T @ x
    return x if right_basis is None else x @ right_basis


def _out_of(x, left_basis, right_basis):
    x = x if left_basis is None else left_basis @ x
    return x if right_basis is None else x @ right_basis.T


def _rms_of_each(x, param):
    """The root mean square of each matrix of a stack, or that of a flat tensor."""
    if param.extent is None:
        return custom.rms(x, like=param)
    count = custom.length(param, 0) * custom.length(param, 1)
    return custom.norm(x, axis=(0, 1)) / custom.sqrt(count)


def _averaged(average, term, beta, trace):
    """The next average of terms that their `trace` bounds, unless that comes near to overflowing.

    An infinite average would stay so for ever. So an entry that was loaded as such restarts at 0.
    """
    average = custom.finite_part(average)
    return custom.where(4 * trace < math.inf, custom.moving_average(average, term, beta), average)


def _plain_factors(g, left, right, beta):
    """The next factors. A None stays None."""
    if left is None and right is None:
        return None, None
    size = custom.norm(g, axis=(0, 1))
    return (
        None if left is None else _averaged(left, g @ g.T, beta, size * size),
        None if right is None else _averaged(right, g.T @ g, beta, size * size),
    )


def _kl_factors(g, factors, bases, eigenvalues, beta, step, eps):
    """The turned gradient, and in pairs its whitened Gram matrices, the factors and their values.

    While a basis U stays, diag(U^T L U) is an average of the turned gradient's squares. So the
    eigenvalues are kept as states, and cost no product of two squares.
    """
    rows, columns, is_first = custom.length(g, 0), custom.length(g, 1), step == 1
    by_left, by_right = bases[0].T @ g, g @ bases[1]
    turned = custom.when(rows > columns, lambda: by_left @ bases[1], bases[0].T @ by_right)

    size = _rms_of_each(g, g)
    start = custom.where((size > eps) & (size < math.inf), size, _KL_START)
    row_scale, column_scale = (
        1 / custom.sqrt(length * custom.where(is_first, start, custom.clamp(x, low=eps)))
        for length, x in zip((rows, columns), eigenvalues, strict=True)
    )
    for_left, for_right = by_right * column_scale, by_left * row_scale
    grams = for_left @ for_left.T, for_right.T @ for_right
    diagonals = (
        custom.total((turned * column_scale) * (turned * column_scale), axis=1),
        custom.total((turned * row_scale) * (turned * row_scale), axis=0),
    )
    trace = custom.total(diagonals[0], axis=0) + custom.total(diagonals[1], axis=1)
    beta = 1 - (1 - beta) / (1 - beta**step)

    # At the first step a basis is the identity.
    factors = [
        custom.where(is_first, start * basis, _averaged(factor, gram, beta, trace))
        for factor, basis, gram in zip(factors, bases, grams, strict=True)
    ]
    eigenvalues = [
        custom.where(is_first, start, _averaged(x, diagonal, beta, trace))
        for x, diagonal in zip(eigenvalues, diagonals, strict=True)
    ]
    return turned, grams, factors, eigenvalues


def _eigenvalues(factor, basis):
    """The row diag(U^T L U). Rounding can make an entry negative, which no inverse could bear."""
    return abs(custom.total(basis * (factor @ basis), axis=0))


def _next_basis(factor, basis, first_gram, is_first):
    """A factor's next basis, and the keys by which the old one's columns were sorted."""

    def exact():
        eigenvalues, vectors = custom.eigh(first_gram)
        return custom.sort_columns(vectors, eigenvalues)

    power = factor @ basis
    estimates = custom.total(basis * power, axis=0)
    return custom.when(is_first, exact, custom.qr(custom.sort_columns(power, estimates))), estimates


@soap.checked_by()
def _reference(rule, p, g, slots, h):
    g, t = -g if rule["maximize"] else g, h["step"] - 1
    sides = [side for side in ("left", "right") if side in slots]
    is_kl = rule["kl"] and len(sides) == 2

    def turned(x, is_back=False):
        for side in sides:
            basis = slots[f"{side}_basis"]
            x = _along(side, (basis if is_back else basis.mT) @ _along(side, x))
        return x

    if t:
        slots["m"] = h["beta1"] * slots["m"] + (1 - h["beta1"]) * turned(g)
        slots["v"] = h["beta2"] * slots["v"] + (1 - h["beta2"]) * turned(g) ** 2
        update = turned(slots["m"] / (np.sqrt(slots["v"]) + h["eps"]), is_back=True)
        if rule["normalize_gradient"] and update.size:
            axes = (-2, -1) if IS_TALL in rule.switches else None
            update = update / (np.sqrt(np.mean(update**2, axes, keepdims=True)) + h["eps"])
        if rule["correct_bias"]:
            update = update * np.sqrt(1 - h["beta2"] ** t) / (1 - h["beta1"] ** t)
        shrinking = h["lr"] * h["weight_decay"] * decay_mask(rule, p, update)
        p = (p - h["lr"] * update) * (1 - shrinking)

    grams = {side: _along(side, g) @ _along(side, g).mT for side in sides}
    if is_kl:
        _reference_kl(g, slots, h)
    else:
        _reference_average(grams, slots, h.get("shampoo_beta", h["beta2"]), h)
    if t % h["precondition_frequency"]:
        return p
    plain_m = turned(slots["m"], is_back=True)
    for side in sides:
        if t:
            power = slots[side] @ slots[f"{side}_basis"]
            keys = np.sum(slots[f"{side}_basis"] * power, -2, keepdims=True)
            (basis,) = linear_algebra.qr(np, *linear_algebra.sort_columns(np, power, keys))
            (v,) = linear_algebra.sort_columns(np, _along(side, slots["v"]).mT, keys)
            slots["v"] = _along(side, v.mT)
        else:
            (basis,) = linear_algebra.sort_columns(np, *linear_algebra.eigh(np, grams[side]))
        slots[f"{side}_basis"] = basis
        if is_kl:
            slots[f"{side}_values"] = _along(side, abs(_diagonal_in(basis, slots[side])))
    slots["m"] = turned(plain_m)
    return p


def _along(side, x):
    """An array with the axis of this side first."""
    return x if side == "left" else x.mT


def _diagonal_in(basis, x):
    """The column diag(U^T x U) of an array."""
    return np.diagonal(basis.mT @ x @ basis, 0, -2, -1)[..., None]


def _reference_average(terms, slots, beta, h):
    """Average each of the `terms` into the slot of its name, where the factors' terms fit."""
    largest = np.finfo(np.float32 if h["machine_epsilon"] > 1e-10 else np.float64).max
    traces = [np.trace(terms[x], 0, -2, -1) for x in terms if x in ("left", "right")]
    for name, term in terms.items():
        trace = sum(traces) if "left_values" in terms else traces[0]
        fits, old = (trace < largest / 4)[..., None, None], finite_part(slots[name])
        slots[name] = np.where(fits, beta * old + (1 - beta) * term, old)


def _reference_kl(g, slots, h):
    if h["step"] == 1:
        size = np.sqrt(np.mean(g**2, (-2, -1), keepdims=True))
        start = np.where((size > h["eps"]) & np.isfinite(size), size, _KL_START)
        slots["left"], slots["right"] = (start * np.eye(length) for length in g.shape[-2:])
        return
    terms = {}
    for side, other in (("left", "right"), ("right", "left")):
        x, basis = _along(side, g), slots[f"{other}_basis"]
        eigenvalues = np.maximum(_along(other, slots[f"{other}_values"]), h["eps"])
        terms[side] = x @ basis @ (basis.mT / eigenvalues) @ x.mT / x.shape[-1]
        terms[f"{side}_values"] = _along(side, _diagonal_in(slots[f"{side}_basis"], terms[side]))
    beta = h.get("shampoo_beta", h["beta2"])
    _reference_average(terms, slots, 1 - (1 - beta) / (1 - beta ** h["step"]), h)
