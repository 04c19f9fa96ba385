"""Run a step's decompositions in the host's own linear algebra, on views of its scratch memory.

The library is torch under PyTorch, the state's framework on a GPU, and otherwise NumPy. The
matrices of one shape in a phase go to it in one call, on its current stream. Only the flags that
say which of them are due must reach the host, so a GPU is waited for once in each step, and again
for each condition that a rule takes from a tensor's values.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, warn
from optgraph.base.linear_algebra import ROUTINES, Stack
from optgraph.format.plan import Routine
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.backends.image import WORD

NUMPY = "numpy"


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


def require_none(routines: Sequence[str], host: str) -> None:
    """Refuse a plan's routines for a host that has no library for them."""
    if routines:
        raise OptgraphError(
            f"{host} has no linear algebra, which this step needs for {' and '.join(routines)}; "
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
        self._failures: list[str] = []

    def end_step(self) -> None:
        """Forget the step's flags. Its warnings come only now, since they may be set to raise."""
        failures, self._failures, self._flags = self._failures, [], None
        for failure in failures:
            warn(failure)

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

    def _run(self, batch: Sequence[LibraryStage]) -> None:
        """Run stages that have one routine and one shape of matrix, in one call."""
        library, signature = sys.modules[self.library], ROUTINES[batch[0].routine.name]
        count = len(signature.inputs)
        memory = self._scratch if library is np else library.from_dlpack(self._scratch)
        with _plain_arithmetic(library, memory):
            views = [_views(library, memory, stage) for stage in batch]
            inputs = [library.concatenate([own[n] for own in views]) for n in range(count)]
            try:
                results = signature.function(library, *inputs)
            except _FAILURES:
                for stage, own in zip(batch, views, strict=True):
                    _store([own[count:]], self._with_care(library, stage, own[:count]))
            else:
                _store([own[count:] for own in views], results)

    def _with_care(
        self, library: ModuleType, stage: LibraryStage, inputs: Sequence[Stack]
    ) -> Sequence[Stack]:
        """Try one stage again in float64. If that fails too, its matrix counts as zeros."""
        function = ROUTINES[stage.routine.name].function
        try:
            return function(library, *(library.asarray(x, dtype=library.float64) for x in inputs))
        except _FAILURES as error:
            self._failures.append(
                f"{stage.routine.name} failed for {stage.tensor!r}, so this step takes the "
                f"identity for its basis: {error}"
            )
        if stage.routine.name == "sort_columns":
            return inputs[:1]
        identity = library.zeros_like(inputs[0])
        diagonal = list(range(min(identity.shape[1:])))
        identity[:, diagonal, diagonal] = 1
        return identity, library.zeros_like(identity[:, :1])


# What the libraries raise when a decomposition does not converge, or finds no room to work in.
_FAILURES = (np.linalg.LinAlgError, RuntimeError, MemoryError)


def _plain_arithmetic(library: ModuleType, memory: Stack) -> AbstractContextManager[object]:
    """A context for work on the memory's device, whatever modes the program has turned on."""
    context: AbstractContextManager[object]
    if library.__name__ == TORCH:
        context = library.autocast(memory.device.type, enabled=False)
    else:
        context = np.errstate(all="ignore") if library is np else memory.device
    return context


def _views(library: ModuleType, memory: Stack, stage: LibraryStage) -> list[Stack]:
    """A stage's inputs and results, each as a stack of matrices."""
    signature, dtype = ROUTINES[stage.routine.name], stage.routine.dtype
    batch, rows, columns = stage.shape
    views = []
    for offset, is_row in zip(stage.offsets, signature.inputs + signature.results, strict=False):
        shape = batch, 1 if is_row else rows, columns
        end = offset + math.prod(shape) * dtypes.itemsize(dtype)
        views.append(memory[offset:end].view(getattr(library, dtype)).reshape(shape))
    return views


def _store(targets: Sequence[Sequence[Stack]], results: Sequence[Stack]) -> None:
    """Hand out each result's matrices to the stages, in order."""
    start = 0
    for own in targets:
        end = start + len(own[0])
        for target, result in zip(own, results, strict=False):
            target[...] = result[start:end]
        start = end
