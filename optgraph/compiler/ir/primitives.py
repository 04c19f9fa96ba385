"""Functions of standard operators that stay calls in `step.onnx`.

Kernels and `verify` know each by its body, and kernels have a quicker form of it in operations on
bits. Compiled folders hold these bodies, so none may ever change.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from optgraph.compiler.ir import blocks, halves, linear_blocks, rounding
from optgraph.format.codecs import eight_bit, linear, split
from optgraph.format.contract import DOMAIN
from optgraph.language.symbolic import Symbol

if TYPE_CHECKING:
    import onnx


class Packing(NamedTuple):
    """A primitive that packs or unpacks state, with the dtypes of its inputs and its result."""

    # One of the functions of `halves.py`, `blocks.py` and `linear_blocks.py`, and its switches.
    work: Callable[..., Symbol]
    switches: tuple[str | int, ...]
    inputs: dict[str, str]
    result: str


_SINGLE, _NARROW, _SCALES = {"x": "float32"}, {"x": "bfloat16"}, {"scales": "int32"}
PACKINGS = {
    "upper_half": Packing(halves.upper_half, (), _SINGLE, "bfloat16"),
    "linear_places": Packing(
        linear_blocks.linear_places, (), _NARROW | _SCALES | {"old": "int8"}, "float32"
    ),
    "linear_values": Packing(
        linear_blocks.linear_values, (), {"codes": "int8"} | _SCALES, "float32"
    ),
}
# Those that give one number for each block, with the digits of the levels in it.
SCALE_DIGITS = {"block_scales": eight_bit.DIGITS, "linear_scales": linear.DIGITS}
for _name, _digits in SCALE_DIGITS.items():
    PACKINGS[_name] = Packing(blocks.block_scales, (_digits,), _NARROW, "int32")
for _rest in split.UNITS:
    PACKINGS[f"lower_half_{_rest}"] = Packing(halves.lower_half, (_rest,), _SINGLE, _rest)
    PACKINGS[f"join_halves_{_rest}"] = Packing(
        halves.join_halves, (), {"upper": "bfloat16", "rest": _rest}, "float32"
    )
for _code in eight_bit.LARGEST:
    PACKINGS[f"block_codes_{_code}"] = Packing(
        blocks.block_codes, (_code,), _NARROW | _SCALES, _code
    )
    PACKINGS[f"block_values_{_code}"] = Packing(
        blocks.block_values, (), {"codes": _code} | _SCALES, "bfloat16"
    )
ROUNDINGS = {name: grid for grid, name in rounding.NAMES.items()}
NAMES = (*ROUNDINGS, *PACKINGS)


def result_type(name: str) -> str:
    return rounding.GRIDS[ROUNDINGS[name]].dtype if name in ROUNDINGS else PACKINGS[name].result


def call(name: str, *operands: Symbol) -> Symbol:
    """Add a call of a primitive to the graph of its operands."""
    import onnx_ir as ir

    node = ir.Node(DOMAIN, name, [x.value for x in operands], graph=operands[0].graph)
    return Symbol(operands[0].graph, node.outputs[0], result_type(name), is_tensor=True)


@functools.cache
def definition(name: str) -> "onnx.FunctionProto":
    """A primitive's ONNX function. It is shared, so do not change it."""
    import onnx_ir as ir

    if name in ROUNDINGS:
        return rounding.definition(ROUNDINGS[name])
    work, switches, inputs, _ = PACKINGS[name]
    body = ir.Graph([ir.Value(name=x) for x in inputs], [], nodes=[])
    body.opset_imports[""] = rounding.OPSET
    formals = (Symbol(body, x, inputs[str(x.name)], is_tensor=True) for x in body.inputs)
    body.outputs.append(work(*switches, *formals).value)
    return ir.serde.serialize_function(ir.Function(DOMAIN, name, graph=body, attributes=[]))


def defined_in(model: "onnx.ModelProto") -> dict[str, str]:
    """Which primitive each of a model's functions is, if any. An edited one is none."""
    return {
        function.name: name
        for function in model.functions
        if function.domain == DOMAIN and any(node.op_type == "Floor" for node in function.node)
        for name in NAMES
        if len(function.node) == len(definition(name).node)
        and canonical(function) == canonical(definition(name))
    }


def canonical(function: "onnx.FunctionProto") -> list[object]:
    """A function's nodes with numbers for their names, so that equal work compares equal."""
    from onnx import helper, numpy_helper

    numbers = {name: number for number, name in enumerate(function.input)}
    work: list[object] = [len(numbers)]
    for node in function.node:
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            array = numpy_helper.to_array(attributes["value"])
            attributes["value"] = (array.dtype.name, array.shape, array.tobytes())
        work.append((node.domain, node.op_type, attributes, list(map(numbers.get, node.input))))
        numbers |= {name: len(numbers) + place for place, name in enumerate(node.output)}
    return [*work, list(map(numbers.get, function.output))]
