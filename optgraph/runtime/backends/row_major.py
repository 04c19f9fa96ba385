"""Steps on copies, for the tensors whose order in memory a matrix rule's kernels cannot walk."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, tensor_name
from optgraph.format.spec import Parameter, Rule, Spec, Tensor
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.arrays.layout import axis_order
from optgraph.runtime.arrays.layout_copies import LayoutCopies
from optgraph.runtime.arrays.views import view_like
from optgraph.runtime.backends.backend import (
    Backend,
    BackendFactory,
    Batch,
    Compiled,
    OpenMp,
    PendingReports,
    Ranks,
    Stages,
    run_through,
)


def with_copies(
    spec: Spec, device: Device, factory: BackendFactory, arrays: Mapping[str, Array], threads: int
) -> Backend:
    """`factory`'s back end, inside one that copies if any tensor needs that."""
    unfit = {
        index: p
        for index, p in enumerate(spec.parameters)
        if p.matrices and not _fits(p, spec.groups[p.group].rule, arrays[Role.PARAM.of(p.name)])
    }
    for name in (p.name for p in unfit.values() if p.has_blocks):
        raise OptgraphError(
            f"{name!r} does not lie in memory row by row, as a matrix rule with `moments: 8bit` "
            "needs; give a contiguous copy"
        )
    return (
        RowMajor(spec, device, factory, arrays, threads, unfit)
        if unfit
        else factory(arrays, threads)
    )


def _fits(parameter: Parameter, rule: Rule | None, array: Array) -> bool:
    """Whether the kernels can step the array where it is.

    Channels-last only reorders the columns, which matters only to a rule that keeps a state for
    them or decomposes a matrix.
    """
    assert parameter.matrices and rule
    needs_order = parameter.matrices.has_states_by_column or rule.has_linear_algebra
    order = [axis for axis in axis_order(array) if array.shape[axis] > 1]
    leading = sum(axis <= parameter.matrices.batch_axes for axis in order)
    fixed = len(order) if needs_order else leading
    return order[:fixed] == sorted(order)[:fixed]


class RowMajor:
    """A back end around another, which steps row-major copies of the `unfit` parameters."""

    is_one_call = False

    def __init__(
        self,
        spec: Spec,
        device: Device,
        factory: BackendFactory,
        arrays: Mapping[str, Array],
        threads: int,
        unfit: Mapping[int, Parameter],
    ) -> None:
        self._device, self._unfit, coarse = device, unfit, contract.coarse_slots(spec)
        names = (tensor_name(slot, p.name) for p in unfit.values() for slot in ("param", *p.slots))
        self._own = {name: arrays[name] for name in names if name not in coarse}
        copies = {name: self._row_major(array) for name, array in self._own.items()}
        self._copies = LayoutCopies(copies, transfer=device.write)
        self._gradients: dict[tuple[int, str], Array] = {}
        self._inner = inner = cast(Compiled, factory({**arrays, **copies}, threads))
        self.has_reductions, self.adder = inner.has_reductions, inner.adder
        self.prepare_rows, self.sum_rows = inner.prepare_rows, inner.sum_rows
        self.partial_sums = inner.partial_sums

    def prepare_addends(self) -> bool:
        return False

    def step(self, batch: Batch) -> PendingReports | None:
        return run_through(self.stages(batch))

    def stages(self, batch: Batch) -> Stages:
        write, addresses = self._device.write, batch.addresses.copy()
        unfit = {n: p for n, p in self._unfit.items() if not batch.part or n in batch.part.tensors}
        owners = {p.name for p in unfit.values()}
        originals = {name: x for name, x in self._own.items() if owner_of(name) in owners}
        for index, p in unfit.items():
            if addresses[index] and (dtype := "float32" if batch.widened[index] else p.grad_dtype):
                given = view_like(self._own[Role.PARAM.of(p.name)], int(addresses[index]), dtype)
                if (index, dtype) not in self._gradients:
                    self._gradients[index, dtype] = self._row_major(given)
                write(copy := self._gradients[index, dtype], given)
                addresses[index] = copy.ctypes.data
        self._copies.fill(originals)
        reports = yield from self._inner.stages(replace(batch, addresses=addresses))
        self._copies.write_back(originals)
        return reports

    def relocate(self, addresses: Mapping[str, int]) -> None:
        for name in addresses.keys() & self._own:
            self._own[name] = view_like(
                self._own[name], addresses[name], self._own[name].dtype.name
            )
        self._inner.relocate({n: x for n, x in addresses.items() if n not in self._own})

    def borrow(self, openmp: OpenMp | None, library: str) -> None:
        self._inner.borrow(openmp, library)

    def join(self, ranks: Ranks) -> None:
        self._inner.join(ranks)

    def _row_major(self, like: Array) -> Array:
        return self._device.allocate(
            [Tensor("", like.shape, like.dtype.name)], [list(range(like.ndim))]
        )[0]
