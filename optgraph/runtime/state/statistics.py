"""The statistics that a step blends into its running states."""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.names import require_mapping, unknown
from optgraph.format.contract import Role
from optgraph.format.spec import Running, Tensor
from optgraph.runtime.arrays.devices import CPU, device_of
from optgraph.runtime.arrays.layout import axis_order, is_dense, with_rows
from optgraph.runtime.arrays.region import Region
from optgraph.runtime.arrays.views import checked_array


def _content(array: Array) -> bytes:
    return array.tobytes()


def _as_one_row(array: Array) -> Region:
    """The array's memory with a new first axis of length 1."""
    return Region(array.ctypes.data, (1, *array.shape), (0, *array.strides), array.dtype, array)


class Statistics:
    """Checks and queues each replica's statistics, and stacks them as the graph takes them."""

    def __init__(self, running: tuple[Running, ...], arrays: Mapping[str, Array]) -> None:
        self._specs = {spec.name: spec for spec in running}
        views = {name: arrays[Role.RUNNING.of(name)] for name in self._specs}
        self._devices = {name: device_of(view) for name, view in views.items()}
        self._orders = {name: axis_order(view) for name, view in views.items()}
        self._queued: dict[str, list[Array]] = {}
        # Kept from step to step, so that their addresses stay the same.
        self._stacks: dict[str, Array] = {}

    def put(self, name: str, stat: object) -> None:
        """Queue a copy of one replica's statistic for the next step."""
        self._queued.setdefault(name, []).append(self._checked(name, stat).copy())

    def queued(self) -> dict[str, list[Array]]:
        return self._queued

    def requeue(self, stacked: Mapping[str, Array]) -> None:
        """Replace the queue by a checkpoint's, which has a row for each replica."""
        self._queued = {name: list(map(np.array, x)) for name, x in stacked.items() if len(x)}

    def check(self, stats: Mapping[str, object]) -> dict[str, list[Array]]:
        """A user's `stats` as a list of arrays for each running state."""
        checked = {}
        for name, given in require_mapping(stats, "stats").items():
            if name not in self._specs:
                raise unknown("running state", name, self._specs)
            replicas = given if isinstance(given, list | tuple) else [given]
            checked[name] = [self._checked(name, x) for x in replicas if x is not None]
        return checked

    def take(self, given: Mapping[str, list[Array]]) -> dict[str, Array]:
        """Empty the queue, and stack it with `given`, by the name of the graph's input."""
        queued, self._queued = self._queued, {}
        stacked = {}
        for name in given.keys() | queued.keys():
            waiting = queued.get(name, [])
            if len(waiting) > 1:
                # By content, so that the sum does not depend on which thread came first.
                waiting = sorted(waiting, key=_content)
            replicas = [*given.get(name, ()), *waiting]
            if len(replicas) == 1 and self._is_readable_in_place(name, replicas[0]):
                stacked[Role.STAT.of(name)] = self._devices[name].wrap(_as_one_row(replicas[0]))
            elif replicas:
                rows = stacked[Role.STAT.of(name)] = self._stack(name, len(replicas))
                for row, replica in enumerate(replicas):
                    rows[row] = replica
        return stacked

    def _is_readable_in_place(self, name: str, stat: Array) -> bool:
        """Whether a GPU can read a statistic where it lies, which saves it a launch."""
        device = self._devices[name]
        return (
            device is not CPU and device_of(stat) is device and is_dense(stat, self._orders[name])
        )

    def _stack(self, name: str, count: int) -> Array:
        """Room for this many replicas, each laid out like the running state."""
        if name not in self._stacks or len(self._stacks[name]) < count:
            spec = self._specs[name]
            tensor = Tensor(name, (count, *spec.shape), spec.dtype)
            order = with_rows(self._orders[name], len(tensor.shape))
            (self._stacks[name],) = self._devices[name].allocate([tensor], [order])
        return self._stacks[name][:count]

    def _checked(self, name: str, stat: object) -> Array:
        spec = self._specs[name]
        return checked_array(stat, f"the statistic of {name!r}", spec.shape, spec.dtype)
