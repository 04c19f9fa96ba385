"""The kernels by which an exported library moves weights between train and eval mode.

A schedule-free rule evaluates at an average, which lies on the line through the weight p and one
of its slots, z. Either change of mode is one sweep,

    p = p + share (z - p)

in float64, with the share that the rule's `Modes` give. The sweep is an ONNX
function, which the code generator lowers like any other. It rounds as `Codec.nearest` does, and so
gives the bits of Python's `eval()` and `train()`.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from optgraph.base import dtypes
from optgraph.compiler.codecs import in_symbols
from optgraph.compiler.graph.builder import empty_graph
from optgraph.compiler.ir import primitives
from optgraph.format import codecs, contract
from optgraph.format.artifact import digest
from optgraph.format.codecs.split import UNITS, Split16
from optgraph.format.contract import Role
from optgraph.format.plan import Argument, Kernel
from optgraph.format.spec import Spec
from optgraph.format.traits import Modes
from optgraph.language.symbolic import Symbol, clamp, equal, is_finite, where

_FUNCTION = "change_mode"
# Added to a small float32 and taken away again, it rounds that to a whole number, ties to even.
_WHOLE_NUMBERS = 1.5 * 2**23


@dataclass(frozen=True)
class ModeKernel:
    """A sweep, and the model that holds its function."""

    kernel: Kernel
    graph: bytes


@dataclass(frozen=True)
class ModeChange:
    """How one parameter changes its mode."""

    index: int
    to_train: ModeKernel
    to_eval: ModeKernel
    # The kernels' arguments: the weight, its codec's parts and the slot, by their names in the
    # graph, and then these hyperparameters of its group.
    tensors: list[str]
    keys: tuple[str, ...]


def mode_changes(spec: Spec) -> list[ModeChange]:
    """One for each parameter whose rule has two modes."""
    if not spec.optimizer:
        return []
    storages = codecs.storages(spec)
    dtype_of = {tensor.name: tensor.dtype for tensor in contract.state_tensors(spec)}
    changes = []
    for index, parameter in enumerate(spec.parameters):
        group = spec.groups[parameter.group]
        modes = group.traits.modes
        if modes is None:
            continue
        codec, stored = storages[Role.PARAM.of(parameter.name)]
        tensors = [*stored, contract.tensor_name(modes.towards, parameter.name)]
        types, keys = tuple(dtype_of[name] for name in tensors), tuple(group.hyper)
        to_train = _kernel(modes, codec, types, keys, is_training=True)
        to_eval = _kernel(modes, codec, types, keys, is_training=False)
        changes.append(ModeChange(index, to_train, to_eval, tensors, keys))
    return changes


@functools.cache
def _kernel(
    modes: Modes,
    codec: codecs.Codec,
    types: tuple[str, ...],
    keys: tuple[str, ...],
    is_training: bool,
) -> ModeKernel:
    """The sweep into one mode, for tensors of these dtypes and a group with these keys."""
    body = empty_graph(_FUNCTION)
    body.opset_imports[contract.DOMAIN] = 1

    def new_input(dtype: str, is_tensor: bool) -> Symbol:
        value = ir.Value(name=f"input{len(body.inputs)}")
        body.inputs.append(value)
        return Symbol(body, value, dtype, is_tensor)

    *stored, towards = (new_input(dtype, is_tensor=True) for dtype in types)
    numbers = {key: new_input("float64", is_tensor=False) for key in keys}
    share = modes.share(numbers, is_training)

    old = in_symbols(codec).decode(*stored).astype("float64")
    # An infinite weight stays as it is.
    distance = where(equal(abs(old), np.inf), 0, towards - old)
    parts = _encode_to_nearest(codec, old + distance * share, stored)
    body.outputs.extend(part.value for part in parts)

    called = sorted({node.op_type for node in body if node.domain})
    functions = [ir.serde.deserialize_function(primitives.definition(name)) for name in called]
    functions.append(ir.Function(contract.DOMAIN, _FUNCTION, graph=body, attributes=[]))
    model = ir.Model(empty_graph("modes"), ir_version=contract.IR_VERSION, functions=functions)
    graph = bytes(ir.to_proto(model).SerializeToString(deterministic=True))

    arguments = [Argument("tensor", dtype) for dtype in types]
    arguments += [Argument("scalar", "float64") for _ in keys]
    identity = digest(graph + repr(arguments).encode())
    writes = tuple(range(len(stored)))
    return ModeKernel(
        Kernel(f"mode_{identity}", "sweep", _FUNCTION, tuple(arguments), writes, identity), graph
    )


def _encode_to_nearest(codec: codecs.Codec, value: Symbol, stored: list[Symbol]) -> list[Symbol]:
    """A float64 value as the tensors that store it, which have the dtypes of `stored`."""
    if isinstance(codec, Split16):
        parts = _split_to_nearest(value.astype("float32"), stored[1].dtype)
    else:
        parts = in_symbols(codec).encode(value, stored[0].dtype, _round_to_nearest)
    return [part.astype(like.dtype) for part, like in zip(parts, stored, strict=True)]


def _round_to_nearest(value: Symbol, dtype: str) -> Symbol:
    """Round as NumPy's `astype` does: to float16 at once, and to bfloat16 through float32."""
    if (value.dtype, dtype) != ("float64", "float16"):
        return value.astype(dtype)
    # A kernel's cast goes through float32, which can turn a value near a tie into that tie. So find
    # the float16 on either side of it, and compare with their midpoint.
    single = value.astype("float32")
    inner = (single * (1 - 2.0**-20)).astype(dtype).astype("float32")
    outer = (single * (1 + 2.0**-20)).astype(dtype).astype("float32")
    first_too_large = 2.0 ** dtypes.LIMITS[dtype].maxexp
    midpoint = (abs(inner) + clamp(abs(outer), high=first_too_large)) * 0.5
    chosen = where(abs(value) < midpoint, inner, where(abs(value) > midpoint, outer, single))
    return chosen.astype(dtype)


def _split_to_nearest(value: Symbol, rest_dtype: str) -> tuple[Symbol, ...]:
    """A float32 as the bfloat16 that a cast gives, and the nearest rest."""
    upper = value.astype("bfloat16")
    wide = upper.astype("float32")
    # The primitive takes a tie away from zero and the cast to even, so the signs can differ.
    low_bits = primitives.call("lower_half_int16", value).astype("float32")
    rest = where(abs(wide) < abs(value), abs(low_bits), low_bits)
    rest = where(is_finite(wide) & (abs(wide) > 0), rest, 0)
    units = (rest * (1 / UNITS[rest_dtype]) + _WHOLE_NUMBERS) - _WHOLE_NUMBERS
    limits = np.iinfo(rest_dtype)
    return upper, clamp(units, limits.min, limits.max)
