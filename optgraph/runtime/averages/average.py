"""Read and set the average of a run's weights, wherever its tensors live."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.signals import uninterrupted
from optgraph.format.contract import Role, tensor_name, updates_of
from optgraph.runtime.arrays.store import Store, TensorT
from optgraph.runtime.arrays.views import float_views, is_integer, mark_written


def assign(targets: Mapping[str, Array], sources: Mapping[str, Array]) -> None:
    """Copy each source into the target of its name, rounding to nearest if that is narrower."""
    with uninterrupted(), np.errstate(over="ignore"):
        for name, target in targets.items():
            target[...] = sources[name]


@dataclass(frozen=True)
class Average(Generic[TensorT]):
    """One EMA in a store. Tensors go by the model's names.

    Until its first update the average reads as the weights. The caller holds the run's lock.
    """

    store: Store[TensorT]
    slot: str
    # The rest of the model, which has no average: frozen tensors and running states.
    unaveraged: Mapping[str, TensorT]

    def values(self) -> dict[str, TensorT]:
        """The live tensors that hold the average now."""
        tensors, has_average = self.store.tensors, self.store.has_average(self.slot)
        values = {}
        for parameter in self.store.spec.parameters:
            slot = tensor_name(self.slot, parameter.name)
            # A parameter that has just joined has no slot yet.
            is_averaged = has_average and slot in tensors
            values[parameter.name] = tensors[slot if is_averaged else Role.PARAM.of(parameter.name)]
        return values

    def model(self) -> dict[str, TensorT]:
        """The whole model, with the average in the place of the weights."""
        return self.values() | dict(self.unaveraged)

    def copy_to(self, params: Mapping[str, object]) -> None:
        """Write the averaged model into a user's arrays."""
        targets, sources = self._paired_views(params, writable=True)
        assign(targets, sources)
        mark_written(params.values())

    def copy_from(self, params: Mapping[str, object]) -> None:
        """Set the average from a user's arrays. It counts as the first update if there was none."""
        store, spec = self.store, self.store.spec
        given, _ = self._paired_views(params, writable=False)
        sources = {spec.ties.get(name, name): view for name, view in given.items()}
        slots = {p.name: store.view(tensor_name(self.slot, p.name)) for p in spec.parameters}
        updates = store.view(updates_of(self.slot))
        with uninterrupted():
            assign(slots, sources)
            updates[...] = max(1, int(updates))

    def _paired_views(
        self, params: Mapping[str, object], writable: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Checked views of a user's arrays, and views of ours under the same names."""
        spec = self.store.spec
        model = spec.with_ties(self.model())
        # The manifest knows of these, but has no values for them.
        passed_over = {*(x.name for x in (*spec.frozen, *spec.running)), *spec.excluded} - {*model}
        given = {
            name: value
            for name, value in params.items()
            if spec.ties.get(name, name) not in passed_over and not is_integer(value)
        }
        ours = {n: self.store.library.view(model[n], repr(n)) for n in given if n in model}
        covered = {spec.ties.get(name, name) for name in given}
        required = [p.name for p in spec.parameters if p.name not in covered]
        return float_views(given, ours, required, writable), ours
