"""A `TrainState` to and from a record."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.signals import uninterrupted
from optgraph.format import codecs, contract, values
from optgraph.format.contract import Count, Role, role_of, tensor_name
from optgraph.format.lineage import Lineage
from optgraph.format.spec import Parameter, Tensor
from optgraph.runtime.arrays.devices import copies_on
from optgraph.runtime.arrays.layout import axis_order, tensor_of
from optgraph.runtime.arrays.rows import CheckedRows, Rows, all_rows, checked_rows
from optgraph.runtime.records import matching
from optgraph.runtime.records.info import Change, Info, Orders, describe
from optgraph.runtime.records.matching import LoadReport, kind_of
from optgraph.runtime.records.precision import converted, migrated
from optgraph.runtime.records.record import Record, StoredRecord, read_arrays, require_kind
from optgraph.runtime.report import History
from optgraph.runtime.state.bound import BoundState
from optgraph.runtime.state.starting import essential_slots, give_starting_values


def capture(state: BoundState, params: bool = True) -> tuple[dict[str, Array], Info]:
    """Views, not copies, of everything that a run needs to go on."""
    spec = state.spec
    arrays = {
        name: x
        for name, x in state.persistent().items()
        if params or role_of(name) is not Role.PARAM
    }
    for ema in spec.emas:
        if not state.store().has_average(ema.slot):
            arrays |= _weights_as_averages(state, ema.slot)
    for index, total in state.gradients.sums().items():
        arrays[Role.GRAD.of(spec.parameters[index].name)] = total
    for index, rows in state.gradients.sparse.pending().items():
        arrays.update(zip(_names_of_rows(spec.parameters[index]), rows, strict=True))
    for name, replicas in state.statistics.queued().items():
        arrays[Role.STAT.of(name)] = np.stack(list(map(np.asarray, replicas)))
    loss, lr = state.history.last()
    changes = tuple(
        Change(key, None if group is None else spec.groups[group].name, state.hyper.get(key, group))
        for key, group in state.hyper.changed
    )
    return arrays, describe(
        spec,
        omits=() if params else ("param",),
        changes=changes,
        micro_batches=state.gradients.micro_batches,
        loss=loss,
        lr=lr,
        metadata=dict(state.metadata),
        orders=_orders(state),
        is_evaluating=state.is_evaluating,
        lineage=state.lineage_to_save(),
    )


def _names_of_rows(parameter: Parameter) -> tuple[str, str]:
    return Role.INDICES.of(parameter.name), Role.VALUES.of(parameter.name)


def _weights_as_averages(state: BoundState, slot: str) -> dict[str, Array]:
    """Until its first update an average reads as the weights, in a record's other readers too."""
    averages = {}
    for p in state.spec.parameters:
        weight, dtype = state.arrays[Role.PARAM.of(p.name)], dtypes.NUMPY[p.slots[slot]]
        alike = weight if weight.dtype == dtype else np.asarray(weight).astype(dtype)
        averages[tensor_name(slot, p.name)] = alike
    return averages


def _orders(state: BoundState) -> Orders:
    """The layouts of the parameters with 8-bit state that are not row-major."""
    blocked = (p.name for p in state.spec.parameters if p.has_blocks)
    weights = {name: state.arrays[Role.PARAM.of(name)] for name in blocked}
    return {name: tuple(axis_order(x)) for name, x in weights.items() if not x.flags.c_contiguous}


def restore(
    state: BoundState,
    stored: StoredRecord,
    strict: bool = True,
    params: bool = True,
    convert: bool = False,
) -> LoadReport:
    """Check a record against the state, and then load it. The options are `TrainState.load`'s."""
    require_kind(stored, "state")
    orders = _orders(state)
    record = converted(stored, state.spec, orders) if convert else migrated(stored, state.spec)
    state.swap.refuse("load")
    state.torch_tensors.check()
    load = _Load(state, record, params)
    if not convert and load.differs_in_precision(strict):
        load.problems.append("its precision differs; convert=True rounds or widens it")
    matching.refuse_unless_fitting(record, load.problems, load.report, strict)
    # Blocks follow memory, so another layout needs new ones.
    source = record if record.info.orders == orders else converted(stored, state.spec, orders)
    source.verify()
    differences = matching.manifest_differences(record.info, describe(state.spec))
    matching.warn_of_differences(record, differences)
    load.commit(source)
    return load.report


class _Load:
    """One load. Making it finds all that does not fit, and only `commit` changes the state."""

    def __init__(self, state: BoundState, record: Record, params: bool) -> None:
        self.state, self.record, self.spec, self.info = state, record, state.spec, record.info
        spec, info, stored = self.spec, self.info, record.tensors
        left_out = set(info.omits) if params else {*info.omits, "param"}

        needed = {tensor.name: tensor for tensor in contract.state_tensors(spec)}
        needed |= {name: tensor_of(name, zeros) for name, zeros in contract.counters(spec).items()}
        # These have an entry for each tensor, and are matched by the tensors' names.
        self.vectors = [n for n in needed if n == Count.RUNNING or contract.is_by_parameter(n)]
        for name in self.vectors:
            entries = info.running if name == Count.RUNNING else info.tensors
            needed[name] = replace(needed[name], shape=(len(entries),))
        # The record's sums of micro-batches with their parameters' indices, and its statistics.
        self.sums = {
            Role.GRAD.of(p.name): index
            for index, p in enumerate(spec.parameters)
            if p.grad_dtype and Role.GRAD.of(p.name) in stored
        }
        # The parameters whose sums name rows.
        self.tables = [
            index
            for index, p in enumerate(spec.parameters)
            if p.grad_dtype and p.shape and all(x in stored for x in _names_of_rows(p))
        ]
        self.stats = {
            Role.STAT.of(r.name): r for r in spec.running if Role.STAT.of(r.name) in stored
        }
        self.wanted = {name: t for name, t in needed.items() if kind_of(name) not in left_out}
        self.wanted |= self._in_flight()
        self.unstarted = self._unstarted_moments(needed) if "unstarted" in info.omits else []

        self.problems = self._find_problems()
        absent = self.wanted.keys() - stored.keys() - set(self.unstarted)
        self.report = LoadReport(
            missing=[name for name in self.wanted if name in absent],
            extra=[n for n in stored if n not in self.wanted and kind_of(n) not in left_out],
        )
        self.changes = self._changed_hyperparameters()

    def _unstarted_moments(self, needed: Container[str]) -> list[str]:
        """Those that start as zeros, since other libraries keep none before a first gradient."""
        names = []
        for parameter in self.spec.parameters:
            rule = self.spec.groups[parameter.group].rule
            slots = parameter.moments(rule) if rule and parameter.name in self.info.tensors else []
            if slots and tensor_name(slots[0], parameter.name) not in self.record.tensors:
                for slot in slots:
                    name = tensor_name(slot, parameter.name)
                    names += codecs.storage(name, parameter.slots[slot], needed).names
        return names

    def _find_problems(self) -> list[str]:
        problems = list(matching.mismatches(self.record, self.wanted))
        problems += matching.moved_averages(self.info.emas, self.spec.emas)
        if set(self.info.tensors.values()) <= set(range(len(self.info.groups))):
            problems += matching.other_optimizers(self.info, describe(self.spec))
            problems += matching.other_matrices(self.record, self.spec, self.wanted)
        else:
            problems.append("its groups are incomplete")
        if self.info.micro_batches < (1 if self.sums or self.tables else 0):
            problems.append("its count of micro-batches is wrong")
        return problems

    def differs_in_precision(self, strict: bool) -> bool:
        """Whether dtypes differ, or the only tensors that one side lacks are codecs' parts."""
        stored, (missing, extra) = self.record.tensors, self.report
        if any(stored.get(name, x).dtype != x.dtype for name, x in self.wanted.items()):
            return True
        unmatched, known = [*missing, *extra], {*stored, *self.state.arrays}
        return strict and bool(unmatched) and all(codecs.whole_of(x, known) for x in unmatched)

    def _in_flight(self) -> dict[str, Tensor]:
        """The shapes of gradients part-way through accumulation, and of queued statistics."""
        tensors = {}
        for name, index in self.sums.items():
            parameter = self.spec.parameters[index]
            dtype = dtypes.arithmetic_type(parameter.grad_dtype or parameter.dtype)
            tensors[name] = Tensor(name, parameter.shape, dtype)
        for parameter in (self.spec.parameters[index] for index in self.tables):
            indices, sums = _names_of_rows(parameter)
            count = self.record.tensors[indices].size
            dtype = dtypes.arithmetic_type(parameter.grad_dtype or parameter.dtype)
            tensors[indices] = Tensor(indices, (count,), "int64")
            tensors[sums] = Tensor(sums, (count, *parameter.shape[1:]), dtype)
        for name, running in self.stats.items():
            replicas = self.record.tensors[name].shape[:1] or (1,)
            tensors[name] = Tensor(name, (*replicas, *running.shape), running.dtype)
        return tensors

    def _changed_hyperparameters(self) -> dict[tuple[str, int | None], float]:
        """Those that the saved run had set, by key and group index. Notes those that do not fit."""
        places: dict[str | None, tuple[int | None, dict[str, float]]] = {
            group.name: (index, group.hyper) for index, group in enumerate(self.spec.groups)
        }
        places[None] = (None, self.spec.hyper)
        changes = {}
        for change in self.info.changes:
            index, known = places.get(change.group, (None, {}))
            if change.key in known:
                changes[change.key, index] = self.state.hyper.checked(
                    change.key, change.value, index
                )
            else:
                place = f"{change.key}/{change.group}" if change.group else change.key
                self.report.extra.append(Role.HYPER.of(place))
        shared = {key: value for (key, group), value in changes.items() if group is None}
        if problem := values.conflict(self.spec.hyper | shared, self.spec.emas):
            self.problems.append(f"with its changed hyperparameters, {problem}")
        return changes

    def commit(self, source: Record) -> None:
        """Write into the state. `source` is the record, with blocks in the state's own layout."""
        state, record, arrays = self.state, self.record, self.state.arrays
        present = [name for name in self.wanted if name in record.tensors]
        small = read_arrays(record, (n for n in present if n in (*self.vectors, *self.stats)))
        rows = self._read_rows()
        # What may be refused comes before anything changes.
        state.step_by_rows(state.gradients.sparse.tables.union(rows))
        state.gradients.reserve(
            [n for n in self.sums.values() if n not in state.gradients.sparse.tables]
        )
        targets = {name: arrays[name] for name in present if name in arrays and name not in small}
        unbegun = [x.slot for x in self.spec.emas if not state.store().has_average(x.slot)]

        with uninterrupted():
            state.half_loaded = True
            state.torch_tensors.mark_written()
            if state.is_evaluating != self.info.is_evaluating and state.has_modes:
                # The tensors that the record lacks join it in its mode.
                state.enter_mode(not self.info.is_evaluating, unmoved=self.info.tensors)
            source.read_into(targets | self._room_for_sums(rows))
            for name in self.unstarted:
                arrays[name][...] = 0
            self._set_counters(small, {*targets, *self.unstarted})
            self._fill_gaps(set(targets), unbegun)
            state.gradients.resume([*self.sums.values(), *rows], self.info.micro_batches)
            state.statistics.requeue({r.name: small[name] for name, r in self.stats.items()})
            if "settings" not in self.info.omits:
                state.hyper.reset(self.changes)
                state.history = History(self.spec, self.info.loss, self.info.lr)
                state.metadata = dict(self.info.metadata)
            state.lineage = Lineage(self.info.lineage)
            state.half_loaded, state.failure = False, None
            state.close_step()

    def _read_rows(self) -> dict[int, CheckedRows]:
        """The record's sums for the tensors that are to step by rows, checked and in place."""
        device, rows = self.state.device, {}

        def read(name: str) -> Array:
            return copies_on(device, read_arrays(self.record, [name]))[name]

        for name, index in self.sums.items():
            if index in self.spec.sparse:
                rows[index] = all_rows(read(name), device)
        for index in self.tables:
            parameter = self.spec.parameters[index]
            given = Rows(*map(read, _names_of_rows(parameter)))
            what = f"the record's pending gradient of {parameter.name!r}"
            dtype = given.values.dtype.name
            rows[index] = checked_rows(given, what, parameter.shape, dtype, device)
        return rows

    def _room_for_sums(self, rows: dict[int, CheckedRows]) -> dict[str, Array]:
        """Replace the pending rows by these. Returns the arrays that take the dense sums."""
        gradients = self.state.gradients
        gradients.resume([], 0)
        self.state.step_by_rows(self.spec.sparse.union(rows))
        gradients.sparse.reserve({index: [own] for index, own in rows.items()})
        for index, own in rows.items():
            gradients.sparse.add(index, [own], adds=False)
        dense = {name: index for name, index in self.sums.items() if index not in rows}
        return dict(zip(dense, gradients.reserve(list(dense.values())), strict=True))

    def _set_counters(self, small: dict[str, Array], loaded: set[str]) -> None:
        """Load the counters of the tensors whose moments or running values were loaded."""
        places = {name: place for place, name in enumerate(self.info.tensors)}
        vectors = list(filter(contract.is_by_parameter, small))
        for index, p in enumerate(self.spec.parameters):
            moments = {tensor_name(slot, p.name) for slot in essential_slots(self.spec, p)}
            if p.name in places and moments <= loaded:
                for name in vectors:
                    self.state.arrays[name][index] = small[name][places[p.name]]
        updates = dict(zip(self.info.running, small.get(Count.RUNNING, ()), strict=False))
        for index, running in enumerate(self.spec.running):
            if running.name in updates and Role.RUNNING.of(running.name) in loaded:
                self.state.arrays[Count.RUNNING][index] = updates[running.name]

    def _fill_gaps(self, loaded: set[str], unbegun: list[str]) -> None:
        """Start afresh the state that the record lacks, where it would contradict what it gave.

        `unbegun` has the slots of the averages that had no values before the load.
        """
        arrays = self.state.arrays
        gaps = [name for name in arrays.keys() - loaded if codecs.whole_of(name, loaded)]
        for name in gaps:
            arrays[name][...] = 0
        for slot in unbegun:
            averages = (tensor_name(slot, p.name) for p in self.spec.parameters)
            gaps += [name for name in averages if name not in loaded]
        give_starting_values(self.state.store(), set(gaps))
