"""A manifest's `schedule`, as its kind and its numbers under their names in the graph."""

from optgraph.format.values import MILESTONE, RANGES
from optgraph.manifest.document import Document
from optgraph.manifest.schema import SCHEDULE_KEYS, Schedule

# The timescale of an inverse square root with no warm-up, as in transformers.
_TIMESCALE = 10_000.0


def resolve_schedule(
    document: Document, schedule: Schedule | None
) -> tuple[str | None, dict[str, float]]:
    if schedule is None:
        return None, {}
    kind, keys = schedule.kind, ("warmup_steps", *SCHEDULE_KEYS[schedule.kind])
    named = f"{'an' if kind[0] in 'aeiou' else 'a'} {kind} schedule"
    for key in sorted(schedule.given().keys() - {"kind", *keys}):
        document.fail(["schedule", key], f"has no effect on {named}")
    settings = {key: getattr(schedule, key) for key in keys}
    if kind == "inverse_sqrt":
        settings["timescale"] = schedule.timescale or schedule.warmup_steps or _TIMESCALE
    for key, value in settings.items():
        if value in (None, ()):
            document.fail(["schedule"], f"{named} needs `{key}`")
    if kind == "wsd":
        kind += f" {settings.pop('decay_type')}"
    milestones = enumerate(sorted(settings.pop("milestones", ())), 1)
    hyper = {key if key in RANGES else f"schedule_{key}": x for key, x in settings.items()}
    return kind, hyper | {f"{MILESTONE}{number}": step for number, step in milestones}
