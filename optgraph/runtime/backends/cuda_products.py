"""A matrix rule's 16-bit products, on tensor cores, through torch or CuPy.

The factors and the results lie in the step's scratch memory. Tensors of one shape have theirs at
equal distances there, so one call of the library takes them all.
"""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.plan import NARROW_PRODUCT_TYPE, Kernel
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.backends.pipelines import Placed

_ITEM_BYTES = dtypes.itemsize(NARROW_PRODUCT_TYPE)
# torch has the second from 2.7 on.
_NARROW_SUMS = ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation")


class _Stack(NamedTuple):
    """Matrices of one shape in scratch memory. Its offset and strides count elements."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    offset: int


class LibraryProducts:
    """Makes the calls of torch or CuPy that multiply matrices in a step's scratch memory."""

    def __init__(self, device: CudaDevice, scratch: Array) -> None:
        if not device.framework:
            raise OptgraphError(
                "a GPU computes Muon's 16-bit products through torch or CuPy, and neither is in "
                "use; install one that is built for CUDA and, in a program, import it before the "
                "state is bound or moved; or set `precision: {products: float32}`, which is many "
                "times slower"
            )
        self._is_torch, self._library = device.framework == TORCH, sys.modules[device.framework]
        narrow = getattr(self._library, NARROW_PRODUCT_TYPE)
        if self._is_torch:
            # Or a state that is bound under inference_mode could not step outside it.
            with self._library.inference_mode(False):
                self._memory = self._library.from_dlpack(scratch).view(narrow)
        else:
            self._memory = self._library.from_dlpack(scratch).view(narrow)

    def calls(self, kernel: Kernel, stages: Sequence[Placed]) -> Iterator[Callable[[], object]]:
        """Functions that compute these stages' products, on the library's current stream."""
        for batch in _batches(stages):
            stacks = _stacks(kernel, batch)
            if self._is_torch:
                left, right, result = (self._memory.as_strided(*stack) for stack in stacks)
                yield functools.partial(self._multiply_with_torch, left, right, result)
            else:
                yield functools.partial(self._multiply_with_cupy, stacks)

    def _multiply_with_torch(self, left: object, right: object, result: object) -> None:
        """Multiply with float32 sums, whatever the program allows for its own products."""
        settings = self._library.backends.cuda.matmul
        allowed = [name for name in _NARROW_SUMS if getattr(settings, name, False)]
        try:
            for name in allowed:
                setattr(settings, name, False)
            self._library.bmm(left, right, out=result)
        finally:
            for name in allowed:
                setattr(settings, name, True)

    def _multiply_with_cupy(self, stacks: Sequence[_Stack]) -> None:
        """Multiply one matrix at a time, since CuPy would widen a batch to float32."""
        cupy = self._library
        views = [
            cupy.lib.stride_tricks.as_strided(
                self._memory[offset:], shape, [_ITEM_BYTES * stride for stride in strides]
            )
            for shape, strides, offset in stacks
        ]
        with self._memory.device:
            for left, right, result in zip(*views, strict=True):
                cupy.dot(left, right, out=result)


def _batches(stages: Sequence[Placed]) -> list[list[Placed]]:
    """Group the stages that one batched product can compute.

    Where a tensor has several in a phase, as its pieces do, each goes with its like in the others.
    """
    alike = collections.defaultdict[object, list[Placed]](list)
    for stage in stages:
        alike[stage.shape, stage.stage.operands].append(stage)
    batches: list[list[Placed]] = []
    for stage in itertools.chain(*alike.values()):
        if batches and _continues(batches[-1], stage):
            batches[-1].append(stage)
        else:
            batches.append([stage])
    return batches


def _continues(batch: Sequence[Placed], stage: Placed) -> bool:
    """Whether a stage has the batch's shape, and lies at the batch's stride after its last.

    A tensor that is a batch of matrices already has a call of its own.
    """
    if stage.shape != batch[0].shape or stage.shape[0] != 1:
        return False
    distances = _distances(batch[-1], stage)
    return min(distances) > 0 and (len(batch) == 1 or distances == _distances(*batch[:2]))


def _distances(earlier: Placed, later: Placed) -> list[int]:
    """For each operand, how many elements lie between those of two stages."""
    return [(b - a) // _ITEM_BYTES for a, b in zip(earlier.numbers, later.numbers, strict=True)]


def _stacks(kernel: Kernel, batch: Sequence[Placed]) -> list[_Stack]:
    """The left factors, the right factors and the results."""
    count, rows, columns, depth = batch[0].shape
    shapes = [(rows, depth), (depth, columns), (rows, columns)]
    distances = _distances(*batch[:2]) if len(batch) > 1 else [m * n for m, n in shapes]
    stacks = []
    for argument, (m, n), distance, offset in zip(
        kernel.arguments, shapes, distances, batch[0].numbers, strict=True
    ):
        strides = (1, m) if argument.layout.endswith("transposed") else (n, 1)
        shape = count * len(batch), m, n
        stacks.append(_Stack(shape, (distance, *strides), offset // _ITEM_BYTES))
    return stacks
