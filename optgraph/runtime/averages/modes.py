"""`train()` and `eval()`, for rules that train at one point and are evaluated at another.

Schedule-free AdamW is such a rule. To change the mode, each weight moves some share of the way
towards one of its states. The rule's `Modes` say which state, and how far.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.contract import Role, tensor_name
from optgraph.format.spec import Parameter
from optgraph.runtime.arrays.recoding import StoredValue, elements_of, types_of
from optgraph.runtime.arrays.store import Store, TensorT

IN_EVAL_MODE = "cannot step in eval() mode, where the weights are the average; call train() first"


@dataclass(frozen=True)
class WeightMove:
    """One weight's change of mode. Everything has been checked, so `apply` cannot be refused."""

    weight: StoredValue
    # The weight's own array, and then its master's parts.
    arrays: list[Array]
    towards: Array
    share: float

    def apply(self) -> None:
        weights = self.weight.decoded([elements_of(array) for array in self.arrays])
        goals = elements_of(self.towards)

        def moved(start: int, stop: int) -> Array:
            old = weights(start, stop).astype(np.float64)
            # An infinite weight stays as it is.
            is_movable = ~np.isinf(old)
            distance = np.subtract(
                goals(start, stop), old, out=np.zeros_like(old), where=is_movable
            )
            new: Array = old + self.share * distance
            return new

        self.weight.encode_into(self.arrays, moved)


def plan_moves(
    store: Store[TensorT],
    stepped: Iterable[Parameter],
    numbers_by_group: Mapping[int, Mapping[str, float]],
    is_training: bool,
) -> list[WeightMove]:
    """What brings parameters that have stepped from the other mode into this one.

    `numbers_by_group` has the present hyperparameters of the groups that are to change, by their
    indices in the spec. The parameters of other groups stay as they are.
    """
    moves = []
    for parameter in stepped:
        if parameter.group not in numbers_by_group:
            continue
        modes = store.spec.groups[parameter.group].traits.modes
        assert modes
        share = modes.share(numbers_by_group[parameter.group], is_training)
        name = Role.PARAM.of(parameter.name)
        own = store.view(name)
        # With the array's own shape, which for a sharded weight is that of this rank's part.
        weight = StoredValue.planned(name, own.shape, types_of(parameter))
        arrays = [store.view(part) for part in weight.names]
        towards = store.view(tensor_name(modes.towards, parameter.name))
        moves.append(WeightMove(weight, arrays, towards, share))
    return moves
