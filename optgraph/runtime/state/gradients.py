"""Find each step's gradients in memory, and sum those that a kernel cannot read where they are.

The fast path is the locator's one native call, which accepts only an array that is exactly as
expected. All others, and all errors, take the general path, `_find_others`.
"""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.names import require_mapping, unknown
from optgraph.format import contract
from optgraph.format.contract import Role
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.arrays.devices import device_of
from optgraph.runtime.arrays.layout import axis_order, is_dense, same_view
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.views import checked_array, view_like
from optgraph.runtime.backends.backend import Adder, Backend, Compiled


@dataclass
class LocatedGradients:
    """One call's gradients, all checked."""

    # Where each lies, if it can be read in place; else 0.
    addresses: Array
    # The others, by parameter: strided ones, several for one tensor, views of the state.
    scattered: dict[int, list[Array]]
    # Whatever keeps those addresses valid.
    owners: list[object]


class Gradients:
    def __init__(self, spec: Spec, arrays: Mapping[str, Array], backend: Backend) -> None:
        self._spec = spec
        self._backend = backend if isinstance(backend, Compiled) else None
        self._adder: Adder | None = None
        self._leaves_addends = False
        # An average that has no parameters bound is given those at each step instead.
        is_unbound = any(Role.PARAM.of(p.name) not in arrays for p in spec.parameters[:1])
        self._what, like = ("the parameter", "ema") if is_unbound else ("the gradient of", "param")
        self._parameters = [p for p in spec.parameters if p.grad_dtype or is_unbound]
        self._dtypes = [p.grad_dtype or p.dtype for p in self._parameters]
        self._buffer_dtypes = [x if is_unbound else dtypes.arithmetic_type(x) for x in self._dtypes]
        self._views = [arrays[contract.tensor_name(like, p.name)] for p in self._parameters]
        self._devices = list(map(device_of, self._views))
        self._orders = [axis_order(view) for view in self._views]
        self._indices = spec.with_ties({p.name: n for n, p in enumerate(self._parameters)})
        self._ignored = spec.with_ties({tensor.name: tensor for tensor in spec.frozen})
        self._narrow = np.array(list(map(operator.ne, self._dtypes, self._buffer_dtypes)), bool)

        # A gradient that is part of the state would change while the step reads it.
        written = (arrays[t.name] for t in contract.state_tensors(spec) if t.name in arrays)
        spans = sorted((a.ctypes.data, a.ctypes.data + a.nbytes) for a in written if a.size)
        self._spans = np.array(spans, np.int64).reshape(-1, 2)
        names = (parameter.name for parameter in self._parameters)
        expected = list(zip(names, self._views, self._dtypes, strict=True))
        self._locator = Locator(expected, self._spans)

        # Made when first needed, and kept, so that later steps allocate nothing.
        self._buffers: dict[int, Array] = {}
        self._buffer_addresses = np.zeros(len(self._parameters), np.int64)
        # Which buffers hold a sum for the coming step.
        self.pending = np.zeros(len(self._parameters), np.bool_)
        self._any_pending = False
        self.micro_batches = 0

    def find(self, grads: Mapping[str, Any], accumulating: bool) -> LocatedGradients:
        """Check the gradients and make room for them, so that nothing fails after this."""
        given = grads.copy() if type(grads) is dict else dict(require_mapping(grads, "grads"))
        settled = self._locator.locate(given)
        found = LocatedGradients(self._locator.addresses, {}, [given])
        if settled < len(given):
            self._find_others(given, found)
        if accumulating or found.scattered:
            lacking = (found.addresses != 0) & (self._buffer_addresses == 0) & accumulating
            self.reserve([*np.flatnonzero(lacking).tolist(), *found.scattered])
        if self.micro_batches and not accumulating and self._backend:
            self._leaves_addends = self._backend.prepare_addends()
        return found

    def keep_out_of(self, spans: Array) -> None:
        """The sorted (start, end) of the state's tensors that are not empty, once they move."""
        self._spans[...] = spans

    def reserve(self, indices: list[int]) -> list[Array]:
        missing = [index for index in indices if index not in self._buffers]
        if missing and self._backend and not self._buffers:
            kinds = list(zip(self._dtypes, self._buffer_dtypes, strict=True))
            self._adder = self._backend.adder([p.size for p in self._parameters], kinds)
        for device in dict.fromkeys(self._devices[index] for index in missing):
            own = [index for index in missing if self._devices[index] is device]
            tensors = [Tensor("", self._parameters[i].shape, self._buffer_dtypes[i]) for i in own]
            made = device.allocate(tensors, [self._orders[index] for index in own])
            self._buffers.update(zip(own, made, strict=True))
            self._buffer_addresses[own] = [buffer.ctypes.data for buffer in made]
        return [self._buffers[index] for index in indices]

    def sums(self) -> dict[int, Array]:
        return {index: self._buffers[index] for index in np.flatnonzero(self.pending).tolist()}

    def resume(self, indices: list[int], micro_batches: int) -> None:
        """Go on accumulating from what these parameters' buffers now hold."""
        self.pending[:] = False
        self.pending[indices] = self._any_pending = True
        self.micro_batches = micro_batches

    def accumulate(self, found: LocatedGradients) -> None:
        self._add_in_place(found.addresses)
        self._add_scattered(found)
        self.micro_batches += 1

    def take(self, found: LocatedGradients | None) -> tuple[Array, Array, Array | None]:
        """A `Batch`'s addresses, which of them are widened sums, and its addends."""
        addresses = np.zeros_like(self._buffer_addresses) if found is None else found.addresses
        if found is not None and found.scattered:
            self._add_scattered(found)
        if not self._any_pending:
            return addresses, self.pending, None
        addends = addresses * self.pending
        if not self._leaves_addends:
            self._add_in_place(addends)
        addresses = np.where(self.pending, self._buffer_addresses, addresses)
        return addresses, self.pending & self._narrow, addends if self._leaves_addends else None

    def clear(self) -> None:
        if self._any_pending:
            self.pending[:] = self._any_pending = False
        self.micro_batches = 0

    def _find_others(self, given: dict[Any, Any], found: LocatedGradients) -> None:
        located = found.addresses.tolist()
        views: dict[int, list[Array]] = {}
        for name, value in given.items():
            index = self._indices.get(name)
            if index is None and name not in self._ignored:
                if not self._spec.optimizer:
                    raise OptgraphError(f"a gradient for {name!r}, but there is no optimizer")
                raise unknown("parameter", name, self._indices)
            if index is None or value is None:
                continue
            parameter = self._parameters[index]
            if located[index] and name == parameter.name:
                continue
            what, device = f"{self._what} {name!r}", self._devices[index]
            view = checked_array(value, what, parameter.shape, self._dtypes[index], device)
            parts = views.setdefault(
                index, [self._in_place(index, located[index])] if located[index] else []
            )
            if not any(same_view(view, other) for other in parts):
                parts.append(view)
        for index, parts in views.items():
            if len(parts) == 1 and self._is_readable_in_place(index, parts[0]):
                found.addresses[index] = parts[0].ctypes.data
                found.owners.append(parts[0])
            else:
                found.addresses[index], found.scattered[index] = 0, parts

    def _is_readable_in_place(self, index: int, view: Array) -> bool:
        start = view.ctypes.data
        before = np.searchsorted(self._spans[:, 0], start + view.nbytes)
        in_state = before > 0 and self._spans[before - 1, 1] > start
        return is_dense(view, self._orders[index]) and not in_state

    def _in_place(self, index: int, address: int) -> Array:
        return view_like(self._views[index], int(address), self._dtypes[index])

    def _add_in_place(self, addresses: Array) -> None:
        if self._adder and addresses.any():
            self._adder.add(self._buffer_addresses, addresses, self.pending)
            self.pending[addresses != 0] = self._any_pending = True
            return
        for index in np.flatnonzero(addresses).tolist():
            self._add(index, self._in_place(index, addresses[index]))

    def _add_scattered(self, found: LocatedGradients) -> None:
        for index, parts in found.scattered.items():
            for part in parts:
                self._add(index, part)

    def _add(self, index: int, gradient: Array) -> None:
        adder = self._adder
        write = functools.partial(adder.gather, index) if adder else self._devices[index].write
        write(self._buffers[index], gradient, bool(self.pending[index]))
        self.pending[index] = self._any_pending = True
