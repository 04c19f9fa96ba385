"""The names, shapes and starting values of a step graph's inputs.

The compiler and the runtime both read them from here.
"""

from collections.abc import Iterator

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.spec import Spec, Tensor

VERSION = 1
DOMAIN = "ai.optgraph"
NEXT = "next_"
# `hyper/lr_factor` has this value when the schedule decides.
FOLLOW_SCHEDULE = -1.0

_NAMED_SLOTS = ("param", "master", "m", "v", "vmax", "ema", "running", "grad", "stat")


def tensor_name(slot: str, name: str) -> str:
    return f"{slot}/{name}"


def split_name(input_name: str) -> tuple[str, str]:
    """The slot and the tensor that an input's name stands for."""
    slot, _, name = input_name.removeprefix("slot/").partition("/")
    return slot, name


def is_tensor(input_name: str) -> bool:
    """Whether an input has one value for each element of a tensor of the model."""
    return input_name.partition("/")[0] in (*_NAMED_SLOTS, "slot")


def state_tensors(spec: Spec) -> Iterator[Tensor]:
    """Every model-sized input that has a `next_` output, under its name in the graph."""
    for parameter in spec.parameters:
        for slot, dtype in {"param": parameter.dtype, **parameter.slots}.items():
            yield Tensor(tensor_name(slot, parameter.name), parameter.shape_of(slot), dtype)
    for running in spec.running:
        yield Tensor(tensor_name("running", running.name), running.shape, running.dtype)
        if running.has_master:
            yield Tensor(tensor_name("master", running.name), running.shape, "float32")


def counters(spec: Spec) -> dict[str, Array]:
    shapes = {
        "count/steps": (len(spec.parameters),) if spec.optimizer else None,
        "count/applied": (),
        "count/skipped": () if spec.skip_nonfinite else None,
        "count/ema": () if spec.ema else None,
        "count/running": (len(spec.running),) if spec.running else None,
    }
    return {name: np.zeros(shape, np.int64) for name, shape in shapes.items() if shape is not None}


def options(spec: Spec) -> dict[str, Array]:
    """The small optional inputs, with their defaults."""
    hyper: dict[str, float | list[float]] = {}
    for key in dict.fromkeys(key for group in spec.groups for key in group.hyper):
        hyper[key] = [group.hyper.get(key, 0.0) for group in spec.groups]
    if spec.optimizer:
        hyper |= {"grad_scale": 1.0, "lr_factor": FOLLOW_SCHEDULE}
    if spec.reads_loss:
        hyper["loss"] = 0.0
    hyper |= spec.hyper
    if any(running.momentum is not None for running in spec.running):
        hyper["running_momentum"] = [running.momentum or 0.0 for running in spec.running]
    has_grad = {"has_grad": np.ones(len(spec.parameters), np.bool_)} if spec.optimizer else {}
    return has_grad | {f"hyper/{key}": np.array(value, np.float64) for key, value in hyper.items()}


def reports(spec: Spec) -> dict[str, Array]:
    """The outputs that are not state, as zeros."""
    outputs: dict[str, Array] = {"applied": np.zeros((), np.bool_)}
    if spec.optimizer:
        outputs["lr"] = np.zeros(len(spec.groups))
    if spec.computes_norm:
        outputs["grad_norm"] = np.zeros(())
    return outputs
