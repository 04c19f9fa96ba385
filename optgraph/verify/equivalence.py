"""Whether two step graphs mean the same: look for a difference, then for a proof.

Where there is no proof, further cases go to the graphs' thresholds. The steps agree only if the
cases have then covered all that the two do differently.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler import codecs
from optgraph.format import contract
from optgraph.format.contract import NEXT, Role, owner_of
from optgraph.verify.comparison import Comparison
from optgraph.verify.graphs.interface import Interface, differences, owner_and_slot
from optgraph.verify.progress import MANY_TENSORS, tell
from optgraph.verify.running.execution import compare_by_running
from optgraph.verify.search import causes
from optgraph.verify.search.cases import COUNT, MASKED, Cases, Draw
from optgraph.verify.search.counterexamples import differ, find_example
from optgraph.verify.search.coverage import Coverage
from optgraph.verify.search.thresholds import cases_at_thresholds
from optgraph.verify.symbolic.expressions import Expr, Expressions, Leaf
from optgraph.verify.symbolic.grids import input_grids
from optgraph.verify.symbolic.intervals import Evaluation, Interval, apart
from optgraph.verify.symbolic.proof import Prover
from optgraph.verify.symbolic.symmetry import Patterns
from optgraph.verify.symbolic.tracing import Trace, Untraceable

PROOF_SECONDS = 15.0
_MOST_REASONS = 6
# Each round starts from the last one's cases, and so can pass one more threshold at once.
_MOST_ROUNDS = 4
# Causes before their effects.
_SLOT_ORDER = dict.fromkeys(codecs.MASTER.parts, 1) | {"param": 2, "running": 2, "ema": 3}
_SHARED_CAUSES = {
    "lr": "the rate schedule differs",
    "grad_norm": "the gradients' norm differs",
    "applied": "the decision to skip a step differs",
}
_NEEDS_A_MASK = "the difference comes with an infinite weight, such as a mask"

_Output: TypeAlias = tuple[str, str | None]


class _Difference(NamedTuple):
    output: _Output
    cases: Draw
    precision: str


def compare(
    a: Interface, b: Interface, seed: int = 0, seconds: float = PROOF_SECONDS
) -> Comparison:
    """`seconds` limits the search for a proof."""
    b.rename_groups_after(a)
    if declared := list(differences(a, b)):
        result = _with_settings(a, b, seed, declared)
    else:
        try:
            result = _Search(a, b, seed).decide(seconds)
        except Untraceable as place:
            result = _only_run(a, b, seed, str(place))
    return replace(result, labels=(a.label, b.label))


def _with_settings(
    a: Interface, b: Interface, seed: int, declared: Sequence[tuple[str, str]]
) -> Comparison:
    """These graphs differ whatever they compute, so the cases only give an example."""
    try:
        result = _Search(a, b, seed).illustrate()
    except Untraceable:
        result = None
    result = result or Comparison("differs", 0, *owner_and_slot(declared[0][0]))
    reasons = [reason for _, reason in declared[:_MOST_REASONS]]
    reasons += [f"and {len(declared) - len(reasons)} more"] * (len(declared) > len(reasons))
    return replace(result, reasons=(*result.reasons, *reasons), names_a_setting=True)


def _only_run(a: Interface, b: Interface, seed: int, obstacle: str) -> Comparison:
    result = compare_by_running(a, b, seed)
    parts = [(x.model.graph, x.model.functions, x.model.opset_import, x.group_of()) for x in (a, b)]
    orders = [(x.tensors, x.groups, x.running) for x in (a, b)]
    if parts[0] == parts[1] and orders[0] == orders[1]:
        return Comparison("proved", result.cases)
    reason = f"both graphs were only run, on fixed inputs, since the {obstacle} cannot be traced"
    return replace(result, reasons=(reason,))


class _Search:
    def __init__(self, a: Interface, b: Interface, seed: int) -> None:
        self._interfaces, self._seed = (a, b), seed
        self._table, grids = Expressions(), input_grids([a, b])
        self._a, self._b = Trace(a, self._table, grids), Trace(b, self._table, grids)
        self._patterns = Patterns(self._table.sums())
        self._cases = Cases([a, b], seed, self._table.whole_constants())
        self._evaluations = {x: Evaluation(self._cases.draw, x) for x in ("float32", "float64")}
        self._tensors = set(a.tensors)
        self._count = 0
        self._gaps: list[str] = []
        # The outputs and the cases in which only the first graph makes NaN of a mask.
        self._mended: list[_Output] = []
        self._is_mended = np.zeros(COUNT, bool)

    def illustrate(self) -> Comparison | None:
        for outputs, precision in self._batches():
            if found := self._try_cases(outputs, precision):
                return self._explain(found, locate=False)
        return None

    def decide(self, seconds: float) -> Comparison:
        prover, unproved = Prover(self._table, seconds), list[_Output]()
        is_large = len(self._tensors) >= MANY_TENSORS
        # Which outputs of a tensor with this pattern are proved.
        settled: dict[Hashable, list[bool]] = {}
        for number, (outputs, precision) in enumerate(self._batches()):
            if not number % 2000:
                tell(len(self._tensors), f"Comparing the outputs: {number:,} done")
            pattern = self._pattern(outputs)
            if not (is_large and pattern in settled):
                if found := self._try_cases(outputs, precision):
                    return self._explain(found, locate=True)
                values = self._evaluations[precision].values
                proofs = prover.prove(list(map(self._pair, outputs)), values)
                left = [output for output, holds in zip(outputs, proofs, strict=True) if not holds]
                is_new = left and settled.get(pattern) != proofs
                if is_new and (found := self._try_thresholds(left, precision, prover)):
                    return self._explain(found, locate=True)
                if found := self._try_masks(outputs, precision):
                    result = self._explain(found, locate=False)
                    return replace(result, reasons=(*result.reasons, _NEEDS_A_MASK))
                settled[pattern] = proofs
            unproved += [x for x, holds in zip(outputs, settled[pattern], strict=True) if not holds]
        result = Comparison("proved", self._count)
        result = self._without_proof(unproved, prover) if unproved else result
        mended = (
            f"with an infinite weight, {str(Leaf(*output))!r} is NaN in {self._a.label} and not in "
            f"{self._b.label}; only the reverse counts as a difference"
            for output in self._mended[:1]
        )
        return replace(result, reasons=(*result.reasons, *mended))

    def _without_proof(self, unproved: list[_Output], prover: Prover) -> Comparison:
        if self._a.is_modelled or self._b.is_modelled:
            run = compare_by_running(*self._interfaces, self._seed)
            if run.verdict == "differs":
                return run
        why = "the time limit passed" if prover.is_out_of_time else "none was found"
        more = f" and {len(unproved) - 1} more" * (len(unproved) > 1)
        reason = f"no proof for {str(Leaf(*unproved[0]))!r}{more}: {why}"
        gaps = list(dict.fromkeys(self._gaps))[:_MOST_REASONS]
        return Comparison("undecided" if gaps else "agrees", self._count, reasons=(*gaps, reason))

    def _try_cases(self, outputs: list[_Output], precision: str) -> _Difference | None:
        results = self._evaluations[precision]([x for y in outputs for x in self._pair(y)])
        self._count = max(self._count, COUNT)
        output = _earliest(outputs, list(map(differ, results[::2], results[1::2])))
        return _Difference(output, self._cases.draw, precision) if output else None

    def _try_masks(self, outputs: list[_Output], precision: str) -> _Difference | None:
        """No proof covers infinite weights. The second graph may mend a NaN of the first."""
        cases = self._cases.draw_with_masks
        results = Evaluation(cases, precision)([x for y in outputs for x in self._pair(y)])
        are_apart = list(map(differ, results[::2], results[1::2]))
        for output, a, is_apart in zip(outputs, results[::2], are_apart, strict=True):
            if (is_mended := (is_apart & np.isnan(a.low)).any(axis=(1, 2))).any():
                self._mended.append(output)
                self._is_mended |= is_mended
        # Only in `MASKED` is every difference seen, and all other cases repeat those.
        counts = MASKED & ~self._is_mended[:, None, None]
        found = _earliest(outputs, [is_apart & counts for is_apart in are_apart])
        return _Difference(found, cases, precision) if found else None

    def _try_thresholds(
        self, outputs: list[_Output], precision: str, prover: Prover
    ) -> _Difference | None:
        """Notes what the cases leave uncovered in the end."""
        roots = [root for output in outputs for root in self._pair(output)]
        coverage = Coverage(list(map(self._pair, outputs)), prover.meaning)
        evaluate, rng = Evaluation(self._cases.draw, precision), np.random.default_rng(self._seed)
        evaluate(roots)
        coverage.add(evaluate.values)
        for number in range(_MOST_ROUNDS):
            if (cases := cases_at_thresholds(coverage, evaluate.values, precision, rng)) is None:
                break
            evaluate = Evaluation(cases, precision)
            results = evaluate(roots)
            self._count = max(self._count, COUNT * (number + 2))
            if output := _earliest(
                outputs, list(map(_finitely_apart, results[::2], results[1::2]))
            ):
                return _Difference(output, cases, precision)
            coverage.add(evaluate.values)
            if not coverage.untried():
                break
        self._gaps += [
            f"the cases cannot evaluate {self._place(x)}" for x in coverage.unevaluated()[:1]
        ]
        self._gaps += [f"no case took {self._place(x)} both ways" for x in coverage.untried()]
        return None

    def _place(self, expr: Expr) -> str:
        trace = self._b if expr in self._b.origins else self._a
        return f"the {trace.origins.get(expr, expr.op)} in {trace.label}"

    def _pair(self, output: _Output) -> tuple[Expr, Expr]:
        return self._a.outputs[output], self._b.outputs[output]

    def _pattern(self, outputs: list[_Output]) -> Hashable:
        owner, _ = owner_and_slot(*outputs[0])
        if owner is None:
            return outputs[0]
        return self._patterns.of(owner, [expr for output in outputs for expr in self._pair(output)])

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

    def _explain(self, found: _Difference, locate: bool) -> Comparison:
        output, pair = found.output, self._pair(found.output)
        tensor, slot = owner_and_slot(*output)
        switches: list[str] = []
        if tensor in self._tensors and tensor is not None:
            switches += causes.rule_differences(self._a, self._b, tensor)
        reasons = switches or (list(dict.fromkeys(self._symptoms(output))) if locate else [])
        examples = (
            find_example(Leaf(*output), pair, found.cases, found.precision, alone, self._b.label)
            for alone in (tensor, None)
        )
        example = next(filter(None, examples), None)
        result = Comparison("differs", self._count, tensor, slot, tuple(reasons), example)
        return replace(result, names_a_setting=bool(switches))

    def _symptoms(self, output: _Output) -> Iterator[str]:
        for shared in filter(self._b.outputs.__contains__, self._a.outputs):
            if shared[0] in _SHARED_CAUSES and self._is_apart(shared):
                yield _SHARED_CAUSES[shared[0]]
        if self._is_apart(output):
            unclipped = {Role.HYPER.of("clip_norm"): 1e300, Role.HYPER.of("clip_value"): 1e38}
            if not self._is_apart(output, unclipped):
                yield "the clip differs"
            if not self._is_apart(output, {Role.HYPER.of("eps"): 1e-8}):
                yield "the difference depends on eps, and there is none at 1e-8"
        if owner_and_slot(*output)[1] == "ema":
            yield "the EMA's update or schedule differs"
        yield from filter(None, [causes.parting(self._a, self._b, *self._pair(output))])

    def _is_apart(self, output: _Output, fixed: Mapping[str, float] = {}) -> bool:
        def draw(expr: Expr) -> Array:
            value = fixed.get(expr.payload.input)
            return self._cases.draw(expr) if value is None else np.full((1, 1, 1), value)

        return bool(differ(*Evaluation(draw, "float32")(self._pair(output))).any())


def _finitely_apart(a: Interval, b: Interval) -> Array:
    """A search may end where a product overflows in one order of its factors and not in another."""
    result: Array = apart(a, b) & np.isfinite(a.low) & np.isfinite(b.low)
    return result


def _earliest(outputs: list[_Output], are_apart: list[Array]) -> _Output | None:
    """The output that differs in the most ordinary case."""
    cases = (np.flatnonzero(x.any(axis=(1, 2))) for x in are_apart)
    found = [(int(x[0]), place) for place, x in enumerate(cases) if len(x)]
    return outputs[min(found)[1]] if found else None
