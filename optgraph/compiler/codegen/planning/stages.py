"""Cut a matrix rule's function into stages, with scratch memory between them.

Each stage gets a function of its own. It holds all the element-wise work that leads to the stage's
sums and stores, or that follows its product. So `p - lr * (g @ g.T) @ g` has a stage that stores a
copy of `g`, one for each product, and a last one that writes `p`. Stages that do not depend on each
other share a *phase*.
"""

import base64
import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx
from onnx import helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codegen.planning import terms
from optgraph.compiler.codegen.planning.terms import (
    LEAF,
    PRODUCT,
    TRANSPOSE,
    Term,
    computed_from,
    dependencies,
    untransposed,
)
from optgraph.format.matrices import ONE, Extent
from optgraph.format.plan import (
    BANDS,
    BATCH,
    FOLD,
    LIBRARY_PRODUCT,
    OWN_BANDS,
    Argument,
    Buffer,
    Kernel,
    Length,
    Operand,
    Pipeline,
    Stage,
)

# A function that adds a kernel with these operands to the plan, and returns its name there.
Register = Callable[[Kernel, Sequence[Operand]], str]
_FOLDS = (terms.COLUMN_SUMS, terms.TOTAL)


def make_pipeline(
    name: str, all_terms: Sequence[Term], stores: Sequence[tuple[Term, Term]], register: Register
) -> Pipeline:
    """The stages of the function `name`, whose terms are `all_terms`.

    `stores` pairs each tensor of the state with its next value.
    """
    return _Cutter(name, all_terms, stores, register).pipeline()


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
        register: Register,
    ) -> None:
        self._stores, self._register = [(x, new) for x, new in stores if x is not new], register
        self._results = [new for _, new in self._stores]
        self._live = dependencies(self._results, lambda term: term.inputs)
        for term in self._results:
            term.is_stored |= term.op == TRANSPOSE
        self._fuse_after_products()
        self._stored = [term for term in self._live if term.is_stored]
        self._guard = self._find_guard(name, all_terms) if self._stored else None
        self._buffer_numbers = {term: number for number, term in enumerate(self._stored)}

    def pipeline(self) -> Pipeline:
        phase_of: dict[Term, int] = {}
        last_read: dict[Term, int] = {}
        stages: dict[object, list[Term]] = {}
        for term in self._stored:
            inside = _reads(term)
            sources = [x for x in inside if x.is_stored]
            phase = phase_of[term] = 1 + max(map(phase_of.__getitem__, sources), default=-1)
            last_read |= {x: max(phase, last_read.get(x, 0)) for x in sources}
            # Those that walk the same elements at the same time share the walk.
            is_alone = term.op in _FOLDS or PRODUCT in (x.op for x in _computed([term], inside))
            reads = any(x.is_tensor_leaf for x in inside), any(x.block > 1 for x in inside)
            stages.setdefault(
                term if is_alone else (phase, _walked_extent(term), reads), []
            ).append(term)

        phases: list[list[Stage]] = [[] for _ in range(max(phase_of.values(), default=-1) + 2)]
        for roots in stages.values():
            phases[phase_of[roots[0]]].append(self._stage(roots))
        last_read |= dict.fromkeys(dependencies(self._results, computed_from), len(phases) - 1)
        for extent in dict.fromkeys(target.extent for target, _ in self._stores):
            phases[-1].append(self._last_stage([x for x in self._stores if x[0].extent == extent]))
        return Pipeline(self._buffers(phase_of, last_read), tuple(map(tuple, phases)))

    def _fuse_after_products(self) -> None:
        """Store each product as late as possible, so that its stage does the work after it.

        The stage goes on for as long as it needs no tensor of the state and no other product.
        """
        readers = collections.defaultdict(set)
        for term in self._live:
            for operand in term.inputs:
                readers[operand].add(term)
        for term in (x for x in self._live if x.op == PRODUCT):
            while not term.is_stored and len(readers[term]) == 1 and term not in self._results:
                (reader,) = readers[term]
                others = dependencies((x for x in reader.inputs if x is not term), computed_from)
                if reader.proto is None or any(
                    x.is_tensor_leaf or (x.op == PRODUCT and not x.is_stored) for x in others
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

    def _buffers(self, phase_of: dict[Term, int], last_read: dict[Term, int]) -> tuple[Buffer, ...]:
        """A buffer for each stored term. A place is used again once its last reader is done."""
        buffers: dict[Term, Buffer] = {}
        holders: list[Term] = []
        for term in sorted(self._stored, key=phase_of.__getitem__):
            wanted = Buffer(_buffer_shape(term), term.stored_type, len(holders))
            for place, holder in enumerate(holders):
                is_free = last_read[holder] < phase_of[term]
                if is_free and buffers[holder] == replace(wanted, place=place):
                    buffers[term], holders[place] = buffers[holder], term
                    break
            else:
                buffers[term] = wanted
                holders.append(term)
        return tuple(buffers[term] for term in self._stored)

    def _stage(self, roots: list[Term]) -> Stage:
        """The stage that computes and stores these terms."""
        first = roots[0]
        if first.op in _FOLDS:
            (source,) = first.inputs
            operands = tuple(Operand("buffer", self._buffer_numbers[x]) for x in (source, first))
            batch, parts, width = ((x,) for x in (_buffer_shape(source)))
            shape = ((), batch + parts, ()) if first.op == terms.TOTAL else (batch, parts, width)
            kernel = self._register(Kernel(FOLD, FOLD, "", (), ()), ())
            return Stage(kernel, shape, operands, (self._buffer_numbers[first],))

        if first.op == PRODUCT and first.is_narrow:
            return self._library_product(first)

        assert self._guard
        function = _Function(_walked_extent(first), self._buffer_numbers, roots)
        for root in roots:
            value = function.value(root.inputs[0] if root.op in terms.SUMS else root)
            layout = root.op if root.op in terms.SUMS else "whole"
            if root.is_narrow:
                value = function.cast(value, root.stored_type)
            argument = Argument("tensor", root.stored_type, layout=layout)
            target = function.input(argument, Operand("buffer", self._buffer_numbers[root]))
            function.store(
                target, function.node("Where", function.value(self._guard), value, target)
            )
        return replace(
            function.stage(self._register),
            writes=tuple(map(self._buffer_numbers.__getitem__, roots)),
        )

    def _library_product(self, product: Term) -> Stage:
        """The stage of a product that the GPU's framework computes.

        It has no guard: an idle tensor's product is computed from old values, and never read.
        """
        left, right = product.inputs
        assert left.extent and product.extent
        layouts = _factor_layout(left, "left"), _factor_layout(right, "right"), "whole"
        arguments = tuple(Argument("tensor", product.stored_type, layout=x) for x in layouts)
        numbers = [self._buffer_numbers[untransposed(x)] for x in (left, right, product)]
        operands = tuple(Operand("buffer", number) for number in numbers)
        kernel = self._register(Kernel(LIBRARY_PRODUCT, LIBRARY_PRODUCT, "", arguments, (2,)), ())
        shape = (BATCH,), (product.extent[0],), (product.extent[1],)
        return Stage(kernel, shape, operands, (numbers[-1],), depth=(left.extent[1],))

    def _last_stage(self, stores: list[tuple[Term, Term]]) -> Stage:
        """The stage that writes these tensors of the state, which have one extent."""
        function = _Function(_walked_extent(stores[0][0]), self._buffer_numbers, [])
        for target, value in stores:
            function.store(function.value(target), function.node("Identity", function.value(value)))
        return function.stage(self._register)


def _computed(roots: Sequence[Term], inside: Sequence[Term]) -> list[Term]:
    """The terms that a stage computes, and does not just read."""
    return [*roots, *(term for term in inside if not term.is_stored)]


def _factor_layout(factor: Term, side: str) -> str:
    return f"{side} transposed" if factor.op == TRANSPOSE else side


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
    is_own = any(x.is_tensor_leaf for x in _reads(term))
    return BATCH, OWN_BANDS if is_own else BANDS + _walked_extent(term)[0], term.extent[1]


class _Function:
    """A stage's function under construction. Equal work gives equal nodes, and so one kernel."""

    def __init__(self, extent: Extent, numbers: dict[Term, int], roots: Sequence[Term]) -> None:
        self._extent, self._buffer_numbers, self._roots = extent, numbers, roots
        self._inputs: dict[str, tuple[Argument, Operand | None]] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._outputs: dict[str, str] = {}
        self._names: dict[Term, str] = {}
        self._fresh = (f"x{number}" for number in itertools.count())
        self._depth: Length = ()

    def input(self, argument: Argument, operand: Operand | None) -> str:
        name = next(self._fresh)
        self._inputs[name] = argument, operand
        return name

    def node(self, op: str, *inputs: str, like: onnx.NodeProto | None = None) -> str:
        """Add a node, with the operator and attributes of `like` if given. Returns its result."""
        name = next(self._fresh)
        node = helper.make_node(like.op_type if like else op, inputs, [name])
        node.name = like.name if like else name
        if like:
            node.domain = like.domain
            node.attribute.extend(like.attribute)
        self._nodes.append(node)
        return name

    def cast(self, value: str, dtype: str) -> str:
        to = helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[dtype])
        return self.node("Cast", value, like=helper.make_node("Cast", [], [], "Cast", to=to))

    def store(self, target: str, value: str) -> None:
        self._outputs[value] = target

    def value(self, root: Term) -> str:
        """The name of a term's value. The nodes and inputs that it needs are added first."""
        waiting = [root]
        while waiting:
            term = waiting[-1]
            is_read = term.op in (LEAF, PRODUCT, TRANSPOSE) or self._is_earlier(term)
            if missing := [x for x in term.inputs if not is_read and x not in self._names]:
                waiting += reversed(missing)
            elif waiting.pop() not in self._names:
                names = () if is_read else map(self._names.__getitem__, term.inputs)
                self._names[term] = (
                    self._read(term) if is_read else self.node(term.op, *names, like=term.proto)
                )
        return self._names[root]

    def stage(self, register: Register) -> Stage:
        """Finish the function, and register it as a kernel."""
        # A call's row has the addresses of the tensors first.
        inputs = dict(sorted(self._inputs.items(), key=lambda item: item[1][0].role != "tensor"))
        arguments = tuple(argument for argument, _ in inputs.values())
        function = helper.make_function(
            "", "stage", list(inputs), list(self._outputs), self._nodes, []
        )
        is_flat = all(argument.layout == "whole" for argument in arguments)
        kind = "sweep" if is_flat else "rows"
        if self._depth:
            kind = "product"
        if kind != "sweep" and any(argument.block > 1 for argument in arguments):
            raise OptgraphError(
                "`moments: 8bit` cannot hold a state that its rule combines with a value for each "
                "row or column; give that rule's groups `moments: bfloat16`"
            )
        writes = tuple(map(list(inputs).index, self._outputs.values()))
        source = base64.b64encode(function.SerializeToString()).decode()
        kernel = Kernel(kind, kind, "", arguments, writes, source=source)
        operands = tuple(operand for _, operand in inputs.values() if operand)
        shape = (BATCH,), (self._extent[0],), (self._extent[1],)
        return Stage(register(kernel, operands), shape, operands, depth=self._depth)

    def _is_earlier(self, term: Term) -> bool:
        """Whether an earlier stage has stored the term."""
        return term.is_stored and term not in self._roots

    def _read(self, term: Term) -> str:
        """Add the inputs through which the stage gets a term that no node of it computes."""
        if self._is_earlier(term):
            return self._buffer(term, self._layout(term))
        if term.op == LEAF:
            role = "tensor" if term.extent else "scalar"
            return self.input(Argument(role, term.dtype, block=term.block), term.operand)
        if term.op == TRANSPOSE:
            return self._buffer(term.inputs[0], "transposed")
        left, right = term.inputs
        assert left.extent
        self._depth = (left.extent[1],)
        self._buffer(untransposed(left), _factor_layout(left, "left"))
        self._buffer(untransposed(right), _factor_layout(right, "right"))
        layout = "symmetric" if term.polynomial_in else "general"
        return self.input(Argument("product", term.dtype, layout=layout), None)

    def _buffer(self, term: Term, layout: str) -> str:
        argument = Argument("tensor" if term.extent else "scalar", term.stored_type, layout=layout)
        name = self.input(argument, Operand("buffer", self._buffer_numbers[term]))
        return self.cast(name, term.dtype) if term.is_narrow else name

    def _layout(self, term: Term) -> str:
        """How a stored term is indexed from the positions that this stage loops over."""
        if term.extent in (None, self._extent):
            return "whole"
        rows, columns = term.extent
        if rows == ONE and columns == ONE:
            return "by matrix"
        return "by row" if columns == ONE else "by column"
