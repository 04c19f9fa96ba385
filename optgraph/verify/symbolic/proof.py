"""Prove two graphs' expressions equal over the reals, with Z3.

As in checking circuits, it works from the inputs up: parts of B whose values match a part of A are
proved equal to it and merged. Each question is then about the few operators that really differ.
"""

import heapq
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import z3

from optgraph.base import dtypes
from optgraph.format.contract import Role, role_of
from optgraph.verify.symbolic.expressions import Expr, Expressions, dependencies
from optgraph.verify.symbolic.intervals import CASE_COUNT, Interval, apart
from optgraph.verify.symbolic.smt import SPELLED_OUT, Formula

# Z3's own measure of work, which unlike time gives the same verdict on every machine.
_EFFORT = 400_000
# How many operators below the shared parts a question may look.
_DEPTHS = (0, 2, 5, 12)
_MOST_CANDIDATES = 3
_SAMPLE = slice(None, None, CASE_COUNT // 256)
_PARTIAL = ("Div", "Pow", "Sqrt", "Log")
_SUMS = ("Sum", "Total", "Rows")
# Facts about a value. Each takes the name of its flag and then that of the value.
_POSITIVE, _NOT_NEGATIVE = "(and {0} (> {1} 0.0))", "(=> {0} (>= {1} 0.0))"


class Prover:
    """Proves expressions of a graph A equal to those of a graph B, within a limit of time."""

    def __init__(self, table: Expressions, seconds: float) -> None:
        self._table, self._seconds_left = table, seconds
        self._context = z3.Context()
        # Each expression's meaning over the reals, and which meanings A has.
        self._meanings: dict[Expr, Expr] = {}
        self._in_a: set[Expr] = set()
        self._answers: dict[str, bool] = {}
        self._signs: dict[Expr, str] = {}

    @property
    def is_out_of_time(self) -> bool:
        return self._seconds_left <= 0

    def meaning(self, expr: Expr) -> Expr:
        """A part of what `prove` was given, over the reals. Parts proved equal have the same."""
        return self._meanings[expr]

    def prove(
        self, pairs: Sequence[tuple[Expr, Expr]], values: Mapping[Expr, Interval]
    ) -> list[bool]:
        """Whether each pair is proved equal.

        `values` has the values of the pairs' parts in the test cases, which suggest the parts to
        merge.
        """
        for expr in dependencies((a for a, _ in pairs), self._meanings):
            self._in_a.add(self._meanings.setdefault(expr, self._over_reals(expr)))
        parts = [x for x in dependencies((a for a, _ in pairs), _Complement(values)) if x in values]
        samples = None
        for expr in dependencies((b for _, b in pairs), self._meanings):
            if expr in self._meanings:
                continue
            real = self._meanings[expr] = self._over_reals(expr)
            if real not in self._in_a and expr.args and expr in values and not self.is_out_of_time:
                samples = samples or _sampled([values[part] for part in parts])
                alike = ~apart(samples, _sampled([values[expr]])).any(axis=1)
                fitting = (self._meanings[parts[index]] for index in np.flatnonzero(alike))
                candidates = [x for x in dict.fromkeys(fitting) if x.dtype == real.dtype]
                candidates.sort(
                    key=lambda x: (x.op != real.op, x.payload != real.payload, -x.number)
                )
                proved = (x for x in candidates[:_MOST_CANDIDATES] if self._equal(x, real))
                self._meanings[expr] = next(proved, real)
        return [self._equal(self._meanings[a], self._meanings[b]) for a, b in pairs]

    def _over_reals(self, expr: Expr) -> Expr:
        """An expression without the roundings to float32 and float64.

        A rounding to 16 bits stays, as an unknown function.
        """
        if expr in self._meanings:
            return self._meanings[expr]
        op, args, make = expr.op, [self._meanings[arg] for arg in expr.args], self._table.make
        dtype = "bool" if expr.dtype == "bool" else "real"
        constant = args[-1].payload if args and args[-1].op == "Constant" else None
        if op == "Constant":
            return self._table.constant(float(expr.payload) + 0.0, dtype)
        if op == "Less" and constant == math.inf and _is_real(args[0]):
            return self._table.constant(1.0, "bool")
        if op == "Cast" and args[0].dtype == "bool":
            return make("Indicator", args, dtype)
        if op == "Cast":
            rounds = dtypes.is_narrow(expr.dtype) or expr.dtype not in dtypes.FLOATS
            return make("Cast", args, dtype, expr.dtype) if rounds else args[0]
        if op in ("Div", "Pow") and expr.dtype not in dtypes.FLOATS:
            return make(f"Whole{op}", args, dtype)
        if op == "Pow" and constant == 2:
            return make("Mul", [args[0], args[0]], dtype)
        if op == "Pow" and constant == 0.5:
            return make("Sqrt", [args[0]], dtype)
        return make(op, args, dtype, expr.payload)

    def _equal(self, a: Expr, b: Expr) -> bool:
        """Whether Z3 shows that two expressions are defined, and equal, for the same inputs."""
        if a is b:
            return True
        if a.op not in SPELLED_OUT and a.args and (a.op, a.payload) == (b.op, b.payload):
            return all(map(self._equal, a.args, b.args))
        for opened in _sets_to_open(a, b):
            if self.is_out_of_time:
                break
            start = time.monotonic()
            formula = Formula([a, b], opened)
            self._assume_signs(formula, formula.unknowns)
            x, y = formula.value[a], formula.value[b]
            p, q = formula.defined[a], formula.defined[b]
            holds = self._holds(formula, f"(and (= {p} {q}) (=> {p} (= {x} {y})))")
            self._seconds_left -= time.monotonic() - start
            if holds:
                return True
        return False

    def _assume_signs(self, formula: Formula, parts: Iterable[Expr]) -> None:
        for expr in parts:
            formula.assume(self._sign(expr).format(formula.defined[expr], formula.value[expr]))

    def _sign(self, expr: Expr) -> str:
        """What is known of a shared part's sign: `_POSITIVE`, `_NOT_NEGATIVE` or just "true"."""
        if expr.op in _SUMS:
            return _NOT_NEGATIVE if "true" not in map(self._sign, expr.args) else "true"
        if expr not in self._signs:
            formula = Formula([expr], _open_deeper(set(), {expr}, 4))
            self._assume_signs(formula, (x for x in formula.unknowns if x.op in _SUMS))
            forms = [] if expr.dtype == "bool" else [_POSITIVE, _NOT_NEGATIVE]
            names = formula.defined[expr], formula.value[expr]
            known = (form for form in forms if self._holds(formula, form.format(*names)))
            self._signs[expr] = next(known, "true")
        return self._signs[expr]

    def _holds(self, formula: Formula, claim: str) -> bool:
        """Whether Z3 finds that the claim cannot be false. Answers are kept by their text."""
        text = "\n".join([*formula.lines, f"(assert (not {claim}))"])
        if text not in self._answers:
            solver = z3.Tactic("qfnra-nlsat", self._context).solver()
            milliseconds = max(1, min(int(1000 * self._seconds_left), 2**31))
            solver.set(rlimit=_EFFORT, timeout=milliseconds, ctrl_c=False)
            solver.from_string(text)
            self._answers[text] = solver.check() == z3.unsat
        return self._answers[text]


def _is_real(expr: Expr) -> bool:
    """Whether a tensor is sure to be finite over the reals.

    A test of a gradient or of a scalar stays an unknown, so that no proof passes over a skip.
    """
    return expr.is_tensor and not any(
        x.op in _PARTIAL
        or (x.op == "Leaf" and role_of(x.payload.input) is Role.GRAD)
        or (x.op == "Constant" and not math.isfinite(x.payload))
        for x in dependencies([expr])
    )


class _Complement:
    """Contains all that a mapping lacks."""

    def __init__(self, inside: Mapping[Expr, object]) -> None:
        self._inside = inside

    def __contains__(self, expr: object) -> bool:
        return expr not in self._inside


def _sampled(intervals: list[Interval]) -> Interval:
    """The first element of each interval in some of the cases, with a row for each interval."""

    def sample(end: np.ndarray) -> np.ndarray:
        return np.broadcast_to(end[:, 0, 0], CASE_COUNT)[_SAMPLE]

    return Interval(*(np.stack(list(map(sample, ends))) for ends in zip(*intervals, strict=True)))


def _sets_to_open(a: Expr, b: Expr) -> Iterator[set[Expr]]:
    """Ever larger sets of operators to spell out, from those that only one side has."""
    # Bit 0 is set for what `a` is computed from, and bit 1 for what `b` is.
    sides = {a: 1, b: 2}
    waiting = sorted((-expr.number, expr) for expr in sides)
    own, shared = set(), set()
    while waiting:
        _, expr = heapq.heappop(waiting)
        if sides[expr] == 3 or expr.op not in SPELLED_OUT:
            shared.add(expr)
            continue
        own.add(expr)
        for arg in expr.args:
            if arg not in sides:
                heapq.heappush(waiting, (-arg.number, arg))
            sides[arg] = sides.get(arg, 0) | sides[expr]
    for depth in _DEPTHS:
        yield _open_deeper(own, shared, depth)


def _open_deeper(opened: set[Expr], edge: set[Expr], depth: int) -> set[Expr]:
    """`opened`, with the operators that lie up to `depth` levels down from `edge`."""
    for _ in range(depth):
        edge = {expr for expr in edge if expr.op in SPELLED_OUT and len(expr.args) <= 8}
        opened = opened | edge
        edge = {arg for expr in edge for arg in expr.args}
    return opened
