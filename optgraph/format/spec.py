"""A resolved manifest: every default filled in, every tensor named and placed in its group.

Choices that shape the graph are fields. Numbers that are inputs of the graph are in the `hyper`
mappings, under their names there. Compiled folders store these classes as JSON, so a new field
needs a default that keeps the old meaning.
"""

import math
from dataclasses import dataclass, field

from optgraph.base import dtypes

DEFAULT_GROUP = "default"


@dataclass(frozen=True)
class Rule:
    """Which update formula a group uses."""

    kind: str  # adam | sgd | custom
    slots: tuple[str, ...]
    decay: str
    maximize: bool = False
    eps_mode: str = "corrected"
    amsgrad: str = "off"
    cautious: bool = False
    bias_correction: bool = True
    decay_scaled_by_lr: bool = True
    nesterov: bool = False
    # Of a custom rule: its ONNX model in base64, and the rows of each slot, 0 if it has none.
    graph: str | None = None
    rows: tuple[int, ...] = ()
    reads_loss: bool = False


@dataclass(frozen=True)
class Group:
    name: str
    rule: Rule | None
    hyper: dict[str, float]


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
    group: int
    # None without an optimizer.
    grad_dtype: str | None
    # The dtype of each tensor of state: the rule's slots, master and ema.
    slots: dict[str, str]
    # Of the slots that are memory buffers, shaped [rows, *shape].
    rows: dict[str, int] = field(default_factory=dict)

    @property
    def rounded(self) -> list[str]:
        """The slots, `param` among them, that a step rounds stochastically to 16 bits."""
        is_own_master = self.grad_dtype and "master" not in self.slots
        written = ({"param": self.dtype} if is_own_master else {}) | self.slots
        return [slot for slot, dtype in written.items() if dtypes.is_narrow(dtype)]

    def parts(self, slot: str) -> list[str]:
        """The slot, or a name for each of its rows."""
        return [f"{slot}.{row}" for row in range(self.rows.get(slot, 0))] or [slot]

    def shape_of(self, slot: str) -> tuple[int, ...]:
        return (self.rows[slot], *self.shape) if slot in self.rows else self.shape


@dataclass(frozen=True)
class Running(Tensor):
    # None for the cumulative average.
    momentum: float | None
    initial: float
    has_master: bool = False


@dataclass(frozen=True)
class Spec:
    parameters: tuple[Parameter, ...]
    groups: tuple[Group, ...]
    frozen: tuple[Tensor, ...] = ()
    # Each further name of a tensor, and the name that owns its state.
    ties: dict[str, str] = field(default_factory=dict)
    running: tuple[Running, ...] = ()
    optimizer: str | None = None
    schedule: str | None = None
    clip: str | None = None  # global | tensor | value
    ema: str | None = None
    skip_nonfinite: bool = False
    # True if the manifest itself turns the skip off, which permits loss scaling without it.
    skip_declined: bool = False
    hyper: dict[str, float] = field(default_factory=dict)
    # False if the parameters came from a file that keeps no order, and so are sorted by name.
    in_model_order: bool = True
    # The model file's tensors that the manifest leaves out.
    excluded: tuple[str, ...] = ()

    @property
    def computes_norm(self) -> bool:
        return self.optimizer is not None and (
            self.skip_nonfinite or self.clip in ("global", "tensor")
        )

    @property
    def reads_loss(self) -> bool:
        return bool((rule := self.groups[-1].rule) and rule.reads_loss)

    @property
    def default_group(self) -> int:
        return [group.name for group in self.groups].index(DEFAULT_GROUP)
