"""The two buffers by which an exported library knows what a record says in its metadata.

A C host saves and loads named arrays and nothing else, so a state's record has these too. Both hold
ids, which are hashes of names. `TENSORS` has the id of each entry of the counters, negated in eval
mode. Each row of `SETTINGS` has the id and the value of a setting that was changed, or zeros.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.contract import Hyper, owner_of
from optgraph.runtime.records.info import Change, Info

TENSORS, SETTINGS = NAMES = "library/tensors", "library/settings"
# In C it lasts until it is set again. In Python the rate is an argument of each step.
_LR_FACTOR = owner_of(Hyper.LR_FACTOR)


def id_of(*words: str | None) -> int:
    """A hash of some names. It is never 0, and small enough for a float64 to hold."""
    return 1 + (xxh3_64_intdigest(json.dumps(words).encode()) >> 12)


def buffers_of(info: Info) -> dict[str, Array]:
    """The two buffers of a state's record. Other kinds of record have none."""
    if info.kind != "state":
        return {}
    settings = np.zeros((len(_settings_by_id(info)) + len(info.running) + 1, 2))
    for row, change in zip(settings, info.changes, strict=False):
        row[:] = id_of(change.key, change.group), change.value
    ids = np.array(list(_tensors_by_id(info)), np.int64)
    # A library has no summed micro-batches to load, and only row-major blocks. Ids of zero make
    # it refuse such a record.
    if info.micro_batches or info.orders:
        ids[:] = 0
    # Negative ids say that the weights are those of eval().
    return {TENSORS: -ids if info.is_evaluating else ids, SETTINGS: settings}


def described(assumed: Info, buffers: Mapping[str, Array], label: str) -> Info:
    """The metadata of a file that a C host wrote, from its two buffers.

    `assumed` describes the state that loads the file, and supplies all that the buffers lack.
    """
    info = assumed
    if TENSORS in buffers:
        known, ids = _tensors_by_id(info), buffers[TENSORS].ravel().tolist()
        if ids and ids[0] < 0:
            info, ids = replace(info, is_evaluating=True), [-x for x in ids]
        if sorted(ids) != sorted(known):
            raise OptgraphError(f"{label}: does not fit, since it has other tensors or optimizers")
        names, count = [known[x] for x in ids], len(info.tensors)
        tensors = {name: info.tensors[name] for name in names[:count]}
        running = {name: info.running[name] for name in names[count:]}
        info = replace(info, tensors=tensors, running=running)
    if SETTINGS in buffers:
        settings, passed = _settings_by_id(info), {0, id_of(_LR_FACTOR, None)}
        rows = [row for row in buffers[SETTINGS].reshape(-1, 2).tolist() if row[0] not in passed]
        if any(number not in settings for number, _ in rows):
            raise OptgraphError(
                f"{label}: does not fit, since its host changed a setting that cannot be changed "
                f"here; to load the rest, remove {SETTINGS!r} from the file"
            )
        changes = tuple(Change(*settings[number], value) for number, value in rows)
        info = replace(info, changes=changes, omits=())
    return info


def _tensors_by_id(info: Info) -> dict[int, str]:
    """The name of each tensor by its id, in the order of the counters.

    The rule is part of the id, since two rules may mean different things by slots of one name.
    """
    rules = {name: x.formula for name, x in info.optimizers().items()} if info.optimizer else {}
    parameters = {id_of("param", name, rules.get(name)): name for name in info.tensors}
    return parameters | {id_of("running", name): name for name in info.running}


def _settings_by_id(info: Info) -> dict[int, tuple[str, str | None]]:
    """The key and the group of each hyperparameter, by its id."""
    keys: list[tuple[str, str | None]] = [(key, None) for key in info.hyper]
    keys += [(key, group.name) for group in info.groups for key in group.hyper]
    return {id_of(*key): key for key in keys}
