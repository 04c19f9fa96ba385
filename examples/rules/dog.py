"""DoG (Ivgi, Hinder and Carmon, 2023): SGD whose rate is the distance so far over the gradients."""

from optgraph import custom


@custom.rule
def dog(
    param,
    grad,
    start=custom.state(start="param"),
    distance=custom.state(shape=(), overall=True),
    squares=custom.state(shape=(), overall=True),
    lr=1.0,
    least=0.1,
):
    moved = custom.sqrt(custom.overall(custom.total((param - start) ** 2)))
    distance = custom.maximum(custom.maximum(distance, moved), least)
    squares = squares + custom.overall(custom.total(grad * grad))
    param = param - lr * distance / custom.sqrt(squares + 1e-30) * grad
    return {"param": param, "start": start, "distance": distance, "squares": squares}
