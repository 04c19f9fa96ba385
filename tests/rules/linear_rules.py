"""Users' rules with states of every shape. Their decompositions have only one right result."""

from optgraph import custom

ROWS, COLUMNS = ("rows", "rows"), ("columns", "columns")


@custom.rule(matrix="wide")
def assorted(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    basis=custom.state(ROWS, start="identity"),
    turned=custom.state(("columns", "rows")),
    size=custom.state((1, 1), start=1),
    lr=0.1,
    every=2,
    spike=6.0,
    decomposes=True,
):
    """One `when` goes by the step, and the other by the gradient's values."""
    m = custom.moving_average(m, grad, 0.9)
    size = custom.moving_average(size, custom.norm(grad, axis=(0, 1)), 0.5)
    turned = custom.moving_average(turned, grad.T, 0.5)

    def refreshed():
        nearby = basis + 0.1 * (grad @ grad.T) / (size * size + 1)
        return custom.qr(nearby) if decomposes else nearby

    basis = custom.when(step % every == 0, refreshed, basis)
    direction = custom.when(custom.norm(grad) > spike, lambda: basis @ grad, grad)
    change = lr * (m + direction + turned.T)
    return {"param": param - change, "m": m, "basis": basis, "turned": turned, "size": size}
