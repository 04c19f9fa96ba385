"""DeepSpeed's wrappers, which put float32 copies in the place of an optimizer's parameters.

ZeRO 1 and 2 give each group one flat partition, and call `step` once for each group, with
`param_groups` cut down to that one. Those calls are the parts of one step.
"""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.compiler import optimizers
from optgraph.format.spec import Spec

_BY_GROUP, _STAGE_3 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"


class Wrapper:
    """Finds the one around an optimizer, which nothing leads to."""

    def __init__(self) -> None:
        self._found: Callable[[], Any] = lambda: None
        self._first: int | None = None

    def of(self, optimizer: Any) -> Any:
        first = next((id(p) for group in optimizer.param_groups for p in group["params"]), 0)
        is_replaced, self._first = self._first not in (None, first), first
        module = sys.modules.get("deepspeed.runtime.base_optimizer")
        if is_replaced and module and self._found() is None:
            for x in gc.get_objects():
                is_wrapper = issubclass(type(x), module.DeepSpeedOptimizer)
                if is_wrapper and vars(x).get("optimizer") is optimizer:
                    self._found = weakref.ref(x)
        return self._found()


def steps_by_group(wrapper: Any) -> bool:
    return wrapper is not None and _is(wrapper, _BY_GROUP)


def refuse_wrong(wrapper: Any, spec: Spec | None) -> None:
    """Whatever would take a rank's flat partition for a tensor, or for the whole model."""
    if _is(wrapper, _STAGE_3):
        raise OptgraphError("DeepSpeed ZeRO 3 is not supported; use stage 1 or 2, or fully_shard")
    if spec is None or not hasattr(wrapper, "update_lp_params"):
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


@contextlib.contextmanager
def model_following(wrapper: Any, block: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Gathers the model from the copies, once `block` has changed them and again after it."""
    if wrapper is not None and not hasattr(wrapper, "update_lp_params"):
        raise OptgraphError(
            "DeepSpeed steps float32 copies of this model, and only with ZeRO 1 or 2 can the "
            "model be given their average"
        )
    gather = wrapper.update_lp_params if wrapper is not None else lambda: None
    with contextlib.ExitStack() as afterwards, block:
        afterwards.callback(gather)
        gather()
        yield


def _is(wrapper: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(wrapper).__mro__)
