"""How a matrix rule sees a tensor: as [..., rows, columns], one matrix or a batch of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

# The lengths that a value's last two axes can have: these names, or a whole number as text.
ROWS, COLUMNS, ONE = "rows", "columns", "1"
Extent: TypeAlias = tuple[str, str]
# The rows and columns of each matrix that `split_rows` makes of a tensor.
Pieces: TypeAlias = tuple[tuple[int, int], ...]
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


def of_transpose(extent: Extent) -> Extent:
    """The extent in which a value is held, if a rule sees its tensor transposed."""
    swapped = {ROWS: COLUMNS, COLUMNS: ROWS}
    return swapped.get(extent[1], extent[1]), swapped.get(extent[0], extent[0])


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
    # The slots of any other extent than those and the tensor's own.
    other_states: tuple[tuple[str, Extent], ...] = ()
    # With `split_rows`, the rows and columns of each matrix that the tensor holds. A slot without
    # the tensor's shape is then one column, which holds that of each of these pieces in turn.
    pieces: Pieces = ()

    @classmethod
    def with_states(
        cls,
        batch_axes: int,
        extents: Mapping[str, Extent],
        pieces: Pieces = (),
    ) -> Self:
        """The view of a tensor whose slots have these extents."""
        rows, columns = (tuple(key for key, x in extents.items() if x == y) for y in (ROW, COLUMN))
        others = tuple((key, x) for key, x in extents.items() if x not in (ELEMENT, ROW, COLUMN))
        return cls(batch_axes, rows, columns, others, pieces)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        others = tuple((key, (a, b)) for key, (a, b) in content.get("other_states", ()))
        pieces = tuple((int(rows), int(columns)) for rows, columns in content.get("pieces", ()))
        rows, columns = (tuple(content[key]) for key in ("row_states", "column_states"))
        return cls(int(content["batch_axes"]), rows, columns, others, pieces)

    def as_json(self) -> dict[str, Any]:
        """Its fields for a graph's metadata. The last two are left out while they are empty."""
        return {k: x for k, x in vars(self).items() if x or k not in ("other_states", "pieces")}

    @property
    def has_states_by_column(self) -> bool:
        """Whether a slot besides the tensor's own depends on the order of the columns."""
        return bool(self.column_states) or any(
            self.pieces or COLUMNS in extent for _, extent in self.other_states
        )

    def extent_of(self, slot: str) -> Extent:
        if slot in self.row_states:
            return ROW
        return COLUMN if slot in self.column_states else dict(self.other_states).get(slot, ELEMENT)

    def seen(
        self, shape: tuple[int, ...], extent: Extent = ELEMENT, all_rows: int | None = None
    ) -> tuple[int, ...]:
        """The shape of a value with this extent, for a tensor of that shape.

        If the tensor is a shard, `all_rows` is the first length of the whole. Only a value's first
        axis is divided among the ranks.
        """
        batch, rest = shape[: self.batch_axes], shape[self.batch_axes :]
        own = {ROWS: math.prod(rest[:1]), COLUMNS: math.prod(rest[1:])}
        whole = own if all_rows is None or batch else own | {ROWS: all_rows}
        return (*batch, length_of(extent[0], own), length_of(extent[1], whole))

    def shape_of(
        self, slot: str, shape: tuple[int, ...], all_rows: int | None = None
    ) -> tuple[int, ...]:
        """The shape in which a slot is stored, for a tensor of this shape. See `seen`."""
        extent = self.extent_of(slot)
        return shape if extent == ELEMENT else self.seen(shape, extent, all_rows)

    def is_tall(self, shape: tuple[int, ...]) -> bool:
        *_, rows, columns = self.seen(shape)
        return rows > columns


def length_of(name: str, lengths: Mapping[str, int]) -> int:
    """The value of a length, which is a number or else among `lengths`."""
    return int(name) if name.isdigit() else lengths[name]


@dataclass(frozen=True)
class Shards:
    """How ranks have divided a tensor along its first axis."""

    # Their numbers in the whole run, the length that each holds, and this one's place among them.
    ranks: tuple[int, ...]
    lengths: tuple[int, ...]
    own: int
