"""Read single values as people write them, and the ranges of a step's shared numbers.

The manifest and the setters of a running state both check through here. Each function raises
`ValueError` with the cause; its caller adds the place.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optgraph.base.errors import brief, suggestion
from optgraph.format import limits
from optgraph.format.averages import Ema, plain_key

Value = TypeVar("Value")

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
IN_WORDS = {2: "two", 3: "three"}
_DTYPE_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float", "single"),
    "float64": ("fp64", "f64", "double"),
}
_DTYPES = {
    spelling: name for name, others in _DTYPE_SPELLINGS.items() for spelling in (name, *others)
}


def number(value: Any) -> float:
    """A finite number, from text or from anything that converts to one."""
    try:
        dtype = str(getattr(value, "dtype", ""))
        if isinstance(value, bool | bytes) or "bool" in dtype or "complex" in dtype:
            raise TypeError
        if isinstance(value, str) and re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", value):
            value = int(value, 0)
        result = float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        comma = isinstance(value, str) and "," in value
        remedy = "; use a point for decimals and no commas" if comma else ""
        raise ValueError(f"expected a number, got {brief(value)}{remedy}") from None
    if not math.isfinite(result):
        raise ValueError(f"expected a finite number, got {brief(value)}")
    return result


@dataclass(frozen=True)
class Range:
    """An interval of numbers. Calling it reads a value and checks that it lies inside."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    whole: bool = False

    def __call__(self, value: object) -> float:
        x = number(value)
        if x not in self:
            raise ValueError(f"must be {self}, got {x:.15g}")
        return x

    def __contains__(self, x: float) -> bool:
        above = x > self.low if self.open_low else x >= self.low
        below = x < self.high if self.open_high else x <= self.high
        return above and below and (not self.whole or x % 1 == 0)

    def covers(self, other: "Range") -> bool:
        """Whether every number of `other` is in this range too."""
        below = (self.low, self.open_low) <= (other.low, other.open_low)
        above = (self.high, not self.open_high) >= (other.high, not other.open_high)
        return below and above and (other.whole or not self.whole)

    def __str__(self) -> str:
        text = f"{'above' if self.open_low else 'at least'} {self.low:g}"
        if self.low == -math.inf:
            return f"at most {self.high:g}"
        if self.high < math.inf:
            text += f" and {'below' if self.open_high else 'at most'} {self.high:.16g}"
        return f"a whole number {text}" if self.whole else text


ANY = Range(-math.inf)
NOT_NEGATIVE = Range(0)
POSITIVE = Range(0, open_low=True)
FRACTION = Range(0, 1)
BETA = Range(0, 1, open_high=True)
COUNT = Range(0, 2**53, whole=True)
POSITIVE_COUNT = Range(1, 2**53, whole=True)

# Past 0.2886 the exponent of a power average's profile would be negative.
SIGMA_REL = Range(1e-4, 0.2886)

# Each milestone of a schedule has this name and then its number.
MILESTONE = "schedule_milestone"
RANGES = {
    "lr": NOT_NEGATIVE,
    "warmup_steps": COUNT,
    "total_steps": POSITIVE_COUNT,
    "min_factor": FRACTION,
    "schedule_decay_steps": POSITIVE_COUNT,
    "schedule_timescale": POSITIVE,
    "schedule_power": POSITIVE,
    "schedule_cycles": POSITIVE_COUNT,
    "schedule_gamma": NOT_NEGATIVE,
    MILESTONE: COUNT,
    "clip_norm": POSITIVE,
    "clip_value": POSITIVE,
    "clip_eps": NOT_NEGATIVE,
    "clip_warmup_steps": POSITIVE_COUNT,
    "clip_alpha": FRACTION,
    "clip_z_thresh": POSITIVE,
    "clip_beta": FRACTION,
    "clip_lambda_rel": POSITIVE,
    "spike_sigmas": POSITIVE,
    "ema_decay": FRACTION,
    "ema_min_decay": FRACTION,
    "ema_update_after_step": COUNT,
    "ema_update_every": POSITIVE_COUNT,
    "ema_gamma": POSITIVE,
    "ema_power": POSITIVE,
    "running_momentum": FRACTION,
    "seed": Range(0, 2**32 - 1, whole=True),
}


def shared_range(key: str) -> Range:
    """The range of a hyperparameter that belongs to the step, and not to an optimizer."""
    return RANGES[MILESTONE if key.startswith(MILESTONE) else plain_key(key)]


def uncommon(kind: str, key: str) -> str:
    """The message for groups that differ in a number which they must share."""
    return f"{kind} has one state for all its tensors, so its groups cannot differ in {key}"


class Order(NamedTuple):
    """Some hyperparameters and a gap must add up to at most `limit`, or without one to 0."""

    keys: tuple[str, ...]
    gap: float
    limit: str | None
    problem: str


def orders(hyper: Mapping[str, float], emas: Iterable[Ema]) -> Iterator[Order]:
    """What a step with these hyperparameters and averages must keep to."""
    if "total_steps" in hyper:
        problem = "total_steps must be more than warmup_steps"
        yield Order(("warmup_steps",), 1, "total_steps", problem)
    if "schedule_decay_steps" in hyper:
        problem = "total_steps must be at least warmup_steps and decay_steps together"
        yield Order(("warmup_steps", "schedule_decay_steps"), 0, "total_steps", problem)
    for ema in emas:
        decay, whose = ema.key("ema_decay"), f"{ema.label}'s"
        problem = f"{whose} min_decay must be at most its decay"
        yield Order((ema.key("ema_min_decay"),), 0, decay, problem)
        if ema.schedule == "debiased":
            # A decay is below 1 if it is at most the float before 1.
            problem = f"{whose} decay must be below 1 to be debiased"
            yield Order((decay,), -math.nextafter(1, 0), None, problem)


def conflict(hyper: Mapping[str, float], emas: Iterable[Ema]) -> str | None:
    """What is wrong with hyperparameters that are each in range, if anything."""
    for keys, gap, limit, problem in orders(hyper, emas):
        if sum(hyper[key] for key in keys) + gap > (hyper[limit] if limit else 0):
            return problem
    return None


def flag(value: object) -> bool:
    """A boolean, which may be given as a word such as "yes" or "off"."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    raise ValueError(f"expected true or false, got {brief(value)}")


def choice(value: object, options: Sequence[str]) -> str:
    """One of `options`, in any case and with any spaces around it."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in options:
        hint = suggestion(word, options) if word else ""
        raise ValueError(f"expected one of {', '.join(options)}, got {brief(value)}{hint}")
    return word


def word_or(value: object, words: Sequence[str], read: Callable[[object], Value]) -> str | Value:
    """One of `words`, or else the value as `read` takes it."""
    if isinstance(value, str) and value.strip().lower() in words:
        return value.strip().lower()
    try:
        return read(value)
    except ValueError as error:
        others = f" (also allowed: {', '.join(words)})" if words else ""
        raise ValueError(f"{error}{others}") from None


def dtype(value: object) -> str:
    """The name of a floating-point type, from one of its spellings or a library's object."""
    # np.float32 is a class; np.dtype and torch.dtype print their names.
    word = str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch.")
    return _DTYPES.get(word) or choice(word, list(_DTYPE_SPELLINGS))


def name(value: object) -> str:
    """The name of a tensor or a group. A whole number counts as its digits."""
    text = str(value) if isinstance(value, int) and not isinstance(value, bool) else value
    if not isinstance(text, str) or not text:
        raise ValueError(f"expected a name, got {brief(value)}")
    if len(text) > limits.MAX_NAME_LENGTH:
        raise ValueError(f"a name is longer than the limit of {limits.MAX_NAME_LENGTH} characters")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"the name {brief(text)} holds a NUL or half of a surrogate pair")
    return text


def shape(value: object) -> tuple[int, ...]:
    """A shape within the limits, from a list of whole numbers."""
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"expected a shape such as [384, 768], or [] for a scalar, got {brief(value)}"
        )
    if len(value) > limits.MAX_RANK:
        raise ValueError(f"more dimensions than the limit of {limits.MAX_RANK}")
    sizes = [number(size) for size in value]
    for size in sizes:
        if size < 0 or not size.is_integer():
            raise ValueError(f"a dimension must be a whole number, at least 0, got {size:g}")
    if math.prod(size or 1 for size in sizes) > limits.MAX_ELEMENTS:
        raise ValueError("more elements than the limit of 2^40 in one tensor")
    return tuple(map(int, sizes))
