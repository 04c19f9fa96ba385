"""The tables that run a step on an optimizer's own tensors.

A binding holds none of them. It finds them again at each step, follows those that have only
moved, and is made anew when more than that has changed.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from optgraph.api.hosting import backends_for, with_room
from optgraph.base.cores import cores_of_rank
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.signals import uninterrupted_if
from optgraph.compiler import optimizers
from optgraph.format import contract, values
from optgraph.format.contract import Count, Hyper, Role, owner_of
from optgraph.format.spec import Group, Spec, Tensor
from optgraph.runtime.arrays import layout
from optgraph.runtime.arrays.cuda_frameworks import TORCH
from optgraph.runtime.arrays.devices import Device, find_device, placeholder
from optgraph.runtime.arrays.views import as_array, view_like
from optgraph.runtime.backends.backend import BackendFactory, Compiled, NumberOnDevice
from optgraph.runtime.report import StepReport, deferred
from optgraph.runtime.state.open_step import OpenStep
from optgraph.runtime.state.stepper import Stepper
from optgraph.torch.distributed import ranks as _ranks
from optgraph.torch.distributed.resharding import RowShards
from optgraph.torch.distributed.shards import kernel_shape, shards_of
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.groups.description import Description
from optgraph.torch.memory import tensors as _tensors
from optgraph.torch.memory.addresses import TensorAddresses, may_write
from optgraph.torch.memory.pages import prefer_huge_pages
from optgraph.torch.memory.tensors import is_sharded, local, plain
from optgraph.torch.state import slots as _state
from optgraph.torch.state.counters import Counters
from optgraph.torch.state.precision import CODES
from optgraph.torch.state.slots import States
from optgraph.torch.stepping import loss_scale as _loss_scale
from optgraph.torch.stepping.hosts import REJECTED
from optgraph.torch.stepping.threads import torch_openmp

_gradient = operator.attrgetter("grad")


def compile_for(description: Description) -> tuple[Spec, BackendFactory]:
    """The step for this rank's parts of the tensors."""
    spec, tensors = description.spec, description.tensors
    parts = tuple(
        replace(p, shape=kernel_shape(p, tensors[p.name]), shards=shards_of(p, tensors[p.name]))
        for p in spec.parameters
    )
    spec = with_room(
        replace(spec, parameters=parts), description.reported_group, description.shares_norm
    )
    return spec, backends_for(spec, *(find_device(x, TORCH) for x in description.devices))


class Binding:
    def __init__(
        self,
        description: Description,
        members: list[Any],
        states: States,
        shared: dict[str, Any],
        in_state_dict: set[int],
        must_skip: bool,
    ) -> None:
        """`members` are the model's tensors, in the order in which each step will list them.

        State whose `id` is in `in_state_dict` is replaced by a copy. With `must_skip`, a step on
        one GPU gets a skip that the optimizer lacks, by which to obey GradScaler there.
        """
        self.device, self.devices = description.device, description.devices
        device = find_device(self.device, TORCH)
        asked = stepped = description.spec
        if must_skip and self.device.type == "cuda":
            stepped = _loss_scale.able_to_skip(asked)
        self._has_added_skip, self._reports_norm = stepped is not asked, asked.computes_norm
        self.spec, backends = compile_for(replace(description, spec=stepped))
        model = _model_inputs(description)
        layouts = {name: _layout(x, _label(name)) for name, x in model.items()}
        _check_model(description, model, layouts)

        _state.complete(description, states, shared)
        _state.drop_weight_parts(description, states)
        slots = _state.slots_of(description, states, shared)
        _state.drop_strays(description, slots, shared)
        _state.fit(description, slots, in_state_dict)
        prefer_huge_pages(local(slot.tensor) for slot in slots)
        layouts |= {slot.wanted.name: _layout(slot.tensor, slot.label) for slot in slots}
        homes = [states[description.tensors[p.name]] for p in description.trained]
        counted = replace(self.spec, skip_nonfinite=asked.skip_nonfinite)
        self._counters = Counters(counted, homes, shared, self.device)
        if self._has_added_skip:  # Its count is no part of the optimizer's state.
            skips = torch.zeros((), dtype=torch.int64, device=self.device)
            self._counters.tensors[Count.SKIPPED] = skips

        # How to find them all again: the model's tensors among the members, and the rest in the
        # states of the trained ones, which come first, or in `shared`, which counts as the last.
        places = {id(tensor): place for place, tensor in enumerate(members)}
        used = {places[id(tensor)] for tensor in model.values()}
        self._model = _picker([places[id(tensor)] for tensor in model.values()])
        self._model_count = len(model)
        others = [(n, places[id(x)]) for n, x in enumerate(members) if n not in used]
        self._repeats = [(place, twin) for place, twin in others if twin in used]
        self._idle = [n for n, twin in others if twin not in used and members[n] is not None]
        self._names = [p.name for p in description.trained]
        self.trained_elements = sum(p.size for p in description.trained)
        numbers = {id(home): number for number, home in enumerate([*homes, shared])}
        entries = [(numbers[id(slot.home)], slot.key) for slot in slots] + self._counters.views
        self._homes = _picker([number for number, _ in entries])
        self._keys = [key for _, key in entries]
        # A moment that is assigned under torch's key, beside its codes, must not go unnoticed.
        coded = (slot for slot in slots if slot.key.endswith(CODES))
        self._absent = [(numbers[id(x.home)], x.key.removesuffix(CODES)) for x in coded]

        stepped_tensors = model | {slot.wanted.name: slot.tensor for slot in slots}
        self._row_shards = RowShards(description, stepped_tensors)
        # A kernel needs dense memory, so it works on copies of the tensors that are not.
        self._copies = {
            number: _tensors.empty(Tensor(name, view.shape, view.dtype.name), local(model[name]))
            for number, (name, view) in enumerate(list(layouts.items())[: len(model)])
            if not _tensors.is_dense(local(model[name]), local(model[name]))
            and name not in self._row_shards.copies
        }
        inputs = list(model)
        self._copied_back = [n for n in self._copies if _is_written(description, inputs[n])]
        copies = {inputs[n]: _layout(copy, "") for n, copy in self._copies.items()}
        copies |= {name: _layout(x, "") for name, x in self._row_shards.copies.items()}
        self._copied = {*self._copies, *self._row_shards.by_place}
        self.stepper = self._make_stepper(layouts | copies, device, backends)
        backend = cast(Compiled, self.stepper.backend)
        self._addresses = TensorAddresses(layouts, self.find(members, states, shared))
        self._is_sharded = any(map(is_sharded, model.values()))
        if (self._is_sharded and _ranks.is_distributed()) or description.shares_norm:
            norm_group = description.norm_group
            in_kernels = description.tensors | self._row_shards.weights
            backend.join(_ranks.Ranks(in_kernels, norm_group, description.shares_norm))
        # The place of the other ranks' sum counts only if it has a gradient.
        last = self.spec.parameters[-1]
        nothing = placeholder(device, last.shape, last.grad_dtype or last.dtype)
        self._other_stages = {last.name: nothing} if description.shares_norm else {}
        self._groups = _groups(description, len(self.spec.groups) - 1)
        self._shown = [
            (place, word)
            for place, group in zip(description.groups, asked.groups, strict=True)
            if place is not None
            for word, scalar in optimizers.of_group(group).scalars.items()
            if scalar.torch_shown and Role.OVERALL.of(word) in shared
        ]
        self._settable = {word: place for place, word in reversed(self._shown)}
        self._last_shown: dict[tuple[int, str], Any] = {}
        self._sent: dict[int, list[float]] = {}
        self._sent_on_gpu: dict[int, dict[str, torch.Tensor]] = {}
        self._begun_with: dict[int, _numbers.Snapshot] = {}
        self.has_just_moved = False

    def find(self, members: list[Any], states: States, shared: dict[str, Any]) -> list[Any]:
        """The trained tensors, the model's others, then the state. Hold them during a step."""
        model = self._model(members)
        # By `id`, since a tensor's hash is a function in Python.
        by_id = dict(zip(map(id, states), states.values(), strict=True))
        homes: list[Any] = [*map(by_id.get, map(id, model[: len(self._names)])), shared]
        return [*model, *map(operator.getitem, self._homes(homes), self._keys)]

    def follow(self, members: list[Any], states: States, shared: dict[str, Any]) -> Any:
        """As `find`, with the tables up to date. None if the binding no longer fits."""
        try:
            if any(map(_tensors.needs_state, map(members.__getitem__, self._idle))) or any(
                members[place] is not members[twin] for place, twin in self._repeats
            ):
                return None
            tensors = self.find(members, states, shared)
            if self._absent and any(key in states[tensors[n]] for n, key in self._absent):
                return None
            moved = self._addresses.changes(tensors)
        except (LookupError, TypeError, AttributeError, RuntimeError):
            return None  # something is no longer there, or no longer a plain tensor
        others = self._counters.of_others.items()
        if moved is None or any(states[tensors[n]].get(key) is not x for (n, key), x in others):
            return None
        self.has_just_moved = bool(moved)
        if moved:
            if self._copied:
                return None
            self.stepper.relocate(moved, self._addresses.spans)
        return tensors

    def send(self, groups: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> None:
        """What schedulers write to `param_groups` are inputs of the step: nothing recompiles."""
        arrays, on_device = self.stepper.arrays, list[NumberOnDevice]()
        for place, group, tuples, rows in self._groups:
            numbers, tensors = self._read(groups[place], group, tuples)
            self._sent_on_gpu[place] = tensors
            for key, tensor in tensors.items():
                source = as_array(tensor, key, self.stepper.device)
                on_device += [NumberOnDevice(Role.HYPER.of(key), x, source) for x in _runs(rows)]
            if numbers != self._sent.get(place):
                named = dict(zip(group.hyper, numbers, strict=True))
                _numbers.check(named, optimizers.of_group(group))
                self._sent.pop(place, None)
                for key, value in named.items():
                    arrays[Role.HYPER.of(key)][rows] = value
                self._sent[place] = numbers
        self.stepper.numbers = on_device
        # As in prodigyopt, a program may set such a state in the first group that shows it.
        for word, place in self._settable.items():
            if (value := groups[place][word]) is not self._last_shown.get((place, word)):
                is_there = _numbers.is_on(value, self.device)
                number = value if is_there else _numbers.checked(word, value, values.POSITIVE)
                shared[Role.OVERALL.of(word)].copy_(_numbers.number_on(self.device, number))
        if self.spec.ema:
            arrays[Role.HYPER.of("ema_decay")][()] = shared["ema_decay"]

    def has_sent(self, groups: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]) -> bool:
        if self.spec.ema and self.stepper.arrays[Role.HYPER.of("ema_decay")] != shared["ema_decay"]:
            return False
        for place, group, tuples, _ in self._groups:
            numbers, tensors = self._read(groups[place], group, tuples)
            if numbers != self._sent.get(place) or not self._begun_with[place].equals(tensors):
                return False
        return True

    def _read(
        self, live: Mapping[str, Any], group: Group, tuples: Any
    ) -> tuple[list[float], dict[str, Any]]:
        """Numbers on the GPU stay there, and read as their defaults."""
        given, tensors = _numbers.given(live, group.hyper, tuples), {}
        _numbers.divide_decay(given, live, optimizers.of_group(group))
        if self.device.type == "cuda":
            # Only the host can check that the groups agree on a number that they must share.
            compared = group.rule.common if group.rule and not live.get("capturable") else ()
            free = ((key, x) for key, x in given.items() if key not in compared)
            tensors = {key: x for key, x in free if _numbers.is_on(x, self.device)}
            given |= {key: group.hyper[key] for key in tensors}
        return _numbers.as_floats(given), tensors

    def show(self, groups: Sequence[dict[str, Any]], shared: Mapping[str, Any]) -> None:
        """The states that users' logs read from the groups. To read a GPU's would be to wait."""
        for place, word in self._shown:
            value = shared[Role.OVERALL.of(word)]
            groups[place][word] = self._last_shown[place, word] = (
                (float(value) or groups[place][word]) if value.is_cpu else value.clone()
            )

    def gradients(self, tensors: list[Any]) -> dict[str, Any]:
        if self._is_sharded:
            grads = dict(zip(self._names, map(_gradient, tensors), strict=False))
            moved = self._row_shards.gradients(grads)
            return {
                name: moved[name] if name in moved else _local_gradient(name, tensor, grad)
                for (name, grad), tensor in zip(grads.items(), tensors, strict=False)
            }
        return dict(zip(self._names, map(_gradient, tensors), strict=False))

    def begin(self) -> OpenStep:
        if self._counters.of_others:
            raise OptgraphError("in_backward cannot step a state that other processes share")
        self._begun_with = {place: _numbers.Snapshot(x) for place, x in self._sent_on_gpu.items()}
        return OpenStep(self.stepper, 1.0, None, contract.FOLLOW_SCHEDULE)

    def early_places(self, tensors: list[Any]) -> dict[int, int]:
        """By `id`, the numbers of the tensors that can step early. Those with copies cannot."""
        return {id(tensors[n]): n for n in range(len(self._names)) if n not in self._copied}

    def apply(self, begun: OpenStep, tensors: list[Any], grads: Mapping[int, Any]) -> None:
        """`grads` are by their tensors' numbers."""
        names, own = [self._names[n] for n in grads], [tensors[n] for n in grads]
        if moved := [name for name in names if self._addresses.has_moved(name, tensors)]:
            raise OptgraphError(f"{listing(moved)} or their state moved during backward")
        parts = (
            map(_local_gradient, names, own, grads.values()) if self._is_sharded else grads.values()
        )
        found = self.stepper.gradients.find(
            dict(zip(names, parts, strict=True)), accumulating=False
        )
        begun.apply(found, lambda: torch.autograd.graph.increment_version(own))

    def step(
        self,
        tensors: list[Any],
        grads: dict[str, Any],
        scale: _numbers.Scalar,
        stats: Any,
        loss: Any,
        begun: OpenStep | None = None,
    ) -> StepReport:
        stepper, counters = self.stepper, self._counters
        loss = stepper.checked_loss(loss)
        given_stats = {} if stats is None else stepper.statistics.check(stats)
        given = grads | self._other_stages if self._other_stages else grads
        found = stepper.gradients.find(given, accumulating=False)
        if isinstance(scale, torch.Tensor):
            self._read_on_device(Hyper.GRAD_SCALE, scale)
            scale = 1.0
        if (
            self.spec.reads_loss
            and self.device.type == "cuda"
            and _numbers.is_on(loss, self.device)
        ):
            self._read_on_device(Hyper.LOSS, loss)
            loss = None

        def mark_written() -> None:
            pairs = zip(tensors, grads.values(), strict=False)
            written = [tensor for tensor, grad in pairs if grad is not None]
            if given_stats:
                written += tensors[len(grads) : self._model_count]
            torch.autograd.graph.increment_version(written)

        with uninterrupted_if(self._copied or counters.of_others):
            counts = counters.fetch() if counters.of_others else None
            for number, copy in self._copies.items():
                copy.copy_(local(tensors[number]).detach())
            if self._copied:
                self._row_shards.fill(tensors)
            if begun:
                report = begun.finish(found, given_stats, loss, mark_written)
            else:
                report = stepper.run(found, scale, given_stats, loss, mark_written)
            for number in self._copied_back:
                local(tensors[number]).data.copy_(self._copies[number])
            if self._copied:
                self._row_shards.write_back(tensors)
            if counts:
                counters.publish(counts)
        return _without_skip(report, self._reports_norm) if self._has_added_skip else report

    def _read_on_device(self, name: str, number: torch.Tensor) -> None:
        """Has the step take this option from the GPU, until the next `send`."""
        source = as_array(number, name, self.stepper.device)
        self.stepper.numbers = [*self.stepper.numbers, NumberOnDevice(name, slice(0, 1), source)]

    def _make_stepper(
        self, layouts: dict[str, Array], device: Device, backends: BackendFactory
    ) -> Stepper:
        spec = self.spec
        spare = (x for x in contract.state_tensors(spec) if x.name not in layouts)
        arrays = layouts | {x.name: placeholder(device, x.shape, x.dtype) for x in spare}
        arrays |= {name: as_array(x, name, device) for name, x in self._counters.tensors.items()}
        arrays |= contract.options(spec) | contract.reports(spec)
        backend = cast(Compiled, backends(arrays, cores_of_rank()))
        backend.borrow(torch_openmp())
        return Stepper(spec, arrays, device, backend)


def _without_skip(report: StepReport, has_norm: bool) -> StepReport:
    """What the optimizer would report if the host had read GradScaler's verdict."""

    def fetch() -> StepReport:
        norm = report.grad_norm if has_norm else None
        return StepReport(True, norm, report.lr) if report.applied else REJECTED

    return deferred(fetch)


def _picker(places: list[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: [items[place] for place in places]


def _model_inputs(description: Description) -> dict[str, Any]:
    """The model's own tensors that the step reads, by the graph's names."""
    spec, tensors = description.spec, description.tensors
    running = (r.name for r in spec.running if r.name in tensors)
    return {Role.PARAM.of(p.name): tensors[p.name] for p in spec.parameters} | {
        Role.RUNNING.of(name): tensors[name] for name in running
    }


def _label(name: str) -> str:
    return f"the parameter {owner_of(name)!r}"


def _is_written(description: Description, name: str) -> bool:
    return owner_of(name) not in description.buffers


def _layout(tensor: torch.Tensor, label: str) -> Array:
    """A view that keeps no memory alive."""
    part = plain(tensor)
    view = as_array(part._neg_view() if part.is_neg() else part, label)
    return view_like(view, view.ctypes.data, view.dtype.name)


def _check_model(
    description: Description, model: Mapping[str, torch.Tensor], layouts: Mapping[str, Array]
) -> None:
    for name, view in layouts.items():
        axes = zip(view.shape, view.strides, strict=True)
        if not _is_written(description, name) or not view.size:
            continue
        if any(length > 1 and not stride for length, stride in axes):
            raise OptgraphError(f"{_label(name)} is expanded, so its elements share memory")
        if not may_write(plain(model[name])):
            raise OptgraphError(f"{_label(name)} is read-only, and a step updates it in place")
    for first, second in layout.overlaps({name: layout.span(x) for name, x in layouts.items()}):
        # Columns of one matrix lie between each other's rows.
        if layout.share_memory(layouts[first], layouts[second]):
            raise OptgraphError(
                f"{owner_of(first)!r} and {owner_of(second)!r} are two tensors over the "
                "same memory, which one step cannot update twice; to tie them, use one Parameter "
                "in both places (b.weight = a.weight), and to part them, clone one"
            )


def _groups(description: Description, reported: int) -> list[tuple[int, Group, Any, Array]]:
    """For each of torch's groups: its index, the spec's group, its tuples and its rows."""
    spec, rows = description.spec, dict[int, list[int]]()
    for row, parameter in enumerate(spec.parameters):
        rows.setdefault(parameter.group, []).append(row)
    rows[description.reported_group].append(reported)
    groups = ((description.groups[index], spec.groups[index], x) for index, x in rows.items())
    return [
        (cast(int, place), group, optimizers.of_group(group).tuples(group.hyper), np.array(members))
        for place, group, members in groups
    ]


def _runs(rows: Array) -> list[slice]:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def _local_gradient(name: str, parameter: Any, grad: Any) -> Any:
    if is_sharded(grad) and grad.placements != parameter.placements:
        raise OptgraphError(
            f"the gradient of {name!r} is {grad.placements}, not {parameter.placements}"
        )
    return local(grad)
