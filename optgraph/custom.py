"""Write an optimizer's rule as a plain function, as the built-in optimizers are written.

@custom.rule
def signum(param, grad, m=custom.state(holds="mean"), lr=1e-4, beta=0.9):
    m = custom.moving_average(m, grad, beta)
    return {"param": param - lr * custom.sign(m), "m": m}
"""

from optgraph.language.declarations import fixed, number, state
from optgraph.language.decorator import rule
from optgraph.language.features import matmul
from optgraph.language.linear_algebra import eigh, identity_like, qr, sort_columns, when
from optgraph.language.steps import (
    cautious,
    cautious_decay,
    debiased,
    decoupled_decay,
    factored_moments,
    factored_scale,
    finite_part,
    if_finite,
    moving_average,
    moving_square,
    orthogonalize,
    rms,
    scale_by_adam,
    with_l2_decay,
)
from optgraph.language.sums import length, mean, norm, overall, total
from optgraph.language.symbolic import (
    clamp,
    equal,
    exp,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sqrt,
    tanh,
    where,
)
from optgraph.language.tracing import trace

__all__ = [
    "cautious",
    "cautious_decay",
    "clamp",
    "debiased",
    "decoupled_decay",
    "eigh",
    "equal",
    "exp",
    "factored_moments",
    "factored_scale",
    "finite_part",
    "fixed",
    "identity_like",
    "if_finite",
    "length",
    "log",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "moving_average",
    "moving_square",
    "norm",
    "number",
    "orthogonalize",
    "overall",
    "qr",
    "rms",
    "rule",
    "scale_by_adam",
    "sigmoid",
    "sign",
    "sort_columns",
    "sqrt",
    "state",
    "tanh",
    "total",
    "trace",
    "when",
    "where",
    "with_l2_decay",
]
