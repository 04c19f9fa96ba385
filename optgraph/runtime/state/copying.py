"""Copies of a state: whole, or of the model alone."""

from collections.abc import Mapping

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.names import require_mapping
from optgraph.format import codecs
from optgraph.format.contract import WEIGHTS, owner_of, role_of
from optgraph.runtime.arrays.devices import CPU, Device, copies_on
from optgraph.runtime.arrays.views import checked_array
from optgraph.runtime.averages.average import assign
from optgraph.runtime.records.matching import kind_of
from optgraph.runtime.records.memory_record import MemoryRecord
from optgraph.runtime.state import checkpoint
from optgraph.runtime.state.binding import bind_arrays
from optgraph.runtime.state.bound import BoundState


def fork(state: BoundState, device: Device) -> BoundState:
    """An independent state on `device`, with copies of the parameters too."""
    arrays, info = checkpoint.capture(state)
    bound = {
        owner_of(name): array
        for name, array in arrays.items()
        if role_of(name) in WEIGHTS and owner_of(name) in state.given
    }
    params = copies_on(device, bound | state.untrained())
    copy = BoundState(
        state.spec, bind_arrays(state.spec, params, device), state.backends, state.threads
    )
    checkpoint.restore(copy, MemoryRecord(arrays, info), params=False)
    return copy


def _model(state: BoundState) -> dict[str, Array]:
    """The weights, their masters and the running states, by their names in the graph."""
    persistent = state.persistent()
    return {
        name: persistent[name]
        for name in persistent
        if kind_of(name) in ("param", "running") or codecs.is_weight_part(kind_of(name))
    }


def snapshot(state: BoundState) -> dict[str, Array]:
    return copies_on(CPU, _model(state))


def restore_snapshot(state: BoundState, saved: Mapping[str, object]) -> None:
    state.check_writable("restore a snapshot")
    targets = _model(state)
    if different := sorted(targets.keys() ^ require_mapping(saved, "a snapshot").keys(), key=str):
        raise OptgraphError(f"not a snapshot of this state: only one has {listing(different)}")
    sources = {
        name: checked_array(saved[name], f"{name!r} of the snapshot", x.shape, x.dtype.name)
        for name, x in targets.items()
    }
    state.torch_tensors.mark_written()
    assign(targets, sources)
