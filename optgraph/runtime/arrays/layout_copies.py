"""Stand-ins for the tensors whose layout in memory a kernel cannot walk."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Generic

from optgraph.runtime.arrays.store import TensorT


@dataclass(frozen=True, repr=False)
class LayoutCopies(Generic[TensorT]):
    """A step works on these copies: call `fill` before it, and `write_back` after it.

    Both take the originals to copy, by their names in the graph.
    """

    copies: Mapping[str, TensorT]
    # Copies its second argument into its first, between the two layouts.
    transfer: Callable[[TensorT, TensorT], None]
    # The tensors that a step only reads.
    read_only: Collection[str] = ()

    def fill(self, originals: Mapping[str, TensorT]) -> None:
        for name, original in originals.items():
            self.transfer(self.copies[name], original)

    def write_back(self, originals: Mapping[str, TensorT]) -> None:
        for name, original in originals.items():
            if name not in self.read_only:
                self.transfer(original, self.copies[name])
