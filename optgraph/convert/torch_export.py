"""A record as a PyTorch Adam or AdamW `state_dict`, with NumPy arrays for its tensors."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.compiler.graph.schedule import factor_after
from optgraph.convert.torch_state import ADAM_KEYS, COPIES, COUNTERS
from optgraph.format import contract, torch_optim
from optgraph.format.averages import is_average
from optgraph.format.contract import AVERAGED, SHARED, Count, slot_of
from optgraph.format.spec import DEFAULT_GROUP, Group, Spec
from optgraph.manifest.torch_names import match_names
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.matching import require_adam
from optgraph.runtime.records.record import Record, read_arrays, require_kind

_KEYS = ADAM_KEYS | {slot: slot for slot in COPIES}
_GUARDS = ("zclip:", "adagc:", "spikes:")


def to_state_dict(record: Record, spec: Spec | None) -> dict[str, Any]:
    """The record's `state_dict`. A manifest gives the model's order and names."""
    require_kind(record, "state")
    info = record.info
    require_adam(record)
    if info.micro_batches:
        raise OptgraphError(f"{record.label}: holds micro-batches, which torch's file cannot")
    order = _model_order(record, spec)
    record.verify()
    slots = {name: slot_of(name) for name in record.tensors}
    wanted = [name for name, slot in slots.items() if slot in (*_KEYS, "count")]
    arrays = {
        name: x.astype(np.float32) if dtypes.is_narrow(x.dtype.name) else x
        for name, x in read_arrays(record, wanted).items()
    }
    left = {x for x in slots.values() if x.partition(".")[0] in ("param", "running")}
    left |= {x for x in slots.values() if is_average(x) and x not in _KEYS}
    if any(name.partition("/")[2].startswith(_GUARDS) for name in slots):
        left.add("the guards' statistics")
    if left:
        warn(f"torch's optimizer file has no place for: {', '.join(sorted(left))}")

    changes = {(change.group, change.key): change.value for change in info.changes}
    shared = {key: changes.get((None, key), x) for key, x in info.hyper.items()}
    done = int(arrays[Count.APPLIED])
    factor = factor_after(info.schedule, done, shared)
    steps = dict(zip(info.tensors, arrays[Count.STEPS].tolist(), strict=True))
    state: dict[int, dict[str, Any]] = {}
    groups: list[dict[str, Any]] = []
    numbers = iter(range(len(steps)))
    for index, group in enumerate(info.groups):
        names = {next(numbers): name for name in order if info.tensors[name] == index}
        hyper = {key: changes.get((group.name, key), x) for key, x in group.hyper.items()}
        if group.name == DEFAULT_GROUP and info.lr is not None and done:
            planned = hyper["lr"] * factor_after(info.schedule, done - 1, shared)
            if not math.isclose(info.lr, planned, rel_tol=1e-6):
                warn(
                    f"the last step had the rate {info.lr:g}, but the file has the settings' rates"
                )
        if not names:
            continue
        entry = _torch_group(record, replace(group, hyper=hyper))
        if info.schedule:
            entry |= {"initial_lr": entry["lr"], "lr": entry["lr"] * factor}
        param_names = [order[name] for name in names.values()]
        groups.append(entry | {"params": list(names), "param_names": param_names})
        for number, name in names.items():
            keys = {key: contract.tensor_name(slot, name) for slot, key in _KEYS.items()}
            own = {key: arrays[x] for key, x in keys.items() if x in arrays}
            if steps[name] or (own.keys() & COPIES and ADAM_KEYS["m"] in own):
                state[number] = {"step": np.array(steps[name], np.float32)} | own
    if Count.EMA in arrays or arrays.get(Count.SKIPPED) or done != max(steps.values(), default=0):
        groups[0][SHARED] = _shared_state(info, arrays, shared, state)
    return {"state": state, "param_groups": groups}


def _shared_state(
    info: Info, arrays: dict[str, Array], hyper: dict[str, float], state: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    """What optgraph's own optimizers keep for no parameter. torch's pass it through."""
    in_state = {id(own["ema"]) for own in state.values() if "ema" in own}
    shared: dict[str, Any] = {name: arrays[name] for name in COUNTERS if name in arrays}
    shared |= {n: x for n, x in arrays.items() if slot_of(n) == "ema" and id(x) not in in_state}
    if "ema_decay" in hyper:
        shared["ema_decay"] = float(hyper["ema_decay"])
    if info.ema not in (None, "constant"):
        warn(
            f"the EMA has the schedule {info.ema}, which torch's file does not hold; "
            "optgraph.torch.Optimizer continues it from the manifest"
        )
    return shared | {AVERAGED: len(in_state)}


def _model_order(record: Record, spec: Spec | None) -> dict[str, str]:
    """The record's parameters in the order in which torch loads them, with their new names."""
    if not (spec or record.info).in_model_order:
        warn(
            "the parameters are in alphabetical order, which is probably not the model's; give a "
            "--manifest that lists them in its order, or order them as the file's param_names"
        )
    buffers = set(record.info.buffers)
    names = [name for name in record.info.tensors if name not in buffers]
    if spec is None:
        return dict(zip(names, names, strict=True))
    shapes = {parameter.name: parameter.shape for parameter in spec.parameters}
    order = match_names(shapes, names)
    unlike = (shapes.keys() - order.keys()) | (set(names) - set(order.values()))
    for name, own in order.items():
        stored = record.tensors.get(contract.tensor_name("m", own))
        if stored and stored.shape != shapes[name]:
            unlike.add(name)
    if unlike:
        raise OptgraphError(
            f"{record.label}: differs from the manifest in {listing(sorted(unlike))}"
        )
    return {order[name]: name for name in shapes}


def _torch_group(record: Record, group: Group) -> dict[str, Any]:
    """A group's settings as a parameter group of torch's Adam, if that can express them."""
    rule, hyper = group.rule, group.hyper
    if rule is None:
        raise OptgraphError(
            f"{record.label}: does not know its hyperparameters; load it into a state and save that"
        )
    decays = bool(hyper.get("weight_decay"))
    beyond_torch = {
        "eps_mode: raw": rule["eps_mode"] == "raw",
        "amsgrad: corrected": rule["amsgrad"] == "corrected",
        "bias_correction: false": not rule["bias_correction"],
        "cautious": decays and rule["cautious"],
        "decay: after": decays and rule["decay"] == "after",
        "decay_scaled_by_lr: false": decays
        and rule["decay"] != "l2"
        and not rule["decay_scaled_by_lr"],
    }
    if used := [setting for setting, is_used in beyond_torch.items() if is_used]:
        raise OptgraphError(
            f"{record.label}: torch cannot continue the group {group.name!r}, "
            f"which has {', '.join(used)}"
        )
    return {
        "lr": hyper["lr"],
        "betas": (hyper["beta1"], hyper["beta2"]),
        "eps": hyper["eps"],
        "weight_decay": hyper.get("weight_decay", 0.0),
        **torch_optim.group_switches(rule),
        "foreach": None,
        "fused": None,
        "capturable": False,
        "differentiable": False,
    }
