"""Decide whether two step graphs mean the same.

Both graphs are traced to an expression for each output. The outputs of one tensor are evaluated on
seeded cases, in search of a difference, and then given to the prover. Where there is no proof,
further cases go to the graphs' thresholds, and the steps agree only if the cases have then covered
all that the two do differently.

For example, `lr * (m / d)` against `(lr * m) / d` is proved, and a decay before the update against
one after it differs in the first case.
"""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import codecs, contract
from optgraph.format.averages import is_average, plain_key
from optgraph.format.contract import NEXT, Role, owner_of
from optgraph.verify.comparison import Comparison
from optgraph.verify.graphs.interface import Interface, differences, owner_and_slot
from optgraph.verify.progress import MANY_TENSORS, log_progress
from optgraph.verify.running.execution import compare_by_running
from optgraph.verify.search import causes
from optgraph.verify.search.cases import IS_MASK_CASE, Cases, Draw
from optgraph.verify.search.counterexamples import differ, find_example
from optgraph.verify.search.coverage import Coverage
from optgraph.verify.search.thresholds import cases_at_thresholds
from optgraph.verify.symbolic.expressions import Expr, Expressions, Leaf
from optgraph.verify.symbolic.grids import input_grids
from optgraph.verify.symbolic.intervals import CASE_COUNT, Evaluation, Interval, apart
from optgraph.verify.symbolic.proof import Prover
from optgraph.verify.symbolic.symmetry import Patterns
from optgraph.verify.symbolic.tracing import Trace, Untraceable

PROOF_SECONDS = 15.0
_MOST_REASONS = 6
# Each round starts from the last one's cases, and so can pass one more threshold at once.
_MOST_ROUNDS = 4
# The order in which a tensor's outputs are tried, so that a cause is found before its effects.
_SLOT_ORDER = dict.fromkeys(codecs.MASTER.parts, 1) | {"param": 2, "running": 2, "ema": 3}
_SHARED_CAUSES = {
    "lr": "the rate schedule differs",
    "grad_norm": "the gradients' norm differs",
    "applied": "the decision to skip a step differs",
}
_NEEDS_A_MASK = "the difference comes with an infinite weight, such as a mask"

# The name of an output, and its entry if it is a small vector.
_Output: TypeAlias = tuple[str, str | None]


class _Difference(NamedTuple):
    """An output that differs, with the cases and the precision in which it does."""

    output: _Output
    cases: Draw
    precision: str


def compare(
    a: Interface, b: Interface, seed: int = 0, seconds: float = PROOF_SECONDS
) -> Comparison:
    """Compare two graphs. `seconds` limits the search for a proof."""
    b.rename_groups_after(a)
    if declared := list(differences(a, b)):
        result = _report_declared(a, b, seed, declared)
    else:
        try:
            result = _Search(a, b, seed).decide(seconds)
        except Untraceable as place:
            result = _compare_untraced(a, b, seed, str(place))
    return replace(result, labels=(a.label, b.label))


def _report_declared(
    a: Interface, b: Interface, seed: int, declared: Sequence[tuple[str, str]]
) -> Comparison:
    """The verdict on graphs that declare different inputs or defaults.

    They differ whatever they compute, so the cases only supply an example.
    """
    try:
        result = _Search(a, b, seed).illustrate()
    except Untraceable:
        result = None
    result = result or Comparison("differs", 0, *owner_and_slot(declared[0][0]))
    reasons = [reason for _, reason in declared[:_MOST_REASONS]]
    if len(declared) > len(reasons):
        reasons.append(f"and {len(declared) - len(reasons)} more")
    return replace(result, reasons=(*result.reasons, *reasons), names_a_setting=True)


def _compare_untraced(a: Interface, b: Interface, seed: int, obstacle: str) -> Comparison:
    """The verdict where a graph cannot be traced. Only identical graphs are then proved."""
    result = compare_by_running(a, b, seed)
    parts = [(x.model.graph, x.model.functions, x.model.opset_import, x.group_of()) for x in (a, b)]
    orders = [(x.tensors, x.groups, x.running) for x in (a, b)]
    if parts[0] == parts[1] and orders[0] == orders[1]:
        return Comparison("proved", result.cases)
    reason = f"both graphs were only run, on fixed inputs, since the {obstacle} cannot be traced"
    return replace(result, reasons=(reason,))


class _Search:
    """Looks for a difference between two traced graphs, and for a proof that there is none."""

    def __init__(self, a: Interface, b: Interface, seed: int) -> None:
        self._interfaces, self._seed = (a, b), seed
        self._expressions, grids = Expressions(), input_grids([a, b])
        self._a, self._b = Trace(a, self._expressions, grids), Trace(b, self._expressions, grids)
        self._patterns = Patterns(self._expressions.sums())
        self._cases = Cases([a, b], seed, self._expressions.whole_constants())
        self._evaluations = {x: Evaluation(self._cases.draw, x) for x in ("float32", "float64")}
        self._tensors = set(a.tensors)
        self._case_count = 0
        # Sentences on what the cases have not covered.
        self._gaps: list[str] = []
        # The outputs in which only the first graph makes NaN of an infinite weight.
        self._mended: list[_Output] = []
        # The tensors of those outputs. Their weights stay finite from then on, since through a
        # sum over all tensors their NaN would hide the differences of the others.
        self._unmasked: set[str] = set()

    def illustrate(self) -> Comparison | None:
        """The first difference that the cases find, without a search for its cause."""
        for outputs, precision in self._batches():
            if found := self._try_cases(outputs, precision):
                return self._explain(found, locate=False)
        return None

    def decide(self, seconds: float) -> Comparison:
        """The verdict, with at most `seconds` spent on proofs."""
        prover = Prover(self._expressions, seconds)
        unproved: list[_Output] = []
        is_large = len(self._tensors) >= MANY_TENSORS
        # For each pattern of a tensor's expressions, which of its outputs are proved.
        proofs_by_pattern: dict[Hashable, list[bool]] = {}
        mended_patterns: set[Hashable] = set()
        for number, (outputs, precision) in enumerate(self._batches()):
            if number % 2000 == 0:
                log_progress(len(self._tensors), f"Comparing the outputs: {number:,} done")
            pattern = self._pattern(outputs)
            if not (is_large and pattern in proofs_by_pattern):
                if found := self._try_cases(outputs, precision):
                    return self._explain(found, locate=True)
                values = self._evaluations[precision].values
                proofs = prover.prove(list(map(self._pair, outputs)), values)
                left = _without_proofs(outputs, proofs)
                if left and proofs_by_pattern.get(pattern) != proofs:
                    found = self._try_thresholds(left, precision, prover)
                    if found:
                        return self._explain(found, locate=True)
                found, mended = self._try_masks(outputs, precision)
                if found:
                    result = self._explain(found, locate=False)
                    return replace(result, reasons=(*result.reasons, _NEEDS_A_MASK))
                if mended:
                    self._mended += mended
                    mended_patterns.add(pattern)
                proofs_by_pattern[pattern] = proofs
            owner, _ = owner_and_slot(*outputs[0])
            if owner is not None and pattern in mended_patterns:
                self._unmasked.add(owner)
            unproved += _without_proofs(outputs, proofs_by_pattern[pattern])

        if unproved:
            result = self._verdict_without_proof(unproved, prover)
        else:
            result = Comparison("proved", self._case_count)
        if not self._mended:
            return result
        note = (
            f"with an infinite weight, {str(Leaf(*self._mended[0]))!r} is NaN in {self._a.label} "
            f"and not in {self._b.label}; only the reverse counts as a difference"
        )
        return replace(result, reasons=(*result.reasons, note))

    def _verdict_without_proof(self, unproved: list[_Output], prover: Prover) -> Comparison:
        if self._a.is_modelled or self._b.is_modelled:
            run = compare_by_running(*self._interfaces, self._seed)
            if run.verdict == "differs":
                return run
        why = "the time limit passed" if prover.is_out_of_time else "none was found"
        more = f" and {len(unproved) - 1} more" if len(unproved) > 1 else ""
        reason = f"no proof for {str(Leaf(*unproved[0]))!r}{more}: {why}"
        gaps = list(dict.fromkeys(self._gaps))[:_MOST_REASONS]
        return Comparison(
            "undecided" if gaps else "agrees", self._case_count, reasons=(*gaps, reason)
        )

    def _try_cases(self, outputs: list[_Output], precision: str) -> _Difference | None:
        """Look for a difference in the seeded cases."""
        pairs = self._evaluate(self._evaluations[precision], outputs)
        self._case_count = max(self._case_count, CASE_COUNT)
        output = _earliest_output(outputs, [differ(a, b) for a, b in pairs])
        return _Difference(output, self._cases.draw, precision) if output else None

    def _try_masks(
        self, outputs: list[_Output], precision: str
    ) -> tuple[_Difference | None, list[_Output]]:
        """Look for a difference at infinite weights, which no proof covers.

        The second graph may mend a NaN of the first. That excuses this one output in that case,
        and such outputs are returned too.
        """
        cases = functools.partial(self._cases.draw_with_masks, unmasked=self._unmasked)
        pairs = self._evaluate(Evaluation(cases, precision), outputs)
        mended, unexcused = [], []
        for output, (a, b) in zip(outputs, pairs, strict=True):
            # Only in the cases of masks is every difference seen, and all others repeat those.
            differs = differ(a, b) & IS_MASK_CASE
            is_mended = (differs & np.isnan(a.low)).any(axis=(1, 2), keepdims=True)
            if is_mended.any():
                mended.append(output)
            unexcused.append(differs & ~is_mended)
        found = _earliest_output(outputs, unexcused)
        return _Difference(found, cases, precision) if found else None, mended

    def _try_thresholds(
        self, outputs: list[_Output], precision: str, prover: Prover
    ) -> _Difference | None:
        """Look for a difference beside the graphs' thresholds, and note what stays uncovered."""
        coverage = Coverage(list(map(self._pair, outputs)), prover.meaning)
        rng = np.random.default_rng(self._seed)
        evaluation = Evaluation(self._cases.draw, precision)
        self._evaluate(evaluation, outputs)
        coverage.add(evaluation.values)
        for number in range(_MOST_ROUNDS):
            cases = cases_at_thresholds(coverage, evaluation.values, precision, rng)
            if cases is None:
                break
            evaluation = Evaluation(cases, precision)
            pairs = self._evaluate(evaluation, outputs)
            self._case_count = max(self._case_count, CASE_COUNT * (number + 2))
            if output := _earliest_output(outputs, [_finitely_apart(a, b) for a, b in pairs]):
                return _Difference(output, cases, precision)
            coverage.add(evaluation.values)
            if not coverage.untried():
                break
        if unevaluated := coverage.unevaluated():
            self._gaps.append(f"the cases cannot evaluate {self._describe(unevaluated[0])}")
        self._gaps += [f"no case took {self._describe(x)} both ways" for x in coverage.untried()]
        return None

    def _evaluate(
        self, evaluation: Evaluation, outputs: list[_Output]
    ) -> list[tuple[Interval, Interval]]:
        """The values of each output in the first graph and in the second."""
        results = evaluation([expr for output in outputs for expr in self._pair(output)])
        return list(zip(results[::2], results[1::2], strict=True))

    def _describe(self, expr: Expr) -> str:
        """Words for the node that an expression comes from."""
        trace = self._b if expr in self._b.origins else self._a
        return f"the {trace.origins.get(expr, expr.op)} in {trace.label}"

    def _pair(self, output: _Output) -> tuple[Expr, Expr]:
        """An output's expression in the first graph and in the second."""
        return self._a.outputs[output], self._b.outputs[output]

    def _pattern(self, outputs: list[_Output]) -> Hashable:
        """A key that two tensors share if their outputs differ only in the tensor's name."""
        owner, _ = owner_and_slot(*outputs[0])
        if owner is None:
            return outputs[0]
        return self._patterns.of(owner, [expr for output in outputs for expr in self._pair(output)])

    def _common_outputs(self) -> list[_Output]:
        """An output that only one graph has is left out, since it is a declared difference."""
        return [output for output in self._a.outputs if output in self._b.outputs]

    def _batches(self) -> Iterator[tuple[list[_Output], str]]:
        """The outputs that the graphs compute differently, tensor by tensor.

        Each list comes with the precision to evaluate it in. The outputs of no tensor come last.
        """
        batches: dict[tuple[bool, str], list[_Output]] = {}
        for output in self._common_outputs():
            name = output[0].removeprefix(NEXT)
            is_tensor = contract.is_tensor(name)
            key = (not is_tensor, owner_of(name) if is_tensor else str(Leaf(*output)))
            batches.setdefault(key, []).append(output)
        for _, outputs in sorted(batches.items(), key=lambda batch: batch[0][0]):
            is_wide = all(x.dtype == "float64" for output in outputs for x in self._pair(output))
            changed = [output for output in outputs if len(set(self._pair(output))) > 1]
            changed.sort(
                key=lambda output: _SLOT_ORDER.get(plain_key(owner_and_slot(*output)[1]), 0)
            )
            if changed:
                yield changed, "float64" if is_wide else "float32"

    def _explain(self, found: _Difference, locate: bool) -> Comparison:
        """The verdict on a difference, with an example. `locate` also looks for symptoms."""
        output, pair = found.output, self._pair(found.output)
        tensor, slot = owner_and_slot(*output)
        switches: list[str] = []
        if tensor in self._tensors and tensor is not None:
            switches += causes.rule_differences(self._a, self._b, tensor)
        reasons = switches
        if locate and not switches:
            reasons = list(dict.fromkeys(self._symptoms(output)))
        examples = (
            find_example(Leaf(*output), pair, found.cases, found.precision, alone, self._b.label)
            for alone in (tensor, None)
        )
        example = next(filter(None, examples), None)
        result = Comparison("differs", self._case_count, tensor, slot, tuple(reasons), example)
        return replace(result, names_a_setting=bool(switches))

    def _symptoms(self, output: _Output) -> Iterator[str]:
        """Sentences that narrow down why an output differs."""
        for shared in self._common_outputs():
            if shared[0] in _SHARED_CAUSES and self._differs(shared):
                yield _SHARED_CAUSES[shared[0]]
        if self._differs(output):
            unclipped = {Role.HYPER.of("clip_norm"): 1e300, Role.HYPER.of("clip_value"): 1e38}
            if not self._differs(output, unclipped):
                yield "the clip differs"
            if not self._differs(output, {Role.HYPER.of("eps"): 1e-8}):
                yield "the difference depends on eps, and there is none at 1e-8"
        if is_average(owner_and_slot(*output)[1]):
            yield "the EMA's update or schedule differs"
        if place := causes.single_difference(self._a, self._b, *self._pair(output)):
            yield place

    def _differs(self, output: _Output, fixed: Mapping[str, float] = {}) -> bool:
        """Whether an output differs in any case, with the inputs in `fixed` held constant."""

        def draw(expr: Expr) -> Array:
            value = fixed.get(expr.payload.input)
            return self._cases.draw(expr) if value is None else np.full((1, 1, 1), value)

        return bool(differ(*Evaluation(draw, "float32")(self._pair(output))).any())


def _without_proofs(outputs: list[_Output], proofs: list[bool]) -> list[_Output]:
    return [output for output, is_proved in zip(outputs, proofs, strict=True) if not is_proved]


def _finitely_apart(a: Interval, b: Interval) -> Array:
    """Where two results differ and both are finite.

    A search may end where a product overflows in one order of its factors and not in another.
    """
    result: Array = apart(a, b) & np.isfinite(a.low) & np.isfinite(b.low)
    return result


def _earliest_output(outputs: list[_Output], are_apart: list[Array]) -> _Output | None:
    """The output that differs in the most ordinary case."""
    cases = (np.flatnonzero(x.any(axis=(1, 2))) for x in are_apart)
    found = [(int(x[0]), place) for place, x in enumerate(cases) if len(x)]
    return outputs[min(found)[1]] if found else None
