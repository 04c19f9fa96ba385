"""Find the numbers that keep a user's rule from magnifying a subnormal state.

A *guard* is what a rule adds to a divisor, clamps it at, or compares a state with. While all its
guards are large, a subnormal state may be stored as 0. A guard is known by its place, not its name:

    m / (sqrt(v) + delta)       "delta"
    m / sqrt(v + 1e-30)         1e-30
    m / sqrt(v), or sign(m)     0.0, as for any form that is not known here
"""

import base64
import functools
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from optgraph.base import dtypes
from optgraph.format.contract import CUSTOM_SLOT, OVERALL
from optgraph.format.spec import Rule
from optgraph.language.definition import Guards

# A hyperparameter's name, or a constant.
Guard = str | float

_COPIES = ("Identity", "Cast", "CastLike", "Expand", "Reshape", "Unsqueeze", "Squeeze")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_JUMPS = ("Sign", "Floor", "Ceil", "Mod")
# A constant of this size hides a subnormal number's root in any type.
_AMPLE = 1e-12


@functools.cache
def guards_of(rule: Rule, hyperparameters: tuple[str, ...]) -> Guards:
    """The hyperparameters that guard a custom rule's states, or None if a state is unguarded."""
    assert rule.graph
    if rule.has_linear_algebra:
        return None  # A decomposition brings any matrix to full size.
    model = onnx.ModelProto.FromString(base64.b64decode(rule.graph))
    graph = _Graph(onnx.inliner.inline_local_functions(model).graph, rule, hyperparameters)
    found = list(graph.guards())
    if any(isinstance(x, float) and abs(x) < _AMPLE for x in found):
        return None
    return tuple(dict.fromkeys(x for x in found if isinstance(x, str)))


class _Graph:
    """A rule's graph, with its known numbers and the values that depend on its states."""

    def __init__(self, graph: onnx.GraphProto, rule: Rule, numbers: tuple[str, ...]) -> None:
        self._nodes = graph.node
        self._makers = {name: node for node in graph.node for name in node.output}
        self._numbers: dict[str, Guard] = {}
        for tensor in graph.initializer:
            self._add_constant(tensor.name, numpy_helper.to_array(tensor))
        self._numbers |= {name: name for name in numbers}
        # The values that depend on a state, and those that depend on any tensor.
        self._of_state = {slot.removeprefix(CUSTOM_SLOT) for slot in rule.slots}
        self._of_state |= {x.name for x in graph.input if x.name.startswith(OVERALL)}
        self._of_state |= {*rule.scalars, *rule.overall}
        self._of_tensor = self._of_state | {"param", "grad"}
        for node in graph.node:
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                is_tensor = isinstance(value, onnx.TensorProto)
                array = numpy_helper.to_array(value) if is_tensor else np.array(value)
                self._add_constant(node.output[0], array)
            elif node.op_type in _COPIES and node.input[0] in self._numbers:
                self._numbers[node.output[0]] = self._numbers[node.input[0]]
            elif node.op_type not in ("Shape", "Size"):
                for values in (self._of_state, self._of_tensor):
                    if values.intersection(node.input):
                        values.update(node.output)

    def guards(self) -> Iterator[Guard]:
        """The guard at each node that could magnify a tiny state."""
        for node in (x for x in self._nodes if x.output[0] in self._of_state):
            op, first, last = node.op_type, node.input[0], node.input[-1]
            if op in ("Div", "Reciprocal", "Log"):
                if last in self._of_tensor or last in self._numbers:
                    yield self._floor_of(last)
            elif op == "Pow":
                exponent = self._numbers.get(last)
                if not (isinstance(exponent, float) and exponent >= 0.5):
                    yield self._floor_of(first)
            elif op == "Mul":
                factors = map(self._numbers.get, node.input)
                yield from (1 / x for x in factors if isinstance(x, float) and x)
            elif op in _COMPARISONS:
                yield self._numbers.get(last, self._numbers.get(first, 0.0))
            elif op in _JUMPS or (op == "Cast" and not _casts_to_float(node)):
                yield 0.0

    def _floor_of(self, name: str) -> Guard:
        """What keeps a value away from 0."""
        node = self._makers.get(name)
        if name in self._numbers or node is None:
            return self._numbers.get(name, 0.0)
        op, inputs = node.op_type, node.input
        limits = {"Clip": inputs[1:2], "Where": inputs[1:2]}
        if op in ("Add", "Sum", "Max", *limits):
            return next(
                (self._numbers[x] for x in limits.get(op, inputs) if x in self._numbers), 0.0
            )
        if op in (*_COPIES, "Sqrt", "Abs"):
            return self._floor_of(inputs[0])
        return 0.0

    def _add_constant(self, name: str, array: dtypes.Array) -> None:
        if array.size == 1:
            self._numbers[name] = float(array.item())


def _casts_to_float(node: onnx.NodeProto) -> bool:
    to = next(x.i for x in node.attribute if x.name == "to")
    return helper.tensor_dtype_to_np_dtype(to).name in dtypes.FLOATS
