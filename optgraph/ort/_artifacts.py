"""Make onnxruntime-training's artifacts from a forward model, mended where its tools fail."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import numpy_helper

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.files import as_path, make_folder, read_graph, temporary_folder, writing
from optgraph.manifest.host import host_tensors
from optgraph.manifest.resolve import ManifestSource, read_manifest
from optgraph.ort._installation import import_training

# What onnxruntime 1.19.2 reads, and the first opset with LayerNormalization.
_NEWEST_IR, _NEWEST_OPSET, _USUAL_OPSET = 10, 21, 17
# The gradients of these read outputs that are optional, and so mostly left out.
_OUTPUTS = {"LayerNormalization": 3, "Dropout": 2}
# Of these, only the first input gets a gradient. The others are settings.
_SETTINGS_AFTER_FIRST = ("Resize", "Upsample", "Clip", "Pad", "Dropout")


def make_artifacts(
    model: str | os.PathLike[str] | onnx.ModelProto,
    manifest: ManifestSource,
    folder: str | os.PathLike[str],
    *,
    loss: object = None,
    force: bool = False,
    **options: object,
) -> list[str]:
    """Write the training model, the eval model and the checkpoint for a forward model.

    Returns the names of the tensors that will be trained.

    Args:
        model: The forward model, or the path of its file.
        manifest: Says what is trained. If it names no tensors: every floating-point initializer
            but scalars, BatchNorm statistics and those that no gradient reaches.
        folder: Where the files go.
        loss: A `LossType` or its name, a `Block`, or None if the first output is the loss.
        force: Overwrite the files of an earlier call.
        options: For onnxruntime's `generate_artifacts`, such as `additional_output_names`.
    """
    artifacts, target = import_training("artifacts"), as_path(folder)
    if isinstance(loss, str):
        names = list(artifacts.LossType.__members__)
        if loss not in names:
            raise OptgraphError(f"loss: expected one of {', '.join(names)}, got {loss!r}")
        loss = artifacts.LossType[loss]
    forward = _mended(model if isinstance(model, onnx.ModelProto) else read_graph(as_path(model)))

    weights = {x.name: numpy_helper.to_array(x) for x in forward.graph.initializer}
    floats = {name: x for name, x in weights.items() if x.dtype.name in dtypes.FLOATS}
    # Unless they are in the checkpoint, BatchNorm's updates to them are lost.
    statistics = {
        name: floats[name]
        for node in forward.graph.node
        if node.op_type == "BatchNormalization"
        for name in node.input[3:5]
        if name in floats
    }
    candidates = {name: x for name, x in floats.items() if name not in statistics}
    constants = _constants(forward.graph)
    host = host_tensors(
        {name: x for name, x in candidates.items() if name not in constants}, statistics
    )
    optional = host_tensors({name: x for name, x in candidates.items() if name in constants}, {})
    spec = read_manifest(manifest, replace(host, optional=optional.trainable))
    trained = [parameter.name for parameter in spec.parameters]
    frozen = [*dict.fromkeys([*(t.name for t in spec.frozen if t.name in floats), *statistics])]

    with temporary_folder() as scratch:
        try:
            artifacts.generate_artifacts(
                forward, trained, frozen, loss, artifact_directory=str(scratch), **options
            )
        except Exception as error:  # Its C++ half raises several kinds.
            raise OptgraphError(
                f"onnxruntime cannot train this model: {_cause(error, loss)}"
            ) from error
        files = {path.name: _readable(path) for path in Path(scratch).iterdir()}
    present = [name for name in files if (target / name).exists()]
    if present and not force:
        raise OptgraphError(
            f"{target}: already has {listing(present)}; pass force=True to replace them"
        )
    make_folder(target)
    for name, data in files.items():
        with writing(target / name) as file:
            file.write(data)
    return trained


def _mended(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of a forward model in the form that `generate_artifacts` can train."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)
    wanted = min(max(opset, _USUAL_OPSET), _NEWEST_OPSET)
    if wanted != opset:
        try:
            model = onnx.version_converter.convert_version(model, wanted)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise OptgraphError(f"cannot convert the model to opset {wanted}: {error}") from None
    model.ir_version = _NEWEST_IR
    graph = model.graph
    # Older exports list each initializer as an input too.
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    del graph.input[:]
    graph.input.extend(inputs)
    _separate_initializers(graph)
    for node in graph.node:
        if node.op_type == "BatchNormalization":
            # Training puts its own operator here; evaluation needs the plain one.
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0
        if node.op_type in _OUTPUTS:
            names = list(node.output) + [""] * (_OUTPUTS[node.op_type] - len(node.output))
            node.output[:] = [name or f"{names[0]}.optional{n}" for n, name in enumerate(names)]
    return model


def _separate_initializers(graph: onnx.GraphProto) -> None:
    """Give each use of a shared initializer that training would write a copy of its own.

    torch's exporter makes equal tensors one, so BatchNorm would write into its own gain.
    """
    stored = {tensor.name: tensor for tensor in graph.initializer}

    def copy(name: str, new_name: str) -> str:
        made = stored.setdefault(new_name, graph.initializer.add())
        made.CopyFrom(stored[name])
        made.name = new_name
        return new_name

    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            copy(node.input[0], node.output[0])
            graph.node.remove(node)
    uses = Counter(name for node in graph.node for name in node.input)
    for node in (node for node in graph.node if node.op_type == "BatchNormalization"):
        for place in (3, 4):  # The running mean and variance.
            name = node.input[place]
            if name in stored and uses[name] > 1:
                uses[name] -= 1
                node.input[place] = copy(name, f"{name}.{uses[name]}")


def _constants(graph: onnx.GraphProto) -> set[str]:
    """The initializers that no gradient could reach."""
    learning = {
        name
        for node in graph.node
        for name in node.input[: 1 if node.op_type in _SETTINGS_AFTER_FIRST else None]
    }
    return {x.name for x in graph.initializer if not x.dims or x.name not in learning}


def _cause(error: Exception, loss: object) -> str:
    """The message of onnxruntime's error, without the C++ signatures before it."""
    text = " ".join(str(error).split())
    start = max(text.rfind("The gradient builder"), text.rfind("was false. "), 0)
    hint = "; unless the model's first output is its loss, pass loss=" if loss is None else ""
    return text[start:].removeprefix("was false. ")[-400:] + hint


def _readable(path: Path) -> bytes:
    """An artifact's bytes, with an IR version that onnxruntime-training's own loader accepts."""
    if path.suffix != ".onnx":
        return path.read_bytes()
    model = onnx.load(path)
    model.ir_version = min(model.ir_version, _NEWEST_IR)
    data: bytes = model.SerializeToString()
    return data
