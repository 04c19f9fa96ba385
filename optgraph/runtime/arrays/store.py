"""Where a run's tensors live, as far as the code that averages and converts them needs to know.

A `TrainState` keeps arrays, and a PyTorch optimizer keeps torch's tensors in `optimizer.state`.
Each describes its own as a `Store`, and so both use the same code for all else.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import updates_of
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import copies_on, device_among, device_of
from optgraph.runtime.arrays.views import as_array, mark_written

TensorT = TypeVar("TensorT")


class TensorLibrary(Protocol[TensorT]):
    """The operations on one library's tensors. Of a sharded tensor they see this rank's part."""

    def view(self, tensor: TensorT, what: str) -> Array:
        """The tensor's own memory. `what` names it in errors."""

    def copies(self, tensors: Mapping[str, TensorT]) -> dict[str, TensorT]:
        """Independent copies, on the same devices."""

    def can_hold(self, target: TensorT, values: TensorT) -> bool:
        """Whether `target` has memory behind it, and the shape of `values`."""

    def write(self, target: TensorT, values: TensorT) -> None:
        """Copy into `target`, rounding to nearest if that is narrower, and tell autograd."""


class _AnyArrays:
    """The `TensorLibrary` of NumPy's arrays, our arrays on a GPU, and all that has DLPack."""

    def view(self, tensor: object, what: str) -> Array:
        return as_array(tensor, what)

    def copies(self, tensors: Mapping[str, object]) -> dict[str, object]:
        views = {name: as_array(tensor, name) for name, tensor in tensors.items()}
        return dict(copies_on(device_among(views), views))

    def can_hold(self, target: object, values: object) -> bool:
        try:
            return as_array(target, "an array").shape == as_array(values, "an array").shape
        except OptgraphError:
            return False

    def write(self, target: object, values: object) -> None:
        view = as_array(target, "an array")
        mark_written([target])
        device_of(view).write(view, as_array(values, "an array"))


ANY_ARRAYS: TensorLibrary[object] = _AnyArrays()


# A debugger must not print, and so fetch, all of a model's tensors.
@dataclass(frozen=True, repr=False)
class Store(Generic[TensorT]):
    """A run's tensors as they are now. Make one for each use, since a host may replace them."""

    spec: Spec
    # The weights, their state and the counters, by their names in the graph, such as "m/fc.bias".
    tensors: Mapping[str, TensorT]
    library: TensorLibrary[TensorT]

    def view(self, name: str) -> Array:
        return self.library.view(self.tensors[name], repr(name))

    def has_average(self, slot: str) -> bool:
        """Whether the average with this slot has had its first update."""
        return bool(self.tensors.get(updates_of(slot), 0))
