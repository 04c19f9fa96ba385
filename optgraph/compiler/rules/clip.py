"""Loss scaling and gradient clipping.

g = g / grad_scale
g = g min(1, limit / (N + eps))         by the norm N, of all gradients or of this one
g = clamp(g, -limit, limit)             by value
"""

from optgraph.language.symbolic import Symbol, as_vector, clamp, total


def sum_of_squares(*, x: Symbol) -> dict[str, Symbol]:
    """The sum of the squares of `x`, as a vector of one.

    It is taken in float64, where no float32 square overflows, so it is finite exactly if `x` is.
    """
    x = x.astype("float64")
    return {"sum": as_vector(total(x * x))}


def norm_factor(norm: Symbol, limit: Symbol, eps: Symbol) -> Symbol:
    """The factor that brings a gradient of this norm within the limit."""
    return clamp(limit / (norm + eps), high=1)


def scale_gradient(
    dtype: str, *, grad: Symbol, factor: Symbol, limit: Symbol | None = None
) -> dict[str, Symbol]:
    """The gradient in `dtype`, times the factor, and then clipped by value if there is a limit."""
    g = factor * grad.astype(dtype)
    return {"g": g if limit is None else clamp(g, -limit, limit)}
