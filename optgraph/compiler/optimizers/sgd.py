"""Stochastic gradient descent with momentum, as in PyTorch.

g = g + wd p
m = momentum m + (1 - dampening) g      the first m is g itself
p = p - lr m                            with Nesterov: p - lr (g + momentum m)
"""

from optgraph.compiler.ir.symbolic import Symbol, equal, where
from optgraph.format.spec import Rule


def sgd(
    rule: Rule,
    *,
    p: Symbol,
    g: Symbol,
    t: Symbol,
    m: Symbol | None = None,
    lr: Symbol,
    weight_decay: Symbol,
    momentum: Symbol | None = None,
    dampening: Symbol | None = None,
) -> dict[str, Symbol]:
    if rule.maximize:
        g = -g
    g = g + weight_decay * p
    if m is None or momentum is None or dampening is None:
        return {"p": p - lr * g}

    undamped = equal(t, 1) | equal(momentum, 0)
    m = momentum * m + where(undamped, 1, 1 - dampening) * g
    return {"p": p - lr * (g + momentum * m if rule.nesterov else m), "m": m}
