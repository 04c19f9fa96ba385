"""Whether two step graphs mean the same: first look for a difference, then for a proof."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler import codecs
from optgraph.format import contract
from optgraph.format.contract import GIVEN, HAS_GRAD, NEXT, Role, owner_of, role_of
from optgraph.verify import causes
from optgraph.verify.cases import COUNT, MASKED, WITH_DEFAULTS, Cases
from optgraph.verify.comparison import Comparison, Counterexample, shortest
from optgraph.verify.execution import compare_by_running
from optgraph.verify.expressions import Expr, Expressions, Leaf, cone
from optgraph.verify.interface import Interface, differences, owner_and_slot
from optgraph.verify.intervals import Evaluation, Interval, apart
from optgraph.verify.progress import MANY_TENSORS, tell
from optgraph.verify.proof import Prover
from optgraph.verify.symmetry import Patterns
from optgraph.verify.tracing import Trace, Untraceable

PROOF_SECONDS = 15.0
_MOST_REASONS = 6
_MOST_SIMPLIFIED = 64
# A relative difference that shows in the first digits.
_CLEAR = 1e-3
# Causes before their effects.
_SLOT_ORDER = dict.fromkeys(codecs.MASTER.parts, 1) | {"param": 2, "running": 2, "ema": 3}
_SHARED_CAUSES = {
    "lr": "the rate schedule differs",
    "grad_norm": "the gradients' norm differs",
    "applied": "the decision to skip a step differs",
}

_Output: TypeAlias = tuple[str, str | None]


def compare(
    a: Interface, b: Interface, seed: int = 0, seconds: float = PROOF_SECONDS
) -> Comparison:
    """`seconds` limits the search for a proof."""
    b.rename_groups_after(a)
    declared = list(differences(a, b))
    reasons = [reason for _, reason in declared[:_MOST_REASONS]]
    reasons += [f"and {len(declared) - len(reasons)} more"] * (len(declared) > len(reasons))
    try:
        result = _Search(a, b, seed).run(0 if declared else seconds, locate=not declared)
    except Untraceable as place:
        result = Comparison("differs") if declared else compare_by_running(a, b, seed, str(place))
    if declared and result.counterexample is None:
        result = Comparison("differs", result.cases, *owner_and_slot(declared[0][0]))
    return replace(result, reasons=(*reasons, *result.reasons))


class _Search:
    def __init__(self, a: Interface, b: Interface, seed: int) -> None:
        self._table = Expressions()
        self._a, self._b = Trace(a, self._table), Trace(b, self._table)
        self._patterns = Patterns(self._table.sums()) if len(a.tensors) >= MANY_TENSORS else None
        self._cases = Cases([a, b], seed, self._table.whole_constants())
        self._tensors = set(a.tensors)

    def run(self, seconds: float, locate: bool) -> Comparison:
        evaluations = {x: Evaluation(self._cases.draw, x) for x in ("float32", "float64")}
        prover, unproved, cases = Prover(self._table, seconds), [], 0
        proved = set[Hashable]()
        for number, (outputs, precision) in enumerate(self._batches()):
            if not number % 2000:
                tell(len(self._tensors), f"Comparing the outputs: {number:,} done")
            pairs, cases = list(map(self._pair, outputs)), COUNT
            if (pattern := self._pattern(outputs, pairs)) in proved:
                continue
            evaluate = evaluations[precision]
            results = evaluate([expr for pair in pairs for expr in pair])
            firsts = list(map(_first, map(_apart, results[::2], results[1::2])))
            # The output that differs in the most ordinary case.
            if found := [(case, place) for place, case in enumerate(firsts) if case is not None]:
                return self._explain(outputs[min(found)[1]], precision, locate)
            proofs = prover.prove(pairs, evaluate.values)
            unproved += [output for output, holds in zip(outputs, proofs, strict=True) if not holds]
            if pattern and all(proofs):
                proved.add(pattern)
            # The cases above could not have shown a difference in what is unknown to them.
            if unproved and (unknown := self._a.unknown or self._b.unknown):
                raise Untraceable(unknown)
        if not unproved:
            return Comparison("proved", cases)
        why = "the time limit passed" if prover.is_out_of_time else "none was found"
        more = f" and {len(unproved) - 1} more" * (len(unproved) > 1)
        reason = f"no proof for {str(Leaf(*unproved[0]))!r}{more}: {why}"
        return Comparison("agrees", cases, reasons=(reason,))

    def _pair(self, output: _Output) -> tuple[Expr, Expr]:
        return self._a.outputs[output], self._b.outputs[output]

    def _pattern(self, outputs: list[_Output], pairs: list[tuple[Expr, Expr]]) -> Hashable:
        owner, _ = owner_and_slot(*outputs[0])
        if self._patterns is None or owner is None:
            return None
        return self._patterns.of(owner, [expr for pair in pairs for expr in pair])

    def _batches(self) -> Iterator[tuple[list[_Output], str]]:
        """The outputs that are not the very same operations, tensor by tensor."""
        batches: dict[tuple[bool, str], list[_Output]] = {}
        # An output that only one has is among the declared differences.
        for output in filter(self._b.outputs.__contains__, self._a.outputs):
            name = output[0].removeprefix(NEXT)
            is_tensor = contract.is_tensor(name)
            key = (not is_tensor, owner_of(name) if is_tensor else str(Leaf(*output)))
            batches.setdefault(key, []).append(output)
        for _, outputs in sorted(batches.items(), key=lambda batch: batch[0][0]):
            is_wide = all(x.dtype == "float64" for output in outputs for x in self._pair(output))
            changed = [output for output in outputs if len(set(self._pair(output))) > 1]
            changed.sort(key=lambda output: _SLOT_ORDER.get(owner_and_slot(*output)[1], 0))
            if changed:
                yield changed, "float64" if is_wide else "float32"

    def _explain(self, output: _Output, precision: str, locate: bool) -> Comparison:
        tensor, slot = owner_and_slot(*output)
        reasons: list[str] = []
        if tensor in self._tensors and tensor is not None:
            reasons += causes.rule_differences(self._a, self._b, tensor)
        if locate and not reasons:
            for shared in filter(self._b.outputs.__contains__, self._a.outputs):
                if shared[0] in _SHARED_CAUSES and self._is_apart(shared):
                    reasons.append(_SHARED_CAUSES[shared[0]])
            if self._is_apart(output) and not self._is_apart(
                output, {Role.HYPER.of("clip_norm"): 1e300, Role.HYPER.of("clip_value"): 1e38}
            ):
                reasons.append("the clip differs")
            if self._is_apart(output) and not self._is_apart(output, {Role.HYPER.of("eps"): 1e-8}):
                reasons.append("the difference depends on eps, and there is none at 1e-8")
            if slot == "ema":
                reasons.append("the EMA's update or schedule differs")
            reasons += filter(None, [causes.parting(self._a, self._b, *self._pair(output))])
        example = self._example(output, precision, alone=tensor) if tensor is not None else None
        example = example or self._example(output, precision, alone=None)
        return Comparison("differs", COUNT, tensor, slot, tuple(dict.fromkeys(reasons)), example)

    def _is_apart(self, output: _Output, fixed: Mapping[str, float] = {}) -> bool:
        def draw(expr: Expr) -> Array:
            value = fixed.get(expr.payload.input)
            return self._cases.draw(expr) if value is None else np.full((1, 1, 1), value)

        return bool(_apart(*Evaluation(draw, "float32")(self._pair(output))).any())

    def _example(self, output: _Output, precision: str, alone: str | None) -> Counterexample | None:
        """With `alone`, one in which just one element of that tensor has a gradient."""

        def is_silenced(leaf: Leaf) -> bool:
            is_given = role_of(leaf.input) in GIVEN
            return alone is not None and is_given and owner_of(leaf.input) != alone

        def drawn(expr: Expr) -> Array:
            values, leaf = self._cases.draw(expr), expr.payload
            if alone is not None and role_of(leaf.input) in GIVEN:
                return np.where(np.arange(values.shape[-1]) | is_silenced(leaf), 0, values)
            return values

        pair = self._pair(output)
        results = Evaluation(drawn, precision)(pair)
        case = _clearest(results, element=0)
        if case is None and alone is not None:
            return None
        element = 0
        if case is None:
            case, element = _clearest(results, element=-1) or 0, -1

        leaves = [x for x in cone(pair) if x.op == "Leaf" and not is_silenced(x.payload)]
        if alone is not None:
            leaves = [x for x in leaves if x.payload.input != HAS_GRAD or x.payload.entry == alone]
        draw = _simplified(pair, precision, drawn, leaves, case, element)
        results = Evaluation(draw, precision)(pair)

        def at(values: Array, dtype: str, row: int = 0, column: int = element) -> float:
            with np.errstate(all="ignore"):
                return shortest(values[case % len(values), row, column], dtypes.NUMPY[dtype])

        inputs = _listed(leaves, draw, at, set(cone(pair[1:])) - set(cone(pair[:1])))
        rest = "all other gradients are 0" if alone else "'...' is the rest of a tensor"
        a, b = (at(x.middle, expr.dtype) for x, expr in zip(results, pair, strict=True))
        if alone is None:
            for expr in leaves:
                if (
                    role_of(expr.payload.input) is Role.GRAD
                    and (values := draw(expr)).shape[-1] > 1
                ):
                    inputs[f"{expr.payload}..."] = at(values, expr.dtype, column=-1 - element)
        usual = {str(x.payload): _usual(x.payload) for x in leaves}
        plain = (n for n, x in inputs.items() if x == usual.get(n, 0) and f"{n} in B" not in inputs)
        names = tuple(name for name in plain if not name.endswith(" in B"))
        return Counterexample(str(Leaf(*output)), inputs, a, b, rest, names)


def _usual(leaf: Leaf) -> float:
    return float(leaf.input == HAS_GRAD) if leaf.default is None else leaf.default


def _simplified(
    pair: tuple[Expr, Expr],
    precision: str,
    draw: Callable[[Expr], Array],
    leaves: list[Expr],
    case: int,
    element: int,
) -> Callable[[Expr], Array]:
    """One case, with each input at 0 or its default if the difference stays as clear."""
    every = {x: draw(x) for x in cone(pair) if x.op == "Leaf"}
    values = {x: drawn[[case % len(drawn)]] for x, drawn in every.items()}

    def gap(given: Mapping[Expr, Array]) -> float:
        return float(_gaps(Evaluation(given.__getitem__, precision)(pair), element)[case])

    # Both graphs get the same, unless their defaults differ.
    by_name: dict[str, list[Expr]] = {}
    for expr in leaves:
        by_name.setdefault(str(expr.payload), []).append(expr)
    least = min(gap(values) / 2, _CLEAR)
    for same in list(by_name.values())[::-1][:_MOST_SIMPLIFIED] if least else ():
        usual = {x: np.full_like(values[x], _usual(x.payload)) for x in same}
        is_new = any(not np.array_equal(values[x], usual[x]) for x in same)
        if is_new and len(same) == 1 and gap(values | usual) >= least:
            values |= usual
    return values.__getitem__


def _apart(a: Interval, b: Interval) -> Array:
    """Only where an average starts infinite is a NaN told from an infinity."""
    infinite = [np.isinf(x.low) & (x.low == x.high) for x in (a, b)]
    is_spoiled = (np.isnan(a.low) & infinite[1]) | (np.isnan(b.low) & infinite[0])
    result: Array = apart(a, b) | (MASKED & is_spoiled)
    return result


def _listed(
    leaves: list[Expr], draw: Callable[[Expr], Array], at: Callable[..., float], only_b: set[Expr]
) -> dict[str, float | list[float]]:
    inputs: dict[str, float | list[float]] = {}
    counts = {
        x.payload.entry: at(draw(x), x.dtype) for x in leaves if x.payload.input == "replicas"
    }
    for expr in sorted(
        leaves, key=lambda x: (not contract.is_tensor(x.payload.input), x in only_b)
    ):
        name, values = str(expr.payload), draw(expr)
        value: float | list[float] = at(values, expr.dtype)
        if role_of(name) is Role.STAT:
            rows = range(int(counts.get(owner_of(name), 1)))
            value = [at(values, expr.dtype, row) for row in rows]
        if str(inputs.setdefault(name, value)) != str(value):
            inputs[f"{name} in B"] = value
    return inputs


def _gaps(results: list[Interval], element: int) -> Array:
    """For each case, the relative difference, or 0 if rounding may explain it."""
    a, b = results
    is_apart, x, y = (
        np.broadcast_to(z[:, 0, element], COUNT) for z in (_apart(a, b), a.middle, b.middle)
    )
    with np.errstate(all="ignore"):
        gaps: Array = np.nan_to_num(np.abs(x - y) / (np.abs(x) + np.abs(y)), nan=1) * is_apart
    return gaps


def _clearest(results: list[Interval], element: int) -> int | None:
    """An early case in which the difference is easy to see."""
    gaps = _gaps(results, element)
    for tier in (gaps[:WITH_DEFAULTS], gaps):
        if tier.any():
            return int(np.argmax(tier >= min(tier.max() / 2, _CLEAR)))
    return None


def _first(is_apart: Array) -> int | None:
    cases = np.flatnonzero(is_apart.any(axis=(1, 2)))
    return int(cases[0]) if len(cases) else None
