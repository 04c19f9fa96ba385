"""Run a step's decompositions in the host's own linear algebra, on views of its scratch memory.

The library is torch under PyTorch, the state's framework on a GPU, and otherwise NumPy. The
matrices of one shape in a phase go to it in one call, on its current stream. Only the flags that
say which of them are due must reach the host, so a GPU is waited for once in each step. It is
waited for again for each condition that a rule takes from a tensor's values, and after each
decomposition, since a GPU's library may fail without raising an error.
"""

import collections
import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, StepFailedError, listing
from optgraph.base.linear_algebra import DECOMPOSITIONS, ROUTINES, Stack
from optgraph.format.plan import Routine
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.backends.image import WORD

NUMPY = "numpy"
# What the libraries raise when a decomposition does not converge, or finds no room to work in.
_FAILURES = (np.linalg.LinAlgError, RuntimeError, MemoryError)


class Flag(NamedTuple):
    """Where a flag lies, at an offset in bytes: in scratch memory, or else in the tables."""

    is_in_scratch: bool
    offset: int


class LibraryStage(NamedTuple):
    """One tensor's call of a routine."""

    tensor: str
    routine: Routine
    # The batch, the rows and the columns of its first input.
    shape: tuple[int, int, int]
    # In scratch memory: the offsets of its inputs, and then of the results that are read.
    offsets: tuple[int, ...]
    flags: tuple[Flag, ...]

    def operands(self) -> list[tuple[slice, tuple[int, int, int]]]:
        """The bytes of scratch memory that each of `offsets` begins, and their shape."""
        signature, (batch, rows, columns) = ROUTINES[self.routine.name], self.shape
        found = []
        for offset, is_row in zip(self.offsets, signature.inputs + signature.results, strict=False):
            shape = batch, 1 if is_row else rows, columns
            end = offset + math.prod(shape) * dtypes.itemsize(self.routine.dtype)
            found.append((slice(offset, end), shape))
        return found


def require_none(routines: Sequence[str], host: str) -> None:
    """Refuse a plan's routines for a host that has no library for them."""
    if routines:
        raise OptgraphError(
            f"{host} has no linear algebra, which this step needs for {listing(routines)}; "
            "run a rule that decomposes matrices, as SOAP does, from Python or PyTorch"
        )


class LibraryStages:
    """Calls a library for the stages that are due.

    Args:
        library: The name of its module, which has been imported.
        block: The step's tables, read as float64.
        scratch: The step's scratch memory, as bytes.
        stages: All the library stages of the step.
    """

    def __init__(
        self, library: str, block: Array, scratch: Array, stages: Sequence[LibraryStage]
    ) -> None:
        self.library, self._scratch = library, scratch
        offsets = [flag.offset for x in stages for flag in x.flags if not flag.is_in_scratch]
        first, last = min(offsets) // WORD, max(offsets) // WORD
        self._flag_words, self._first_flag = block[first : last + 1], WORD * first
        self._flags: Array | None = None

    def begin_step(self, has_scalars: bool) -> None:
        """Start a step or a part of one. Its flags are new only if its scalars run."""
        if has_scalars:
            self._flags = None

    def pause(self, stages: Sequence[LibraryStage]) -> Callable[[], None]:
        """A function that runs these stages of one phase, once all earlier phases have ended."""
        batches = collections.defaultdict[object, list[LibraryStage]](list)
        for x in stages:
            batches[x.routine.name, x.routine.dtype, x.shape[1:], len(x.offsets)].append(x)
        return functools.partial(self._run_all, list(batches.values()))

    def _run_all(self, batches: list[list[LibraryStage]]) -> None:
        for batch in batches:
            if due := [stage for stage in batch if self._is_due(stage)]:
                self._run(due)

    def _is_due(self, stage: LibraryStage) -> bool:
        if self._flags is None:
            self._flags = np.asarray(self._flag_words).view(np.bool_)
        # Those in scratch memory go last: each costs a wait, and is stale unless the others hold.
        for flag, wanted in sorted(zip(stage.flags, stage.routine.flags, strict=True)):
            if flag.is_in_scratch:
                found = np.asarray(self._scratch[flag.offset : flag.offset + 1])[0]
            else:
                found = self._flags[flag.offset - self._first_flag]
            if bool(found) != wanted:
                return False
        return True

    @functools.cached_property
    def _memory(self) -> Stack:
        """The scratch memory as the library's array. To share a GPU's is to wait, so it is kept."""
        library = sys.modules[self.library]
        if self.library != TORCH:
            return self._scratch if library is np else library.from_dlpack(self._scratch)
        # Or a state that first steps under inference_mode could not step outside it.
        with library.inference_mode(False):
            return library.from_dlpack(self._scratch)

    def _run(self, batch: Sequence[LibraryStage]) -> None:
        """Run stages that have one routine and one shape of matrix, in one call."""
        try:
            with _plain_arithmetic(sys.modules[self.library], self._memory):
                failed = self._run_in_library(batch)
        except _FAILURES:
            failed = list(batch)
        for stage in failed:
            self._run_on_host(stage)

    def _run_in_library(self, batch: Sequence[LibraryStage]) -> list[LibraryStage]:
        """Call the library and store its results. Returns the stages whose vectors are spoiled."""
        library, routine = sys.modules[self.library], batch[0].routine
        signature, dtype = ROUTINES[routine.name], getattr(library, routine.dtype)
        count = len(signature.inputs)
        views = [
            [self._memory[span].view(dtype).reshape(shape) for span, shape in stage.operands()]
            for stage in batch
        ]
        inputs = views[0][:count]
        if len(batch) > 1:
            inputs = [library.concatenate([own[n] for own in views]) for n in range(count)]
        results = signature.function(library, *inputs)
        start = 0
        for own in views:
            end = start + len(own[0])
            for target, result in zip(own[count:], results, strict=False):
                target[...] = result[start:end]
            start = end
        # The vectors' entries lie between -1 and 1, so their sum is finite if they all are.
        if routine.name not in DECOMPOSITIONS or math.isfinite(results[0].sum()):
            return []
        pairs = zip(batch, views, strict=True)
        return [stage for stage, own in pairs if not math.isfinite(own[count].sum())]

    @np.errstate(all="ignore")
    def _run_on_host(self, stage: LibraryStage) -> None:
        """Try a stage again in NumPy and float64, which takes none of a GPU's memory."""
        signature, dtype = ROUTINES[stage.routine.name], stage.routine.dtype
        operands, count = stage.operands(), len(signature.inputs)
        inputs = [
            np.asarray(self._scratch[span]).view(dtype).reshape(shape)
            for span, shape in operands[:count]
        ]
        try:
            results = signature.function(np, *(x.astype(np.float64) for x in inputs))
            if stage.routine.name in DECOMPOSITIONS and not np.isfinite(results[0]).all():
                raise np.linalg.LinAlgError("its vectors are not finite")
        except _FAILURES as error:
            raise StepFailedError(
                f"{stage.routine.name} failed for {stage.tensor!r}, in float64 too: {error}. The "
                "step has stopped part-way, so load the weights and the state from a checkpoint"
            ) from error
        for (span, _), result in zip(operands[count:], results, strict=False):
            self._scratch[span] = np.ascontiguousarray(result, dtype).reshape(-1).view(np.uint8)


@contextlib.contextmanager
def _plain_arithmetic(library: ModuleType, memory: Stack) -> Iterator[None]:
    """A block for work on the memory's device, whatever modes the program has turned on."""
    with contextlib.ExitStack() as modes:
        if library is np:
            modes.enter_context(np.errstate(all="ignore"))
        elif library.__name__ == TORCH:
            modes.enter_context(library.autocast(memory.device.type, enabled=False))
        else:
            modes.enter_context(memory.device)
            # By default CuPy returns whatever cuSOLVER has left.
            modes.enter_context(importlib.import_module("cupyx").errstate(linalg="raise"))
        yield
