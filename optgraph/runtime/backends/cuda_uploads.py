"""Brings the tables on a GPU up to date for a step, by sending only the words that have changed.

The words travel as the parameter of a small kernel. So they need no pinned memory, the host need
not wait before it changes them again, and a CUDA graph keeps a copy of its own.
"""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.runtime.arrays import cuda_driver
from optgraph.runtime.arrays.cuda_driver import Function, KernelParameter
from optgraph.runtime.backends.backend import Batch, Part
from optgraph.runtime.backends.division import count_of
from optgraph.runtime.backends.tables import IS_EARLY, ROWS, Tables

# As in `struct Words` of compiler/codegen/cuda/prelude.cu.
_WORDS_IN_A_LAUNCH, _THREADS = 255, 256


class SmallArrays:
    """Small arrays laid end to end in words, such as a step's options or its reports."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        lengths = [count_of(array.nbytes, 8) for array in arrays.values()]
        *starts, self.words = np.cumsum([0, *lengths]).tolist()
        #: The first word of each.
        self.starts: dict[str, int] = dict(zip(arrays, starts, strict=True))

    def addresses(self, first: int) -> dict[str, int]:
        """The address of each, if the words start at the address `first`."""
        return {name: first + 8 * start for name, start in self.starts.items()}

    def views_of(self, words: Array) -> dict[str, Array]:
        """Each array as a view into these words."""
        return {
            name: words[self.starts[name] :].view(like.dtype)[: like.size].reshape(like.shape)
            for name, like in self.arrays.items()
        }


class Uploads:
    """Remembers the words that the device holds, and sends those that a batch changes.

    A cell is the number of a word in the device's memory, which has the options first.
    """

    def __init__(
        self,
        spec: Spec,
        tables: Tables,
        arrays: Mapping[str, Array],
        words: Array,
        address: int,
        write_words: Function,
    ) -> None:
        """`words` are what the device holds at `address`: the options, then the tables."""
        self._tables, self._address, self._write_words = tables, address, write_words
        self._options = SmallArrays({name: arrays[name] for name in contract.options(spec)})
        self._first_of_tables = self._options.words
        # The tasks come last, and never change.
        self._on_device = words[: self._first_of_tables + tables.tasks_offset // 8].copy()
        self._option_cells = np.arange(self._options.words)
        self._option_words = np.zeros(self._options.words, np.int64)
        self._option_views = self._options.views_of(self._option_words)
        cells, self._owners = tables.gradient_cells(spec, arrays)
        self._gradient_cells = self._first_of_tables + cells
        self._stats = [Role.STAT.of(running.name) for running in spec.running]
        self._moved: dict[str, int] = {}
        self._parameter = KernelParameter(np.zeros(1 + 2 * _WORDS_IN_A_LAUNCH, np.int64))
        #: A graph's replay changes the words behind our back, so from then on all must be sent.
        self.has_graphs = False

    def gradient_cells(self, part: Part | None) -> tuple[Array, Array]:
        """The cells of a part's gradients, and for each the number of its parameter."""
        chosen = np.isin(self._owners, part.tensors) if part else slice(None)
        return self._gradient_cells[chosen], self._owners[chosen]

    def relocate(self, addresses: Mapping[str, int]) -> None:
        self._moved |= addresses

    def forget(self, option: str, rows: slice) -> slice:
        """Return the cells of entries that the caller overwrites, and mark them as changed."""
        first = self._options.starts[option]
        cells = slice(first + rows.start, first + rows.stop)
        # Any word but the option's own makes the next upload send it.
        self._on_device[cells] = ~self._option_words[cells]
        return cells

    def send(self, batch: Batch, gradient_cells: tuple[Array, Array], stream: int) -> None:
        """Upload a batch's addresses and options, and the addresses of tensors that moved."""
        cells, owners = gradient_cells
        wanted, symbols = [(cells, batch.addresses[owners])], dict(self._moved)
        # A step's first part has the scalars, and its numbers cannot change after that.
        if batch.has_scalars:
            symbols[IS_EARLY] = int(batch.is_early)
            for name, option in self._options.arrays.items():
                self._option_views[name][...] = option
            wanted.append((self._option_cells, self._option_words))
            for name in self._stats:
                stat = batch.stats.get(name)
                symbols[name] = 0 if stat is None else stat.ctypes.data
                symbols[ROWS + name] = 0 if stat is None else len(stat)
        for symbol, address in symbols.items():
            own = self._tables.links.get(symbol)
            if own is not None:
                wanted.append((self._first_of_tables + own, self._tables.image[own] + address))
        all_cells, values = map(np.concatenate, zip(*wanted, strict=True))
        self._write(all_cells, values, stream)
        if not self.has_graphs:
            self._moved.clear()

    def _write(self, cells: Array, values: Array, stream: int) -> None:
        """Launch the kernel that writes these values, for the cells that do not hold them yet."""
        if not self.has_graphs:
            (changed,) = (self._on_device[cells] != values).nonzero()
            cells, values = cells[changed], values[changed]
        words, most = self._parameter.words, _WORDS_IN_A_LAUNCH
        for first in range(0, len(cells), most):
            some = slice(first, first + most)
            words[0] = count = len(cells[some])
            words[1 : 1 + count] = self._address + 8 * cells[some]
            words[1 + most : 1 + most + count] = values[some]
            cuda_driver.launch(self._write_words, 1, _THREADS, stream, self._parameter)
            self._on_device[cells[some]] = values[some]
