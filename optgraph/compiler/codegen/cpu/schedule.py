"""The CPU schedule: each task is one chunk, walked in vectors with a prefetch ahead."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm import tirx

from optgraph.compiler.codegen.arithmetic import subnormal
from optgraph.compiler.codegen.arithmetic.casts import cast
from optgraph.compiler.codegen.cpu import fission
from optgraph.compiler.codegen.cpu.float16 import SoftFloat16
from optgraph.compiler.codegen.cpu.gather import emit_gather
from optgraph.compiler.codegen.cpu.loops import prefetch_lines
from optgraph.compiler.codegen.cpu.matrices import emit_product, emit_rows
from optgraph.compiler.codegen.cpu.sparse import emit_sum_rows, prefetch_row
from optgraph.compiler.codegen.cpu.sums import LaneSums, emit_fold, emit_total
from optgraph.compiler.codegen.emitter import (
    Accumulator,
    Emitter,
    Expr,
    Memory,
    ceil_div,
    i64,
    literal,
    machine_type,
    minimum,
)
from optgraph.compiler.codegen.lowering.blocks import Block, block_scale_sources
from optgraph.compiler.codegen.lowering.elements import (
    Case,
    Elements,
    Operands,
    guarded_cases,
    summand,
    with_running_sums,
)
from optgraph.compiler.codegen.lowering.kernel import Schedules, emit_kernel
from optgraph.compiler.codegen.lowering.table import Table
from optgraph.compiler.codegen.planning.function import Body
from optgraph.format.plan import Cpu, Kernel, Schedule, Task
from optgraph.format.spec import BLOCK
from optgraph.format.summing import GATHER, SUM_ROWS

# These fix the order of summation, so a schedule cannot choose them. A chunk is read as several
# streams at once because one stream keeps too few loads in flight to fill the memory bus.
_REDUCTION_LANES = 8
_REDUCTION_STREAMS = 4
# How many elements a sweep in two passes takes at a time.
_FISSION_ELEMENTS = 256
# The features that every x86-64 CPU has.
_BASELINE = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")


def build(body: Body, kernel: Kernel, cpu: Cpu, schedule: Schedule) -> tvm.runtime.Module:
    """A TVM module with one plain C function, which needs nothing of TVM's runtime."""
    emitter, target = _OneThread(cpu), _target(cpu)
    pointer = tirx.Var("task", tvm.ir.PointerType(tvm.ir.PrimType("int64"), "global"))
    task = Memory(emitter, tirx.reinterpret("int64", pointer), "int64", "task")
    # A round takes two of the machine's vectors, so that their long chains of operations overlap.
    # Codes are worked on in 16 bits, of which a vector holds twice as many.
    is_wide = "avx512bw" in cpu.features or any(x.block > 1 for x in kernel.arguments)
    lanes = schedule.lanes or (32 if is_wide else 16)
    if kernel.kind == GATHER:
        emit_gather(emitter, kernel, task)
    elif kernel.kind == SUM_ROWS:
        emit_sum_rows(emitter, kernel, task)
    else:
        walk = functools.partial(
            _Chunk,
            emitter,
            task,
            lanes=lanes,
            schedule=schedule,
            may_use_two_passes="avx2" in cpu.features and "avx512f" not in cpu.features,
            avoids_subnormals=cpu.platform.startswith("x86_64")
            and "znver" not in str(target.attrs["mcpu"]),
        )
        schedules = Schedules(
            walk=walk,
            rows=emit_rows,
            product=functools.partial(emit_product, cpu=cpu),
            fold=functools.partial(emit_fold, emitter, task),
            total=functools.partial(emit_total, emitter, task),
        )
        emit_kernel(emitter, body, kernel, task, schedules)

    # TVM's default passes are left out. They narrow indices to 32 bits, and simplify floats as
    # if they were real numbers.
    module = tvm.IRModule({kernel.symbol: emitter.function(kernel.symbol, pointer)})
    return tvm.target.codegen.build_module(tirx.transform.BindTarget(target)(module), target)


def object_file(module: tvm.runtime.Module) -> bytes:
    with tempfile.TemporaryDirectory(prefix="optgraph-") as folder:
        path = Path(folder, "kernel.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def models_of(triple: str) -> list[str]:
    """LLVM's names of the CPU models that it knows for a target triple."""
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple})
    return list(map(str, tvm.target.codegen.llvm_get_cpu_archlist(target)))


def features_of(triple: str, model: str) -> list[str]:
    """LLVM's features of a CPU model."""
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": model})
    return list(map(str, tvm.target.codegen.llvm_get_cpu_features(target)))


def _target(cpu: Cpu) -> tvm.target.Target:
    """A target that is tuned for the CPU's model, but uses no feature beyond `cpu.features`."""
    codegen = tvm.target.codegen
    triple = cpu.triple or str(codegen.llvm_get_system_triple())
    target: dict[str, object] = {"kind": "llvm", "mtriple": triple}
    if cpu.platform.startswith("x86_64"):
        target["mcpu"] = model = cpu.model or str(codegen.llvm_get_system_cpu())
        if cpu.model:
            known = set(_x86_extensions(triple, model))
        else:
            known = set(map(str, tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()))
        kept = {*_BASELINE, *cpu.features}
        if "avx512f" in cpu.features:
            kept.add("evex512")
        # Removing a feature removes those that need it, so the removals come first.
        signed = sorted((name in kept, name) for name in known)
        target["mattr"] = [("+" if is_kept else "-") + name for is_kept, name in signed]
    return tvm.target.Target(target)


def _x86_extensions(triple: str, model: str) -> list[str]:
    """A model's features without those that only guide its tuning, or choose the 64-bit mode."""
    tuning = ("fast-", "slow-", "prefer-", "idiv", "false-deps", "no-", "tuning-", "allow-", "use-")
    others = ("64bit-mode", "x87", "nopl", "vzeroupper", "macrofusion", "branchfusion")
    return [x for x in features_of(triple, model) if not x.startswith(tuning) and x not in others]


class _OneThread(Emitter):
    """The emitter for a CPU, where one thread runs a whole task."""

    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self._lacks_f16c = cpu.platform.startswith("x86_64") and "f16c" not in cpu.features

    def math(self, name: str, *operands: Expr) -> Expr:
        x = operands[0]
        lanes = "".join(str(x.ty).partition("x")[1:])
        if self._lacks_f16c and name in ("widen_half", "round_half"):
            soft = SoftFloat16(self, int(lanes.removeprefix("x") or 1))
            return soft.widen(x) if name == "widen_half" else soft.round(x)
        if name == "widen_half":
            return tirx.Cast(f"float32{lanes}", tirx.reinterpret(f"float16{lanes}", x))
        if name == "round_half":
            return tirx.reinterpret(f"uint16{lanes}", tirx.Cast(f"float16{lanes}", x))
        intrinsic = "llvm." + {"fence": "arithmetic.fence", "fma": "fmuladd"}.get(name, name)
        return tirx.call_llvm_pure_intrin(x.ty, intrinsic, *operands)

    def high_halves(self, words: Expr, lanes: int) -> Expr:
        """The top 16 bits of each 32, in one shuffle instead of a shift and a narrowing."""
        if lanes == 1:
            return super().high_halves(words, lanes)
        halves = tirx.reinterpret(machine_type("uint16", 2 * lanes), words)
        return tirx.Shuffle([halves], list(range(1, 2 * lanes, 2)))

    def largest(self, numbers: list[Expr]) -> Expr:
        unsigned = tirx.Cast(f"u{numbers[0].ty}", super().largest(numbers))
        reduced = tirx.call_llvm_pure_intrin("uint16", "llvm.vector.reduce.umax", unsigned)
        return self.opaque(tirx.Cast("int32", reduced))

    def any(self, flags: Expr, lanes: int) -> Expr:
        if lanes == 1:
            return flags
        words = tirx.Select(flags, *(literal(x, "int32", lanes).expr for x in (1, 0)))
        either = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", self.opaque(words))
        return tirx.NE(self.opaque(either), tirx.const(0, "int32"))

    def prefetch(self, address: Expr) -> None:
        for_reading, locality, data = (tirx.const(x, "int32") for x in (0, 3, 1))
        pointer = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global"), address)
        hint = tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, for_reading, locality, data)
        self.add(tirx.Evaluate(hint))

    def barrier(self) -> None:
        pass


@dataclass(frozen=True)
class _Chunk:
    """The loops over the elements of one task, as `kernel.Walk` describes them."""

    emitter: Emitter
    task: Memory
    operands: Operands
    count: Expr
    lanes: int
    schedule: Schedule
    # With wider vectors a plain sweep waits for memory, and so gains nothing from `fission`.
    may_use_two_passes: bool
    # Whether a subnormal product may be slow enough to avoid: on any x86 but AMD's Zen.
    avoids_subnormals: bool

    def sweep(self, body: Body, kernel: Kernel) -> None:
        with self._with_running_sums() as chunk:
            for case in guarded_cases(self.emitter, body, kernel, chunk.operands, spare_splits=1):
                chunk.sweep_case(case)

    def sweep_table(self, table: Table) -> None:
        emitter = self.emitter
        with self._with_running_sums() as chunk:
            whole = chunk.operands
            for case in table.cases(whole, are_named=False):
                with emitter.loop(table.row_count) as number:
                    row = emitter.let(table.first_row + number)
                    with emitter.when(tirx.Not(table.is_named(row))):
                        replace(chunk, operands=table.other_row(whole, row)).sweep_case(case)
            # What lies after a named row is seldom needed next.
            chunk = replace(chunk, schedule=replace(self.schedule, prefetch_bytes=0))
            for case in table.cases(whole, are_named=True):
                with emitter.loop(table.position_count) as number:
                    position = emitter.let(table.first_position + number)
                    prefetch_row(emitter, table, case, whole, position)
                    replace(chunk, operands=table.named_row(whole, position)).sweep_case(case)

    @contextlib.contextmanager
    def _with_running_sums(self) -> Iterator["_Chunk"]:
        """This chunk with room for its reported sums, which are stored when the block ends."""
        operands, sums = with_running_sums(self.operands, lambda: LaneSums(self.emitter))
        yield replace(self, operands=operands)
        for own, result in sums:
            result.store(i64(0), own.total())

    def sweep_case(self, case: Case) -> None:
        if block_scale_sources(case):
            self._sweep_blocks(case)
        else:
            self._sweep(case)

    def reduce(self, body: Body, kernel: Kernel) -> None:
        emitter, name, case = self.emitter, summand(body, kernel), Case(body, kernel)
        dtype, lanes = case.types[name].dtype, _REDUCTION_LANES
        parts = [Accumulator(emitter, dtype, lanes) for _ in range(_REDUCTION_STREAMS)]
        total = Accumulator(emitter, dtype)
        vectors = self._whole_rounds(lanes * len(parts))
        with emitter.loop(vectors) as number:
            for stream, part in enumerate(parts):
                index = emitter.let((vectors * stream + number) * lanes)
                part.add(self._at(case, index, lanes)[name])
        with self._tail(vectors * (lanes * len(parts))) as index:
            total.add(self._at(case, index, 1)[name])
        for part in parts:
            total.add(part.total())
        result = Memory(emitter, self.task[Task.RESULT], "float64")
        result.store(i64(0), cast(emitter, total.value(), "float64"))

    def _sweep(self, case: Case) -> None:
        width = self.lanes * self.schedule.unroll
        rounds = self._whole_rounds(width)
        if self.avoids_subnormals:
            case = replace(case, updates=subnormal.find_updates(case.body, case.source))
        if self.may_use_two_passes and fission.values_between(case, self.operands):
            self._in_two_passes(case, rounds, width)
        else:
            with self.emitter.loop(rounds) as number:
                self._vectors(case, self.operands, self.emitter.let(number * width), width)
        with self._tail(rounds * width) as index:
            self._at(case, index, 1).store()

    def _in_two_passes(self, case: Case, rounds: Expr, width: int) -> None:
        """Emit `rounds` rounds of `width` elements, in the two passes of `fission`."""
        emitter, each = self.emitter, _FISSION_ELEMENTS // width
        with emitter.loop(emitter.let(ceil_div(rounds, each))) as number:
            first = emitter.let(number * _FISSION_ELEMENTS)
            count = emitter.let(minimum(rounds - number * each, each))
            for work in fission.passes(emitter, case, self.operands, first, _FISSION_ELEMENTS):
                with emitter.loop(count) as inner:
                    self._vectors(*work, emitter.let(first + inner * width), width)

    def _sweep_blocks(self, case: Case) -> None:
        """Emit a sweep that stores 8-bit state: whole blocks in vectors, then the last one."""
        emitter, rounds = self.emitter, self._whole_rounds(BLOCK)
        with emitter.loop(rounds) as number:
            first = emitter.let(number * BLOCK)
            block = Block(emitter, case, self.operands, first)
            for work in fission.passes(emitter, *block.first_pass(), first, BLOCK):
                self._vectors(*work, first, BLOCK)
            Elements(emitter, *block.second_pass(BLOCK), first, BLOCK).store()
        first = emitter.let(rounds * BLOCK)
        with emitter.when(first < self.count):
            block = Block(emitter, case, self.operands, first)
            block.clear(BLOCK)
            for each_pass in (block.first_pass, lambda: block.second_pass(BLOCK)):
                work = each_pass()
                with self._tail(first) as index:
                    Elements(emitter, *work, index, 1).store()

    def _vectors(self, case: Case, operands: Operands, first: Expr, width: int) -> None:
        """Emit the stores of `width` elements from `first`, and a prefetch of what follows."""
        emitter, lanes, ahead = self.emitter, self.lanes, self.schedule.prefetch_bytes
        for offset in range(0, width, lanes):
            elements = Elements(emitter, case, operands, emitter.let(first + offset), lanes)
            elements.store()
        if ahead:
            for memory in elements.tensors_read:
                prefetch_lines(emitter, memory, first, width, ahead)

    def _at(self, case: Case, index: Expr, lanes: int) -> Elements:
        return Elements(self.emitter, case, self.operands, index, lanes)

    def _whole_rounds(self, width: int) -> Expr:
        """How many whole rounds of `width` elements the task has."""
        return self.emitter.let(tirx.truncdiv(self.count, i64(width)))

    @contextlib.contextmanager
    def _tail(self, start: Expr) -> Iterator[Expr]:
        """Loop over the task's elements from `start`, one at a time."""
        with self.emitter.loop(self.count - start) as number:
            yield self.emitter.let(start + number)
