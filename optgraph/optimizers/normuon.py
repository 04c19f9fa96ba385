"""NorMuon (Li et al., 2025), as in NVIDIA's emerging-optimizers. X, k and the vectors are Muon's.

s = beta2 s + (1 - beta2) mean(X^2)     along each row, or down each column of a wide matrix
Y = X / sqrt(max(s, variance_eps))
p = p - lr (k Y |X| / max(|Y|, variance_eps) + wd p)
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers import muon
from optgraph.optimizers.adam import adamw


@custom.rule(
    matrix=True,
    flat_vectors=True,
    settle=muon.settle,
    guards=["eps"],
    products_fit_16_bits=True,
)
def normuon(
    param,
    grad,
    step,
    # Codes of 8 bits cannot be combined with a value for each row or column.
    velocity=custom.state(holds="direction", only="matrices", fits_a_byte=False),
    # A rule cannot name "the longer axis, or the rows of a square", so it keeps both averages.
    row_var=custom.state(("rows", 1), holds="square"),
    col_var=custom.state((1, "columns"), holds="square"),
    m=custom.state(holds="mean", only="others"),
    v=custom.state(holds="square", only="others"),
    lr=1e-3,
    weight_decay=0.1,
    momentum=muon.MOMENTUM,
    nesterov=True,
    ns_coefficients=muon.COEFFICIENTS,
    eps=1e-7,
    ns_steps=muon.STEP_COUNT,
    adjust_lr_fn=muon.RATE_RULE,
    beta2=custom.number(0.95, at_least=0, below=1),
    variance_eps=custom.number(1e-8, above=0),
    cautious=False,
    ns_table=muon.TABLE,
):
    if velocity is None:
        return adamw(param, grad, step, m, v, lr=lr, weight_decay=weight_decay, cautious=cautious)

    velocity = custom.moving_average(velocity, grad, momentum)
    x = custom.moving_average(velocity, grad, momentum) if nesterov else velocity
    x = custom.orthogonalize(x, ns_steps, ns_table or ns_coefficients, eps)

    square, is_wide = x * x, custom.length(param, 0) < custom.length(param, 1)
    row_var, row_scale = _normalized(row_var, square, 1, beta2, variance_eps)
    col_var, col_scale = _normalized(col_var, square, 0, beta2, variance_eps)
    x = x * custom.where(is_wide, 1, row_scale) * custom.where(is_wide, col_scale, 1)
    param = muon.moved(param, x, lr, weight_decay, adjust_lr_fn, cautious)
    return {"param": param, "velocity": velocity, "row_var": row_var, "col_var": col_var}


def _normalized(variance, square, axis, beta, least):
    """The next average of the means of `square` along an axis, and the factors that make Y of X.

    Both norms follow from the sums along that axis, so the matrix is not read again for them.
    """
    sums = custom.total(square, axis)
    variance = custom.moving_average(variance, sums / custom.length(square, axis), beta)
    floored = custom.clamp(variance, low=least)
    before, after = (custom.sqrt(custom.total(x, 1 - axis)) for x in (sums, sums / floored))
    return variance, before / custom.clamp(after, low=least) / custom.sqrt(floored)


@normuon.checked_by()
def _reference(rule, p, g, slots, h):
    def norm(x):
        return np.linalg.norm(x, axis=(-2, -1), keepdims=True)

    def rescaled(x):
        for slot, axis in (("row_var", -1), ("col_var", -2)):
            means = np.mean(x**2, axis, keepdims=True)
            slots[slot] = h["beta2"] * slots[slot] + (1 - h["beta2"]) * means
        variance = slots["col_var" if x.shape[-2] < x.shape[-1] else "row_var"]
        y = x / np.sqrt(np.maximum(variance, h["variance_eps"]))
        return y * norm(x) / np.maximum(norm(y), h["variance_eps"])

    return muon.reference(rule, p, g, slots, h, rescaled)
