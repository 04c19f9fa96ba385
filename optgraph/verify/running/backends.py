"""Check each way of running one step against the float64 reference."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler import codecs, optimizers
from optgraph.format import contract
from optgraph.format.contract import GIVEN, HAS_GRAD, NEXT, Role, role_of, slot_of, tensor_name
from optgraph.format.spec import Spec
from optgraph.reference.step import ReferenceBackend
from optgraph.runtime.arrays.devices import CPU, Device, copies_on
from optgraph.runtime.backends.backend import BackendFactory, Batch
from optgraph.verify.comparison import Comparison, json_safe
from optgraph.verify.graphs.interface import Interface, owner_and_slot
from optgraph.verify.running.execution import Runner, errors
from optgraph.verify.running.packed import Lossy
from optgraph.verify.running.scenarios import Run, Scenario, scenarios
from optgraph.verify.tolerances import TOLERANCES, tolerance


@dataclass(frozen=True)
class LargestError:
    """The largest error of one back end in one slot, under the tolerance of one dtype."""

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
    steps: int
    errors: tuple[LargestError, ...]
    # Of the graph before the passes and after them. It covers every tensor.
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

    def as_json(self) -> Any:
        return json_safe({"verdict": self.verdict} | asdict(self))


def with_shapes(spec: Spec, shapes: Mapping[str, tuple[int, ...]]) -> Spec:
    return replace(
        spec,
        parameters=tuple(replace(p, shape=shapes[p.name]) for p in spec.parameters),
        running=tuple(replace(r, shape=shapes[r.name]) for r in spec.running),
    )


def backend_runner(
    spec: Spec, factory: BackendFactory, threads: int, device: Device = CPU
) -> Runner:
    """A back end that works in place on `device`, as a pure function of arrays on the host."""
    lasting = [*(tensor.name for tensor in contract.state_tensors(spec)), *contract.counters(spec)]

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {n: x if role_of(n) in GIVEN else x.copy() for n, x in feeds.items()}
        if device is not CPU:  # The options stay on the host.
            moved = (*lasting, *(name for name in arrays if role_of(name) in GIVEN))
            arrays |= copies_on(device, {name: arrays[name] for name in moved})
        held = {n: x for n, x in arrays.items() if role_of(n) not in GIVEN}
        held |= (reports := contract.reports(spec))
        grads = [arrays[Role.GRAD.of(p.name)] for p in spec.parameters if p.grad_dtype]
        addresses = np.array([grad.ctypes.data for grad in grads], np.int64)
        stats = {n: x for n, x in arrays.items() if role_of(n) is Role.STAT and len(x)}
        batch = Batch(addresses * held.get(HAS_GRAD, 1), np.zeros(len(grads), np.bool_), stats)
        backend = factory(held, threads)
        if pending := backend.step(batch):
            reports = dict(pending())
        return {NEXT + name: np.asarray(held[name]) for name in lasting} | reports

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
    """Every step starts from the reference's state, so that errors do not add up."""
    reference = reference_runner(spec)
    rules = {p.name: rule for p in spec.parameters if (rule := spec.groups[p.group].rule)}
    leaning = {name: n for name, x in rules.items() if (n := optimizers.find(x.kind).leaning(x))}
    signed = {name: optimizers.find(x.kind).deciding_slot(x) for name, x in rules.items()}
    jumping = {name for name, x in rules.items() if optimizers.find(x.kind).may_jump}
    lossy, summed = Lossy(interface.inputs), _states_from_sums(spec)
    judged = lossy.decoded
    run, steps = Run(interface, seed, leaning), only or list(scenarios(interface))
    largest: dict[tuple[str, str, str, bool], LargestError] = {}
    for scenario in steps:
        feeds = run.feeds(scenario)
        state = reference(feeds)
        before, expected = judged(feeds), judged(state)
        nearby = [judged(reference(_nudged(feeds, x))) for x in (1, -1) if jumping]
        for backend, runner in runners.items():
            for name, actual in judged(runner(feeds)).items():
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
                    error = lossy.sharpened(name, error, actual, expected[name])
                if owner and (deciding := signed.get(owner)):
                    new, old = (x[tensor_name(deciding, owner)] for x in (expected, before))
                    # Where it nearly cancels, rounding decides its sign.
                    is_unsure = np.abs(new) < TOLERANCES[new.dtype.name] * np.abs(old)
                    error = np.where(is_unsure, 0, error)
                dtype = lossy.format_of(name) or summed.get(name)
                dtype = dtype or _coarsest(interface, name, owner)
                key = (backend, slot, dtype, is_magnified)
                if key not in largest or error.max() > largest[key].error:
                    bound = max(lossy.tolerance(name), tolerance(dtype, is_magnified))
                    place = (NEXT + name if name in feeds else name, scenario.name)
                    largest[key] = LargestError(*key[:3], float(error.max()), bound, *place)
        run.advance(state)
    return len(steps), tuple(largest.values())


def _states_from_sums(spec: Spec) -> dict[str, str]:
    """The float64 states that may come of a tensor's sums, and the coarsest type of their terms."""
    found: dict[str, str] = {}
    for parameter in spec.parameters:
        if (rule := spec.groups[parameter.group].rule) and optimizers.find(rule.kind).sums_tensors:
            for name in (*map(Role.SCALAR.of, rule.scalars), *map(Role.OVERALL.of, rule.overall)):
                found[name] = min(parameter.arithmetic_type(rule), found.get(name, "float64"))
    return found


def _nudged(feeds: Mapping[str, Array], direction: int) -> dict[str, Array]:
    """With gradients that are a few float32 units in the last place away, once they are clipped.

    The gradients themselves may have too few bits for that.
    """
    factor = 1 + direction * TOLERANCES["float32"] / 4
    factors = {"grad_scale": 1 / factor, "clip_norm": factor, "clip_value": factor}
    factors = {Role.HYPER.of(key): x for key, x in factors.items()}
    return {n: np.array(x * factors[n]) if n in factors else x for n, x in feeds.items()}


def _nearest_between(actual: Array, one: Array, other: Array) -> Array:
    """At a jump a rule may take neither side, as the sign of 0 does."""
    with np.errstate(invalid="ignore"):
        is_between = (np.minimum(one, other) <= actual) & (actual <= np.maximum(one, other))
    return np.where(is_between & np.isfinite(one) & np.isfinite(other), actual, one)


def _coarsest(interface: Interface, name: str, owner: str | None) -> str:
    """The type that limits an output: an average is no finer than the weights that it follows."""
    inputs = interface.inputs
    types = [(inputs.get(name) or interface.outputs[name]).dtype]
    if slot_of(name) == "ema" and owner is not None:
        weight = inputs[Role.PARAM.of(owner)]
        codec = codecs.storage(weight.name, weight.dtype, inputs).codec
        types.append("float32" if codec.parts else weight.dtype)
    return max(types, key=lambda dtype: TOLERANCES.get(dtype, 0))
