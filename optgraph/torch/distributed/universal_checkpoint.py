"""Resumes from DeepSpeed's universal checkpoints, which it loads without `load_state_dict`.

It writes Adam's two moments and the step into `optimizer.state`, and the saved keys into the live
groups. `ds_to_universal` has dropped all other state, such as an average.
"""

from collections.abc import Sequence
from typing import Any

from optgraph.base.errors import OptgraphError, listing
from optgraph.format.contract import SHARED, Count, updates_of
from optgraph.torch.groups.description import Description
from optgraph.torch.state.keys import keys_of

_SAVED_KEYS = {"exp_avg", "exp_avg_sq"}


def take_up(
    description: Description, groups: Sequence[dict[str, Any]], shared: dict[str, Any]
) -> None:
    """Goes on from a universal checkpoint that has just been loaded, or refuses an incomplete one.

    Args:
        description: The step as it is now.
        groups: The optimizer's groups. After such a load, one holds the saved counters.
        shared: The optimizer's own counters, which are set from the saved ones.
    """
    loaded_group = next((group for group in groups if group.get(SHARED)), None)
    if loaded_group is None:
        return
    saved = loaded_group[SHARED]
    lost = _state_keys(description) - _SAVED_KEYS
    # An average that the saved run did not have is not lost.
    averages = {ema.slot for ema in description.spec.emas}
    lost -= {slot for slot in averages if not saved.get(updates_of(slot))}
    if lost and saved.get(Count.APPLIED):
        if lost <= averages:
            remedy = "make the optimizer without ema_decay"
        else:
            remedy = "start the optimizer afresh with load_optimizer_states=False"
        raise OptgraphError(
            f"a universal checkpoint has only Adam's moments, so {listing(sorted(lost))} cannot go "
            "on; resume from the checkpoint that was converted, on as many ranks as saved it, or "
            + remedy
        )
    for slot in averages:
        shared.pop(updates_of(slot), None)
    shared[Count.APPLIED] = int(saved.get(Count.APPLIED, 0))
    loaded_group[SHARED] = None


def _state_keys(description: Description) -> set[str]:
    """Returns the keys of `optimizer.state[parameter]` that the step needs, other than `step`."""
    spec = description.spec
    keys: set[str] = set()
    for parameter in description.trained:
        keys.update(keys_of(spec, parameter, description.tensors[parameter.name]).values())
        if rule := spec.groups[parameter.group].rule:
            keys.update(rule.scalars)
    return keys
