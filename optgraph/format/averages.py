"""The averages of a step, and the names under which each keeps its state and its numbers.

The first has the plain names. Each further one adds a suffix, of its name or else of its place:

    the first      "ema/fc.weight"         "count/ema"         "hyper/ema_decay"
    name: long     "ema:long/fc.weight"    "count/ema:long"    "hyper/ema_decay:long"
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Value = TypeVar("Value")

_SLOT, _MARK = "ema", ":"


@dataclass(frozen=True)
class Ema:
    """One average of the weights."""

    schedule: str
    name: str | None = None
    suffix: str = ""

    @staticmethod
    def at(place: int, schedule: str, name: str | None) -> "Ema":
        """The average at this place in a manifest's list."""
        return Ema(schedule, name, f"{_MARK}{name or place}" if place else "")

    @property
    def slot(self) -> str:
        return _SLOT + self.suffix

    @property
    def label(self) -> str:
        """What an error calls it."""
        return f"the EMA {self.suffix.removeprefix(_MARK)}" if self.suffix else "the EMA"

    def as_json(self) -> dict[str, str | None]:
        """What `optgraph inspect` shows of it."""
        return {"name": self.name, "slot": self.slot, "schedule": self.schedule}

    def key(self, plain: str) -> str:
        """Its own name for a hyperparameter such as "ema_decay"."""
        return plain + self.suffix

    def numbers(self, hyper: Mapping[str, Value]) -> dict[str, Value]:
        """Its own among a step's hyperparameters, under their plain keys."""
        own = (key for key in hyper if key.startswith("ema_") and key == self.key(plain_key(key)))
        return {plain_key(key): hyper[key] for key in own}


def listed(schedule: str | None, name: str | None, further: tuple[Ema, ...]) -> tuple[Ema, ...]:
    """All the averages, from the three fields in which specs and records store them."""
    return (Ema(schedule, name), *further) if schedule else ()


def plain_key(key: str) -> str:
    """A hyperparameter's key or a slot, without the suffix of an average."""
    return key.partition(_MARK)[0]


def is_average(slot: str) -> bool:
    return plain_key(slot) == _SLOT


def decay_of(slot: str) -> str:
    """The key of the decay of the average with this slot."""
    return "ema_decay" + slot.removeprefix(_SLOT)


def is_decay(key: str) -> bool:
    """Whether a hyperparameter is the decay of one of the averages."""
    return plain_key(key) == "ema_decay"


def power_exponent(sigma_rel: float) -> float:
    """The exponent whose averaging profile has this relative width (Karras et al., EDM2)."""
    q = sigma_rel**-2
    root = np.roots([1, 7, 16 - q, 12 - q]).real.max()
    # LAPACK's last digits vary between machines, and the graph's bytes must not.
    return float(f"{root:.10g}")
