"""Matrix rules' stages laid out for given shapes: their order, their scratch memory, their ranks.

Tensors go in waves. Those of a wave run each phase together, and the next wave reuses their memory.
Tensors of one kind and shape differ only in where their scratch memory starts, so their stages are
laid out once for them all.

Of a sharded tensor, each rank runs the stages that touch its own part. One rank, its owner, runs
all the others, so it is sent what those read and sends back what they make. For Muon on two ranks,
with rank 0 as the owner:

    both ranks   update the momentum of their own rows, into scratch memory
    transfer     rank 1 sends its rows to rank 0
    rank 0       runs the Newton-Schulz products on the whole matrix
    transfer     rank 0 sends rank 1 its rows of the result
    both ranks   update their own rows of the weight
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from optgraph.base import dtypes
from optgraph.format.matrices import COLUMNS, ROWS, Shards, length_of
from optgraph.format.plan import (
    BAND,
    BANDS,
    BATCH,
    OWN_BANDS,
    Buffer,
    Call,
    Length,
    Pipeline,
    Stage,
)
from optgraph.format.spec import Parameter
from optgraph.runtime.arrays.layout import ALIGNMENT
from optgraph.runtime.backends.backend import Transfer
from optgraph.runtime.backends.division import Division, StageShape, count_of

# The ranks must agree on the waves, whatever their devices and threads.
_SHARDED = Division(wave_bytes=64 << 20)


class Placed(NamedTuple):
    """A stage of one tensor."""

    stage: Stage
    shape: StageShape
    # For each operand: the offset of a buffer in scratch memory, or the value of a length.
    numbers: tuple[int, ...]

    def moved(self, start: int) -> "Placed":
        """The same stage, for a tensor whose scratch memory begins `start` bytes later."""
        pairs = zip(self.stage.operands, self.numbers, strict=True)
        return self._replace(
            numbers=tuple(n + start if x.kind == "buffer" else n for x, n in pairs)
        )


class Member(NamedTuple):
    """Where one tensor lies in the waves."""

    # Its number among the parameters.
    tensor: int
    # Its place among all the tensors of all the waves, and the number of its wave's first phase.
    place: int
    first_phase: int
    # The offset of its scratch memory.
    start: int


@dataclass
class Layout:
    """This rank's work on the tensors of one kind and shape that have one owner.

    Its phases count from a member's first, and its offsets from the start of a member's memory.
    """

    call: Call
    stages: list[tuple[int, Placed]]
    # Each with the phase that it must precede, and without its tensor's name.
    transfers: list[tuple[int, Transfer]]
    scratch_bytes: int
    members: list[Member] = field(default_factory=list)


class Waves(NamedTuple):
    """All the work of a step's matrix rules."""

    layouts: list[Layout]
    # For each phase, the transfers that must come before it.
    transfers: list[list[Transfer]]
    scratch_bytes: int


class _Tensor(NamedTuple):
    number: int
    name: str
    shape: "_Shape"


def lay_out(tensors: Iterable[tuple[int, Parameter, Call, Pipeline]], division: Division) -> Waves:
    """Place the stages of these tensors, each of which comes with its number."""
    shapes: dict[Hashable, _Shape] = {}
    by_ranks: dict[tuple[int, ...], list[_Tensor]] = {}
    for number, parameter, call, pipeline in tensors:
        # The tensors of a kind have one and the same call, which is slow to compare.
        key = id(call), parameter.shape, parameter.matrices, parameter.shards
        shape = shapes.get(key)
        if shape is None:
            shape = shapes[key] = _Shape(parameter, call, pipeline)
        if shape.size:
            tensor = _Tensor(number, parameter.name, shape)
            by_ranks.setdefault(shape.shards.ranks, []).append(tensor)

    layouts: dict[tuple[_Shape, int], Layout] = {}
    transfers: list[list[Transfer]] = []
    scratch_bytes = place = 0
    for ranks, members in by_ranks.items():
        for wave in _waves(members, len(ranks), division if len(ranks) == 1 else _SHARDED):
            first_phase, used = len(transfers), 0
            length = max(len(tensor.shape.pipeline.phases) for tensor, _ in wave)
            transfers += [[] for _ in range(length)]
            for (number, name, shape), owner in wave:
                if (shape, owner) not in layouts:
                    layouts[shape, owner] = shape.layout(owner)
                layout = layouts[shape, owner]
                layout.members.append(Member(number, place, first_phase, used))
                for phase, x in layout.transfers:
                    own = x._replace(tensor=name, start=used + x.start, end=used + x.end)
                    transfers[first_phase + phase].append(own)
                used, place = used + layout.scratch_bytes, place + 1
            scratch_bytes = max(scratch_bytes, used)
    return Waves(list(layouts.values()), transfers, scratch_bytes)


def _waves(
    tensors: list[_Tensor], ranks: int, division: Division
) -> Iterator[list[tuple[_Tensor, int]]]:
    """Group tensors into waves, and give each tensor the least loaded rank as its owner.

    Like sizes go together, so that the owners end together and a library can batch the products.
    """

    def bytes_of(tensor: _Tensor) -> int:
        own_bytes = 8 * tensor.shape.size if division.caches_waves else 0
        return tensor.shape.scratch_bytes + own_bytes

    wave: list[tuple[_Tensor, int]] = []
    loads = [0] * ranks
    for tensor in sorted(tensors, key=lambda x: (-bytes_of(x), x.shape.rows)):
        if min(loads) and min(loads) + bytes_of(tensor) > division.wave_bytes:
            yield wave
            wave, loads = [], [0] * ranks
        owner = loads.index(min(loads))
        wave.append((tensor, owner))
        loads[owner] += bytes_of(tensor)
    yield wave


class _Shape:
    """The shape of a matrix rule's tensor: the lengths of each rank's shard, and of the whole."""

    def __init__(self, parameter: Parameter, call: Call, pipeline: Pipeline) -> None:
        assert parameter.matrices
        self._call, self.pipeline = call, pipeline
        self.shards = parameter.shards or Shards((0,), (math.prod(parameter.shape[:1]),), 0)
        seen = (parameter.matrices.seen((n, *parameter.shape[1:])) for n in self.shards.lengths)
        self._is_by_batch = parameter.matrices.batch_axes > 0
        # The lengths that the ranks divide among them.
        self._divided = (BATCH,) if self._is_by_batch else (ROWS, OWN_BANDS)
        parts = [_named_lengths(math.prod(x[:-2]), *x[-2:]) for x in seen]
        whole = parts[0] | {x: sum(part[x] for part in parts) for x in self._divided}
        self._parts = [_Lengths(part, whole) for part in parts]
        self._whole = _Lengths(whole, whole)
        self.size, self.rows = self._whole.product((BATCH, ROWS, COLUMNS)), whole[ROWS]

    @functools.cached_property
    def scratch_bytes(self) -> int:
        places = {buffer.place: buffer for buffer in self.pipeline.buffers}
        return sum(_bytes(x, self._whole) for x in places.values())

    def layout(self, owner: int) -> Layout:
        """This rank's stages and transfers, for a tensor of this shape with this owner."""
        stages = [
            (number, stage) for number, phase in enumerate(self.pipeline.phases) for stage in phase
        ]
        is_owner = self.shards.own == owner
        own_stages = [(n, stage) for n, stage in stages if is_owner or self._is_local(stage)]
        # By a buffer's place, its offset in scratch memory. The owner has room for the whole.
        starts: dict[int, int] = {}
        used = 0
        for _, stage in own_stages:
            for buffer in (self.pipeline.buffers[index] for index in _buffers_of(stage)):
                if buffer.place not in starts:
                    size = _bytes(buffer, self._whole if is_owner else self._parts[self.shards.own])
                    starts[buffer.place] = used
                    used += count_of(size, ALIGNMENT) * ALIGNMENT
        placed = [(number, self._placed(stage, starts, owner)) for number, stage in own_stages]
        transfers = list(self._transfers(stages, starts, owner)) if len(self._parts) > 1 else []
        return Layout(self._call, placed, transfers, used)

    def _placed(self, stage: Stage, starts: dict[int, int], owner: int) -> Placed:
        """A stage with the lengths and the offsets that it has on this rank."""
        own, is_local = self.shards.own, self._is_local(stage)
        numbers = []
        for operand in stage.operands:
            if operand.kind == "buffer":
                buffer = self.pipeline.buffers[operand.index]
                start, _ = self._span(buffer, own if is_local else 0, starts, owner)
                numbers.append(start + operand.offset * dtypes.itemsize(buffer.dtype))
            else:
                numbers.append(self._whole.product(operand.length))
        lengths = self._parts[own] if is_local else self._whole
        shape = *lengths.of(*stage.shape), self._whole.product(stage.depth)
        return Placed(stage, shape, tuple(numbers))

    def _transfers(
        self, stages: list[tuple[int, Stage]], starts: dict[int, int], owner: int
    ) -> Iterator[tuple[int, Transfer]]:
        """Send each buffer that passes between local stages and the owner's, once it is made."""
        own, is_owner = self.shards.own, self.shards.own == owner
        # The ranks whose parts this one sends or receives.
        ranks = [rank for rank in range(len(self._parts)) if rank != owner] if is_owner else [own]
        makers = {index: (number, stage) for number, stage in stages for index in stage.writes}
        crossed = set()
        for _, stage in stages:
            is_read_locally = self._is_local(stage)
            for index in _buffers_of(stage):
                (made_in, maker), buffer = makers[index], self.pipeline.buffers[index]
                if index in crossed or self._is_local(maker) == is_read_locally:
                    continue
                crossed.add(index)
                if not is_read_locally and not self._is_divided(buffer):
                    continue  # Every rank has made all of it, the owner too.
                is_sent = is_owner if is_read_locally else not is_owner
                for rank in ranks:
                    peer = self.shards.ranks[rank if is_owner else owner]
                    start, end = self._span(buffer, rank, starts, owner)
                    if start < end:
                        yield made_in + 1, Transfer("", peer, is_sent, start, end)

    def _span(
        self, buffer: Buffer, rank: int, starts: dict[int, int], owner: int
    ) -> tuple[int, int]:
        """Where in this rank's scratch memory another rank's part of a buffer starts and ends."""
        start = starts[buffer.place]
        if self.shards.own == owner and self._is_divided(buffer):
            start += sum(_bytes(buffer, earlier) for earlier in self._parts[:rank])
        return start, start + _bytes(buffer, self._parts[rank])

    def _is_local(self, stage: Stage) -> bool:
        """Whether every rank runs this stage on its own shard. If not, only the owner runs it."""
        if self._is_by_batch:  # Each matrix is whole on some rank.
            return stage.shape[0] == (BATCH,)
        return any(operand.kind == "tensor" for operand in stage.operands)

    def _is_divided(self, buffer: Buffer) -> bool:
        """Whether each rank has only its own part of a buffer."""
        return buffer.shape[0 if self._is_by_batch else 1] in self._divided


def _named_lengths(batch: int, rows: int, columns: int) -> dict[str, int]:
    return {BATCH: batch, ROWS: rows, COLUMNS: columns, OWN_BANDS: count_of(rows, BAND)}


class _Lengths(NamedTuple):
    """The lengths in which a pipeline gives its shapes: those of one shard, and of the whole."""

    own: dict[str, int]
    whole: dict[str, int]

    def product(self, length: Length) -> int:
        return math.prod(_value_of(name, self.own) for name in length)

    def of(self, batch: Length, rows: Length, columns: Length) -> tuple[int, int, int]:
        """The shape of this shard's part of a value. Its last axis is never divided."""
        width = math.prod(_value_of(name, self.whole) for name in columns)
        return self.product(batch), self.product(rows), width


def _value_of(name: str, lengths: dict[str, int]) -> int:
    length = length_of(name.removeprefix(BANDS), lengths)
    return count_of(length, BAND) if name.startswith(BANDS) else length


def _bytes(buffer: Buffer, lengths: _Lengths) -> int:
    shape = lengths.of(*((name,) for name in buffer.shape))
    return math.prod(shape) * dtypes.itemsize(buffer.dtype)


def _buffers_of(stage: Stage) -> list[int]:
    return [operand.index for operand in stage.operands if operand.kind == "buffer"]
