"""How a GPU likes its work divided into tasks, each of which is one block of threads.

A team is the threads that share one sum. Its size fixes the order of that sum, so it follows from
the shape alone. `compiler/codegen/cuda/sums.py` has the kernels.
"""

import math
from dataclasses import dataclass
from typing import Self

from optgraph.base import dtypes
from optgraph.format.plan import (
    BAND,
    CUDA_ROW_LANES,
    CUDA_THREADS,
    CUDA_TILE,
    FOLD,
    LIBRARY_PRODUCT,
    NO_TEAM,
    WARP,
    Kernel,
)
from optgraph.format.spec import Parameter, Spec
from optgraph.runtime.backends.division import Division, Share, StageShape, count_of

# Many short tasks end together, but each takes room in the table and time to find its operands.
_WANTED_TASKS, _LEAST_CHUNK, _LARGEST_CHUNK = 1 << 14, 1 << 12, 1 << 15
# Each phase of a wave is a launch, and should fill the card. A wave's scratch memory may be a fifth
# of what the matrices and their state take, within these bounds.
_WAVE_SHARE, _LEAST_WAVE_BYTES, _MOST_WAVE_BYTES = 5, 512 << 20, 2 << 30
# A team grows beyond a warp only while each thread keeps this many loads to overlap.
_LOADS_OF_A_THREAD = 4


@dataclass(frozen=True)
class CudaDivision(Division):
    """The sizes of a GPU's tasks, and of the teams of threads in them."""

    caches_waves = False
    has_tasks_for_totals = True
    tile = CUDA_TILE
    most_table_tasks, least_table_chunk = 1024, _LEAST_CHUNK

    @classmethod
    def fitting(cls, spec: Spec) -> Self:
        """The division that gives this model's sweeps enough tasks to fill a card."""
        elements = sum(parameter.size for parameter in spec.parameters)
        chunk = _power_of_two(elements // _WANTED_TASKS)
        wave_bytes = sum(_bytes_held(p) for p in spec.parameters if p.matrices) // _WAVE_SHARE
        return cls(
            min(max(chunk, _LEAST_CHUNK), _LARGEST_CHUNK),
            min(max(wave_bytes, _LEAST_WAVE_BYTES), _MOST_WAVE_BYTES),
        )

    def shares(self, kernel: Kernel, shape: StageShape) -> list[Share]:
        batch, rows, columns, depth = shape
        if kernel.kind == "sweep":
            return [Share(batch * rows * columns, self.sweep_chunk, depth)]
        if kernel.kind == "rows":
            return self._by_rows(kernel, batch, rows, columns)
        if kernel.kind == FOLD:
            return [_fold(batch, parts=rows, width=columns)]
        if kernel.kind == LIBRARY_PRODUCT:
            return [Share(1, 1, depth)]
        return super().shares(kernel, shape)

    def _by_rows(self, kernel: Kernel, batch: int, rows: int, columns: int) -> list[Share]:
        """Divide a stage that goes by rows: a team for each row, and threads to sum down bands."""
        written = {kernel.arguments[place].layout for place in kernel.writes if place is not None}
        packets = count_of(columns, CUDA_ROW_LANES)
        shares = []
        if written - {"band sums"}:
            for_all_packets = min(_power_of_two(packets), WARP)
            team = max(for_all_packets, _power_of_two(packets // _LOADS_OF_A_THREAD))
            team = min(team, CUDA_THREADS)
            teams = CUDA_THREADS // team
            turns = count_of(self.sweep_chunk, teams * max(columns, team * CUDA_ROW_LANES))
            shares.append(Share(batch * rows if columns else 0, teams * turns, team))
        if "band sums" in written:
            shares.append(Share(batch * count_of(rows, BAND) * packets, CUDA_THREADS, NO_TEAM))
        return shares


def _bytes_held(parameter: Parameter) -> int:
    """The bytes of a weight and all of its state."""
    slots = {"param": parameter.dtype} | parameter.slots
    return sum(math.prod(parameter.shape_of(x)) * dtypes.itemsize(slots[x]) for x in slots)


def _fold(batch: int, parts: int, width: int) -> Share:
    """Divide the stage that adds up `parts` partial sums for each of `width` columns."""
    # Neighbouring teams read neighbouring sums, so there must be enough to fill an access.
    largest = CUDA_THREADS // min(_power_of_two(width), 8)
    team = min(_power_of_two(parts // _LOADS_OF_A_THREAD), largest)
    return Share(batch * width, CUDA_THREADS // team, team)


def _power_of_two(least: int) -> int:
    """The smallest power of two that is not under `least`."""
    return 1 << max(least - 1, 0).bit_length()
