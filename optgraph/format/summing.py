"""The CPU kernels that add gradients up: micro-batches, strided ones, and repeated rows."""

import hashlib
from dataclasses import replace
from enum import IntEnum

from optgraph.base import dtypes
from optgraph.format.plan import Argument, Kernel, Plan
from optgraph.format.spec import Spec

GATHER, SUM_ROWS = "gather", "sum_rows"


class GatherRow(IntEnum):
    """The positions of the words in a gather's call.

    The target is dense. The source has any strides, which are in bytes.
    """

    TARGET = 0
    SOURCE = 1  # 0 if there is nothing to do
    ADDS = 2  # 1 to add to the target, and 0 to copy
    COLUMNS = 3  # 0 if the source is dense too. A task then counts elements, and otherwise rows
    STRIDE = 4  # from one column to the next
    RANK = 5  # how many axes count rows
    AXES = 6  # the length and the stride of each axis that counts rows, the innermost first


class SumRowsCall(IntEnum):
    """The positions of the words in a call that adds a sparse gradient's values to a `RowSum`.

    The sum at position p takes the values' rows `order[bounds[p]]` to `order[bounds[p + 1] - 1]`,
    in that order. A task counts positions. `struct SumRows` in prelude.cu has the same words.
    """

    ROW_SUM = 0
    VALUES = 1
    BOUNDS = 2
    ORDER = 3
    ROW_LENGTH = 4
    KEPT = 5  # how many sums go on from earlier micro-batches. The others start from 0


def sum_rows(source: str) -> Kernel:
    """The kernel that adds up repeated rows of the dtype `source`."""
    name = f"{SUM_ROWS}_{source}"
    arguments = Argument("tensor", source), Argument("tensor", dtypes.arithmetic_type(source))
    return Kernel(name, SUM_ROWS, "", arguments, (), _digest(name))


def gather(source: str, target: str) -> Kernel:
    """The kernel that copies or adds an array of the dtype `source` into one of `target`."""
    name = f"{GATHER}_{source}_{target}"
    arguments = Argument("tensor", source), Argument("tensor", target)
    return Kernel(name, GATHER, "", arguments, (), _digest(name))


def summed(kernel: Kernel) -> Kernel:
    """A twin that adds the last micro-batch to the sum of the others as it reads them.

    In the place of a gradient's address, its call has that of the pair of their addresses.
    """
    arguments = tuple(
        replace(x, dtype=dtypes.arithmetic_type(x.dtype), addend=x.dtype)
        if place in kernel.gradients
        else x
        for place, x in enumerate(kernel.arguments)
    )
    name, digest = f"{kernel.name}_summed", _digest(f"{kernel.digest} {kernel.gradients}")
    return replace(kernel, name=name, arguments=arguments, digest=digest, wide=None)


def all_for(spec: Spec, plan: Plan) -> list[Kernel]:
    """Every such kernel that a step could need, for a folder that must load without TVM."""
    kinds = sorted({p.grad_dtype for p in spec.parameters if p.grad_dtype})
    twins = [summed(kernel) for kernel in plan.kernels.values() if kernel.gradients]
    # A record holds a table's pending rows in the wider type.
    sparse = {p.grad_dtype for p in spec.parameters if p.grad_dtype and p.is_sparse}
    sparse |= set(map(dtypes.arithmetic_type, sparse))
    gathers = (gather(x, dtypes.arithmetic_type(x)) for x in kinds)
    return [*gathers, *map(sum_rows, sorted(sparse)), *twins]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
