"""The interface of a back end, which runs the work that the protocol of a step has chosen."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from optgraph.base.dtypes import Array
from optgraph.format.contract import HAS_GRAD, Role, is_tensor, owner_of
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.layout import in_memory_order
from optgraph.runtime.arrays.rows import CheckedRows, rows_at
from optgraph.runtime.arrays.views import view_like

# How many parts a back end keeps ready. A model has the same ones at every step, if it is static.
MOST_PARTS_KEPT = 4096


class Part(NamedTuple):
    """The kernels of some tensors, in a step that is taken a few tensors at a time."""

    # By their numbers among the parameters and running states.
    tensors: tuple[int, ...]
    # Whether the kernels of the scalars run too.
    has_scalars: bool
    # Only the last part writes the counters, and only its reports are read.
    is_last: bool = False


class NumberOnDevice(NamedTuple):
    """Some entries of a hyperparameter, which each step copies from an array on its own GPU."""

    name: str
    rows: slice
    source: Array


@dataclass(frozen=True)
class Batch:
    """The inputs of one step, each laid out in memory like the tensor that it updates."""

    # For each parameter: its gradient's address or 0, and whether that is a float32 sum of
    # 16-bit gradients. A table's address is that of a `RowSum`.
    addresses: Array
    widened: Array
    # By the name of the graph's input, [replicas, ...].
    stats: Mapping[str, Array]
    # For each parameter: the address of a last micro-batch that its sum still lacks, or 0.
    addends: Array | None = None
    # None for the whole step.
    part: Part | None = None
    numbers: Sequence[NumberOnDevice] = ()

    @property
    def has_scalars(self) -> bool:
        return self.part is None or self.part.has_scalars

    @property
    def is_early(self) -> bool:
        """Whether it is a part before the last, which must leave the counters as they are."""
        return self.part is not None and not self.part.is_last

    def gradients(self, spec: Spec, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The dense gradients that are present, as arrays, by the name of the graph's input."""
        return {
            Role.GRAD.of(parameter.name): view_like(
                arrays[Role.PARAM.of(parameter.name)],
                int(self.addresses[index]),
                "float32" if self.widened[index] else parameter.grad_dtype,
            )
            for index, parameter in enumerate(spec.parameters)
            if parameter.grad_dtype and not parameter.is_sparse and arrays[HAS_GRAD][index]
        }

    def rows(self, spec: Spec) -> dict[int, CheckedRows]:
        """The gradient of each table on the host, by its number. An absent one names no row."""
        return {n: rows_at(int(self.addresses[n]), spec.parameters[n]) for n in spec.sparse}


def as_kernels_see(spec: Spec, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays for a back end without kernels, with those that have blocks in memory order.

    A kernel's block of 8-bit codes is a run of memory, and the graph's is a run in row-major order.
    """
    blocked = {p.name for p in spec.parameters if p.has_blocks}
    return {
        name: in_memory_order(x) if is_tensor(name) and owner_of(name) in blocked else x
        for name, x in arrays.items()
    }


@dataclass(frozen=True)
class Sums:
    """One reduction of several tensors, as its kernels leave it: a sum for each chunk."""

    names: list[str]
    chunks: Array
    # Where each tensor's chunks start, then their count. An empty tensor has one, never written.
    bounds: Array
    is_empty: list[bool]
    # GRAD for the gradients' squares, STAT for the statistics', and None for any other sums.
    of: Role | None


class Transfer(NamedTuple):
    """Some bytes of scratch memory, to or from another rank."""

    tensor: str
    rank: int
    is_sent: bool
    start: int
    end: int


class Ranks(Protocol):
    """The processes that hold the other shards of the tensors.

    Each method is called once, and returns what to call at that point of every step.
    """

    def combine(self, phase: Sequence[Sums]) -> Callable[[], None]:
        """Make each tensor's sums those of all its shards."""

    def exchange(self, scratch: Array, transfers: Sequence[Transfer]) -> Callable[[], None]:
        """Send and receive these parts of a matrix rule's scratch memory."""


class PendingReports(Protocol):
    """A step's reports that may still be on a GPU. A call waits for them and returns them."""

    # Whether fetching would cost nothing.
    is_ready: bool
    # Whether the step is part of a graph, whose every replay gives new reports.
    is_captured: bool

    def __call__(self) -> Mapping[str, Array]: ...


# A step under way. At each point where ranks must meet or a library must work, it yields a
# function for the caller to call.
Stages: TypeAlias = Generator[Callable[[], None], None, PendingReports | None]


def run_through(stages: Stages) -> PendingReports | None:
    """Run a step to its end, and return its reports if they are pending."""
    while True:
        try:
            pause = next(stages)
        except StopIteration as end:
            reports: PendingReports | None = end.value
            return reports
        pause()


@dataclass(frozen=True)
class OpenMp:
    """A host's OpenMP runtime: the address of its GOMP_parallel, and the size of its team."""

    # 0 if it has none, and as many of our own threads stand in for the team.
    parallel: int
    # 0 to use our own threads.
    threads: Callable[[], int]


class Backend(Protocol):
    """Runs the step's graph in place on a state's arrays."""

    # Whether a step changes the state in one native call, which no signal can interrupt.
    is_one_call: bool

    def step(self, batch: Batch) -> PendingReports | None:
        """Replace each array of the state by its `next_` output.

        Fills in the reports, or returns the means to fetch them.
        """


class Adder(Protocol):
    """Copies or adds gradients into their sums."""

    def add(self, targets: Array, sources: Array, adds: Array) -> None:
        """Do so for all parameters, by address. A source is laid out like its target, or is 0."""

    def gather(self, index: int, target: Array, source: Array, add: bool) -> None:
        """Do so for one parameter, from a source with any strides."""


class RowAddition(NamedTuple):
    """The adding of one sparse gradient's values to the sums of their rows."""

    tensor: str
    # That of the values.
    dtype: str
    # A `SumRowsCall`.
    call: Array
    # How many different rows are named so far, and how many elements the values have.
    rows: int
    elements: int


@runtime_checkable
class Compiled(Backend, Protocol):
    """A back end that runs kernels from tables of addresses, and so can take a `Part`."""

    # Whether its scalars depend on sums of tensors.
    has_reductions: bool

    def stages(self, batch: Batch) -> Stages:
        """Take a step that pauses wherever it needs the sums of other ranks or devices."""

    def borrow(self, openmp: OpenMp | None, library: str) -> None:
        """Do any work of the CPU on a host's threads, and its linear algebra in this library."""

    def adder(self, sizes: Sequence[int], kinds: Sequence[tuple[str, str]]) -> Adder | None:
        """Kernels that sum gradients, or None to leave that to their device.

        `kinds` has, for each gradient, its own dtype and that of its sum.
        """

    def prepare_rows(self, dtype: str) -> None:
        """Load the kernel that `sum_rows` needs for values of this dtype."""

    def sum_rows(self, addition: RowAddition) -> None:
        """Add a sparse gradient's values to the sums of their rows."""

    def partial_sums(self, tensors: Sequence[int]) -> list[Array]:
        """Views of the sums that these tensors' kernels leave for the last part of a step."""

    def prepare_addends(self) -> bool:
        """Load the kernels that take a batch's `addends`. False if this back end has none."""

    def relocate(self, addresses: Mapping[str, int]) -> None:
        """Follow inputs of the graph that now lie elsewhere, laid out as before."""

    def join(self, ranks: Ranks) -> None:
        """Treat the tensors as shards, whose sums each step combines with these ranks'."""


# Makes a back end from the arrays of a state, by their names in the graph, and a count of threads.
BackendFactory: TypeAlias = Callable[[Mapping[str, Array], int], Backend]
