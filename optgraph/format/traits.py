"""What the runtime must know of a rule. It travels in the spec, beside the rule's identity."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol, Self, TypeVar

from optgraph.format.values import Range


class _Arithmetic(Protocol):
    """A number on the host, or a symbol of the graph."""

    def __rsub__(self, other: float, /) -> Self: ...
    def __rtruediv__(self, other: float, /) -> Self: ...


Real = TypeVar("Real", bound=_Arithmetic)


@dataclass(frozen=True)
class Modes:
    """The two modes of a rule that is evaluated at x and trains at p = b x + (1 - b) z."""

    # The slot that holds z, and the hyperparameter b.
    towards: str
    weight: str

    def share(self, numbers: Mapping[str, Real], is_training: bool) -> Real:
        """The share of the way to z that a weight moves on entering a mode."""
        b = numbers[self.weight]
        return 1 - b if is_training else 1 - 1 / b


@dataclass(frozen=True)
class Traits:
    """The facts of one group's rule that do not show in its graph."""

    # The range of each hyperparameter, by its name in the graph.
    ranges: dict[str, Range]
    # The settings, such as `betas`, that hold several hyperparameters, with the names of those.
    tuples: dict[str, tuple[str, ...]]
    # The slots that may start from zeros at a late step.
    restartable: tuple[str, ...] = ()
    modes: Modes | None = None

    def as_json(self) -> dict[str, Any]:
        """The traits as JSON. Bounds are text, since JSON has no infinity."""
        content = asdict(self)
        for bounds in content["ranges"].values():
            bounds.update(low=repr(float(bounds["low"])), high=repr(float(bounds["high"])))
        return content
