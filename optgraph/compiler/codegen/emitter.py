"""Write TVM IR statement by statement, with typed access to raw memory.

An `Emitter` collects the statements, and its `with` blocks become loops and branches:

    source = Memory(emitter, address, "float32")
    with emitter.loop(count) as index:
        total.add(source.load(index))
"""

import abc
import contextlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from optgraph.base import dtypes

# TVM has no type annotations, so these names only tell the reader what is meant.
Expr: TypeAlias = Any
Statement: TypeAlias = Any
Buffer: TypeAlias = Any
PrimFunc: TypeAlias = Any

# These are kept as their bits, and converted by `arithmetic/casts.py`.
_CARRIERS = {"bfloat16": "uint16", "float16": "uint16"}
_LARGEST_EXPRESSION = 40


@dataclass(frozen=True)
class Value:
    """One number, or several in the lanes of a vector."""

    expr: Expr
    dtype: str
    lanes: int = 1
    # Whether it is a float64 that came from a narrower float. The product of two such is exact.
    widened: bool = False
    # How many operators it would have if every variable in it were replaced by its definition.
    size: int = 1
    # Whether it comes from a rounding, which leaves only the canonical NaN.
    rounded: bool = False


def machine_type(dtype: str, lanes: int = 1) -> str:
    """TVM's name for the type that holds `lanes` numbers of a dtype, such as "uint16x8"."""
    carrier = _CARRIERS.get(dtype, dtype)
    return carrier if lanes == 1 else f"{carrier}x{lanes}"


def i64(number: int) -> Expr:
    return tirx.const(int(number), "int64")


def quotient(a: Expr, b: Expr | int) -> Expr:
    return tirx.truncdiv(a, i64(b) if isinstance(b, int) else b)


def ceil_div(length: Expr, each: int) -> Expr:
    return quotient(length + (each - 1), each)


def minimum(a: Expr, b: Expr | int) -> Expr:
    return tirx.Min(a, i64(b) if isinstance(b, int) else b)


def literal(number: float, dtype: str, lanes: int = 1) -> Value:
    """A constant, with the same number in every lane."""
    expr = tirx.const(number, dtype)
    if dtype == "float64" and not (abs(number) < 2**31 and number == int(number)):
        # It goes by its bits, since TVM's CUDA source would keep only 15 decimals.
        expr = tirx.reinterpret(dtype, i64(struct.unpack("q", struct.pack("d", number))[0]))
    return broadcast_lanes(Value(expr, dtype), lanes)


def broadcast_lanes(value: Value, lanes: int) -> Value:
    """A vector with the value in each lane, unless it is such a vector already."""
    if value.lanes == lanes:
        return value
    return Value(tirx.Broadcast(value.expr, lanes), value.dtype, lanes)


class Emitter(abc.ABC):
    """Collects the statements of one function.

    A subclass for each target says how it computes, and how its threads divide a task.
    """

    def __init__(self) -> None:
        self._blocks: list[list[Statement]] = [[]]

    @abc.abstractmethod
    def math(self, name: str, *operands: Expr) -> Expr:
        """The IEEE function of this name in C, or one of three more.

        `fence` gives its operand back, rounded and hidden from the optimiser. `widen_half` and
        `round_half` convert between float32 and the bits of a float16. `fma` rounds twice on a
        CPU that has no instruction for it.
        """

    def high_halves(self, words: Expr, lanes: int) -> Expr:
        """The top 16 bits of each 32."""
        shifted = tirx.RShift(words, literal(16, "uint32", lanes).expr)
        return tirx.Cast(machine_type("uint16", lanes), shifted)

    def largest(self, numbers: list[Expr]) -> Expr:
        """The largest number in any lane of these, as an int32. None may be negative."""
        result = numbers[0]
        for number in numbers[1:]:
            result = self.opaque(tirx.Max(result, number))
        return result

    def largest_below(self, numbers: list[Expr], limit: Expr) -> Expr:
        """The largest of the numbers that are under `limit`, or 0 if there are none."""
        zero = tirx.Sub(limit, limit)
        return self.largest([tirx.Select(tirx.LT(x, limit), x, zero) for x in numbers])

    def absolute(self, integer: Expr) -> Expr:
        zero = tirx.Sub(integer, integer)
        return tirx.Select(tirx.LT(integer, zero), tirx.Sub(zero, integer), integer)

    def any(self, flags: Expr, lanes: int) -> Expr:
        """Whether the flag in any lane is true."""
        return flags

    def pointer(self, kind: Expr, address: Expr) -> Expr:
        """An integer address as a pointer of the type `kind`."""
        return tirx.reinterpret(kind, address)

    def share(self, count: Expr) -> contextlib.AbstractContextManager[Expr]:
        """A loop that the threads of a task may divide among them."""
        return self.loop(count)

    @abc.abstractmethod
    def barrier(self) -> None:
        """Wait for the other threads of the task."""

    def prefetch(self, address: Expr) -> None:  # noqa: B027
        """Hint that the memory at `address` will be read soon. A target may ignore it."""

    def add(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    def let(self, expr: Expr, name: str = "x") -> Expr:
        """Compute an expression here, once, and return the variable that holds it."""
        variable = tirx.Var(name, expr.ty)
        self.add(tirx.Bind(variable, expr))
        return variable

    def bind(self, value: Value) -> Value:
        """`let` for a `Value`. One that has grown large is made opaque instead."""
        if value.dtype == "bool" and value.lanes > 1:
            return value  # TVM's analyser fails on a variable that holds a vector of booleans
        if value.size > _LARGEST_EXPRESSION and value.dtype != "bool":
            return replace(value, expr=self.opaque(value.expr), size=1)
        return replace(value, expr=self.let(value.expr))

    def opaque(self, expr: Expr) -> Expr:
        """Like `let`, but through a register that TVM's analyser cannot see into.

        The analyser expands every variable, which for a long rule would take exponential time.
        """
        register = self.register(str(expr.ty), "value")
        self.add(tirx.BufferStore(register, expr, [0]))
        return self.let(tirx.BufferLoad(register, [0]))

    def register(self, dtype: str, name: str, length: int = 1, scope: str = "local") -> Buffer:
        """A small buffer in registers or on the stack, or in a GPU block's shared memory."""
        buffer = tirx.decl_buffer((length,), dtype, name, scope=scope, layout=None)
        # Otherwise TVM would take the memory from its workspace pool, at run time.
        on_stack = {"disable_lower_builtin": tirx.const(True, "bool")}
        self.add(tirx.AllocBuffer(buffer, annotations=on_stack))
        return buffer

    @contextlib.contextmanager
    def loop(self, count: Expr) -> Iterator[Expr]:
        """Repeat what the block emits `count` times. It gives the loop's index."""
        index = tirx.Var("i", "int64")
        with self._block(lambda body: tirx.For(index, i64(0), count, tirx.ForKind.SERIAL, body)):
            yield index

    def when(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        """Run what the block emits only if `condition` holds."""
        return self._block(lambda body: tirx.IfThenElse(condition, body, None))

    @contextlib.contextmanager
    def _block(self, wrap: Callable[[Statement], Statement]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self.add(wrap(body))

    def function(self, name: str, *parameters: Expr) -> PrimFunc:
        """All the statements so far, as a function with this symbol."""
        body = _sequence(self._blocks[0])
        return tirx.PrimFunc(list(parameters), body).with_attr("global_symbol", name)


def _sequence(statements: list[Statement]) -> Statement:
    # The padding is there because TVM refuses a sequence of fewer than two statements.
    return tirx.SeqStmt([*statements, tirx.Evaluate(0), tirx.Evaluate(0)])


class Memory:
    """Elements of one type at an address, with no alignment assumed."""

    def __init__(self, emitter: Emitter, address: Expr, dtype: str, name: str = "data") -> None:
        self._emitter, self.dtype = emitter, dtype
        self.address = emitter.let(address, f"{name}_address")
        stored = "uint8" if dtype == "bool" else machine_type(dtype)
        pointer_type = tvm.ir.PointerType(tvm.ir.PrimType(stored), "global")
        pointer = emitter.let(emitter.pointer(pointer_type, self.address), f"{name}_pointer")
        self._buffer = tirx.decl_buffer(
            (i64(1 << 60),), stored, name, pointer, data_alignment=1, layout=None
        )
        emitter.add(tirx.DeclBuffer(self._buffer, data=pointer))

    def __getitem__(self, index: int) -> Expr:
        return self.load(i64(index)).expr

    def load(self, index: Expr, lanes: int = 1) -> Value:
        expr = tirx.BufferLoad(self._buffer, [span(index, lanes)])
        if self.dtype == "bool":
            expr = tirx.NE(expr, literal(0, "uint8", lanes).expr)
        return self._emitter.bind(Value(expr, self.dtype, lanes))

    def store(self, index: Expr, value: Value) -> None:
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} into {self.dtype}")
        expr = value.expr
        if self.dtype == "bool":
            expr = tirx.Cast(machine_type("uint8", value.lanes), expr)
        self._emitter.add(tirx.BufferStore(self._buffer, expr, [span(index, value.lanes)]))

    def address_of(self, index: Expr) -> Expr:
        return self.address + index * dtypes.itemsize(self.dtype)

    def shifted(self, index: Expr) -> "Memory":
        """The same memory, with the element at `index` as its first."""
        return Memory(self._emitter, self.address_of(index), self.dtype)


def span(index: Expr, lanes: int) -> Expr:
    """The indices of `lanes` neighbouring elements, from `index`."""
    return index if lanes == 1 else tirx.Ramp(index, i64(1), lanes)


class Local:
    """An array on a thread's stack, or in the memory that a GPU's block shares."""

    def __init__(self, emitter: Emitter, dtype: str, length: int, scope: str = "local") -> None:
        self._emitter, self.dtype = emitter, dtype
        self._buffer = emitter.register(machine_type(dtype), scope, length, scope)

    def load(self, index: Expr, lanes: int = 1) -> Value:
        expr = tirx.BufferLoad(self._buffer, [span(index, lanes)])
        return self._emitter.bind(Value(expr, self.dtype, lanes))

    def store(self, index: Expr, value: Value) -> None:
        self._emitter.add(tirx.BufferStore(self._buffer, value.expr, [span(index, value.lanes)]))


class Accumulator:
    """A running sum in registers, one for each lane."""

    def __init__(self, emitter: Emitter, dtype: str, lanes: int = 1) -> None:
        self._emitter, self._zero = emitter, literal(0, dtype, lanes)
        self._buffer = emitter.register(machine_type(dtype, lanes), "sum")
        self.clear()

    def clear(self) -> None:
        self._emitter.add(tirx.BufferStore(self._buffer, self._zero.expr, [0]))

    def add(self, value: Value) -> None:
        total = tirx.Add(tirx.BufferLoad(self._buffer, [0]), value.expr)
        self._emitter.add(tirx.BufferStore(self._buffer, total, [0]))

    def add_product(self, a: Value, b: Value) -> None:
        total = self._emitter.math("fma", a.expr, b.expr, tirx.BufferLoad(self._buffer, [0]))
        self._emitter.add(tirx.BufferStore(self._buffer, total, [0]))

    def value(self) -> Value:
        expr = tirx.BufferLoad(self._buffer, [0])
        return self._emitter.bind(Value(expr, self._zero.dtype, self._zero.lanes))

    def total(self) -> Value:
        """The sum over the lanes, in a fixed order."""
        value = self.value()
        if value.lanes == 1:
            return value
        parts = [tirx.Shuffle([value.expr], [lane]) for lane in range(value.lanes)]
        while len(parts) > 1:
            half = len(parts) // 2
            parts = [tirx.Add(a, b) for a, b in zip(parts[:half], parts[half:], strict=True)]
        return self._emitter.bind(Value(parts[0], value.dtype))
