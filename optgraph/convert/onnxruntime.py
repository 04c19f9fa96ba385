"""Records to and from the checkpoints of onnxruntime-training."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.convert.adam_state import AdamState, Moments
from optgraph.embed.checkpoint import Checkpoint, StockState
from optgraph.embed.state import (
    BATCHES,
    FIXED_RATE,
    MOMENTS,
    PREFIX,
    as_limbs,
    as_stored,
    embedded_info,
    embedded_record,
    embedded_state,
)
from optgraph.format import contract
from optgraph.format.averages import is_average
from optgraph.format.contract import Count, Hyper, Role, role_of, slot_of, tensor_name
from optgraph.format.spec import DEFAULT_GROUP, Group
from optgraph.runtime.records import matching
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.record import Record, read_arrays, require_kind, write_record


def stock_state(checkpoint: Checkpoint, source: Path) -> AdamState:
    """The Adam state that onnxruntime-training's own optimizer left in a checkpoint."""
    state = checkpoint.optimizer
    if state is None or not state.moments or any(len(x) < 2 for x in state.moments.values()):
        raise OptgraphError(
            f"{source}: holds no Adam moments; save it with include_optimizer_state=True"
        )
    tensors = {
        name: Moments(state.step, {slot: stored[key] for slot, key in MOMENTS.items()})
        for name, stored in state.moments.items()
    }
    groups = (Group(DEFAULT_GROUP, None, {}),)
    return AdamState(tensors, groups, lists_unstarted=True, weights=checkpoint.trainable)


def write_embedded_as_record(checkpoint: Checkpoint, info: Info, output: Path) -> None:
    write_record(output, *embedded_record(checkpoint, info))


def to_checkpoint(record: Record, template: Checkpoint | None) -> Checkpoint:
    """A record as a checkpoint.

    `template` supplies the frozen parameters, and says whether the step is embedded.
    """
    require_kind(record, "state")
    if record.info.micro_batches:
        raise OptgraphError(f"{record.label}: holds micro-batches, which a checkpoint cannot")
    record.verify()
    arrays = read_arrays(record, record.tensors)
    weights = {
        name: arrays[key] for name in record.info.tensors if (key := Role.PARAM.of(name)) in arrays
    }
    if template is None and len(weights) < len(record.info.tensors):
        raise OptgraphError(f"{record.label}: holds no parameters; give them with --checkpoint")
    template = template or Checkpoint(weights)
    running = {n: arrays[key] for n in template.frozen if (key := Role.RUNNING.of(n)) in arrays}
    if absent := [name for name in record.info.tensors if name not in template.trainable]:
        raise OptgraphError(f"the checkpoint does not train {listing(absent)}")
    filled = replace(
        template,
        trainable=_filled(template.trainable, weights),
        frozen=_filled(template.frozen, running),
    )
    if info := embedded_info(template):
        return replace(
            filled, frozen=_filled(filled.frozen, _embedded(record, arrays, template, info))
        )
    return replace(filled, optimizer=_stock(record, arrays, template))


def _filled(old: dict[str, Array], new: dict[str, Array]) -> dict[str, Array]:
    """`old`, with the arrays of `new` in the place of those with the same shape and dtype."""
    if unlike := [n for n, x in new.items() if (x.shape, x.dtype) != (old[n].shape, old[n].dtype)]:
        raise OptgraphError(
            f"the checkpoint has another shape or dtype for {listing(unlike)}. "
            "To change a record's precision, load it with convert=True and save it"
        )
    return old | new


def _stock(record: Record, arrays: dict[str, Array], template: Checkpoint) -> StockState:
    """A record's moments, as the state of onnxruntime-training's own optimizer."""
    info, slots = record.info, {slot_of(name) for name in arrays if contract.is_tensor(name)}
    averages = set(filter(is_average, slots))
    if beyond := sorted(slots - {"param", "running", *averages, *MOMENTS}):
        raise OptgraphError(f"{record.label}: the stock optimizer has no {listing(beyond)}")
    steps = set(arrays[Count.STEPS].tolist()) if Count.STEPS in arrays else set()
    if not slots >= MOMENTS.keys() or len(steps) != 1:
        raise OptgraphError(
            f"{record.label}: the stock optimizer needs Adam's state at one step count"
        )
    matching.require_adam(record)
    if absent := [name for name in template.trainable if tensor_name("m", name) not in arrays]:
        raise OptgraphError(f"{record.label}: has no moments for {listing(absent)}")
    if averages:
        warn("the stock optimizer has no place for the EMA")
    moments = {
        name: {
            key: arrays[tensor_name(slot, name)].astype(np.float32) for slot, key in MOMENTS.items()
        }
        for name in template.trainable
    }
    return StockState(steps.pop(), info.lr or 0.0, moments)


def _embedded(
    record: Record, arrays: dict[str, Array], template: Checkpoint, info: Info
) -> dict[str, Array]:
    """A record's state as the frozen tensors of a checkpoint whose embedded step has `info`."""
    for problem in matching.other_optimizers(record.info, info):
        raise OptgraphError(f"{record.label}: {problem}")
    state = {name: array.copy() for name, array in embedded_state(template).items()}
    wanted = [name for name in state if role_of(name) is not Role.HYPER]
    omitted = {name for name in wanted if {name, slot_of(name)} & set(record.info.omits)}
    if absent := [name for name in wanted if name not in arrays and name not in omitted]:
        raise OptgraphError(f"{record.label}: lacks {listing(absent)}")
    state |= {name: arrays[name] for name in wanted if name in arrays}
    for vector in filter(contract.is_by_parameter, wanted):
        entries = dict(zip(record.info.tensors, arrays[vector], strict=True))
        state[vector] = np.array([entries[name] for name in info.tensors])
    groups = {None: 0} | {group.name: index for index, group in enumerate(info.groups)}
    for change in record.info.changes:
        if change.group not in groups or Role.HYPER.of(change.key) not in state:
            raise OptgraphError(f"{record.label}: the checkpoint has no place for its {change.key}")
        state[Role.HYPER.of(change.key)].flat[groups[change.group]] = change.value
    rate, base = record.info.metadata.get(FIXED_RATE), state[Role.HYPER.of("lr")][-1]
    state[Hyper.LR_FACTOR][...] = (
        contract.FOLLOW_SCHEDULE if rate is None else float(rate) / (base or 1)
    )
    matching.warn_of_differences(record, matching.manifest_differences(record.info, info))
    for name in wanted:
        if role_of(name) is Role.COUNT and template.frozen[PREFIX + name].dtype == np.float32:
            state[name] = as_limbs(state[name])
    return as_stored(state) | {BATCHES: np.zeros(1, np.float32)}
