"""Adam on a gradient of rank 8, after GaLore (Zhao et al., 2024).

    P = the Q of g g^T P                at the first step, and then every `update_every` steps
    r = P^T g
    m = b1 m + (1 - b1) r
    v = b2 v + (1 - b2) r^2
    p = p - lr (scale P m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + wd p)

P spans the shorter axis, so a matrix of 768 by 3,072 keeps 55,296 numbers, where Adam keeps 4.7
million. GaLore takes P from an SVD. Two steps of power iteration from the last P cost far less, and
they keep each column near its place, so that the moments still fit it.
"""

from optgraph import custom

RANK = 8


@custom.rule(matrix="wide")
def low_rank(
    param,
    grad,
    step,
    basis=custom.state(shape=("rows", RANK), start="identity"),
    m=custom.state(shape=(RANK, "columns")),
    v=custom.state(shape=(RANK, "columns")),
    lr=0.01,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    scale=0.25,
    update_every=custom.number(200, at_least=1, whole=True),
):
    def iterated(p):
        return custom.qr(grad @ (grad.T @ p))

    basis = custom.when((step - 1) % update_every == 0, lambda: iterated(iterated(basis)), basis)
    projected = basis.T @ grad
    m = custom.moving_average(m, projected, betas[0])
    v = custom.moving_square(v, projected, betas[1])
    update = scale * (basis @ custom.scale_by_adam(m, v, step, betas, eps))
    update = update + custom.decoupled_decay(param, weight_decay)
    return {"param": param - lr * update, "basis": basis, "m": m, "v": v}
