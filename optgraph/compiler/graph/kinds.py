"""Work once for each kind of tensor: optimise the step of one of each, then repeat its calls.

That step has its small vectors at their full length, and each call finds its entries by its
tensor's number. So another tensor's call differs only in its names and in that number.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import numpy_helper

from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import NEXT, key_of, owner_of
from optgraph.format.plan import SCALARS
from optgraph.format.spec import Spec

Item = TypeVar("Item")
# The indices of each kind's parameters, under that of the last one, which stands for them all.
Kinds: TypeAlias = dict[int, list[int]]


def kinds_of(spec: Spec) -> Kinds:
    """Sort the parameters into kinds, within which the graph differs only in names."""
    rules: dict[Hashable, int] = {}
    groups = [rules.setdefault((x.rule, *x.hyper), len(rules)) for x in spec.groups]
    kinds: dict[Hashable, list[int]] = {}
    for index, p in enumerate(spec.parameters):
        form = None
        if p.matrices:
            is_tall = p.matrices.is_tall(p.shape) if p.size else None
            form = p.matrices, len(p.shape), is_tall
        gradient = p.grad_dtype, p.is_sparse
        key = groups[p.group], p.dtype, gradient, form, *p.slots.items(), *p.rows.items()
        kinds.setdefault(key, []).append(index)
    return {members[-1]: members for members in kinds.values()}


def repeat_for_all(sample: onnx.ModelProto, spec: Spec, kinds: Kinds) -> onnx.ModelProto:
    """The whole step's graph, from that of a sample with one tensor of each kind."""
    model = onnx.ModelProto()
    model.CopyFrom(sample)
    for field in ("input", "output", "node", "value_info"):
        model.graph.ClearField(field)
    _Repeater(sample.graph, spec, kinds).fill(model.graph)
    return model


def require_any_count(sample: onnx.ModelProto) -> None:
    """Refuse a sample graph whose scalar work holds a vector, or one tensor's place in a vector.

    Its kernels would be wrong for other tensors. Such a constant must be a `Listing`.
    """
    inputs = {value.name for value in sample.graph.input}
    fixed = [x.name for x in sample.graph.initializer if x.dims and x.name not in inputs]
    for function in sample.functions:
        if function.name.startswith(SCALARS):
            literals = {node.output[0] for node in function.node if node.op_type == "Constant"}
            gathers = (node for node in function.node if node.op_type == "Gather")
            fixed += [node.output[0] for node in gathers if node.input[1] in literals]
    if fixed:
        raise OptgraphError(f"cannot lower {fixed[0]!r}: it depends on the number of tensors")


class _Repeater:
    """Copies a sample's graph, with each tensor's inputs and calls once for all of its kind."""

    def __init__(self, sample: onnx.GraphProto, spec: Spec, kinds: Kinds) -> None:
        self._sample, self._parameters, self._kinds = sample, spec.parameters, kinds
        numbers = {spec.parameters[index].name: index for index in kinds}
        # Each value that belongs to a tensor of the sample, and that tensor's number.
        self._owners: dict[str, int] = {}
        for value in (*sample.input, *sample.output):
            plain = value.name.removeprefix(NEXT)
            if contract.is_tensor(plain) and owner_of(plain) in numbers:
                self._owners[value.name] = numbers[owner_of(plain)]
        # For the inputs and outputs among those, what comes before the tensor's name.
        self._prefixes: dict[str, str] = {
            x: x.removesuffix(spec.parameters[n].name) for x, n in self._owners.items()
        }
        arrays = ((x.name, numpy_helper.to_array(x)) for x in sample.initializer)
        # The constants that may be a tensor's row in the small vectors.
        self._rows = {name: int(x) for name, x in arrays if x.dtype == np.int64 and not x.ndim}
        self._used_rows = set[int]()

    def fill(self, graph: onnx.GraphProto) -> None:
        self._add_values(self._sample.input, graph.input)
        self._add_values(self._sample.output, graph.output)
        for node in self._sample.node:
            if (owner := self._owner_of(node)) is not None:
                self._owners |= dict.fromkeys(node.output, owner)
        for _, run in itertools.groupby(self._sample.node, lambda x: x.op_type):
            for node, index in self._repeated(run, self._owner_of):
                self._add_node(node, index, graph.node.add())
        read = {name for node in graph.node for name in node.input}
        for place in reversed(range(len(graph.initializer))):
            if (name := graph.initializer[place].name) in self._rows and name not in read:
                del graph.initializer[place]
        for row in sorted(self._used_rows):
            graph.initializer.add(
                name=f"row_{row}", data_type=onnx.TensorProto.INT64, int64_data=[row]
            )

    def _owner_of(self, node: onnx.NodeProto) -> int | None:
        """The number of the tensor that a node works on. A Concat gathers the sums of all."""
        owners = (self._owners[name] for name in node.input if name in self._owners)
        return None if node.op_type == "Concat" else next(owners, None)

    def _repeated(
        self, items: Iterable[Item], owner_of: Callable[[Item], int | None]
    ) -> Iterator[tuple[Item, int | None]]:
        """Each item with None if it is shared, and else once with the number of each alike tensor.

        A run of items that have owners is repeated as a whole, in the order of the tensors.
        """
        for is_shared, run in itertools.groupby(items, lambda x: owner_of(x) is None):
            if is_shared:
                yield from ((item, None) for item in run)
                continue
            own: dict[int, list[Item]] = {}
            for item in run:
                owner = owner_of(item)
                assert owner is not None
                own.setdefault(owner, []).append(item)
            for index, owner in sorted((n, x) for x in own for n in self._kinds[x]):
                yield from ((item, index) for item in own[owner])

    def _name(self, name: str, index: int) -> str:
        """The name that a value of the sample has for the tensor `index`."""
        if name in self._prefixes:
            return self._prefixes[name] + self._parameters[index].name
        return f"{name}_{index}" if name in self._owners else name

    def _add_values(self, values: Sequence[onnx.ValueInfoProto], repeated: Any) -> None:
        """Add the sample's inputs or outputs to the protobuf list `repeated`, for every tensor."""
        types: dict[Hashable, onnx.TypeProto] = {}
        slots = {x: key_of(x.removeprefix(NEXT)) for x in self._prefixes}
        named = [(value.name, value) for value in values]
        for (name, value), index in self._repeated(named, lambda x: self._owners.get(x[0])):
            if index is None:
                repeated.append(value)
                continue
            parameter = self._parameters[index]
            key = value.type.tensor_type.elem_type, parameter.shape_of(slots[name])
            if key not in types:
                types[key] = onnx.helper.make_tensor_type_proto(*key)
            repeated.add(name=self._prefixes[name] + parameter.name, type=types[key])

    def _add_node(self, node: onnx.NodeProto, index: int | None, copy: onnx.NodeProto) -> None:
        """Make `copy` the node as the tensor `index` has it. None stands for a shared node."""
        copy.CopyFrom(node)
        if index is None:
            sums = self._repeated(node.input, self._owners.get)
            copy.input[:] = [x if n is None else self._name(x, n) for x, n in sums]
            return
        owner, inputs = self._owner_of(node), list(node.input)
        for place, name in enumerate(inputs):
            if name in self._owners:
                inputs[place] = self._name(name, index)
            elif self._rows.get(name) == owner:
                inputs[place] = f"row_{index}"
                self._used_rows.add(index)
        copy.name = f"{node.name}_{index}"
        copy.input[:], copy.output[:] = inputs, [self._name(x, index) for x in node.output]
