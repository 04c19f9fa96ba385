"""A record, seen in another precision."""

from collections.abc import Mapping
from dataclasses import replace

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import codecs, contract
from optgraph.format.contract import Role, owner_of, slot_of, tensor_name
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.arrays.recoding import Elements, StoredValue, spans
from optgraph.runtime.records.info import Orders
from optgraph.runtime.records.record import Record, StoredRecord
from optgraph.runtime.records.tensor_file import overflowing


def converted(record: StoredRecord, spec: Spec, orders: Orders | None = None) -> Record:
    """The record in the precision of a manifest. Blocks follow `orders`, or the record's own."""
    wanted = {tensor.name: tensor.dtype for tensor in contract.state_tensors(spec)}
    omits = record.info.omits
    if not any(x == "param" or codecs.is_weight_part(x) for x in map(slot_of, record.tensors)):
        # With no weights to make them of, the next step makes them of the bound ones.
        omits += tuple(filter(codecs.is_weight_part, dict.fromkeys(map(slot_of, wanted))))
    for p in spec.parameters:
        for role in (Role.GRAD, Role.VALUES):
            wanted[role.of(p.name)] = dtypes.arithmetic_type(p.grad_dtype or p.dtype)
    wanted |= {Role.STAT.of(r.name): r.dtype for r in spec.running}
    result = _Converted(record, wanted, record.info.orders if orders is None else orders)
    changes = (x for x in record.info.changes if x.key != "seed" or "seed" in spec.hyper)
    result.info = replace(result.info, changes=tuple(changes), omits=omits)
    return result


def migrated(record: StoredRecord, spec: Spec) -> Record:
    """The record with Muon's 8-bit momentum in the linear code, if 0.1 stored it in Adam's."""
    stored = record.tensors
    wanted = {name: tensor.dtype for name, tensor in stored.items()}
    outdated = False
    for name, (codec, names) in codecs.storages(spec).items():
        had = codecs.storage(name, wanted.get(name, "float32"), stored)
        if codec is codecs.LINEAR and had.codec is codecs.EIGHT_BIT:
            wanted[names[1]], outdated = wanted.pop(had.names[1]), True
    return _Converted(record, wanted, record.info.orders) if outdated else record


def unpacked(record: StoredRecord) -> Record:
    """The record with float32 for all that is packed, as other libraries need it."""
    stored = record.tensors
    wanted = {name: tensor.dtype for name, tensor in stored.items()}
    for name in filter(contract.is_tensor, stored):
        codec, names = codecs.storage(name, stored[name].dtype, stored)
        if codec.is_packed:
            wanted = {key: x for key, x in wanted.items() if key not in names[1:]}
            whole = tensor_name("master", owner_of(name)) if slot_of(name) == "param" else name
            wanted[whole] = "float32"
    return _Converted(record, wanted, {})


class _Converted:
    """A record whose values are rounded to nearest, and whose codecs' parts are made or dropped."""

    def __init__(self, record: StoredRecord, wanted: Mapping[str, str], orders: Orders) -> None:
        """`wanted` has each tensor's dtype, and `orders` the layouts that blocks are to follow."""
        self._record, self.label = record, record.label
        self._wanted, self._orders = wanted, orders
        self.tensors: dict[str, Tensor] = {}
        # Each value that changes: as the record has it, and as it is wanted.
        self._changes: list[tuple[StoredValue, StoredValue]] = []
        for name, tensor in record.tensors.items():
            whole = codecs.whole_of(name, wanted)
            if whole and whole in record.tensors and name in self._stored_value(whole).names:
                continue  # This part goes with its value's own tensor.
            if not whole or name in wanted:
                self._add(name, source=name)
            elif codecs.is_copy(slot_of(name)):
                # The record has left out the weight, so its master stands for it.
                self._add(whole, source=name)
                del self.tensors[whole]
            else:
                self.tensors[name] = tensor
        blocked = {owner_of(name) for name in self.tensors if contract.is_scales(name)}
        self.info = replace(record.info, orders={n: x for n, x in orders.items() if n in blocked})

    def verify(self) -> None:
        self._record.verify()
        for old, new in self._changes:
            source, target, values = old.tensors[0], new.tensors[0], self._read(old)
            # Codes have the range of bfloat16.
            dtype = target.dtype if target.dtype in dtypes.FLOATS else "bfloat16"
            narrows = source.dtype in dtypes.FLOATS and dtype != dtypes.arithmetic_type(
                source.dtype
            )
            if narrows and any(overflowing(values(*x), dtype).size for x in spans(source.size)):
                raise OptgraphError(
                    f"{self.label}: {target.name!r} has values too large for {dtype}"
                )

    def read_into(self, targets: Mapping[str, Array]) -> None:
        unchanged = dict(targets)
        for old, new in self._changes:
            if unchanged.keys() & new.names:
                new.encode_into([unchanged.pop(name, None) for name in new.names], self._read(old))
        self._record.read_into(unchanged)

    def _add(self, name: str, source: str) -> None:
        """Offer the value `name`, which is read from the record's value `source`."""
        old = new = self._stored_value(source)
        is_float = old.tensors[0].dtype in dtypes.FLOATS or old.codec.is_packed
        if name in self._wanted and is_float:
            order = self._orders.get(owner_of(name), ())
            new = StoredValue.planned(name, old.shape, self._wanted, order)
        self.tensors |= {tensor.name: tensor for tensor in new.tensors}
        if new != old:
            self._changes.append((old, new))

    def _stored_value(self, name: str) -> StoredValue:
        return StoredValue.found(name, self._record.tensors, self._record.info.order_of(name))

    def _read(self, value: StoredValue) -> Elements:
        if not value.is_consistent:
            name = value.names[0]
            raise OptgraphError(f"{self.label}: the parts of {name!r} do not fit each other")
        return value.widened([self._record.elements_of(name) for name in value.names])
