"""Read an optimised step graph as a plan: its reductions, scalar work, sweeps and pipelines."""

import functools
import hashlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx
from onnx import NodeProto, numpy_helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codegen.planning.function import STOCHASTIC, Bodies, dtype_name
from optgraph.compiler.codegen.planning.stages import make_pipeline
from optgraph.compiler.codegen.planning.terms import Terms
from optgraph.compiler.ir.primitives import PACKINGS, canonical
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.plan import (
    SCALARS,
    TOTAL,
    TOTAL_KERNEL,
    Argument,
    Call,
    Kernel,
    Operand,
    Pipeline,
    Plan,
)
from optgraph.format.spec import BLOCK

_argument = functools.cache(Argument)


def make_plan(model: onnx.ModelProto, narrow: Collection[str] = ()) -> Plan:
    """The plan of a graph. The products of the tensors in `narrow` go to a library, in 16 bits."""
    return _Planner(model, set(narrow)).plan()


class _Planner:
    """Goes through the graph's nodes once, and collects the kernels and their calls."""

    def __init__(self, model: onnx.ModelProto, narrow: set[str]) -> None:
        self.graph, self.narrow = model.graph, narrow
        self.bodies = Bodies(model)
        self.matrices = contract.matrices_in({x.key: x.value for x in model.metadata_props})
        self.types: dict[str, Argument] = {}
        ranks: dict[str, int] = {}
        for value in self.graph.input:
            tensor = value.type.tensor_type
            dtype, dims = dtype_name(tensor.elem_type), tensor.shape.dim
            if contract.is_tensor(value.name):
                role = "stacked" if role_of(value.name) is Role.STAT else "tensor"
                rank = ranks.setdefault(owner_of(value.name), len(dims))  # its parameter is first
                is_flat = role == "tensor" and owner_of(value.name) not in self.matrices
                is_buffer = is_flat and len(dims) > rank
                self.types[value.name] = _argument(
                    role,
                    dtype,
                    dims[0].dim_value if is_buffer else None,
                    BLOCK if contract.is_scales(value.name) else 1,
                )
            else:
                self.types[value.name] = Argument(
                    "scalar", dtype, dims[0].dim_value if dims else None
                )
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in self.graph.initializer
            if tensor.name not in self.types
        }
        self.kernels: dict[str, Kernel] = {}
        self.known: dict[object, Kernel] = {}
        self.chosen: dict[object, str] = {}
        self.rounds: dict[str, list[Call]] = {}
        self.pipelines: dict[str, Pipeline] = {}
        # The state that the scalars have replaced so far.
        self.advanced: set[str] = set()

    def plan(self) -> Plan:
        """Sort each node into the plan. A node that fits no part of it is an error."""
        reductions: list[Call] = []
        sweeps: list[Call] = []
        reduced: dict[str, int] = {}
        measured: dict[str, str] = {}
        sums: dict[str, tuple[int, ...]] = {}
        row_counts: dict[str, tuple[str, ...]] = {}
        arrays: dict[str, tuple[str, ...]] = {}
        staged: list[Call] = []
        for node in self.graph.node:
            result, count = node.output[0], len(node.input)
            is_call = node.domain == contract.DOMAIN
            if node.op_type == "Identity" and result == contract.NEXT + node.input[0]:
                continue
            if is_call and node.op_type in (SCALARS, f"{SCALARS}_2") and node.op_type not in arrays:
                self._scalars(node)
                arrays[node.op_type] = (*node.input, *node.output)
            elif (
                is_call
                and result.startswith(contract.NEXT)
                and owner_of(node.input[0]) in self.matrices
            ):
                staged.append(self._staged(node))
            elif is_call and contract.is_tensor(result.removeprefix(contract.NEXT)):
                sweeps.append(self._sweep(node))
            elif is_call and len(arrays) < 2 and not self.advanced:
                reduced[result] = len(reductions)
                reductions.append(self._call("reduce", node))
            elif node.op_type == "Shape" and role_of(node.input[0]) is Role.STAT:
                measured[result] = node.input[0]
            elif node.op_type == "Concat" and all(name in reduced for name in node.input):
                sums[result] = tuple(reduced[name] for name in node.input)
                self.types[result] = Argument("sums", "float64", count)
            elif node.op_type == "Concat" and all(name in measured for name in node.input):
                row_counts[result] = tuple(measured[name] for name in node.input)
                self.types[result] = Argument("scalar", "int64", count)
            else:
                raise OptgraphError(f"cannot lower the node {node.name!r} ({node.op_type})")
        constants = {
            name: tuple(self.constants[name].ravel().tolist())
            for name in itertools.chain(*arrays.values())
            if name in self.constants
        }
        return Plan(
            self.kernels,
            tuple(reductions),
            tuple(sweeps),
            arrays,
            constants,
            sums,
            row_counts,
            {name: tuple(calls) for name, calls in sorted(self.rounds.items())},
            tuple(staged),
            self.pipelines,
        )

    def _scalars(self, node: NodeProto) -> None:
        """Add the kernel of a call of the scalar work."""
        for name in filter(self.constants.__contains__, node.input):
            array = self.constants[name]
            self.types[name] = Argument("scalar", array.dtype.name, *array.shape)
        if early := sorted(self.advanced.intersection(node.input)):
            raise OptgraphError(f"cannot lower {node.name!r}: {early[0]!r} has advanced before it")
        given = [self.types[name] for name in node.input]
        body = self.bodies[node.op_type]
        inferred = body.infer(given)
        results = [replace(inferred[name], role="result") for name in body.outputs]
        self.types.update(zip(node.output, results, strict=True))
        writes = _overwritten(node)
        self._add(Kernel(node.op_type, SCALARS, node.op_type, (*given, *results), writes))
        self.advanced |= {node.input[place] for place in writes if place is not None}

    def _sweep(self, node: NodeProto) -> Call:
        """The call of a sweep. Each sum of a whole tensor in it adds a reduction before it."""
        sums = self.bodies[node.op_type].sums
        rounds = [f"totals{depth:03}" for depth in sums.values()]
        totals = [
            (name, len(self.rounds.get(name, ())) + rounds[:number].count(name))
            for number, name in enumerate(rounds)
        ]
        for number, name in enumerate(rounds):
            self.rounds.setdefault(name, []).append(self._call("reduce", node, totals, number))
            self.kernels[TOTAL] = TOTAL_KERNEL
        return self._call("sweep", node, totals)

    def _staged(self, node: NodeProto) -> Call:
        """The call of a matrix rule. Its pipeline is made the first time that it is met."""
        arguments, call = self._arguments(node)
        name, body, writes = node.op_type, self.bodies[node.op_type], self._in_place(node)
        is_narrow = owner_of(node.input[0]) in self.narrow
        if is_narrow:
            call = replace(call, kernel=f"{name} in 16 bits")
        if call.kernel not in self.pipelines:
            view = self.matrices[owner_of(node.input[0])]
            extents = {
                formal: view.extent_of(contract.key_of(actual))
                for formal, actual in zip(body.inputs, node.input, strict=True)
                if contract.is_tensor(actual)
            }
            terms = Terms(self.bodies.functions[name], body, arguments, extents, is_narrow)
            stores = [
                (terms.named[body.inputs[place]], terms.named[output])
                for place, output in zip(writes, body.outputs, strict=True)
            ]

            def register(kernel: Kernel, operands: Sequence[Operand]) -> str:
                names = [call.tensors[x.index] if x.kind == "tensor" else "" for x in operands]
                return self._kernel(kernel, names).name

            self.pipelines[call.kernel] = make_pipeline(name, terms.all, stores, register)
        return call

    def _call(
        self,
        kind: str,
        node: NodeProto,
        totals: Sequence[tuple[str, int]] = (),
        sum_number: int | None = None,
    ) -> Call:
        """The call of a sweep or a reduction, with a kernel that equal calls share."""
        arguments, call = self._arguments(node)
        writes = self._in_place(node) if kind == "sweep" else _overwritten(node)
        # Equal arguments are one object, and a kernel is slow to compare.
        key = (
            kind,
            node.op_type,
            writes,
            sum_number,
            *map(id, arguments),
            *map(role_of, call.tensors),
        )
        if key not in self.chosen:
            kernel = Kernel(
                kind,
                kind,
                node.op_type,
                arguments,
                writes,
                sum_number=sum_number,
                totals=len(totals),
            )
            self.chosen[key] = self._kernel(kernel, node.input).name
        return Call(self.chosen[key], call.tensors, (*call.scalars, *totals))

    def _in_place(self, node: NodeProto) -> tuple[int, ...]:
        """For each output of a node, the input that it overwrites. Each must have one."""
        if None in (writes := _overwritten(node)):
            raise OptgraphError(f"cannot lower {node.name!r}: it does not work in place")
        return tuple(place for place in writes if place is not None)

    def _arguments(self, node: NodeProto) -> tuple[tuple[Argument, ...], Call]:
        """The kernel's view of a node's inputs, and the call that supplies them."""
        body = self.bodies[node.op_type]
        actual = dict(zip(body.inputs, node.input, strict=True))
        arguments, tensors, scalars = [], [], []
        for formal, name in actual.items():
            if formal in body.indices:
                arguments.append(_argument("index", "int64"))
                continue
            argument = self.types[name]
            if argument.role in ("tensor", "stacked"):
                tensors.append(name)
            elif argument.role == "result" or self._is_unchanged(name):
                index = body.entries.get(formal)
                scalars.append((name, int(self.constants[actual[index]]) if index else 0))
                argument = _argument("scalar", argument.dtype)
            else:
                # A counter has already advanced by the time that the sweeps run.
                raise OptgraphError(f"cannot lower {node.name!r}: it reads {name!r} directly")
            arguments.append(argument)
        return tuple(arguments), Call(node.op_type, tuple(tensors), tuple(scalars))

    def _is_unchanged(self, name: str) -> bool:
        """Whether a small input still has its old value when the sweeps run."""
        role = role_of(name)
        return role is Role.HYPER or (role is Role.SCALAR and name not in self.advanced)

    def _kernel(self, wanted: Kernel, names: Sequence[str]) -> Kernel:
        """The plan's kernel for `wanted`. A new one gets a twin for float32 sums of gradients.

        `names` are the graph's names for its first arguments.
        """
        places = tuple(n for n, name in enumerate(names) if role_of(name) is Role.GRAD)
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


def _overwritten(node: NodeProto) -> tuple[int | None, ...]:
    """For each output of a node, the position of the input whose next value it is, if any."""
    positions = {contract.NEXT + name: position for position, name in enumerate(node.input)}
    return tuple(positions.get(name) for name in node.output)
