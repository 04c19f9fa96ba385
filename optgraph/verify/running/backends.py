"""Check each way of running one step against the float64 reference."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from optgraph import optimizers
from optgraph.base.dtypes import Array
from optgraph.format import codecs, contract
from optgraph.format.averages import is_average
from optgraph.format.contract import (
    GIVEN,
    HAS_GRAD,
    NEXT,
    Guard,
    Norms,
    Role,
    role_of,
    slot_of,
    tensor_name,
)
from optgraph.format.spec import Group, Parameter, Spec
from optgraph.reference.step import ReferenceBackend
from optgraph.runtime.arrays.devices import CPU, Device, copies_on
from optgraph.runtime.arrays.rows import CheckedRows
from optgraph.runtime.backends.backend import Backend, BackendFactory, Batch, Compiled
from optgraph.runtime.backends.sparse_sums import SparseSum
from optgraph.verify.comparison import Comparison, json_safe
from optgraph.verify.graphs.interface import Interface, owner_and_slot
from optgraph.verify.running import norms
from optgraph.verify.running.decompositions import Decompositions
from optgraph.verify.running.execution import Runner, errors
from optgraph.verify.running.packed import LossyValues
from optgraph.verify.running.scenarios import Run, Scenario, scenarios
from optgraph.verify.tolerances import MOST_MASKED_APART, TOLERANCES, tolerance


@dataclass(frozen=True)
class LargestError:
    """The largest error of one back end in one slot, with the output and the step that had it."""

    backend: str
    slot: str
    dtype: str
    error: float
    tolerance: float
    output: str
    step: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"{self.backend}: {self.output!r} is off by {self.error:.2g} on {self.step}, "
            f"and the tolerance is {self.tolerance:.2g}"
        )


@dataclass(frozen=True)
class Check:
    """The result of checking one step: each back end's errors, and the effect of the passes."""

    steps: int
    errors: tuple[LargestError, ...]
    # The comparison of the graph before the passes with that after them. It covers every tensor.
    passes: Comparison
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if not all(error.passed for error in self.errors):
            return "differs"
        return "agrees" if self.passes.passed else self.passes.verdict

    @property
    def passed(self) -> bool:
        return self.verdict == "agrees"

    def as_json(self) -> object:
        return json_safe({"verdict": self.verdict} | asdict(self))


def with_shapes(spec: Spec, shapes: Mapping[str, tuple[int, ...]]) -> Spec:
    """The same step, with each tensor in the shape that `shapes` has for its name."""
    return replace(
        spec,
        parameters=tuple(replace(p, shape=shapes[p.name]) for p in spec.parameters),
        running=tuple(replace(r, shape=shapes[r.name]) for r in spec.running),
    )


def backend_runner(
    spec: Spec, factory: BackendFactory, threads: int, device: Device = CPU
) -> Runner:
    """Wrap a back end that works in place on `device` as a pure function of host arrays."""
    state_names = [
        *(tensor.name for tensor in contract.state_tensors(spec)),
        *contract.counters(spec),
    ]

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {n: x if role_of(n) in GIVEN else x.copy() for n, x in feeds.items()}
        if device is not CPU:  # The options stay on the host.
            moved = (
                *state_names,
                *(name for name in arrays if role_of(name) in (Role.GRAD, Role.STAT)),
            )
            arrays |= copies_on(device, {name: arrays[name] for name in moved})
        held = {n: x for n, x in arrays.items() if role_of(n) not in GIVEN}
        reports = contract.reports(spec)
        held |= reports
        grads = [arrays[Role.GRAD.of(p.name)] for p in spec.parameters if p.grad_dtype]
        addresses = np.array([grad.ctypes.data for grad in grads], np.int64)
        stats = {n: x for n, x in arrays.items() if role_of(n) is Role.STAT and len(x)}
        backend = factory(held, threads)
        row_sums = {n: _row_sum(spec.parameters[n], feeds, backend, device) for n in spec.sparse}
        addresses[list(row_sums)] = [row_sum.address for row_sum in row_sums.values()]
        if HAS_GRAD in held:
            addresses = np.where(held[HAS_GRAD], addresses, 0)  # 0 marks an absent gradient.
        batch = Batch(addresses, np.zeros(len(grads), np.bool_), stats)
        if pending := backend.step(batch):
            reports = dict(pending())
        return {NEXT + name: np.asarray(held[name]) for name in state_names} | reports

    return run


def _row_sum(
    table: Parameter, feeds: Mapping[str, Array], backend: Backend, device: Device
) -> SparseSum:
    """A table's gradient as a back end takes it. Each row comes twice, to be summed: once as 0."""
    gradient, named = (feeds[role.of(table.name)] for role in (Role.GRAD, Role.NAMED))
    rows = np.flatnonzero(named.any(axis=tuple(range(1, named.ndim))))
    values = np.concatenate([np.zeros_like(gradient[rows]), gradient[rows]])
    given = CheckedRows(np.concatenate([rows[::-1], rows]), copies_on(device, {"": values})[""])
    row_sum, compiled = SparseSum(table, device), backend if isinstance(backend, Compiled) else None
    row_sum.start(given, compiled)
    return row_sum


def reference_runner(spec: Spec) -> Runner:
    return backend_runner(spec, lambda arrays, _: ReferenceBackend(spec, arrays), 1)


def measure(
    spec: Spec,
    interface: Interface,
    runners: Mapping[str, Runner],
    seed: int,
    only: Sequence[Scenario] = (),
) -> tuple[int, tuple[LargestError, ...]]:
    """Step each runner beside the reference. Returns the number of steps and the largest errors.

    Every step starts from the reference's state, so that errors do not add up. `only` takes the
    place of the usual scenarios.
    """
    measurement = Measurement(spec, interface, runners, seed, only)
    return measurement.steps, measurement.errors


class Measurement:
    """The run that `measure` describes, with its arguments. Making it takes all the steps."""

    def __init__(
        self,
        spec: Spec,
        interface: Interface,
        runners: Mapping[str, Runner],
        seed: int,
        only: Sequence[Scenario] = (),
    ) -> None:
        self._interface, self._lossy = interface, LossyValues(interface.inputs)
        self._reference, self._summed = reference_runner(spec), _states_from_sums(spec)
        self._incautious = reference_runner(
            replace(spec, groups=tuple(map(_incautious, spec.groups)))
        )
        self._decay_signs: dict[str, int] = {}
        # The tensors whose rule can jump, and the slots by whose sign a rule goes.
        self._jumping: set[str] = set()
        self._deciding: dict[str, str] = {}
        # The tensors whose cautious decay goes by the sign of a value that is not stored.
        self._masked: set[str] = set()
        self._read_rules(spec)
        self._largest: dict[tuple[str, str, str, bool], LargestError] = {}
        #: For each runner, the routines of linear algebra that it has called.
        self.routines = collections.defaultdict[str, set[str]](set)

        run, steps = Run(interface, seed, self._decay_signs), only or list(scenarios(interface))
        for scenario in steps:
            run.advance(self._step(runners, run.feeds(scenario), scenario))
        self.steps, self.errors = len(steps), tuple(self._largest.values())

    def _read_rules(self, spec: Spec) -> None:
        for parameter in spec.parameters:
            rule, name = spec.groups[parameter.group].rule, parameter.name
            if rule is None:
                continue
            optimizer = optimizers.of_rule(rule)
            checks = optimizer.checks
            if checks.has_l2_decay and ("decay" not in optimizer.settings or rule["decay"] == "l2"):
                # With this sign of gradient times weight, the decay cannot cancel the gradient.
                self._decay_signs[name] = -1 if rule["maximize"] else 1
            if checks.may_jump:
                self._jumping.add(name)
            if checks.deciding_slot and rule.switches.get(checks.deciding_slot[0]):
                self._deciding[name] = tensor_name(checks.deciding_slot[1], name)
            elif rule.switches.get("cautious") and not rule.graph:
                self._masked.add(name)

    def _step(
        self, runners: Mapping[str, Runner], feeds: Mapping[str, Array], scenario: Scenario
    ) -> Mapping[str, Array]:
        """Take one step with each runner, and return the reference's outputs."""
        state, before = self._reference(feeds), self._lossy.decoded(feeds)
        alone = self._expected(feeds, Decompositions(), state)
        for backend, runner in runners.items():
            calls = Decompositions()
            outputs = self._lossy.decoded(calls.record(functools.partial(runner, feeds)))
            self.routines[backend] |= calls.routines
            expected = self._expected(feeds, calls) if calls.routines else alone
            for name, actual in outputs.items():
                if not actual.size:
                    continue
                owner, slot = owner_and_slot(name)
                is_magnified = self._interface.has_products(owner) or name in self._summed
                dtype = self._lossy.format_of(name) or self._summed.get(name)
                dtype = dtype or _limiting_dtype(self._interface, name, owner)
                bound = max(
                    self._lossy.tolerance(name, is_magnified), tolerance(dtype, is_magnified)
                )
                if name in norms.OF_WEIGHTS:
                    dtype, bound = "float32", norms.tolerance_of(self._interface, self._lossy)
                    own = norms.of_weights(self._interface, before, outputs, expected.values)
                    error = float(errors(actual, own[name], own[Norms.PARAM]).max())
                else:
                    error = self._error(name, actual, expected, before, bound, is_magnified)
                key = (backend, slot, dtype, is_magnified)
                if key not in self._largest or error > self._largest[key].error:
                    output = NEXT + name if name in feeds else name
                    self._largest[key] = LargestError(
                        backend, slot, dtype, error, bound, output, scenario.name
                    )
        return state

    def _expected(
        self,
        feeds: Mapping[str, Array],
        calls: Decompositions,
        known: Mapping[str, Array] | None = None,
    ) -> "_Expected":
        """What the reference gives if it follows these calls. Its outputs may be `known`."""

        def decoded(runner: Runner, inputs: Mapping[str, Array]) -> dict[str, Array]:
            return self._lossy.decoded(calls.follow(functools.partial(runner, inputs)))

        @functools.cache
        def nearby() -> list[dict[str, Array]]:
            return [decoded(self._reference, _nudged(feeds, direction)) for direction in (1, -1)]

        @functools.cache
        def unmasked() -> list[dict[str, Array]]:
            decay = Role.HYPER.of("weight_decay")
            undecayed = {**feeds, decay: np.zeros_like(feeds[decay])}
            return [decoded(self._incautious, inputs) for inputs in (feeds, undecayed)]

        values = self._lossy.decoded(known) if known else decoded(self._reference, feeds)
        return _Expected(values, nearby, unmasked)

    def _error(
        self,
        name: str,
        actual: Array,
        expected: "_Expected",
        before: Mapping[str, Array],
        bound: float,
        is_magnified: bool,
    ) -> float:
        """The largest error of one output, leaving out what a jump of its rule explains."""
        (owner, _), wanted, old = owner_and_slot(name), expected.values[name], before.get(name)
        error = errors(actual, wanted, old)
        if owner in self._jumping:
            sides = [other[name] for other in expected.nearby()]
            for other in (*sides, _nearest_between(actual, *sides)):
                error = np.minimum(error, errors(actual, other, old))
        count = np.count_nonzero(error > bound)
        if owner in self._masked and 0 < count <= 1 + error.size * MOST_MASKED_APART:
            # Where the update nearly cancels, rounding decides whether an element decays.
            for outputs in expected.unmasked():
                error = np.minimum(error, errors(actual, outputs[name], old))
        # A product's own error may exceed a split weight's last place.
        if not (is_magnified and role_of(name) is Role.PARAM):
            error = self._lossy.flag_other_rounding(name, error, actual, wanted)
        if owner in self._deciding:
            new, last = expected.values[self._deciding[owner]], before[self._deciding[owner]]
            # Where that slot nearly cancels, rounding decides its sign.
            is_unsure = np.abs(new) < TOLERANCES[new.dtype.name] * np.abs(last)
            if is_unsure.shape == error.shape:
                error = np.where(is_unsure, 0, error)
        return float(error.max())


class _Expected(NamedTuple):
    """The reference's outputs, and functions that give those on both sides of a rule's jumps."""

    values: Mapping[str, Array]
    # With gradients that are slightly larger and smaller.
    nearby: Callable[[], list[dict[str, Array]]]
    # With a cautious decay in every element, and in none.
    unmasked: Callable[[], list[dict[str, Array]]]


def _incautious(group: Group) -> Group:
    """The group with a plain decay in the place of a cautious one."""
    rule = group.rule
    if not (rule and rule.switches.get("cautious")):
        return group
    return replace(group, rule=replace(rule, switches=rule.switches | {"cautious": False}))


def _states_from_sums(spec: Spec) -> dict[str, str]:
    """The float64 states that may come from a tensor's sums, with the dtype of their terms."""
    guards = contract.guard_states(spec)
    found = {name: "float64" for name in guards if role_of(name) is not Role.COUNT}
    for parameter in spec.parameters:
        rule = spec.groups[parameter.group].rule
        if rule and optimizers.of_rule(rule).sums_in(rule):
            for name in (*map(Role.SCALAR.of, rule.scalars), *map(Role.OVERALL.of, rule.overall)):
                found[name] = min(parameter.arithmetic_type(rule), found.get(name, "float64"))
    return found


def _nudged(feeds: Mapping[str, Array], direction: int) -> dict[str, Array]:
    """The same inputs, changed so that the clipped gradients move by a few float32 ulps.

    It changes the loss scale and the clip, since the gradients may have too few bits for that.
    """
    factor = 1 + direction * TOLERANCES["float32"] / 4
    factors = {"grad_scale": 1 / factor, "clip_norm": factor, "clip_value": factor}
    factors = {Role.HYPER.of(key): x for key, x in factors.items()}
    factors |= {Guard.ADAGC_NORM: factor, Guard.ZCLIP_MEAN: factor, Guard.ZCLIP_VARIANCE: factor**2}
    return {n: np.array(x * factors[n]) if n in factors else x for n, x in feeds.items()}


def _nearest_between(actual: Array, one: Array, other: Array) -> Array:
    """`actual` where it lies between the two sides of a jump, and else the first side.

    At a jump a rule may take neither side, as the sign of 0 does.
    """
    with np.errstate(invalid="ignore"):
        is_between = (np.minimum(one, other) <= actual) & (actual <= np.maximum(one, other))
    return np.where(is_between & np.isfinite(one) & np.isfinite(other), actual, one)


def _limiting_dtype(interface: Interface, name: str, owner: str | None) -> str:
    """The dtype whose tolerance an output gets. An average is no finer than its weights."""
    inputs = interface.inputs
    types = [(inputs.get(name) or interface.outputs[name]).dtype]
    if is_average(slot_of(name)) and owner is not None:
        weight = inputs[Role.PARAM.of(owner)]
        codec = codecs.storage(weight.name, weight.dtype, inputs).codec
        types.append("float32" if codec.parts else weight.dtype)
    return max(types, key=lambda dtype: TOLERANCES.get(dtype, 0))
