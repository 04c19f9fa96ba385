"""Build the plain step graph, with one call for each stage of each tensor.

In order, it takes the gradients' norm, decides whether to skip, and works out the rate and the
clip. It then reads, updates and writes each tensor and its averages, and last the running
statistics and the norms to report. The passes fuse these calls afterwards.
"""

import functools
import json
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.compiler.codecs import in_symbols
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.graph.listings import Listing, Listings
from optgraph.compiler.graph.rule_call import InPieces, OnMatrices, argument_name
from optgraph.compiler.graph.scalar_states import ScalarStates
from optgraph.compiler.graph.stepped_rows import SteppedRows
from optgraph.compiler.ir import primitives, rounding
from optgraph.compiler.rules.clip import norm_factor, scale_gradient, sum_of_squares
from optgraph.compiler.rules.ema import ema, ema_schedule, evaluated
from optgraph.compiler.rules.guards import SpikeWindow, adagc, is_informative, zclip
from optgraph.compiler.rules.norms import squared_norms
from optgraph.compiler.rules.running import replica_squares, running_average
from optgraph.compiler.rules.schedule import schedule_factor
from optgraph.compiler.rules.storage import (
    read_parameter,
    within_float16,
    write_mean,
    write_moment,
    write_parameter,
    write_part,
    write_square,
    write_unflushed,
)
from optgraph.format import codecs, contract
from optgraph.format.contract import (
    HAS_GRAD,
    NEXT,
    NO_NORM,
    Count,
    Guard,
    Norms,
    Role,
    owner_of,
    role_of,
    slot_of,
    tensor_name,
    updates_of,
)
from optgraph.format.spec import Parameter, Spec
from optgraph.language.symbolic import (
    Symbol,
    concat,
    constant,
    count_rows,
    gather,
    is_finite,
    minimum,
    sqrt,
    stack,
    total,
    unstack,
    where,
)

# How a slot is written back, by what it holds. Each flushes subnormal numbers in its own way.
_FLUSHES: dict[str, Callable[..., dict[str, Symbol]]] = {
    "moment": write_moment,
    "direction": write_moment,
    "mean": write_mean,
    "square": write_square,
}


def build_step(
    spec: Spec, sample: Collection[int] | None = None, for_any_count: bool = False
) -> ir.Model:
    """The plain graph of a manifest.

    With `sample`, only the parameters with these indices get inputs and calls, for `kinds.py` to
    repeat. `for_any_count` is as for `Builder`.
    """
    indices = range(len(spec.parameters)) if sample is None else sorted(sample)
    return _Step(spec, indices, Builder(Listings(spec), for_any_count)).build()


@dataclass(frozen=True)
class _Update:
    """What the optimizer's rule needs besides a tensor's own data."""

    # Vectors with an entry for each tensor: whether it steps, and the number of that step.
    active: Symbol
    t: Symbol
    # The factor on the gradients. It is such a vector for a clip by tensor, and else a scalar.
    factor: Symbol
    # Each hyperparameter as such a vector.
    hyper: dict[str, Symbol]
    scalars: ScalarStates


class _Stepped(NamedTuple):
    """One weight, before and after its update. With a master, both are the master's values."""

    active: Symbol
    old: Symbol
    new: Symbol
    # What its averages take in.
    averaged: Symbol


class _Step:
    def __init__(self, spec: Spec, sample: Sequence[int], builder: Builder) -> None:
        self.spec, self.sample = spec, {index: spec.parameters[index] for index in sample}
        sampled = replace(spec, parameters=tuple(self.sample.values()))
        self.builder = builder
        self.outputs: dict[str, Symbol] = {}
        self.storages = codecs.storages(sampled)

        self.shapes = {tensor.name: tensor.shape for tensor in contract.state_tensors(sampled)}
        self.inputs = {
            tensor.name: builder.input(tensor.name, tensor.dtype, tensor.shape)
            for tensor in contract.state_tensors(sampled)
        }
        for name, zeros in contract.counters(spec).items():
            self.shapes[name] = zeros.shape
            self.inputs[name] = builder.input(name, zeros.dtype.name, zeros.shape)
        self.grads = {n: self._declare_gradient(p) for n, p in self.sample.items() if p.grad_dtype}
        self.stats = [
            builder.input(
                Role.STAT.of(r.name),
                r.dtype,
                (f"replicas_{index}", *r.shape),
                np.zeros((0, *r.shape), dtypes.NUMPY[r.dtype]),
            )
            for index, r in enumerate(spec.running)
        ]
        for name, default in contract.options(spec).items():
            self.inputs[name] = builder.input(name, default.dtype.name, default.shape, default)
        self.hyper = {
            owner_of(name): symbol
            for name, symbol in self.inputs.items()
            if role_of(name) is Role.HYPER
        }
        self.index = functools.cache(lambda index: constant(builder.graph, index, "int64"))
        self._rows = functools.cache(unstack)
        # Of whole vectors, since the scalar work must hold no single tensor's entry.
        self._least = functools.cache(lambda *vectors: functools.reduce(minimum, vectors))
        self._key = functools.cache(self._rounding_key)

    def _declare_gradient(self, parameter: Parameter) -> Symbol:
        """Add a gradient's input. A table's is the sum of its rows, and comes with masks."""
        name, dtype = Role.GRAD.of(parameter.name), parameter.grad_dtype
        assert dtype
        if not parameter.is_sparse:
            return self.builder.input(name, dtype, parameter.shape)
        gradient = self.builder.input(name, dtypes.arithmetic_type(dtype), parameter.shape)
        for mask in contract.masks_of(parameter):
            self.inputs[mask.name] = self.builder.input(mask.name, mask.dtype, mask.shape)
        return gradient

    def build(self) -> ir.Model:
        spec = self.spec
        squares = None
        if spec.computes_norm:
            squares = self._gradient_squares(map(self._sum_of_squares, self.grads.values()))
        applied = self._is_finite()
        if spec.spike_window:
            applied &= ~self._is_spike(applied)
        self.outputs["applied"] = applied
        self._count(Count.APPLIED, applied)
        if spec.skip_nonfinite:
            self._count(Count.SKIPPED, ~applied)

        update = self._update(applied, squares) if spec.optimizer else None
        averages = {}
        for average in spec.emas:
            counter = updates_of(average.slot)
            due, d = ema_schedule(
                average.schedule, self.inputs[counter], average.numbers(self.hyper)
            )
            averages[average.slot] = {"due": due & applied, "d": d}
            self._count(counter, applied)
        sums = [self._parameter(n, p, update, averages) for n, p in self.sample.items()]
        if spec.running:
            self._running(applied)
        if update and spec.norms:
            self._report_norms(sums, squares, update.active)

        for name, shape in self.shapes.items():
            self.builder.output(NEXT + name, self.outputs.get(name, self.inputs[name]), shape)
        for name, zeros in contract.reports(spec).items():
            self.builder.output(name, self.outputs[name], zeros.shape)
        return self.builder.model(_metadata(spec))

    def _count(self, name: str, condition: Symbol) -> None:
        """Advance a counter where the condition holds."""
        self.outputs[name] = self.inputs[name] + condition.astype("int64")

    def _gradient_squares(self, sums: Iterable[Symbol]) -> Symbol:
        """The gradients' sums of squares as one vector. It also sets the output `grad_norm`."""
        vector = concat(list(sums))
        squares = where(self.inputs[HAS_GRAD], vector, 0)
        self.outputs["grad_norm"] = sqrt(total(squares)) / self.hyper["grad_scale"]
        return squares

    def _sum_of_squares(self, x: Symbol) -> Symbol:
        return self.builder.call(sum_of_squares, x=x)["sum"]

    def _report_norms(
        self, sums: Sequence[Mapping[str, Symbol]], squares: Symbol | None, active: Symbol
    ) -> None:
        """Add each tensor's norms. `squares` are the gradients', if the step needed them first."""
        if squares is None:
            squares = self._gradient_squares(own["grad"] for own in sums)
        grad_norms = sqrt(squares) / self.hyper["grad_scale"]
        self.outputs[Norms.GRAD] = where(self.inputs[HAS_GRAD], grad_norms, NO_NORM)
        self.outputs[Norms.ARE_FINITE] = is_finite(squares)
        for name, key in ((Norms.UPDATE, "update"), (Norms.PARAM, "param")):
            self.outputs[name] = where(active, sqrt(concat([own[key] for own in sums])), NO_NORM)

    def _statistic_squares(self) -> Symbol:
        return concat([self.builder.call(replica_squares, stat=stat)["sum"] for stat in self.stats])

    def _is_finite(self) -> Symbol:
        """False if the step is to be skipped for a value that is not finite."""
        applied = constant(self.builder.graph, True, "bool")
        if self.spec.skip_nonfinite and self.grads:
            applied &= is_finite(self.outputs["grad_norm"])
        if self.spec.skip_nonfinite and self.stats:
            applied &= is_finite(total(self._statistic_squares()))
        if self.spec.skip_nonfinite and self.spec.reads_loss:
            applied &= is_finite(self.hyper["loss"])
        return applied

    def _is_spike(self, is_finite_step: Symbol) -> Symbol:
        """Whether the step is to be skipped as a spike. It also enters it in the windows."""
        norm, places = self.outputs["grad_norm"], self.builder.listing(Listing.WINDOW_PLACES)
        verdicts = []
        for names in contract.spike_windows(self.spec):
            value = norm if names == Guard.NORMS else self.hyper["loss"]
            window = SpikeWindow(names, self.inputs, places, self.spec.spike_window)
            verdicts.append(window.is_spike(value, self.hyper["spike_sigmas"]))
            self.outputs |= window.with_value(value, is_finite_step & is_informative(norm))
        return functools.reduce(operator.or_, verdicts)

    def _active(self, applied: Symbol, squares: Symbol | None) -> Symbol:
        """For each tensor, whether it steps."""
        active = self.inputs[HAS_GRAD] & applied
        if self.spec.skips_tensors and squares is not None:
            active &= is_finite(squares + self.hyper["loss"] if self.spec.reads_loss else squares)
        return active

    def _clip_factor(self, squares: Symbol, applied: Symbol) -> Symbol:
        """The factor of a clip by norm: one for all gradients, or a vector."""
        spec, hyper = self.spec, self.hyper
        own_norms = sqrt(squares) / hyper["grad_scale"]
        norm = own_norms if spec.clips_each else self.outputs["grad_norm"]
        if spec.clip == "zclip":
            factor, statistics = zclip(norm, applied, self.inputs, hyper)
        elif spec.clip == "adagc":
            factor, statistics = adagc(norm, self._active(applied, squares), self.inputs, hyper)
        else:
            return norm_factor(norm, hyper["clip_norm"], hyper["clip_eps"])
        self.outputs |= statistics
        return factor

    def _update(self, applied: Symbol, squares: Symbol | None) -> _Update:
        """Add the work that all tensors share: the rate, the clip and the scalar states."""
        spec, hyper = self.spec, self.hyper
        scheduled: Symbol | float = 1
        if spec.schedule:
            scheduled = schedule_factor(spec.schedule, self.inputs[Count.APPLIED], hyper)
        override = hyper["lr_factor"]
        lr = self.outputs["lr"] = hyper["lr"] * where(override < 0, scheduled, override)

        factor = 1 / hyper["grad_scale"]
        if squares is not None and (spec.clips_together or spec.clips_each):
            factor *= self._clip_factor(squares, applied)

        active = self._active(applied, squares)
        self._count(Count.STEPS, active)
        vectors = hyper | {"lr": lr}
        groups = self.builder.listing(Listing.GROUPS)
        keys = dict.fromkeys(key for group in spec.groups for key in group.hyper)
        by_tensor = {key: gather(vectors[key], groups) for key in keys}
        t = self.inputs[Count.STEPS] + 1.0
        inputs = self.inputs | {str(grad.value.name): grad for grad in self.grads.values()}
        scalars = ScalarStates(
            spec, self.builder, inputs, vectors, active=active, t=t, factor=factor
        )
        self.outputs |= scalars.outputs
        return _Update(active, t, factor, by_tensor, scalars)

    def _parameter(
        self,
        index: int,
        parameter: Parameter,
        update: _Update | None,
        averages: Mapping[str, Mapping[str, Symbol]],
    ) -> dict[str, Symbol]:
        """Add one parameter's update and those of its averages, which go by their slots.

        With `norms`, it returns what `squared_norms` does.
        """
        sums: dict[str, Symbol] = {}
        if parameter.matrices and not parameter.size:
            # Its rows or columns have no mean, so it is left out. Any sum of it is 0.
            for key in ("update", "param", "grad") if self.spec.norms else ():
                sums[key] = self._sum_of_squares(self.grads[index])
            return sums
        value = self.inputs[Role.PARAM.of(parameter.name)]
        if update:
            stepped = self._optimize(index, parameter, update)
            value = stepped.averaged
        for slot, schedule in averages.items():
            s = self.builder.call(ema, s=self._read(parameter, slot)[slot], p=value, **schedule)
            self._write(index, slot, {slot: s["s"]}, schedule["due"])
        if update and self.spec.norms:
            grad = None if self.spec.computes_norm else self.grads[index]
            active, old, new, _ = stepped
            sums = self.builder.call(squared_norms, active=active, old=old, new=new, grad=grad)
        return sums

    def _optimize(self, index: int, parameter: Parameter, update: _Update) -> _Stepped:
        """Add the optimizer's update of one parameter."""
        call, group = self.builder.call, self.spec.groups[parameter.group]
        rule = group.rule
        assert rule
        grad, row = self.grads[index], self.index(index)
        dtype, slots = parameter.arithmetic_type(rule), parameter.moments(rule)
        codec, names = self.storages[Role.PARAM.of(parameter.name)]
        # What an inexact codec holds is read as a plain value, and encoded at the end.
        exact = codec if codec.is_exact else codecs.PLAIN
        stored = self._stored(names) if codec.is_exact else self._read(parameter, "param")
        active = gather(update.active, row)
        factor = gather(update.factor, row) if self.spec.clips_each else update.factor
        limit = self.hyper.get("clip_value")

        p = call(read_parameter, exact, dtype, **stored)["p"]
        g = call(scale_gradient, dtype, grad=grad, factor=factor, limit=limit)["g"]
        before = self._read(parameter, *slots)
        words = {key: argument_name(rule, key) for key in before}
        moments = {words[key]: moment.astype(dtype) for key, moment in before.items()}
        hyper = {key: gather(update.hyper[key], row) for key in group.hyper}
        loss = {"loss": self.hyper["loss"]} if rule.reads_loss else {}
        settings = {argument_name(rule, key): x for key, x in (hyper | loss).items()}
        optimizer, t = optimizers.of_rule(rule), gather(update.t, row)
        equations = optimizer.update
        if rule.is_split:
            equations = update.scalars.split(rule, parameter)
            settings |= update.scalars.arguments(rule, row)
        if parameter.matrices and parameter.matrices.pieces:
            equations = InPieces.of(optimizer, rule, parameter)
        elif parameter.matrices:
            equations = OnMatrices.of(equations, rule, parameter)
        own_rule = optimizer.rule_for(rule, parameter)
        result = call(equations, own_rule, p=p, g=g, t=t, **moments, **settings)

        rows = SteppedRows(self.builder, self.inputs, parameter, rule, active, t)
        new = call(
            write_parameter, exact, active=rows.written("param"), p=p, new=result["p"], **stored
        )
        guards = optimizer.guards(rule, group.hyper) if before else ()
        eps = hyper[guards[0]] if guards else None
        if guards and len(guards) > 1:
            eps = gather(self._least(*(update.hyper[key] for key in guards)), row)
        for key, moment in before.items():
            holds, is_written = optimizer.slot(key).holds, rows.written(key)
            next_moment = rows.with_starts(key, result[words[key]], moments[words[key]], p, hyper)
            if guards is None:
                written = call(write_unflushed, active=is_written, new=next_moment, old=moment)
                new[key] = written["moment"]
                continue
            floor = [codecs.smallest_square(parameter.slots[key])] if holds == "square" else []
            new[key] = call(
                _FLUSHES[holds], *floor, eps=eps, active=is_written, new=next_moment, old=moment
            )["moment"]
        encoded = slots if codec.is_exact else ["param", *slots]
        for slot in encoded:
            self._write(index, slot, new, rows.written(slot), rows.written_blocks(slot))
        if codec.is_exact:
            self.outputs.update(zip(names, [new[key] for key in stored], strict=True))
        # With parts it is as good as stored, and need not be decoded again.
        value = new["value"] if codec.is_exact or codec.parts else self.outputs[names[0]]
        modes = group.traits.modes
        if not (modes and self.spec.ema):
            return _Stepped(active, p, value, value)
        shares = modes.share(update.hyper, is_training=False)
        # A tensor that has never stepped is the same in both modes.
        share = gather(where(self.outputs[Count.STEPS] > 0, shares, 0), row)
        averaged = call(evaluated, p=value, towards=new[modes.towards], share=share)["p"]
        return _Stepped(active, p, value, averaged)

    def _stored(self, names: list[str]) -> dict[str, Symbol]:
        """The inputs that hold a weight, as the arguments of `read_parameter`."""
        own, *parts = names
        return {"param": self.inputs[own]} | {slot_of(name): self.inputs[name] for name in parts}

    def _by_row(self, parameter: Parameter, slot: str) -> dict[str, list[Symbol]]:
        """The tensors of a value, or of each row of a memory buffer."""
        stored = [self.inputs[x] for x in self.storages[tensor_name(slot, parameter.name)].names]
        rows = [
            self._rows(x, parameter.rows[slot]) if slot in parameter.rows else [x] for x in stored
        ]
        return {key: row for key, *row in zip(parameter.parts(slot), *rows, strict=True)}

    def _read(self, parameter: Parameter, *slots: str) -> dict[str, Symbol]:
        """The decoded value of each slot, or of each row of a memory buffer."""
        return {
            key: in_symbols(self.storages[tensor_name(slot, parameter.name)].codec).decode(*stored)
            for slot in slots
            for key, stored in self._by_row(parameter, slot).items()
        }

    def _write(
        self,
        index: int,
        slot: str,
        values: dict[str, Symbol],
        active: Symbol,
        active_blocks: Symbol | None = None,
    ) -> None:
        """Encode a slot's next values into its outputs. The old ones stay where it is not `active`.

        Where that differs between rows, `active_blocks` says the same for the slot's scales.
        """
        parameter, rows = self.spec.parameters[index], []
        codec, names = self.storages[tensor_name(slot, parameter.name)]
        masks = [
            active_blocks if active_blocks is not None and contract.is_scales(name) else active
            for name in names
        ]
        for key, old in self._by_row(parameter, slot).items():
            stochastic = functools.partial(self._round, index, key, active)
            before = old[:1] if codec.reads_old else []
            new = in_symbols(codec).encode(values[key], old[0].dtype, stochastic, *before)
            kept = (
                self.builder.call(write_part, active=mask, new=x, old=y)["part"]
                for mask, x, y in zip(masks, new, old, strict=True)
            )
            rows.append(tuple(kept) if codec.parts else new)
        for name, *parts in zip(names, *rows, strict=True):
            self.outputs[name] = stack(parts) if slot in parameter.rows else parts[0]

    def _round(self, index: int, slot: str, active: Symbol, x: Symbol, grid: str) -> Symbol:
        """`x`, rounded stochastically to a grid with the random bits of this tensor and slot."""
        number, key = self.index(rounding.stream_of(slot, grid)), self._key(index)
        x = x.astype("float32")
        if grid == "float16":
            x = self.builder.call(within_float16, active=active, x=x)["y"]
        return primitives.call(rounding.NAMES[grid], x, *key, number)

    def _rounding_key(self, index: int) -> tuple[Symbol, Symbol, Symbol]:
        seed, tensors = self._seed_and_tensors
        # An average that stands alone is saved with just its own counter.
        step = self.outputs[Count.APPLIED if self.spec.optimizer else Count.EMA]
        return seed, gather(tensors, self.index(index)), step

    @functools.cached_property
    def _seed_and_tensors(self) -> tuple[Symbol, Symbol]:
        seed = self.hyper["seed"].astype("int64")
        return seed, self.builder.listing(Listing.SEEDS)

    def _running(self, applied: Symbol) -> None:
        """Add the update of every running statistic."""
        replicas = concat([count_rows(stat) for stat in self.stats])
        due = (replicas > 0) & applied
        if self.spec.skips_tensors:
            due &= is_finite(self._statistic_squares())
        self._count(Count.RUNNING, due)
        a = 1 / (self.inputs[Count.RUNNING] + 1)
        if "running_momentum" in self.hyper:
            cumulative = self.builder.listing(Listing.IS_CUMULATIVE)
            a = where(cumulative, a, self.hyper["running_momentum"])
        call = self.builder.call
        for index, (running, stat) in enumerate(zip(self.spec.running, self.stats, strict=True)):
            codec, names = self.storages[Role.RUNNING.of(running.name)]
            stored = self._stored(names)
            count, weight, active = (gather(x, self.index(index)) for x in (replicas, a, due))
            r = call(read_parameter, codec, dtypes.arithmetic_type(running.dtype), **stored)["p"]
            blended = call(running_average, r=r, stat=stat, replicas=count, a=weight)["r"]
            new = call(write_parameter, codec, active=active, p=r, new=blended, **stored)
            self.outputs.update(zip(names, [new[key] for key in stored], strict=True))


def _metadata(spec: Spec) -> dict[str, str]:
    """What the graph says of itself, so that `verify` needs no manifest to read it."""
    entries = {
        "contract": contract.VERSION,
        "tensors": [parameter.name for parameter in spec.parameters],
        "groups": [group.name for group in spec.groups],
        "tensor_groups": [parameter.group for parameter in spec.parameters],
        "running": [running.name for running in spec.running],
    }
    named: dict[str, object] = {f"{contract.DOMAIN}.{key}": x for key, x in entries.items()}
    if matrices := {p.name: p.matrices.as_json() for p in spec.parameters if p.matrices}:
        named[contract.MATRICES] = matrices
    if sparse := {p.name: p.grad_dtype for p in spec.parameters if p.is_sparse}:
        named[contract.SPARSE] = sparse
    return {key: json.dumps(value, ensure_ascii=False) for key, value in named.items()}
