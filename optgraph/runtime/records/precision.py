"""A record, seen in the precision of another manifest."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, slot_of, split_name, tensor_name
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.records.record import Record, read_arrays

_WEIGHTS = ("param", "running")


class ConvertedRecord:
    """Values are rounded to nearest, and masters are made or dropped. One tensor at a time."""

    def __init__(self, record: Record, spec: Spec) -> None:
        self._record, self.label = record, record.label
        changes = (x for x in record.info.changes if x.key != "seed" or "seed" in spec.hyper)
        slots = {slot_of(name) for name in record.tensors}
        # With no weights to make masters of, the next step makes them of the bound ones.
        omits = (*record.info.omits, *["master"] * slots.isdisjoint({"param", "master"}))
        self.info = replace(record.info, changes=tuple(changes), omits=omits)
        wanted = {tensor.name: tensor.dtype for tensor in contract.state_tensors(spec)}
        for p in spec.parameters:
            wanted[Role.GRAD.of(p.name)] = dtypes.arithmetic_type(p.grad_dtype or p.dtype)
        wanted |= {Role.STAT.of(r.name): r.dtype for r in spec.running}

        self.tensors: dict[str, Tensor] = {}
        for name, stored in record.tensors.items():
            (slot, owner), dtype = split_name(name), wanted.get(name, stored.dtype)
            if slot != "master" or name in wanted or not self._weight(owner, wanted):
                is_float = stored.dtype in dtypes.FLOATS
                self.tensors[name] = Tensor(name, stored.shape, dtype if is_float else stored.dtype)
            if slot in _WEIGHTS and (master := tensor_name("master", owner)) in wanted:
                self.tensors[master] = Tensor(master, stored.shape, wanted[master])

    def verify(self) -> None:
        self._record.verify()
        for name, tensor in self.tensors.items():
            stored = self._record.tensors.get(name, tensor)
            if stored.dtype != tensor.dtype and tensor.dtype != dtypes.arithmetic_type(
                stored.dtype
            ):
                self._converted(name)

    def read_into(self, targets: Mapping[str, Array]) -> None:
        for name, target in targets.items():
            target[...] = self._converted(name)

    def _converted(self, name: str) -> Array:
        value, dtype = self._value(name), self.tensors[name].dtype
        with np.errstate(over="ignore", invalid="ignore"):
            result = value.astype(dtypes.NUMPY[dtype], copy=False)
            if result is not value and (np.isinf(result) & np.isfinite(value)).any():
                raise OptgraphError(f"{self.label}: {name!r} has values too large for {dtype}")
        return result

    def _value(self, name: str) -> Array:
        """A weight's is its master's, unless it was edited after that was rounded."""
        (slot, owner), stored = split_name(name), self._record.tensors
        weight = self._weight(owner, stored) if slot in (*_WEIGHTS, "master") else None
        master = tensor_name("master", owner)
        if weight is None or master not in stored or stored[master].shape != stored[weight].shape:
            return read_arrays(self._record, [weight or name])[weight or name]
        rounded, exact = read_arrays(self._record, [weight, master]).values()
        with np.errstate(over="ignore"):
            return np.where(
                exact.astype(rounded.dtype) == rounded, exact, rounded.astype(exact.dtype)
            )

    @staticmethod
    def _weight(owner: str, among: Mapping[str, object]) -> str | None:
        return next((x for kind in _WEIGHTS if (x := tensor_name(kind, owner)) in among), None)
