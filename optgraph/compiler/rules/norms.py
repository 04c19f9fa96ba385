"""The sums behind `report.norms`, which join a tensor's update and so cost no pass of their own."""

from optgraph.language.symbolic import Symbol, as_vector, equal, total, where


def squared_norms(
    *, active: Symbol, old: Symbol, new: Symbol, grad: Symbol | None = None
) -> dict[str, Symbol]:
    """The sums of the squares of a weight's change, of its new value, and of `grad` if given.

    Each is a vector of one in float64, which is 0 unless the tensor is `active`.
    """
    new = new.astype(old.dtype)
    # An element that stays infinite, as a mask's does, has not changed.
    tensors = {"update": where(equal(new, old), 0, new - old), "param": new}
    if grad is not None:
        tensors["grad"] = grad
    wide = {key: x.astype("float64") for key, x in tensors.items()}
    return {key: as_vector(total(where(active, x * x, 0))) for key, x in wide.items()}
