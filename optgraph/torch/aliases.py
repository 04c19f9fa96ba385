"""Names for the types of an optimizer's arguments, and of the containers that hold its contents.

The containers' values are `Any`, since programs keep whatever they like in them.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch

if TYPE_CHECKING or torch.distributed.is_available():
    from torch.distributed import ProcessGroup
else:
    ProcessGroup = object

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

# The arguments that every class has.
SkipNonfinite: TypeAlias = bool | Literal["tensor"] | None
NormGroup: TypeAlias = ProcessGroup | None
Precision: TypeAlias = Mapping[str, object] | None
Clip: TypeAlias = str | Mapping[str, object] | None
SkipSpikes: TypeAlias = bool | Mapping[str, object] | None
Averages: TypeAlias = Mapping[str, object] | Sequence[Mapping[str, object]] | None
