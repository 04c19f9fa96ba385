"""The mathematics of a step, each part written once, for one tensor.

An update rule takes its switches, the parameter `p`, the gradient `g`, the step number `t`, and
its slots and hyperparameters by name. It returns the next `p` and the next value of each slot.
"""

from collections.abc import Callable

from optgraph.compiler.ir.symbolic import Symbol
from optgraph.compiler.optimizers.adam import adam
from optgraph.compiler.optimizers.sgd import sgd
from optgraph.compiler.rules.custom import custom

UPDATE_RULES: dict[str, Callable[..., dict[str, Symbol]]] = {
    "adam": adam,
    "sgd": sgd,
    "custom": custom,
}
