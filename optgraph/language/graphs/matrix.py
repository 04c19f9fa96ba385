"""A matrix rule's ONNX graph over one [rows, columns] matrix, retraced as symbols."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optgraph.base.errors import OptgraphError
from optgraph.format.contract import DOMAIN
from optgraph.format.spec import Rule
from optgraph.language import linear_algebra, sums
from optgraph.language.graphs.elementwise import elementwise, kind_of
from optgraph.language.symbolic import Symbol, filled, sqrt

_SUMS = ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2")


@dataclass(frozen=True)
class _Shape:
    """The result of `Shape`, which only a few operators can take."""

    of: Symbol


def run_on_matrices(
    graph: onnx.GraphProto,
    symbols: Mapping[str, Symbol],
    rule: Rule,
    is_bare: bool,
    routines: Mapping[str, str],
) -> dict[str, Any]:
    """Run a matrix rule's graph on symbols. Returns each value: a symbol, or a constant.

    `routines` has the routine of each function of linear algebra that the graph may call.
    """
    values: dict[str, Any] = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    values |= {x.name: symbols[x.name] for x in graph.input if x.name in symbols}
    tracer = _Tracer(symbols["param"], rule, is_bare)
    for node in graph.node:
        try:
            given = [values[name] if name else None for name in node.input]
            if node.domain == DOMAIN and node.op_type in routines:
                matrices = (_matrix(x).astype(symbols["param"].dtype) for x in given)
                results = linear_algebra.call(routines[node.op_type], *matrices)
                values.update(zip(node.output, results, strict=False))
                continue
            if node.domain not in ("", "ai.onnx"):
                raise NotImplementedError("only standard operators are supported")
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            values[node.output[0]] = tracer.run(node.op_type, given, attributes)
        except (NotImplementedError, ValueError, TypeError, LookupError) as error:
            name = node.name or node.output[0]
            raise OptgraphError(f"the rule's node {name!r} ({node.op_type}): {error}") from None
    return values


class _Tracer:
    def __init__(self, p: Symbol, rule: Rule, is_bare: bool) -> None:
        self._p, self._is_split, self._is_bare = p, rule.is_split, is_bare
        # The graph is one matrix's, so in a batch a sum of all elements is still one for each.
        self._all_axes = (0, 1) if rule.switches.get("batch_axes") else None

    def run(self, op: str, given: list[Any], attributes: dict[str, Any]) -> Any:
        """The result of one operator, from its inputs. An input that was left out is None."""
        if op == "Constant":
            ((kind, value),) = attributes.items()
            return numpy_helper.to_array(value) if kind == "value" else np.array(value)
        x = given[0]
        if op == "Identity":
            return x
        if op == "Shape" and not attributes:
            return _Shape(_matrix(x))
        if op == "Gather" and isinstance(x, _Shape):
            return sums.length(x.of, _operand(given[1]))
        if op == "Size":
            return self._count(_matrix(x), self._all_axes)
        if op == "Expand" and isinstance(given[1], _Shape):
            return filled(given[1].of, _operand(x))
        if op == "Transpose" or (op == "Einsum" and attributes["equation"] == b"...ij->...ji"):
            return _matrix(x) if attributes.get("perm") == [0, 1] else _matrix(x).T
        if op == "MatMul":
            return _matrix(x) @ _matrix(given[1])
        if op in _SUMS:
            return self._sum(op, given, attributes)
        if op == "CastLike":
            return self._map("Cast", x, to=kind_of(_operand(given[1])))
        if op == "Clip":
            for limit, bound in zip(("Max", "Min"), given[1:], strict=False):
                if bound is not None:
                    x = self._map(limit, x, bound)
            return x
        return self._map(op, *given, **attributes)

    def _map(self, op: str, *operands: Any, **attributes: Any) -> Any:
        if op in ("Gather", "Slice", "Reshape", "Gemm", "Einsum", "ReduceMax", "ReduceMin"):
            raise NotImplementedError("this operator cannot be lowered in a matrix rule")
        return elementwise(op, list(map(_operand, operands)), attributes, self._p)

    def _sum(self, op: str, given: list[Any], attributes: dict[str, Any]) -> Symbol:
        listed = attributes.get("axes", []) if len(given) == 1 or given[1] is None else given[1]
        axes = tuple(map(int, np.ravel(listed)))
        if attributes.get("noop_with_empty_axes") or (
            len({axis % 2 for axis in axes}) == 1 and not attributes.get("keepdims", 1)
        ):
            raise NotImplementedError("a sum along one axis must keep it, with keepdims=1")
        # In a bare graph, a sum along both axes may serve as a scalar.
        keeps_axes = len({n % 2 for n in axes}) == 1 or (bool(axes) and not self._is_bare)
        x, axis = _matrix(given[0]), axes if keeps_axes else self._all_axes
        term = x.astype("float64")
        if op in ("ReduceSumSquare", "ReduceL2"):
            term = term * term
        elif op == "ReduceL1":
            term = abs(term)
        result = sums.wide_total(term, axis)
        if op == "ReduceMean":
            result = result / self._count(x, axis)
        elif op == "ReduceL2":
            result = sqrt(result)
        return result.astype(self._p.dtype) if result.is_tensor else result

    def _count(self, x: Symbol, axis: sums.Axes | None) -> Symbol:
        # A scalar state sees a tensor only through its sums.
        if axis is None and self._is_split:
            return sums.wide_total(filled(x, 1))
        return sums.count(x, axis)


def _matrix(x: object) -> Symbol:
    if not isinstance(x, Symbol) or not x.extent:
        raise NotImplementedError("it takes a matrix that comes of the rule's inputs")
    return x


def _operand(x: Any) -> Any:
    """A symbol as it is, and a constant as a Python number."""
    if isinstance(x, _Shape) or (isinstance(x, np.ndarray) and math.prod(x.shape) != 1):
        raise NotImplementedError("a matrix rule's constants must be single numbers")
    return x.item() if isinstance(x, np.ndarray) else x
