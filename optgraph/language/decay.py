"""The terms of a rule that read a weight, which may be infinite, as a mask in a trained bias is.

Written as p - k p, a decay would make inf - inf of such a weight, and with k = 0 also 0 inf.
"""

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.language.symbolic import Symbol, equal, is_finite, where


def if_finite(p: Symbol, term: Symbol) -> Symbol:
    """The term where the weight is finite, and 0 elsewhere."""
    return where(is_finite(p), term, 0)


def finite_part(p: Symbol) -> Symbol:
    """The weight, with 0 for an infinite one. Decaying this leaves infinity as p (1 - k) does."""
    return if_finite(p, p)


def with_l2_decay(g: Symbol, p: Symbol, weight_decay: Symbol) -> Symbol:
    """g + wd p. As in PyTorch, a decay of 0 does not read p."""
    return where(equal(weight_decay, 0), g, g + weight_decay * p)


def array_finite_part(p: Array) -> Array:
    """`finite_part`, for the references."""
    return np.where(np.isfinite(p), p, 0)


def array_with_l2_decay(g: Array, p: Array, weight_decay: float) -> Array:
    """`with_l2_decay`, for the references."""
    return g + weight_decay * p if weight_decay else g
