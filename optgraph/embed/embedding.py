"""`optgraph embed`: from a manifest and onnxruntime-training's artifacts to new artifacts."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from optgraph import optimizers
from optgraph.api.loading import compile_spec
from optgraph.api.program import compiled_step
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.files import make_folder, read_graph, writing
from optgraph.base.signals import uninterrupted
from optgraph.embed import native, portable, stock, wiring
from optgraph.embed.checkpoint import Checkpoint, read_checkpoint, stage_checkpoint
from optgraph.embed.state import LAST_FINITE, as_limbs, embedded_info, initial_state, with_state
from optgraph.export.targets import Target
from optgraph.format import contract
from optgraph.format.spec import Spec
from optgraph.manifest.host import host_tensors
from optgraph.manifest.resolve import read_manifest

TRAINING, EVAL, OPTIMIZER = "training_model.onnx", "eval_model.onnx", "optimizer_model.onnx"
CHECKPOINT, LIBRARY, IN_PLACE = "checkpoint", "liboptgraph_step", "step_in_place.onnx"

_File = bytes | onnx.ModelProto | Checkpoint


def embed(
    manifest: Path, artifacts: Path | None, output: Path, kernel: str, force: bool, target: Target
) -> list[str]:
    """Write a step for onnxruntime into `output`, and return the names of the files.

    With `artifacts`, the step goes into copies of those. Without, only the custom operator and a
    model of it are written. `kernel` is "native", "portable" or "stock".
    """
    if artifacts is None:
        if kernel != "native":
            raise OptgraphError(f"--kernel {kernel} needs --artifacts")
        files = _native_files(_embeddable(read_manifest(manifest)), target)[1]
    elif output.exists() and artifacts.exists() and output.samefile(artifacts):
        raise OptgraphError(f"{output}: is the folder of the artifacts; choose another")
    else:
        files = _embedded_files(manifest, artifacts, kernel, target)
    _write(output, files, force)
    return list(files)


def _embeddable(spec: Spec) -> Spec:
    """The same spec. Raises if it needs something that an embedded step lacks."""
    if with_modes := [x.kind for x in optimizers.in_use(spec) if x.has_modes]:
        raise OptgraphError(
            f"an embedded step cannot give {with_modes[0]}'s weights for evaluation; "
            "optgraph.ort.Optimizer can, with state.eval()"
        )
    if tables := [p.name for p in spec.parameters if p.is_sparse]:
        raise OptgraphError(
            f"onnxruntime-training makes only dense gradients, so {tables[0]!r} cannot be `sparse`"
        )
    if spec.is_packed:
        raise OptgraphError(
            "an embedded step cannot keep `moments: 8bit`, `master: split16` or `split8` in a "
            "checkpoint; optgraph.ort.Optimizer takes them"
        )
    return spec


def _embedded_files(
    manifest: Path, artifacts: Path, kernel: str, target: Target
) -> dict[str, _File]:
    """The artifacts with the step in them, by their files' names."""
    checkpoint = read_checkpoint(artifacts / CHECKPOINT)
    if embedded_info(checkpoint):
        raise OptgraphError(
            f"{artifacts}: already has a step; give the artifacts that it came from"
        )
    spec = _embeddable(
        read_manifest(manifest, host_tensors(checkpoint.trainable, checkpoint.frozen))
    )
    if not spec.optimizer:
        raise OptgraphError(f"{manifest}: has no `optimizer`")
    if unfed := [r.name for r in spec.running if r.name not in checkpoint.frozen]:
        raise OptgraphError(f"the checkpoint lacks the running state {listing(unfed)}")
    # BatchNorm updates its statistics itself.
    spec = replace(spec, running=())
    names = [TRAINING, EVAL] if (artifacts / EVAL).exists() else [TRAINING]
    models = {name: read_graph(artifacts / name) for name in names}
    wiring.check_pair(models[TRAINING], checkpoint.trainable, checkpoint.frozen)
    if kernel == "stock":
        return models | _stock_files(spec, checkpoint)

    training, state = models[TRAINING], initial_state(spec, checkpoint)
    if spec.skip_nonfinite:
        for name in wiring.batch_norm_statistics(training.graph):
            if name in checkpoint.frozen and checkpoint.frozen[name].dtype.name == "float32":
                state[LAST_FINITE + name] = checkpoint.frozen[name]
    files: dict[str, _File] = {}
    if kernel == "native":
        operator, files = _native_files(spec, target)
        step: wiring.AddStep = operator.add
        training.opset_import.add(domain=contract.DOMAIN, version=1)
    else:
        portable.check_portable(spec, max(x.version for x in training.opset_import if not x.domain))
        step = functools.partial(portable.add_portable_step, spec, compile_spec(spec).model)
        state |= {name: as_limbs(state[name]) for name in contract.counters(spec)}
    wiring.add_step(training, spec, state, step)
    if EVAL in models:
        wiring.add_state_inputs(models[EVAL], state)
    return {**models, CHECKPOINT: with_state(checkpoint, state, spec), **files}


def _native_files(spec: Spec, target: Target) -> tuple[native.Operator, dict[str, _File]]:
    """The step as a custom operator, with its library and a model of it alone."""
    program = compile_spec(spec)
    operator = native.Operator(spec, program.model)
    name = LIBRARY + target.shared_suffix
    return operator, {
        name: operator.library(compiled_step(program), target, name),
        IN_PLACE: operator.model(),
    }


def _stock_files(spec: Spec, checkpoint: Checkpoint) -> dict[str, _File]:
    """A model for onnxruntime's own optimizer, and the checkpoint as it is."""
    if frozen := [tensor.name for tensor in spec.frozen if tensor.name in checkpoint.trainable]:
        raise OptgraphError(
            f"the stock optimizer cannot freeze {listing(frozen)}, which have gradients"
        )
    lr = spec.groups[spec.parameters[0].group].hyper["lr"]
    if lr != stock.STARTING_RATE:
        warn(
            f"the stock optimizer starts at a rate of {stock.STARTING_RATE} whatever its "
            f"files say, so the host must call set_learning_rate({lr})"
        )
    return {OPTIMIZER: stock.stock_model(spec), CHECKPOINT: checkpoint}


def _write(folder: Path, files: Mapping[str, _File], force: bool) -> None:
    # Even files of our own are kept, since a checkpoint there may hold a run by now.
    present = [name for name in files if (folder / name).exists()]
    if present and not force:
        raise OptgraphError(
            f"{folder}: already has {listing(present)}; choose another, or use --force"
        )
    make_folder(folder)
    libraries = [LIBRARY + suffix for suffix in (".so", ".dylib", ".dll")]
    # All files are written before any moves into place. They move in reverse order, so the library
    # goes first, which Windows refuses while a program uses it.
    with contextlib.ExitStack() as moves:
        for name in sorted(files, key=lambda name: name in libraries):
            content = files[name]
            if isinstance(content, Checkpoint):
                stage_checkpoint(folder / name, content, moves)
                continue
            file = moves.enter_context(writing(folder / name))
            file.write(content if isinstance(content, bytes) else content.SerializeToString())
            file.flush()
        with uninterrupted():
            if force:
                # A library from an earlier call would no longer fit the models.
                _remove(folder / name for name in (*libraries, IN_PLACE) if name not in files)
            moves.close()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise OptgraphError(f"{path}: cannot remove: {error.strerror}") from None
