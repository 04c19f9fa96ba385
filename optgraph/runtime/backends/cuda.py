"""Run generated CUDA kernels on a state's memory, on the caller's stream and without waiting."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.cuda_extra import install_advice
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.plan import CHUNK, CUDA_THREADS, LIBRARY_PRODUCT, Plan, Schedule
from optgraph.format.spec import Spec, Tensor
from optgraph.format.summing import SumRowsCall
from optgraph.runtime.arrays import cuda_driver
from optgraph.runtime.arrays.cuda import COPY_TYPES, CudaDevice
from optgraph.runtime.arrays.cuda_context import Context
from optgraph.runtime.arrays.cuda_driver import KernelParameter, Module
from optgraph.runtime.arrays.region import Region
from optgraph.runtime.arrays.views import view_like
from optgraph.runtime.backends.backend import (
    MOST_PARTS_KEPT,
    Batch,
    OpenMp,
    Part,
    PendingReports,
    Ranks,
    RowAddition,
    Stages,
    run_through,
)
from optgraph.runtime.backends.cuda_division import CudaDivision
from optgraph.runtime.backends.cuda_launches import Launches, Stretch
from optgraph.runtime.backends.cuda_products import LibraryProducts
from optgraph.runtime.backends.cuda_staging import PinnedBuffer, StagedReports, Staging
from optgraph.runtime.backends.cuda_uploads import SmallArrays, Uploads
from optgraph.runtime.backends.division import count_of
from optgraph.runtime.backends.library_stages import LibraryStages
from optgraph.runtime.backends.tables import BLOCK, SCRATCH, ZEROS, Tables

# For a compute capability, the cubins and PTX that may run on it, best first.
Images: TypeAlias = Callable[[int], Iterable[bytes]]


class _Prepared(NamedTuple):
    """All that a step or a part needs and that the next one like it can use again."""

    stretches: list[Stretch]
    gradient_cells: tuple[Array, Array]


@functools.cache
def _load(context: Context, image: bytes) -> Module:
    """Load a cubin or PTX once for each context. It is never unloaded."""
    return cuda_driver.load_module(image)


def _first_that_loads(device: CudaDevice, images: Images) -> Module:
    """The best image that this card and its driver accept. Raises with each one's failure."""
    causes = []
    try:
        for image in images(device.context.capability):
            try:
                return _load(device.context, image)
            except OptgraphError as error:
                causes.append(str(error))
    except OptgraphError as error:
        causes.append(str(error))
    raise OptgraphError(
        f"no kernels run on {device.name}, which is sm_{device.context.capability}; compile with "
        f"--arch for it ({'; '.join(dict.fromkeys(causes))}). A driver older than 580 needs "
        f"{install_advice('cuda12')}"
    )


class CudaBackend:
    """The back end for a GPU. One block of its memory holds options, tables and then reports."""

    is_one_call = False

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        images: Images,
        schedule: Schedule,
        device: CudaDevice,
        arrays: Mapping[str, Array],
        threads: int,
    ) -> None:
        self._device, self._context, self._arrays = device, device.context, dict(arrays)
        division = CudaDivision.fitting(spec)
        self._tables = tables = Tables(spec, plan, division)
        self.has_reductions = plan.has_reductions
        options = SmallArrays(contract.options(spec))
        self._reports = SmallArrays(contract.reports(spec))
        words = np.pad(tables.image, (options.words, self._reports.words))
        in_tables = slice(options.words, options.words + len(tables.image))

        wanted = [
            Tensor("words", words.shape, "int64"),
            Tensor("zeros", (max(CHUNK, division.sweep_chunk),), "float64"),
            Tensor("scratch", (tables.scratch_bytes,), "uint8"),
        ]
        self._memory = memory, zeros, self._scratch = device.allocate(wanted, [[0]] * 3)
        address = memory.ctypes.data
        self._floats = view_like(memory, address, "float64")
        self._floats_of_tables = self._floats[in_tables]
        self._reports_address = address + 8 * in_tables.stop
        products = LibraryProducts(device, self._scratch) if tables.library_products else None
        self._linear_algebra = self._library_stages()

        with self._context.current():
            function = functools.partial(
                cuda_driver.get_function, _first_that_loads(device, images)
            )
            self._context.copy_kernel = function("copy_strided")
            write_words, self._sum_rows = function("write_words"), function("sum_rows")
            generated = (name for name, x in plan.kernels.items() if x.kind != LIBRARY_PRODUCT)
            functions = {name: function(name) for name in generated}
            self._staging = Staging(self._context, self._reports.words)

        # The options and reports are then linked again, to their copies on the device.
        tables.link_arrays(words[in_tables], arrays)
        addresses = options.addresses(address) | self._reports.addresses(self._reports_address)
        addresses[BLOCK] = address + 8 * in_tables.start
        addresses |= {ZEROS: zeros.ctypes.data, SCRATCH: self._scratch.ctypes.data}
        tables.link(words[in_tables], addresses)
        # The size of a block fixes the order of the sums that it reports.
        sweep_threads = CUDA_THREADS if plan.reported else schedule.block
        self._launches = Launches(
            plan, tables, addresses[BLOCK], functions, sweep_threads, products
        )
        tasks = tables.tasks_in(words[in_tables])
        tasks[:] = tasks[self._launches.order]
        memory[...] = words
        self._uploads = Uploads(spec, tables, arrays, words, address, write_words)
        self._ranks: Ranks | None = None
        self._prepared: dict[tuple[Part | None, bytes], _Prepared] = {}

    def step(self, batch: Batch) -> PendingReports | None:
        return run_through(self.stages(batch))

    def stages(self, batch: Batch) -> Stages:
        if self._linear_algebra:
            self._linear_algebra.begin_step(batch.has_scalars)
        stretches, gradient_cells = self._prepare(batch)
        stream = self._device.stream()
        buffer, is_captured = self._buffer_for_reports(batch, stream)
        for stretch in stretches:
            yield from stretch.pauses
            with self._context.queue(stream):
                if stretch is stretches[0]:
                    self._uploads.send(batch, gradient_cells, stream)
                    self._copy_numbers(batch)
                for launch in stretch.launches:
                    launch(stream)
                if buffer and stretch is stretches[-1]:
                    reports = self._reports_address, buffer.words.nbytes
                    cuda_driver.copy_to_host_async(buffer.address, *reports, stream)
                    if not is_captured:
                        cuda_driver.record_event(buffer.event, stream)
        if buffer is None:
            return None
        return StagedReports(buffer, self._reports.views_of(buffer.words), is_captured)

    def _library_stages(self) -> LibraryStages | None:
        stages, framework = self._tables.library_stages, self._device.framework
        if not stages:
            return None
        if not framework:
            raise OptgraphError(
                f"a GPU computes {stages[0].routine.name} through torch or CuPy, and neither is in "
                "use; install one that is built for CUDA and, in a program, import it before the "
                "state is bound or moved"
            )
        return LibraryStages(framework, self._floats_of_tables, self._scratch, stages)

    def _prepare(self, batch: Batch) -> _Prepared:
        """The launches for a batch, which depend on its part and on which sums are wide."""
        part, widened = batch.part, batch.widened.nonzero()[0]
        key = part, widened.tobytes()
        if key not in self._prepared:
            if len(self._prepared) >= MOST_PARTS_KEPT:
                self._prepared.clear()
            stretches = self._launches.of(part, widened.tolist(), self._pauses(part))
            self._prepared[key] = _Prepared(stretches, self._uploads.gradient_cells(part))
        return self._prepared[key]

    def _buffer_for_reports(self, batch: Batch, stream: int) -> tuple[PinnedBuffer | None, bool]:
        """Where the reports go (nowhere for an early part), and whether the stream is captured."""
        with self._context.current():
            is_captured = cuda_driver.is_capturing(stream)
            if batch.part and (is_captured or self._uploads.has_graphs):
                raise OptgraphError("a state that is captured in a CUDA graph cannot step in parts")
            if is_captured and self._linear_algebra:
                raise OptgraphError(
                    "a rule that decomposes matrices, as SOAP does, cannot be captured in a CUDA "
                    "graph: the host decides at each step which decompositions are due"
                )
            if is_captured:
                with cuda_driver.outside_capture():
                    buffer = PinnedBuffer(self._context, self._reports.words)
                self._context.captured.append((buffer, self))
                self._uploads.has_graphs = True
                return buffer, True
            # Or a host that runs ahead would hold the gradients of many steps.
            self._context.collect(wait=True)
            return (None if batch.is_early else self._staging.take()), False

    def _copy_numbers(self, batch: Batch) -> None:
        """Copy the hyperparameters that a user keeps on the GPU into the step's options."""
        if not batch.has_scalars:
            return
        for name, rows, number in batch.numbers:
            target = self._floats[self._uploads.forget(name, rows)]
            repeated = Region(number.ctypes.data, target.shape, (0,), number.dtype)
            self._device.write(target, self._device.wrap(repeated))

    def relocate(self, addresses: Mapping[str, int]) -> None:
        """Note the new addresses, which the next step uploads."""
        self._uploads.relocate(addresses)

    def adder(self, sizes: Sequence[int], kinds: Sequence[tuple[str, str]]) -> None:
        """Leave the sums of gradients to the device, which has a kernel for them."""

    def prepare_rows(self, dtype: str) -> None:
        """Do nothing, since one kernel of the prelude sums rows of any dtype."""

    def sum_rows(self, addition: RowAddition) -> None:
        types = (addition.dtype, dtypes.arithmetic_type(addition.dtype))
        words = [*addition.call.tolist(), *(COPY_TYPES.index(dtypes.NUMPY[x]) for x in types)]
        elements = addition.rows * int(addition.call[SumRowsCall.ROW_LENGTH])
        blocks, stream = count_of(elements, CUDA_THREADS), self._device.stream()
        with self._context.queue(stream):
            cuda_driver.launch(self._sum_rows, blocks, CUDA_THREADS, stream, KernelParameter(words))

    def partial_sums(self, tensors: Sequence[int]) -> list[Array]:
        return self._tables.partial_sums(self._floats_of_tables, tensors)

    def borrow(self, openmp: OpenMp | None, library: str) -> None:
        """Ignore both, since a GPU's step has no work for threads, and its device a library."""

    def prepare_addends(self) -> bool:
        return False

    def join(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def _pauses(self, part: Part | None) -> dict[int, list[Callable[[], None]]]:
        ranks, library = self._ranks, self._linear_algebra
        return self._tables.pauses(self._floats_of_tables, self._scratch, ranks, library, part)
