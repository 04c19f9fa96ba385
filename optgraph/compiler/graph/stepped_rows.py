"""Where a step writes a tensor's values: everywhere, or in the rows that its gradient names."""

from collections.abc import Mapping

from optgraph import optimizers
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.rules.sparse import named_rows, start_other_rows
from optgraph.format import contract
from optgraph.format.contract import CUSTOM_SLOT, Role, tensor_name
from optgraph.format.spec import Parameter, Rule
from optgraph.language.symbolic import Symbol


class SteppedRows:
    """The masks of one tensor's write-back. For a dense tensor each is just its scalar `active`."""

    def __init__(
        self,
        builder: Builder,
        inputs: Mapping[str, Symbol],
        parameter: Parameter,
        rule: Rule,
        active: Symbol,
        t: Symbol,
    ) -> None:
        self._builder, self._active, self._t = builder, active, t
        self._definition = optimizers.of_rule(rule)
        self._named = self._named_blocks = None
        if parameter.is_sparse and not self._definition.steps_all_rows(rule):
            self._named = inputs[Role.NAMED.of(parameter.name)]
            self._named_blocks = inputs.get(tensor_name(contract.NAMED_BLOCKS, parameter.name))

    def written(self, slot: str) -> Symbol:
        """Whether the step writes a slot, or with "param" the weight."""
        return self._active if self._named is None else self._mask(slot, self._named)

    def written_blocks(self, slot: str) -> Symbol | None:
        """The same for the slot's scales, if that differs between them."""
        return None if self._named_blocks is None else self._mask(slot, self._named_blocks)

    def with_starts(
        self, slot: str, new: Symbol, old: Symbol, p: Symbol, hyper: Mapping[str, Symbol]
    ) -> Symbol:
        """The rule's result for a slot, with the slot's start in the rows that are not named."""
        if self._named is None or not self._has_start(slot):
            return new
        key, start = self._least_start(slot), self._definition.slot(slot).start
        given = {"named": self._named, "new": new, "old": old, "p": p}
        least = hyper[key] if key else None
        return self._builder.call(start_other_rows, start, least=least, **given)["moment"]

    def _mask(self, slot: str, named: Symbol) -> Symbol:
        t = self._t if self._has_start(slot) else None
        return self._builder.call(named_rows, active=self._active, named=named, t=t)["written"]

    def _has_start(self, slot: str) -> bool:
        return self._definition.slot(slot).start != 0 or self._least_start(slot) is not None

    def _least_start(self, slot: str) -> str | None:
        return self._definition.starts_at_least.get(slot.removeprefix(CUSTOM_SLOT))
