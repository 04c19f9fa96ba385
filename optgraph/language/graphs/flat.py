"""A rule's ONNX graph over one flat tensor, retraced as symbols.

The graph is run on a probe of five elements. Each cell of the probe holds a symbol, and the number
of the element that it belongs to. Stacks of rows and of features thus dissolve into plain
element-wise arithmetic: a product of a [1, 2] matrix with the stack of `m` and `grad` leaves `a * m
+ b * grad` in each cell. An operator that mixes elements, other than by a sum of them all, shows as
a cell with two numbers and is refused.
"""

import base64
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import CUSTOM_SLOT, OVERALL, TERM
from optgraph.format.matrices import ONE, shown
from optgraph.format.spec import Rule
from optgraph.language.graphs import functions
from optgraph.language.graphs.elementwise import elementwise, kind_of
from optgraph.language.graphs.matrix import run_on_matrices
from optgraph.language.sums import give_term, norm, overall_sum
from optgraph.language.symbolic import Symbol, equal, filled, total, where

# The number of elements in the probe.
_PROBE = 5
_OLDEST_OPSET = 13
_MOVES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile")
_SELECTIONS = ("Gather", "Slice", "Split")
_REDUCTIONS = ("Sum", "Mean", "SumSquare", "L1", "L2", "Max", "Min", "Prod")


class _Refusal(Exception):
    """Says why no kernel can compute a node."""


class _Cell:
    """One entry of a value of the graph: a symbol, or a number that is known now.

    `element` is the probe's element that it belongs to, and None if it is no part of a tensor.
    """

    __slots__ = ("element", "is_length", "value")

    def __init__(self, value: Any, element: int | None = None, is_length: bool = False) -> None:
        # A length of the probe stands for the true one.
        self.value, self.element, self.is_length = value, element, is_length


class _Node(NamedTuple):
    proto: onnx.NodeProto
    given: list[Array]
    attributes: dict[str, Any]


def retrace(rule: Rule, arguments: Mapping[str, Symbol], is_bare: bool) -> dict[str, Symbol]:
    """Apply a rule's graph to the arguments of `Definition.update`.

    Row `i` of a memory buffer comes and goes as the slot `NAME.i`. Unless the graph `is_bare`,
    its sums are rounded just as those of a built-in rule are.
    """
    assert rule.graph
    given = dict(arguments)
    p, g, t = (given.pop(key) for key in ("p", "g", "t"))
    model = onnx.ModelProto.FromString(base64.b64decode(rule.graph))
    try:
        onnx.checker.check_graph(model.graph, _checker_context(model))
        graph = functions.inlined(model).graph
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise OptgraphError(f"the rule is not valid ONNX: {str(error).strip()[:400]}") from None
    rows = {"param": 0} | {
        s.removeprefix(CUSTOM_SLOT): n for s, n in zip(rule.slots, rule.rows, strict=True)
    }
    given |= {slot: where(equal(t, 1), p, given[slot]) for slot in rule.param_states}
    symbols = {name.removeprefix(CUSTOM_SLOT): x for name, x in given.items()}
    symbols |= {"param": p, "grad": g, "step": t}
    terms = [x.name for x in graph.output if x.name.startswith(TERM)]
    symbols |= {f"{OVERALL}{n}": overall_sum(n, p) for n in range(len(terms))}

    if rule.is_matrix:
        values = run_on_matrices(graph, symbols, rule, is_bare, functions.defined_in(model))
        results = {
            word: _matrix_result(word, values[f"next_{word}"], symbols[word]) for word in rows
        }
    else:
        values = _Tracer(graph, symbols, rows, is_bare).values
        results = _flat_results(values, rows, p)
    for word in (*rule.scalars, *rule.overall):
        results[word] = _scalar_result(f"next_{word}", values, p)
    for number in range(len(terms)):
        give_term(number, _scalar_result(f"{TERM}{number}", values, p), p)
    return {"p" if word == "param" else CUSTOM_SLOT + word: x for word, x in results.items()}


def _scalar_result(name: str, values: dict[str, Any], p: Symbol) -> Symbol:
    """An output that must be one number, as a float64 symbol."""
    value = values[name]
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item().value if value.dtype == object else value.item()
    if not isinstance(value, Symbol | float | int) or getattr(value, "is_tensor", False):
        raise OptgraphError(f"the rule's output {name!r} must be a scalar, such as a tensor's sum")
    return value.astype("float64") if isinstance(value, Symbol) else p.constant(value, "float64")


def _matrix_result(word: str, value: Any, like: Symbol) -> Symbol:
    """A matrix rule's output for the state `word`, in the extent and dtype of `like`."""
    assert like.extent
    extent = getattr(value, "extent", None)
    if extent == like.extent:
        return value.astype(like.dtype)  # type: ignore[no-any-return]
    if extent and any(x not in (y, ONE) for x, y in zip(extent, like.extent, strict=True)):
        shapes = f"{shown(extent)}, expected {shown(like.extent)}"
        raise OptgraphError(f"the rule's output 'next_{word}' has the shape {shapes}")
    return filled(like, value).astype(like.dtype)


def _flat_results(values: dict[str, Array], rows: dict[str, int], p: Symbol) -> dict[str, Symbol]:
    """A flat rule's outputs as symbols. Each must treat all elements of the probe alike."""
    results = {}
    for name, count in rows.items():
        cells = values[f"next_{name}"]
        wanted = np.broadcast_to(np.arange(_PROBE), (count, _PROBE) if count else _PROBE)
        if cells.shape != wanted.shape:
            found = ["N" if _runs_along(cells, n) else str(x) for n, x in enumerate(cells.shape)]
            shapes = f"[{', '.join(found)}]", f"[{count}, N]" if count else "[N]"
            raise OptgraphError(
                "the rule's output 'next_{}' has the shape {}, expected {}".format(name, *shapes)
            )
        for index, row in enumerate(cells.reshape(-1, _PROBE)):
            is_in_place = all(
                x.element in (n, None) and x.value is row[0].value for n, x in enumerate(row)
            )
            if not is_in_place:
                raise OptgraphError(f"the rule's output 'next_{name}' treats elements differently")
            value = row[0].value
            if not isinstance(value, Symbol) or not value.is_tensor:
                value = filled(p, value)
            results[f"{name}.{index}" if count else name] = value.astype(p.dtype)
    return results


class _Tracer:
    """Runs a flat rule's graph on the probe. `values` then has the cells of each of its values."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        symbols: dict[str, Symbol],
        rows: dict[str, int],
        is_bare: bool,
    ) -> None:
        self._p, self._is_bare = symbols["param"], is_bare
        self._known: dict[object, Any] = {}
        self.values = {x.name: _constant_cells(numpy_helper.to_array(x)) for x in graph.initializer}
        for value in graph.input:
            if value.name in symbols or value.name in rows:
                self.values[value.name] = _input_cells(value, symbols, rows.get(value.name, 0))
        for node in graph.node:
            try:
                if node.domain not in ("", "ai.onnx"):
                    raise _Refusal("only standard operators are supported")
                attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
                given = [self.values[name] for name in node.input if name]
                self.values.update(
                    zip(node.output, self._run(_Node(node, given, attributes)), strict=True)
                )
            except (
                _Refusal,
                NotImplementedError,
                ValueError,
                LookupError,
                TypeError,
                RuntimeError,
            ) as error:
                cause = (
                    error
                    if isinstance(error, _Refusal | NotImplementedError)
                    else f"its shapes do not fit ({error})"
                )
                name = node.name or node.output[0]
                raise OptgraphError(f"the rule's node {name!r} ({node.op_type}): {cause}") from None

    def _run(self, node: _Node) -> Sequence[Array]:
        """The cells of each output of one node."""
        (proto, given, attributes), op = node, node.proto.op_type
        if op == "Identity":
            return given
        if op == "CastLike":
            return [self._map("Cast", given[0], to=kind_of(given[1].flat[0].value))]
        if op == "Constant":
            ((kind, value),) = attributes.items()
            return [
                _constant_cells(
                    numpy_helper.to_array(value) if kind == "value" else np.array(value)
                )
            ]
        if op in ("Shape", "Size"):
            return [_shape_or_size(given[0], op, attributes)]
        if op == "ConstantOfShape":
            fill = numpy_helper.to_array(attributes["value"]) if attributes else np.zeros(())
            return [
                _mark_elements(
                    np.full(_constant_integers(given[0], True), _Cell(fill.item())), given[0]
                )
            ]
        if op == "Concat":
            if any(_runs_along(x, attributes["axis"]) for x in given):
                raise _Refusal("only rows and features can be joined, not a tensor's elements")
            return [np.concatenate(given, attributes["axis"])]
        if op in _MOVES or op in _SELECTIONS:
            return self._move(node)
        if op.removeprefix("Reduce") in _REDUCTIONS and op.startswith("Reduce"):
            return [self._reduce(node)]
        if op in ("MatMul", "Gemm"):
            return [self._product(node)]
        if op == "Clip":
            result = given[0]
            for limit, name in zip(("Max", "Min"), proto.input[1:], strict=False):
                if name:
                    result = self._map(limit, result, self.values[name])
            return [result]
        return [self._map(op, *given, **attributes)]

    def _map(self, op: str, *arrays: Array, **attributes: Any) -> Array:
        """An element-wise operator on arrays of cells, with broadcasting."""
        function: Any = np.frompyfunc(
            functools.partial(self._apply, op, **attributes), len(arrays), 1
        )
        return np.asarray(function(*arrays), object)

    def _apply(self, op: str, *cells: _Cell, **attributes: Any) -> _Cell:
        """An element-wise operator on single cells. Equal work gives the same symbol."""
        elements = {cell.element for cell in cells} - {None}
        if len(elements) > 1:
            raise _Refusal("it combines different elements of a tensor")
        operands = [self._length if cell.is_length else cell.value for cell in cells]
        key = (op, *(x if isinstance(x, Symbol) else repr(x) for x in operands), repr(attributes))
        if key not in self._known:
            self._known[key] = elementwise(op, operands, attributes, self._p)
        return _Cell(self._known[key], next(iter(elements), None))

    @functools.cached_property
    def _length(self) -> Symbol:
        """The tensor's true number of elements. It is a sum, so that it counts all shards."""
        return total(filled(self._p, 1).astype("float64")).astype("int64")

    def _move(self, node: _Node) -> Sequence[Array]:
        """An operator that only moves cells. ONNX's own evaluator says where each one goes."""
        (proto, (x, *others), attributes), op = node, node.proto.op_type
        axes = [attributes.get("axis", 0)] if op in _SELECTIONS else []
        if op == "Slice":
            has_axes = len(proto.input) > 3 and proto.input[3]
            axes = (
                _constant_integers(others[2]).tolist() if has_axes else list(range(others[0].size))
            )
        if any(_runs_along(x, axis) for axis in axes):
            raise _Refusal("only rows and features can be selected, not a tensor's elements")
        if op == "Gather" and others[0].size == 1 and isinstance(others[0].flat[0].value, Symbol):
            index, count = others[0].flat[0].value, x.shape[axes[0]]
            choices = [
                np.asarray(x.take(np.full(others[0].shape, n), axes[0]), object)
                for n in range(count)
            ]
            # A kernel cannot raise, so an index out of range gives NaN.
            is_whole = kind_of(x.flat[0].value) != onnx.TensorProto.DOUBLE
            result = choices[0] if is_whole else np.array(_Cell(math.nan))
            for n, choice in enumerate(choices):
                is_chosen = np.array(_Cell(equal(index, n) | equal(index, n - count)))
                result = self._map("Where", is_chosen, choice, result)
            return [result]
        numbers = (
            _constant_integers(other, op in ("Reshape", "Expand", "Tile")) for other in others
        )
        feeds = dict(zip(filter(None, proto.input[1:]), numbers, strict=True))
        feeds[proto.input[0]] = np.arange(x.size).reshape(x.shape)
        moved: Any = ReferenceEvaluator(proto).run(None, feeds)
        results = [np.asarray(x.ravel()[positions], object) for positions in moved]
        return [_mark_elements(results[0], others[0])] if op in ("Expand", "Tile") else results

    def _reduce(self, node: _Node) -> Array:
        (x, *others), attributes, kind = (
            node.given,
            node.attributes,
            node.proto.op_type.removeprefix("Reduce"),
        )
        axes = _constant_integers(others[0]).tolist() if others else attributes.get("axes", [])
        if not axes and attributes.get("noop_with_empty_axes"):
            raise _Refusal("noop_with_empty_axes is not supported")
        if kind == "L2" and not self._is_bare and x.shape == (_PROBE,) and not others:
            tensor = x[0].value
            if isinstance(tensor, Symbol) and tensor.is_tensor:
                result = np.array(_Cell(norm(tensor)))
                return result[None] if attributes.get("keepdims", 1) else result
        if kind in ("SumSquare", "L2"):
            x = self._map("Mul", x, x)
        elif kind == "L1":
            x = self._map("Abs", x)
        axes = sorted({axis % x.ndim for axis in axes} or range(x.ndim))
        result = self._along(x, axes, functools.partial(self._fold, kind))
        result = np.expand_dims(result, axes) if attributes.get("keepdims", 1) else result
        return self._map("Sqrt", result) if kind == "L2" else result

    def _along(self, x: Array, axes: list[int], fold: Callable[[list[_Cell]], _Cell]) -> Array:
        """Reduce these axes, by calling `fold` with the cells of each line."""
        last = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
        shape = last.shape[: x.ndim - len(axes)]
        return np.array([fold(list(row)) for row in last.reshape(math.prod(shape), -1)]).reshape(
            shape
        )

    def _fold(self, kind: str, cells: list[_Cell]) -> _Cell:
        """Reduce some cells to one. Across a tensor's elements, only a sum or a mean can be."""
        op = {"Max": "Max", "Min": "Min", "Prod": "Mul"}.get(kind, "Add")
        combine = functools.partial(self._apply, op)
        if len({cell.element for cell in cells} - {None}) <= 1:
            result = functools.reduce(combine, cells)
            return self._apply("Div", result, _Cell(len(cells))) if kind == "Mean" else result

        by_element = [[x for x in cells if x.element == element] for element in range(_PROBE)]
        tallies = [Counter(id(x.value) for x in part) for part in by_element]
        if (
            op != "Add"
            or any(x != tallies[0] for x in tallies)
            or len(cells) != _PROBE * len(by_element[0])
        ):
            raise _Refusal("of a whole tensor, only sums, means and norms are supported")
        result = self._total(functools.reduce(combine, by_element[0]))
        if kind != "Mean":
            return result
        count = self._apply("Mul", _Cell(self._length), _Cell(len(by_element[0])))
        return self._apply("Div", result, count)

    def _total(self, cell: _Cell) -> _Cell:
        """The sum of a cell's value over all the tensor's true elements."""
        term = cell.value
        if not isinstance(term, Symbol) or not term.is_tensor:
            return self._apply("Mul", _Cell(term), _Cell(self._length))
        if ("total", term) not in self._known:
            result = total(term.astype("float64"))
            self._known["total", term] = result.astype("int64") if term.dtype == "int64" else result
        return _Cell(self._known["total", term])

    def _product(self, node: _Node) -> Array:
        """A `MatMul` or a `Gemm`, as products and sums of cells."""
        (a, b, *bias), attributes = node.given, node.attributes
        a, b = (
            x.T if attributes.get(f"trans{name}") else x
            for name, x in zip("AB", (a, b), strict=True)
        )
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(f"{left.shape[-1]} features against {right.shape[-2]}")
        terms = self._map("Mul", left[..., :, :, None], right[..., None, :, :])
        result = self._along(terms, [terms.ndim - 2], functools.partial(self._fold, "Sum"))
        # A vector was given an axis above, which the result does not have.
        result = result.squeeze(tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1))
        scaled = [
            self._map("Mul", np.array(_Cell(attributes[key])), x) if key in attributes else x
            for key, x in zip(("alpha", "beta"), (result, *bias), strict=False)
        ]
        return self._map("Add", *scaled) if bias else scaled[0]


def _checker_context(model: onnx.ModelProto) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version = min(model.ir_version, onnx.IR_VERSION)
    context.opset_imports = opsets = {
        x.domain.removeprefix("ai.onnx"): x.version for x in model.opset_import
    }
    if opsets.get("", 0) < _OLDEST_OPSET:
        raise OptgraphError(f"the rule needs opset {_OLDEST_OPSET} or newer")
    return context


def _input_cells(value: onnx.ValueInfoProto, symbols: dict[str, Symbol], rows: int) -> Array:
    """The cells of an input, after a check of its declared shape. `rows` is 0 but for a buffer."""
    name, declared = value.name, value.type.tensor_type
    dims = [dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim]
    stack = [symbols[f"{name}.{row}"] for row in range(rows)] or [symbols[name]]
    if not stack[0].is_tensor:
        is_whole = declared.elem_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32)
        symbol = stack[0].astype("int64") if is_whole else stack[0]
        fits, cells = set(dims) <= {1}, np.full([1] * len(dims), _Cell(symbol))
    else:
        fits_a_buffer = not dims or (len(dims) == 2 and dims[0] in (None, rows))
        fits = fits_a_buffer if rows else len(dims) <= 1
        cells = np.array([[_Cell(x, element) for element in range(_PROBE)] for x in stack])
        cells = cells if rows else cells[0]
    if not fits:
        expected = "[N]" if stack[0].is_tensor else "[]"
        if rows:
            expected = f"[{rows}, N]"
        raise OptgraphError(f"the rule's input {name!r} should have the shape {expected}")
    return cells


def _constant_cells(array: Array) -> Array:
    numbers = (
        (array.astype(np.float64) if array.dtype.name in dtypes.FLOATS else array).ravel().tolist()
    )
    return np.array(list(map(_Cell, numbers)), object).reshape(array.shape)


def _mark_elements(cells: Array, shape: Array) -> Array:
    """Number the cells along each axis whose length in `shape` is the tensor's.

    The copies of a scalar along such an axis are elements of a tensor.
    """
    for axis, length in enumerate(shape.flat, cells.ndim - shape.size):
        if not length.is_length:
            continue
        for index in np.ndindex(cells.shape):
            cell: Any = cells[index]
            if cells.shape[axis] != _PROBE or cell.element not in (None, index[axis]):
                raise _Refusal("it combines different elements of a tensor")
            cells[index] = _Cell(cell.value, index[axis])
    return cells


def _constant_integers(cells: Array, with_lengths: bool = False) -> Array:
    """The numbers in constant cells. The tensor's length counts only `with_lengths`."""
    if any(isinstance(x.value, Symbol) or (x.is_length and not with_lengths) for x in cells.flat):
        raise _Refusal("its axes, shape or indices must be constant")
    return np.array([cell.value for cell in cells.flat], np.int64).reshape(cells.shape)


def _runs_along(cells: Array, axis: int) -> bool:
    """Whether a tensor's elements lie along this axis."""
    if not cells.size:
        return False
    lines = np.moveaxis(cells, axis, -1).reshape(-1, cells.shape[axis])
    return any(len({cell.element for cell in line} - {None}) > 1 for line in lines)


def _shape_or_size(cells: Array, op: str, attributes: dict[str, Any]) -> Array:
    """The result of `Shape` or `Size`, in which the probe's length stands for the true one."""
    along = [_runs_along(cells, axis) for axis in range(cells.ndim)]
    dims = [_Cell(n, is_length=flag) for n, flag in zip(cells.shape, along, strict=True)]
    if any(flag and n != _PROBE for n, flag in zip(cells.shape, along, strict=True)) or (
        op == "Size" and any(along) and cells.size != _PROBE
    ):
        raise _Refusal("only a single tensor can be measured")
    if op == "Size":
        return np.array(_Cell(cells.size, is_length=any(along)))
    return np.array(dims, object)[attributes.get("start") : attributes.get("end")]
