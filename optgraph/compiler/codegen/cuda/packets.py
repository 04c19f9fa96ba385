"""A thread's packet: a few neighbouring elements, which it loads and stores in one access.

The next thread takes the next packet, so a warp's accesses are coalesced. With four lanes:

    elements   0 1 2 3   4 5 6 7   ...   124 125 126 127
    thread     0         1               31
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.cuda.threads import Threads
from optgraph.compiler.codegen.emitter import (
    Emitter,
    Expr,
    Memory,
    Value,
    ceil_div,
    i64,
    machine_type,
    quotient,
)
from optgraph.compiler.codegen.lowering.elements import Case, Elements, Operands

_ACCESS_BYTES = 16
_WORD_BYTES = 4


class Packets:
    """Goes through the elements of some operands, `lanes` at a time.

    Each method yields the `Elements` of one position after another, for the caller to work on.
    """

    def __init__(self, threads: Threads, case: Case, operands: Operands, lanes: int) -> None:
        self._threads, self._case, self._operands, self._lanes = threads, case, operands, lanes
        self._memories = {
            name: memory
            for name, memory in operands.tensors.items()
            if isinstance(memory, Memory) and lanes * dtypes.itemsize(memory.dtype) >= _WORD_BYTES
        }
        # The rows of a statistic lie at any distance, and are small.
        if any(argument.role == "stacked" for argument in case.kernel.arguments):
            self._memories = {}

    def are_aligned(self) -> Expr:
        """Whether every tensor's address is aligned for the wide accesses of `whole`."""
        offsets = (
            tirx.BitwiseAnd(memory.address, i64(_access_bytes(memory, self._lanes) - 1))
            for memory in self._memories.values()
        )
        return self._threads.let(tirx.EQ(functools.reduce(tirx.BitwiseOr, offsets, i64(0)), i64(0)))

    def whole(self, first: Expr) -> Iterator[Elements]:
        """The elements of the packet at `first`, which must be aligned and within the tensors."""
        threads, lanes = self._threads, self._lanes
        packets = {name: _Packet(threads, x, first, lanes) for name, x in self._memories.items()}
        operands = replace(self._operands, tensors=self._operands.tensors | packets)
        for lane in range(lanes):
            for packet in packets.values():
                packet.lane = lane
            yield Elements(threads, self._case, operands, threads.let(first + lane), 1)
        for packet in packets.values():
            packet.flush()

    def guarded(self, first: Expr, count: Expr) -> Iterator[Elements]:
        """Those of one packet's elements that come before `count`, each in an access of its own."""
        for lane in range(self._lanes):
            index = self._threads.let(first + lane, "index")
            with self._threads.when(index < count):
                yield Elements(self._threads, self._case, self._operands, index, 1)

    def in_fixed_order(self, count: Expr, member: Expr, team: Expr) -> Iterator[Elements]:
        """One thread's share of `count` elements. It is the same share whatever their alignment."""
        threads, lanes = self._threads, self._lanes
        whole = threads.let(tirx.Select(self.are_aligned(), quotient(count, lanes), i64(0)))
        with threads.stride(member, whole, team) as number:
            yield from self.whole(threads.let(number * lanes))
        following = member + threads.turns(member, whole, team) * team
        with (
            threads.stride(following, ceil_div(count, lanes), team) as number,
            threads.loop(i64(lanes)) as lane,
        ):
            index = threads.let(number * lanes + lane, "index")
            with threads.when(index < count):
                yield Elements(threads, self._case, self._operands, index, 1)


def lanes_for(operands: Operands) -> int:
    """The elements in a packet: as many of the widest type as fill one access.

    Two accesses for each thread would not be coalesced.
    """
    memories = (x for x in operands.tensors.values() if isinstance(x, Memory))
    return _ACCESS_BYTES // max(dtypes.itemsize(memory.dtype) for memory in memories)


def _access_bytes(memory: Memory, lanes: int) -> int:
    return min(lanes * dtypes.itemsize(memory.dtype), _ACCESS_BYTES)


class _Packet:
    """One thread's elements of a tensor, in registers. Reads and writes are those of `lane`."""

    def __init__(self, emitter: Emitter, memory: Memory, first: Expr, lanes: int) -> None:
        self._emitter, self._memory, self._first = emitter, memory, first
        self.dtype, self.lane = memory.dtype, 0
        self._size = dtypes.itemsize(memory.dtype)
        word_bytes = max(self._size, _WORD_BYTES)
        self._word = f"uint{8 * word_bytes}"
        # The words in an access, and the first word of each.
        self._width = _access_bytes(memory, lanes) // word_bytes
        self._accesses = range(0, lanes * self._size // word_bytes, self._width)
        self._loaded: list[Expr] = []
        self._results: list[Expr] = []

    @functools.cached_property
    def _words(self) -> Memory:
        return Memory(self._emitter, self._memory.address_of(self._first), self._word, "packet")

    def load(self, index: Expr, lanes: int = 1) -> Value:
        if not self._loaded:
            self._loaded = [self._words.load(i64(at), self._width).expr for at in self._accesses]
            if self._width > 1:
                places = range(self._width)
                self._loaded = [tirx.Shuffle([x], [n]) for x in self._loaded for n in places]
        if self._size >= _WORD_BYTES:
            expr = tirx.reinterpret(self.dtype, self._loaded[self.lane])
        else:
            word, place = divmod(self.lane, _WORD_BYTES // self._size)
            shifted = tirx.RShift(self._loaded[word], self._shift(place))
            expr = tirx.Cast(machine_type(self.dtype), shifted)
        return self._emitter.bind(Value(expr, self.dtype))

    def store(self, index: Expr, value: Value) -> None:
        if self._size >= _WORD_BYTES:
            word = tirx.reinterpret(self._word, value.expr)
        else:
            word = tirx.Cast(self._word, value.expr)
        self._results.append(self._emitter.let(word))

    def flush(self) -> None:
        """Write the values that all lanes have stored to memory, in wide accesses."""
        words, size = self._results, self._size
        if not words:
            return
        while size < _WORD_BYTES:
            words = [
                tirx.call_pure_extern("uint32", f"join_{8 * size}_bits", low, high)
                for low, high in zip(words[::2], words[1::2], strict=True)
            ]
            size *= 2
        for at in self._accesses:
            own = words[at : at + self._width]
            vector = tirx.Shuffle(own, list(range(self._width))) if self._width > 1 else own[0]
            self._words.store(i64(at), Value(vector, self._word, self._width))

    def _shift(self, place: int) -> Expr:
        return tirx.const(8 * self._size * place, "uint32")
