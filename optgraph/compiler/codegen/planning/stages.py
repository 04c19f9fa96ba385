"""Cut a matrix rule's function into stages, with scratch memory between them.

Each stage gets a function of its own. It holds all the element-wise work that leads to the stage's
sums and stores, or that follows its product. So `p - lr * (g @ g.T) @ g` has a stage that stores a
copy of `g`, one for each product, and a last one that writes `p`. Stages that do not depend on each
other share a *phase*.
"""

import collections
import graphlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optgraph.base.errors import OptgraphError
from optgraph.base.linear_algebra import ROUTINES
from optgraph.compiler.codegen.planning import terms
from optgraph.compiler.codegen.planning.conditions import Condition, conditions_of
from optgraph.compiler.codegen.planning.stage_function import Register, StageFunction, factor_layout
from optgraph.compiler.codegen.planning.terms import (
    LEAF,
    PRODUCT,
    TRANSPOSE,
    Term,
    computed_from,
    dependencies,
    untransposed,
)
from optgraph.format.matrices import ELEMENT, ONE, ROWS, Extent
from optgraph.format.plan import (
    BANDS,
    BATCH,
    FOLD,
    LIBRARY_PRODUCT,
    OWN_BANDS,
    Argument,
    Buffer,
    Kernel,
    Operand,
    Pipeline,
    Routine,
    Stage,
)

_FOLDS = (terms.COLUMN_SUMS, terms.TOTAL)


def make_pipeline(
    name: str,
    all_terms: Sequence[Term],
    stores: Sequence[tuple[Term, Term]],
    summands: Sequence[Term],
    register: Register,
) -> Pipeline:
    """The stages of the function `name`, whose terms are `all_terms`.

    `stores` pairs each tensor of the state with its next value. The stage that writes the weight
    also adds up each of `summands`, for the reported sums.
    """
    return _Cutter(name, all_terms, stores, summands, register).pipeline()


def _reads(root: Term) -> list[Term]:
    """All terms in the stage that stores `root`, and the stored ones that it reads."""
    return dependencies(root.inputs, computed_from)


class _Cutter:
    """Groups a function's stored terms into stages, and gives each term a buffer."""

    def __init__(
        self,
        name: str,
        all_terms: Sequence[Term],
        stores: Sequence[tuple[Term, Term]],
        summands: Sequence[Term],
        register: Register,
    ) -> None:
        self._stores, self._register = [(x, new) for x, new in stores if x is not new], register
        self._summands = summands
        self._results = [*(new for _, new in self._stores), *summands]
        self._live = dependencies(self._results, lambda term: term.inputs)
        for term in self._results:
            term.is_stored |= term.op == TRANSPOSE
        self._conditions = conditions_of(self._results, self._live)
        for flag, _ in itertools.chain(*self._conditions.values()):
            flag.is_stored = flag.op != LEAF
        self._fuse_after_products()
        self._stored = [term for term in self._live if term.is_stored]
        if self._stored:
            steps = Condition(self._find_guard(name, all_terms), True)
            for term in self._stored:
                self._conditions[term] = tuple(dict.fromkeys([steps, *self._conditions[term]]))
        self._homes = [term for term in self._stored if not term.within]
        self._buffer_numbers = {term: number for number, term in enumerate(self._homes)}

    def pipeline(self) -> Pipeline:
        sources = {term: self._sources(term) for term in self._stored}
        phase_of: dict[Term, int] = {}
        for term in graphlib.TopologicalSorter(sources).static_order():
            latest = max(map(phase_of.__getitem__, sources[term]), default=-1)
            phase_of[term] = latest if term.op in terms.WITHOUT_STAGE else latest + 1

        stages: dict[object, list[Term]] = {}
        for term in (x for x in self._stored if x.op not in terms.WITHOUT_STAGE):
            inside = _reads(term)
            # Those that walk the same elements at the same time share the walk.
            is_alone = term.op in (*_FOLDS, *ROUTINES) or term.is_flag
            is_alone |= PRODUCT in (x.op for x in _computed([term], inside))
            reads = any(x.is_tensor_leaf for x in inside), any(x.block > 1 for x in inside)
            key = term if is_alone else (phase_of[term], _walked_extent(term), reads)
            stages.setdefault((key, self._conditions[term]), []).append(term)

        phases: list[list[Stage]] = [[] for _ in range(max(phase_of.values(), default=-1) + 2)]
        for roots in stages.values():
            phases[phase_of[roots[0]]].append(self._stage(roots))
        for extent in dict.fromkeys(target.extent for target, _ in self._stores):
            phases[-1].append(self._last_stage([x for x in self._stores if x[0].extent == extent]))

        # The phase of each term that writes or reads a buffer.
        uses = collections.defaultdict[Term, list[int]](list)
        for term in self._stored:
            for x in (term, *sources[term]):
                uses[_home(x)].append(phase_of[term])
        for term in dependencies(self._results, computed_from):
            uses[_home(term)].append(len(phases) - 1)
        alone = (roots[0] for roots in stages.values() if len(roots) == 1)
        overwritable = {term: _overwritable_by(term, uses) for term in alone}
        return Pipeline(self._buffers(uses, overwritable), tuple(map(tuple, phases)))

    def _sources(self, term: Term) -> list[Term]:
        """The stored terms that must be there before this one is."""
        flags = (condition.flag for condition in self._conditions[term])
        return [x for x in (*_reads(term), *flags) if x.is_stored]

    def _fuse_after_products(self) -> None:
        """Store each product as late as possible, so that its stage does the work after it.

        The stage goes on for as long as it needs no tensor of the state and no other product, and
        is needed on the same steps.
        """
        readers = collections.defaultdict(set)
        for term in self._live:
            for operand in term.inputs:
                readers[operand].add(term)
        for term in (x for x in self._live if x.op == PRODUCT):
            while not term.is_stored and len(readers[term]) == 1 and term not in self._results:
                (reader,) = readers[term]
                others = dependencies((x for x in reader.inputs if x is not term), computed_from)
                is_needed_alike = self._conditions[reader] == self._conditions[term]
                if (
                    reader.proto is None
                    or not is_needed_alike
                    or any(
                        x.is_tensor_leaf or (x.op == PRODUCT and not x.is_stored) for x in others
                    )
                ):
                    break
                term = reader
            term.is_stored = True

    def _find_guard(self, name: str, all_terms: Sequence[Term]) -> Term:
        """The flag that says whether the tensor steps. If it is false, no stored term is read."""
        for guard in (x for x in all_terms if x.op == LEAF and x.dtype == "bool"):

            def when_idle(term: Term, guard: Term = guard) -> Sequence[Term]:
                is_decided = term.op == "Where" and term.inputs[0] is guard
                return term.inputs[2:] if is_decided else term.inputs

            if not any(term.is_stored for term in dependencies(self._results, when_idle)):
                return guard
        raise OptgraphError(f"cannot lower {name!r}: it steps a tensor that has no gradient")

    def _buffers(
        self, uses: Mapping[Term, list[int]], overwritable: Mapping[Term, list[Term]]
    ) -> tuple[Buffer, ...]:
        """A buffer for each term that needs one.

        A place is used again after its last reader, or by that reader if it is `overwritable`.
        """
        buffers: dict[Term, Buffer] = {}
        holders: list[Term] = []
        for term in sorted(self._homes, key=lambda x: min(uses[x])):
            wanted = Buffer(_buffer_shape(term), term.stored_type, len(holders))
            for place, holder in enumerate(holders):
                is_free = max(uses[holder]) < min(uses[term])
                is_free |= holder in overwritable.get(term, ())
                if is_free and buffers[holder] == replace(wanted, place=place):
                    buffers[term], holders[place] = buffers[holder], term
                    break
            else:
                buffers[term] = wanted
                holders.append(term)
        return tuple(buffers[term] for term in self._homes)

    def _operand(self, term: Term) -> Operand:
        """Where a stage finds a stored term, or a scalar of its call."""
        if term.operand:
            return term.operand
        home, offset = term.within or (term, 0)
        return Operand("buffer", self._buffer_numbers[home], offset=offset)

    def _stage(self, roots: list[Term]) -> Stage:
        """The stage that computes and stores these terms."""
        first = roots[0]
        if first.op in _FOLDS:
            return self._fold(first)
        if first.op in ROUTINES:
            return self._routine(first)
        if first.op == PRODUCT and first.is_narrow:
            return self._library_product(first)

        function = StageFunction(
            None if first.is_flag else _walked_extent(first), self._operand, roots
        )
        for root in roots:
            value = function.value(root.inputs[0] if root.op in terms.SUMS else root)
            layout = root.op if root.op in terms.SUMS else "whole"
            if root.stored_type != root.dtype:
                value = function.cast(value, root.stored_type)
            argument = Argument("tensor", root.stored_type, layout=layout)
            target = function.input(argument, self._operand(root))
            for flag, wanted in reversed(self._conditions[root]):
                branches = (value, target) if wanted else (target, value)
                value = function.node("Where", function.value(flag), *branches)
            function.store(target, value)
        writes = tuple(self._operand(root).index for root in roots)
        return replace(function.stage(self._register), writes=writes)

    def _fold(self, total: Term) -> Stage:
        """The stage that adds up partial sums. It is short, and so runs on every step."""
        (source,) = total.inputs
        operands = self._operand(source), self._operand(total)
        batch, parts, width = ((x,) for x in (_buffer_shape(source)))
        shape = ((), batch + parts, ()) if total.op == terms.TOTAL else (batch, parts, width)
        kernel = self._register(Kernel(FOLD, FOLD, "", (), ()), ())
        return Stage(kernel, shape, operands, (operands[-1].index,))

    def _routine(self, result: Term) -> Stage:
        """The library stage that makes a routine's results."""
        seconds = [x for x in self._stored if x.op == terms.SECOND_RESULT and result in x.inputs]
        results = [self._operand(x) for x in (result, *seconds)]
        flags, values = zip(*self._conditions[result], strict=True)
        operands = (*map(self._operand, result.inputs), *results, *map(self._operand, flags))
        rows, columns = _walked_extent(result)
        writes, routine = tuple(x.index for x in results), Routine(result.op, result.dtype, values)
        return Stage("", ((BATCH,), (rows,), (columns,)), operands, writes, routine=routine)

    def _library_product(self, product: Term) -> Stage:
        """The stage of a product that the GPU's framework computes.

        It has no guard: an idle tensor's product is computed from old values, and never read.
        """
        left, right = product.inputs
        assert left.extent and product.extent
        layouts = factor_layout(left, "left"), factor_layout(right, "right"), "whole"
        arguments = tuple(Argument("tensor", product.stored_type, layout=x) for x in layouts)
        operands = tuple(self._operand(untransposed(x)) for x in (left, right, product))
        kernel = self._register(Kernel(LIBRARY_PRODUCT, LIBRARY_PRODUCT, "", arguments, (2,)), ())
        shape = (BATCH,), (product.extent[0],), (product.extent[1],)
        return Stage(kernel, shape, operands, (operands[-1].index,), depth=(left.extent[1],))

    def _last_stage(self, stores: list[tuple[Term, Term]]) -> Stage:
        """The stage that writes these tensors of the state, which have one extent."""
        function = StageFunction(_walked_extent(stores[0][0]), self._operand, [])
        for target, value in stores:
            function.store(function.value(target), function.node("Identity", function.value(value)))
        if stores[0][0].extent == ELEMENT:
            function.report([function.value(term) for term in self._summands])
        return function.stage(self._register)


def _computed(roots: Sequence[Term], inside: Sequence[Term]) -> list[Term]:
    """The terms that a stage computes, and does not just read."""
    return [*roots, *(term for term in inside if not term.is_stored)]


def _overwritable_by(term: Term, uses: Mapping[Term, list[int]]) -> list[Term]:
    """The stored terms in whose place a stage that stores only `term` may write it.

    The stage must be their last reader, and read each element just where it then writes.
    """
    inside = _reads(term)
    is_elementwise = term.proto is not None and term.extent is not None and not term.within
    if not is_elementwise or PRODUCT in (x.op for x in _computed([term], inside)):
        return []
    phase = min(uses[term])
    sources = (x for x in inside if x.is_stored and x.extent == term.extent and not x.within)
    return [x for x in sources if [n for n in uses[x] if n >= phase] == [phase]]


def _home(term: Term) -> Term:
    """The term whose buffer holds this one."""
    return term.within[0] if term.within else term


def _walked_extent(root: Term) -> Extent:
    """The extent that the stage of a term loops over. For a sum it is its operand's."""
    extent = (root.inputs[0] if root.op in terms.SUMS else root).extent
    assert extent
    return extent


def _buffer_shape(term: Term) -> tuple[str, str, str]:
    if term.extent is None:
        return ONE, ONE, ONE
    if term.op != terms.BAND_SUMS:
        return BATCH, *term.extent
    # A rank that sums its own rows has bands of its own.
    is_own = _walked_extent(term)[0] == ROWS and any(x.is_tensor_leaf for x in _reads(term))
    return BATCH, OWN_BANDS if is_own else BANDS + _walked_extent(term)[0], term.extent[1]
