"""A resolved manifest: every default filled in, every tensor named and placed in its group.

Choices that shape the graph are fields. Numbers that are inputs of the graph are in the `hyper`
mappings, under their names there. Compiled folders store these classes as JSON, so a new field
needs a default that keeps the old meaning.
"""

import functools
import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from optgraph.base import dtypes
from optgraph.format import averages
from optgraph.format.averages import Ema
from optgraph.format.matrices import Matrices, Pieces, Shards
from optgraph.format.traits import Traits

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

Value = TypeVar("Value")
SwitchValue: TypeAlias = (
    bool | int | float | str | tuple[int, ...] | tuple[float, ...] | tuple[tuple[float, ...], ...]
)
DEFAULT_GROUP = "default"
# A slot whose name ends in SCALES has one entry for each BLOCK elements, in memory order.
SCALES, BLOCK = ".scales", 64


def scales_shape(shape: tuple[int, ...]) -> tuple[int]:
    """The shape of the scales of a tensor with this shape: one for each block."""
    return (-(-math.prod(shape) // BLOCK),)


# In JSON every rule has these switches, at these values if its optimizer lacks them. Stored rules
# have always had them, so a rule that was read back compares equal to a new one.
_COMMON_SWITCHES: dict[str, bool | str] = {
    "decay": "none",
    "maximize": False,
    "eps_mode": "corrected",
    "amsgrad": "off",
    "cautious": False,
    "bias_correction": True,
    "decay_scaled_by_lr": True,
    "nesterov": False,
}
_NOT_RECORDED = ("signature", "other_graphs", "traits")


@dataclass(frozen=True, eq=False)
class Rule:
    """Which update formula a group uses. Its optimizer's file says what the switches mean."""

    # The formula: a built-in rule's name, or a traced rule's name and digest. A graph that declares
    # nothing of itself is "custom".
    kind: str
    slots: tuple[str, ...]
    switches: dict[str, SwitchValue] = field(default_factory=dict)
    # A custom rule's ONNX model in base64, and each slot's rows if it is a memory buffer, else 0.
    graph: str | None = None
    rows: tuple[int, ...] = ()
    reads_loss: bool = False
    # Its states that have one number for each tensor, and one for all of them.
    scalars: tuple[str, ...] = ()
    overall: tuple[str, ...] = ()
    # Whether it takes a sum over all its tensors.
    sums_all: bool = False
    # The numbers that its overall states read, which all its groups must share.
    common: tuple[str, ...] = ()
    # Whether a custom rule sees matrices. Then its slots with one value for each row, those with
    # one for each column, and those that start as the parameter.
    is_matrix: bool = False
    row_states: tuple[str, ...] = ()
    column_states: tuple[str, ...] = ()
    param_states: tuple[str, ...] = ()
    # Whether a custom rule decomposes or sorts a matrix, or makes an identity.
    has_linear_algebra: bool = False
    # A record needs none of the following, so `as_json` and comparisons leave them out.
    # A traced rule's declarations as JSON, and its graphs for views that `graph` does not serve.
    signature: str | None = None
    other_graphs: dict[str, str] | None = None
    # None only in a record, and in what an earlier release stored until that is upgraded.
    traits: Traits | None = None

    @property
    def is_split(self) -> bool:
        """Whether a part of the rule runs for all tensors at once, before they are updated."""
        return bool(self.scalars or self.overall or self.sums_all)

    def __getitem__(self, switch: str) -> Any:
        return self.switches[switch]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.as_json() == other.as_json()

    def __hash__(self) -> int:
        return hash((self.kind, self.slots))

    def pieces(self, shape: tuple[int, ...]) -> Pieces:
        """The shapes of the matrices into which `split_rows` cuts a tensor. Raises `ValueError`."""
        split = self.switches.get("split_rows")
        if not split or not shape or not math.prod(shape):
            return ()
        rows, columns = Matrices().seen(shape)
        if isinstance(split, int):
            if rows % split:
                raise ValueError(f"its {rows} rows cannot be divided into {split} equal matrices")
            return ((rows // split, columns),) * split
        lengths = [int(length) for length in self["split_rows"]]
        if sum(lengths) != rows:
            raise ValueError(f"it has {rows} rows, and {lengths} add up to {sum(lengths)}")
        return tuple((length, columns) for length in lengths)

    def as_json(self) -> dict[str, Any]:
        """The rule as one flat dict, with its switches beside its fields.

        Most fields are left out while they are empty, which also makes an old pickle's rule, that
        lacks them, equal to a new one.
        """
        always = ("graph", "rows", "reads_loss")
        fields = {
            key: value
            for key, value in vars(self).items()
            if key not in ("switches", *_NOT_RECORDED) and (value or key in always)
        }
        return {"kind": self.kind, "slots": self.slots} | _COMMON_SWITCHES | self.switches | fields

    def _whole_json(self) -> dict[str, Any]:
        """`as_json`, with the fields that a compiled folder needs too."""
        others = {key: getattr(self, key) for key in _NOT_RECORDED if getattr(self, key)}
        if self.traits:
            others["traits"] = self.traits.as_json()
        return self.as_json() | others

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type, handler: "GetCoreSchemaHandler"
    ) -> "CoreSchema":
        """Tell pydantic to read and write the flat form of `as_json`."""
        from pydantic_core import core_schema as core

        def nested(content: object) -> object:
            if not isinstance(content, dict):
                return content
            switches = {k: x for k, x in content.items() if k not in cls.__annotations__}
            return content | {"switches": _COMMON_SWITCHES | switches}

        flat = core.plain_serializer_function_ser_schema(cls._whole_json)
        return core.no_info_before_validator_function(nested, handler(source), serialization=flat)


@dataclass(frozen=True)
class Group:
    """A parameter group: its rule, which is None without an optimizer, and its numbers."""

    name: str
    rule: Rule | None
    hyper: dict[str, float]

    @property
    def traits(self) -> Traits:
        """What the runtime must know of its rule."""
        if self.rule is None:
            return Traits({}, {})
        assert self.rule.traits, "a stored spec must be upgraded before it is used"
        return self.rule.traits

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"rule": self.rule and self.rule.as_json()}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Parameter(Tensor):
    """A tensor that the step updates or averages, with the types of its state."""

    # An index into `Spec.groups`.
    group: int
    # None without an optimizer.
    grad_dtype: str | None
    # The dtype of each tensor of state: the rule's slots, the averages, and the codecs' parts.
    slots: dict[str, str]
    # The rows of each slot that is a memory buffer, and so has the shape [rows, *shape].
    rows: dict[str, int] = field(default_factory=dict)
    # How its rule sees it, if that is a matrix rule, and its shards if `shape` is one of those.
    matrices: Matrices | None = None
    shards: Shards | None = None
    # Whether a GPU computes its rule's matrix products in 16 bits.
    narrow_products: bool = False
    # Whether its gradient names rows, along its first axis. Such a tensor is called a *table*.
    is_sparse: bool = False

    @property
    def row_length(self) -> int:
        """The elements in a row, which is all that lies under one index of the first axis."""
        return math.prod(self.shape[1:])

    @property
    def has_blocks(self) -> bool:
        """Whether any of its state is in 8 bits, with a scale for each block."""
        return any(slot.endswith(SCALES) for slot in self.slots)

    def emptied(self) -> "Parameter":
        """A parameter of the same kind with no elements, which holds a place in a plan."""
        return replace(self, shape=(0, 0), shards=None)

    def moments(self, rule: Rule) -> list[str]:
        """The rule's slots that this tensor has. A matrix and a vector may have different ones."""
        return [slot for slot in rule.slots if slot in self.slots]

    def arithmetic_type(self, rule: Rule) -> str:
        """The dtype in which its update is computed: float32, unless anything is float64."""
        types = (self.slots[slot] for slot in self.moments(rule))
        return dtypes.arithmetic_type(self.dtype, self.grad_dtype or self.dtype, *types)

    def parts(self, slot: str) -> list[str]:
        """A name for each row of a memory buffer, and just the slot's for any other slot."""
        return [f"{slot}.{row}" for row in range(self.rows.get(slot, 0))] or [slot]

    def shape_of(self, slot: str) -> tuple[int, ...]:
        if slot.endswith(SCALES):
            return scales_shape(self.shape)
        if self.matrices:
            all_rows = sum(self.shards.lengths) if self.shards else None
            return self.matrices.shape_of(slot, self.shape, all_rows)
        return (self.rows[slot], *self.shape) if slot in self.rows else self.shape


@dataclass(frozen=True)
class Running(Tensor):
    """A running statistic, such as BatchNorm's mean, which the step blends new values into."""

    # None for the cumulative average.
    momentum: float | None
    initial: float
    has_master: bool = False


@dataclass(frozen=True)
class Spec:
    """Everything that a manifest says about a step."""

    parameters: tuple[Parameter, ...]
    groups: tuple[Group, ...]
    frozen: tuple[Tensor, ...] = ()
    # Each further name of a tensor, and the name that owns its state.
    ties: dict[str, str] = field(default_factory=dict)
    running: tuple[Running, ...] = ()
    # The kind of the group `default`. Another group's rule may be of another.
    optimizer: str | None = None
    schedule: str | None = None
    clip: str | None = None  # global | tensor | value | zclip | adagc
    # The schedule of the first average.
    ema: str | None = None
    skip_nonfinite: bool = False
    # True if the manifest itself turns the skip off, which permits loss scaling without it.
    skip_declined: bool = False
    hyper: dict[str, float] = field(default_factory=dict)
    # False if the parameters came from a file that keeps no order, and so are sorted by name.
    in_model_order: bool = True
    # The model file's tensors that the manifest leaves out.
    excluded: tuple[str, ...] = ()
    # Whether a gradient or a statistic that is not finite counts as absent.
    skips_tensors: bool = False
    ema_name: str | None = None
    further_emas: tuple[Ema, ...] = ()
    # How many steps `skip_spikes` looks back on, or 0 without it, and whether it watches the loss.
    spike_window: int = 0
    skips_loss_spikes: bool = False
    # Whether a step reports each tensor's norms.
    norms: bool = False

    @property
    def emas(self) -> tuple[Ema, ...]:
        return averages.listed(self.ema, self.ema_name, self.further_emas)

    @property
    def clips_together(self) -> bool:
        """Whether all gradients get one factor, from their global norm."""
        return self.clip in ("global", "zclip")

    @property
    def clips_each(self) -> bool:
        """Whether each gradient gets a factor from its own norm."""
        return self.clip in ("tensor", "adagc")

    @property
    def computes_norm(self) -> bool:
        """Whether the step needs the gradients' norms before it updates anything."""
        skips = self.skip_nonfinite or self.skips_tensors
        return self.optimizer is not None and (skips or self.clips_together or self.clips_each)

    @property
    def reports_norm(self) -> bool:
        """Whether a step's report has the global norm."""
        return self.computes_norm or self.norms

    @functools.cached_property
    def reads_loss(self) -> bool:
        return self.skips_loss_spikes or any(x.rule and x.rule.reads_loss for x in self.groups)

    def common_numbers(self) -> dict[tuple[str, str], list[int]]:
        """The groups that must agree on a hyperparameter, by the rule's kind and that key."""
        found: dict[tuple[str, str], list[int]] = {}
        for index in sorted({p.group for p in self.parameters if p.size}):
            group = self.groups[index]
            if group.rule is None:
                continue
            for key in group.rule.common:
                if key in group.hyper:
                    found.setdefault((group.rule.kind, key), []).append(index)
        return found

    @property
    def is_packed(self) -> bool:
        """Whether any state is held as integers: 8-bit moments, or a split master."""
        return any(x in dtypes.PACKED for p in self.parameters for x in p.slots.values())

    @property
    def has_narrow_products(self) -> bool:
        return any(p.narrow_products for p in self.parameters)

    @property
    def default_group(self) -> int:
        """The index of the group `default`."""
        return [group.name for group in self.groups].index(DEFAULT_GROUP)

    @property
    def sparse(self) -> frozenset[int]:
        """The indices of the parameters whose gradients name rows."""
        return frozenset(index for index, p in enumerate(self.parameters) if p.is_sparse)

    def with_sparse(self, indices: Container[int]) -> "Spec":
        """The same step, in which just the parameters with these indices are sparse."""
        parameters = (replace(p, is_sparse=n in indices) for n, p in enumerate(self.parameters))
        return replace(self, parameters=tuple(parameters))

    def with_ties(self, by_owner: dict[str, Value]) -> dict[str, Value]:
        """`by_owner`, with each value also under the names that are tied to its tensor."""
        return by_owner | {
            n: by_owner[owner] for n, owner in self.ties.items() if owner in by_owner
        }
