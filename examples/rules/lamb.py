"""LAMB (You et al., 2020): Adam's update, scaled for each tensor to the size of its weights."""

from optgraph import custom


@custom.rule
def lamb(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-2,
    betas=(0.9, 0.999),
    eps=1e-6,
    weight_decay=0.01,
):
    m = custom.moving_average(m, grad, betas[0])
    v = custom.moving_square(v, grad, betas[1])
    update = custom.scale_by_adam(m, v, step, betas, eps) + weight_decay * param
    size, length = custom.norm(param), custom.norm(update)
    trust = custom.where((size > 0) & (length > 0), size / length, 1)
    return {"param": param - lr * trust * update, "m": m, "v": v}
