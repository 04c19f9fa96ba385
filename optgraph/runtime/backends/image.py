"""A block of words under construction, and the cells in it that will hold addresses."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base.dtypes import Array

WORD = 8


class OfEachTensor(NamedTuple):
    """Stands for a symbol of each tensor, which is this prefix and then the tensor's name."""

    prefix: str


# A word of some rows: a symbol or None, and what is added to its address, in all rows or in each.
Word: TypeAlias = tuple[str | OfEachTensor | None, int | Array]


class Image:
    """Collects arrays and rows of words. `names` has the tensors' names, by their numbers."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        #: How many words it has so far.
        self.length = 0
        self._pieces: list[Array] = []
        self._cells: dict[str, list[Array]] = {}
        # By a prefix: cells, each array of them beside the numbers of their tensors.
        self._tensor_cells: dict[str, list[tuple[Array, Array]]] = {}

    def append(self, array: Array) -> int:
        """Add an array, in whole words. Returns its offset in bytes."""
        data = array.tobytes()
        self._pieces.append(np.frombuffer(data + bytes(-len(data) % WORD), np.int64))
        offset = WORD * self.length
        self.length += len(self._pieces[-1])
        return offset

    def append_rows(self, words: Sequence[Word], tensors: Array) -> Array:
        """Add a row of these words for each of the tensors. Returns the rows' offsets in bytes."""
        rows = np.empty((len(tensors), len(words)), np.int64)
        cells = np.arange(self.length, self.length + rows.size).reshape(rows.shape)
        for place, (symbol, number) in enumerate(words):
            rows[:, place] = number
            if isinstance(symbol, OfEachTensor):
                self._tensor_cells.setdefault(symbol.prefix, []).append((cells[:, place], tensors))
            elif symbol:
                self.list_cells(symbol, cells[:, place])
        self.append(rows)
        return WORD * cells[:, 0]

    def list_cells(self, symbol: str, cells: Array) -> None:
        """Note that the address of a symbol is to be added to these cells."""
        self._cells.setdefault(symbol, []).append(cells)

    def words(self) -> Array:
        return np.concatenate(self._pieces)

    def links(self) -> dict[str, Array]:
        """For each symbol, the cells to which its address is added."""
        links = {symbol: np.concatenate(cells) for symbol, cells in self._cells.items()}
        for prefix, pairs in self._tensor_cells.items():
            cells, tensors = map(np.concatenate, zip(*pairs, strict=True))
            order = np.argsort(tensors, kind="stable")
            cells = cells[order]
            numbers, firsts = np.unique(tensors[order], return_index=True)
            spans = itertools.pairwise([*firsts.tolist(), len(cells)])
            for number, (first, end) in zip(numbers.tolist(), spans, strict=True):
                links[prefix + self._names[number]] = cells[first:end]
        return links
