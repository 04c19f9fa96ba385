"""What changes in a CPU's tables from step to step."""

from collections.abc import Callable, Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import summing
from optgraph.format.plan import Kernel, Plan, Task
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Batch
from optgraph.runtime.backends.tables import IS_EARLY, ROWS, Tables

# A kernel has up to three forms. The plain one, 0, reads a gradient, and the wide one, 1, a float32
# sum of 16-bit gradients, as `Batch.widened` chooses. The third reads a sum and an addend.
_SUMMED = np.uint8(2)


class BatchWriter:
    """Writes a batch's addresses into a block, and chooses each task's form of kernel."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        tables: Tables,
        block: Array,
        state: Mapping[str, object],
        functions: Mapping[str, int],
    ) -> None:
        """`state` has the names of the bound arrays, and `functions` each kernel's address."""
        self._tables, self._block = tables, block
        # What the block holds from the last batch.
        self._stats: set[str] = set()
        self._early_cells = tables.links.get(IS_EARLY, np.zeros(0, np.intp))
        self._cells, self._owners = tables.gradient_cells(spec, state)

        self._kernels, self._addresses = list(plan.kernels.values()), dict(functions)
        self._functions = tables.tasks_in(block)[:, Task.FUNCTION]
        #: For each parameter, the form of kernel that its tasks have.
        self.forms = self._plain_forms = bytes(len(spec.parameters))
        # For each parameter, the addresses of a `summed` form's sum and addend.
        self._pairs = np.zeros((len(spec.parameters), 2), np.int64)
        self._pair_addresses = self._pairs.ctypes.data + 16 * np.arange(len(self._pairs))
        self._choices = self._choices_of({})

    def allow_addends(self, load: Callable[[Kernel], int]) -> None:
        """Load the summed form of each kernel that reads a gradient."""
        self._choices = self._choices_of(
            {x.name: load(summing.summed(x)) for x in self._kernels if x.gradients}
        )

    def _choices_of(self, summed: Mapping[str, int]) -> Array:
        """For each kernel, the address of its plain, its wide and its summed form."""
        known = self._addresses
        return np.array(
            [
                (known[x.name], known[x.wide or x.name], summed.get(x.name, known[x.name]))
                for x in self._kernels
            ]
        )

    def __call__(self, batch: Batch) -> None:
        self._write_gradients(batch)
        self._block[self._early_cells] = batch.is_early
        if batch.stats or self._stats:
            self._write_statistics(batch.stats)

    def cells(self) -> tuple[Array, Array, Array]:
        """The words that a batch of plain gradients is written to.

        Returns the addresses of those that take a gradient's, the number of each one's parameter,
        and the addresses of those that take `Batch.is_early`.
        """
        start, size = self._block.ctypes.data, self._block.itemsize
        return start + size * self._cells, self._owners, start + size * self._early_cells

    def choose_plain_forms(self) -> None:
        if self.forms is not self._plain_forms:
            self._choose_forms(np.zeros(len(self._plain_forms), np.uint8))
            self.forms = self._plain_forms

    def _write_gradients(self, batch: Batch) -> None:
        addresses, forms = batch.addresses, batch.widened.view(np.uint8)
        if batch.addends is not None:
            self._pairs.T[:] = addresses, batch.addends
            addresses = np.where(batch.addends, self._pair_addresses, addresses)
            forms = np.where(batch.addends, _SUMMED, forms)
        self._block.put(self._cells, addresses.take(self._owners))
        if self.forms[: len(forms)] != forms.tobytes():
            self._choose_forms(forms)

    def _choose_forms(self, forms: Array) -> None:
        if len(forms):
            self.forms = b""  # So that an interrupt leaves them to be chosen again.
            # A task of no parameter gets some parameter's form, and its kernel has only one.
            form_of_task = forms.take(self._tables.task_tensors, mode="clip")
            self._functions[:] = self._choices[self._tables.task_kernels, form_of_task]
            self.forms = forms.tobytes()

    def _write_statistics(self, stats: Mapping[str, Array]) -> None:
        """Point the tables at these statistics, and away from those of the last batch."""
        self._stats.update(stats)  # First, so that an interrupt leaves no address unlisted.
        for name in self._stats:
            stat = stats.get(name)
            address, rows = (0, 0) if stat is None else (stat.ctypes.data, len(stat))
            self._tables.link(self._block, {name: address, ROWS + name: rows})
        self._stats = set(stats)
