"""Adam-mini (Zhang et al., 2024): AdamW with one second moment for each block of weights.

    m = b1 m + (1 - b1) g
    v = b2 v + (1 - b2) mean(g^2)       over the block
    p = p - lr (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + wd p)

A block is a row: the weights of one output neuron, or the embedding of one token. In a group with
`by_rows=False` it is the whole tensor, which suits the weights of a normalization layer. The paper
gives queries and keys a block for each head, and here they have one for each row.
"""

from optgraph import custom


@custom.rule(matrix=True)
def adam_mini(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(shape=("rows", 1)),
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.0,
    by_rows=True,
):
    m = custom.moving_average(m, grad, betas[0])
    v = custom.moving_average(v, custom.mean(grad * grad, axis=1 if by_rows else None), betas[1])
    update = custom.scale_by_adam(m, v, step, betas, eps)
    update = update + custom.decoupled_decay(param, weight_decay)
    return {"param": param - lr * update, "m": m, "v": v}
