"""The front of a step graph, which says what a sparse gradient means.

The passes, the planner and `verify` work on a graph in which a table has a dense gradient and a
mask. `step.onnx` takes rows instead, and one call for each table turns them into those two:

    grad/w, named/w = scatter_rows(indices/w, values/w, param/w)

No kernel runs that call. A table's kernels walk the named rows, and so know both values unread.
"""

import functools
import json
from collections.abc import Mapping

import onnx
from onnx import helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.spec import BLOCK, scales_shape

_PREFIX = "scatter_rows"
_ONNX_TYPES = {name: helper.np_dtype_to_tensor_dtype(x) for name, x in dtypes.NUMPY.items()}
# Both scatters work on matrices, so that one function serves tables of any rank. The values are
# added in the order of the indices.
_BODY = """
<domain: "{domain}", opset_import: ["": {opset}]>
{name} (indices, values, param) => (grad, named{more_outputs}) {{
    shape = Shape(param)
    rows = Shape<end = 1>(param)
    wide = Cast<to = {wide}>(values)
    given = Flatten(wide)
    given_shape = Shape(given)
    row_length = Shape<start = 1>(given)
    flat_shape = Concat<axis = 0>(rows, row_length)
    one = Constant<value_ints = [1]>()
    column = Unsqueeze(indices, one)
    places = Expand(column, given_shape)

    false = Constant<value = bool {{0}}>()
    zero = Cast<to = {wide}>(false)
    zeros = Expand(zero, flat_shape)
    sums = ScatterElements<axis = 0, reduction = "add">(zeros, places, given)
    grad = Reshape<allowzero = 1>(sums, shape)

    true = Not(false)
    falses = Expand(false, flat_shape)
    trues = Expand(true, given_shape)
    marks = ScatterElements<axis = 0>(falses, places, trues)
    named = Reshape<allowzero = 1>(marks, shape)
    {more_nodes}
}}
"""
_BLOCK_NODES = f"""
    as_vector = Constant<value_ints = [-1]>()
    elements = Reshape(marks, as_vector)
    first = Constant<value_ints = [0]>()
    end = Shape(elements)
    block = Constant<value_ints = [{BLOCK}]>()
    named_blocks = Slice(elements, first, end, first, block)
"""


def sparse_in(model: onnx.ModelProto) -> dict[str, str]:
    """The dtype of each table's values, from a graph's metadata."""
    stored = {entry.key: entry.value for entry in model.metadata_props}
    try:
        listed = json.loads(stored.get(contract.SPARSE, "{}"))
        return {name: dtypes.FLOATS[dtype].name for name, dtype in listed.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OptgraphError(f"the graph's {contract.SPARSE} is malformed") from None


def with_front(masked: onnx.ModelProto) -> onnx.ModelProto:
    """The graph that takes rows, from the one that takes masks."""
    tables = sparse_in(masked)
    if not tables:
        return masked
    model = onnx.ModelProto()
    model.CopyFrom(masked)
    declared = {value.name: value for value in masked.graph.input}
    inputs, calls, functions = [], [], {}
    for name, value in declared.items():
        owner = owner_of(name)
        if role_of(name) is Role.GRAD and owner in tables:
            inputs += _row_inputs(owner, _shape_of(value), tables[owner])
            call, function = _call(owner, tables[owner], _has_blocks(owner, declared))
            calls.append(call)
            functions[function.name] = function
        elif role_of(name) is not Role.NAMED:
            inputs.append(value)
    del model.graph.input[:], model.graph.node[:]
    model.graph.input.extend(inputs)
    model.graph.node.extend([*calls, *masked.graph.node])
    model.functions.extend(functions.values())
    return model


def without_front(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph that takes masks. One that does so already is returned as it is.

    Raises `OptgraphError` if the front is not what `with_front` makes.
    """
    tables = sparse_in(model)
    declared = {value.name: value for value in model.graph.input}
    if not any(role_of(name) is Role.INDICES for name in declared):
        return model
    functions = {function.name: function for function in model.functions}
    calls = {node.input[0]: node for node in model.graph.node if _is_of_front(node)}
    inputs = []
    for name, value in declared.items():
        owner = owner_of(name)
        if role_of(name) not in (Role.INDICES, Role.VALUES):
            inputs.append(value)
            continue
        if owner not in tables or Role.PARAM.of(owner) not in declared:
            raise OptgraphError(f"the input {name!r} belongs to no sparse tensor")
        dtype, has_blocks = tables[owner], _has_blocks(owner, declared)
        shape = _shape_of(declared[Role.PARAM.of(owner)])
        call, function = _call(owner, dtype, has_blocks)
        found = calls.get(Role.INDICES.of(owner)), functions.get(function.name)
        if found != (call, function) or any(
            declared.get(x.name) != x for x in _row_inputs(owner, shape, dtype)
        ):
            raise OptgraphError(f"the graph's reading of the rows of {owner!r} has been edited")
        if role_of(name) is Role.INDICES:
            types = [dtypes.arithmetic_type(dtype), "bool", "bool"]
            shapes = [shape, shape, scales_shape(shape)]
            inputs += map(_declaration, call.output, types, shapes)

    masked = onnx.ModelProto()
    masked.CopyFrom(model)
    del masked.graph.input[:], masked.graph.node[:], masked.functions[:]
    masked.graph.input.extend(inputs)
    masked.graph.node.extend(node for node in model.graph.node if not _is_of_front(node))
    masked.functions.extend(x for x in model.functions if not x.name.startswith(_PREFIX))
    return masked


def _is_of_front(node: onnx.NodeProto) -> bool:
    return node.domain == contract.DOMAIN and node.op_type.startswith(_PREFIX) and bool(node.input)


def _has_blocks(owner: str, inputs: Mapping[str, object]) -> bool:
    return any(contract.is_scales(name) and owner_of(name) == owner for name in inputs)


def _shape_of(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)


def _declaration(name: str, dtype: str, shape: tuple[int | str, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _ONNX_TYPES[dtype], shape)


def _row_inputs(owner: str, shape: tuple[int, ...], dtype: str) -> list[onnx.ValueInfoProto]:
    count = f"rows of {owner}"
    return [
        _declaration(Role.INDICES.of(owner), "int64", (count,)),
        _declaration(Role.VALUES.of(owner), dtype, (count, *shape[1:])),
    ]


def _call(owner: str, dtype: str, has_blocks: bool) -> tuple[onnx.NodeProto, onnx.FunctionProto]:
    """A table's call, and the function that it calls."""
    function = _function(dtypes.arithmetic_type(dtype), has_blocks)
    inputs = [role.of(owner) for role in (Role.INDICES, Role.VALUES, Role.PARAM)]
    outputs = [Role.GRAD.of(owner), Role.NAMED.of(owner)]
    if has_blocks:
        outputs.append(contract.tensor_name(contract.NAMED_BLOCKS, owner))
    name = f"{_PREFIX}/{owner}"
    return helper.make_node(function.name, inputs, outputs, name, domain=contract.DOMAIN), function


@functools.cache
def _function(wide: str, has_blocks: bool) -> onnx.FunctionProto:
    text = _BODY.format(
        domain=contract.DOMAIN,
        opset=contract.OPSET,
        name=f"{_PREFIX}_{wide}_blocks" if has_blocks else f"{_PREFIX}_{wide}",
        wide=_ONNX_TYPES[wide],
        more_outputs=", named_blocks" if has_blocks else "",
        more_nodes=_BLOCK_NODES if has_blocks else "",
    )
    return onnx.parser.parse_function(text)
