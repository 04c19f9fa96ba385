"""Check a user's parameters against the manifest, and make the rest of the state around them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, suggestion
from optgraph.base.names import require_mapping
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, slot_of
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.arrays.devices import CPU, Device, copies_on, device_of
from optgraph.runtime.arrays.layout import (
    axis_order,
    is_dense,
    overlaps,
    same_view,
    span,
    with_rows,
)
from optgraph.runtime.arrays.locator import Locator
from optgraph.runtime.arrays.store import ANY_ARRAYS, Store
from optgraph.runtime.arrays.views import (
    as_array,
    checked_array,
    is_integer,
    is_writable,
    torch_tensor_type,
)
from optgraph.runtime.state.starting import give_starting_values

_MOST_PROBLEMS_SHOWN = 8


@dataclass(frozen=True)
class Binding:
    """A user's parameters, together with the state that was made for them."""

    # Every array that the graph reads or writes from step to step, by its name there.
    arrays: dict[str, Array]
    # The user's own objects, under every name that they have.
    given: dict[str, object]
    device: Device


class TorchTensors:
    """The bound tensors that are torch's, which may give them memory that a step would miss."""

    def __init__(self, spec: Spec, given: Mapping[str, object]) -> None:
        updated = {tensor.name: tensor for tensor in (*spec.parameters, *spec.running)}
        self._tensors = {
            name: value
            for name, value in given.items()
            if isinstance(value, torch_tensor_type()) and spec.ties.get(name, name) in updated
        }
        self._places = self._current_places()
        expected = [
            (name, as_array(value, name), updated[spec.ties.get(name, name)].dtype)
            for name, value in self._tensors.items()
        ]
        self._locator = Locator(expected)
        self._addresses = np.array([place[0] for place in self._places], np.int64).tobytes()

    def check(self) -> None:
        """Refuse to go on if a tensor no longer lies where it did when it was bound."""
        tensors = self._tensors
        if not tensors or self._locator.lie_at(tensors, self._addresses):
            return
        changes = zip(tensors, self._current_places(), self._places, strict=True)
        if moved := [name for name, now, then in changes if now != then]:
            raise OptgraphError(
                f"the memory of {listing(moved)} has been replaced since bind "
                "(by .to(), .data = or the like); bind the parameters again"
            )
        # A storage that was freed can return smaller at the same address.
        for name, address in zip(tensors, self._locator.addresses, strict=True):
            if not address:
                as_array(tensors[name], f"the parameter {name!r}")

    def mark_written(self) -> None:
        """Tell autograd that the tensors' values are about to change."""
        if self._tensors:
            sys.modules["torch"].autograd.graph.increment_version(self._tensors.values())

    def _current_places(self) -> list[tuple[int, object, object, object]]:
        return [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in self._tensors.values()]


def small_arrays(spec: Spec, device: Device) -> dict[str, Array]:
    """The counters, options and reports. Only the counters, which steps change, are on `device`."""
    return (
        copies_on(device, contract.counters(spec)) | contract.options(spec) | contract.reports(spec)
    )


def _device_for(spec: Spec, given: Mapping[str, object]) -> Device:
    """Where the first of the tensors that a step updates is."""
    updated = {tensor.name for tensor in (*spec.parameters, *spec.running)}
    name = next((name for name in given if spec.ties.get(name, name) in updated), None)
    return CPU if name is None else device_of(as_array(given[name], f"the parameter {name!r}"))


def bind_arrays(spec: Spec, params: Mapping[str, object], device: Device | None = None) -> Binding:
    """Check the parameters and allocate their state, by default on the device that they are on."""
    given = dict(require_mapping(params, "params"))
    device = device or _device_for(spec, given)
    views = _views(spec, given, device)
    _check_disjoint(views, {tensor.name for tensor in spec.frozen})

    arrays = small_arrays(spec, device)
    arrays |= {Role.PARAM.of(p.name): views[p.name] for p in spec.parameters}
    arrays |= {Role.RUNNING.of(r.name): views[r.name] for r in spec.running if r.name in views}
    own = [tensor for tensor in contract.state_tensors(spec) if tensor.name not in arrays]
    # Slot by slot, so that a sweep walks each of them from one end to the other.
    own.sort(key=lambda tensor: slot_of(tensor.name))
    orders = {name: axis_order(view) for name, view in views.items()}
    row_major = contract.coarse_slots(spec)
    layouts = []
    for tensor in own:
        order = [] if tensor.name in row_major else orders.get(owner_of(tensor.name), [])
        layouts.append(with_rows(order, len(tensor.shape)))
    arrays |= zip((tensor.name for tensor in own), device.allocate(own, layouts), strict=True)
    give_starting_values(Store(spec, arrays, ANY_ARRAYS), {tensor.name for tensor in own})

    by_owner = {spec.ties.get(name, name): value for name, value in given.items()}
    return Binding(arrays, spec.with_ties(by_owner) | given, device)


def _views(spec: Spec, given: Mapping[str, object], device: Device) -> dict[str, Array]:
    """A checked view of each tensor that was given, by its owner's name."""
    updated: dict[str, Tensor] = {t.name: t for t in (*spec.parameters, *spec.running)}
    known = updated | {tensor.name: tensor for tensor in spec.frozen}
    views: dict[str, Array] = {}
    problems = []
    expected = {*known, *spec.ties, *spec.excluded}
    if unknown := [n for n, value in given.items() if n not in expected and not is_integer(value)]:
        hint = suggestion(unknown[0], known)
        problems.append(f"the manifest has no tensor {listing(unknown)}{hint}")
    present = {spec.ties.get(name, name) for name in given}
    if missing := [p.name for p in spec.parameters if p.name not in present]:
        problems.append(f"params lacks {listing(missing)}")
    for name, value in given.items():
        tensor = known.get(spec.ties.get(name, name))
        if tensor is None:
            continue
        try:
            view = _checked_view(name, value, tensor, device, written=tensor.name in updated)
        except OptgraphError as error:
            problems.append(str(error))
            continue
        if not same_view(views.setdefault(tensor.name, view), view):
            problems.append(f"{name!r} is tied to {tensor.name!r}, but they are different memory")
    if problems:
        shown = problems[:_MOST_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise OptgraphError("\n".join(shown))
    return views


def _checked_view(name: str, value: object, tensor: Tensor, device: Device, written: bool) -> Array:
    what = f"the parameter {name!r}"
    view = checked_array(value, what, tensor.shape, tensor.dtype, device if written else None)
    if written and not is_writable(view):
        raise OptgraphError(
            f"{what} is read-only, as every JAX array is, and a step updates it in place; "
            "bind the writable copy that numpy.array(x) makes, and read the new weights from that"
        )
    if written and not is_dense(view, axis_order(view)):
        raise OptgraphError(
            f"{what} is not dense in memory (strides {view.strides}); give a contiguous copy"
        )
    return view


def _check_disjoint(views: Mapping[str, Array], frozen: set[str]) -> None:
    spans = {name: span(x) for name, x in views.items() if is_dense(x, axis_order(x))}
    for earlier, name in overlaps(spans):
        if not {earlier, name} <= frozen:
            raise OptgraphError(
                f"{earlier!r} and {name!r} overlap in memory; if they are one tensor, "
                f"say `{{tied_to: ...}}` for one of them in the manifest"
            )
