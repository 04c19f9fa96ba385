"""What the compiler tells the runtime: which kernels there are and how to call them.

Every kernel takes one argument, the address of its task. A task is a row of int64 that names a
chunk of a call. A call is a row of int64 that holds one tensor's addresses.
"""

from dataclasses import dataclass, field
from enum import IntEnum

# In a reduction it is fixed, with the order of summation, so that no result depends on threads.
CHUNK = 1 << 15
LARGEST_CHUNK = 16 * CHUNK
# The most in a block on a GPU. In a reduction, it too fixes an order of summation.
CUDA_THREADS = 256
SCALARS = "scalars"
# The kernel that adds up a tensor's chunk sums. Its task has their address in place of a call's.
TOTAL = "total"


class Task(IntEnum):
    FUNCTION = 0
    AFTER = 1  # how many tasks must have finished before this one starts
    CALL = 2
    START = 3
    COUNT = 4
    RESULT = 5  # where a reduction leaves its chunk's sum
    ZEROS = 6  # a chunk of zeros, read in place of a tensor whose address is 0


class CallRow(IntEnum):
    SIZE = 0
    ROWS = 1  # of the operand that stacks several tensors, if there is one
    ADDRESSES = 2  # of each tensor, then of each scalar


@dataclass(frozen=True)
class Argument:
    """One input of a kernel's function, or one result of the scalars."""

    # tensor | stacked | scalar | index, and for the scalars also sums | result
    role: str
    dtype: str
    # Of a small vector, or a tensor's rows if it is a memory buffer.
    length: int | None = None
    # How many elements share each entry of a tensor.
    block: int = 1


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str  # reduce | scalars | total | sweep
    function: str
    arguments: tuple[Argument, ...]
    # For each output of the function, the argument that it overwrites, if any.
    writes: tuple[int | None, ...]
    # Of the function and the fields above: equal digests give equal machine code.
    digest: str = ""
    # The same kernel for 16-bit gradients that have been summed in float32.
    wide: str | None = None
    # A sweep's function may sum its whole tensor. Each such sum then has a reduction of its own,
    # with its number here, and all of that function's kernels take the totals as further scalars.
    sum_number: int | None = None
    totals: int = 0

    @property
    def symbol(self) -> str:
        """Of its CPU code. The version is that of `Task`, here and in native/runtime.h."""
        return f"optgraph_kernel_v1_{self.digest[:16]}"


@dataclass(frozen=True)
class Call:
    kernel: str
    tensors: tuple[str, ...]
    # Each an entry of a small array.
    scalars: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Plan:
    kernels: dict[str, Kernel]
    reductions: tuple[Call, ...]
    sweeps: tuple[Call, ...]
    # The small arrays that the scalars kernel reads, then those that it makes.
    scalar_arrays: tuple[str, ...]
    # Which of them are fixed, hold the sums of reductions, or count the rows of stacked tensors.
    constants: dict[str, tuple[bool | int | float, ...]] = field(default_factory=dict)
    sums: dict[str, tuple[int, ...]] = field(default_factory=dict)
    row_counts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The reductions between the scalars and the sweeps, each round under the name of its totals.
    rounds: dict[str, tuple[Call, ...]] = field(default_factory=dict)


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
    # The architecture and the operating system, such as x86_64-linux.
    platform: str
    name: str
    features: tuple[str, ...]

    def runs(self, other: "Cpu") -> bool:
        """Whether this CPU can run code that was built for `other`."""
        return self.platform == other.platform and set(other.features) <= set(self.features)
