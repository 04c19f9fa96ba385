"""Put a step graph inside someone else's ONNX model."""

from collections.abc import Iterator, Mapping

import onnx

from optgraph.base.errors import OptgraphError, brief, listing, suggestion
from optgraph.compiler.ir import primitives, rounding
from optgraph.format import contract
from optgraph.language.graphs import functions

# Since this opset, every operator outside the primitives has had its present meaning.
_OLDEST_OPSET = 15
_FIRST_IR_WITH_FUNCTIONS = 8


def merge_step(
    step: onnx.ModelProto, host: onnx.ModelProto, prefix: str, inputs: Mapping[str, str]
) -> onnx.ModelProto:
    """Add `step` to `host`, as `Program.merge_into` describes.

    Everything is checked before `host` changes. `step` is renamed in place, and is of no use
    afterwards.
    """
    if not isinstance(host, onnx.ModelProto):
        raise OptgraphError(f"expected an onnx.ModelProto to merge into, got {brief(host)}")
    if not isinstance(prefix, str) or not isinstance(inputs, Mapping):
        raise OptgraphError("prefix must be text, and inputs a dict from name to name")
    opsets = {entry.domain.removesuffix("ai.onnx"): entry.version for entry in host.opset_import}
    opset = opsets.get("", next(entry.version for entry in step.opset_import if not entry.domain))
    is_fixed = primitives.defined_in(step) or functions.defined_in(step)
    oldest = rounding.OPSET if is_fixed else _OLDEST_OPSET
    if opset < oldest:
        raise OptgraphError(
            f"the model has opset {opset} and the step needs {oldest} or newer; "
            "convert it with onnx.version_converter"
        )
    _check_connections(step.graph, host.graph, inputs)

    def renamed(name: str) -> str:
        return inputs.get(name, prefix + name)

    own = {renamed(name) for name in _defined(step.graph) if name not in inputs}
    if clashes := sorted(own & set(_defined(host.graph, nested=True))):
        raise OptgraphError(
            f"the model already has {listing(clashes)}; choose another prefix, "
            "or connect them with `inputs`"
        )

    # A model may hold several steps, each with its own `scalars` and `sweep`.
    taken = {function.name for function in host.functions if function.domain == contract.DOMAIN}
    suffix, number = "", 1
    while any(function.name + suffix in taken for function in step.functions):
        number += 1
        suffix = f"_step{number}"
    for function in step.functions:
        function.name += suffix
        next(entry for entry in function.opset_import if not entry.domain).version = opset
        for node in function.node:
            if node.domain == contract.DOMAIN:
                node.op_type += suffix
    for node in step.graph.node:
        node.name = prefix + node.name
        node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
        if node.domain == contract.DOMAIN:
            node.op_type += suffix

    for field in ("input", "output", "initializer"):
        for value in getattr(step.graph, field):
            if value.name not in inputs:
                value.name = prefix + value.name
                getattr(host.graph, field).append(value)
    host.graph.node.extend(step.graph.node)
    host.functions.extend(step.functions)
    for domain, version in (("", opset), (contract.DOMAIN, 1)):
        if domain not in opsets:
            host.opset_import.add(domain=domain, version=version)
    for entry in step.metadata_props:
        host.metadata_props.add(key=prefix + entry.key, value=entry.value)
    host.ir_version = max(host.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    return host


def _check_connections(
    step: onnx.GraphProto, host: onnx.GraphProto, inputs: Mapping[str, str]
) -> None:
    """Refuse `inputs` unless each joins an input of the step to a fitting value of the host."""
    wanted = {value.name: value.type.tensor_type for value in step.input}
    available = set(_defined(host))
    declared = {v.name: v.type.tensor_type for v in (*host.input, *host.value_info, *host.output)}
    for tensor in host.initializer:
        kind = onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
        declared.setdefault(tensor.name, kind.tensor_type)
    for name, source in inputs.items():
        if name not in wanted:
            raise OptgraphError(f"the step has no input {name!r}{suggestion(name, wanted)}")
        if not isinstance(source, str) or source not in available:
            raise OptgraphError(f"the model has no value {source!r}{suggestion(source, available)}")
        if source in declared and not _fits(declared[source], wanted[name]):
            raise OptgraphError(f"{source!r} differs in dtype or shape from the step's {name!r}")


def _fits(given: onnx.TypeProto.Tensor, wanted: onnx.TypeProto.Tensor) -> bool:
    """Whether two tensor types agree, as far as both are known."""
    if given.elem_type not in (wanted.elem_type, onnx.TensorProto.UNDEFINED):
        return False
    if not given.HasField("shape"):
        return True
    return len(given.shape.dim) == len(wanted.shape.dim) and all(
        a.dim_value == b.dim_value
        for a, b in zip(given.shape.dim, wanted.shape.dim, strict=True)
        if a.HasField("dim_value") and b.HasField("dim_value")
    )


def _defined(graph: onnx.GraphProto, nested: bool = False) -> Iterator[str]:
    """The names of all values in a graph, and with `nested` those in its subgraphs too."""
    yield from (value.name for value in (*graph.input, *graph.initializer))
    for node in graph.node:
        yield from node.output
        if not nested:
            continue
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _defined(inner, nested)
