"""Rules as a user writes them, with their equations in NumPy and a manifest that has them all."""

import numpy as np

from optgraph import custom


@custom.rule
def signum(
    param, grad, m=custom.state(holds="mean"), lr=1e-4, beta=0.9, weight_decay=0.0, nesterov=False
):
    m = beta * m + (1 - beta) * grad
    direction = custom.sign(beta * m + (1 - beta) * grad if nesterov else m)
    return {"param": param - lr * (direction + weight_decay * param), "m": m}


@custom.rule(matrix="wide")
def row_normed(
    param,
    grad,
    squares=custom.state(("rows", 1), start=0.5),
    lr=0.01,
    beta=custom.number(0.8, at_least=0, below=1),
    passes=custom.fixed(1),
):
    squares = custom.moving_average(squares, custom.mean(grad * grad, axis=1), beta)
    x = grad / custom.sqrt(squares)
    x = x / custom.norm(x)
    for _ in range(passes):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return {"param": param - lr * custom.length(param, 0) * x, "squares": squares}


@custom.rule
def anchored(
    param,
    grad,
    ema=custom.state(start="param"),
    count=custom.state(shape=(), start=2),
    pace=custom.state(shape=(), start=3, overall=True),
    lr=0.1,
    weights=(0.25, 0.5),
):
    """It has states of every kind, two of them with names that the step has too."""
    pace = pace + custom.overall(custom.total(grad * grad))
    return {
        "param": param - lr / custom.sqrt(pace) * grad - weights[0] / count * (param - ema),
        "ema": custom.moving_average(ema, param, weights[1]),
        "count": count + 1,
        "pace": pace,
    }


SHAPES = {"sign": [33], "wide": [3, 5], "tall": [6, 2, 2], "a": [7], "b": [2, 3], "adam": [5]}
MANIFEST = {
    "parameters": SHAPES,
    "optimizer": {"kind": signum, "lr": 0.01, "beta": 0.5, "nesterov": True},
    "groups": [
        {"name": "rows", "match": ["wide", "tall"], "kind": row_normed, "passes": 2},
        {"name": "anchored", "match": ["a", "b"], "kind": anchored, "weights": [0.5, 0.75]},
        {"name": "adam", "match": "adam", "kind": "adamw"},
    ],
}


def expected(params, all_grads):
    """The parameters of `MANIFEST`'s own rules after these steps, in float64."""
    p = {name: x.astype(np.float64) for name, x in params.items() if name != "adam"}
    m, squares, pace = 0, {"wide": 0.5, "tall": 0.5}, 3
    anchors = {name: p[name] for name in "ab"}
    for count, given in enumerate(all_grads, 2):
        grads = {name: x.astype(np.float64) for name, x in given.items()}
        m = (m + grads["sign"]) / 2
        p["sign"] = p["sign"] - 0.01 * np.sign(m + grads["sign"])
        for name in squares:
            g = grads[name].reshape(len(p[name]), -1)
            g = g.T if name == "tall" else g
            squares[name] = 0.8 * squares[name] + 0.2 * np.mean(g * g, axis=1, keepdims=True)
            x = g / np.sqrt(squares[name])
            x = x / np.linalg.norm(x)
            for _ in range(2):
                x = 1.5 * x - 0.5 * x @ x.T @ x
            change = 0.01 * len(x) * (x.T if name == "tall" else x)
            p[name] = p[name] - change.reshape(p[name].shape)
        pace += sum(np.sum(grads[name] ** 2) for name in anchors)
        for name, anchor in anchors.items():
            anchors[name] = 0.75 * anchor + 0.25 * p[name]
            p[name] = p[name] - 0.1 / np.sqrt(pace) * grads[name] - 0.5 / count * (p[name] - anchor)
    return p
