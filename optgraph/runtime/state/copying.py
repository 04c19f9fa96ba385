"""Copies of a state: whole, or of the model alone."""

from collections.abc import Mapping
from typing import Any

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.names import require_mapping
from optgraph.format.contract import WEIGHTS, owner_of, role_of
from optgraph.runtime.arrays.devices import CPU, Device, copies_on
from optgraph.runtime.arrays.views import checked_array
from optgraph.runtime.averages.swap import assign
from optgraph.runtime.records.matching import kind_of
from optgraph.runtime.records.memory_record import MemoryRecord
from optgraph.runtime.state import checkpoint
from optgraph.runtime.state.core import Core


def fork(core: Core, device: Device) -> Core:
    arrays, info = checkpoint.capture(core)
    bound = {
        owner_of(name): array
        for name, array in arrays.items()
        if role_of(name) in WEIGHTS and owner_of(name) in core.given
    }
    params = copies_on(device, bound | core.untrained())
    copy = Core(core.spec, params, device, core.backends, core.threads)
    checkpoint.restore(copy, MemoryRecord(arrays, info), params=False)
    return copy


def _model(core: Core) -> dict[str, Array]:
    lasting = core.lasting()
    return {
        name: lasting[name] for name in lasting if kind_of(name) in ("param", "master", "running")
    }


def snapshot(core: Core) -> dict[str, Array]:
    return copies_on(CPU, _model(core))


def restore_snapshot(core: Core, saved: Mapping[str, Any]) -> None:
    core.check_writable("restore a snapshot")
    targets = _model(core)
    if different := sorted(targets.keys() ^ require_mapping(saved, "a snapshot").keys(), key=str):
        raise OptgraphError(f"not a snapshot of this state: only one has {listing(different)}")
    sources = {
        name: checked_array(saved[name], f"{name!r} of the snapshot", x.shape, x.dtype.name)
        for name, x in targets.items()
    }
    core.anchor.mark_written()
    assign(targets, sources)
