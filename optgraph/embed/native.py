"""The step as a custom operator: TVM's kernels in a library that needs only the C library."""

import copy
import hashlib
import math
from collections.abc import Mapping

import onnx
from onnx import helper

from optgraph.api.step import CompiledStep
from optgraph.embed.state import BITS
from optgraph.embed.wiring import Nodes, value_info
from optgraph.export.c_text import array, braced, string
from optgraph.export.targets import Target
from optgraph.export.toolchain import build_folder, kernel_objects
from optgraph.format import contract
from optgraph.format.contract import Role, role_of
from optgraph.format.plan import CHUNK, Plan
from optgraph.format.spec import Spec
from optgraph.runtime.backends.division import Division
from optgraph.runtime.backends.library_stages import require_none
from optgraph.runtime.backends.tables import BLOCK, IS_EARLY, KERNEL, ROWS, SCRATCH, ZEROS, Tables

_SOURCES = ("onnxruntime.c", "tasks.c", "cpu.c")


class Operator:
    """A custom operator that overwrites the inputs of `step.onnx`, and outputs its reports."""

    def __init__(self, spec: Spec, step: onnx.ModelProto) -> None:
        self._spec, self._step = spec, step
        # So that a model refuses the library of another step.
        self.name = f"Step_{hashlib.sha256(step.SerializeToString()).hexdigest()[:16]}"

    def add(self, nodes: Nodes, sources: Mapping[str, str]) -> list[str]:
        """Add a call of the operator to a training graph. It is an `AddStep`."""
        inputs = [sources[value.name] for value in self._step.graph.input]
        return nodes.add_many(
            f"{contract.DOMAIN}.{self.name}", inputs, len(contract.reports(self._spec))
        )

    def model(self) -> onnx.ModelProto:
        """The operator alone, for a plain `InferenceSession`."""
        step, reports = self._step, contract.reports(self._spec)
        names = [value.name for value in step.graph.input]
        graph = helper.make_graph(
            [helper.make_node(self.name, names, list(reports), domain=contract.DOMAIN)],
            "step",
            [_as_numpy_holds(value) for value in step.graph.input],
            [value_info(name, like) for name, like in reports.items()],
            [tensor for tensor in step.graph.initializer if tensor.name in set(names)],
        )
        model = helper.make_model(
            graph, ir_version=step.ir_version, opset_imports=step.opset_import
        )
        model.metadata_props.extend(step.metadata_props)
        return model

    def library(self, step: CompiledStep, target: Target, name: str) -> bytes:
        """Build the shared library that registers the operator."""
        plan = step.plan()
        require_none(plan.routines, "onnxruntime's custom operator")
        objects, kernels = kernel_objects(step, list(plan.kernels.values()), target)
        header = f"{kernels}\n{self._header(plan)}\n".encode()
        with build_folder(target, {"step.h": header} | objects) as build:
            return build.shared_library(
                name, [*map(build.compile, _SOURCES), *objects], ["RegisterCustomOps"]
            )

    def _header(self, plan: Plan) -> str:
        """The tables that native/onnxruntime.c includes."""
        tables, reports = Tables(self._spec, plan, Division()), contract.reports(self._spec)
        names = [value.name for value in self._step.graph.input]
        symbols = [
            BLOCK,
            ZEROS,
            SCRATCH,
            *(KERNEL + name for name in plan.kernels),
            *reports,
            *names,
        ]
        numbers = {name: n for n, name in enumerate([*symbols, *(ROWS + name for name in names)])}
        # The operator takes only whole steps, so the cells of IS_EARLY stay 0.
        linked = {name: cells for name, cells in tables.links.items() if name != IS_EARLY}
        links = [(cell, numbers[name]) for name, cells in linked.items() for cell in cells]
        counts = {
            "CHUNK": CHUNK,
            "KERNELS": len(plan.kernels),
            "INPUTS": len(names),
            "OUTPUTS": len(reports),
            "LINKS": len(links),
            "TASKS": tables.phases[-1],
            "FIRST_TASK": tables.tasks_offset // 8,
        }
        outputs = [
            (helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, x.size) for x in reports.values()
        ]
        return "\n".join(
            [
                f'#define NAME "{self.name}"',
                f"#define SCRATCH_BYTES {tables.scratch_bytes}u",
                *(f"enum {{ {name} = {count} }};" for name, count in counts.items()),
                array("const Input inputs[]", map(_input, self._step.graph.input)),
                array("const Output outputs[]", map(braced, outputs)),
                array("const uint64_t image[]", map(hex, tables.image.view("u8").tolist())),
                array("const int32_t links[][2]", map(braced, links)),
            ]
        )


def _as_numpy_holds(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """An input as a session can take it from NumPy, which for bfloat16 is as its bits."""
    value = copy.deepcopy(value)
    if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:
        value.type.tensor_type.elem_type = onnx.TensorProto.UINT16
    return value


def _input(value: onnx.ValueInfoProto) -> str:
    """The initialiser of C's `Input`."""
    tensor, is_stacked = value.type.tensor_type, role_of(value.name) is Role.STAT
    lengths = [dim.dim_value for dim in tensor.shape.dim]
    size = math.prod(lengths[1:] if is_stacked else lengths)
    name = string(ascii(value.name))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    stored_type = helper.np_dtype_to_tensor_dtype(BITS.get(dtype, dtype))
    return braced([name, tensor.elem_type, stored_type, int(is_stacked), size])
