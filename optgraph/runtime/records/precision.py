"""A record, seen in the precision of another manifest."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.compiler import codecs
from optgraph.format import contract
from optgraph.format.contract import Role, slot_of
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.records.record import Record, read_arrays


class ConvertedRecord:
    """Values are rounded to nearest, and codecs' parts made or dropped. One tensor at a time."""

    def __init__(self, record: Record, spec: Spec) -> None:
        self._record, self.label = record, record.label
        changes = (x for x in record.info.changes if x.key != "seed" or "seed" in spec.hyper)
        wanted = {tensor.name: tensor.dtype for tensor in contract.state_tensors(spec)}
        omits = record.info.omits
        if not any(x == "param" or codecs.is_weight_part(x) for x in map(slot_of, record.tensors)):
            # With no weights to make them of, the next step makes them of the bound ones.
            omits += tuple(filter(codecs.is_weight_part, dict.fromkeys(map(slot_of, wanted))))
        self.info = replace(record.info, changes=tuple(changes), omits=omits)
        for p in spec.parameters:
            wanted[Role.GRAD.of(p.name)] = dtypes.arithmetic_type(p.grad_dtype or p.dtype)
        wanted |= {Role.STAT.of(r.name): r.dtype for r in spec.running}

        self.tensors: dict[str, Tensor] = {}
        for name, stored in record.tensors.items():
            whole = None if name in wanted else codecs.whole_of(name, wanted)
            if whole and name in codecs.storage(whole, stored.dtype, record.tensors).names:
                continue
            for part in codecs.storage(name, stored.dtype, wanted).names:
                keeps_type = part == name and stored.dtype not in dtypes.FLOATS
                dtype = stored.dtype if keeps_type else wanted.get(part, stored.dtype)
                self.tensors[part] = Tensor(part, stored.shape, dtype)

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

    @np.errstate(over="ignore", invalid="ignore")
    def _converted(self, name: str) -> Array:
        whole, dtype = codecs.whole_of(name, self._record.tensors) or name, self.tensors[name].dtype
        value, own_type = self._value(whole), self.tensors[whole].dtype
        codec, names = codecs.storage(whole, own_type, self.tensors)
        parts = codec.encode_array(value, own_type, lambda x, to: x.astype(dtypes.NUMPY[to]))
        result = parts[names.index(name)].astype(dtypes.NUMPY[dtype], copy=False)
        if result is not value and (np.isinf(result) & np.isfinite(value)).any():
            raise OptgraphError(f"{self.label}: {name!r} has values too large for {dtype}")
        return result

    def _value(self, name: str) -> Array:
        stored = self._record.tensors
        codec, names = codecs.storage(name, stored[name].dtype, stored)
        if any(stored[part].shape != stored[name].shape for part in names):
            codec, names = codecs.PLAIN, [name]
        return codec.decode_array(*read_arrays(self._record, names).values())
