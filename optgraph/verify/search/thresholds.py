"""Further test cases, on both sides of the thresholds in two graphs.

Each starts from an earlier case, picks a decision and one input that it depends on, and scales that
input until the decision turns. Bisection then finds the turning point. For `t > 5000` this gives
the steps 5000 and 5001, and for `norm(m) / rows < 1e-6` a moment that is just that small.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.verify.search.cases import ORDINARY_CASES, Draw, as_stored, value_type
from optgraph.verify.search.coverage import COMPARISONS, EXTREMES, KINKS, Coverage, is_staircase
from optgraph.verify.symbolic.expressions import Expr
from optgraph.verify.symbolic.intervals import CASE_COUNT, Evaluation, Interval
from optgraph.verify.symbolic.smt import RELATED, allowed_range

# Each search gives four cases: the two beside the turning point, and two further out.
_SEARCHES = CASE_COUNT // 4
# The powers of two by which an input is scaled, in search of the other side.
_OCTAVES = [sign * n for n in (1, 3, 6, 12, 20, 30, 45, 64, 100) for sign in (1, -1)]
_BISECTIONS = 40
# The global norm depends on every gradient, and the nearest inputs are enough to move it.
_MOST_INPUTS = 24
# These have no jump, but can be as steep as one.
_STEEP = ("Tanh", "Sigmoid", "Exp")
_LARGEST_COUNT = 2**52


def cases_at_thresholds(
    coverage: Coverage, values: Mapping[Expr, Interval], precision: str, rng: np.random.Generator
) -> Draw | None:
    """New cases on both sides of the graphs' thresholds, or None if there is none to look for.

    `values` holds the expressions' values in the earlier cases, from which the searches start.
    """
    steep = [expr for expr in coverage.varying if expr.op in _STEEP]
    by_priority = (coverage.unmatched, coverage.untried(), [*coverage.one_sided, *steep])
    pools = [pool for pool in map(_targets, by_priority) if pool]
    if not pools:
        return None
    # The pools take turns, so that the few decisions in which the graphs differ get many cases.
    turns = itertools.islice(itertools.cycle(pools), _SEARCHES)
    chosen = [pool[rng.integers(len(pool))] for pool in turns]
    starts = rng.integers(rng.choice([ORDINARY_CASES, CASE_COUNT], _SEARCHES))
    search = _Bisections(coverage.parts, values, precision, chosen, starts)
    with np.errstate(all="ignore"):
        near, far = search.turning_points()
        beyond = np.sign(far - near) * 10 ** rng.uniform(-4.5, 0.7, _SEARCHES)
    return search.cases([near, far, near - beyond, far + beyond])


def _targets(decisions: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """Each threshold that these decisions rest on, with each input that may move it."""
    found, waiting = {}, list(decisions)
    while waiting:
        expr = waiting.pop()
        if expr.op == "Where" and expr.dtype != "bool":
            waiting.append(expr.args[0])
        elif any(arg.dtype == "bool" for arg in expr.args):
            waiting += expr.args
        elif expr.op in (*COMPARISONS, *EXTREMES, *KINKS, *_STEEP) or is_staircase(expr):
            found[expr] = list(itertools.islice(_nearest_inputs(expr), _MOST_INPUTS))
    return [(expr, leaf) for expr, leaves in found.items() for leaf in leaves]


def _nearest_inputs(root: Expr) -> Iterator[Expr]:
    """The leaves under `root` that a search may move, nearest first."""
    seen, waiting = {root}, deque([root])
    while waiting:
        expr = waiting.popleft()
        if expr.op == "Leaf" and _can_vary_alone(expr):
            yield expr
        new = [arg for arg in dict.fromkeys(expr.args) if arg not in seen]
        waiting.extend(new)
        seen.update(new)


def _can_vary_alone(leaf: Expr) -> bool:
    """Whether an input can change while the others stay, and the step's inputs remain valid."""
    name = leaf.payload.input
    if role_of(name) is Role.HYPER:
        bound = {key for low, _, high in RELATED for key in (low, high)}
        return owner_of(name) not in bound and not owner_of(name).startswith("schedule_")
    return role_of(name) is not None


def _rows_of_each(exprs: Sequence[Expr]) -> dict[Expr, Array]:
    """For each distinct expression, a mask of the positions at which it stands."""
    return {expr: np.array([other is expr for other in exprs]) for expr in dict.fromkeys(exprs)}


class _Bisections:
    """Many searches for a turning point, run together as the rows of one array."""

    def __init__(
        self,
        parts: Sequence[Expr],
        values: Mapping[Expr, Interval],
        precision: str,
        chosen: Sequence[tuple[Expr, Expr]],
        starts: Array,
    ) -> None:
        """Search number n moves the input of `chosen[n]`, from the case `starts[n]`."""
        self._precision = precision
        thresholds, inputs = zip(*chosen, strict=True)
        self._thresholds = _rows_of_each(thresholds)
        self._inputs = _rows_of_each(inputs)

        def at_starts(x: Array) -> Array:
            return x.take(starts % len(x), axis=0)

        self._start_values = {x: at_starts(values[x].low) for x in parts if x.op == "Leaf"}
        moving = set(self._inputs)
        moving.update(expr for expr in parts if not moving.isdisjoint(expr.args))
        # What no search moves is not computed again.
        still = {arg for expr in moving for arg in expr.args if arg.args} - moving
        self._unaffected = {x: Interval(*map(at_starts, values[x])) for x in still}

    def turning_points(self) -> tuple[Array, Array]:
        """For each search, the exponents of the scales just before and after its decision turns.

        Both are 0 where no turn was found.
        """
        near, far = np.zeros(_SEARCHES), np.zeros(_SEARCHES)
        start = self._sides(near)
        for octave in _OCTAVES:
            has_turned = np.abs(self._sides(np.full(_SEARCHES, octave)) - start) > 0
            far = np.where((far == 0) & has_turned, octave, far)
        if not far.any():
            return near, far
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            has_turned = self._sides(middle) != start
            near, far = np.where(has_turned, near, middle), np.where(has_turned, middle, far)
        return near, far

    def cases(self, octaves: Sequence[Array]) -> Draw:
        """Cases in which each search's input is scaled by two to each of these powers in turn."""

        @functools.cache
        def draw(leaf: Expr) -> Array:
            return np.concatenate([self._scaled(leaf, x) for x in octaves])

        return draw

    def _sides(self, octaves: Array) -> Array:
        """For each search, the side of its threshold that the first element is on."""
        evaluate = Evaluation(lambda leaf: self._scaled(leaf, octaves), self._precision)
        evaluate.values = self._unaffected
        evaluate([arg for expr in self._thresholds for arg in expr.args])
        sides = np.zeros(_SEARCHES)
        for expr, is_its_turn in self._thresholds.items():
            x, *others = (evaluate.values[arg].middle[:, 0, 0] for arg in expr.args)
            if is_staircase(expr):
                margin = np.abs(x) - (np.abs(others[0]) if others else 1)
            else:
                margin = x - (others[0] if others else 0)
            sides = np.where(is_its_turn, np.sign(margin), sides)
        return sides

    def _scaled(self, leaf: Expr, octaves: Array) -> Array:
        """A leaf's values, scaled within its valid range in the searches that move it."""
        given = self._start_values[leaf]
        if leaf not in self._inputs:
            return given
        moved = np.where(given == 0, 1, given) * np.exp2(octaves)[:, None, None]
        allowed = None if contract.is_tensor(leaf.payload.input) else allowed_range(leaf.payload)
        if allowed:
            low = np.nextafter(allowed.low, np.inf) if allowed.open_low else allowed.low
            high = np.nextafter(allowed.high, -np.inf) if allowed.open_high else allowed.high
            moved = np.clip(moved, low, high)
        if leaf.dtype == "int64" or (allowed and allowed.whole):
            moved = np.minimum(np.rint(moved), _LARGEST_COUNT)
        moved = as_stored(moved, value_type(leaf.dtype))
        return np.where(self._inputs[leaf][:, None, None], moved, given)
