"""Adam's state as other libraries keep it, and as a record."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, suggestion, warn
from optgraph.format import contract
from optgraph.format.contract import Count, tensor_name
from optgraph.format.spec import Group, Parameter, Spec
from optgraph.runtime.records.info import Info

# What only optgraph keeps. A load leaves these as they are, unless the file had them.
_NOT_IN_FOREIGN_FILES = (
    *("param", "master", "ema", "running", "settings", "unstarted"),
    *(Count.SKIPPED, Count.EMA, Count.RUNNING),
)


@dataclass(frozen=True)
class Moments:
    """One parameter's state. It has no slots before its first gradient."""

    steps: int = 0
    slots: dict[str, Array] = field(default_factory=dict)
    group: int = 0
    # Its master and its average, where one of optgraph's PyTorch optimizers kept them.
    copies: dict[str, Array] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.slots["m"].shape if self.slots else None


@dataclass(frozen=True)
class AdamState:
    """What a file of another library holds, for each parameter by its name."""

    tensors: dict[str, Moments]
    groups: tuple[Group, ...]
    kind: str | None = None
    # Whether the file lists the parameters that have had no gradient yet, as burn's does not.
    lists_unstarted: bool = False
    weights: dict[str, Array] = field(default_factory=dict)
    # Only optgraph's PyTorch optimizers save the rest. The counters have their names in the graph.
    counters: dict[str, int] = field(default_factory=dict)
    buffer_averages: dict[str, Array] = field(default_factory=dict)
    ema_decay: float | None = None
    ema_schedule: str = "constant"
    # The kinds of state that the manifest has no place for, and that a load passes over.
    unwanted: tuple[str, ...] = ()

    def copies(self, slot: str) -> dict[str, Array]:
        """The masters or the averages, by name."""
        own = {name: x.copies[slot] for name, x in self.tensors.items() if slot in x.copies}
        return own | (self.buffer_averages if slot == "ema" else {})


def fit_to_manifest(state: AdamState, spec: Spec, source: Path) -> AdamState:
    """Check names, shapes and slots, and give each parameter its owner's name and its dtypes."""
    if [x.kind for x in optimizers.in_use(spec)] != ["adam"]:
        raise OptgraphError(
            f"{source}: holds Adam's state, but the manifest's optimizer is not Adam"
        )
    parameters = {parameter.name: parameter for parameter in spec.parameters}
    frozen = {tensor.name for tensor in spec.frozen}
    tensors, problems = dict.fromkeys(() if state.lists_unstarted else parameters, Moments()), []
    left_out = []
    for name, moments in state.tensors.items():
        owner = spec.ties.get(name, name)
        if owner in frozen:
            if moments.steps or moments.copies:
                left_out.append(name)
            continue
        parameter = parameters.get(owner)
        if parameter is None:
            problems.append(f"the manifest has no parameter {name!r}{suggestion(name, parameters)}")
            continue
        wanted = parameter.slots.keys() & {"m", "v", "vmax"}
        if moments.shape is not None and moments.shape != parameter.shape:
            hint = "; see --transpose" if moments.shape == parameter.shape[::-1] else ""
            problems.append(
                f"{name!r} has the shape {list(moments.shape)}, "
                f"but {list(parameter.shape)} in the manifest{hint}"
            )
        elif moments.slots.keys() - wanted:
            problems.append(f"{name!r} was trained with amsgrad, which the manifest has off")
        elif moments.slots:
            # As in burn, a maximum that was not kept starts from the present v.
            slots = {"vmax": moments.slots["v"]} | moments.slots
            cast = {
                s: slots[s].astype(dtypes.NUMPY[parameter.slots[s]], copy=False) for s in wanted
            }
            copies = {s: _in_slot_dtype(x, s, parameter) for s, x in moments.copies.items()}
            moments = replace(moments, slots=dict(sorted(cast.items())), copies=copies)
        tensors[owner] = moments
    if problems:
        raise OptgraphError("\n  ".join([f"{source}: does not fit the manifest", *problems]))
    if left_out:
        warn(f"{source}: the state of {listing(left_out)} is left out, as the manifest freezes it")
    averages = {
        name: _in_slot_dtype(x, "ema", parameters[name]) if name in parameters else x
        for name, x in state.buffer_averages.items()
    }
    state = replace(state, tensors=tensors, buffer_averages=averages)
    unwanted = _unwanted(state, spec, source)
    return replace(state, ema_schedule=spec.ema or state.ema_schedule, unwanted=unwanted)


def _in_slot_dtype(array: Array, slot: str, parameter: Parameter) -> Array:
    return array.astype(dtypes.NUMPY[parameter.slots.get(slot, array.dtype.name)], copy=False)


def _unwanted(state: AdamState, spec: Spec, source: Path) -> tuple[str, ...]:
    """The kinds of state that the manifest has no place for, which a load must pass over.

    The record keeps all masters and averages, so this warns where a load will not take them all.
    """
    unwanted = [name for name in state.counters if name not in contract.counters(spec)]
    for slot, what in (("master", "masters"), ("ema", "averages")):
        held, wanted = state.copies(slot), {p.name for p in spec.parameters if slot in p.slots}
        if held and not wanted:
            unwanted.append(slot)
            warn(f"{source}: the record keeps its {what}, but the manifest has none to load")
        elif held and (unlike := sorted(held.keys() ^ wanted)):
            warn(
                f"{source}: only one of it and the manifest has {what} of {listing(unlike)}; "
                "the record keeps the file's, so load it into a state with strict=False"
            )
    return tuple(unwanted)


def widened(state: AdamState) -> AdamState:
    """The state with moments of float32 or wider, as a manifest has them by default."""

    def wide(arrays: dict[str, Array]) -> dict[str, Array]:
        return {
            key: array.astype(dtypes.arithmetic_type(array.dtype.name), copy=False)
            for key, array in arrays.items()
        }

    tensors = {
        name: replace(moments, slots=wide(moments.slots), copies=wide(moments.copies))
        for name, moments in state.tensors.items()
    }
    return replace(state, tensors=tensors, buffer_averages=wide(state.buffer_averages))


def as_record(state: AdamState) -> tuple[dict[str, Array], Info]:
    """The tensors and the metadata of the state's record."""
    buffers = tuple(name for name in state.buffer_averages if name not in state.tensors)
    tensors = state.tensors | dict.fromkeys(buffers, Moments())
    arrays = {
        tensor_name(slot, name): array
        for name, moments in tensors.items()
        for slot, array in moments.slots.items()
    }
    whole = {slot: state.copies(slot) for slot in ("master", "ema")}
    whole["param"] = {name: state.weights[name] for name in tensors if name in state.weights}
    arrays |= {tensor_name(slot, n): x for slot, kept in whole.items() for n, x in kept.items()}
    steps = np.array([moments.steps for moments in tensors.values()], np.int64)
    applied = max(int(steps.max(initial=0)), state.counters.get(Count.APPLIED, 0))
    counters = state.counters | {Count.APPLIED: applied}
    arrays |= {Count.STEPS: steps} | {n: np.array(x, np.int64) for n, x in counters.items()}
    loaded = {*counters, *(slot for slot, kept in whole.items() if kept)} - set(state.unwanted)
    info = Info(
        "state",
        omits=tuple(kind for kind in _NOT_IN_FOREIGN_FILES if kind not in loaded),
        tensors={name: moments.group for name, moments in tensors.items()},
        buffers=buffers,
        optimizer=state.kind or "adam",
        groups=state.groups,
        ema=state.ema_schedule if whole["ema"] else None,
        hyper={} if state.ema_decay is None else {"ema_decay": state.ema_decay},
    )
    return arrays, info
