"""Read a matrix rule's function as terms, and decide which of them must be stored.

A term is a value with an *extent*, such as [rows, columns] or [rows, 1]. Element-wise terms are
recomputed wherever they are needed. A term is stored in scratch memory only where its reader goes
through it in another order or extent. In `x / norm(x, axis=-1)`, the squares are never stored and
their row sums are.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx
from onnx import helper

from optgraph.base import dtypes
from optgraph.base.linear_algebra import ROUTINES
from optgraph.compiler.codegen.planning.function import Body, Node, result_type
from optgraph.format import matrices
from optgraph.format.matrices import ONE, Extent
from optgraph.format.plan import BATCH, NARROW_PRODUCT_TYPE, Argument, Length, Operand
from optgraph.language.linear_algebra import IDENTITY, result_extents

# The kinds of term that are not ONNX's element-wise operators. A sum down columns is first taken
# over bands of rows.
LEAF, TRANSPOSE, PRODUCT = "leaf", "transpose", "product"
ROW_SUMS, BAND_SUMS, COLUMN_SUMS, TOTAL = "row sums", "band sums", "column sums", "total"
SUMS = (ROW_SUMS, BAND_SUMS, COLUMN_SUMS, TOTAL)
# The first result of a library's routine has that routine's name as its `op`.
SECOND_RESULT = "second result"
# Under `split_rows`: some neighbouring elements of a stored term, and stored terms laid end to end.
PIECE, JOINED = "piece", "joined"
# The stored terms that have no stage of their own, since those of their inputs fill them.
WITHOUT_STAGE = (SECOND_RESULT, PIECE, JOINED)


@dataclass(eq=False)
class Term:
    """One value of the rule. Its `number` is higher than those of its inputs."""

    number: int
    op: str
    inputs: tuple["Term", ...]
    dtype: str
    # None for a scalar.
    extent: Extent | None
    proto: onnx.NodeProto | None = None
    # Of a leaf: where a call has it, and how many elements share an entry.
    operand: Operand | None = None
    block: int = 1
    # The Gram matrix in which it is a polynomial. Two such commute, so their product is one too.
    polynomial_in: "Gram | None" = None
    # Whether it is kept in scratch memory, for later stages to read.
    is_stored: bool = False
    # Whether it is stored in 16 bits, as a library's product and its factors are.
    is_narrow: bool = False
    # The term in whose buffer it is stored, if not its own, and the number of elements before it.
    within: tuple["Term", int] | None = None

    @property
    def is_flag(self) -> bool:
        return self.dtype == "bool" and self.extent is None

    @property
    def stored_type(self) -> str:
        # No sweep writes bools. A stage reads a flag as one, from the first byte of its 0 or 1.
        if self.is_flag:
            return "int64"
        return NARROW_PRODUCT_TYPE if self.is_narrow else self.dtype

    @property
    def is_tensor_leaf(self) -> bool:
        return self.operand is not None and self.operand.kind == "tensor"


class Gram(NamedTuple):
    """The symmetric matrix `x @ x.T`, or `x.T @ x` if it is that of the columns."""

    x: Term
    is_of_columns: bool


def dependencies(roots: Iterable[Term], inputs: Callable[[Term], Iterable[Term]]) -> list[Term]:
    """The roots and all that `inputs` leads to, operands first."""
    found, waiting = set(), list(roots)
    while waiting:
        term = waiting.pop()
        if term not in found:
            found.add(term)
            waiting += inputs(term)
    return sorted(found, key=lambda term: term.number)


def computed_from(term: Term) -> Sequence[Term]:
    """The inputs that a reader of this term must compute: none, if it is stored."""
    return () if term.is_stored else term.inputs


def untransposed(term: Term) -> Term:
    return term.inputs[0] if term.op == TRANSPOSE else term


class Terms:
    """The terms of one function: `all` of them in order, and those that are `named` in it."""

    def __init__(
        self,
        function: onnx.FunctionProto,
        body: Body,
        arguments: Sequence[Argument],
        extents: Mapping[str, Extent],
        narrow_products: bool = False,
    ) -> None:
        self._body, self.all, self._narrow_products = body, list[Term](), narrow_products
        self._copies: dict[Term, Term] = {}
        # The stored copy of each term that is cut into pieces.
        self._wholes: dict[Term, Term] = {}
        # Those that come of a sum or a product, and so exist only while the tensor steps.
        self._late: set[Term] = set()
        self.named: dict[str, Term] = {}
        counts = {"tensor": 0, "scalar": 0}
        for name, argument in zip(body.inputs, arguments, strict=True):
            if argument.role in counts:
                leaf = self.named[name] = self._add(LEAF, (), argument.dtype, extents.get(name))
                leaf.operand = Operand(argument.role, counts[argument.role])
                leaf.block = argument.block
                counts[argument.role] += 1
        for proto in function.node:
            node = body.nodes[proto.output[0]]
            if proto.output[0] in (*body.reported, *body.reported.values()):
                continue  # The last stage takes these sums as it goes.
            try:
                if node.op in ROUTINES:
                    self.named.update(zip(proto.output, self._routine(node), strict=True))
                elif term := self._read(node, proto):
                    self.named[proto.output[0]] = term
            except (ValueError, LookupError) as error:
                cause = str(error) if isinstance(error, ValueError) else "an input is no value"
                raise body.refusal(node, cause) from None

    def _add(self, op: str, inputs: Sequence[Term], dtype: str, extent: Extent | None) -> Term:
        term = Term(len(self.all), op, tuple(inputs), dtype, extent)
        self.all.append(term)
        term.is_stored = op in (*SUMS, *ROUTINES, *WITHOUT_STAGE)
        if term.is_stored or op == PRODUCT or not self._late.isdisjoint(inputs):
            self._late.add(term)
        return term

    def _read(self, node: Node, proto: onnx.NodeProto) -> Term | None:
        """The term of a node, or None for one that means something only to its reader."""
        if node.op in ("Shape", "Slice", "Concat") or (node.op == "Constant" and node.payload.ndim):
            return None
        source = self._body.nodes.get(node.inputs[0]) if node.inputs else None
        if node.op == "Gather" and source and source.op == "Shape":
            (axis,) = self._axes(node)
            return self._length((_extent(self.named[source.inputs[0]])[axis],))
        if node.op == "Reshape" and source and source.op == "Slice":
            return self._piece(source, node)
        if node.op == "Reshape" and source and source.op == "Concat":
            return self._joined(source, node)
        if node.op in ("Reshape", "Identity") or (node.op == "Gather" and not source):
            return self.named[node.inputs[0]]
        if node.op == "Size":
            return self._length((BATCH, *_extent(self.named[node.inputs[0]])))
        if node.op == "ReduceSum":
            return self._sum(
                self.named[node.inputs[0]], self._axes(node) if node.inputs[1:] else None
            )
        inputs = [self.named[name] for name in node.inputs]
        if node.op == "Einsum" and proto.attribute[0].s == b"...ij->...ji":
            return self._transpose(*inputs)
        if node.op == "MatMul":
            return self._product(*inputs)
        if node.op == IDENTITY:
            return self._identity_like(*inputs)
        return self._elementwise(node, proto, inputs)

    def _axes(self, node: Node) -> list[int]:
        given = self._body.nodes.get(node.inputs[1])
        axes = given.payload.ravel().tolist() if given and given.op == "Constant" else []
        if not axes or not set(axes) <= {-2, -1}:
            raise ValueError("its axes must be constants, -2 or -1")
        return list(axes)

    def _length(self, length: Length) -> Term:
        """A scalar leaf that the runtime fills with one of the matrix's lengths."""
        term = self._add(LEAF, (), "int64", None)
        term.operand = Operand("length", length=length)
        return term

    def _sum(self, x: Term, axes: list[int] | None) -> Term:
        """The sum along these axes, or of all elements if there are none."""
        if x.dtype != "float64":
            raise ValueError("a sum must be taken in float64")
        rows, columns = _extent(x)
        if axes is None or (-1 in axes and columns != ONE):
            x, columns = self._add(ROW_SUMS, [self._in_rows(x)], x.dtype, (rows, ONE)), ONE
        if axes is None:
            return self._add(TOTAL, [x], x.dtype, None)
        if -2 in axes and rows != ONE:
            bands = self._add(BAND_SUMS, [self._in_rows(x)], x.dtype, (ONE, columns))
            x = self._add(COLUMN_SUMS, [bands], x.dtype, (ONE, columns))
        return x

    def _transpose(self, x: Term) -> Term:
        if x.polynomial_in:
            return x
        if x.op == TRANSPOSE:
            return x.inputs[0]
        rows, columns = _extent(x)
        return self._add(TRANSPOSE, [self._stored(x)], x.dtype, (columns, rows))

    def _product(self, left: Term, right: Term) -> Term:
        extent = matrices.product(_extent(left), _extent(right))
        if left.dtype not in ("float32", "float64"):
            raise ValueError("only float32 and float64 can be multiplied")
        left, right = map(self._factor, (left, right))
        term = self._add(PRODUCT, [left, right], left.dtype, extent)
        if self._narrow_products:
            for x in (term, *map(untransposed, (left, right))):
                x.is_stored = x.is_narrow = True
        (x, is_transposed), other = _unscaled(left), _unscaled(right)
        if left.polynomial_in and left.polynomial_in == right.polynomial_in:
            term.polynomial_in = left.polynomial_in
        elif other == (x, not is_transposed):
            term.polynomial_in = Gram(x, is_of_columns=is_transposed)
        return term

    def _factor(self, x: Term) -> Term:
        """`x` as a product reads it: stored, or as a transpose that is read in place.

        That transpose is the product's own. If another reader had it stored, the matrix under it
        would seem to be needed no longer, and its memory would be used again too soon.
        """
        if x.op != TRANSPOSE:
            return self._stored(x)
        return self._add(TRANSPOSE, x.inputs, x.dtype, x.extent)

    def _identity_like(self, x: Term) -> Term:
        """The identity matrix, as the places where a row's number equals a column's."""
        rows, columns = _extent(x)
        numbers = []
        for length, extent in ((rows, (rows, ONE)), (columns, (ONE, columns))):
            leaf = self._add(LEAF, (), "float64", extent)
            leaf.operand = Operand("positions", length=(length,))
            numbers.append(self._stored(leaf))
        is_diagonal = self._add("Equal", numbers, "bool", (rows, columns))
        is_diagonal.proto = helper.make_node("Equal", [], [], "Equal")
        identity = self._add("Cast", [is_diagonal], x.dtype, (rows, columns))
        identity.proto = cast_to(x.dtype)
        return identity

    def _routine(self, node: Node) -> list[Term]:
        """The results of a call of the library."""
        # A term that is also a factor would be stored in 16 bits.
        store = self._own_copy if self._narrow_products else self._stored
        inputs = [store(self.named[name]) for name in node.inputs]
        first, *others = result_extents(node.op, _extent(inputs[0]))
        result = self._add(node.op, inputs, inputs[0].dtype, first)
        seconds = [self._add(SECOND_RESULT, [result], result.dtype, x) for x in others]
        return [self._kept_wide(x) for x in (result, *seconds)]

    def _piece(self, cut: Node, reshape: Node) -> Term:
        """The matrix that `InPieces` slices from a flattened term and then reshapes."""
        x = self.named[cut.inputs[0]]
        if x not in self._wholes:
            self._wholes[x] = self._own_copy(x)
        (start,), (rows, columns) = map(self._constant, (cut.inputs[1], reshape.inputs[1]))
        piece = self._add(PIECE, [self._wholes[x]], x.dtype, (str(rows), str(columns)))
        piece.within = self._wholes[x], start
        return self._kept_wide(piece)

    def _joined(self, concat: Node, reshape: Node) -> Term:
        """The term that `InPieces` makes of its pieces' results, in the shape of another."""
        like = self.named[self._body.nodes[reshape.inputs[1]].inputs[0]]
        pieces = [self._own_copy(self.named[name]) for name in concat.inputs]
        joined, start = self._add(JOINED, pieces, pieces[0].dtype, like.extent), 0
        for piece in pieces:
            piece.within = joined, start
            start += math.prod(map(int, _extent(piece)))
        return joined

    def _constant(self, name: str) -> list[int]:
        return list(self._body.nodes[name].payload.tolist())

    def _own_copy(self, x: Term) -> Term:
        """A stored copy of `x` that no product reads."""
        copy = self._add(
            "Identity", [self._stored(x) if x.op == TRANSPOSE else x], x.dtype, x.extent
        )
        copy.proto, copy.is_stored = helper.make_node("Identity", [], [], "Identity"), True
        return copy

    def _kept_wide(self, x: Term) -> Term:
        """`x`, or with 16-bit products a term for them to narrow in its place."""
        return self._add("Identity", [x], x.dtype, x.extent) if self._narrow_products else x

    def _elementwise(self, node: Node, proto: onnx.NodeProto, inputs: list[Term]) -> Term:
        extent = matrices.broadcast(*(x.extent for x in inputs))
        inputs = [
            self._stored(x) if x.op == TRANSPOSE or x.extent not in (None, extent) else x
            for x in inputs
        ]
        if any(x.extent not in (None, extent) for x in inputs):
            inputs = list(map(self._in_rows, inputs))
        term = self._add(node.op, inputs, result_type(node, [x.dtype for x in inputs]), extent)
        term.proto = proto
        # A linear combination of polynomials in one matrix is such a polynomial too.
        if scaled := _scaled_matrix(term):
            term.polynomial_in = scaled.polynomial_in
        elif node.op in ("Add", "Sub") and inputs[0].polynomial_in == inputs[1].polynomial_in:
            term.polynomial_in = inputs[0].polynomial_in
        return term

    def _stored(self, x: Term) -> Term:
        """`x` or a copy of it, marked as stored.

        The stages of a tensor without a gradient do not run. So a value that such a tensor may
        still need is copied, and the original is recomputed where it is read.
        """
        if x not in self._late and not x.is_stored and x.op != TRANSPOSE:
            if x not in self._copies:
                self._copies[x] = self._add("Identity", [x], x.dtype, x.extent)
            x = self._copies[x]
        x.is_stored = True
        return x

    def _in_rows(self, x: Term) -> Term:
        """`x` in a form that a stage can read row by row.

        Blocks of packed state do not end where rows do, so such state is unpacked and stored first.
        """
        if x.op == TRANSPOSE:
            return self._stored(x)
        if all(term.block == 1 for term in dependencies([x], computed_from)):
            return x
        if x.dtype != "float64":
            return self._stored(x)
        wide = self._add(x.op, list(map(self._in_rows, x.inputs)), x.dtype, x.extent)
        wide.proto = x.proto
        return wide


def cast_to(dtype: str) -> onnx.NodeProto:
    """A Cast without inputs or outputs, for a stage to copy."""
    to = helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[dtype])
    return helper.make_node("Cast", [], [], "Cast", to=to)


def _scaled_matrix(term: Term) -> Term | None:
    """The matrix of which a term is a multiple, if it is one. Each of a stack may have its own."""
    if term.op in ("Neg", "Identity"):
        return term.inputs[0]
    if term.op not in ("Mul", "Div"):
        return None
    left, right = term.inputs
    if left.extent and right.extent in (None, (ONE, ONE)):
        return left
    if term.op == "Mul" and left.extent in (None, (ONE, ONE)):
        return right
    return None


def _unscaled(term: Term) -> tuple[Term, bool]:
    """The matrix under a term's scalings and transposes, and whether the term transposes it.

    By it `(0.5 * x) @ x.T` is known to be symmetric.
    """
    is_transposed = False
    while True:
        if term.op == TRANSPOSE:
            term, is_transposed = term.inputs[0], not is_transposed
        elif scaled := _scaled_matrix(term):
            term = scaled
        else:
            return term, is_transposed


def _extent(term: Term) -> Extent:
    if term.extent is None:
        raise ValueError("it takes a matrix, and was given a scalar")
    return term.extent
