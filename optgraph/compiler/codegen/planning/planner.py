"""Read an optimised step graph as a plan: its reductions, scalar work, sweeps and pipelines.

The graph's inputs are typed once, as they are read. From then on a call says which values of its
tensor it takes, and not which tensor that is:

    sweep(param/w, grad/w, m/w, rates, row_7)      a node of the graph, where w is tensor 7
    Call("sweep0", (param, grad, m), (its own entry of rates,))

Tensors whose calls are then equal are one kind, and kernels are chosen once for each such call.
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx
from onnx import NodeProto, numpy_helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codegen.planning.function import STOCHASTIC, Bodies, dtype_name
from optgraph.compiler.codegen.planning.stages import make_pipeline
from optgraph.compiler.codegen.planning.terms import Terms
from optgraph.compiler.graph.rows import sparse_in
from optgraph.compiler.ir.primitives import PACKINGS, canonical
from optgraph.format import contract
from optgraph.format.contract import Role
from optgraph.format.matrices import Matrices
from optgraph.format.plan import (
    SCALARS,
    SPARSE,
    SPARSE_REDUCE,
    SPARSE_SWEEP,
    TOTAL,
    TOTAL_KERNEL,
    Argument,
    Call,
    Entry,
    Kernel,
    Kind,
    Operand,
    Pipeline,
    Plan,
    TensorValue,
)
from optgraph.format.spec import BLOCK

# Thousands of inputs have the same few types, which are slow to make and to compare.
_argument = functools.cache(Argument)
_GRADIENT = TensorValue(Role.GRAD, Role.GRAD.value)
_SPARSE_KINDS = {"sweep": SPARSE_SWEEP, "reduce": SPARSE_REDUCE}
_CALLS_OF_SCALARS = (SCALARS, f"{SCALARS}_2", f"{SCALARS}_3")


def make_plan(model: onnx.ModelProto, narrow: Collection[str] = ()) -> Plan:
    """The plan of a graph. The products of the tensors in `narrow` go to a library, in 16 bits."""
    return _Planner(model, set(narrow)).plan()


class _Input(NamedTuple):
    """An input of the graph that is one of a tensor's values."""

    # The tensor's number, among the parameters and then the running states.
    tensor: int
    value: TensorValue
    argument: Argument


class _SmallArray(NamedTuple):
    """A value of the graph that belongs to no tensor."""

    # The role that it has as an argument of the scalars: scalar | sums | result.
    role: str
    dtype: str
    is_vector: bool


class _Use(NamedTuple):
    """A node of the graph, without all that says which tensor it is for."""

    function: str
    arguments: tuple[Argument, ...]
    tensors: tuple[TensorValue, ...]
    scalars: tuple[Entry, ...]
    writes: tuple[int | None, ...]
    # The vectors that gather its reported sums.
    reported: tuple[str, ...] = ()


@dataclass
class _Tensor:
    """A parameter or a running state, and the calls of it that have been found so far."""

    # Its entry in the small vectors: its place among the parameters, or among the running states.
    row: int
    matrices: Matrices | None
    is_narrow: bool
    reductions: dict[str, Call] = field(default_factory=dict)
    rounds: dict[str, tuple[Call, ...]] = field(default_factory=dict)
    sweeps: tuple[Call, ...] = ()
    staged: tuple[Call, ...] = ()


class _Planner:
    """Goes through the graph's nodes once, and collects the kernels and their calls."""

    def __init__(self, model: onnx.ModelProto, narrow: set[str]) -> None:
        self.graph, self.bodies = model.graph, Bodies(model)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        parameters, running = (
            json.loads(metadata[f"{contract.DOMAIN}.{key}"]) for key in ("tensors", "running")
        )
        matrices = contract.matrices_in(metadata)
        self.tensors = [
            _Tensor(row, matrices.get(name), name in narrow)
            for names in (parameters, running)
            for row, name in enumerate(names)
        ]
        self.running = list(range(len(parameters), len(self.tensors)))

        self.inputs: dict[str, _Input] = {}
        self.small: dict[str, _SmallArray] = {}
        # The small inputs that the sweeps may read, since no kernel has replaced them so far.
        self.unchanged: set[str] = set()
        # The numbers of the tensors that have no elements.
        self.empty: set[int] = set()
        self.sparse = sparse_in(model)
        self._read_inputs({name: n for n, name in enumerate([*parameters, *running])})
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in self.graph.initializer
            if tensor.name not in self.inputs and tensor.name not in self.small
        }
        self.kernels: dict[str, Kernel] = {}
        self.known: dict[object, Kernel] = {}
        self.calls: dict[object, Call] = {}
        self.pipelines: dict[str, Pipeline] = {}
        self.pipeline_names: dict[object, str] = {}
        # The state that the scalars have replaced so far.
        self.advanced: set[str] = set()
        # The vector that each value is gathered in, and the tensor of each sum reported so far.
        concats = (node for node in self.graph.node if node.op_type == "Concat")
        self.gathered_in = {name: node.output[0] for node in concats for name in node.input}
        self.reported: dict[str, int] = {}

    def _read_inputs(self, numbers: dict[str, int]) -> None:
        """Give each input of the graph its type. `numbers` has each tensor's, by its name."""
        ranks: dict[int, int] = {}
        for declared in self.graph.input:
            name, tensor_type = declared.name, declared.type.tensor_type
            role, dims = contract.role_of(name), tensor_type.shape.dim
            dtype = dtype_name(tensor_type.elem_type)
            if role is None or not contract.is_tensor(name):
                self.small[name] = _SmallArray("scalar", dtype, len(dims) > 0)
                if role in (Role.HYPER, Role.SCALAR):
                    self.unchanged.add(name)
                continue
            number = numbers.get(contract.owner_of(name))
            if number is None:
                raise OptgraphError(f"cannot lower the input {name!r}: it belongs to no tensor")
            rank = ranks.setdefault(number, len(dims))  # A tensor's own value comes first.
            if role is Role.PARAM and not all(dim.dim_value for dim in dims):
                self.empty.add(number)
            value = TensorValue(role, contract.key_of(name))
            if role is Role.STAT:
                argument = _argument("stacked", dtype)
            elif role in contract.GIVEN and contract.owner_of(name) in self.sparse:
                # A table's kernels find the masks where they find the gradient.
                argument, value = _argument("tensor", dtype, layout=SPARSE), _GRADIENT
            else:
                is_buffer = len(dims) > rank and not self.tensors[number].matrices
                rows = dims[0].dim_value if is_buffer else None
                argument = _argument(
                    "tensor", dtype, rows, BLOCK if contract.is_scales(name) else 1
                )
            self.inputs[name] = _Input(number, value, argument)

    def plan(self) -> Plan:
        """Sort each node into the plan. A node that fits no part of it is an error."""
        # By the names of their results: each reduction, and each count of a statistic's replicas.
        reduced: dict[str, tuple[int, Call]] = {}
        measured: dict[str, int] = {}
        row_counts: list[str] = []
        arrays: dict[str, tuple[str, ...]] = {}
        for node in self.graph.node:
            result, is_call = node.output[0], node.domain == contract.DOMAIN
            if node.op_type == "Identity" and result == contract.NEXT + node.input[0]:
                continue
            if is_call and node.op_type in _CALLS_OF_SCALARS and node.op_type not in arrays:
                self._scalars(node)
                arrays[node.op_type] = (*node.input, *node.output)
            elif is_call and result.removeprefix(contract.NEXT) in self.inputs:
                self._update(node)
            elif is_call and len(arrays) < 2 and not self.advanced:
                number, use = self._use(node)
                reduced[result] = number, self._call("reduce", use)
            elif node.op_type == "Shape" and self._is_statistic(node.input[0]):
                measured[result] = self.inputs[node.input[0]].tensor
            elif node.op_type == "Concat" and all(name in reduced for name in node.input):
                self._gather_sums(node, [reduced[name] for name in node.input])
            elif node.op_type == "Concat" and not self.reported.keys().isdisjoint(node.input):
                self._gather_reported(node, {name: number for name, (number, _) in reduced.items()})
            elif node.op_type == "Concat" and list(map(measured.get, node.input)) == self.running:
                row_counts.append(result)
                self.small[result] = _SmallArray("scalar", "int64", is_vector=True)
            else:
                raise OptgraphError(f"cannot lower the node {node.name!r} ({node.op_type})")
        constants = {
            name: tuple(self.constants[name].ravel().tolist())
            for name in itertools.chain(*arrays.values())
            if name in self.constants
        }
        kinds, tensor_kinds = self._kinds()
        return Plan(
            self.kernels, kinds, tensor_kinds, arrays, constants, tuple(row_counts), self.pipelines
        )

    def _kinds(self) -> tuple[tuple[Kind, ...], tuple[int, ...]]:
        """The kinds of the tensors, and for each tensor the place of its own among them."""
        kinds: list[Kind] = []
        places: dict[object, int] = {}
        tensor_kinds = []
        for x in self.tensors:
            key = tuple(x.reductions.items()), tuple(x.rounds.items()), x.sweeps, x.staged
            tensor_kinds.append(places.setdefault(key, len(kinds)))
            if len(places) > len(kinds):
                kinds.append(Kind(x.reductions, x.rounds, x.sweeps, x.staged))
        return tuple(kinds), tuple(tensor_kinds)

    def _is_statistic(self, name: str) -> bool:
        return name in self.inputs and self.inputs[name].value.role is Role.STAT

    def _is_result(self, name: str) -> bool:
        return name in self.small and self.small[name].role == "result"

    def _gather_sums(self, node: NodeProto, reductions: Sequence[tuple[int, Call]]) -> None:
        """Add a Concat of these reductions, each of which comes with its tensor's number."""
        numbers = [number for number, _ in reductions]
        if numbers != sorted(set(numbers)):
            raise OptgraphError(f"cannot lower {node.name!r}: its sums are out of order")
        for number, call in reductions:
            self.tensors[number].reductions[node.output[0]] = call
        self.small[node.output[0]] = _SmallArray("sums", "float64", is_vector=True)

    def _gather_reported(self, node: NodeProto, reduced: Mapping[str, int]) -> None:
        """Add a Concat of every parameter's reported sum. An empty one may have a reduction."""
        numbers = [self.reported.get(name, reduced.get(name)) for name in node.input]
        are_empty = all(reduced[x] in self.empty for x in node.input if x in reduced)
        if numbers != list(range(len(self.tensors) - len(self.running))) or not are_empty:
            raise OptgraphError(f"cannot lower {node.name!r}: it needs a sum of each parameter")
        self.small[node.output[0]] = _SmallArray("sums", "float64", is_vector=True)

    def _scalars(self, node: NodeProto) -> None:
        """Add the kernel of a call of the scalar work."""
        for name in filter(self.constants.__contains__, node.input):
            array = self.constants[name]
            self.small[name] = _SmallArray("scalar", array.dtype.name, array.ndim > 0)
        if early := sorted(self.advanced.intersection(node.input)):
            raise OptgraphError(f"cannot lower {node.name!r}: {early[0]!r} has advanced before it")
        body = self.bodies[node.op_type]
        given = dict(zip(body.inputs, (self.small[name] for name in node.input), strict=True))
        lengths = body.vector_lengths([formal for formal, x in given.items() if x.is_vector])
        arguments = [Argument(x.role, x.dtype, as_long_as=lengths.get(n)) for n, x in given.items()]
        types = body.infer(arguments)
        for formal, name in zip(body.outputs, node.output, strict=True):
            dtype = types[formal].dtype
            arguments.append(Argument("result", dtype, as_long_as=lengths.get(formal)))
            self.small[name] = _SmallArray("result", dtype, formal in lengths)
        writes = _overwritten(node)
        self._add(Kernel(node.op_type, SCALARS, node.op_type, tuple(arguments), writes))
        self.advanced |= {node.input[place] for place in writes if place is not None}
        self.unchanged -= self.advanced

    def _update(self, node: NodeProto) -> None:
        """Add a node that replaces values of a tensor: a matrix rule's pipeline, or a sweep.

        Each sum of a whole tensor in a sweep adds a reduction before it.
        """
        number, use = self._use(node)
        tensor = self.tensors[number]
        body = self.bodies[use.function]
        for formal, name, place in zip(body.outputs, node.output, use.writes, strict=True):
            if place is None and not (formal in body.reported and name in self.gathered_in):
                raise OptgraphError(f"cannot lower {node.name!r}: it does not work in place")
            if place is None:
                self.reported[name] = number
                use = use._replace(reported=(*use.reported, self.gathered_in[name]))
        if tensor.matrices:
            tensor.staged += (self._staged(use, tensor.matrices, tensor.is_narrow),)
            return
        rounds = [f"totals{depth:03}" for depth in body.sums.values()]
        totals = tuple(
            (name, len(tensor.rounds.get(name, ())) + rounds[:place].count(name))
            for place, name in enumerate(rounds)
        )
        for sum_number, name in enumerate(rounds):
            call = self._call("reduce", use, totals, sum_number)
            tensor.rounds[name] = (*tensor.rounds.get(name, ()), call)
            self.kernels[TOTAL] = TOTAL_KERNEL
        tensor.sweeps += (self._call("sweep", use, totals),)

    def _use(self, node: NodeProto) -> tuple[int, _Use]:
        """The number of the tensor that a node works on, and what it does with it."""
        body, names = self.bodies[node.op_type], list(node.input)
        own = [self.inputs[name] for name in names if name in self.inputs]
        if len({x.tensor for x in own}) != 1:
            raise OptgraphError(f"cannot lower {node.name!r}: it must work on just one tensor")
        row = self.tensors[own[0].tensor].row
        actual = dict(zip(body.inputs, names, strict=True))
        arguments, scalars = [], []
        for formal, name in actual.items():
            if formal in body.indices:
                arguments.append(_argument("index", "int64"))
            elif name in self.inputs:
                arguments.append(self.inputs[name].argument)
            elif name in self.unchanged or self._is_result(name):
                arguments.append(_argument("scalar", self.small[name].dtype))
                if formal in body.entries:
                    index = int(self.constants[actual[body.entries[formal]]])
                    scalars.append(Entry(name, None if index == row else index))
                else:
                    scalars.append(Entry(name, 0))
            else:
                # A counter has already advanced by the time that the sweeps run.
                raise OptgraphError(f"cannot lower {node.name!r}: it reads {name!r} directly")
        is_table = contract.owner_of(next(x for x in names if x in self.inputs)) in self.sparse
        if is_table and (body.sums or all(x.argument.layout != SPARSE for x in own)):
            raise OptgraphError(f"cannot lower {node.name!r}: it does not go by a table's rows")
        values = tuple(x.value for x in own)
        use = _Use(node.op_type, tuple(arguments), values, tuple(scalars), _overwritten(node))
        return own[0].tensor, use

    def _staged(self, use: _Use, matrices: Matrices, is_narrow: bool) -> Call:
        """The call of a matrix rule. Its pipeline is made the first time that it is met."""
        body = self.bodies[use.function]
        extents = {
            body.inputs[place]: matrices.extent_of(value.slot)
            for place, value in _tensors_by_place(use).items()
        }
        # One function may serve states of several shapes.
        key = use.function, is_narrow, *extents.values()
        name = self.pipeline_names.setdefault(key, f"pipeline{len(self.pipeline_names)}")
        if name not in self.pipelines:
            function = self.bodies.functions[use.function]
            terms = Terms(function, body, use.arguments, extents, is_narrow)
            stores = [
                (terms.named[body.inputs[place]], terms.named[output])
                for place, output in zip(use.writes, body.outputs, strict=True)
                if place is not None
            ]

            summands = [terms.named[body.summand_of(output)] for output in body.reported]

            def register(kernel: Kernel, operands: Sequence[Operand]) -> str:
                held = {
                    n: use.tensors[x.index] for n, x in enumerate(operands) if x.kind == "tensor"
                }
                return self._kernel(kernel, held).name

            self.pipelines[name] = make_pipeline(
                use.function, terms.all, stores, summands, register
            )
        return Call(name, use.tensors, use.scalars, reported=use.reported)

    def _call(
        self,
        kind: str,
        use: _Use,
        totals: tuple[tuple[str, int], ...] = (),
        sum_number: int | None = None,
    ) -> Call:
        """The call of a sweep or a reduction, which is made once for all equal uses."""
        key = kind, use, totals, sum_number
        call = self.calls.get(key)
        if call is None:
            is_sparse = any(argument.layout == SPARSE for argument in use.arguments)
            wanted = Kernel(
                kind,
                _SPARSE_KINDS[kind] if is_sparse else kind,
                use.function,
                use.arguments,
                use.writes,
                sum_number=sum_number,
                totals=len(totals),
            )
            kernel = self._kernel(wanted, _tensors_by_place(use))
            reported = use.reported if kind == "sweep" else ()
            call = self.calls[key] = Call(kernel.name, use.tensors, use.scalars, totals, reported)
        return call

    def _kernel(self, wanted: Kernel, tensors: dict[int, TensorValue]) -> Kernel:
        """The plan's kernel for `wanted`. A new one gets a twin for float32 sums of gradients.

        `tensors` has those of its arguments that are a tensor's values, by their places.
        """
        gradients = (place for place, value in tensors.items() if value.role is Role.GRAD)
        places = tuple(place for place in gradients if wanted.arguments[place].layout != SPARSE)
        wanted = replace(wanted, gradients=places)
        # Stages that do the same differ in the names of their nodes.
        key = (self._digest(wanted), places) if wanted.source else wanted
        if key not in self.known:
            kernel = replace(wanted, name=f"{wanted.kind}{len(self.known)}")
            wide = tuple(
                replace(x, dtype=dtypes.arithmetic_type(x.dtype)) if place in places else x
                for place, x in enumerate(kernel.arguments)
            )
            if wide != kernel.arguments:
                variant = replace(kernel, name=f"{kernel.name}_wide", arguments=wide, gradients=())
                kernel = replace(kernel, wide=self._add(variant).name)
            self.known[key] = self._add(kernel)
        return self.known[key]

    def _add(self, kernel: Kernel) -> Kernel:
        self.kernels[kernel.name] = replace(kernel, digest=self._digest(kernel))
        return kernel

    def _digest(self, kernel: Kernel) -> str:
        """A hash of all that decides a kernel's code, which leaves out the names in it."""
        nodes = self.bodies.of(kernel).nodes.values()
        called = [(x.op, x.payload) for x in nodes if x.op == STOCHASTIC or x.op in PACKINGS]
        described = (kernel.kind, kernel.arguments, kernel.writes, kernel.sum_number)
        text = repr((described, canonical(self.bodies.function_of(kernel)), called))
        return hashlib.sha256(text.encode()).hexdigest()


def _tensors_by_place(use: _Use) -> dict[int, TensorValue]:
    """A tensor's values that a use takes, by their places among its arguments."""
    places = (n for n, x in enumerate(use.arguments) if x.role in ("tensor", "stacked"))
    return dict(zip(places, use.tensors, strict=True))


def _overwritten(node: NodeProto) -> tuple[int | None, ...]:
    """For each output of a node, the position of the input whose next value it is, if any."""
    positions = {contract.NEXT + name: position for position, name in enumerate(node.input)}
    return tuple(positions.get(name) for name in node.output)
