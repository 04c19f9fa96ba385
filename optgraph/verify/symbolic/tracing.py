"""Run a step graph on expressions in place of numbers.

A small value is an array of expressions. A tensor of the model is one expression, for any of its
elements, so that tracing costs the same whatever the shapes.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.base.linear_algebra import ROUTINES
from optgraph.compiler.ir import primitives
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.spec import scales_shape
from optgraph.language.graphs import functions
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.progress import log_progress
from optgraph.verify.symbolic.expressions import Expr, Expressions, Leaf
from optgraph.verify.symbolic.grids import JOINED, PIECE, Across, Grid, grid_of
from optgraph.verify.symbolic.intervals import FUNCTIONS, PREDICATES

_MOVES = ("Gather", "Concat", "Slice", "Split", "Transpose", "Tile", "GatherElements")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceMean")
_FOLDED = ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt")
_MOST_SMALL_ELEMENTS = 1 << 20
_OLDEST_OPSET = 13


class Untraceable(Exception):
    """The graph treats the elements of a tensor in a way that expressions cannot describe."""


@dataclass(frozen=True)
class _Tensor:
    """A large value, with one expression that stands for any of its elements."""

    expr: Expr
    shape: tuple[int, ...]
    # For a stack of replicas: their count, which `shape` leaves out.
    rows: Expr | None = None
    # Where its elements lie, which a reshape leaves as it is. None if all are the same number.
    grid: Grid | None = None


@dataclass(frozen=True)
class _Buffer:
    """A memory buffer, with an expression for each row."""

    exprs: tuple[Expr, ...]
    shape: tuple[int, ...]
    grid: Grid | None


_Value: TypeAlias = _Tensor | Array


class Trace:
    """The expression of each output of a graph. Raises `Untraceable` if there are none."""

    def __init__(self, interface: Interface, table: Expressions, grids: Mapping[str, Grid]) -> None:
        self._table, self._grids, self.label = table, grids, interface.label
        #: The node that first made each expression.
        self.origins: dict[Expr, str] = {}
        self._folded: dict[Expr, float] = {}
        #: By output and entry. Tensors with no elements are left out.
        self.outputs: dict[tuple[str, str | None], Expr] = {}

        #: Whether it packs, unpacks or works on a matrix's rows and columns. The test cases only
        #: model such work, so these graphs are run as well.
        self.is_modelled = bool(interface.packed() or interface.matrices)

        log_progress(len(interface.tensors), f"Tracing {interface.label}")
        self._primitives = primitives.defined_in(interface.model)
        self._routines = functions.defined_in(interface.model)
        try:
            kept = [(contract.DOMAIN, name) for name in self._primitives | self._routines]
            model = onnx.inliner.inline_selected_functions(interface.model, kept, exclude=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            cause = str(error).rpartition("failed")[2].lstrip(": ")
            raise OptgraphError(f"{interface.label}: not valid ONNX: {cause}") from None
        if any(x.version < _OLDEST_OPSET for x in model.opset_import if not x.domain):
            raise Untraceable(f"an opset older than {_OLDEST_OPSET}")
        has_pieces = any(view.pieces for view in interface.matrices.values())
        self._splits = _splits_and_joins(model.graph) if has_pieces else {}
        values = self._run(model.graph, dict(self._inputs(interface)))
        for name, described in interface.outputs.items():
            value, entries = values[name], interface.entries(name)
            if value.shape != described.shape or getattr(value, "rows", None):
                raise Untraceable(f"the shape of {name!r}")
            if rows := interface.rows(name):
                exprs = value.exprs if isinstance(value, _Buffer) else _as_small_array(value).flat
                keys = ((name, str(row)) for row in range(rows))
                if described.size:
                    self.outputs |= zip(keys, exprs, strict=True)
            elif entries is not None:
                self.outputs |= zip(
                    ((name, x) for x in entries), _as_small_array(value).flat, strict=True
                )
            elif described.size:
                self.outputs[name, None] = _single_expr(value)

    def _inputs(self, interface: Interface) -> Iterator[tuple[str, _Value]]:
        """Each input of the graph, as leaves."""
        defaults, make = interface.default_values(), self._table.make
        for name, described in interface.inputs.items():
            leaves = [
                make("Leaf", (), described.dtype, Leaf(name, entry, defaults.get((name, entry))))
                for entry in interface.keys(name)
            ]
            if rows_held := interface.rows(name):
                exprs = [
                    make("Leaf", (), described.dtype, Leaf(name, str(n))) for n in range(rows_held)
                ]
                is_small = described.size == rows_held
                buffer: Any = _Buffer(tuple(exprs), described.shape, self._grids[name])
                yield name, np.array(exprs).reshape(described.shape) if is_small else buffer
            elif contract.is_tensor(name):
                replicas = Leaf("replicas", owner_of(name))
                rows = make("Leaf", (), "int64", replicas) if role_of(name) is Role.STAT else None
                yield name, _tensor(leaves[0], described.shape, self._grids[name], rows)
            else:
                yield name, np.array(leaves).reshape(described.shape)

    def _run(self, graph: onnx.GraphProto, values: dict[str, _Value]) -> dict[str, _Value]:
        """Trace a graph or a branch. `values` has its inputs, and gets all further values."""
        for tensor in graph.initializer:
            if tensor.name not in values:
                values[tensor.name] = self._constant(numpy_helper.to_array(tensor))
        for node in graph.node:
            if node.output[0] in self._splits:
                continue  # It is traced with the Reshape that reads it.
            # Inlining adds a number to the name, which would mean nothing to the user.
            name = re.sub(r"__\d+$", "", node.name or node.output[0])
            self._place = f"{node.op_type} at {name!r}"
            try:
                if node.input and node.input[0] in self._splits:
                    results = self._split_or_join(node, values)
                elif node.domain in ("", "ai.onnx"):
                    results = self._node(node, values)
                elif node.domain == contract.DOMAIN and node.op_type in self._routines:
                    results = self._routine(node, values)
                else:
                    results = self._primitive(node, values)
                values.update(zip(node.output, results, strict=True))
            except (Untraceable, ValueError, LookupError, TypeError):
                raise Untraceable(self._place) from None
        return values

    def _routine(self, node: onnx.NodeProto, values: dict[str, _Value]) -> Sequence[_Value]:
        """The outputs of a call of linear algebra, each as an unknown function of its inputs."""
        routine, given = self._routines[node.op_type], [values[name] for name in node.input]
        *batch, rows, columns = given[0].shape
        are_rows = ROUTINES[routine].results if routine in ROUTINES else (False,)
        return [
            self._across(routine, given, (*batch, 1 if is_row else rows, columns), place)
            for place, is_row in enumerate(are_rows[: len(node.output)])
        ]

    def _split_or_join(
        self, reshape: onnx.NodeProto, values: dict[str, _Value]
    ) -> Sequence[_Value]:
        """One matrix of a split tensor, or the tensor that such matrices make."""
        node = self._splits[reshape.input[0]]
        given = [values[name] for name in node.input]
        shape = tuple(_constant_integers(values[reshape.input[1]]).tolist())
        grid = 1, shape[0], math.prod(shape[1:])
        if node.op_type == "Slice":
            start, end = (_constant_integers(x).item() for x in given[1:])
            op, given, size = PIECE, given[:1], end - start
        else:
            op, start, size = JOINED, 0, sum(math.prod(x.shape) for x in given)
        grids = tuple(_grid(x) or (1, math.prod(x.shape), 1) for x in given)
        # Pieces are whole rows, unless the tensor holds them all in one column.
        _, _, columns = grids[0] if op == PIECE else grid
        is_by_rows = all(x[-1] == columns for x in (grid, *grids)) and start % columns == 0
        is_flat = all(len(x.shape) == 1 and not getattr(x, "rows", None) for x in given)
        if not (is_flat and (is_by_rows or columns == 1)) or start < 0 or size != math.prod(shape):
            raise Untraceable
        work = Across(op, grids, grid, start)
        expr = self._make("Across", list(map(_single_expr, given)), _dtype(given[0]), work)
        return [_tensor(expr, shape, grid)]

    def _primitive(self, node: onnx.NodeProto, values: dict[str, _Value]) -> Sequence[_Value]:
        """The outputs of a call of one of our functions for rounding or packing."""
        x, *key = (values[name] for name in node.input)
        is_plain = x.rows is None if isinstance(x, _Tensor) else math.prod(x.shape) == 1
        if node.domain != contract.DOMAIN or not is_plain:
            raise Untraceable
        name = self._primitives[node.op_type]
        if (grid := primitives.ROUNDINGS.get(name)) in dtypes.FLOATS:
            if _dtype(x) != "float32":
                raise Untraceable
            return [self._elementwise(f"Stochastic {grid}", x, *key)]
        expr = self._table.make(
            name, list(map(_single_expr, (x, *key))), primitives.result_type(name)
        )
        self.origins.setdefault(expr, self._place)
        shape = scales_shape(x.shape) if name.endswith("_scales") else x.shape
        return [_tensor(expr, shape, _grid(x))]

    def _node(self, node: onnx.NodeProto, values: dict[str, _Value]) -> Sequence[_Value]:
        """The outputs of a standard ONNX operator."""
        op = node.op_type
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        given = [values[name] for name in node.input if name]
        if op == "Identity":
            return given
        if any(isinstance(x, _Buffer) for x in given) or (
            op == "Concat" and isinstance(given[0], _Tensor)
        ):
            return [_buffer_operator(op, given, attributes.get("axis", 0))]
        if op == "Constant":
            ((kind, value),) = attributes.items()
            if kind == "value":
                return [self._constant(numpy_helper.to_array(value))]
            return [self._constant(np.array(value, np.float32 if "float" in kind else np.int64))]
        if op == "If":
            branches = (attributes["then_branch"], attributes["else_branch"])
            sides = [[self._run(b, dict(values))[x.name] for x in b.output] for b in branches]
            flag = np.array(_single_expr(given[0]))
            return [self._elementwise("Where", flag, *pair) for pair in zip(*sides, strict=True)]
        if op == "Clip":
            result = given[0]
            for limit, name in zip(("Max", "Min"), node.input[1:], strict=False):
                if name:
                    result = self._elementwise(limit, result, values[name])
            return [result]
        if op in ("Shape", "Size", "Expand", "ConstantOfShape"):
            return [self._shape_operator(op, given, attributes)]
        if op in _SUMS:
            return [self._reduce(op, given, attributes)]
        if op == "MatMul":
            (*_, rows, _), (*_, _, columns) = shapes = [x.shape for x in given]
            batch = np.broadcast_shapes(*(shape[:-2] for shape in shapes))
            return [self._across(op, given, (*batch, rows, columns))]
        if op == "Einsum" and attributes["equation"] == b"...ij->...ji":
            *leading, rows, columns = given[0].shape
            return [self._across("Transpose", given, (*leading, columns, rows))]
        if op in _MOVES or op in _RESHAPES:
            return self._rearrange(node, given, attributes.get("axis", 0))
        if op in ("Cast", "CastLike"):
            to = attributes.get("to")
            dtype = helper.tensor_dtype_to_np_dtype(to).name if to else _dtype(given[1])
            return [self._elementwise(f"Cast {dtype}", given[0])]
        if attributes:
            raise Untraceable
        return [self._elementwise(op, *given)]

    def _constant(self, array: Array) -> _Value:
        def one(number: float) -> Expr:
            return self._table.constant(number, array.dtype.name)

        if array.size > _MOST_SMALL_ELEMENTS:
            raise Untraceable("a large constant")
        return np.array(list(map(one, array.ravel().tolist())), object).reshape(array.shape)

    def _elementwise(self, op: str, *operands: _Value) -> _Value:
        """An element-wise operator, with broadcasting."""
        tensors = [x for x in operands if isinstance(x, _Tensor)]
        if not tensors:
            function: Any = np.frompyfunc(functools.partial(self._apply, op), len(operands), 1)
            return np.asarray(function(*operands), object)
        shape, rows = tensors[0].shape, {x.rows for x in tensors} - {None}
        broadcast = np.broadcast_shapes(*(x.shape for x in operands))
        if broadcast != shape or len(rows) > 1 or any(x.shape != shape for x in tensors):
            if rows:
                raise Untraceable
            spread = (
                self._across("Expand", [x], broadcast)
                if isinstance(x, _Tensor) and x.shape != broadcast
                else x
                for x in operands
            )
            return self._elementwise(op, *spread)
        grids = {x.grid for x in tensors} - {None}
        if len(grids) > 1:
            raise Untraceable
        expr = self._apply(op, *map(_single_expr, operands))
        return _Tensor(expr, shape, next(iter(rows), None), next(iter(grids), None))

    def _across(
        self, op: str, operands: Sequence[_Value], shape: tuple[int, ...], place: int = 0
    ) -> _Value:
        """An operator that moves values within matrices, such as a product or a transpose.

        The operands must be whole matrices, either in the result's batch or one for all of it.
        """
        work = Across(op, tuple(grid_of(x.shape) for x in operands), grid_of(shape), place)
        for x, grid in zip(operands, work.operands, strict=True):
            is_stacked = isinstance(x, _Tensor) and x.rows
            if is_stacked or _grid(x) not in (None, grid) or grid[0] not in (1, work.result[0]):
                raise Untraceable
        expr = self._make("Across", list(map(_single_expr, operands)), _dtype(operands[0]), work)
        return _tensor(expr, shape, work.result)

    def _apply(self, op: str, *args: Expr) -> Expr:
        """An operator on single expressions, written with the few that `verify` knows."""
        x, dtype = args[0], args[1 if op == "Where" else 0].dtype
        apply, constant = self._apply, self._table.constant
        if op.startswith("Cast "):
            return self._cast(x, op.removeprefix("Cast "))
        if op.startswith("Stochastic "):
            op, dtype = op.split()
            return self._make(op, args, dtype, dtype)
        if op in ("Greater", "GreaterOrEqual"):
            return apply(op.replace("Greater", "Less"), *reversed(args))
        if op == "Reciprocal":
            return apply("Div", constant(1.0, dtype), x)
        if op == "Relu":
            return apply("Max", constant(0.0, dtype), x)
        if op == "Mean":
            return apply("Div", apply("Sum", *args), constant(float(len(args)), dtype))
        if op == "Sum" or (op in ("Max", "Min") and len(args) != 2):
            return functools.reduce(functools.partial(apply, "Add" if op == "Sum" else op), args)
        if op not in FUNCTIONS and op != "Where":
            raise Untraceable
        return self._make(op, args, "bool" if op in PREDICATES else dtype)

    def _make(self, op: str, args: Sequence[Expr], dtype: str, payload: Any = None) -> Expr:
        """A new expression. Arithmetic in 16 bits becomes float32 arithmetic and a cast."""
        if dtypes.is_narrow(dtype) and op not in ("Where", "Cast", "Stochastic", "Across"):
            return self._cast(self._make(op, args, "float32", payload), dtype)
        expr = self._table.make(op, args, dtype, payload)
        self.origins.setdefault(expr, self._place)
        if op in _FOLDED and dtype == "float64" and None not in map(self._number, args):
            with np.errstate(all="ignore"):
                self._folded[expr] = float(FUNCTIONS[op](*map(self._number, args)))
        return expr

    def _number(self, x: Expr) -> float | None:
        """The value of a constant, or of plain float64 arithmetic on constants."""
        return x.payload if x.op == "Constant" else self._folded.get(x)

    def _cast(self, x: Expr, dtype: str) -> Expr:
        if dtype == x.dtype:
            return x
        if dtype == "bool":
            return self._apply("Not", self._apply("Equal", x, self._table.constant(0, x.dtype)))
        if dtype not in dtypes.NUMPY:
            raise Untraceable
        if (x.dtype, dtype) == ("float64", "float32") and (number := self._number(x)) is not None:
            with np.errstate(over="ignore"):  # as folding would
                return self._table.constant(float(np.float32(number)), dtype)
        return self._make("Cast", [x], dtype)

    def _shape_operator(self, op: str, given: list[_Value], attributes: dict[str, Any]) -> _Value:
        """`Shape`, `Size`, `Expand` or `ConstantOfShape`."""
        x, constant = given[0], self._table.constant
        rows = [x.rows] if isinstance(x, _Tensor) and x.rows else []
        if op == "Shape":
            dims = np.array([*rows, *(constant(n, "int64") for n in x.shape)], object)
            return dims[attributes.get("start") : attributes.get("end")]
        if rows:
            raise Untraceable
        if op == "Size":
            return np.array(constant(math.prod(x.shape), "int64"))
        shape = tuple(_constant_integers(given[-1]).tolist())
        if op == "Expand":
            shape = np.broadcast_shapes(x.shape, shape)
            if isinstance(x, _Tensor):
                return x if shape == x.shape else self._across(op, [x], shape)
        else:
            fill = attributes.get("value")
            x = self._constant(numpy_helper.to_array(fill) if fill else np.zeros(1, np.float32))
        return _tensor(_single_expr(x), shape, None)

    def _reduce(self, op: str, given: list[_Value], attributes: dict[str, Any]) -> _Value:
        """One of the `_SUMS`, over a tensor, over replicas or over a small array."""
        x, dtype = given[0], _dtype(given[0])
        axes = (
            _constant_integers(given[1]).tolist() if len(given) > 1 else attributes.get("axes", [])
        )
        if not axes and attributes.get("noop_with_empty_axes"):
            raise Untraceable
        if op in ("ReduceSumSquare", "ReduceL2"):
            x = self._elementwise("Mul", x, x)
        elif op == "ReduceL1":
            x = self._elementwise("Abs", x)
        is_stacked = isinstance(x, _Tensor) and x.rows is not None
        # The axis of the replicas comes first.
        full_shape = (1, *x.shape) if is_stacked else x.shape
        rank = len(full_shape)
        axes = sorted({axis % rank for axis in axes} or range(rank))
        if is_stacked and (axes[0] or op == "ReduceMean"):
            raise Untraceable  # runtimes disagree on the mean of no rows
        dims = enumerate(full_shape)
        keep = attributes.get("keepdims", 1)
        shape = tuple(1 if axis in axes else n for axis, n in dims if keep or axis not in axes)

        result: _Value
        if isinstance(x, _Tensor):
            expr, size = x.expr, math.prod(x.shape)
            expr = self._make("Rows", [expr, x.rows], dtype) if x.rows else expr
            if len(axes) == rank and size != 1:
                total = self._make("Total", [expr], dtype, x.grid or (1, 1, size))
                result = _tensor(total if size else self._table.constant(0.0, dtype), shape, None)
            elif not is_stacked and axes[0] >= rank - 2:
                kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
                summed = self._across("ReduceSum", [x], kept)
                result = _tensor(_single_expr(summed), shape, _grid(summed))
            elif is_stacked and (axes == [0] or size == 1):
                result = _tensor(expr, shape, x.grid)
            else:
                raise Untraceable
        else:
            last = np.moveaxis(x, axes, range(rank - len(axes), rank))
            parts = last.reshape(math.prod(shape), -1)
            sums = [self._make("Sum", p, dtype) if len(p) > 1 else p[0] for p in map(list, parts)]
            result = np.array(sums).reshape(shape)
        if op == "ReduceMean":
            count = self._table.constant(math.prod(x.shape) // math.prod(shape), dtype)
            return self._elementwise("Div", result, np.array(count))
        return self._elementwise("Sqrt", result) if op == "ReduceL2" else result

    def _rearrange(self, node: onnx.NodeProto, given: list[_Value], axis: int) -> Sequence[_Value]:
        """An operator that only moves entries. ONNX's own evaluator says where each one goes."""
        op, x = node.op_type, given[0]
        if op == "Concat":
            return [np.concatenate(list(map(_as_small_array, given)), axis)]
        if op == "Gather":
            return [np.asarray(_as_small_array(x).take(_constant_integers(given[1]), axis), object)]
        feeds = dict(
            zip(filter(None, node.input[1:]), map(_constant_integers, given[1:]), strict=True)
        )
        if isinstance(x, _Tensor):
            if op not in _RESHAPES or x.rows:
                raise Untraceable
            feeds[node.input[0]] = np.broadcast_to(np.False_, x.shape)
            return [replace(x, shape=_run_node(node, feeds)[0].shape)]
        feeds[node.input[0]] = np.arange(x.size).reshape(x.shape)
        return [np.asarray(x.ravel()[moved], object) for moved in _run_node(node, feeds)]


def _splits_and_joins(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """The Slices and Concats that lie between Reshapes, as those of `split_rows` do, by result."""
    reshapes = [node for node in graph.node if node.op_type == "Reshape"]
    reshaped, read = {x.output[0] for x in reshapes}, {x.input[0] for x in reshapes}
    read -= {value.name for value in graph.output}
    read -= {name for node in graph.node if node.op_type != "Reshape" for name in node.input}
    tensors = {"Slice": slice(1), "Concat": slice(None)}
    return {
        node.output[0]: node
        for node in graph.node
        if node.op_type in tensors
        and node.output[0] in read
        and reshaped.issuperset(node.input[tensors[node.op_type]])
    }


def _buffer_operator(op: str, given: list[Any], axis: int) -> Any:
    """A `Gather` of one row of a memory buffer, or a `Concat` of rows into one."""
    x = given[0]
    if op == "Gather" and axis == 0 and given[1].shape == ():
        return _Tensor(x.exprs[int(_constant_integers(given[1]))], x.shape[1:], grid=x.grid)
    if (
        op == "Concat"
        and axis == 0
        and all(
            isinstance(y, _Tensor) and not y.rows and y.shape == (1, *x.shape[1:]) for y in given
        )
    ):
        grid = next((y.grid for y in given if y.grid), None)
        return _Buffer(tuple(y.expr for y in given), (len(given), *x.shape[1:]), grid)
    raise Untraceable


def _run_node(node: onnx.NodeProto, feeds: dict[str, Array]) -> Any:
    try:
        return ReferenceEvaluator(node).run(None, feeds)
    except RuntimeError:
        raise Untraceable from None


def _tensor(
    expr: Expr, shape: tuple[int, ...], grid: Grid | None, rows: Expr | None = None
) -> _Value:
    """A value whose elements all have this expression. One with a single element is small."""
    is_small = math.prod(shape) == 1 and rows is None
    return np.full(shape, expr, object) if is_small else _Tensor(expr, shape, rows, grid)


def _grid(value: _Value) -> Grid | None:
    return value.grid if isinstance(value, _Tensor) else None


def _dtype(value: _Value) -> str:
    return (value.expr if isinstance(value, _Tensor) else value.flat[0]).dtype


def _single_expr(value: _Value) -> Expr:
    """The expression that all elements of a value share."""
    exprs: set[Expr] = {value.expr} if isinstance(value, _Tensor) else set(value.flat)
    if len(exprs) != 1:
        raise Untraceable("a tensor whose elements are treated differently")
    return exprs.pop()


def _as_small_array(value: _Value) -> Array:
    """A value as an array of expressions. A tensor can be one only if it is a constant."""
    if not isinstance(value, _Tensor):
        return value
    if value.expr.op != "Constant" or math.prod(value.shape) > _MOST_SMALL_ELEMENTS:
        raise Untraceable("a tensor used as a small vector")
    return np.full(value.shape, value.expr, object)


def _constant_integers(value: _Value) -> Array:
    """The numbers of a constant, such as a shape or a list of axes."""
    exprs = _as_small_array(value)
    if any(expr.op != "Constant" for expr in exprs.flat):
        raise Untraceable
    return np.array([expr.payload for expr in exprs.flat], np.int64).reshape(exprs.shape)
