"""A short run of steps on real arrays, in which each step tests something else."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from optgraph.base import dtypes
from optgraph.base.dtypes import LIMITS, Array
from optgraph.format import codecs, contract
from optgraph.format.averages import plain_key
from optgraph.format.contract import (
    HAS_GRAD,
    NAMED_BLOCKS,
    Count,
    Guard,
    Role,
    owner_of,
    role_of,
    tensor_name,
)
from optgraph.format.spec import BLOCK, Spec
from optgraph.runtime.arrays.store import ANY_ARRAYS, Store
from optgraph.runtime.state.starting import give_starting_values
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.search.cases import HYPERPARAMETERS, milestones


@dataclass(frozen=True)
class Scenario:
    """How the inputs of one step are drawn. `name` describes the step in messages."""

    name: str
    # The standard deviation of the gradients and statistics.
    scale: float = 1
    # What every counter is set to first.
    count: int | None = None
    # Whether the run starts again, from zero moments.
    restart: bool = False
    # Whether every other tensor has no gradient.
    absent: bool = False
    other_hyperparameters: bool = False
    # A value that is not finite, which one element of one gradient gets.
    poison: float | None = None
    # The size of the weights at a restart: small, so that a step's change is not lost in them.
    weights: float = 0.01
    # The one hyperparameter that leaves its default.
    moved: str | None = None
    huge_statistics: bool = False
    # Over how many decades the sizes of a tensor's gradients are spread, with some of them 0.
    decades: float = 0
    # Whether some weights are set to 0 first.
    pruned: bool = False
    # Whether each tensor has a count of its own and each group a large rate of its own, with no
    # schedule, and with weights too far from 0 for a step to cancel.
    staggered: bool = False
    # The guards are past their warm-up, and the gradients are this many times their usual size.
    surge: float | None = None


# A tensor that reads another's entry or another's gradient gives another result.
_EACH_ITS_OWN = Scenario("a step of all tensors", 0.1, restart=True, weights=0.1, staggered=True)
# The second step has moments, which the first lacks.
TWO_STEPS = (_EACH_ITS_OWN, Scenario("a second step of all tensors", 0.1, staggered=True))
_MOST_PERIODS = 6
# These fit only their own statistics, so `Scenario.count` leaves them.
_GUARD_COUNTS = (Guard.ZCLIP_STEPS, Guard.ADAGC_STEPS, Guard.NORMS.entered, Guard.LOSSES.entered)


def periodic_scenarios(*interfaces: Interface) -> Iterator[Scenario]:
    """The steps on which a matrix rule may do its rare work, if it has any.

    Some gradients of one size come first. After a single one, a basis would be exact already, and
    a refresh would leave it as it is.
    """
    has_remainder = any(
        node.op_type == "Floor" for one in interfaces if one.matrices for node in one.nodes
    )
    if not (has_remainder or any(one.routines for one in interfaces)):
        return
    yield Scenario("a first step", 0.1, restart=True)
    yield Scenario("step 2", 0.1)
    periods = dict.fromkeys(itertools.chain(*map(_whole_numbers, interfaces)))
    chosen = itertools.islice(periods, _MOST_PERIODS * len(interfaces))
    for count in sorted({2, *(n + offset for n in chosen for offset in (-1, 0))} - {1}):
        yield Scenario(f"step {count + 1:,}", 0.1, count)
    yield Scenario("the step after those", 0.1)


def _whole_numbers(interface: Interface) -> list[int]:
    """The numbers that may be a rule's period: its hyperparameters, and then its constants."""
    defaults = interface.default_values().items()
    numbers = [x for (name, _), x in defaults if plain_key(owner_of(name)) not in HYPERPARAMETERS]
    attributes = (x for node in interface.nodes for x in node.attribute if x.HasField("t"))
    constants = (x for x in interface.model.graph.initializer if x.name not in interface.inputs)
    for tensor in (*(x.t for x in attributes), *constants):
        if tensor.data_type == onnx.TensorProto.DOUBLE and not tensor.dims:
            numbers.append(float(numpy_helper.to_array(tensor)))
    return [int(x) for x in numbers if 2 <= x < 2**31 and x == int(x)]


def scenarios(interface: Interface, *others: Interface) -> Iterator[Scenario]:
    """The steps that every back end takes beside the reference, or beside the `others` graphs."""
    yield from periodic_scenarios(interface, *others)
    yield Scenario("a first gradient near eps", 1e-8, restart=True)
    yield Scenario("zero gradients", 0)
    yield Scenario("a first step with a large norm", 3, restart=True)
    yield Scenario("shrinking gradients", 0.03)
    yield Scenario("a small norm", 1e-5)
    yield Scenario("absent gradients", absent=True)
    for count in [*milestones([interface]), 10**6]:
        yield Scenario(f"step {count + 1:,}", 0.1, count)
    for count in (3, 12):
        yield Scenario("other hyperparameters", 0.1, count, other_hyperparameters=True)
    if interface.inputs.keys() & _GUARD_COUNTS:
        for surge, name in ((1.01, "a calm step"), (1.2, "a small spike"), (50, "a large spike")):
            yield Scenario(name, 1e-4, surge=surge)
        yield Scenario("a first step after a spike", restart=True)
    if interface.packed():
        for decades in (5, 12, 24):
            yield Scenario("gradients of many sizes", 0.01, restart=True, decades=decades)
            yield Scenario("pruned weights", 0.01, decades=decades, pruned=True)
        for scale in (1e-13, 1e-32):
            yield Scenario("moments near underflow", scale, restart=True, decades=5)
            yield Scenario("moments near underflow", scale, decades=5)
    yield Scenario("huge gradients", 1e12)
    yield Scenario("an infinite gradient", poison=np.inf)
    yield Scenario("a NaN gradient", restart=True, poison=np.nan)


def more_scenarios(interface: Interface, other: Interface) -> Iterator[Scenario]:
    """A longer series of steps, for graphs that can be compared only by running them."""
    yield from scenarios(interface, other)
    for weights in (30, 1, 0.01):
        yield Scenario("larger weights", 0.1, 3, restart=True, weights=weights)
        yield Scenario("larger weights", 0.1, 10**5)
    for name, count in itertools.product(interface.defaults, (3, 1000)):
        if role_of(name) is Role.HYPER:
            for scale in (1e-3, 30):
                yield Scenario(f"another {name}", scale, count, moved=name)
    for count in range(24):
        yield Scenario(
            "other hyperparameters", 0.1 ** (count % 3), count, other_hyperparameters=True
        )
    if interface.running:
        yield Scenario("statistics whose sum overflows", restart=True, huge_statistics=True)


class Run:
    """The state of a run. `feeds` gives a step's inputs, and `advance` takes its outputs."""

    def __init__(self, interface: Interface, seed: int, decay_signs: Mapping[str, int]) -> None:
        """`decay_signs` gives, for some tensors, the sign of each gradient times its weight.

        An L2 decay could otherwise cancel the gradient, and Adam would magnify the rounding.
        """
        self._interface, self._decay_signs = interface, decay_signs
        self._rng = np.random.default_rng(seed)
        self._state: dict[str, Array] = {}

    def feeds(self, scenario: Scenario) -> dict[str, Array]:
        if scenario.restart:
            self._restart(scenario.weights, scenario.staggered)
        feeds = self._state | self._interface.defaults
        self._draw_gradients(scenario, feeds)
        self._set_small_inputs(scenario, feeds)
        if scenario.surge:
            self._settle_guards(scenario.surge, feeds)
        return feeds

    def _draw_gradients(self, scenario: Scenario, feeds: dict[str, Array]) -> None:
        """Add the gradients and the running statistics to `feeds`."""
        rng = self._rng
        drawn = (Role.GRAD, Role.STAT)
        given = [x for name, x in self._interface.inputs.items() if role_of(name) in drawn]
        for tensor in given:
            role, owner = role_of(tensor.name), owner_of(tensor.name)
            # Drawn for gradients too, so that each tensor takes the same share of the generator.
            replicas = int(rng.integers(0 if scenario.poison is None else 1, 4))
            shape = (replicas, *tensor.shape) if role is Role.STAT else tensor.shape
            values = self._normal(shape, tensor.dtype, scenario.scale)
            if role is Role.GRAD and scenario.decades:
                factors = 10 ** -rng.uniform(0, scenario.decades, tensor.shape)
                values[...] = values * factors * (rng.random(tensor.shape) < 0.9)
            if role is Role.GRAD and scenario.pruned:
                weights = feeds[Role.PARAM.of(owner)] = feeds[Role.PARAM.of(owner)].copy()
                weights.flat[::7] = 0
            if role is Role.GRAD and owner in self._decay_signs:
                values[...] = np.copysign(
                    values, self._decay_signs[owner] * feeds[Role.PARAM.of(owner)]
                )
            if role is Role.STAT and scenario.huge_statistics:
                huge = 0.6 * float(LIMITS[tensor.dtype].min)
                values = np.full((2, *tensor.shape), huge, values.dtype)
            feeds[tensor.name] = values
        for table in self._interface.sparse:
            self._name_rows(table, feeds)
        victims = [feeds[tensor.name] for tensor in given if tensor.size]
        if scenario.poison is not None and victims:
            victims[0 if np.isnan(scenario.poison) else -1].flat[-1] = scenario.poison

    def _name_rows(self, table: str, feeds: dict[str, Array]) -> None:
        """Leave a table's gradient only some rows, with the last among them, and add its masks."""
        gradient = feeds[Role.GRAD.of(table)]
        named = feeds[Role.NAMED.of(table)] = np.zeros(gradient.shape, np.bool_)
        named[self._rng.random(len(named)) < 0.5] = named[-1:] = True
        gradient[~named] = 0
        if (blocks := tensor_name(NAMED_BLOCKS, table)) in self._interface.inputs:
            feeds[blocks] = named.ravel()[::BLOCK].copy()

    def _set_small_inputs(self, scenario: Scenario, feeds: dict[str, Array]) -> None:
        """Set the counters, the hyperparameters and `has_grad` in `feeds`."""
        rng = self._rng
        for name, tensor in self._interface.inputs.items():
            role, key = role_of(name), plain_key(owner_of(name))
            if name == HAS_GRAD:
                feeds[name] = (np.arange(tensor.size) % 2 > 0) | (not scenario.absent)
            elif name == Count.STEPS and scenario.staggered:
                feeds[name] = rng.integers(0, 1000, tensor.shape)
            elif name == Role.HYPER.of("lr") and scenario.staggered:
                feeds[name] = np.linspace(0.01, 0.05, tensor.size)
            elif name == Role.HYPER.of("lr_factor") and scenario.staggered:
                feeds[name] = np.array(1.0)
            elif role is Role.COUNT and scenario.count is not None and name not in _GUARD_COUNTS:
                feeds[name] = np.full(tensor.shape, scenario.count)
            elif role is Role.HYPER and scenario.other_hyperparameters and key in HYPERPARAMETERS:
                feeds[name] = np.asarray(rng.choice(HYPERPARAMETERS[key][:-1], tensor.shape), float)
            elif name == scenario.moved:
                choices = [
                    x for x in HYPERPARAMETERS.get(key, []) if x > 0 and x not in feeds[name]
                ]
                feeds[name] = np.full(
                    tensor.shape, choices[0] if choices else feeds[name] / 2 + 0.1, float
                )

    def _settle_guards(self, surge: float, feeds: dict[str, Array]) -> None:
        """Give the guards the statistics of a long run whose norms vary by 5%."""
        grads = (feeds[Role.GRAD.of(name)].astype(np.float64) for name in self._interface.tensors)
        usual_norms = np.array([np.linalg.norm(grad) for grad in grads]) / surge
        usual = np.linalg.norm(usual_norms)
        noise = 0.05 * self._rng.standard_normal(np.shape(feeds.get(Guard.NORMS.values, 0.0)))
        statistics = dict.fromkeys(_GUARD_COUNTS, 10**9 + 3) | {
            Guard.ZCLIP_MEAN: usual,
            Guard.ZCLIP_VARIANCE: (0.05 * usual) ** 2,
            Guard.ADAGC_NORM: usual_norms,
            Guard.NORMS.values: usual * (1 + noise),
            # The loss is 0, and so stands out sooner than the norm does.
            Guard.LOSSES.values: 2 * (1 - surge) + noise,
        }
        for name in statistics.keys() & feeds.keys():
            feeds[name] = np.full_like(feeds[name], statistics[name])

    def advance(self, outputs: Mapping[str, Array]) -> None:
        self._state = {n: outputs.get(contract.NEXT + n, x) for n, x in self._state.items()}

    def _restart(self, weights: float, is_far_from_0: bool) -> None:
        """Start again, with random weights of the size `weights` and zeros for all other state."""
        state = self._state = {}
        for name, tensor in self._interface.inputs.items():
            if contract.NEXT + name in self._interface.outputs:
                scale = weights if role_of(name) in contract.WEIGHTS else 0
                zeros = np.zeros(tensor.shape, dtypes.NUMPY[tensor.dtype])
                state[name] = self._normal(tensor.shape, tensor.dtype, scale) if scale else zeros
                if scale and is_far_from_0:
                    state[name] += np.ones((), zeros.dtype)
        parts = [name for name in state if codecs.whole_of(name, state)]
        give_starting_values(Store[object](Spec((), ()), state, ANY_ARRAYS), parts)

    def _normal(self, shape: tuple[int, ...], dtype: str, scale: float) -> Array:
        scale = min(scale, float(LIMITS[dtype].max) / 8)
        return np.array(scale * self._rng.standard_normal(shape, np.float32), dtypes.NUMPY[dtype])
