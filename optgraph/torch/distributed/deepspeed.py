"""DeepSpeed's wrappers, which put float32 copies in the place of an optimizer's parameters.

ZeRO 1 and 2 give each group one flat partition, and call `step` once for each group, with
`param_groups` cut down to that one. Those calls are the parts of one step.
"""

import contextlib
import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.compiler import optimizers
from optgraph.format.spec import Spec
from optgraph.torch import versions as _versions

_BY_GROUP, _STAGE_3 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
_BASE = "deepspeed.runtime.base_optimizer"


class WrapperSearch:
    """Nothing leads from an optimizer to its wrapper. It is sought when the parameters change."""

    def __init__(self, groups: Sequence[dict[str, Any]] = ()) -> None:
        self._found: Callable[[], Any] = lambda: None
        self._own = self._last_scanned = _first_id(groups)

    def find(self, optimizer: Any) -> Any:
        if "deepspeed" in sys.modules and self._found() is None:
            first = _first_id(optimizer.param_groups)
            if self._own and first != self._own:
                _versions.require("deepspeed")
                # The collector does not list what gc.freeze() has hidden.
                others = gc.get_objects() if first != self._last_scanned else ()
                self._last_scanned, kind = first, sys.modules[_BASE].DeepSpeedOptimizer
                for x in itertools.chain(_callers_values(), others):
                    if issubclass(type(x), kind) and vars(x).get("optimizer") is optimizer:
                        self._found = weakref.ref(x)
        return self._found()


def steps_by_group(wrapper: Any) -> bool:
    return wrapper is not None and _is(wrapper, _BY_GROUP)


def all_groups(wrapper: Any, shown: dict[str, Any]) -> list[dict[str, Any]]:
    """Only the call that cut them down still has their list."""
    for x in _callers_values():
        if type(x) is list and len(x) == len(wrapper.bit16_groups) and id(shown) in map(id, x):
            return x
    raise OptgraphError("this version of DeepSpeed steps its groups in a way that is not supported")


def refuse_wrong(wrapper: Any, spec: Spec) -> None:
    """Whatever would take a rank's flat partition for a tensor, or for the whole model."""
    if _is(wrapper, _STAGE_3):
        raise OptgraphError("DeepSpeed ZeRO 3 is not supported; use stage 1 or 2, or fully_shard")
    if not _has_partitions(wrapper):
        return
    if spec.computes_norm:
        raise OptgraphError(
            "under DeepSpeed ZeRO the optimizer sees one partition at a time, so max_grad_norm and "
            "skip_nonfinite cannot be right; set gradient_clipping in DeepSpeed's configuration, "
            "and bf16.check_grad_overflow with bfloat16"
        )
    for record in optimizers.in_use(spec):
        if record.sums_tensors:
            raise OptgraphError(
                f"{record.kind} needs whole tensors, and DeepSpeed ZeRO gives it flat partitions; "
                "use a rule that takes each element alone, such as AdamW or Lion, or fully_shard"
            )


def gatherer(wrapper: Any) -> Callable[[], None]:
    """What gives the model the values of the optimizer's tensors, on all ranks together."""
    if wrapper is not None and not _has_partitions(wrapper):
        raise OptgraphError(
            "DeepSpeed steps float32 copies of this model, and only with ZeRO 1 or 2 can the "
            "model be given their average"
        )
    return (lambda: None) if wrapper is None else wrapper.update_lp_params


@contextlib.contextmanager
def model_following(wrapper: Any, block: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Gathers the model once `block` has been entered, and again after it."""
    gather = gatherer(wrapper)
    with contextlib.ExitStack() as afterwards, block:
        afterwards.callback(gather)
        gather()
        yield


def _has_partitions(wrapper: Any) -> bool:
    return hasattr(wrapper, "update_lp_params")


def _is(wrapper: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(wrapper).__mro__)


def _first_id(groups: Sequence[dict[str, Any]]) -> int:
    return next((id(p) for group in groups for p in group["params"]), 0)


def _callers_values() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("deepspeed."):
            yield from list(frame.f_locals.values())
