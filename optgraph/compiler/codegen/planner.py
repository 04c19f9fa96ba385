"""Read an optimised step graph as reductions, scalars and sweeps. Needs no TVM."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import NodeProto, numpy_helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codegen.function import STOCHASTIC, bodies_of, dtype_name
from optgraph.compiler.ir.primitives import PACKINGS, canonical
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of, role_of
from optgraph.format.plan import SCALARS, TOTAL, Argument, Call, Kernel, Plan
from optgraph.format.spec import BLOCK


def make_plan(model: onnx.ModelProto) -> Plan:
    return _Planner(model).plan()


class _Planner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.functions = {function.name: function for function in model.functions}
        self.bodies = bodies_of(model)
        self.types: dict[str, Argument] = {}
        ranks: dict[str, int] = {}
        for value in self.graph.input:
            tensor = value.type.tensor_type
            dtype, dims = dtype_name(tensor.elem_type), tensor.shape.dim
            if contract.is_tensor(value.name):
                role = "stacked" if role_of(value.name) is Role.STAT else "tensor"
                rank = ranks.setdefault(owner_of(value.name), len(dims))  # its parameter is first
                is_buffer = role == "tensor" and len(dims) > rank
                self.types[value.name] = Argument(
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
        self.rounds: dict[str, list[Call]] = {}

    def plan(self) -> Plan:
        reductions: list[Call] = []
        sweeps: list[Call] = []
        reduced: dict[str, int] = {}
        measured: dict[str, str] = {}
        sums: dict[str, tuple[int, ...]] = {}
        row_counts: dict[str, tuple[str, ...]] = {}
        arrays: list[str] = []
        for node in self.graph.node:
            result, count = node.output[0], len(node.input)
            is_call = node.domain == contract.DOMAIN
            if node.op_type == "Identity" and result == contract.NEXT + node.input[0]:
                continue
            if is_call and node.op_type == SCALARS and not arrays:
                self._scalars(node)
                arrays = [*node.input, *node.output]
            elif is_call and contract.is_tensor(result.removeprefix(contract.NEXT)):
                sweeps.append(self._sweep(node))
            elif is_call and not arrays:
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
            for name in arrays
            if name in self.constants
        }
        return Plan(
            self.kernels,
            tuple(reductions),
            tuple(sweeps),
            tuple(arrays),
            constants,
            sums,
            row_counts,
            {name: tuple(calls) for name, calls in sorted(self.rounds.items())},
        )

    def _scalars(self, node: NodeProto) -> None:
        for name in filter(self.constants.__contains__, node.input):
            array = self.constants[name]
            self.types[name] = Argument("scalar", array.dtype.name, *array.shape)
        given = [self.types[name] for name in node.input]
        body = self.bodies[SCALARS]
        inferred = body.infer(given)
        results = [replace(inferred[name], role="result") for name in body.outputs]
        self.types.update(zip(node.output, results, strict=True))
        self._add(Kernel(SCALARS, SCALARS, SCALARS, (*given, *results), _overwritten(node)))

    def _sweep(self, node: NodeProto) -> Call:
        sums = self.bodies[node.op_type].sums
        rounds = [f"totals{depth:03}" for depth in sums.values()]
        totals = [
            (name, len(self.rounds.get(name, ())) + rounds[:number].count(name))
            for number, name in enumerate(rounds)
        ]
        for number, name in enumerate(rounds):
            self.rounds.setdefault(name, []).append(self._call("reduce", node, totals, number))
            self.kernels[TOTAL] = Kernel(TOTAL, TOTAL, SCALARS, (), (), TOTAL)
        return self._call("sweep", node, totals)

    def _call(
        self,
        kind: str,
        node: NodeProto,
        totals: Sequence[tuple[str, int]] = (),
        sum_number: int | None = None,
    ) -> Call:
        body = self.bodies[node.op_type]
        actual = dict(zip(body.inputs, node.input, strict=True))
        arguments, tensors, scalars = [], [], []
        for formal, name in actual.items():
            if formal in body.indices:
                arguments.append(Argument("index", "int64"))
                continue
            argument = self.types[name]
            if argument.role in ("tensor", "stacked"):
                tensors.append(name)
            elif argument.role == "result" or role_of(name) is Role.HYPER:
                index = body.entries.get(formal)
                scalars.append((name, int(self.constants[actual[index]]) if index else 0))
                argument = Argument("scalar", argument.dtype)
            else:
                # A counter has already advanced by the time that the sweeps run.
                raise OptgraphError(f"cannot lower {node.name!r}: it reads {name!r} directly")
            arguments.append(argument)
        writes = _overwritten(node)
        if kind == "sweep" and None in writes:
            raise OptgraphError(f"cannot lower {node.name!r}: it does not work in place")

        key = (node.op_type, tuple(arguments), writes, sum_number)
        if key not in self.known:
            kernel = Kernel(
                f"{kind}{len(self.known)}",
                kind,
                *key[:3],
                sum_number=sum_number,
                totals=len(totals),
            )
            wide = tuple(
                replace(argument, dtype=dtypes.arithmetic_type(argument.dtype))
                if role_of(name) is Role.GRAD
                else argument
                for name, argument in zip(node.input, arguments, strict=True)
            )
            if wide != kernel.arguments:
                variant = self._add(replace(kernel, name=f"{kernel.name}_wide", arguments=wide))
                kernel = replace(kernel, wide=variant.name)
            self.known[key] = self._add(kernel)
        return Call(self.known[key].name, tuple(tensors), (*scalars, *totals))

    def _add(self, kernel: Kernel) -> Kernel:
        nodes = self.bodies[kernel.function].nodes.values()
        called = [(x.op, x.payload) for x in nodes if x.op == STOCHASTIC or x.op in PACKINGS]
        described = (kernel.kind, kernel.arguments, kernel.writes, kernel.sum_number)
        text = repr((described, canonical(self.functions[kernel.function]), called))
        digest = hashlib.sha256(text.encode()).hexdigest()
        self.kernels[kernel.name] = replace(kernel, digest=digest)
        return kernel


def _overwritten(node: NodeProto) -> tuple[int | None, ...]:
    positions = {contract.NEXT + name: position for position, name in enumerate(node.input)}
    return tuple(positions.get(name) for name in node.output)
