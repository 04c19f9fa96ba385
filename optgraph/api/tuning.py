"""The schedule that `optgraph tune` found, kept for one machine and one kind and size of step."""

import json
from dataclasses import asdict, replace

from optgraph.api.cache import cache_folder
from optgraph.base.cores import available_cores
from optgraph.base.errors import OptgraphError
from optgraph.base.files import replacing
from optgraph.format.artifact import digest
from optgraph.format.plan import CHOICES, Plan, Schedule
from optgraph.format.spec import Spec
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.backends.library import host_cpu


class Tuning:
    """The file in the cache that holds the best schedule of one step on one device."""

    def __init__(self, spec: Spec, plan: Plan, device: Device) -> None:
        kernels = sorted({plan.kernels[call.kernel].digest for call in plan.sweeps})
        kernels += sorted(x.digest for x in plan.kernels.values() if x.source)
        # What suits a step that fits in the cache does not suit a large one.
        size_class = sum(parameter.size for parameter in spec.parameters).bit_length() // 2
        key = repr((_machine(device), kernels, size_class))
        self.path = cache_folder() / f"schedule-{digest(key.encode())}.json"

    def load(self) -> Schedule:
        """The kept schedule, or the default if there is none or it is not valid."""
        try:
            kept = replace(Schedule(), **json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return Schedule()
        allowed = CHOICES | {"threads": (None, *range(1, available_cores() + 1))}
        # Values are compared as text, since True and 1.0 would equal 1.
        is_sound = all(repr(x) in map(repr, allowed[key]) for key, x in vars(kept).items())
        return kept if is_sound else Schedule()

    def save(self, schedule: Schedule) -> None:
        """Keep a schedule. Saving the default removes the file."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with replacing(self.path) as file:
                file.write(json.dumps(asdict(schedule)).encode())
            if schedule == Schedule():
                self.path.unlink()
        except OSError as error:
            raise OptgraphError(
                f"cannot keep the schedule in {self.path.parent} ({error.strerror}); "
                "OPTGRAPH_CACHE_DIR chooses another folder"
            ) from None


def _machine(device: Device) -> object:
    """What identifies the hardware that a schedule was tuned on."""
    if isinstance(device, CudaDevice):
        return device.context.capability
    return host_cpu(), available_cores()
