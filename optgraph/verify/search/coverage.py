"""What the test cases have shown of two outputs that are not proved equal.

Arithmetic that agrees on thousands of random inputs agrees on all. A *decision*, such as a
comparison or a maximum, can hide a difference behind a threshold that no input crosses. So each
must have gone both ways, in cases where its result reached a finite output. Only a decision that
the other graph makes too, on the same values, is excused.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.verify.symbolic.expressions import COMMUTATIVE, Expr, dependencies
from optgraph.verify.symbolic.grids import JOINED
from optgraph.verify.symbolic.intervals import CASE_COUNT, Interval, apart, is_packing

COMPARISONS = ("Less", "LessOrEqual", "Equal")
EXTREMES, KINKS = ("Max", "Min"), ("Abs", "Sign")
_TESTS = (*COMPARISONS, "IsNaN", "IsInf", "Where")
# The widest bounds, relative to a result, within which a difference would still show.
_WIDEST_PRECISE = 0.05


def is_staircase(expr: Expr) -> bool:
    """Whether an expression rounds to whole numbers, and so jumps at many thresholds."""
    is_whole = expr.op in ("Cast", "Div") and expr.dtype not in dtypes.FLOATS
    truncates = is_whole and expr.args[0].dtype != "bool" and not is_packing(expr)
    return truncates or expr.op in ("Floor", "Ceil", "Round")


class Coverage:
    """Tracks which outcomes of the decisions in some pairs of outputs the cases have had."""

    def __init__(self, pairs: Sequence[tuple[Expr, Expr]], meaning: Callable[[Expr], Expr]) -> None:
        """`meaning` maps two parts to one expression if they are proved equal."""
        self._pairs, self._meaning = pairs, meaning
        self.parts = dependencies(root for pair in pairs for root in pair)
        varying = set[Expr]()
        for expr in self.parts:
            if expr.op == "Leaf" or not varying.isdisjoint(expr.args):
                varying.add(expr)
        # A test of a shape has one outcome, which every case has.
        self.varying = [expr for expr in self.parts if expr in varying]
        self._outcomes = {
            x: set[bool]() for x in self.varying if _is_decision(x) and self._can_turn(x)
        }
        self._never_known = set(self.parts)
        # A digest of all the values that each key of a rounding has had.
        keys = (x for expr in filter(is_packing, self.parts) for x in expr.args if not x.is_tensor)
        self._rounding_keys = dict.fromkeys(keys, 0)
        # For each decision that just one side of a pair has, those that may be its twin.
        self._possible_twins: list[tuple[Expr, list[Expr]]] = []
        for pair in pairs:
            sides = [[x for x in dependencies([root]) if x in self._outcomes] for root in pair]
            for mine, theirs in (sides, sides[::-1]):
                shared = set(map(meaning, theirs))
                own = (x for x in mine if meaning(x) not in shared)
                self._possible_twins += [(x, [y for y in theirs if y.op == x.op]) for x in own]

    def add(self, values: Mapping[Expr, Interval]) -> None:
        """Take note of the parts' values in further cases, in which no output differs."""
        with np.errstate(all="ignore"):
            for expr, matters in self._influence(values):
                if expr in self._outcomes:
                    self._outcomes[expr] |= _outcomes_seen(expr, values, matters)
        for key, digest in self._rounding_keys.items():
            self._rounding_keys[key] = hash(
                (digest, np.resize(values[key].middle, CASE_COUNT).tobytes())
            )
        self._never_known = {x for x in self._never_known if not np.isfinite(values[x].low).any()}
        self._possible_twins = [
            (x, [y for y in others if _have_like_operands(x, y, values)])
            for x, others in self._possible_twins
        ]

    @property
    def unmatched(self) -> list[Expr]:
        """The decisions that only one graph makes."""
        return list(dict.fromkeys(expr for expr, twins in self._possible_twins if not twins))

    @property
    def one_sided(self) -> list[Expr]:
        """The decisions that have not gone both ways yet."""
        return [expr for expr, ways in self._outcomes.items() if len(ways) < 2]

    def untried(self) -> list[Expr]:
        """The decisions behind which a difference may still lie."""
        return [expr for expr in self.unmatched if len(self._outcomes[expr]) < 2]

    def unevaluated(self) -> list[Expr]:
        """The parts of which the cases say nothing, or only what their first row holds."""
        found = [x for x in self.varying if x in self._never_known]
        found += [x for x in self.parts if x.op == "Across" and x.payload.op == JOINED]
        for pair in self._pairs:
            a, b = (self._packings(root) for root in pair)
            found += [(a | b)[key] for key in a.keys() ^ b.keys()]
        return sorted(found, key=lambda expr: expr.number)

    def _can_turn(self, decision: Expr) -> bool:
        """Whether a decision can go both ways over the reals.

        A test for an infinite weight cannot. The cases of masks cover that.
        """
        condition = decision.args[0] if decision.op == "Where" else decision
        return self._meaning(condition).op != "Constant"

    def _packings(self, root: Expr) -> dict[Hashable, Expr]:
        """The steps of packing under `root`, each by a key that describes its other operands.

        The cases see only the value that is packed, so those operands must match between the
        graphs.
        """

        def described(expr: Expr) -> Hashable:
            value, *others = expr.args
            key: list[Hashable] = [expr.op, expr.dtype]
            for operand in others:
                if is_packing(operand) and operand.args[0] is value:
                    key.append(described(operand))
                else:
                    key.append(self._rounding_keys.get(operand) or self._meaning(operand))
            return tuple(key)

        return {described(expr): expr for expr in dependencies([root]) if is_packing(expr)}

    def _influence(self, values: Mapping[Expr, Interval]) -> Iterator[tuple[Expr, Array]]:
        """Each part, and where its value matters to an output that is known closely."""
        masks: dict[Expr, Array] = {}

        def reach(expr: Expr, mask: Array) -> None:
            shape = values[expr].low.shape
            spread = tuple(axis for axis in (1, 2) if shape[axis] != mask.shape[axis])
            masks[expr] = np.logical_or(masks.get(expr, False), mask.any(spread, keepdims=True))

        for pair in self._pairs:
            for root in pair:
                reach(root, _is_precise(values[pair[0]]) & _is_precise(values[pair[1]]))
        for expr in reversed(self.parts):
            mask = masks.pop(expr)
            yield expr, mask
            if expr.op in ("Across", "Total", "Rows"):
                mask = np.asarray(mask.any((1, 2), keepdims=True))
            for arg, is_used in zip(expr.args, _operands_used(expr, values), strict=True):
                reach(arg, mask & is_used)


def _is_decision(expr: Expr) -> bool:
    return expr.op in (*_TESTS, *EXTREMES, *KINKS) or is_staircase(expr)


def _is_precise(x: Interval) -> Array:
    """Where an interval is finite, and narrow enough that a difference would show in it."""
    result: Array = np.isfinite(x.low) & (x.high - x.low <= _WIDEST_PRECISE * np.abs(x.low))
    return result


def _operands_used(expr: Expr, values: Mapping[Expr, Interval]) -> Sequence[Array | bool]:
    """For each operand, where the result depends on it."""
    args = [values[arg] for arg in expr.args]
    if expr.op == "Where":
        return True, args[0].low == 1, args[0].high == 0
    if expr.op in EXTREMES:
        a, b = (x.middle for x in args)
        return (a >= b, b >= a) if expr.op == "Max" else (a <= b, b <= a)
    if expr.op in ("Mul", "And"):
        return args[1].middle != 0, args[0].middle != 0
    if expr.op == "Or":
        return args[1].high == 0, args[0].high == 0
    if expr.op == "Div":
        return True, args[0].middle != 0
    return [True] * len(args)


def _outcomes_seen(expr: Expr, values: Mapping[Expr, Interval], matters: Array) -> set[bool]:
    """The ways that a decision certainly went, in the cases where its result `matters`."""
    first, last = values[expr.args[0]], values[expr.args[-1]]
    if expr.op in _TESTS:
        outcome = first if expr.op == "Where" else values[expr]
        ways = outcome.low == 1, outcome.high == 0
    elif expr.op in EXTREMES:
        ways = first.low >= last.high, first.high <= last.low
    elif expr.op in KINKS:
        ways = first.low >= 0, first.high <= 0
    else:
        steps = np.where(matters, values[expr].middle, np.nan)
        ways = steps > np.fmin.reduce(steps, None), steps < np.fmax.reduce(steps, None)
    return {way for way, taken in zip((True, False), ways, strict=True) if (taken & matters).any()}


def _have_like_operands(x: Expr, y: Expr, values: Mapping[Expr, Interval]) -> bool:
    """Whether no case tells the operands of two decisions apart."""
    orders = (y.args, y.args[::-1]) if y.op in COMMUTATIVE else (y.args,)
    return any(
        all(_are_alike(values[a], values[b]) for a, b in zip(x.args, args, strict=True))
        for args in orders
    )


def _are_alike(a: Interval, b: Interval) -> bool:
    places = {a.low.shape[1], b.low.shape[1]} - {1}
    return len(places) < 2 and not apart(a, b).any()
