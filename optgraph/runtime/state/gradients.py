"""Find each step's gradients in memory, and keep the sums of their micro-batches.

The fast path is the locator's one native call, which accepts only an array that is exactly as
expected. All others, and all errors, take the general path, `_find_others`. A gradient that no
kernel can read where it lies goes through its parameter's sum, like a micro-batch. So does a sparse
one, whose repeated rows must be added up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.names import require_mapping, unknown
from optgraph.format import contract
from optgraph.format.spec import Spec, Tensor
from optgraph.native.runtime import SCATTERED
from optgraph.runtime.arrays.devices import device_of
from optgraph.runtime.arrays.layout import axis_order, is_dense, same_view
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.rows import CheckedRows, all_rows, checked_rows, is_sparse
from optgraph.runtime.arrays.views import checked_array, view_like
from optgraph.runtime.backends.backend import Adder, Compiled
from optgraph.runtime.state.protocol import StepProtocol, has_unbound_parameters
from optgraph.runtime.state.sparse import SparseGradients


@dataclass
class LocatedGradients:
    """One call's gradients, all checked."""

    # Where each lies, if it can be read in place; else 0.
    addresses: Array
    # The others, by parameter: strided ones, several for one tensor, views of the state.
    scattered: dict[int, list[Array]]
    # Whatever keeps those addresses valid.
    owners: list[object]
    # The gradients of the tensors that step by rows.
    rows: dict[int, list[CheckedRows]] = field(default_factory=dict)

    @property
    def has_additions(self) -> bool:
        """Whether any gradient must go through its sum."""
        return bool(self.scattered or self.rows)

    def is_dense(self, index: int) -> bool:
        return bool(self.addresses[index]) or index in self.scattered

    def for_protocol(self) -> Array:
        """The addresses, with a mark for each gradient that must go through its sum."""
        if not self.has_additions:
            return self.addresses
        marked = self.addresses.copy()
        for index in (*self.scattered, *self.rows):
            marked[index] = SCATTERED
        return marked


class Gradients:
    """Checks and locates a step's gradients, and makes the additions that the protocol asks for."""

    def __init__(
        self,
        spec: Spec,
        arrays: Mapping[str, Array],
        backend: Compiled | None,
        protocol: StepProtocol,
    ) -> None:
        """Without a compiled `backend`, each tensor's device does the additions."""
        self._spec, self._backend, self._protocol = spec, backend, protocol
        self._parameters = protocol.parameters
        self._dtypes = [p.grad_dtype or p.dtype for p in self._parameters]
        if has_unbound_parameters(spec, arrays):
            self._noun, layout_slot, self._sum_dtypes = "the parameter", "ema", self._dtypes
        else:
            self._noun, layout_slot = "the gradient of", "param"
            self._sum_dtypes = [dtypes.arithmetic_type(dtype) for dtype in self._dtypes]
        # For each gradient, the array that it must be laid out like.
        self._layouts = [
            arrays[contract.tensor_name(layout_slot, p.name)] for p in self._parameters
        ]
        self._devices = [device_of(array) for array in self._layouts]
        self._orders = [axis_order(array) for array in self._layouts]
        self._indices = spec.with_ties({p.name: n for n, p in enumerate(self._parameters)})
        self._frozen = spec.with_ties({tensor.name: tensor for tensor in spec.frozen})

        # A gradient that is part of the state would change while the step reads it.
        written = [x for name, x in arrays.items() if contract.is_tensor(name) and x.size]
        starts = np.array([array.ctypes.data for array in written], np.int64)
        ends = starts + np.array([array.nbytes for array in written], np.int64)
        self._state_spans = np.stack([starts, ends], axis=1)[np.lexsort((ends, starts))]
        names = (parameter.name for parameter in self._parameters)
        expected = list(zip(names, self._layouts, self._dtypes, strict=True))
        self.locator = Locator(expected, self._state_spans)

        # These are made when first needed, and kept, so that later steps allocate nothing.
        self._sums: dict[int, Array] = {}
        self._adder: Adder | None = None
        self.sparse = SparseGradients(spec, self._layouts, backend, protocol)

    @property
    def micro_batches(self) -> int:
        """How many have been accumulated for the coming step."""
        return self._protocol.native.micro_batches

    def locate(self, grads: Mapping[str, Any]) -> LocatedGradients:
        """Check the gradients."""
        given = grads.copy() if type(grads) is dict else dict(require_mapping(grads, "grads"))
        settled = self.locator.locate(self._without_rows(given) if self.sparse.tables else given)
        found = LocatedGradients(self.locator.addresses, {}, [given])
        if settled < len(given):
            self._find_others(given, found)
        return found

    def switch(self, tables: frozenset[int], backend: Compiled | None) -> None:
        """Follow a back end that steps other tensors by rows. A failure changes nothing."""
        adder = self._adder_of(backend) if backend and self._sums else None
        self.sparse.switch(tables, backend, self.sums())
        self._backend, self._adder = backend, adder
        self._sums = {index: x for index, x in self._sums.items() if index not in tables}

    def make_room(self, found: LocatedGradients, accumulating: bool) -> None:
        """Make room for the gradients, so that nothing fails after this."""
        if self.sparse.tables:
            for index in filter(found.is_dense, self.sparse.tables):
                self._name_all_rows(index, found)
            self.sparse.reserve(found.rows)
        if found.scattered:
            self.reserve(list(found.scattered))
        if accumulating:
            lacks_sum = (found.addresses != 0) & (self._protocol.sums == 0)
            self.reserve(np.flatnonzero(lacks_sum).tolist())
        elif self._backend and self._protocol.native.micro_batches:
            self._protocol.native.fuses_addends = self._backend.prepare_addends()

    def sum_rows_now(self, index: int, value: object) -> int:
        """Check and sum a table's only gradient, for a caller that drives the protocol itself.

        Returns the address that the kernels read, or 0 if it needs `locate`. No state changes.
        """
        if not is_sparse(value) or self._protocol.is_summed[index]:
            return 0
        shape, dtype = self._parameters[index].shape, self._dtypes[index]
        try:
            rows = checked_rows(value, "", shape, dtype, self._devices[index])
        except OptgraphError:
            return 0
        self.sparse.reserve({index: [rows]})
        self.sparse.add(index, [rows], adds=False)
        return int(self._protocol.sums[index])

    def keep_out_of(self, spans: Array) -> None:
        """Follow a move of the state. `spans` are the sorted (start, end) of its tensors."""
        self._state_spans[...] = spans

    def reserve(self, indices: list[int]) -> list[Array]:
        """The arrays for these parameters' sums, which are allocated if they are new."""
        missing = [index for index in indices if index not in self._sums]
        if missing and self._backend and not self._sums:
            self._adder = self._adder_of(self._backend)
        for device in dict.fromkeys(self._devices[index] for index in missing):
            on_device = [index for index in missing if self._devices[index] is device]
            made = device.allocate(
                [Tensor("", self._parameters[i].shape, self._sum_dtypes[i]) for i in on_device],
                [self._orders[i] for i in on_device],
            )
            self._sums.update(zip(on_device, made, strict=True))
        sums = [self._sums[index] for index in indices]
        for index, array in zip(indices, sums, strict=True):
            if not self._protocol.sums[index]:
                self._protocol.sums[index] = array.ctypes.data
        return sums

    def sums(self) -> dict[int, Array]:
        """The dense sums for the coming step, by their parameters' numbers."""
        summed = np.flatnonzero(self._protocol.is_summed).tolist()
        return {index: self._sums[index] for index in summed if index not in self.sparse.tables}

    def resume(self, indices: list[int], micro_batches: int) -> None:
        """Go on accumulating from what these parameters' sums now hold. Ends any open step."""
        self._protocol.resume(indices, micro_batches)

    def accumulate(self, found: LocatedGradients) -> None:
        """Add a micro-batch. The caller holds signals back."""
        self._protocol.accumulate(found.for_protocol())
        self.add_to_sums(found)

    def add_to_sums(self, found: LocatedGradients) -> None:
        """Make the additions that the protocol asked for, when it was given these gradients."""
        protocol = self._protocol
        # The mark of a gradient that does not lie in place is negative.
        (in_place,) = (protocol.to_add > 0).nonzero()
        if self._adder and len(in_place):
            self._adder.add(protocol.sums, protocol.to_add.clip(min=0), protocol.adds)
        else:
            for index in in_place.tolist():
                self._add(index, self._view_at(index, protocol.to_add[index]), protocol.adds[index])
        for index, (first, *others) in found.scattered.items():
            self._add(index, first, protocol.adds[index])
            for part in others:
                self._add(index, part, adds=True)
        for index, parts in found.rows.items():
            self.sparse.add(index, parts, bool(protocol.adds[index]))

    def _without_rows(self, given: dict[Any, Any]) -> dict[Any, Any]:
        """All but the tables' sparse gradients, which torch is slow to refuse as DLPack."""
        others = given.copy()
        for name in (self._parameters[index].name for index in self.sparse.tables):
            if is_sparse(others.get(name)):
                del others[name]
        return others

    def _adder_of(self, backend: Compiled) -> Adder | None:
        kinds = list(zip(self._dtypes, self._sum_dtypes, strict=True))
        return backend.adder([p.size for p in self._parameters], kinds)

    def _name_all_rows(self, index: int, found: LocatedGradients) -> None:
        """Enter a table's dense gradient as one that names every row."""
        parts = found.scattered.pop(index, None) or [self._view_at(index, found.addresses[index])]
        dense = [all_rows(part, self._devices[index]) for part in parts]
        found.addresses[index], found.rows[index] = 0, [*dense, *found.rows.get(index, ())]

    def _add(self, index: int, gradient: Array, adds: bool) -> None:
        """Add a gradient of any strides to its sum, or start the sum with it."""
        if self._adder:
            self._adder.gather(index, self._sums[index], gradient, bool(adds))
        else:
            self._devices[index].write(self._sums[index], gradient, bool(adds))

    def _find_others(self, given: dict[Any, Any], found: LocatedGradients) -> None:
        """Check the gradients that the locator did not accept, and enter them in `found`."""
        located = found.addresses.tolist()
        # Tied names can give one parameter several gradients.
        parts_of: dict[int, list[Array]] = {}
        for name, value in given.items():
            index = self._index_of(name)
            if index is None or value is None:
                continue
            parameter = self._parameters[index]
            if located[index] and name == parameter.name:
                continue
            what, device = f"{self._noun} {name!r}", self._devices[index]
            if self._spec.optimizer and is_sparse(value):
                rows = checked_rows(value, what, parameter.shape, self._dtypes[index], device)
                if not any(map(rows.repeats, found.rows.setdefault(index, []))):
                    found.rows[index].append(rows)
                continue
            view = checked_array(value, what, parameter.shape, self._dtypes[index], device)
            if index not in parts_of:
                parts_of[index] = [self._view_at(index, located[index])] if located[index] else []
            if not any(same_view(view, other) for other in parts_of[index]):
                parts_of[index].append(view)
        for index, parts in parts_of.items():
            if len(parts) == 1 and self._is_readable_in_place(index, parts[0]):
                found.addresses[index] = parts[0].ctypes.data
                found.owners.append(parts[0])
            else:
                found.addresses[index], found.scattered[index] = 0, parts

    def _index_of(self, name: str) -> int | None:
        """The number of the parameter with this name, or None if it is frozen."""
        if name in self._indices or name in self._frozen:
            return self._indices.get(name)
        if not self._spec.optimizer:
            raise OptgraphError(f"a gradient for {name!r}, but there is no optimizer")
        raise unknown("parameter", name, self._indices)

    def _is_readable_in_place(self, index: int, view: Array) -> bool:
        start, spans = view.ctypes.data, self._state_spans
        before = np.searchsorted(spans[:, 0], start + view.nbytes)
        is_in_state = before > 0 and spans[before - 1, 1] > start
        return is_dense(view, self._orders[index]) and not is_in_state

    def _view_at(self, index: int, address: int) -> Array:
        """The gradient that lies at an address, laid out like its parameter."""
        return view_like(self._layouts[index], int(address), self._dtypes[index])
