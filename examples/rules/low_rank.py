"""Adam on a gradient of rank 8, after GaLore (Zhao et al., 2024).

    P = the leading eigenvectors of g g^T       every `update_every` steps
    r = P^T g
    m = b1 m + (1 - b1) r
    v = b2 v + (1 - b2) r^2
    p = p - lr (scale P m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + wd p)

P spans the shorter axis, so a matrix of 768 by 3,072 keeps 55,296 numbers, where Adam keeps 4.7
million. A gradient of zeros, as the first of a LoRA's is, has no such vectors. So P is sought at
every step until the moments have begun.
"""

from optgraph import custom

RANK = 8


@custom.rule(matrix="wide")
def low_rank(
    param,
    grad,
    step,
    basis=custom.state(shape=("rows", RANK)),
    m=custom.state(shape=(RANK, "columns")),
    v=custom.state(shape=(RANK, "columns")),
    lr=0.01,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    scale=0.25,
    update_every=custom.number(200, at_least=1, whole=True),
):
    def leading():
        values, vectors = custom.eigh(grad @ grad.T)
        return custom.sort_columns(vectors, values) @ custom.identity_like(basis)

    is_due = ((step - 1) % update_every == 0) | (custom.total(v) == 0)
    basis = custom.when(is_due, leading, basis)
    projected = basis.T @ grad
    m = custom.moving_average(m, projected, betas[0])
    v = custom.moving_square(v, projected, betas[1])
    update = scale * (basis @ custom.scale_by_adam(m, v, step, betas, eps))
    update = update + custom.decoupled_decay(param, weight_decay)
    return {"param": param - lr * update, "basis": basis, "m": m, "v": v}
