"""RMSprop whose second moment is the product of one value for each row and one for each column."""

from optgraph import custom


@custom.rule(matrix=True)
def factored(
    param,
    grad,
    step,
    rows=custom.state(shape=("rows", 1)),
    columns=custom.state(shape=(1, "columns")),
    lr=0.01,
    beta=0.99,
):
    square = grad * grad + 1e-30
    rows = custom.moving_average(rows, custom.mean(square, axis=1), beta)
    columns = custom.moving_average(columns, custom.mean(square, axis=0), beta)
    v = rows / custom.mean(rows) * custom.debiased(columns, beta, step)
    return {"param": param - lr * grad / custom.sqrt(v), "rows": rows, "columns": columns}
