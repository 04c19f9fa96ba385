"""What a record holds besides its tensors.

Records store these classes as JSON, so a new field needs a default that keeps the old meaning.
"""

import datetime
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from optgraph import __version__
from optgraph.compiler.optimizers import find
from optgraph.compiler.optimizers.definition import Optimizer
from optgraph.format.contract import owner_of
from optgraph.format.spec import Group, Spec

Orders: TypeAlias = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Change:
    """A hyperparameter that was set while training."""

    key: str
    group: str | None
    value: float


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Info:
    kind: str  # state | ema | running
    optgraph: str = __version__
    time: str = field(default_factory=_now)
    # The kinds of state that were left out on purpose, such as "param".
    omits: tuple[str, ...] = ()
    # In the order of count/steps, each with its index in `groups`.
    tensors: dict[str, int] = field(default_factory=dict)
    in_model_order: bool = True
    # Those of `tensors` that are only averaged, as a PyTorch model's buffers may be.
    buffers: tuple[str, ...] = ()
    # In the order of count/running, each with its momentum.
    running: dict[str, float | None] = field(default_factory=dict)
    # As the manifest had them.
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
    # Of an EMA: whether it was given a list. Of a running state: its name.
    is_list: bool = False
    name: str | None = None
    # For each tensor whose blocks are not row-major, its axes from the slowest to the fastest.
    orders: Orders = field(default_factory=dict)
    # Whether the weights are those that a schedule-free rule is evaluated at.
    is_evaluating: bool = False

    def order_of(self, name: str) -> tuple[int, ...]:
        """Of any value of a tensor, by its name in the graph. Empty for row-major."""
        return self.orders.get(owner_of(name), ())

    def optimizers(self) -> dict[str, Optimizer]:
        """By tensor. A rule is "adam" under `adamw` too, and a converted group may have none."""
        usual = find(self.optimizer)
        rules = (group.rule for group in self.groups)
        kinds = [find(x.kind) if x and x.kind != usual.formula else usual for x in rules]
        return {name: kinds[index] for name, index in self.tensors.items()}

    def as_json(self) -> dict[str, Any]:
        """Lists of pairs where order matters, which not every reader of JSON objects keeps."""
        ordered = {key: list(map(list, getattr(self, key).items())) for key in _ORDERED}
        return asdict(self) | ordered | {"groups": [group.as_json() for group in self.groups]}

    @staticmethod
    def from_json(content: Any) -> "Info":
        """Raises `ValueError`, `TypeError` or `KeyError` for anything else."""
        return _reader()(content | {key: dict(content[key]) for key in _ORDERED})


_ORDERED = ("tensors", "running")


@functools.cache
def _reader() -> Callable[[Any], Info]:
    from pydantic import TypeAdapter  # only now, since many training processes read no record

    return TypeAdapter(Info).validate_python


def describe(spec: Spec, **more: Any) -> Info:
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
        skip_nonfinite=spec.skip_nonfinite,
        skips_tensors=spec.skips_tensors,
        hyper=dict(spec.hyper),
        **more,
    )
