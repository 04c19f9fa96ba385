"""A user's own rule. Its manifest names its slots and numbers, and its graph is its equations."""

from collections.abc import Iterator
from typing import Any

from optgraph.compiler.optimizers.record import LR, Optimizer
from optgraph.format.spec import Rule


def custom(rule: Rule, **given: Any) -> Any:
    from optgraph.compiler.rules.custom import retrace  # needs ONNX

    return retrace(rule, **given)


def _reference(*given: Any) -> Any:
    from optgraph.compiler.rules.custom_reference import run_custom  # needs ONNX

    return run_custom(*given)


class Custom(Optimizer):
    kind = formula = "custom"
    update, reference = staticmethod(custom), staticmethod(_reference)
    settings = {"lr": LR}
    may_jump = sums_tensors = True

    def variants(self) -> Iterator[Any]:
        return iter(())

    def to_torch(self, rule: Rule) -> dict[str, Any]:
        return {"maximize": False}
