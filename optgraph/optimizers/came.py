"""CAME (Luo et al., 2023). It factors the last two axes; `rms` is of the whole tensor.

    u = g / sqrt(F(g^2 + eps1, b2))
    u = u / max(1, rms(u) / clip_threshold)
    m = b1 m + (1 - b1) u
    p = p - lr m / sqrt(F((u - m)^2 + eps2, b3)) - lr wd p

F(x, b) is Adafactor's r c / mean(r), where r and c are moving averages, at the rate b, of the means
of x along each row and down each column. For a vector the first F is a plain moving average, and
the second is 1. `eps` is [eps1, eps2].
"""

import numpy as np

from optgraph import custom
from optgraph.optimizers.decay import decay_term
from optgraph.optimizers.references import decay_mask


@custom.rule(matrix="last_two", flat_vectors=True, guards=[])
def came(
    param,
    grad,
    # Codes of 8 bits cannot be combined with a value for each row or column.
    m=custom.state(holds="mean", fits_a_byte=False),
    row_var=custom.state(("rows", 1), holds="square"),
    col_var=custom.state((1, "columns"), holds="square"),
    row_res=custom.state(("rows", 1), holds="square"),
    col_res=custom.state((1, "columns"), holds="square"),
    v=custom.state(holds="square", only="others"),
    lr=2e-4,
    eps=(1e-30, 1e-16),
    clip_threshold=custom.number(1.0, above=0),
    betas=(0.9, 0.999, 0.9999),
    weight_decay=0,
    cautious=False,
):
    is_matrix, square = v is None, grad * grad + eps[0]
    if is_matrix:
        row_var, col_var = custom.factored_moments(row_var, col_var, square, 1 - betas[1])
        u = grad * custom.factored_scale(row_var, col_var)
    else:
        v = custom.moving_average(v, square, betas[1])
        u = grad / custom.sqrt(v)
    u = u / custom.clamp(custom.rms(u, like=param) / clip_threshold, low=1)
    update = m = custom.moving_average(m, u, betas[0])
    if is_matrix:
        residual = (u - m) * (u - m) + eps[1]
        row_res, col_res = custom.factored_moments(row_res, col_res, residual, 1 - betas[2])
        update = m * custom.factored_scale(row_res, col_res)
    return {
        "param": param - lr * (update + decay_term(param, weight_decay, m, cautious)),
        "m": m,
        "row_var": row_var,
        "col_var": col_var,
        "row_res": row_res,
        "col_res": col_res,
        "v": v,
    }


@came.checked_by(deciding_slot=("cautious", "m"))
def _reference(rule, p, g, slots, h):
    def averaged(key, x, beta):
        slots[key] = beta * slots[key] + (1 - beta) * x
        return slots[key]

    def factored(name, x, beta):
        r = averaged(f"row_{name}", x.mean(-1, keepdims=True), beta)
        c = averaged(f"col_{name}", x.mean(-2, keepdims=True), beta)
        return r @ c / r.mean(-2, keepdims=True)

    square, b2 = g**2 + h["eps1"], h["beta2"]
    u = g / np.sqrt(averaged("v", square, b2) if "v" in slots else factored("var", square, b2))
    u = u / np.maximum(1, np.sqrt(np.sum(u**2) / np.float64(p.size)) / h["clip_threshold"])
    m = averaged("m", u, h["beta1"])
    if "v" not in slots:
        m = m / np.sqrt(factored("res", (u - m) ** 2 + h["eps2"], h["beta3"]))
    return p * (1 - h["lr"] * h["weight_decay"] * decay_mask(rule, p, m)) - h["lr"] * m
