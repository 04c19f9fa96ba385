"""Write a run's power averages, from which `post_hoc.py` builds an average of any other width.

A snapshot is a record. It has each averaged tensor under its average's slot, and the rest of the
model under "param", all with the names that an export would give them.
"""

from collections.abc import Collection, Mapping

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.averages import Ema
from optgraph.format.contract import Role, tensor_name, updates_of
from optgraph.format.lineage import Stretches
from optgraph.runtime.arrays.store import Store, TensorT
from optgraph.runtime.averages.ema_files import checked_dtype
from optgraph.runtime.records import tensor_file
from optgraph.runtime.records.info import Info, Profile
from optgraph.runtime.records.record import write_record


def profiles_of(store: Store[TensorT], hyper: Mapping[str, float]) -> list[Profile]:
    """What each power average holds now. `hyper` has the step's present numbers."""
    powers = [ema for ema in store.spec.emas if ema.schedule == "power"]
    if not powers:
        raise OptgraphError(
            "a snapshot holds power averages, and there is none; give `ema` two, such as "
            "{schedule: power, sigma_rel: 0.05} and {schedule: power, sigma_rel: 0.1}"
        )
    steps = {ema: int(store.view(updates_of(ema.slot))) for ema in powers}
    profiles = [_profile(ema, ema.numbers(hyper), steps[ema]) for ema in powers]
    # A profile counts time from its own average's start, and a fit needs one clock for all.
    if len({*steps.values()}) > 1:
        counts = ", ".join(f"{ema.label} {count}" for ema, count in steps.items())
        raise OptgraphError(
            f"the power averages have seen different numbers of steps ({counts}), as when one "
            "joins a resumed run; a snapshot needs them to begin together"
        )
    if len({profile.start for profile in profiles}) > 1:
        raise OptgraphError("for a snapshot, all power averages need one update_after_step")
    return profiles


def _profile(ema: Ema, numbers: Mapping[str, float], steps: int) -> Profile:
    if (numbers["ema_min_decay"], numbers["ema_decay"]) != (0, 1):
        raise OptgraphError(
            f"`decay` or `min_decay` limits {ema.label}, so it does not follow a power profile and "
            "no other average can be built from it; leave them out"
        )
    every, after = int(numbers["ema_update_every"]), int(numbers["ema_update_after_step"])
    if steps <= after:
        raise OptgraphError(f"{ema.label} has not begun; take the snapshot after step {after + 1}")
    # It was last a copy in this update. Each update since then stands for `every` steps.
    first = after // every
    updates = (steps - 1) // every - first + 1
    return Profile(ema.slot, numbers["ema_gamma"], first * every, updates * every)


def write_snapshot(
    path: object,
    models: Mapping[Profile, Mapping[str, Array]],
    averaged: Collection[str],
    lineage: Stretches,
    dtype: object,
) -> None:
    """Write the models that the averages would export. `averaged` names their averaged tensors."""
    if not averaged:
        raise OptgraphError("none of the model's tensors is an average, so a snapshot cannot serve")
    arrays = {}
    for profile, model in models.items():
        if odd := [
            n for n, x in model.items() if x.dtype.name not in tensor_file.READABLE.values()
        ]:
            raise OptgraphError(f"a snapshot cannot hold the dtypes of {listing(odd)}")
        for name, array in model.items():
            arrays[tensor_name(profile.slot, name) if name in averaged else Role.PARAM.of(name)] = (
                array
            )
    names = dict.fromkeys(next(iter(models.values())), 0)
    info = Info("snapshot", tensors=names, profiles=tuple(models), lineage=lineage)
    write_record(path, arrays, info, checked_dtype(dtype))
