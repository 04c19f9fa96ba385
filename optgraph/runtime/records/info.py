"""What a record holds besides its tensors.

Records store these classes as JSON, so a new field needs a default that keeps the old meaning.
"""

import datetime
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeAlias

from optgraph import __version__
from optgraph.format import averages
from optgraph.format.averages import Ema
from optgraph.format.contract import owner_of
from optgraph.format.lineage import Stretches
from optgraph.format.spec import Group, Spec

Orders: TypeAlias = dict[str, tuple[int, ...]]


class OptimizerName(NamedTuple):
    """What a tensor's optimizer is called, and the identity of its equations."""

    kind: str
    formula: str


@dataclass(frozen=True)
class Change:
    """A hyperparameter that was set while training. `group` is None for one of the whole step."""

    key: str
    group: str | None
    value: float


@dataclass(frozen=True)
class Profile:
    """What a power average holds: `length` steps from `start`, each with the weight t^gamma."""

    slot: str
    gamma: float
    start: int
    length: int


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Info:
    """A record's metadata: what was saved, when, and under which manifest."""

    kind: str  # state | ema | running | snapshot
    optgraph: str = __version__
    time: str = field(default_factory=_now)
    # The kinds of state that were left out on purpose, such as "param".
    omits: tuple[str, ...] = ()
    # The parameters in the order of count/steps, each with its index in `groups`.
    tensors: dict[str, int] = field(default_factory=dict)
    in_model_order: bool = True
    # Those of `tensors` that are only averaged, as a PyTorch model's buffers may be.
    buffers: tuple[str, ...] = ()
    # The running states in the order of count/running, each with its momentum.
    running: dict[str, float | None] = field(default_factory=dict)
    # The settings as the manifest had them. `changes` has what was set later.
    optimizer: str | None = None
    groups: tuple[Group, ...] = ()
    schedule: str | None = None
    clip: str | None = None
    ema: str | None = None
    skip_nonfinite: bool = False
    skips_tensors: bool = False
    hyper: dict[str, float] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    micro_batches: int = 0
    loss: float | None = None
    lr: float | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    # Whether a stand-alone EMA was given a list, and the name of a stand-alone running state.
    is_list: bool = False
    name: str | None = None
    # For each tensor whose blocks are not row-major, its axes from the slowest to the fastest.
    orders: Orders = field(default_factory=dict)
    # Whether the weights are those that a schedule-free rule is evaluated at.
    is_evaluating: bool = False
    # These four are as in `Spec`.
    ema_name: str | None = None
    further_emas: tuple[Ema, ...] = ()
    spike_window: int = 0
    skips_loss_spikes: bool = False
    # The averages of a snapshot.
    profiles: tuple[Profile, ...] = ()
    # Which run took the steps so far. It is kept only beside power averages.
    lineage: Stretches = ()

    @property
    def emas(self) -> tuple[Ema, ...]:
        return averages.listed(self.ema, self.ema_name, self.further_emas)

    def order_of(self, name: str) -> tuple[int, ...]:
        """The order of axes that the blocks of a value follow. It is empty for row-major.

        `name` is the graph's name for any slot of the tensor.
        """
        return self.orders.get(owner_of(name), ())

    def optimizers(self) -> dict[str, OptimizerName]:
        """The optimizer of each tensor, by the tensor's name."""
        assert self.optimizer
        # These alone have another's formula, and a converted group may have no rule to say so.
        formula = "adam" if self.optimizer in ("adamw", "sparse_adam") else self.optimizer
        by_group = []
        for group in self.groups:
            if group.rule is None or group.rule.kind == formula:
                by_group.append(OptimizerName(self.optimizer, formula))
            else:
                by_group.append(OptimizerName(group.rule.kind, group.rule.kind))
        return {name: by_group[index] for name, index in self.tensors.items()}

    def as_json(self) -> dict[str, Any]:
        """The metadata as JSON. Ordered dicts become lists of pairs, since readers may reorder."""
        ordered = {key: list(map(list, getattr(self, key).items())) for key in _ORDERED}
        return asdict(self) | ordered | {"groups": [group.as_json() for group in self.groups]}

    @staticmethod
    def from_json(content: Any) -> "Info":
        """Read what `as_json` gave.

        Anything else raises `ValueError`, `TypeError` or `KeyError`.
        """
        return _reader()(content | {key: dict(content[key]) for key in _ORDERED})


_ORDERED = ("tensors", "running")


@functools.cache
def _reader() -> Callable[[Any], Info]:
    from pydantic import TypeAdapter  # Many training processes read no record.

    return TypeAdapter(Info).validate_python


def describe(spec: Spec, **more: Any) -> Info:
    """The metadata of a state's record under this manifest. `more` sets further fields."""
    return Info(
        "state",
        tensors={parameter.name: parameter.group for parameter in spec.parameters},
        running={running.name: running.momentum for running in spec.running},
        in_model_order=spec.in_model_order,
        optimizer=spec.optimizer,
        groups=spec.groups,
        schedule=spec.schedule,
        clip=spec.clip,
        ema=spec.ema,
        ema_name=spec.ema_name,
        further_emas=spec.further_emas,
        spike_window=spec.spike_window,
        skips_loss_spikes=spec.skips_loss_spikes,
        skip_nonfinite=spec.skip_nonfinite,
        skips_tensors=spec.skips_tensors,
        hyper=dict(spec.hyper),
        **more,
    )
