"""Takes a step on the CPU in one native call, for as long as little but the gradients is new.

Python checks an optimizer's groups and tensors, and alone knows what to do when they change. A
`Watch` remembers what Python last accepted, and notices that anything at all differs from it:

    watch.note(groups)
    ...                      # Python's checks, which may raise
    watch.confirm(groups)    # counts only if they are still as they were noted

So no check exists twice, and none is left out unless its answer is known. Only the gradients and
the learning rates, which are new at most steps, are read and checked in C. A sparse gradient is
handed back to Python, which checks it and sums its rows.
"""

import collections
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from optgraph.base.dtypes import Array
from optgraph.format.contract import FOLLOW_SCHEDULE
from optgraph.native import runtime
from optgraph.runtime.arrays.locator import torch_access
from optgraph.runtime.backends.cpu import CpuBackend, Launch
from optgraph.runtime.state.stepper import Stepper
from optgraph.torch import private
from optgraph.torch.memory.addresses import TensorAddresses
from optgraph.torch.stepping.finder import TensorFinder
from optgraph.torch.stepping.numbers import StepNumbers

_NAMES = "grad", "requires_grad", "params", "lr"
# `Rate` in native/python_replay.c.
_RATE = struct.Struct("qqdd")


class Replay:
    """One binding's two watches, and the native step that they guard."""

    def __init__(
        self,
        stepper: Stepper,
        finder: TensorFinder,
        addresses: TensorAddresses,
        numbers: StepNumbers,
    ) -> None:
        access, rates = torch_access(), numbers.free_rates()
        keys = ["params", "lr"] if rates else ["params"]
        # A number in a tensor can change in place, so this watch is not told how to read one.
        #: Watches the groups, and of their parameters only how many each has.
        self.settings = runtime.Watch((), collections.defaultdict, *keys)
        #: Watches the members, their states and the shared state, as one tuple.
        self.tensors = runtime.Watch(access, collections.defaultdict)
        self._backend = cast(CpuBackend, stepper.backend)
        #: Says what the last step did, until another begins. It keeps no scratch memory alive.
        self.report = functools.partial(stepper.history.add, stepper.arrays, None)
        #: What `prepare_launch` gave, for as long as it is sure to give the same again.
        self.launch: Launch | None = None
        self._protocol = stepper.protocol
        #: Gives the launch of each part that `apply` has had, except a step's first, by its places.
        self.known_parts = self._backend.known_launches
        self._addresses = addresses.addresses  # The native step reads this array.
        owned = [addresses.places_by_owner[p.name] for p in stepper.protocol.parameters]
        gradients, tables = stepper.gradients, stepper.gradients.sparse.tables
        self.native = runtime.Replay(
            access,
            _NAMES,
            (torch.Tensor.is_neg, private.advance_write_counts),
            (self.settings, self.tensors),
            (_words(finder.trained_places), _words(finder.idle_places)),
            stepper.protocol.native,
            gradients.locator.native,
            tuple(map(_words, self._backend.cells())),
            (
                addresses.locator.native,
                self._addresses.ctypes.data,
                _words(list(itertools.chain(*owned))),
                _words(np.cumsum([0, *map(len, owned)])),
            ),
            tuple(
                functools.partial(gradients.sum_rows_now, n) if n in tables else None
                for n in range(len(owned))
            ),
            b"".join(_RATE.pack(*rate) for rate in rates),
            stepper.arrays["applied"].ctypes.data,
            FOLLOW_SCHEDULE,
        )

    def forget(self) -> None:
        """Call it before Python changes the step's tables."""
        self.tensors.is_confirmed, self.launch = False, None

    def prepare_launch(self) -> Launch:
        """The whole step's tasks, and the threads for them."""
        launch = self._backend.launch()
        if not launch.parallel and launch.threads == 1:  # Otherwise it follows torch's count.
            self.launch = launch
        return launch

    def apply(self, tensors: list[torch.Tensor], grads: dict[int, Any]) -> bool:
        """As `Binding.apply`. False, with nothing changed, if that needs the general path."""
        launch = self._backend.launch(self._protocol.next_part(grads))
        if self._protocol.native.has_early_scalars:
            self.known_parts()[tuple(grads)] = launch
        return self.native.apply(tensors, grads, launch)


def _words(numbers: Sequence[int] | Array) -> bytes:
    return np.asarray(numbers, np.int64).tobytes()
