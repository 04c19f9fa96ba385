"""What the compiler tells the runtime: which kernels there are and how to call them.

A step has *reductions*, which sum the gradients' squares; *scalars*, which compute such numbers as
the clip factor; and *sweeps*, which update each element in place. A matrix rule has a *pipeline* of
stages in the place of a sweep. With `norms`, a sweep also takes *reported sums* as it goes, which a
last kernel of scalars reads.

Tensors that get the same calls are of one *kind*. A plan lists the calls once for each kind, and
the runtime's tables repeat them for the tensors. No kernel holds a shape or a count of tensors.

Every kernel takes one argument, the address of its task. A *task* is a row of int64 that names a
chunk of a call. A *call* is a row of int64 that holds one tensor's addresses.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from optgraph.format.contract import Role

# The elements of a task. In a reduction this is fixed, so that no sum depends on the threads.
CHUNK = 1 << 15
LARGEST_CHUNK = 16 * CHUNK
# The most threads in a block on a GPU, which fixes a reduction's order there, and those of a warp.
CUDA_THREADS, WARP = 256, 32
SCALARS = "scalars"
# The kernel that adds up a tensor's chunk sums. Its task has their address in place of a call's.
TOTAL = "total"

# The kernels of a table whose gradient names rows. Their tasks count the table's rows.
SPARSE_SWEEP, SPARSE_REDUCE = "sparse_sweep", "sparse_reduce"
# The layout of such a gradient and of its masks, whose address is that of a `RowSum`.
SPARSE = "sparse"

# A matrix is summed down its columns in bands of this many rows. The kernel FOLD adds those up.
BAND, FOLD = 64, "fold"
# In a stage that goes by rows on a GPU: the neighbouring columns that a thread takes at a time, and
# the size of team that marks the tasks which sum down bands.
CUDA_ROW_LANES, NO_TEAM = 4, 0
# A product that a GPU's framework computes, from and to scratch memory of this type. bfloat16 has
# too few digits for an iteration on a Gram matrix.
LIBRARY_PRODUCT, NARROW_PRODUCT_TYPE = "library", "float16"
# A product's sums are taken in blocks of this many terms, which fixes their order on every machine.
PRODUCT_BLOCK = 128
# The side of a square of a product's result that is worked on at a time.
CPU_TILE, CUDA_TILE = 192, 64
# Besides a matrix's own lengths: the number of matrices, of the bands in the length whose name
# follows, and of the bands of rows that ranks sum each for itself.
BATCH, BANDS, OWN_BANDS = "batch", "bands of ", "own bands"
# A number that the runtime works out, as the product of the lengths with these names.
Length: TypeAlias = tuple[str, ...]


class Task(IntEnum):
    """The positions of the words in a task's row."""

    FUNCTION = 0  # the address of the kernel
    AFTER = 1  # how many tasks must have finished before this one starts
    CALL = 2  # the address of the call's row
    START = 3  # the first element, band or tile
    COUNT = 4  # how many of them
    RESULT = 5  # where a reduction leaves its chunk's sum. A reported sum adds an offset to it
    ZEROS = 6  # a chunk of zeros, read in place of a tensor whose address is 0


class CallRow(IntEnum):
    """The positions of the words in a call's row."""

    SIZE = 0  # the elements of the tensor, or of a row in a table or a stage that goes by rows
    ROWS = 1  # the rows of such a table or stage, or the replicas of a stacked operand
    ADDRESSES = 2  # the first address: tensors, scalars, reported sums, a stage's depth or team


class RowSum(IntEnum):
    """The positions of the words that describe a sparse gradient, once its repeats are summed.

    Row r is named if `positions[r] < count` and `rows[positions[r]] == r`. So the positions of
    other rows may hold any number that is not negative, and need no clearing between steps.
    """

    COUNT = 0  # how many different rows are named
    ROWS = 1  # the address of their numbers, as int64, in the order in which they first came
    SUMS = 2  # the address of their gradients, row after row, in float32 or wider
    POSITIONS = 3  # the address of an int32 for each row of the table


class ScalarsRow(IntEnum):
    """The positions of an argument's words in the call of a kernel of scalars.

    The call has these for each argument in turn, and then one word that is not 0 in an early part
    of a step.
    """

    DATA = 0  # its address. For sums, that of room for their totals and then of their chunks' sums
    BOUNDS = 1  # for sums, the address of the list of where each one's chunks start
    LENGTH = 2  # its number of entries


@dataclass(frozen=True)
class Argument:
    """One input of a kernel's function, or one result of the scalars."""

    # tensor | stacked | scalar | index, and for the scalars also sums | result. The input `product`
    # has no address: its kernel computes it.
    role: str
    dtype: str
    # The rows of a memory buffer.
    length: int | None = None
    # How many elements share each entry of a tensor.
    block: int = 1
    # In a stage: whole | transposed | by row | by column | by matrix; for a sum, row sums |
    # band sums; for a factor, left | right, perhaps with " transposed"; and for a product,
    # general | symmetric. In a table's kernel it may be SPARSE.
    layout: str = "whole"
    # For a gradient in a `summing.summed` kernel, the dtype of its last micro-batch.
    addend: str | None = None
    # For a small vector of the scalars, the place of the first argument that must be as long.
    as_long_as: int | None = None


@dataclass(frozen=True)
class Kernel:
    """One piece of machine code: a function of the graph, for arguments of given types."""

    name: str
    # reduce | scalars | total | sweep | gather; for a stage also rows | product | library | fold;
    # for a table also sparse_reduce | sparse_sweep | sum_rows.
    kind: str
    function: str
    arguments: tuple[Argument, ...]
    # For each output of the function, the argument that it overwrites, if any. In a sweep, one
    # that overwrites none is a reported sum.
    writes: tuple[int | None, ...]
    # A hash of the function and the fields above. Equal digests give equal machine code.
    digest: str = ""
    # The name of the same kernel for 16-bit gradients that have been summed in float32.
    wide: str | None = None
    # A sweep's function may sum its whole tensor. Each such sum then has a reduction of its own,
    # with its number here, and all of that function's kernels take the totals as further scalars.
    sum_number: int | None = None
    totals: int = 0
    # A stage's function is not among the graph's, and so is here, in base64.
    source: str = ""
    # The places of the arguments that are dense gradients.
    gradients: tuple[int, ...] = ()

    @property
    def symbol(self) -> str:
        """The name of its C function. The version in it is that of `Task` and native/runtime.h."""
        return f"optgraph_kernel_v1_{self.digest[:16]}"


TOTAL_KERNEL = Kernel(TOTAL, TOTAL, "", (), (), TOTAL)


class TensorValue(NamedTuple):
    """One of the values that each tensor of a kind has, such as its gradient or a moment."""

    role: Role
    # A key of `Parameter.slots`, or the word of any other role.
    slot: str


class Entry(NamedTuple):
    """One number in a small array."""

    array: str
    # None for the entry that belongs to the call's own tensor.
    row: int | None


@dataclass(frozen=True)
class Call:
    """One use of a kernel, which each tensor of a kind makes with its own values."""

    kernel: str
    tensors: tuple[TensorValue, ...]
    scalars: tuple[Entry, ...] = ()
    # The sums of the whole tensor that it reads: a round, and a place among the kind's calls in it.
    totals: tuple[tuple[str, int], ...] = ()
    # For each of its reported sums, the vector that gathers those of all tensors.
    reported: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kind:
    """The calls that a step makes for each tensor of one kind."""

    # The reductions that the scalars read, by the name of the vector that gathers their sums.
    reductions: dict[str, Call] = field(default_factory=dict)
    # The reductions between the scalars and the sweeps, each round under the name of its totals.
    rounds: dict[str, tuple[Call, ...]] = field(default_factory=dict)
    sweeps: tuple[Call, ...] = ()
    # The calls of matrix rules, each with the name of a pipeline in the place of a kernel's.
    staged: tuple[Call, ...] = ()


@dataclass(frozen=True)
class Operand:
    """An operand of a stage: a tensor or scalar of its call, a buffer, a length, or positions.

    `index` counts among the call's tensors, among its scalars, or among the pipeline's buffers.
    Positions are the numbers from 0 up to a length, in float64, once for each matrix of a batch.
    A stage may also leave parts of one of its call's reported sums: by chunks, or by rows.
    """

    kind: str  # tensor | scalar | buffer | length | positions | chunk sums | row sums
    index: int = 0
    length: Length = ()
    # For a piece of a buffer, the number of elements before it.
    offset: int = 0


@dataclass(frozen=True)
class Buffer:
    """A value in scratch memory. Those with one `place` are alike, and never needed together."""

    shape: tuple[str, str, str]
    dtype: str
    place: int


@dataclass(frozen=True)
class Routine:
    """What a *library stage* calls in the place of a kernel: a function of `linear_algebra.py`.

    Such a stage's operands are the routine's inputs, then its results, and last some flags.
    """

    name: str
    dtype: str
    # The stage runs only where its flags have these values.
    flags: tuple[bool, ...]


@dataclass(frozen=True)
class Stage:
    """One kernel of a pipeline, with the shape that it loops over and its operands."""

    # It is empty in a stage that has a `routine`.
    kernel: str
    # The batch, the rows and the columns that it walks.
    shape: tuple[Length, Length, Length]
    operands: tuple[Operand, ...]
    # The buffers that it fills.
    writes: tuple[int, ...] = ()
    # For a product, the length of its sums.
    depth: Length = ()
    routine: Routine | None = None


@dataclass(frozen=True)
class Pipeline:
    """A matrix rule's work on one tensor. Only the stages of its last phase write the state."""

    buffers: tuple[Buffer, ...]
    phases: tuple[tuple[Stage, ...], ...]


@dataclass(frozen=True)
class Plan:
    """The kernels of a step, and their calls for each kind of tensor.

    Only `tensor_kinds` and `constants` depend on how many tensors there are.
    """

    kernels: dict[str, Kernel]
    kinds: tuple[Kind, ...]
    # For each parameter and then each running state, the place of its kind in `kinds`.
    tensor_kinds: tuple[int, ...]
    # For each kernel of scalars, in turn: the small arrays that it reads, then those that it makes.
    # There is a second where reductions need the first one's results, and one for reported sums.
    scalar_arrays: dict[str, tuple[str, ...]]
    # Those of them that are fixed, and those that count the replicas of each running statistic.
    constants: dict[str, tuple[bool | int | float, ...]] = field(default_factory=dict)
    row_counts: tuple[str, ...] = ()
    pipelines: dict[str, Pipeline] = field(default_factory=dict)

    @property
    def has_reductions(self) -> bool:
        """Whether the scalars depend on sums of tensors."""
        return any(kind.reductions for kind in self.kinds)

    @property
    def reported(self) -> list[str]:
        """The names of the vectors of reported sums."""
        calls = (call for kind in self.kinds for call in (*kind.sweeps, *kind.staged))
        return list(dict.fromkeys(name for call in calls for name in call.reported))

    @property
    def routines(self) -> list[str]:
        """The names of the routines that its library stages call."""
        phases = (phase for pipeline in self.pipelines.values() for phase in pipeline.phases)
        return sorted({x.routine.name for phase in phases for x in phase if x.routine})

    @property
    def rounds(self) -> list[str]:
        """The names of the rounds, in the order in which they run."""
        return sorted({name for kind in self.kinds for name in kind.rounds})

    @property
    def sweeps(self) -> list[Call]:
        """The sweeps of all kinds."""
        return [call for kind in self.kinds for call in kind.sweeps]


@dataclass(frozen=True)
class Schedule:
    """How the sweeps run: choices that change their speed and never a result.

    None leaves a choice to the machine and the size of the step.
    """

    # Compiled into a CPU kernel.
    lanes: int | None = None
    unroll: int = 1
    prefetch_bytes: int = 512
    # The elements of a CPU task, and at most how many threads take tasks.
    chunk: int | None = None
    threads: int | None = None
    # The threads of a block on a GPU.
    block: int = CUDA_THREADS


# What `optgraph tune` tries.
CHOICES: dict[str, tuple[int | None, ...]] = {
    "lanes": (None, 8, 16, 32),
    "unroll": (1, 2, 4),
    "prefetch_bytes": (0, 256, 512, 1024, 2048),
    "chunk": (None, CHUNK // 4, CHUNK, CHUNK * 4, LARGEST_CHUNK),
    "block": (CUDA_THREADS // 4, CUDA_THREADS // 2, CUDA_THREADS),
}


@dataclass(frozen=True)
class Cpu:
    """A kind of CPU that kernels are built for, with the instruction sets that they may use."""

    # The architecture and the operating system, such as x86_64-linux.
    platform: str
    name: str
    features: tuple[str, ...]
    # LLVM's names for it, unless it is this machine.
    triple: str = ""
    model: str = ""

    def runs(self, other: "Cpu") -> bool:
        """Whether this CPU can run code that was built for `other`."""
        return self.platform == other.platform and set(other.features) <= set(self.features)
