"""What the optimizers' float64 references share. It has no code in common with the rules."""

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Rule


def finite_part(p: Array) -> Array:
    """The weights, with 0 for an infinite one."""
    return np.where(np.isfinite(p), p, 0)


def with_l2_decay(g: Array, p: Array, weight_decay: float) -> Array:
    """g + wd p. As in PyTorch, a decay of 0 does not read p."""
    return g + weight_decay * p if weight_decay else g


def decay_mask(rule: Rule, p: Array, direction: Array) -> Array | bool:
    """Where a decoupled decay acts. A cautious one needs a weight and an update of one sign."""
    return (p >= 0) == (direction >= 0) if rule.switches.get("cautious") else True
