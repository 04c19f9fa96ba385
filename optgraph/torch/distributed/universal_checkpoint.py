"""DeepSpeed's universal checkpoints, which it loads without `load_state_dict`.

It writes Adam's two moments and the step into `optimizer.state`, and the saved keys into the live
groups. `ds_to_universal` has dropped all other state, such as an average.
"""

from collections.abc import Sequence
from typing import Any

from optgraph.base.errors import OptgraphError, listing
from optgraph.format.contract import SHARED, Count
from optgraph.torch.groups.description import Description
from optgraph.torch.state.keys import keys_of

_KEPT = {"exp_avg", "exp_avg_sq"}


def take_up(
    description: Description, groups: Sequence[dict[str, Any]], shared: dict[str, Any]
) -> None:
    """If one has just been loaded, go on with its counter, or refuse it if it lacks any state."""
    holder = next((group for group in groups if group.get(SHARED)), None)
    if holder is None:
        return
    saved, spec, keys = holder[SHARED], description.spec, set[str]()
    for parameter in description.trained:
        keys.update(keys_of(spec, parameter, description.tensors[parameter.name]).values())
        keys.update(rule.scalars if (rule := spec.groups[parameter.group].rule) else ())
    lost = keys - _KEPT - (set() if saved.get(Count.EMA) else {"ema"})
    if lost and saved.get(Count.APPLIED):
        remedy = "make the optimizer without ema_decay" if lost == {"ema"} else ""
        raise OptgraphError(
            f"a universal checkpoint has only Adam's moments, so {listing(sorted(lost))} cannot go "
            "on; resume from the checkpoint that was converted, on as many ranks as saved it, or "
            + (remedy or "start the optimizer afresh with load_optimizer_states=False")
        )
    shared.pop(Count.EMA, None)
    shared[Count.APPLIED] = int(saved.get(Count.APPLIED, 0))
    holder[SHARED] = None
