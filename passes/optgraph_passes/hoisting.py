"""Move scalar work out of the per-element path.

A sweep that computes `lr / (1 - beta ** t) * m` for each element becomes one that reads a finished
factor. The factors of all tensors are computed before it, as one vector.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from optgraph_passes._analysis import (
    ELEMENTWISE,
    IsTensor,
    Tensors,
    closing_work,
    constant_value,
    inputs_of,
    is_op,
)
from optgraph_passes._rewriting import (
    add_function,
    call,
    clone,
    constant_node,
    name_like,
    substitute,
)


@dataclass(frozen=True)
class _Column:
    """One scalar argument over all calls: a shared value, or an entry of a vector for each."""

    source: ir.Value
    indices: tuple[int, ...] | None = None


class HoistScalars(ir.passes.InPlacePass):
    """The scalar part of a function over tensors runs once, ahead of all its calls.

    It runs on whole vectors, so its node count does not grow with the number of tensors. Each call
    then takes the number of its entries as an argument, and reads its finished scalars by that.
    It leaves a function alone if:

    1. a scalar argument is neither the same in all calls nor an entry of the same vector;
    2. its scalar part is not element-wise;
    3. other work on tensors depends on the result of one of its calls;
    4. one of its calls takes entries at different places.

    Args:
        is_tensor: Says, by name, which inputs of the graph are tensors of the model.
        whole_vectors: Compute all entries, and not just those up to the last that a call reads.
            The graph then holds no count of tensors, but the vectors that one function takes must
            be equally long.
    """

    def __init__(self, is_tensor: IsTensor, whole_vectors: bool = False) -> None:
        self._is_tensor, self._whole_vectors = is_tensor, whole_vectors

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        tensors = Tensors(model, self._is_tensor)
        calls: dict[ir.OperatorIdentifier, list[ir.Node]] = {}
        for node in model.graph:
            if node.op_identifier() in model.functions and node.outputs[0] in tensors:
                calls.setdefault(node.op_identifier(), []).append(node)
        closing = closing_work(model.graph, tensors)
        successors: dict[ir.Value, ir.Value] = {}
        replaced: list[ir.Node] = []
        for identifier, old_calls in calls.items():
            readers = (use.node for x in old_calls for value in x.outputs for use in value.uses())
            if not closing.issuperset(readers):
                continue
            new_calls = _hoist(
                model, model.functions[identifier], old_calls, tensors, self._whole_vectors
            )
            for old, new in zip(old_calls, new_calls, strict=False):
                successors.update(zip(old.outputs, new.outputs, strict=True))
                replaced.append(old)
        substitute(model.graph, successors)
        model.graph.remove(replaced, safe=True)
        if replaced:  # The new calls are at the end, and their readers must follow them.
            last = [node for node in model.graph if node in closing]
            model.graph.remove(last)
            model.graph.extend(last)
        return ir.passes.PassResult(model, bool(replaced))


def _hoist(
    model: ir.Model,
    function: ir.Function,
    calls: list[ir.Node],
    tensors: Tensors,
    whole_vectors: bool,
) -> list[ir.Node]:
    """Append a function's scalar part to the graph, and the calls that replace `calls`.

    Returns those calls, or none if the function is left alone.
    """
    positions = [index for index, value in enumerate(calls[0].inputs) if value in tensors]
    operands = [function.inputs[index] for index in positions]
    # Scalars that come from sums of these tensors stay too.
    inner = _dependents(set(operands), list(function))
    sweep = [node for node in function if any(value in inner for value in node.inputs)]
    scalar_part = [node for node in function if not any(value in inner for value in node.inputs)]
    found = {
        formal: _column([inputs_of(node)[index] for node in calls])
        for index, formal in enumerate(function.inputs)
        if index not in positions
    }
    columns = {formal: column for formal, column in found.items() if column}
    places = {column.indices for column in columns.values() if column.indices}
    if (
        not columns
        or len(places) > 1
        or len(columns) < len(found)
        or not all(is_op(node, "Constant", *ELEMENTWISE) for node in scalar_part)
        or not all(value in inner for value in function.outputs)
    ):
        return []

    rows = places.pop() if places else (0,) * len(calls)
    length = None if whole_vectors else max(rows) + 1
    outer, by_row = _append_scalar_part(model.graph, columns, scalar_part, length)
    varying = _dependents(set(columns), scalar_part)
    needed = list(dict.fromkeys(v for node in sweep for v in inputs_of(node) if v in varying))

    copies = {value: ir.Value() for value in (*operands, *needed)}
    row = ir.Value()
    formals = [*copies.values(), row]
    body = [clone(node, copies) for node in scalar_part if node.outputs[0] not in varying]
    for value in needed:
        if value in by_row:
            body.append(ir.node("Gather", [copies[value], row]))
            copies[value] = body[-1].outputs[0]
    body += [clone(node, copies) for node in sweep]
    outputs = [copies[value] for value in function.outputs]
    names = [value.name if value.is_graph_input() else "scalar" for value in (*operands, *needed)]
    names += ["row", *(value.name for value in function.outputs)]
    name_like([*formals, *outputs], map(str, names))

    name = function.name
    del model.functions[function.identifier()]
    hoisted = add_function(model, name, formals, outputs, body)
    hoisted.doc_string = function.doc_string
    new_calls = []
    for number, old in zip(rows, calls, strict=True):
        row_number = constant_node(np.int64(number))
        arguments = [inputs_of(old)[index] for index in positions]
        arguments += [*(outer[value] for value in needed), row_number.outputs[0]]
        new_calls.append(call(hoisted, arguments))
        model.graph.extend([row_number, new_calls[-1]])
    return new_calls


def _column(arguments: list[ir.Value]) -> _Column | None:
    """Describe one argument over all calls, or give None if it has neither form of `_Column`."""
    entries = [entry for entry in map(_entry, arguments) if entry]
    if len(entries) == len(arguments) and len({vector for vector, _ in entries}) == 1:
        return _Column(entries[0][0], tuple(index for _, index in entries))
    return _Column(arguments[0]) if len(set(arguments)) == 1 else None


def _entry(value: ir.Value) -> tuple[ir.Value, int] | None:
    """The vector and the constant index that a value is gathered from, if it is."""
    node = value.producer()
    if node is None or not is_op(node, "Gather"):
        return None
    vector, index = inputs_of(node)
    number = constant_value(index)
    return None if number is None or number.ndim or number < 0 else (vector, int(number))


def _append_scalar_part(
    graph: ir.Graph, columns: dict[ir.Value, _Column], nodes: list[ir.Node], length: int | None
) -> tuple[dict[ir.Value, ir.Value], set[ir.Value]]:
    """Each scalar's counterpart in the graph, and which of them are vectors.

    Those have `length` entries, or with None as many as the vectors that they come from.
    """
    outer: dict[ir.Value, ir.Value] = {}
    every = None if length is None else constant_node(np.arange(length, dtype=np.int64))
    if every:
        graph.append(every)
    for formal, column in columns.items():
        outer[formal] = column.source
        if column.indices is None:
            continue
        if every:
            graph.append(ir.node("Gather", [column.source, every.outputs[0]]))
        else:
            # A copy that stays, unlike an Identity: the vector itself may advance before the calls.
            graph.append(ir.node("Concat", [column.source], {"axis": 0}))
        outer[formal] = graph[-1].outputs[0]
    graph.extend([clone(node, outer) for node in nodes])
    return outer, _dependents({f for f, column in columns.items() if column.indices}, nodes)


def _dependents(values: set[ir.Value], nodes: list[ir.Node]) -> set[ir.Value]:
    """`values`, extended in place by all that `nodes` compute from them."""
    for node in nodes:
        if any(value in values for value in node.inputs):
            values.update(node.outputs)
    return values
