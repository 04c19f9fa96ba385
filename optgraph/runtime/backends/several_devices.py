"""One step over tensors that lie on several devices.

Each device runs the whole graph, with the tensors of the others empty. Wherever the graph reads
sums of tensors they stop and share those, so all reach the same norm, skip and counters. The CPU
always takes part: its counters and reports are the state's, and the others work on copies.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import WEIGHTS, owner_of, role_of
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import CPU, Device, copies_on, device_of, placeholder
from optgraph.runtime.backends.backend import (
    BackendFactory,
    Batch,
    Compiled,
    OpenMp,
    Ranks,
    RowAddition,
    Stages,
    Sums,
    Transfer,
    run_through,
)


@dataclass(frozen=True)
class _AllReducePoint:
    """A device's sums at a point where all devices share theirs. A call shares them with ranks."""

    phase: Sequence[Sums]
    among_ranks: Callable[[], None] | None

    def __call__(self) -> None:
        if self.among_ranks:
            self.among_ranks()


@dataclass(frozen=True)
class _Peers:
    """The `Ranks` of one device. Only the CPU combines its sums with those of other processes."""

    ranks: Ranks | None
    is_cpu: bool

    def combine(self, phase: Sequence[Sums]) -> _AllReducePoint:
        return _AllReducePoint(
            phase, self.ranks.combine(phase) if self.ranks and self.is_cpu else None
        )

    def exchange(self, scratch: Array, transfers: Sequence[Transfer]) -> Callable[[], None]:
        assert self.ranks
        return self.ranks.exchange(scratch, transfers)


class SeveralDevices:
    """A back end that keeps one back end for each device in step with the others."""

    is_one_call = False

    def __init__(
        self,
        spec: Spec,
        factories: Callable[[Spec, Device], BackendFactory],
        arrays: Mapping[str, Array],
        threads: int,
    ) -> None:
        # The device of each parameter and running state.
        self._homes = {
            owner_of(n): device_of(x) for n, x in arrays.items() if role_of(n) in WEIGHTS
        }
        counters = {name: arrays[name] for name in contract.counters(spec)}
        self._backends: dict[Device, Compiled] = {}
        # Each GPU's copy of a counter, and the counter itself.
        self._counters: list[tuple[Array, Array]] = []
        # The CPU last, so that the GPUs are at work while it is.
        for device in [*dict.fromkeys(x for x in self._homes.values() if x is not CPU), CPU]:
            own = self._spec_on(spec, device)
            absent = (x for x in contract.state_tensors(own) if not self._is_on(x.name, device))
            empty = {x.name: placeholder(device, x.shape, x.dtype) for x in absent}
            copies = {} if device is CPU else copies_on(device, counters)
            self._counters += [(copy, counters[name]) for name, copy in copies.items()]
            backend = factories(own, device)({**arrays, **empty, **copies}, threads)
            self._backends[device] = cast(Compiled, backend)
        self.has_reductions = self._backends[CPU].has_reductions
        self._masks = {
            device: np.array([self._homes[p.name] is device for p in spec.parameters])
            for device in self._backends
        }
        self.join(None)

    def step(self, batch: Batch) -> None:
        run_through(self.stages(batch))

    def stages(self, batch: Batch) -> Stages:
        if batch.has_scalars:
            for copy, counter in self._counters:
                copy[...] = counter
        runs = [
            backend.stages(replace(batch, addresses=batch.addresses * self._masks[device]))
            for device, backend in self._backends.items()
        ]
        while True:
            points = [point for point in map(_run_to_all_reduce, runs) if point]
            if not points:
                return None
            *on_gpus, on_cpu = points
            for number, sums in enumerate(on_cpu.phase):
                _set_totals(sums, np.sum([_totals(x.phase[number]) for x in points], axis=0))
            yield on_cpu
            for point in on_gpus:
                for sums, agreed in zip(point.phase, on_cpu.phase, strict=True):
                    _set_totals(sums, np.add.reduceat(agreed.chunks, agreed.bounds[:-1]))

    def adder(self, sizes: Sequence[int], kinds: Sequence[tuple[str, str]]) -> None:
        """Leave the sums of gradients to each tensor's device."""

    def prepare_rows(self, dtype: str) -> None:
        self._backends[CPU].prepare_rows(dtype)

    def sum_rows(self, addition: RowAddition) -> None:
        self._backends[self._homes[addition.tensor]].sum_rows(addition)

    def partial_sums(self, tensors: Sequence[int]) -> list[Array]:
        return [x for backend in self._backends.values() for x in backend.partial_sums(tensors)]

    def prepare_addends(self) -> bool:
        return False

    def relocate(self, addresses: Mapping[str, int]) -> None:
        for device, backend in self._backends.items():
            backend.relocate({n: x for n, x in addresses.items() if self._is_on(n, device)})

    def borrow(self, openmp: OpenMp | None, library: str) -> None:
        self._backends[CPU].borrow(openmp, library)

    def join(self, ranks: Ranks | None) -> None:
        for device, backend in self._backends.items():
            backend.join(_Peers(ranks, device is CPU))

    def _is_on(self, name: str, device: Device) -> bool:
        return self._homes[owner_of(name)] is device

    def _spec_on(self, spec: Spec, device: Device) -> Spec:
        """The spec with the tensors of all other devices empty."""
        here = {name for name, home in self._homes.items() if home is device}
        parameters = (p if p.name in here else p.emptied() for p in spec.parameters)
        running = (r if r.name in here else replace(r, shape=(0,)) for r in spec.running)
        return replace(spec, parameters=tuple(parameters), running=tuple(running))


def _run_to_all_reduce(stages: Stages) -> _AllReducePoint | None:
    """Run one device's step until it must share its sums. None if it has ended instead."""
    for pause in stages:
        if isinstance(pause, _AllReducePoint):
            return pause
        pause()
    return None


def _totals(sums: Sums) -> Array:
    """Each tensor's sum over its chunks."""
    return np.where(sums.is_empty, 0, np.add.reduceat(np.asarray(sums.chunks), sums.bounds[:-1]))


def _set_totals(sums: Sums, totals: Array) -> None:
    """Put each tensor's total in its first chunk, and zeros in its others."""
    chunks = np.zeros(len(sums.chunks))
    chunks[sums.bounds[:-1]] = totals
    sums.chunks[...] = chunks
