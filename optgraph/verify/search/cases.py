"""Seeded inputs on which two steps show their differences.

Every input of a graph gets an array with one entry for each test case. The first cases are
ordinary, so that a counterexample is as plain as it can be. Later ones have gradients that are
tiny, huge or not finite, subnormal moments, late steps and other hyperparameters.
"""

import zlib
from collections.abc import Callable, Container, Sequence
from string import digits
from typing import TypeAlias

import numpy as np

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.dtypes import LIMITS, Array
from optgraph.format import codecs, contract
from optgraph.format.averages import plain_key
from optgraph.format.contract import HAS_GRAD, Role, owner_of, role_of, slot_of
from optgraph.format.values import MILESTONE
from optgraph.reference.values import EPS_THAT_BOUNDS, EPS_THAT_HIDES
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.symbolic import grids
from optgraph.verify.symbolic.expressions import Expr, Leaf
from optgraph.verify.symbolic.intervals import CASE_COUNT, MOST_REPLICAS

# A function from a leaf of an expression to its values in every case.
Draw: TypeAlias = Callable[[Expr], Array]

# This many cases, at the start, have only ordinary values.
ORDINARY_CASES = CASE_COUNT // 16
# In this many, at the start, each graph keeps its own default hyperparameters.
CASES_WITH_DEFAULTS = CASE_COUNT // 4
# The last ordinary cases have the averages and statistics of attention masks: infinite or huge.
_MASK_CASES = 32
IS_MASK_CASE = np.isin(np.arange(CASE_COUNT), range(ORDINARY_CASES - _MASK_CASES, ORDINARY_CASES))[
    :, None, None
]

# Around the clip and around eps. Squares of the largest overflow float32 however they are
# bracketed, and squares of the next never do.
_GRADIENTS = [1, 1, 30, 0.1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-19, 0, 1e12, 1e30]
# Within the ranges that a manifest allows, their ends included.
HYPERPARAMETERS: dict[str, list[float]] = {
    "lr": [1e-3, 0.03, 0.1, 0.7, 0],
    "beta1": [0.9, 0.5, 0.8, 0],
    "beta2": [0.999, 0.5, 0.95, 0],
    "eps": [1e-8, 1e-5, 0.1, 0],
    "weight_decay": [0.01, 0.3, 0],
    "momentum": [0.9, 0.5, 1, 0],
    "dampening": [0.3, 0.6, 1, 0],
    "grad_scale": [1, 3, 1024, 0.25],
    "lr_factor": [-1, -1, -1, -0.25, 0.3, 2, 0],
    "warmup_steps": [0, 1, 2, 10],
    "total_steps": [11, 12, 100],
    "min_factor": [0.1, 0.4, 1, 0],
    "schedule_decay_steps": [1, 4, 10],
    "schedule_timescale": [1, 10, 10_000],
    "schedule_power": [1, 0.5, 3],
    "schedule_cycles": [1, 2, 3],
    "schedule_gamma": [0.1, 0.5, 2, 0],
    "clip_norm": [1, 0.01, 50],
    "clip_value": [0.5, 0.01, 50],
    "clip_eps": [1e-6, 0.2, 0],
    "clip_warmup_steps": [25, 1, 3],
    "clip_alpha": [0.97, 0.5, 0],
    "clip_z_thresh": [2.5, 0.5, 30],
    "clip_beta": [0.98, 0.5, 0],
    "clip_lambda_rel": [1.05, 0.5, 3],
    "spike_sigmas": [6, 0.5, 30],
    "ema_decay": [0.999, 0.5, 0.9, 1],
    "ema_min_decay": [0, 0, 0.2, 0.5],
    "ema_update_after_step": [0, 0, 1, 2, 9],
    "ema_update_every": [1, 1, 2, 3],
    "ema_gamma": [1, 0.5, 7],
    "ema_power": [2 / 3, 0.3, 2],
    "running_momentum": [0.1, 0.7, 1, 0],
    "seed": [1, 12345, 2**32 - 1, 0],
}
# Where the way in which a subnormal moment is stored changes.
_EDGES_OF_EPS = [EPS_THAT_BOUNDS, *(x**n for x in EPS_THAT_HIDES.values() for n in (1, 2))]
_TOTAL, _DECAY = Role.HYPER.of("total_steps"), Role.HYPER.of("schedule_decay_steps")
_MILESTONES = [_TOTAL, *map(Role.HYPER.of, ("warmup_steps", "ema_update_after_step", MILESTONE))]


def milestones(interfaces: Sequence[Interface]) -> list[int]:
    """Step counts on both sides of each point at which a schedule turns."""
    points = []
    for defaults in (x.defaults for x in interfaces):
        points += [
            x for name, x in defaults.items() if plain_key(name).rstrip(digits) in _MILESTONES
        ]
        if defaults.keys() >= {_TOTAL, _DECAY}:
            points += [defaults[_TOTAL] - defaults[_DECAY] * share for share in (1, 0.25)]
    whole = {int(point) for point in points if point.shape == () and 0 < point < 2**52}
    return sorted({n for point in whole for n in (point // 2, point - 1, point, point + 1)})


class Cases:
    """Draws the test cases. Values depend only on an input's name, so both graphs get the same."""

    def __init__(self, interfaces: Sequence[Interface], seed: int, constants: set[int]) -> None:
        """`constants` are the whole numbers in the graphs, which a counter may be compared with."""
        self._seed = seed
        self._inputs = {name: x for one in interfaces for name, x in one.inputs.items()}
        self._grids = grids.input_grids(interfaces)
        self._tensor_count = max(len(one.tensors) + len(one.running) for one in interfaces)
        self._step_counts = [0, 0, 1, 2, 3, 5, 9, 10, 11, 12, 99, 1000, 10**6, 10**9]
        large = sorted(number for number in constants if number > 12)[-8:]
        self._step_counts += [*milestones(interfaces), *(n + d for n in large for d in (-1, 0, 1))]
        self._case_numbers = np.arange(CASE_COUNT)[:, None, None]
        self._is_ordinary = self._case_numbers < ORDINARY_CASES

        # What a whole case shares, since one large gradient anywhere decides the norm.
        rng = self._generator("")
        self._gradient_scale = self._pick(rng, _GRADIENTS, ordinary=[1, 0.01])
        self._has_nonfinite = self._pick(rng, [0, 0, 0, 1], ordinary=[0]) > 0
        self._has_subnormals = self._pick(rng, [0] * 5 + [1], ordinary=[0]) > 0
        self._has_other_elements = self._pick(rng, [0, 1], ordinary=[0])

    def draw(self, expr: Expr) -> Array:
        """The values of a leaf in every case."""
        leaf: Leaf = expr.payload
        rng = self._generator(str(leaf))
        if role_of(leaf.input) is Role.NAMED:
            # A table's masks agree with each other.
            is_named = self._pick(self._generator(owner_of(leaf.input)), [1, 0])
            return grids.fit_to_grid(np.tile(is_named, (1, 1, 2)), self._grids[leaf.input])
        if contract.is_tensor(leaf.input):
            name = self._value_tensor(leaf.input)
            dtype = expr.dtype if name == leaf.input else self._inputs[name].dtype
            values = self._draw_tensor(name, value_type(dtype), leaf.entry)
            return grids.fit_to_grid(values, self._grids[name])
        if leaf.input == HAS_GRAD:
            return self._pick(rng, [1, 1, 1, 1, 0], ordinary=[1])
        if leaf.input == "replicas":
            return self._pick(rng, range(MOST_REPLICAS + 1), ordinary=[1, 2])
        if role_of(leaf.input) is Role.COUNT:
            return self._pick(rng, self._step_counts)
        default = 0.5 if leaf.default is None else leaf.default
        unknown = [default, default * 0.7, default * 0.3] if default else [0, 0.3, 0.7]
        key = plain_key(owner_of(leaf.input))
        others = self._pick(rng, HYPERPARAMETERS.get(key, unknown))
        if key in ("eps", "epsilon"):
            edges = self._pick(self._generator("edges"), [default, 0, *_EDGES_OF_EPS])
            others = np.where(self._has_subnormals, edges, others)
        return as_stored(
            np.where(self._case_numbers < CASES_WITH_DEFAULTS, default, others), expr.dtype
        )

    def draw_with_masks(self, expr: Expr, unmasked: Container[str]) -> Array:
        """The first cases over and over, with an infinite first element in each parameter.

        The parameters that are named in `unmasked` stay finite.
        """
        values, name = self.draw(expr)[:_MASK_CASES].copy(), expr.payload.input
        if contract.is_tensor(name) and owner_of(name) not in unmasked:
            whole = codecs.whole_of(name, self._inputs) or name
            if role_of(whole) is Role.PARAM:
                values[:, 0, 0] = np.resize([-np.inf, np.inf], _MASK_CASES)
                values = grids.fit_to_grid(values, self._grids[self._value_tensor(name)])
        return np.tile(values, (CASE_COUNT // _MASK_CASES, 1, 1))

    def _value_tensor(self, name: str) -> str:
        """The input whose values `name` is given. All parts of a packed value share one."""
        whole = codecs.whole_of(name, self._inputs)
        if whole and codecs.storage(whole, self._inputs[whole].dtype, self._inputs).codec.is_packed:
            return whole
        return name

    def _draw_tensor(self, name: str, dtype: str, row: str | None = None) -> Array:
        """The values of a tensor, or of one row of a memory buffer, in every case."""
        slot, grid, rng = (
            plain_key(slot_of(name)),
            self._grids[name],
            self._generator(name + (row or "")),
        )
        counts = grids.element_counts(grid)
        shape = (
            CASE_COUNT,
            MOST_REPLICAS if slot == "stat" else counts.shape[1],
            counts.shape[2],
        )
        # Two digits, so that a counterexample can be followed by hand.
        values = rng.integers(10, 200, shape) / 100 * rng.choice([-1, 1], shape)
        is_other = np.arange(counts.size).reshape(counts.shape) > 0

        if slot in ("grad", "stat"):
            values *= (
                np.where(is_other, self._has_other_elements / np.sqrt(counts), 1)
                * self._gradient_scale
            )
            values = as_stored(values * self._pick(rng, [1, 1, 1, 0.01, 0], ordinary=[1]), dtype)
            if slot == "stat":  # replicas that have a mean, though their sum overflows
                huge = as_stored(np.array(0.6 * float(LIMITS[dtype].min)), dtype)
                values = np.where(IS_MASK_CASE & (self._case_numbers % 2 > 0), huge, values)
            is_hit = self._has_nonfinite & (rng.random(shape) < 0.5 / self._tensor_count)
            values = np.where(self._has_subnormals, 0, values)
            return np.where(is_hit, rng.choice([np.nan, np.inf, -np.inf], shape), values)
        if slot in ("param", "running", "ema") or codecs.is_copy(slot):
            values = as_stored(
                values * self._pick(rng, [1, 1, 1, 1e-3, 1e-9, 0, 30, 1e4], ordinary=[1]), dtype
            )
            if source := codecs.whole_of(name, self._inputs):
                rounded = self._draw_tensor(source, value_type(self._inputs[source].dtype))
                # A master that rounds to its parameter, unless that has been edited.
                is_edited = self._pick(rng, [0, 0, 0, 1], ordinary=[0]) > 0
                near = as_stored(rounded * (1 + rng.uniform(-1e-4, 1e-4, shape)), dtype)
                values = np.where(is_edited, values, near)
            if slot not in ("ema", "running"):
                return values
            # An average that is replaced outright must not keep a NaN.
            values = np.where(self._has_nonfinite & (rng.random(shape) < 0.3), np.nan, values)
            large = as_stored(np.array([-1e30, 1e30]), dtype)
            return np.where(IS_MASK_CASE, rng.choice([-np.inf, np.inf, *large], shape), values)

        # Moments from earlier gradients that were smaller, alike, or larger as amsgrad needs.
        values *= np.minimum(self._gradient_scale, 1e3) * self._pick(
            rng, [0, 0.01, 1, 1, 100], [0.1, 1]
        )
        tiny = rng.choice([0.25, 1, 1.25, 2, 2, 4], shape) * float(LIMITS[dtype].smallest_normal)
        if optimizers.is_square(slot):
            return as_stored(np.where(self._has_subnormals, tiny, values**2), dtype)
        return as_stored(np.where(self._has_subnormals, np.copysign(tiny, values), values), dtype)

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def _pick(
        self, rng: np.random.Generator, choices: Sequence[float], ordinary: Sequence[float] = ()
    ) -> Array:
        """One of `choices` for each case. The ordinary cases take one of `ordinary`, if given."""
        picked = [rng.choice(x, self._case_numbers.shape) for x in (ordinary or choices, choices)]
        return np.where(self._is_ordinary, *picked).astype(np.float64)


def value_type(dtype: str) -> str:
    """The type of the values that the cases give to a tensor of this dtype."""
    return "bfloat16" if dtype in dtypes.PACKED else dtype


def as_stored(values: Array, dtype: str) -> Array:
    """The values after rounding to `dtype` and clamping to its range, as float64."""
    if dtype in LIMITS:
        values = np.clip(values, -float(LIMITS[dtype].max), float(LIMITS[dtype].max))
    return values.astype(dtypes.NUMPY[dtype]).astype(np.float64)
