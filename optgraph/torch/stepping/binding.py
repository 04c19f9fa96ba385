"""A compiled step, linked to an optimizer's own tensors.

A binding holds none of them. It finds them again at each step, follows those that have only
moved, and is made anew when more than that has changed.
"""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import cast

import torch

from optgraph.api.hosting import backends_for
from optgraph.base import dtypes
from optgraph.base.cores import cores_of_rank
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted_if
from optgraph.format import contract
from optgraph.format.contract import Count, Hyper, Role, owner_of
from optgraph.format.spec import DEFAULT_GROUP, Parameter, Spec, Tensor
from optgraph.runtime.arrays import layout
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.arrays.devices import find_device, placeholder
from optgraph.runtime.arrays.layout_copies import LayoutCopies
from optgraph.runtime.arrays.torch_abi import tensor_functions
from optgraph.runtime.arrays.views import as_array, view_like
from optgraph.runtime.backends.backend import BackendFactory, Compiled
from optgraph.runtime.backends.cpu import CpuBackend
from optgraph.runtime.report import StepReport, deferred, revised
from optgraph.runtime.state.gradients import LocatedGradients
from optgraph.runtime.state.open_step import OpenStep
from optgraph.runtime.state.stepper import Stepper
from optgraph.torch import private
from optgraph.torch.aliases import SharedState, States
from optgraph.torch.distributed import ranks
from optgraph.torch.distributed.resharding import RowShards, resharded_part
from optgraph.torch.distributed.shards import kernel_shape, shards_of
from optgraph.torch.groups.description import Description
from optgraph.torch.groups.hyperparameters import Scalar, is_number_on
from optgraph.torch.memory.addresses import TensorAddresses, may_write
from optgraph.torch.memory.pages import prefer_huge_pages
from optgraph.torch.memory.tensors import empty_part, is_dense, is_sharded, local, plain
from optgraph.torch.state import completing
from optgraph.torch.state.slots import Slot, model_inputs, slots_of
from optgraph.torch.stepping import loss_scale
from optgraph.torch.stepping.counters import Counters
from optgraph.torch.stepping.finder import Members, TensorFinder
from optgraph.torch.stepping.hosts import REJECTED
from optgraph.torch.stepping.numbers import StepNumbers, used_groups
from optgraph.torch.stepping.replay import Replay
from optgraph.torch.stepping.threads import torch_openmp

_gradient_of = operator.attrgetter("grad")


def compile_for(description: Description) -> tuple[Spec, BackendFactory]:
    """The step for this rank's parts of the tensors, and the spec that it was compiled for.

    That spec has only the groups with parameters, and the one that reports give is its `default`.
    """
    spec, tensors, used = description.spec, description.tensors, used_groups(description)
    numbers = {index: number for number, index in enumerate(used)}
    parts = [_own_part(p, tensors[p.name], numbers[p.group]) for p in spec.parameters]
    if description.shares_norm:
        # The other ranks' sum of squares takes the place of one more parameter, which is empty.
        names = (f"other stages {number}" for number in itertools.count())
        parts.append(replace(parts[-1].emptied(), name=next(x for x in names if x not in tensors)))
    reported = description.reported_group
    groups = (
        replace(spec.groups[n], name=DEFAULT_GROUP if n == reported else str(n)) for n in used
    )
    spec = replace(spec, parameters=tuple(parts), groups=tuple(groups))
    return spec, backends_for(spec, *(find_device(x, TORCH) for x in description.devices))


def _own_part(parameter: Parameter, tensor: torch.Tensor, group: int) -> Parameter:
    """The parameter as this rank's kernels see it, in the group with this index."""
    shape, shards = kernel_shape(parameter, tensor), shards_of(parameter, tensor)
    if (shape, shards, group) == (parameter.shape, parameter.shards, parameter.group):
        return parameter
    return replace(parameter, shape=shape, shards=shards, group=group)


class Binding:
    """Methods take `tensors` from `find` or `follow`, which the caller holds during the step."""

    def __init__(
        self,
        description: Description,
        members: Members,
        states: States,
        shared: SharedState,
        foreign: set[int],
        must_skip: bool,
    ) -> None:
        """Compile the step, and complete and lay out the state for it.

        Args:
            description: The optimizer as it is now.
            members: The model's tensors, in the order in which each step will list them.
            states: `optimizer.state`.
            shared: The state that belongs to no parameter.
            foreign: The `id`s of state that a step must not change, and that is therefore copied.
            must_skip: Give a step on one GPU a skip, by which it obeys GradScaler there.
        """
        self.device, self.devices = description.device, description.devices
        asked = stepped = description.spec
        if must_skip and self.device.type == "cuda":
            stepped = loss_scale.able_to_skip(asked)
        self._has_added_skip, self._reports_norm = stepped is not asked, asked.reports_norm
        self.spec, backends = compile_for(replace(description, spec=stepped))
        self._trained_names = [p.name for p in description.trained]
        self.trained_elements = sum(p.size for p in description.trained)
        self.has_just_moved = False

        model = model_inputs(description)
        layouts = {name: _layout(tensor, _label(name)) for name, tensor in model.items()}
        _refuse_unwritable(description, model, layouts)
        self._model_count = len(model)
        self._is_sharded = any(map(is_sharded, model.values()))

        slots = _prepared_slots(description, states, shared, foreign)
        layouts |= {slot.wanted.name: _slot_layout(slot) for slot in slots}
        homes = [states[description.tensors[name]] for name in self._trained_names]
        counted = replace(self.spec, skip_nonfinite=asked.skip_nonfinite)
        self._counters = Counters(counted, homes, shared, self.device)
        if self._has_added_skip:  # Its count is no part of the optimizer's state.
            skips = torch.zeros((), dtype=torch.int64, device=self.device)
            self._counters.tensors[Count.SKIPPED] = skips
        self._finder = TensorFinder(members, model, slots, self._counters, [*homes, shared])

        copies = self._make_copies(description, model, slots)
        in_kernels = layouts | {name: _layout(copy, name) for name, copy in copies.items()}
        self.stepper = self._make_stepper(in_kernels, backends, self._other_ranks(description))
        self.stepper.history.names = self._trained_names
        self.numbers = StepNumbers(description, shared, self.stepper)
        self._addresses = TensorAddresses(layouts, self.find(members, states, shared))
        self._other_stages = self._gradient_of_other_stages() if description.shares_norm else {}
        #: Takes the step in one native call, if it needs no work in Python.
        self.replay = self._new_replay()

    def find(self, members: Members, states: States, shared: SharedState) -> list[torch.Tensor]:
        """The trained tensors, the model's others, and then the state."""
        return self._finder.find(members, states, shared)

    def follow(
        self, members: Members, states: States, shared: SharedState
    ) -> list[torch.Tensor] | None:
        """As `find`, with the tables brought up to date. None if the binding no longer fits."""
        if self.replay:
            self.replay.forget()
        try:
            tensors = self._finder.find_if_unchanged(members, states, shared)
            moved = None if tensors is None else self._addresses.changes(tensors)
        except (LookupError, TypeError, AttributeError, RuntimeError):
            return None  # Something is no longer there, or is no longer a plain tensor.
        if moved is None or (moved and self._copied_places):
            return None
        self.has_just_moved = bool(moved)
        if moved:
            self.stepper.relocate(moved, self._addresses.spans)
        return tensors

    def gradients(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor | None]:
        """This rank's part of each trained tensor's gradient, by the tensor's name."""
        grads = dict(zip(self._trained_names, map(_gradient_of, tensors), strict=False))
        if not self._is_sharded:
            return grads
        by_rows = self._row_shards.gradients(grads)
        return {
            name: by_rows[name] if name in by_rows else _local_gradient(name, tensor, grad)
            for (name, grad), tensor in zip(grads.items(), tensors, strict=False)
        }

    def sparse_names(self) -> set[str]:
        """The names of the tensors that now step by rows."""
        return {self.spec.parameters[index].name for index in self.stepper.gradients.sparse.tables}

    def begin(self) -> OpenStep:
        """Open a step whose tensors `apply` updates a few at a time, and which `step` ends."""
        if self._counters.of_other_processes:
            raise OptgraphError("in_backward cannot step a state that other processes share")
        self.numbers.pin()
        return OpenStep(self.stepper, 1.0, None, contract.FOLLOW_SCHEDULE)

    def early_places(self, tensors: list[torch.Tensor]) -> dict[int, int]:
        """By `id`, the places of the tensors that `apply` can step. Those with copies it cannot."""
        copied = set(self._copied_places.values())
        return {id(tensors[n]): n for n in range(len(self._trained_names)) if n not in copied}

    def apply(
        self, begun: OpenStep, tensors: list[torch.Tensor], grads: Mapping[int, torch.Tensor | None]
    ) -> None:
        """Step some tensors now. `grads` go by their tensors' places."""
        if self.replay and self.replay.apply(tensors, dict(grads)):
            return
        weights = [tensors[place] for place in grads]
        named = {self._trained_names[place]: grad for place, grad in grads.items()}
        if moved := [name for name in named if self._addresses.has_moved(name, tensors)]:
            raise OptgraphError(f"{listing(moved)} or their state moved during backward")
        if self._is_sharded:
            pairs = zip(named.items(), weights, strict=True)
            named = {name: _local_gradient(name, weight, grad) for (name, grad), weight in pairs}
        found = self._find_gradients(named)
        begun.apply(found, lambda: torch.autograd.graph.increment_version(weights))

    def step(
        self,
        tensors: list[torch.Tensor],
        grads: Mapping[str, torch.Tensor | None],
        scale: Scalar,
        stats: Mapping[str, object] | None,
        loss: object,
        begun: OpenStep | None = None,
    ) -> StepReport:
        """Take a whole step, or end the one that was `begun`. `scale` is the loss scale."""
        stepper, counters = self.stepper, self._counters
        loss = stepper.checked_loss(loss)
        given_stats = {} if stats is None else stepper.statistics.check(stats)
        given = {**grads, **self._other_stages} if self._other_stages else grads
        found = self._find_gradients(given)
        if isinstance(scale, torch.Tensor):
            self.numbers.read_on_device(Hyper.GRAD_SCALE, scale)
            scale = 1.0
        if self.spec.reads_loss and self.device.type == "cuda" and is_number_on(loss, self.device):
            self.numbers.read_on_device(Hyper.LOSS, loss)
            loss = None

        def mark_written() -> None:
            pairs = zip(tensors, grads.values(), strict=False)
            written = [tensor for tensor, grad in pairs if grad is not None]
            if given_stats:
                written += tensors[len(grads) : self._model_count]
            torch.autograd.graph.increment_version(written)

        copied = {name: tensors[place] for name, place in self._copied_places.items()}
        with uninterrupted_if(copied or counters.of_other_processes):
            counts = counters.fetch() if counters.of_other_processes else None
            if copied:
                self._copies.fill(copied)
            if begun:
                report = begun.finish(found, given_stats, loss, mark_written)
            else:
                report = stepper.run(found, scale, given_stats, loss, mark_written)
            if copied:
                self._copies.write_back(copied)
            if counts:
                counters.publish(counts)
        self.replay = self.replay or self._new_replay()
        return _without_skip(report, self._reports_norm) if self._has_added_skip else report

    def _find_gradients(self, grads: Mapping[str, object]) -> LocatedGradients:
        """As `Stepper.find`. A sparse gradient may bring a back end that the replay lacks."""
        replay, self.replay, backend = self.replay, None, self.stepper.backend
        try:
            return self.stepper.find(grads)
        finally:
            if self.stepper.backend is backend:
                self.replay = replay

    def _new_replay(self) -> Replay | None:
        if not self._can_replay():
            return None
        return Replay(self.stepper, self._finder, self._addresses, self.numbers)

    def _can_replay(self) -> bool:
        backend, spec = self.stepper.backend, self.spec
        is_one_call = isinstance(backend, CpuBackend) and backend.is_one_call
        has_inputs = spec.running or spec.reads_loss or self._other_stages
        has_copies = self._copied_places or self._counters.of_other_processes
        needs_python = has_inputs or has_copies or self._is_sharded
        # An older torch's tensors cannot be read from C, so a replay would always decline.
        is_readable = bool(tensor_functions())
        return is_one_call and is_readable and bool(self._trained_names) and not needs_python

    def _make_copies(
        self, description: Description, model: Mapping[str, torch.Tensor], slots: list[Slot]
    ) -> dict[str, torch.Tensor]:
        """Stand-ins for the tensors that a kernel cannot step where they are, by their names.

        Those are the model's tensors with gaps in memory, and shards that are not whole rows.
        """
        stepped = {**model, **{slot.wanted.name: slot.tensor for slot in slots}}
        self._row_shards = RowShards(description, stepped)
        copies: dict[str, torch.Tensor] = dict(self._row_shards.copies)
        for name, tensor in model.items():
            part = local(tensor)
            if name not in copies and not is_dense(part, part):
                copies[name] = empty_part(Tensor(name, part.shape, dtypes.name_of(part)), part)
        only_averaged = {Role.PARAM.of(name) for name in description.buffers}
        self._copies = LayoutCopies(copies, _transfer, read_only=only_averaged)
        self._copied_places = {name: n for n, name in enumerate(stepped) if name in copies}
        return copies

    def _make_stepper(
        self, layouts: dict[str, Array], backends: BackendFactory, others: ranks.Ranks | None
    ) -> Stepper:
        spec, device = self.spec, find_device(self.device, TORCH)
        # The parameter that stands for other pipeline stages has no tensors.
        absent = tuple(p for p in spec.parameters if Role.PARAM.of(p.name) not in layouts)
        empty = contract.state_tensors(Spec(absent, ()))
        arrays = layouts | {x.name: placeholder(device, x.shape, x.dtype) for x in empty}
        arrays |= {name: as_array(x, name, device) for name, x in self._counters.tensors.items()}
        arrays |= contract.options(spec) | contract.reports(spec)
        devices = [find_device(x, TORCH) for x in self.devices]

        def backend_for(own: Spec) -> Compiled:
            factory = backends if own is spec else backends_for(own, *devices)
            backend = cast(Compiled, factory(arrays, cores_of_rank()))
            backend.borrow(torch_openmp(), TORCH)
            if others:
                backend.join(others)
            return backend

        return Stepper(spec, arrays, device, backend_for)

    def _other_ranks(self, description: Description) -> ranks.Ranks | None:
        """Those with which the back end must share its sums, if any hold parts of the model."""
        if not ((self._is_sharded and ranks.is_distributed()) or description.shares_norm):
            return None
        in_kernels = description.tensors | self._row_shards.weights
        return ranks.Ranks(in_kernels, description.norm_group, description.shares_norm)

    def _gradient_of_other_stages(self) -> dict[str, Array]:
        """The empty gradient that the place of other pipeline stages' sum needs, to count."""
        last, device = self.spec.parameters[-1], self.stepper.device
        return {last.name: placeholder(device, last.shape, last.grad_dtype or last.dtype)}


def _prepared_slots(
    description: Description, states: States, shared: SharedState, foreign: set[int]
) -> list[Slot]:
    """All the step's slots, each with a tensor of our own that the kernels can use."""
    made = completing.complete_state(description, states, shared)
    completing.drop_outdated_masters(description, states)
    slots = slots_of(description, states, shared)
    completing.drop_unkept_averages(description, states, shared)
    completing.drop_stray_averages(description, slots, shared)
    new = set(map(id, made))
    if older := [slot for slot in slots if id(slot.tensor) not in new]:
        completing.lay_out(description, older, foreign)
        prefer_huge_pages(local(slot.tensor) for slot in slots)
    return slots


def _transfer(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between a tensor and its stand-in, across ranks if they are sharded differently."""
    are_sharded = is_sharded(target) and is_sharded(source)
    part = resharded_part(source, like=target) if are_sharded else local(source).detach()
    # Through `.data`, since the step itself tells autograd which tensors it has changed.
    local(target).data.copy_(part)


def _without_skip(report: StepReport, has_norm: bool) -> StepReport:
    """What the optimizer would report if the host had read GradScaler's verdict."""

    def fetch() -> StepReport:
        if not report.applied:
            return revised(report, **asdict(REJECTED))
        return revised(report, grad_norm=report.grad_norm if has_norm else None)

    return deferred(fetch)


def _label(name: str) -> str:
    return f"the parameter {owner_of(name)!r}"


def _layout(tensor: torch.Tensor, label: str) -> Array:
    """A view with the tensor's address, shape and strides that keeps no memory alive."""
    view = as_array(private.without_lazy_negation(plain(tensor)), label)
    return view_like(view, view.ctypes.data, dtypes.NAMES[view.dtype])


def _slot_layout(slot: Slot) -> Array:
    """The `_layout` of a slot. On the CPU it needs no checks beyond those that `lay_out` made."""
    part, dtype = plain(slot.tensor), dtypes.NUMPY[slot.wanted.dtype]
    if not (part.is_cpu and part.data_ptr()):
        return _layout(part, slot.label)
    strides = [stride * dtype.itemsize for stride in part.stride()]
    return layout.view(part.data_ptr(), part.shape, strides, dtype)


def _refuse_unwritable(
    description: Description, model: Mapping[str, torch.Tensor], layouts: Mapping[str, Array]
) -> None:
    """Refuse weights that a step cannot update in place, each element once."""
    for name, view in layouts.items():
        if owner_of(name) in description.buffers or not view.size:
            continue
        axes = zip(view.shape, view.strides, strict=True)
        if any(length > 1 and not stride for length, stride in axes):
            raise OptgraphError(f"{_label(name)} is expanded, so its elements share memory")
        if not may_write(plain(model[name])):
            raise OptgraphError(f"{_label(name)} is read-only, and a step updates it in place")
    for first, second in layout.overlaps({name: layout.span(x) for name, x in layouts.items()}):
        # Spans that overlap are not enough: columns of one matrix lie between each other's rows.
        if layout.share_memory(layouts[first], layouts[second]):
            raise OptgraphError(
                f"{owner_of(first)!r} and {owner_of(second)!r} are two tensors over the "
                "same memory, which one step cannot update twice; to tie them, use one Parameter "
                "in both places (b.weight = a.weight), and to part them, clone one"
            )


def _local_gradient(
    name: str, parameter: torch.Tensor, grad: torch.Tensor | None
) -> torch.Tensor | None:
    if is_sharded(grad) and is_sharded(parameter) and grad.placements != parameter.placements:
        raise OptgraphError(
            f"the gradient of {name!r} is {grad.placements}, not {parameter.placements}"
        )
    return None if grad is None else local(grad)
