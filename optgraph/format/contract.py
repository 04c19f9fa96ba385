"""The roles, names, shapes and starting values of a step graph's inputs.

The compiler and the runtime both read them from here, and no other module spells a prefix:

    Role.GRAD.of("fc.weight")        "grad/fc.weight"
    tensor_name("m", "fc.weight")    "m/fc.weight"
    role_of("m/fc.weight")           Role.SLOT; `slot_of` gives "m" and `owner_of` "fc.weight"

Names are plain strings, because they are the keys of records and of torch's state dicts.
"""

import enum
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.averages import is_average
from optgraph.format.matrices import ELEMENT, Matrices
from optgraph.format.spec import SCALES, Parameter, Spec, Tensor

VERSION = 1
DOMAIN = "ai.optgraph"
# The newest that onnxruntime 1.19.2 reads is IR 10 and opset 21.
IR_VERSION = 10
OPSET = 18
# The output that replaces an input has that input's name after this prefix.
NEXT = "next_"
# `hyper/lr_factor` has this value when the schedule decides.
FOLLOW_SCHEDULE = -1.0
# In a report: the norm of a gradient that is absent, and the other norms of an idle tensor.
NO_NORM = -1.0


class Role(enum.Enum):
    """What a value is to a step."""

    PARAM = "param"
    RUNNING = "running"
    # State that belongs to one of those two: a moment, an average, a master copy.
    SLOT = "slot"
    # A rule's or a guard's state with one number for each parameter, in one vector for them all.
    SCALAR = "scalar"
    # A rule's state that has one number for all of its parameters, or a guard's statistics.
    OVERALL = "overall"
    GRAD = "grad"
    # A sparse gradient: the numbers of some rows, and a row of values for each.
    INDICES = "indices"
    VALUES = "values"
    # What those come to in the graph, beside a dense gradient: whether an element's row is named.
    NAMED = "named"
    STAT = "stat"
    COUNT = "count"
    HYPER = "hyper"

    def of(self, owner: str) -> str:
        """The graph's name for this value of a tensor, or for a counter or a hyperparameter."""
        return f"{self._value_}/{owner}"


# The tensors that the model itself has, and those that a host gives anew at each step.
WEIGHTS = (Role.PARAM, Role.RUNNING)
GIVEN = (Role.GRAD, Role.NAMED, Role.STAT)
_TENSORS = (*WEIGHTS, Role.SLOT, *GIVEN)

# These slots and the further averages are their own prefix. Any other begins with `CUSTOM_SLOT`.
_NAMED_SLOTS = ("master", "m", "v", "vmax", "ema")
CUSTOM_SLOT = Role.SLOT.of("")
_ROLES = {role.value: role for role in Role} | dict.fromkeys(_NAMED_SLOTS, Role.SLOT)
# As `Role.NAMED`, with a value for each block of a table that has 8-bit state.
NAMED_BLOCKS = Role.NAMED.value + SCALES
_ROLES[NAMED_BLOCKS] = Role.NAMED

HAS_GRAD = "has_grad"
# In a rule's own graph, the output "term.N" is summed over all tensors, and the input "overall.N"
# is given that sum.
TERM, OVERALL = "term.", "overall."
# The key of the metadata that says how matrix rules see their tensors.
MATRICES = f"{DOMAIN}.matrices"
# The key of the metadata that gives the dtype of each sparse gradient's values.
SPARSE = f"{DOMAIN}.sparse"

# The key, in the first group of a PyTorch state_dict, of the state that belongs to no parameter.
SHARED = "optgraph"
# The key in that state, or in its saved settings, of the number of parameters with an average.
AVERAGED = "averaged"


class Count:
    """The names of the counters."""

    STEPS = Role.COUNT.of("steps")  # for each parameter
    APPLIED = Role.COUNT.of("applied")
    SKIPPED = Role.COUNT.of("skipped")
    EMA = Role.COUNT.of("ema")  # of the first average
    RUNNING = Role.COUNT.of("running")  # for each running state


class Window(NamedTuple):
    """The names of a ring of recent values, and of the count of all that have entered it."""

    values: str
    entered: str


class Guard:
    """The names of the guards' statistics. A colon keeps them apart from any rule's states."""

    ZCLIP_STEPS = Role.COUNT.of("zclip:steps")
    ZCLIP_MEAN = Role.OVERALL.of("zclip:mean")
    ZCLIP_VARIANCE = Role.OVERALL.of("zclip:variance")
    ADAGC_STEPS = Role.SCALAR.of("adagc:steps")
    ADAGC_NORM = Role.SCALAR.of("adagc:norm")
    NORMS = Window(Role.OVERALL.of("spikes:norms"), Role.COUNT.of("spikes:norms"))
    LOSSES = Window(Role.OVERALL.of("spikes:losses"), Role.COUNT.of("spikes:losses"))


class Hyper:
    """The names of the hyperparameters that a host sets at each step."""

    GRAD_SCALE = Role.HYPER.of("grad_scale")
    LR_FACTOR = Role.HYPER.of("lr_factor")
    LOSS = Role.HYPER.of("loss")


class Norms:
    """The names of the reports of `norms: true`, which have an entry for each parameter."""

    GRAD, UPDATE, PARAM = "grad_norms", "update_norms", "param_norms"
    # False where a gradient is not finite. Its norm cannot say so while `grad_scale` is NaN.
    ARE_FINITE = "finite_grads"


def slot_name(word: str) -> str:
    """The key in `Parameter.slots` of the state that an optimizer calls `word`."""
    return word if word in _NAMED_SLOTS else CUSTOM_SLOT + word


def tensor_name(slot: str, owner: str) -> str:
    """The graph's name for a slot of a tensor, such as "m/fc.weight".

    `slot` is a key of `Parameter.slots`, or what `slot_of` gave.
    """
    return f"{slot}/{owner}"


def updates_of(average: str) -> str:
    """The name of the counter of the average with this slot."""
    return Role.COUNT.of(average)


def role_of(name: str) -> Role | None:
    """The role of an input. It is None for `has_grad`, outputs and unknown names."""
    prefix, slash, _ = name.partition("/")
    if not slash:
        return None
    return _ROLES.get(prefix) or (Role.SLOT if is_average(prefix) else None)


def is_tensor(name: str) -> bool:
    """Whether an input has one value for each element of a tensor of the model."""
    return role_of(name) in _TENSORS


def is_by_parameter(name: str) -> bool:
    """Whether a name is that of a state vector with an entry for each parameter."""
    return name == Count.STEPS or role_of(name) is Role.SCALAR


def is_scales(name: str) -> bool:
    """Whether a name is that of a tensor with one value for each block of elements."""
    return role_of(name) in (Role.SLOT, Role.NAMED) and slot_of(name).endswith(SCALES)


def split_name(name: str) -> tuple[str, str]:
    """The slot and the owner in a name: "m/fc.weight" gives ("m", "fc.weight")."""
    slot, _, owner = name.removeprefix(CUSTOM_SLOT).partition("/")
    return slot, owner


def slot_of(name: str) -> str:
    """The slot in a name as users know it, such as "m". Other roles give their own word."""
    return split_name(name)[0]


def owner_of(name: str) -> str:
    """The model's name for the tensor, or the key of a counter or a hyperparameter."""
    return split_name(name)[1]


def with_owner(name: str, owner: str) -> str:
    """The name of the same slot of another tensor."""
    return name.removesuffix(owner_of(name)) + owner


def key_of(name: str) -> str:
    """A slot's key in `Parameter.slots`. Unlike `slot_of`, it keeps the prefix "slot/"."""
    return name.removesuffix(f"/{owner_of(name)}")


def matrices_in(metadata: Mapping[str, str]) -> dict[str, Matrices]:
    """How matrix rules see each tensor, from a graph's metadata."""
    try:
        listed = json.loads(metadata.get(MATRICES, "{}"))
        return {name: Matrices.from_json(content) for name, content in listed.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OptgraphError(f"the graph's {MATRICES} is malformed") from None


def state_tensors(spec: Spec) -> Iterator[Tensor]:
    """Every model-sized input that has a `next_` output, under its name in the graph."""
    for parameter in spec.parameters:
        for slot, dtype in {"param": parameter.dtype, **parameter.slots}.items():
            yield Tensor(tensor_name(slot, parameter.name), parameter.shape_of(slot), dtype)
    for running in spec.running:
        yield Tensor(Role.RUNNING.of(running.name), running.shape, running.dtype)
        if running.has_master:
            yield Tensor(tensor_name("master", running.name), running.shape, "float32")


def masks_of(parameter: Parameter) -> list[Tensor]:
    """The masks that say which rows of a table are named, under their names in the graph."""
    slots = [Role.NAMED.value, NAMED_BLOCKS] if parameter.has_blocks else [Role.NAMED.value]
    return [Tensor(tensor_name(x, parameter.name), parameter.shape_of(x), "bool") for x in slots]


def coarse_slots(spec: Spec) -> set[str]:
    """The names of the slots with a value for each block, or another shape than their tensor.

    These are always row-major, however their parameter lies in memory.
    """
    return {
        tensor_name(slot, p.name)
        for p in spec.parameters
        for slot in p.slots
        if slot.endswith(SCALES) or (p.matrices and p.matrices.extent_of(slot) != ELEMENT)
    }


def scalar_states(spec: Spec) -> dict[str, Array]:
    """The rules' scalar states and the guards' statistics, as zeros.

    A parameter whose rule lacks one keeps its 0.
    """
    rules = (spec.groups[index].rule for index in sorted({p.group for p in spec.parameters}))
    shapes: dict[str, tuple[int, ...]] = {}
    for rule in filter(None, rules):
        shapes |= {Role.SCALAR.of(word): (len(spec.parameters),) for word in rule.scalars}
        shapes |= {Role.OVERALL.of(word): () for word in rule.overall}
    return {name: np.zeros(shape) for name, shape in shapes.items()} | guard_states(spec)


def spike_windows(spec: Spec) -> list[Window]:
    """What `skip_spikes` watches."""
    if not spec.spike_window:
        return []
    return [Guard.NORMS, Guard.LOSSES] if spec.skips_loss_spikes else [Guard.NORMS]


def guard_states(spec: Spec) -> dict[str, Array]:
    """The guards' statistics, as zeros."""
    states: dict[str, Array] = {}
    if spec.clip == "zclip":
        states[Guard.ZCLIP_STEPS] = np.zeros((), np.int64)
        states |= {name: np.zeros(()) for name in (Guard.ZCLIP_MEAN, Guard.ZCLIP_VARIANCE)}
    if spec.clip == "adagc":
        states |= {x: np.zeros(len(spec.parameters)) for x in (Guard.ADAGC_STEPS, Guard.ADAGC_NORM)}
    for window in spike_windows(spec):
        states[window.values] = np.zeros(spec.spike_window)
        states[window.entered] = np.zeros((), np.int64)
    return states


def counters(spec: Spec) -> dict[str, Array]:
    """The counters as zeros, with the scalar states, which are kept in the same way."""
    shapes: dict[str, tuple[int, ...]] = {}
    if spec.optimizer:
        shapes[Count.STEPS] = (len(spec.parameters),)
    shapes[Count.APPLIED] = ()
    if spec.skip_nonfinite:
        shapes[Count.SKIPPED] = ()
    for ema in spec.emas:
        shapes[updates_of(ema.slot)] = ()
    if spec.running:
        shapes[Count.RUNNING] = (len(spec.running),)
    counts = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
    return counts | scalar_states(spec)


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
    has_grad = {HAS_GRAD: np.ones(len(spec.parameters), np.bool_)} if spec.optimizer else {}
    return has_grad | {
        Role.HYPER.of(key): np.array(value, np.float64) for key, value in hyper.items()
    }


def reports(spec: Spec) -> dict[str, Array]:
    """The outputs that are not state, as zeros."""
    outputs: dict[str, Array] = {"applied": np.zeros((), np.bool_)}
    if spec.optimizer:
        outputs["lr"] = np.zeros(len(spec.groups))
    if spec.reports_norm:
        outputs["grad_norm"] = np.zeros(())
    if spec.norms:
        count = len(spec.parameters)
        outputs |= {name: np.zeros(count) for name in (Norms.GRAD, Norms.UPDATE, Norms.PARAM)}
        outputs[Norms.ARE_FINITE] = np.zeros(count, np.bool_)
    return outputs
