"""An optimizer as `pickle` and `copy` take it. The keys here are a stored format."""

from typing import Any

import torch

from optgraph.api.earlier_releases import move_labels_aside
from optgraph.format.lineage import Lineage
from optgraph.language.definition import Definition
from optgraph.torch.algorithm import is_users_kind
from optgraph.torch.checkpoint import rests
from optgraph.torch.core import Core, Progress
from optgraph.torch.groups.membership import Membership
from optgraph.torch.groups.recipe import Recipe

SETTINGS, IN_BACKWARD = "_settings", "_in_backward"
_OUR_KEYS = (
    SETTINGS,
    IN_BACKWARD,
    "_shared",
    "_buffers",
    "_loaded_numbers",
    "_disposable",
    "_rests",
    "_lineage",
)


def contents_of(core: Core) -> dict[str, Any]:
    """What `__getstate__` gives. It makes no state."""
    core.refuse_midway("copy or save the optimizer")
    core.follow_kinds()
    progress = core.progress
    rests.rejoin(progress.rests, core.states)
    return {
        "defaults": core.optimizer.defaults,
        "state": core.states,
        "param_groups": core.groups,
        SETTINGS: core.recipe.pickled() | {"model": core.model, "norm_group": core.norm_group},
        IN_BACKWARD: core.early is not None,
        "_shared": progress.shared,
        "_buffers": core.buffers,
        "_loaded_numbers": progress.loaded_numbers,
        "_disposable": progress.disposable,
        "_rests": rests.as_plain(progress.rests),
        "_lineage": core.lineage_to_save(),
    }


def is_pickle(contents: dict[str, Any]) -> bool:
    """Whether `__setstate__` was given a whole optimizer, and not just a loaded state."""
    return SETTINGS in contents


def torchs_part(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents that become attributes of the optimizer, a subclass's own among them."""
    return {key: value for key, value in contents.items() if key not in _OUR_KEYS}


def restored_core(
    optimizer: torch.optim.Optimizer, recipe: Recipe, contents: dict[str, Any]
) -> Core:
    settings, groups = contents[SETTINGS], contents["param_groups"]
    for group in groups:
        kind = group.get("kind")
        if not (isinstance(kind, Definition) or is_users_kind(kind)):
            move_labels_aside(group)
    core = Core(optimizer, recipe, settings.get("norm_group"), settings.get("model"))
    core.buffers = contents["_buffers"]
    core.deepspeed_watch.follow(groups)
    core.progress = Progress(
        shared=contents["_shared"],
        membership=Membership(groups),
        is_unmade=not contents["state"],
        loaded_numbers=contents.get("_loaded_numbers", {}),
        disposable=contents.get("_disposable", frozenset()),
        rests=rests.from_plain(contents.get("_rests", {})),
        lineage=Lineage(contents.get("_lineage", ())),
    )
    return core
