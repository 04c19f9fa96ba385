"""Where an optimizer's tensors lie, looked up afresh at each step and without holding any."""

import collections
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format.contract import owner_of
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.views import as_array, is_writable
from optgraph.torch.memory.tensors import PLAIN_CLASSES, local, plain


class TensorAddresses:
    """The addresses that a step's tables have now, and how they differ from the tensors' own.

    Every list of tensors is in one order: those named in `layouts`, and then the step counters.
    """

    def __init__(self, layouts: Mapping[str, Array], tensors: Sequence[torch.Tensor]) -> None:
        self._names = list(layouts)
        self._are_plain = all(type(tensor) in PLAIN_CLASSES for tensor in tensors)
        parts = list(map(plain, tensors))
        counters = parts[len(layouts) :]
        # All counters of one dtype have one layout, so one view serves for them.
        one_of_each = {counter.dtype: counter for counter in counters}
        views = {dtype: as_array(x, "a step counter") for dtype, x in one_of_each.items()}
        likes = [*layouts.values(), *(views[counter.dtype] for counter in counters)]
        self.locator = Locator([(None, like, dtypes.NAMES[like.dtype]) for like in likes])
        self._bytes = np.array([like.nbytes for like in layouts.values()], np.int64)
        # A tensor without elements has no address, so only its shape is compared.
        self._empty_shapes = {n: parts[n].shape for n, like in enumerate(likes) if not like.size}
        #: Each tensor's address. The array is changed in place, since native code reads it.
        self.addresses = np.array([x.data_ptr() if x.numel() else 0 for x in parts], np.int64)

    def changes(self, tensors: list[torch.Tensor]) -> dict[str, int] | None:
        """The new addresses of the tensors that have moved, or None if more than that changed."""
        parts: list[torch.Tensor] | list[torch.Tensor | None] = tensors
        if self._empty_shapes or not self._are_plain:
            parts = self._locatable_parts(tensors)
            if not parts:
                return None
        if self.locator.lie_at(parts, self.addresses.tobytes()):
            return {}

        addresses = self.locator.addresses.copy()
        moved = np.flatnonzero(addresses != self.addresses).tolist()
        starts, ends = self._spans_at(addresses).T
        are_all_found = np.count_nonzero(addresses) >= len(parts) - len(self._empty_shapes)
        has_counter_moved = max(moved, default=0) >= len(self._names)
        if not are_all_found or has_counter_moved or (starts[1:] < ends[:-1]).any():
            return None
        if not all(may_write(plain(tensors[n])) and not local(tensors[n]).is_neg() for n in moved):
            return None
        self.addresses[:] = addresses
        return {self._names[place]: int(addresses[place]) for place in moved}

    def has_moved(self, owner: str, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether one parameter or its state has another address now. It checks nothing else."""
        known = self.addresses.item
        return any(local(tensors[n]).data_ptr() != known(n) for n in self.places_by_owner[owner])

    @property
    def spans(self) -> Array:
        """The sorted start and end of each tensor that is not empty or a counter."""
        return self._spans_at(self.addresses)

    def _locatable_parts(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """This rank's parts, with None for the empty ones. Nothing if one of those was resized."""
        parts: list[torch.Tensor | None] = list(map(plain, tensors))
        for place, shape in self._empty_shapes.items():
            if local(tensors[place]).shape != shape:
                return []
            parts[place] = None
        return parts

    @functools.cached_property
    def places_by_owner(self) -> dict[str, list[int]]:
        """The places of each parameter and its state, without those that are empty."""
        places = collections.defaultdict[str, list[int]](list)
        for place, name in enumerate(self._names):
            if place not in self._empty_shapes:
                places[owner_of(name)].append(place)
        return places

    def _spans_at(self, addresses: Array) -> Array:
        starts = addresses[: len(self._names)]
        spans = np.stack([starts, starts + self._bytes], 1)[self._bytes > 0]
        return spans[np.argsort(spans[:, 0])]


def may_write(part: torch.Tensor) -> bool:
    """Whether its memory is writable. What torch allocated always is, and a mapped file may be."""
    storage = torch.Tensor.untyped_storage(part)
    return storage.resizable() or is_writable(as_array(part.detach().resolve_neg(), "a tensor"))
