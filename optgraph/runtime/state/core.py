"""The parts of a `TrainState`, as the modules that save, load and move it share them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.locks import new_lock
from optgraph.base.names import Named
from optgraph.format import contract
from optgraph.format.contract import CUSTOM_SLOT, Role
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.averages.swap import Swap
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.state.binding import Anchor, bind_arrays
from optgraph.runtime.state.hyper import Hyperparameters
from optgraph.runtime.state.stepper import Stepper


class Core(Stepper):
    """All that lives on one device. Its owner holds the lock around every use."""

    def __init__(
        self,
        spec: Spec,
        params: Mapping[str, Any],
        device: Device,
        backends: Callable[[Device], BackendFactory],
        threads: int,
    ) -> None:
        self.backends, self.threads = backends, threads
        binding = bind_arrays(spec, params, device)
        super().__init__(spec, binding.arrays, device, backends(device)(binding.arrays, threads))
        self.given = binding.given
        self.anchor = Anchor(spec, self.given, self.backend.target)
        self.hyper = Hyperparameters(spec, self.arrays)
        self.swap = Swap()
        self.metadata: dict[str, str] = {}
        # Set while a load is writing, and left set if the disk fails under it.
        self.half_loaded = False

    @functools.cached_property
    def slots(self) -> Named[Named[Array]]:
        slots = {
            p.name: Named(
                f"slot of {p.name!r} named",
                {
                    slot.removeprefix(CUSTOM_SLOT): self.arrays[
                        contract.tensor_name(slot, p.name)
                    ].view()
                    for slot in p.slots
                },
            )
            for p in self.spec.parameters
        }
        slots |= {name: slots[owner] for name, owner in self.spec.ties.items() if owner in slots}
        return Named("parameter with state named", slots)

    def lasting(self) -> dict[str, Array]:
        """The state's tensors and counters; the true weights even while the average stands in."""
        self.check_readable()
        names = [tensor.name for tensor in contract.state_tensors(self.spec)]
        names += contract.counters(self.spec)
        originals = {Role.PARAM.of(n): x for n, x in self.swap.originals.items()}
        return {name: originals.get(name, self.arrays[name]) for name in names}

    def untrained(self) -> dict[str, Array]:
        """The frozen, excluded and int64 tensors that were bound, as they are now."""
        names = {*(tensor.name for tensor in self.spec.frozen), *self.spec.excluded}
        return {
            name: as_array(value, f"the parameter {name!r}")
            for name, value in self.given.items()
            if name in names or dtypes.name_of(value) == "int64"
        }

    def check_readable(self) -> None:
        self.anchor.check()
        if self.half_loaded:
            raise OptgraphError("a load failed part-way, after its checks; load a record again")

    def check_writable(self, action: str) -> None:
        self.swap.refuse(action)
        self.check_readable()


class Seat:
    """A state's present core, which `to` replaces, and the lock by which calls take turns."""

    def __init__(self, core: Core) -> None:
        self.core, self.lock = core, new_lock()
