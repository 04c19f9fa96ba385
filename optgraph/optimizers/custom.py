"""A user's own rule. Its manifest names its slots and numbers, and its graph is its equations."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from optgraph.base.dtypes import Array
from optgraph.format.matrices import Matrices
from optgraph.format.spec import Rule
from optgraph.language.definition import LR, Guards, Optimizer, Slot
from optgraph.language.symbolic import Symbol


def custom(rule: Rule, **given: Symbol) -> dict[str, Symbol]:
    from optgraph.language.graphs.flat import retrace  # needs ONNX

    return retrace(rule, **given)


def _reference(
    rule: Rule, p: Array, g: Array, slots: dict[str, Array], numbers: dict[str, float]
) -> Array:
    from optgraph.language.graphs.reference import run_custom  # needs ONNX

    return run_custom(rule, p, g, slots, numbers)


class Custom(Optimizer):
    kind = formula = "custom"
    update, reference = staticmethod(custom), staticmethod(_reference)
    settings = {"lr": LR}
    may_jump = sums_tensors = True

    def variants(self) -> Iterator[tuple[Rule, dict[str, float]]]:
        return iter(())

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        from optgraph.language.graphs.guards import guards_of  # needs ONNX

        found, named = guards_of(rule, tuple(numbers)), super().guards(rule, numbers) or ()
        return None if found is None else tuple(dict.fromkeys((*named, *found)))

    def batch_axes(self, rule: Rule, rank: int) -> int | None:
        return min(int(rule["batch_axes"]), max(rank - 1, 0)) if rule.is_matrix else None

    def slots_for(self, rule: Rule, rank: int) -> dict[str, Slot]:
        view = Matrices(0, rule.row_states, rule.column_states)
        return {
            key: replace(
                self.slot(key), is_weight=key in rule.param_states, extent=view.extent_of(key)
            )
            for key in rule.slots
        }

    def tuples(self, numbers: Collection[str]) -> dict[str, tuple[str, ...]]:
        return {"betas": ("beta1", "beta2")} if {"beta1", "beta2"} <= {*numbers} else {}

    def to_torch(self, rule: Rule) -> dict[str, Any]:
        return {"maximize": False}
