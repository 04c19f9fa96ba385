"""From a manifest file or dict to a `Spec`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from optgraph.base.errors import OptgraphError, brief, warn
from optgraph.format import codecs, values
from optgraph.format.spec import Spec
from optgraph.manifest import document as documents
from optgraph.manifest import schema
from optgraph.manifest.averages import resolve_averages
from optgraph.manifest.document import Document
from optgraph.manifest.fitting import fit_to_model
from optgraph.manifest.groups import resolve_groups
from optgraph.manifest.guards import resolve_clip, with_skips
from optgraph.manifest.host import HostTensors
from optgraph.manifest.precision import idle_master, precision_of, warn_of_lost_updates, with_state
from optgraph.manifest.schedule import resolve_schedule
from optgraph.manifest.sparse import obstacle_to_rows
from optgraph.manifest.tensors import collect

ManifestSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def read_document(source: ManifestSource) -> Document:
    if isinstance(source, Mapping):
        return documents.from_mapping(source)
    if isinstance(source, str | os.PathLike):
        return documents.from_file(Path(source))
    raise OptgraphError(f"a manifest is a path or a dict, got {brief(source)}")


def read_manifest(
    source: ManifestSource | Document, host: HostTensors | None = None, *, is_part: bool = False
) -> Spec:
    """Read, check and resolve a manifest.

    Args:
        source: A path, a dict, or a document that has been read already.
        host: A framework's tensors. The manifest may then leave its own out, and must otherwise fit
            them.
        is_part: Whether the manifest has only some of a model's tensors, so that a setting which
            fits none of them is no cause for a warning.
    """
    spec = resolve(source if isinstance(source, Document) else read_document(source), host, is_part)
    if host:
        host.check(spec)
    return spec


def resolve(document: Document, host: HostTensors | None, is_part: bool = False) -> Spec:
    """The `Spec` of a document, which is not yet checked against the host's tensors."""
    manifest = schema.validate(document)
    _check_sections(document, manifest)
    tensors = collect(document, manifest, host)
    if host and host.is_loaded:
        tensors = fit_to_model(tensors, host)
    if not tensors.parameters and not tensors.running:
        document.fail([], "there are no tensors; give a `model` or `parameters`")
    kind, groups, placed = resolve_groups(document, manifest, tensors)
    precisions = [precision_of(manifest, group.name) for group in groups]
    averages = resolve_averages(document, manifest)
    parameters = []
    for name, tensor in tensors.parameters.items():
        group = placed[name]
        if group is not None:
            parameters.append(with_state(tensor, group, groups[group], precisions[group], averages))
    if not parameters and (manifest.optimizer or manifest.ema):
        cause = "every parameter is frozen" if tensors.parameters else "there are no parameters"
        document.fail([], f"nothing to update: {cause}")
    if not (manifest.optimizer or manifest.ema or tensors.running):
        document.fail([], "nothing to do; give an `optimizer`, an `ema` or `running_state`")

    clip, clip_hyper = resolve_clip(document, manifest.clip)
    schedule, schedule_hyper = resolve_schedule(document, manifest.schedule)
    emas = [x.ema for x in averages]
    hyper = schedule_hyper | clip_hyper
    for average in averages:
        hyper |= average.hyper
    for key in sorted(hyper.keys() & {key for group in groups for key in group.hyper}):
        document.fail(["schedule"], f"cannot go with an optimizer that has its own {key!r}")
    if problem := values.conflict(schedule_hyper, ()):
        document.fail(["schedule"], problem)
    if codecs.rounded(parameters):
        hyper["seed"] = precisions[-1].seed
    spec = Spec(
        parameters=tuple(parameters),
        groups=groups,
        frozen=tuple(tensor for name, tensor in tensors.parameters.items() if placed[name] is None),
        ties=tensors.ties,
        running=tuple(tensors.running.values()),
        optimizer=kind,
        schedule=schedule,
        clip=clip,
        ema=emas[0].schedule if emas else None,
        ema_name=emas[0].name if emas else None,
        further_emas=tuple(emas[1:]),
        norms=bool(manifest.norms),
        hyper=hyper,
        in_model_order=not manifest.model or manifest.model.path.lower().endswith(".onnx"),
        excluded=tensors.excluded,
    )
    spec = with_skips(document, manifest, spec)
    spec = spec.with_sparse({n for n, p in enumerate(parameters) if p.name in tensors.sparse})
    for parameter in spec.parameters:
        if parameter.is_sparse and (obstacle := obstacle_to_rows(spec, parameter)):
            document.fail(tensors.sparse[parameter.name], obstacle)
    for (formula, key), places in spec.common_numbers().items():
        if len({groups[place].hyper[key] for place in places}) > 1:
            document.fail(["groups"], values.uncommon(formula, key))
    warn_of_lost_updates(document, spec, averages)
    idle = idle_master((x.given() for x in precisions), {p.dtype for p in parameters})
    if idle and not is_part:
        warn(document.describe(["precision", "master"], idle))
    return spec


def _check_sections(document: Document, manifest: schema.Manifest) -> None:
    """Refuse a section that is empty, or that could have no effect."""
    for key in ("optimizer", "ema", "schedule", "clip", "skip_spikes"):
        if key in manifest.given() and getattr(manifest, key) is None and document.path:
            document.fail([key], "is empty; indent its settings under it, or remove it")
    for key in ("schedule", "clip", "skip_spikes", "norms"):
        if getattr(manifest, key) and not manifest.optimizer:
            document.fail([key], "has no effect without an `optimizer`")
