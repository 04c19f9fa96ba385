"""How the threads of one CUDA block compute, divide a task and combine their results."""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from optgraph.compiler.codegen.emitter import Accumulator, Emitter, Expr, Local, Value, i64
from optgraph.format.plan import CUDA_THREADS, WARP, Kernel

_WARPS = CUDA_THREADS // WARP


class Threads(Emitter):
    """The emitter for a GPU, where a block of threads runs a task.

    A *team* is a run of neighbouring threads, whose number is a power of two.
    """

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        # A sweep takes any whole number of warps within its bound, so tuning it needs no compiler.
        launched = tirx.Cast("int64", tirx.call_pure_extern("int32", "block_size"))
        self.count = launched if kernel.kind == "sweep" else i64(CUDA_THREADS)
        self.block_index, self.thread_index = (
            tirx.Var(f"{name}Idx.x", "int32") for name in ("block", "thread")
        )
        self.thread = tirx.Cast("int64", self.thread_index)

    def math(self, name: str, *operands: Expr) -> Expr:
        dtype = str(operands[0].ty)
        if name == "fence":  # the compiler is told not to fuse at all
            return operands[0]
        if name in ("widen_half", "round_half"):
            return tirx.call_pure_extern(
                "float32" if "widen" in name else "uint16", name, *operands
            )
        function = f"{name}f" if dtype == "float32" else name
        return tirx.call_pure_extern(dtype, function, *operands)

    def absolute(self, integer: Expr) -> Expr:
        return tirx.call_pure_extern("int32", "abs", integer)

    def largest_below(self, numbers: list[Expr], limit: Expr) -> Expr:
        """The largest of the numbers that is under `limit`, or 0. Each takes one instruction."""
        best = tirx.const(0, "int32")
        for number in numbers:
            best = self.opaque(tirx.call_pure_extern("int32", "larger_below", best, number, limit))
        return best

    def pointer(self, kind: Expr, address: Expr) -> Expr:
        """An address as a pointer to global memory."""
        return tirx.call_pure_extern(kind, "global_pointer", address)

    def share(self, count: Expr) -> contextlib.AbstractContextManager[Expr]:
        """A loop over `range(count)` whose turns the block's threads share."""
        return self.stride(self.thread, count, self.count)

    def turns(self, first: Expr, end: Expr, step: Expr) -> Expr:
        """The length of `range(first, end, step)`, where `first` is under `end + step`."""
        return self.let(tirx.truncdiv(end - first + step - 1, step))

    @contextlib.contextmanager
    def stride(self, first: Expr, end: Expr, step: Expr) -> Iterator[Expr]:
        """A loop over `range(first, end, step)`."""
        with self.loop(self.turns(first, end, step)) as turn:
            yield self.let(first + turn * step)

    def barrier(self) -> None:
        self.add(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def exchange(self, number: Expr, distance: int) -> Expr:
        """The number of the thread whose index differs in this bit. A whole warp must call it."""
        bit = tirx.const(distance, "int32")
        return self.opaque(tirx.call_extern(str(number.ty), "exchange", number, bit))

    def team_maximum(self, number: Expr, team: int) -> Expr:
        """The largest of the team's numbers, for every member. The team is at most a warp."""
        for level in range(team.bit_length() - 1):
            number = self.opaque(tirx.Max(number, self.exchange(number, 1 << level)))
        return number

    def team_sum(self, value: Value, team: Expr) -> Value:
        """The sum of the team's values, for every member.

        The whole block must call this, with one size of team. The tree of additions has a fixed
        shape, so the sum is the same on every run and every card.
        """
        total = Accumulator(self, value.dtype)
        total.add(value)
        for level in range(WARP.bit_length() - 1):
            with self.when(team > (1 << level)):
                total.add(Value(self.exchange(total.value().expr, 1 << level), value.dtype))
        with self.when(team > WARP):
            of_warps = Local(self, value.dtype, _WARPS, "shared")
            warp, warps = (self.let(tirx.truncdiv(x, i64(WARP))) for x in (self.thread, team))
            self.barrier()  # until all have read the last call's sums
            with self.when(tirx.EQ(self.thread, warp * WARP)):
                of_warps.store(warp, total.value())
            self.barrier()
            total.clear()
            with self.loop(warps) as number:
                total.add(of_warps.load(tirx.BitwiseAnd(warp, 0 - warps) + number))
        return total.value()
