"""From a manifest file or dict to a `Spec`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from optgraph.base.errors import OptgraphError, brief, warn
from optgraph.format import codecs, values
from optgraph.format.spec import Spec
from optgraph.manifest import document as documents
from optgraph.manifest import schema
from optgraph.manifest.document import Document
from optgraph.manifest.fitting import fit_to_model
from optgraph.manifest.groups import resolve_groups
from optgraph.manifest.host import HostTensors
from optgraph.manifest.precision import idle_master, precision_of, warn_of_lost_updates, with_state
from optgraph.manifest.schedule import resolve_schedule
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
    parameters = []
    for name, tensor in tensors.parameters.items():
        group = placed[name]
        if group is not None:
            has_ema = manifest.ema is not None
            parameters.append(with_state(tensor, group, groups[group], precisions[group], has_ema))
    if not parameters and (manifest.optimizer or manifest.ema):
        cause = "every parameter is frozen" if tensors.parameters else "there are no parameters"
        document.fail([], f"nothing to update: {cause}")
    if not (manifest.optimizer or manifest.ema or tensors.running):
        document.fail([], "nothing to do; give an `optimizer`, an `ema` or `running_state`")

    clip, clip_hyper = _clip(document, manifest.clip)
    schedule, schedule_hyper = resolve_schedule(document, manifest.schedule)
    ema = manifest.ema.schedule if manifest.ema else None
    hyper = schedule_hyper | clip_hyper | _ema(document, manifest.ema)
    for key in sorted(hyper.keys() & {key for group in groups for key in group.hyper}):
        document.fail(["schedule"], f"cannot go with an optimizer that has its own {key!r}")
    if problem := values.conflict(hyper, ema):
        document.fail(["ema" if problem.startswith("the EMA") else "schedule"], problem)
    if codecs.rounded(parameters):
        hyper["seed"] = precisions[-1].seed
    skip = manifest.skip_nonfinite
    if skip == "tensor" and clip == "global":
        problem = "cannot go with a global clip, which one bad gradient would spoil for all"
        document.fail(["skip_nonfinite"], f"'tensor' {problem}; use true, or `scope: tensor`")
    spec = Spec(
        parameters=tuple(parameters),
        groups=groups,
        frozen=tuple(tensor for name, tensor in tensors.parameters.items() if placed[name] is None),
        ties=tensors.ties,
        running=tuple(tensors.running.values()),
        optimizer=kind,
        schedule=schedule,
        clip=clip,
        ema=ema,
        skip_nonfinite=clip in ("global", "tensor") if skip is None else skip is True,
        skips_tensors=skip == "tensor",
        skip_declined=skip is False,
        hyper=hyper,
        in_model_order=not manifest.model or manifest.model.path.lower().endswith(".onnx"),
        excluded=tensors.excluded,
    )
    for (formula, key), places in spec.common_numbers().items():
        if len({groups[place].hyper[key] for place in places}) > 1:
            document.fail(["groups"], values.uncommon(formula, key))
    warn_of_lost_updates(document, spec)
    idle = idle_master((x.given() for x in precisions), {p.dtype for p in parameters})
    if idle and not is_part:
        warn(document.describe(["precision", "master"], idle))
    return spec


def _check_sections(document: Document, manifest: schema.Manifest) -> None:
    """Refuse a section that is empty, or that could have no effect."""
    for key in ("optimizer", "ema", "schedule", "clip"):
        if key in manifest.given() and getattr(manifest, key) is None and document.path:
            document.fail([key], "is empty; indent its settings under it, or remove it")
    for key in ("schedule", "clip"):
        if getattr(manifest, key) and not manifest.optimizer:
            document.fail([key], "has no effect without an `optimizer`")


def _clip(document: Document, clip: schema.Clip | None) -> tuple[str | None, dict[str, float]]:
    """The kind of clip, and its hyperparameters under their names in the graph."""
    if clip is None:
        return None, {}
    if clip.norm is not None and clip.value is None:
        return clip.scope, {"clip_norm": clip.norm, "clip_eps": clip.eps}
    if clip.value is None or clip.norm is not None:
        document.fail(["clip"], "give either `norm` or `value`")
    for key in sorted(clip.given().keys() & {"scope", "eps"}):
        document.fail(["clip", key], "has no effect on a clip by value")
    return "value", {"clip_value": clip.value}


def _ema(document: Document, ema: schema.Ema | None) -> dict[str, float]:
    """The average's hyperparameters, under their names in the graph."""
    if ema is None:
        return {}
    used = {"warm": {"gamma", "power"}, "power": {"gamma", "sigma_rel"}}.get(ema.schedule, set())
    for key in sorted(ema.given().keys() & {"gamma", "power", "sigma_rel"} - used):
        document.fail(["ema", key], f"has no effect on the {ema.schedule} schedule")
    # These two schedules tend to 1 by design, so by default nothing caps them.
    default_decay = 1.0 if ema.schedule in ("swa", "power") else 0.999
    hyper = {
        "ema_decay": default_decay if ema.decay is None else ema.decay,
        "ema_min_decay": ema.min_decay,
        "ema_update_after_step": ema.update_after_step,
        "ema_update_every": ema.update_every,
    }
    if ema.schedule == "warm":
        hyper |= {"ema_gamma": ema.gamma or 1.0, "ema_power": ema.power}
    if ema.schedule == "power":
        if ema.gamma and "sigma_rel" in ema.given():
            document.fail(["ema", "sigma_rel"], "sets gamma; give only one of the two")
        hyper["ema_gamma"] = ema.gamma or _power_exponent(ema.sigma_rel)
    return hyper


def _power_exponent(sigma_rel: float) -> float:
    """The exponent whose averaging profile has this relative width (Karras et al., EDM2)."""
    q = sigma_rel**-2
    root = np.roots([1, 7, 16 - q, 12 - q]).real.max()
    # LAPACK's last digits vary between machines, and the graph's bytes must not.
    return float(f"{root:.10g}")
