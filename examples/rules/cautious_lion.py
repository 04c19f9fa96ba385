"""Cautious Lion (Liang et al., 2024): Lion that moves a weight only where its gradient agrees.

u = sign(b1 m + (1 - b1) g)
m = b2 m + (1 - b2) g
k = 1 where u g > 0, and else 0
p = p - lr (u k / mean(k) + wd p)
"""

from optgraph import custom


@custom.rule
def cautious_lion(
    param, grad, m=custom.state(holds="mean"), lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0
):
    direction = custom.sign(custom.moving_average(m, grad, betas[0]))
    update = custom.cautious(direction, grad) + custom.decoupled_decay(param, weight_decay)
    return {"param": param - lr * update, "m": custom.moving_average(m, grad, betas[1])}
