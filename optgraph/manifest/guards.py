"""A manifest's `clip`, `skip_nonfinite` and `skip_spikes`."""

from dataclasses import replace

from optgraph.format.spec import Spec
from optgraph.manifest import schema
from optgraph.manifest.document import Document


def resolve_clip(
    document: Document, clip: schema.Clip | None
) -> tuple[str | None, dict[str, float]]:
    """The kind of clip, and its hyperparameters under their names in the graph."""
    if clip is None:
        return None, {}
    given = {key: x for key, x in clip.given().items() if key != "kind" and x is not None}
    if clip.kind:
        defaults = schema.ADAPTIVE_CLIPS[clip.kind]
        for key in sorted(given.keys() - defaults.keys()):
            problem = f"has no effect on {clip.kind}, which takes {', '.join(defaults)}"
            document.fail(["clip", key], problem)
        return clip.kind, {f"clip_{key}": x for key, x in (defaults | given).items()}
    for key in sorted(given.keys() - {"norm", "value", "scope", "eps"}):
        kinds = " or ".join(kind for kind, keys in schema.ADAPTIVE_CLIPS.items() if key in keys)
        document.fail(["clip", key], f"has no effect without `kind: {kinds}`")
    if clip.norm is not None and clip.value is None:
        return clip.scope, {"clip_norm": clip.norm, "clip_eps": clip.eps}
    if clip.value is None or clip.norm is not None:
        document.fail(["clip"], "give either `norm` or `value`, or the `kind` zclip or adagc")
    for key in sorted(given.keys() & {"scope", "eps"}):
        document.fail(["clip", key], "has no effect on a clip by value")
    return "value", {"clip_value": clip.value}


def with_skips(document: Document, manifest: schema.Manifest, spec: Spec) -> Spec:
    """The spec, which has its clip already, with what the manifest says of skipping."""
    skip, spikes = manifest.skip_nonfinite, manifest.skip_spikes
    if skip == "tensor" and spec.clips_together:
        problem = "cannot go with a global clip, which one bad gradient would spoil for all"
        document.fail(["skip_nonfinite"], f"'tensor' {problem}; use true, or `scope: tensor`")
    if spikes and spikes.enabled:
        if skip not in (None, True):
            problem = "must be true with `skip_spikes`, which skips whole steps"
            document.fail(["skip_nonfinite"], problem)
        return replace(
            spec,
            skip_nonfinite=True,
            spike_window=int(spikes.window),
            skips_loss_spikes=spikes.loss,
            hyper=spec.hyper | {"spike_sigmas": spikes.sigmas},
        )
    if skip is None and spec.clip == "adagc":
        # No tensor then waits for another, so each can step during backward.
        return replace(spec, skips_tensors=True)
    if skip is None:
        return replace(spec, skip_nonfinite=spec.clips_together or spec.clips_each)
    return replace(
        spec, skip_nonfinite=skip is True, skips_tensors=skip == "tensor", skip_declined=not skip
    )
