"""How a device likes its work divided into tasks. This is the CPU's way."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

from optgraph.base.dtypes import Array
from optgraph.format.plan import BAND, CHUNK, CPU_TILE, FOLD, Kernel
from optgraph.format.spec import Parameter

# The batch, the rows and the columns that a stage walks, and the length of a product's sums.
StageShape: TypeAlias = tuple[int, int, int, int]
_Length = TypeVar("_Length", int, Array)


class Share(NamedTuple):
    """Some of a stage's work. A unit is what its kernel counts: an element, a band or a tile."""

    units: int
    units_in_a_task: int
    # For the end of its call: a product's depth, or a team's size on a GPU.
    last_word: int


@dataclass(frozen=True)
class Division:
    """The sizes of a device's tasks and waves. Neither changes a result."""

    sweep_chunk: int = CHUNK
    # Matrices are worked on together, in waves of about this many bytes.
    wave_bytes: int = 16 << 20

    # Whether a wave should stay in the cache, so that its tensors count beside its scratch memory.
    caches_waves: ClassVar[bool] = True
    # Whether each tensor's chunk sums are added up by a task of their own, before the scalars.
    has_tasks_for_totals: ClassVar[bool] = False
    tile: ClassVar[int] = CPU_TILE
    # A table has at most this many tasks, however large it is, and each has at least this many of
    # its elements. These fix the order in which its sums are taken.
    most_table_tasks: ClassVar[int] = 32
    least_table_chunk: ClassVar[int] = CHUNK

    def table_rows(self, parameter: Parameter) -> Share:
        """Divide the rows of a table whose gradient is sparse."""
        rows = parameter.shape[0] if parameter.size else 0
        tasks = min(count_of(parameter.size, self.least_table_chunk), self.most_table_tasks)
        return Share(rows, count_of(rows, tasks) if rows else 1, 0)

    def shares(self, kernel: Kernel, shape: StageShape) -> list[Share]:
        """Divide one stage of a matrix rule, for a tensor of this shape."""
        batch, rows, columns, depth = shape
        tile = self.tile
        bands = count_of(rows, BAND) if columns else 0
        units, elements_in_a_unit = {
            "sweep": (batch * rows * columns, 1),
            "rows": (batch * bands, min(rows, BAND) * columns),
            FOLD: (batch * columns, rows),
            # A product does many operations in the time that an element takes to arrive.
            "product": (
                batch * count_of(rows, tile) * count_of(columns, tile),
                min(rows, tile) * min(columns, tile) * depth // 32,
            ),
        }[kernel.kind]
        return [Share(units, max(CHUNK // max(elements_in_a_unit, 1), 1), depth)]


def count_of(length: _Length, each: int | _Length) -> _Length:
    """How many pieces of `each` cover `length`."""
    return -(-length // each)
