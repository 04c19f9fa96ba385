"""How a matrix rule sees a tensor: as [..., rows, columns], one matrix or a batch of them."""

import math
from dataclasses import dataclass
from typing import TypeAlias

# The lengths that a value's last two axes can have. Each is known only by its name.
ROWS, COLUMNS, ONE = "rows", "columns", "1"
Extent: TypeAlias = tuple[str, str]
ELEMENT, ROW, COLUMN = (ROWS, COLUMNS), (ROWS, ONE), (ONE, COLUMNS)


def shown(extent: Extent) -> str:
    """An extent as messages write it, such as "[rows, 1]"."""
    return f"[{', '.join(extent)}]"


def broadcast(*extents: Extent | None) -> Extent | None:
    """The extent of an element-wise result. A scalar has the extent None."""
    known = [extent for extent in extents if extent]
    axes = [set(lengths) - {ONE} for lengths in zip(*known, strict=True)]
    if any(len(lengths) > 1 for lengths in axes):
        raise ValueError(f"the shapes {' and '.join(map(shown, dict.fromkeys(known)))} do not fit")
    return (min(axes[0], default=ONE), min(axes[1], default=ONE)) if known else None


def product(left: Extent, right: Extent) -> Extent:
    """The extent of a matrix product."""
    if left[1] != right[0]:
        raise ValueError(f"{shown(left)} cannot be multiplied by {shown(right)}")
    return left[0], right[1]


@dataclass(frozen=True)
class Matrices:
    """How one tensor's axes divide into a batch, rows and columns, and the shapes of its slots."""

    # The leading axes that count matrices. The next has the rows, and all the rest the columns.
    batch_axes: int = 0
    # The slots with one value for each row, and for each column.
    row_states: tuple[str, ...] = ()
    column_states: tuple[str, ...] = ()

    def extent_of(self, slot: str) -> Extent:
        return ROW if slot in self.row_states else COLUMN if slot in self.column_states else ELEMENT

    def seen(self, shape: tuple[int, ...], extent: Extent = ELEMENT) -> tuple[int, ...]:
        """The shape of a value with this extent, for a tensor of that shape."""
        batch, rest = shape[: self.batch_axes], shape[self.batch_axes :]
        lengths = {ROWS: math.prod(rest[:1]), COLUMNS: math.prod(rest[1:]), ONE: 1}
        return (*batch, *(lengths[axis] for axis in extent))

    def shape_of(self, slot: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which a slot is stored, for a tensor of this shape."""
        extent = self.extent_of(slot)
        return shape if extent == ELEMENT else self.seen(shape, extent)

    def is_tall(self, shape: tuple[int, ...]) -> bool:
        *_, rows, columns = self.seen(shape)
        return rows > columns


@dataclass(frozen=True)
class Shards:
    """How ranks have divided a tensor along its first axis."""

    # Their numbers in the whole run, the length that each holds, and this one's place among them.
    ranks: tuple[int, ...]
    lengths: tuple[int, ...]
    own: int
