"""Check each way of running one step against the float64 reference."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from optgraph import optimizers
from optgraph.base.dtypes import Array
from optgraph.format import codecs, contract
from optgraph.format.contract import GIVEN, HAS_GRAD, NEXT, Role, role_of, slot_of, tensor_name
from optgraph.format.spec import Spec
from optgraph.reference.step import ReferenceBackend
from optgraph.runtime.arrays.devices import CPU, Device, copies_on
from optgraph.runtime.backends.backend import BackendFactory, Batch
from optgraph.verify.comparison import Comparison, json_safe
from optgraph.verify.graphs.interface import Interface, owner_and_slot
from optgraph.verify.running.execution import Runner, errors
from optgraph.verify.running.packed import LossyValues
from optgraph.verify.running.scenarios import Run, Scenario, scenarios
from optgraph.verify.tolerances import TOLERANCES, tolerance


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
            moved = (*state_names, *(name for name in arrays if role_of(name) in GIVEN))
            arrays |= copies_on(device, {name: arrays[name] for name in moved})
        held = {n: x for n, x in arrays.items() if role_of(n) not in GIVEN}
        reports = contract.reports(spec)
        held |= reports
        grads = [arrays[Role.GRAD.of(p.name)] for p in spec.parameters if p.grad_dtype]
        addresses = np.array([grad.ctypes.data for grad in grads], np.int64)
        stats = {n: x for n, x in arrays.items() if role_of(n) is Role.STAT and len(x)}
        if HAS_GRAD in held:
            addresses = np.where(held[HAS_GRAD], addresses, 0)  # 0 marks an absent gradient.
        batch = Batch(addresses, np.zeros(len(grads), np.bool_), stats)
        backend = factory(held, threads)
        if pending := backend.step(batch):
            reports = dict(pending())
        return {NEXT + name: np.asarray(held[name]) for name in state_names} | reports

    return run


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
    reference, lossy, summed = (
        reference_runner(spec),
        LossyValues(interface.inputs),
        _states_from_sums(spec),
    )
    decay_signs: dict[str, int] = {}
    # The tensors whose rule can jump, and the slots by whose sign a rule goes.
    jumping: set[str] = set()
    deciding: dict[str, str] = {}
    for parameter in spec.parameters:
        if rule := spec.groups[parameter.group].rule:
            optimizer = optimizers.of_rule(rule)
            checks = optimizer.checks
            if checks.has_l2_decay and ("decay" not in optimizer.settings or rule["decay"] == "l2"):
                # With this sign of gradient times weight, the decay cannot cancel the gradient.
                decay_signs[parameter.name] = -1 if rule["maximize"] else 1
            if checks.may_jump:
                jumping.add(parameter.name)
            if checks.deciding_slot and rule[checks.deciding_slot[0]]:
                deciding[parameter.name] = tensor_name(checks.deciding_slot[1], parameter.name)

    run, steps = Run(interface, seed, decay_signs), only or list(scenarios(interface))
    largest: dict[tuple[str, str, str, bool], LargestError] = {}
    for scenario in steps:
        feeds = run.feeds(scenario)
        state = reference(feeds)
        before, expected = lossy.decoded(feeds), lossy.decoded(state)
        nearby = []
        if jumping:
            nearby = [lossy.decoded(reference(_nudged(feeds, direction))) for direction in (1, -1)]
        for backend, runner in runners.items():
            for name, actual in lossy.decoded(runner(feeds)).items():
                owner, slot = owner_and_slot(name)
                if not actual.size:
                    continue
                error = errors(actual, expected[name], before.get(name))
                if owner in jumping:
                    sides = [other[name] for other in nearby]
                    for other in (*sides, _nearest_between(actual, *sides)):
                        error = np.minimum(error, errors(actual, other, before.get(name)))
                is_magnified = interface.has_products(owner) or name in summed
                # A product's own error may exceed a split weight's last place.
                if not (is_magnified and role_of(name) is Role.PARAM):
                    error = lossy.flag_other_rounding(name, error, actual, expected[name])
                if owner in deciding:
                    new, old = expected[deciding[owner]], before[deciding[owner]]
                    # Where that slot nearly cancels, rounding decides its sign.
                    is_unsure = np.abs(new) < TOLERANCES[new.dtype.name] * np.abs(old)
                    error = np.where(is_unsure, 0, error)
                dtype = lossy.format_of(name) or summed.get(name)
                dtype = dtype or _limiting_dtype(interface, name, owner)
                key = (backend, slot, dtype, is_magnified)
                if key not in largest or error.max() > largest[key].error:
                    bound = max(lossy.tolerance(name), tolerance(dtype, is_magnified))
                    output = NEXT + name if name in feeds else name
                    largest[key] = LargestError(
                        backend, slot, dtype, float(error.max()), bound, output, scenario.name
                    )
        run.advance(state)
    return len(steps), tuple(largest.values())


def _states_from_sums(spec: Spec) -> dict[str, str]:
    """The float64 states that may come from a tensor's sums, with the dtype of their terms."""
    found: dict[str, str] = {}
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
    if slot_of(name) == "ema" and owner is not None:
        weight = inputs[Role.PARAM.of(owner)]
        codec = codecs.storage(weight.name, weight.dtype, inputs).codec
        types.append("float32" if codec.parts else weight.dtype)
    return max(types, key=lambda dtype: TOLERANCES.get(dtype, 0))
