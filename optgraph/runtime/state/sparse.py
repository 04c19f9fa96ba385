"""The tensors whose gradients name rows just now, and the sums of those gradients.

A manifest may declare a tensor sparse. Any other is so from its first sparse gradient until a step
gets only dense ones for it. So a step's bits never depend on the kinds of earlier steps' gradients.
"""

from collections.abc import Collection, Mapping, Sequence

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.signals import uninterrupted
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import device_of
from optgraph.runtime.arrays.rows import CheckedRows, all_rows
from optgraph.runtime.backends.backend import Compiled
from optgraph.runtime.backends.sparse_sums import SparseSum, load_row_kernels
from optgraph.runtime.state.protocol import StepProtocol


class SparseGradients:
    """Parameters go by their numbers. `layouts` has an array that lies like each of them."""

    def __init__(
        self,
        spec: Spec,
        layouts: Sequence[Array],
        backend: Compiled | None,
        protocol: StepProtocol,
    ) -> None:
        self._parameters, self._layouts, self._protocol = protocol.parameters, layouts, protocol
        self._backend, self._declared = backend, spec.sparse
        self._sums = {index: self._new_sum(index) for index in self._declared}
        self._publish()
        #: The parameters that the back end steps by rows.
        self.tables = self._declared

    def tables_for(self, sparse: Collection[int], dense: Collection[int]) -> frozenset[int]:
        """What `tables` must be, if these parameters now get sparse gradients and dense ones."""
        is_summed = self._protocol.is_summed
        leaving = {index for index in dense if not is_summed[index]} - self._declared
        return (self.tables - leaving).union(sparse)

    def switch(
        self, tables: frozenset[int], backend: Compiled | None, dense_sums: Mapping[int, Array]
    ) -> None:
        """Follow a back end with other tables. A failure changes nothing.

        `dense_sums` are the pending sums of dense micro-batches. Each names all rows.
        """
        sums = {index: self._sums.get(index) or self._new_sum(index) for index in tables}
        for index in (tables - self.tables).intersection(dense_sums):
            gradient = all_rows(dense_sums[index], device_of(dense_sums[index]))
            sums[index].start(gradient, backend)
        self._protocol.sums[list(self.tables)] = 0
        self.tables, self._sums, self._backend = tables, sums, backend
        self._publish()

    def reserve(self, gradients: Mapping[int, Sequence[CheckedRows]]) -> None:
        """Make room for these gradients, so that adding them cannot fail."""
        for index, parts in gradients.items():
            load_row_kernels(self._backend, parts)
            own, adds = self._sums[index], bool(self._protocol.is_summed[index])
            if not own.has_room(parts, adds):
                # Until the protocol has the new address, it points to memory that has been freed.
                with uninterrupted():
                    own.grow(parts, adds)
                    self._publish()

    def add(self, index: int, parts: Sequence[CheckedRows], adds: bool) -> None:
        """Add the parts of a table's gradient to its sum, or start the sum with them."""
        for number, part in enumerate(parts):
            self._sums[index].add(part, adds or number > 0, self._backend)

    def pending(self) -> dict[int, CheckedRows]:
        """The sums for the coming step."""
        is_summed = self._protocol.is_summed
        return {
            index: self._sums[index].rows() for index in sorted(self.tables) if is_summed[index]
        }

    def _new_sum(self, index: int) -> SparseSum:
        parameter, layout = self._parameters[index], self._layouts[index]
        if not layout.flags.c_contiguous:
            raise OptgraphError(
                f"{parameter.name!r} cannot take a sparse gradient: it does not lie in memory row "
                "by row; give a contiguous copy"
            )
        return SparseSum(parameter, device_of(layout))

    def _publish(self) -> None:
        """Tell the protocol where each sum lies now."""
        for index, own in self._sums.items():
            self._protocol.sums[index] = own.address
