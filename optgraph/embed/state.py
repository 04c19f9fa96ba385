"""A step's state as frozen parameters of a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.embed.checkpoint import Checkpoint, StockState
from optgraph.format import codecs, contract
from optgraph.format.contract import HAS_GRAD, Count, Hyper, Role, role_of, tensor_name
from optgraph.format.spec import Spec
from optgraph.runtime.records.info import Change, Info, describe

PREFIX = "optgraph/"
# How many train calls have added to the gradients since the last step.
BATCHES = PREFIX + "batches"
# Before the name of a BatchNorm statistic, among the state.
LAST_FINITE = "last_finite/"
# Where `optgraph.ort.Optimizer` keeps a rate that was set, in its state's metadata.
FIXED_RATE = "onnxruntime.learning_rate"
MOMENTS = {"m": "momentum0", "v": "momentum1"}
_INFO = "optgraph.info"
# A counter that must be float32 is kept as two digits in this base.
LIMB = 1 << 24
# A checkpoint cannot hold 16-bit floats, so it holds their bits. The sign tells the two apart.
BITS = {dtypes.NUMPY["bfloat16"]: np.dtype("uint16"), dtypes.NUMPY["float16"]: np.dtype("int16")}
_FLOATS = {bits: dtype for dtype, bits in BITS.items()}


def stepped_stock(spec: Spec, checkpoint: Checkpoint) -> StockState | None:
    """The stock optimizer's state, if it has stepped. Refuses one that `spec` cannot go on from."""
    if not (checkpoint.optimizer and checkpoint.optimizer.step):
        return None
    is_adam = all(x.formula == "adam" for x in optimizers.in_use(spec))
    moments = checkpoint.optimizer.moments
    has_moments = all(len(moments.get(p.name, ())) == len(MOMENTS) for p in spec.parameters)
    if not (is_adam and has_moments) or any("vmax" in p.slots for p in spec.parameters):
        raise OptgraphError(
            "the checkpoint holds the stock optimizer's state, which this optimizer cannot go on "
            "from; save it without include_optimizer_state"
        )
    return checkpoint.optimizer


def stock_record(spec: Spec, stock: StockState) -> tuple[dict[str, Array], Info]:
    """The stock optimizer's moments and counters as a record, which has no other state."""
    arrays = {
        tensor_name(slot, p.name): stock.moments[p.name][key]
        for p in spec.parameters
        for slot, key in MOMENTS.items()
    }
    counters = contract.counters(spec)
    arrays |= {
        name: np.full_like(counters[name], stock.step) for name in (Count.STEPS, Count.APPLIED)
    }
    return arrays, describe(spec, omits=("param", "settings"))


def initial_state(spec: Spec, checkpoint: Checkpoint) -> dict[str, Array]:
    """A new step's state, by the graph's names. It goes on from a stock optimizer's state."""
    state = contract.counters(spec)
    state |= {name: x for name, x in contract.options(spec).items() if name != HAS_GRAD}
    stock = stepped_stock(spec, checkpoint)
    for p in spec.parameters:
        for slot, dtype in p.slots.items():
            array = np.zeros(p.shape_of(slot), dtypes.NUMPY[dtype])
            state[tensor_name(slot, p.name)] = array
            if codecs.is_copy(slot):
                array[...] = checkpoint.trainable[p.name]
            elif stock and slot in MOMENTS:
                array[...] = stock.moments[p.name][MOMENTS[slot]]
    if stock:
        for name in (Count.STEPS, Count.APPLIED):
            state[name][...] = stock.step
    return state


def as_limbs(count: Array) -> Array:
    """A counter as two float32 digits, the high one first."""
    return np.stack([count // LIMB, count % LIMB]).astype(np.float32)


def as_stored(state: Mapping[str, Array]) -> dict[str, Array]:
    """The state under the names and in the dtypes that it has in a checkpoint."""
    return {PREFIX + name: x.view(BITS.get(x.dtype, x.dtype)) for name, x in state.items()}


def with_state(checkpoint: Checkpoint, state: Mapping[str, Array], spec: Spec) -> Checkpoint:
    """A checkpoint with a step's state and description in the place of the stock optimizer's."""
    frozen = checkpoint.frozen | as_stored(state)
    properties = checkpoint.properties | {_INFO: json.dumps(describe(spec).as_json())}
    return Checkpoint(
        checkpoint.trainable, frozen | {BATCHES: np.zeros(1, np.float32)}, None, properties
    )


def embedded_info(checkpoint: Checkpoint) -> Info | None:
    """The description of the step that a checkpoint has, or None if it has none."""
    text = checkpoint.properties.get(_INFO)
    return None if text is None else Info.from_json(json.loads(str(text)))


def embedded_record(checkpoint: Checkpoint, info: Info) -> tuple[dict[str, Array], Info]:
    """An embedded step's weights and state as a record. `info` is from `embedded_info`."""
    state = embedded_state(checkpoint)
    arrays = {name: x for name, x in state.items() if role_of(name) is not Role.HYPER}
    arrays |= {Role.PARAM.of(name): checkpoint.trainable[name] for name in info.tensors}
    places: list[tuple[str | None, dict[str, float], int]] = [(None, info.hyper, 0)]
    places += [(group.name, group.hyper, index) for index, group in enumerate(info.groups)]
    changes = []
    for group_name, in_manifest, index in places:
        for key, initial in in_manifest.items():
            value = float(state[Role.HYPER.of(key)].flat[index])
            if value != initial:
                changes.append(Change(key, group_name, value))
    rate = float(state[Hyper.LR_FACTOR] * state[Role.HYPER.of("lr")][-1])
    metadata = {FIXED_RATE: repr(rate)} if state[Hyper.LR_FACTOR] >= 0 else {}
    omits = ("running", Count.RUNNING)
    return arrays, replace(info, changes=tuple(changes), omits=omits, metadata=metadata)


def embedded_state(checkpoint: Checkpoint) -> dict[str, Array]:
    """An embedded step's state by the graph's names, with int64 counters and 16-bit floats."""
    state = {}
    for key, array in checkpoint.frozen.items():
        if key.startswith(PREFIX) and not key.startswith((BATCHES, PREFIX + LAST_FINITE)):
            name = key.removeprefix(PREFIX)
            if role_of(name) is Role.COUNT and array.dtype == np.float32:
                array = np.array(array[0].astype(np.int64) * LIMB + array[1].astype(np.int64))
            state[name] = array.view(_FLOATS.get(array.dtype, array.dtype))
    return state
