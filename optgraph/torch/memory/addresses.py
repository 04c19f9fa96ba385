"""Where an optimizer's tensors lie, looked up afresh at each step and without holding any."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optgraph.base.dtypes import Array
from optgraph.format.contract import owner_of
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.views import as_array, is_writable
from optgraph.torch.memory.tensors import PLAIN, local, plain


class TensorAddresses:
    """Takes lists of tensors in a fixed order: those in `layouts`, then the step counters."""

    def __init__(self, layouts: Mapping[str, Array], tensors: Sequence[Any]) -> None:
        self._names, self._count = list(layouts), len(layouts)
        self._are_plain = all(type(tensor) in PLAIN for tensor in tensors)
        parts = list(map(plain, tensors))
        counters = {part.dtype: part for part in parts[self._count :]}
        views = {dtype: as_array(part, "a step counter") for dtype, part in counters.items()}
        likes = [*layouts.values(), *(views[part.dtype] for part in parts[self._count :])]
        expected = [(None, like, like.dtype.name) for like in likes]
        self._locator = Locator(expected)
        self._bytes = np.array([like.nbytes for like in layouts.values()], np.int64)
        # These have no address, and so are known by their shapes.
        self._empty = {n: parts[n].shape for n, like in enumerate(likes) if not like.size}
        self._addresses = np.array([x.data_ptr() if x.numel() else 0 for x in parts], np.int64)
        self._packed = self._addresses.tobytes()

    def changes(self, tensors: list[Any]) -> dict[str, int] | None:
        """The new addresses of those that have moved, or None if more than that has changed."""
        parts = tensors if self._are_plain and not self._empty else list(map(plain, tensors))
        for place, shape in self._empty.items():
            if parts[place].shape != shape:
                return None
            parts[place] = None
        if self._locator.lie_at(parts, self._packed):
            return {}

        addresses = self._locator.addresses.copy()
        moved = np.flatnonzero(addresses != self._addresses).tolist()
        starts, ends = self._spans(addresses).T
        if (
            np.count_nonzero(addresses) < len(parts) - len(self._empty)
            or max(moved, default=0) >= self._count
            or (starts[1:] < ends[:-1]).any()
            or not all(may_write(parts[n]) and not parts[n].is_neg() for n in moved)
        ):
            return None
        self._addresses, self._packed = addresses, addresses.tobytes()
        return {self._names[index]: int(addresses[index]) for index in moved}

    def has_moved(self, owner: str, tensors: list[Any]) -> bool:
        """A quick look at one parameter and its state."""
        known = self._addresses.item
        return any(local(tensors[n]).data_ptr() != known(n) for n in self._places[owner])

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places = collections.defaultdict[str, list[int]](list)
        for place, name in enumerate(self._names):
            places[owner_of(name)] += [place] * (place not in self._empty)
        return places

    @property
    def spans(self) -> Array:
        return self._spans(self._addresses)

    def _spans(self, addresses: Array) -> Array:
        starts = addresses[: self._count]
        spans = np.stack([starts, starts + self._bytes], 1)[self._bytes > 0]
        return spans[np.argsort(spans[:, 0])]


def may_write(part: Any) -> bool:
    """torch's own memory always is. A mapped file's may not be."""
    storage = torch.Tensor.untyped_storage(part)
    return bool(storage.resizable()) or is_writable(as_array(part.detach().resolve_neg(), ""))
