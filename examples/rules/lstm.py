"""A small LSTM for each coordinate, in the manner of Andrychowicz et al. (2016).

It shows how a learned optimizer is written. Its weights are seeded noise, not trained, so it only
rescales a step along the momentum. It uses `custom.trace`, since `h` and `c` are memory buffers:
states that hold several tensors each.
"""

import numpy as np

from optgraph.custom import matmul, sigmoid, tanh, trace

WIDTH = 4
_rng = np.random.default_rng(0)
# The gates i, f, g and o, from the gradient, the momentum, the loss and the last output.
GATES = _rng.normal(0, 0.5, (4 * WIDTH, 3 + WIDTH))
BIASES = _rng.normal(0, 0.5, 4 * WIDTH)
READOUT = _rng.normal(0, 0.5, (1, WIDTH))
STATES = {"hidden_states": ["m"], "memory_buffers": {"h": WIDTH, "c": WIDTH}}


def lstm(param, grad, m, h, c, lr, loss, beta):
    m = beta * m + (1 - beta) * grad
    gates = [x + bias for x, bias in zip(matmul(GATES, [grad, m, loss, *h]), BIASES, strict=True)]
    i, f, g, o = (gates[first : first + WIDTH] for first in range(0, 4 * WIDTH, WIDTH))
    c = [sigmoid(f[k]) * c[k] + sigmoid(i[k]) * tanh(g[k]) for k in range(WIDTH)]
    h = [sigmoid(o[k]) * tanh(c[k]) for k in range(WIDTH)]
    (gain,) = matmul(READOUT, h)
    return {"param": param - lr * (1 + gain) * m, "m": m, "h": h, "c": c}


# A manifest's `optimizer`.
OPTIMIZER = {
    "kind": "custom",
    "graph": trace(lstm, **STATES),
    "lr": 0.1,
    "hyperparameters": {"beta": 0.9},
    **STATES,
}
