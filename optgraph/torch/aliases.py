"""Names for the plain containers in which torch keeps an optimizer's contents.

Their values are `Any`, since programs keep whatever they like in them.
"""

from collections.abc import MutableMapping
from typing import Any, TypeAlias

from optgraph.language.definition import Optimizer

# One entry of `optimizer.param_groups`.
ParamGroup: TypeAlias = dict[str, Any]
# One parameter's entry of `optimizer.state`.
State: TypeAlias = dict[str, Any]
# All of `optimizer.state`. Its keys are parameters, and words that a program has added.
States: TypeAlias = MutableMapping[Any, State]
# The state that belongs to no parameter, such as the count of steps, by its names in the graph.
SharedState: TypeAlias = dict[str, Any]
# What `optimizer.state_dict()` gives.
StateDict: TypeAlias = dict[str, Any]

# The definition of an update rule, such as AdamW's. Here `Optimizer` would mean torch's class.
Algorithm: TypeAlias = Optimizer
