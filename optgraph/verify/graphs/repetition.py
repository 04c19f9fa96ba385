"""Whether a large graph only repeats what the graph of a sample of its tensors does.

Tensors are *alike* if they have one kind and group, and the graph cannot tell their shapes apart.
Every value of both graphs gets a number for the way in which it is computed, and alike tensors
count as one in that. If each output of the large graph has the number of its counterpart, and reads
no other tensor's inputs or entries, then a proof of the sample holds for all. None of this trusts
the compiler's own code for repeating calls.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from optgraph.base.dtypes import Array
from optgraph.compiler.graph.kinds import kinds_of
from optgraph.compiler.ir import primitives
from optgraph.compiler.ir.rounding import number_of
from optgraph.format import contract
from optgraph.format.contract import NEXT, Role, key_of, owner_of
from optgraph.format.spec import Spec, scales_shape
from optgraph.verify.graphs.interface import Interface


class _Value(NamedTuple):
    """A value of a graph, known by the number of the way in which it is computed."""

    number: int
    # The one tensor that it belongs to, if any.
    owner: str | None


class _Irregular(Exception):
    """A node mixes tensors in a way that no repetition does."""


def _shape_key(interface: Interface) -> Callable[[Sequence[int]], Hashable]:
    """A function from a shape to all that the graph can tell about it.

    That is the whole shape if the graph reads shapes. Otherwise it is the rank, and whether the
    tensor has no element, one, or more.
    """
    model, known = interface.model, primitives.defined_in(interface.model)
    bodies = [model.graph.node, *(x.node for x in model.functions if x.name not in known)]
    if interface.matrices or any(x.op_type in ("Shape", "Size") for body in bodies for x in body):
        return tuple
    return lambda shape: (len(shape), min(math.prod(shape), 2))


def alike_tensors(spec: Spec, interface: Interface) -> list[list[str]]:
    """The parameters' names, in lists that the graph should treat alike."""
    classes: dict[Hashable, list[str]] = {}
    seen = _shape_key(interface)
    for kind, members in kinds_of(spec).items():
        for index in members:
            p = spec.parameters[index]
            classes.setdefault((kind, p.group, seen(p.shape)), []).append(p.name)
    return list(classes.values())


def repeats(whole: Interface, sample: Interface, classes: Sequence[Sequence[str]]) -> bool:
    """Whether `whole` is shown to do for each tensor what `sample` does for its class.

    `sample` has the first tensor of each class. False does not mean that the graphs differ.
    """
    first = {name: members[0] for members in classes for name in members}
    if set(whole.tensors) != first.keys() or not _have_like_declarations(whole, sample, first):
        return False
    numbers: dict[Hashable, int] = {}
    try:
        mine, theirs = (_Numbering(x, first, numbers).outputs() for x in (whole, sample))
    except _Irregular:
        return False
    return mine == theirs


def _have_like_declarations(whole: Interface, sample: Interface, first: Mapping[str, str]) -> bool:
    """Whether two graphs have the same functions, and groups and constants that correspond.

    `first` maps each tensor of `whole` to its counterpart in `sample`.
    """
    parts = [
        (x.model.functions, x.model.opset_import, x.groups, x.running) for x in (whole, sample)
    ]
    groups, sampled_groups = whole.group_of(), sample.group_of()
    mine, theirs = _constant_arrays(whole), _constant_arrays(sample)
    places = {name: place for place, name in enumerate(sample.tensors)}
    counterparts = np.array([places[first[name]] for name in whole.tensors])

    def extends(long: Array, short: Array) -> bool:
        """Whether a constant means the same to each tensor as to its counterpart."""
        if long.dtype != short.dtype or long.ndim != short.ndim:
            return False
        if long.shape == short.shape or long.ndim != 1:
            return np.array_equal(long, short, equal_nan=long.dtype.kind == "f")
        if all(np.array_equal(x, np.arange(len(x))) for x in (long, short)):
            return True
        if len(short) == len(places) and np.array_equal(long, short[counterparts]):
            return True
        pairs = ((long, whole), (short, sample))
        return all(x.tolist() == list(map(number_of, one.tensors)) for x, one in pairs)

    return (
        parts[0] == parts[1]
        and all(groups[name] == sampled_groups[first[name]] for name in first)
        and all(whole.matrices.get(name) == sample.matrices.get(first[name]) for name in first)
        and mine.keys() == theirs.keys()
        and all(extends(mine[name], theirs[name]) for name in mine)
    )


def _is_index(interface: Interface, tensor: onnx.TensorProto) -> bool:
    """Whether a constant is one whole number, such as a tensor's row in the small vectors."""
    is_whole = tensor.data_type == onnx.TensorProto.INT64
    return is_whole and not tensor.dims and tensor.name not in interface.inputs


def _constant_keys(interface: Interface) -> dict[str, str | int]:
    """A key for each initializer but the indices, which two graphs can be matched by.

    An input keeps its name. A constant gets its position, since the number in its name depends on
    the other tensors.
    """
    constants = (x for x in interface.model.graph.initializer if not _is_index(interface, x))
    return {x.name: x.name if x.name in interface.inputs else n for n, x in enumerate(constants)}


def _constant_arrays(interface: Interface) -> dict[str | int, Array]:
    labels, constants = _constant_keys(interface), interface.model.graph.initializer
    return {labels[x.name]: numpy_helper.to_array(x) for x in constants if x.name in labels}


class _Numbering:
    """Numbers the values of a graph, so that those computed in the same way get one number.

    Both graphs share `numbers`. `first` maps each tensor to the first of its class.
    """

    def __init__(
        self, interface: Interface, first: Mapping[str, str], numbers: dict[Hashable, int]
    ) -> None:
        self._interface, self._first, self._numbers = interface, first, numbers
        self._rows = {name: row for row, name in enumerate(interface.tensors)}
        graph = interface.model.graph
        self._indices = {
            x.name: int(numpy_helper.to_array(x))
            for x in graph.initializer
            if _is_index(interface, x)
        }
        labels, seen = _constant_keys(interface), _shape_key(interface)
        self._values = {x.name: self._value(labels.get(x.name, x.name)) for x in graph.initializer}
        for name, x in interface.inputs.items():
            form: Hashable = name
            if owner := self._owner(name):
                own = interface.inputs[Role.PARAM.of(owner)].shape
                extent = {scales_shape(own): "blocks", own: "elements"}.get(x.shape, x.shape)
                form = key_of(name), first[owner], seen(own), extent
            self._values[name] = self._value((form, x.dtype), owner)
        for node in graph.node:
            self._add(node)

    def outputs(self) -> set[Hashable]:
        """The slot and the number of each output. Alike tensors give one entry between them."""
        found = set[Hashable]()
        for name in self._interface.outputs:
            value, owner = self._values[name], self._owner(name.removeprefix(NEXT))
            if value.owner != owner:
                raise _Irregular
            slot = (key_of(name.removeprefix(NEXT)), self._first[owner]) if owner else name
            found.add((slot, value.number))
        return found

    def _owner(self, name: str) -> str | None:
        return owner_of(name) if contract.is_tensor(name) and owner_of(name) in self._rows else None

    def _value(self, form: Hashable, owner: str | None = None) -> _Value:
        return _Value(self._numbers.setdefault(form, len(self._numbers)), owner)

    def _add(self, node: onnx.NodeProto) -> None:
        """Number the outputs of a node."""
        given = [self._values.get(name) or self._value(name) for name in node.input]
        owners = [x.owner for x in given if x.owner is not None]
        owner: str | None = None
        operands: Hashable
        if any(x.HasField("g") for x in node.attribute):
            raise _Irregular  # a subgraph reads values without naming them
        if node.op_type == "Concat" and owners:
            # A sum for each tensor, in the order of the small vectors.
            if len(owners) != len(given) or owners != self._interface.tensors:
                raise _Irregular
            operands = frozenset(x.number for x in given)
        elif len(set(owners)) > 1:
            raise _Irregular
        else:
            owner = next(iter(owners), None)
            operands = tuple(self._operand(*x, owner) for x in zip(node.input, given, strict=True))
        attributes = tuple(x.SerializeToString(deterministic=True) for x in node.attribute)
        call = self._value((node.domain, node.op_type, node.overload, attributes, operands)).number
        for place, name in enumerate(node.output):
            self._values[name] = self._value((call, place), owner)

    def _operand(self, name: str, value: _Value, owner: str | None) -> Hashable:
        """What identifies an operand of a node that works on the tensor `owner`."""
        if name not in self._indices:
            return value.number
        if owner is None:
            return "index", self._indices[name]
        if self._indices[name] != self._rows[owner]:
            raise _Irregular
        return "its own row"
