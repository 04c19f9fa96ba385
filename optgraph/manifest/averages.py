"""A manifest's `ema`, as the averages of a step and their hyperparameters."""

from typing import NamedTuple

from optgraph.format import limits, values
from optgraph.format.averages import Ema, power_exponent
from optgraph.manifest import schema
from optgraph.manifest.document import Document, Location


class ResolvedEma(NamedTuple):
    ema: Ema
    # Where the manifest has it.
    place: Location
    # Its own dtype. With None, each group's `precision.ema` decides.
    dtype: str | None
    # Under their names in the graph.
    hyper: dict[str, float]


def resolve_averages(document: Document, manifest: schema.Manifest) -> list[ResolvedEma]:
    sections = manifest.emas()
    if len(sections) > limits.MAX_AVERAGES:
        document.fail(["ema"], f"has more averages than the limit of {limits.MAX_AVERAGES}")
    resolved: list[ResolvedEma] = []
    for place, section in sections.items():
        if section.name and any(section.name == x.ema.name for x in resolved):
            document.fail([*place, "name"], f"another average is named {section.name!r} too")
        ema = Ema.at(len(resolved), section.schedule, section.name)
        hyper = {ema.key(key): x for key, x in _numbers(document, place, section).items()}
        if problem := values.conflict(hyper, [ema]):
            document.fail(place, problem)
        resolved.append(ResolvedEma(ema, place, section.precision, hyper))
    return resolved


def _numbers(document: Document, place: Location, ema: schema.Ema) -> dict[str, float]:
    """One average's hyperparameters, under their plain keys."""
    used = {"warm": {"gamma", "power"}, "power": {"gamma", "sigma_rel"}}.get(ema.schedule, set())
    for key in sorted(ema.given().keys() & {"gamma", "power", "sigma_rel"} - used):
        document.fail([*place, key], f"has no effect on the {ema.schedule} schedule")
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
            document.fail([*place, "sigma_rel"], "sets gamma; give only one of the two")
        hyper["ema_gamma"] = ema.gamma or power_exponent(ema.sigma_rel)
    return hyper
