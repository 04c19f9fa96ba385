"""What a rule's arguments can be: hyperparameters, switches and states.

A rule's signature declares each by its default. `state`, `number` and `fixed` make the defaults
that a plain Python value cannot express.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from optgraph.base.errors import OptgraphError, brief
from optgraph.format import limits, values
from optgraph.format.matrices import COLUMNS, ELEMENT, ROWS, Extent
from optgraph.format.spec import SwitchValue
from optgraph.format.values import Range

Holds: TypeAlias = Literal["moment", "mean", "square", "direction"]

# The ranges that these names have in every optimizer, unless `number` gives another.
_USUAL_RANGES = {
    "lr": values.RANGES["lr"],
    "betas": values.BETA,
    "eps": values.NOT_NEGATIVE,
    "weight_decay": values.NOT_NEGATIVE,
}
# Each piece of a tensor has the rule's nodes to itself, so compiling takes time for each.
_MOST_PIECES = 256


class SettingError(OptgraphError):
    """A conflict between settings. Its arguments are one setting's key, and the reason."""


class DeclarationError(OptgraphError):
    """A mistake in one of a rule's declarations."""


@dataclass(frozen=True)
class Number:
    """A hyperparameter, or a tuple of them. It is an input of the graph, so it can change.

    A default of None or infinity means that it is off, and the rule is then given None.
    """

    default: Any
    # The range of the number, or of each number of a tuple. None stands for its name's usual one.
    ranges: tuple[Range | None, ...] = (None,)
    # Of a tuple, such as `betas`: the name of each of its numbers.
    parts: tuple[str, ...] = ()
    # It exists only while this setting is on.
    needs: str | None = None

    @property
    def may_be_off(self) -> bool:
        return any(map(is_off, self.default if self.parts else [self.default]))

    def range_of(self, part: str | None = None) -> Range:
        """The range of the number, or of the tuple's number with this name."""
        return self.ranges[self.parts.index(part) if part in self.parts else 0] or values.ANY

    def under_name(self, key: str) -> "Number":
        """The declaration with what follows from its name: its usual range, and its parts."""
        parts = self.parts
        if isinstance(self.default, tuple) and not parts:
            stem = "beta" if key == "betas" else key
            parts = tuple(f"{stem}{place + 1}" for place in range(len(self.default)))
        ranges = tuple(own or _USUAL_RANGES.get(key, values.ANY) for own in self.ranges)
        return replace(self, ranges=ranges, parts=parts)

    def read(self, value: object) -> Any:
        """A manifest's value of this setting. Raises `ValueError`."""

        def one(x: object, default: float | None, part: str | None) -> float | None:
            return default if stays_off(x, default) else self.range_of(part)(x)

        if not self.parts:
            return one(value, self.default, None)
        if not isinstance(value, list | tuple) or len(value) != len(self.parts):
            count = values.IN_WORDS.get(len(self.parts), len(self.parts))
            usual = json.dumps(self.default)
            raise ValueError(f"expected {count} numbers such as {usual}, got {brief(value)}")
        return tuple(map(one, value, self.default, self.parts))

    def named(self, key: str, value: Any) -> dict[str, Any]:
        """The numbers of a value that are not off, by their names in the graph."""
        pairs = zip(self.parts, value, strict=True) if self.parts else [(key, value)]
        return {name: x for name, x in pairs if not is_off(x)}

    def turned_on(self) -> Any:
        """A value in which no number is off or 0."""
        if self.parts:
            return tuple(_inside(self.range_of(part)) for part in self.parts)
        return _inside(self.range_of())

    def example_like(self, value: Any) -> Any:
        """An ordinary value that gives the same graph as `value`."""
        if not self.may_be_off:
            return self.turned_on() if value else 0
        if not self.parts:
            return self.default if is_off(value) else self.turned_on()
        return tuple(x if is_off(x) else y for x, y in zip(value, self.turned_on(), strict=False))


def _inside(allowed: Range) -> float:
    """Some number of a range, and if possible not 0."""
    candidates = (0.5, 2.0, allowed.low + 1, allowed.high - 1, (allowed.low + allowed.high) / 2)
    return next((x for x in candidates if x and math.isfinite(x) and x in allowed), allowed.low)


def stays_off(value: object, default: object) -> bool:
    """Whether `value` leaves off a number that is off by default."""
    return is_off(default) and (value is None or (is_off(value) and value == default))


def is_off(value: object) -> bool:
    """Whether a number's value means that the rule goes without it."""
    return value is None or (isinstance(value, float) and value == math.inf)


def is_on(value: object) -> bool:
    """Whether a setting's value turns on the states and numbers that need that setting."""
    return not is_off(value) and value not in (0, "off", "none")


@dataclass(frozen=True)
class Switch:
    """A choice that shapes the graph. The rule is given it as a plain Python value."""

    default: SwitchValue
    # All its values, the default first. It is empty if they cannot be listed.
    options: tuple[SwitchValue, ...] = ()
    # The range of a number.
    allowed: Range | None = None
    # Takes the place of `read`, for a switch with spellings of its own.
    reader: Callable[[object], SwitchValue] | None = field(default=None, compare=False)

    def read(self, value: object) -> SwitchValue:
        """A manifest's value of this setting. Raises `ValueError`."""
        if self.reader:
            return self.reader(value)
        if self.options and all(isinstance(x, str) and x == x.lower() for x in self.options):
            return values.choice(value, list(map(str, self.options)))
        if value in self.options and not isinstance(value, bool | int | float):
            return self.options[self.options.index(value)]
        result: SwitchValue = _read_like(self.default, value)
        if result == self.default:
            return self.default
        if self.allowed:
            self.allowed(result)
        if self.options and result not in self.options:
            options = ", ".join(map(str, self.options))
            raise ValueError(f"expected one of {options}, got {brief(value)}")
        return result


def _read_like(default: SwitchValue, value: object) -> Any:
    """A value of the same type as `default`, since a manifest's file has only text."""
    if isinstance(default, bool):
        return values.flag(value)
    if isinstance(default, int | float):
        x = values.number(value)
        if isinstance(default, int) and not x.is_integer():
            raise ValueError(f"expected a whole number, got {brief(value)}")
        return type(default)(x)
    if isinstance(default, tuple) and isinstance(value, list | tuple):
        like = next((x for x in default if not isinstance(x, int)), default[0])
        return tuple(_read_like(like, x) for x in value)
    if isinstance(default, str) and isinstance(value, str):
        return value
    raise ValueError(f"expected a value such as {default!r}, got {brief(value)}")


@dataclass(frozen=True)
class Derived:
    """A switch that no manifest sets. The rule's `settle` or an adapter may add it."""

    default: SwitchValue
    # The setting whose value it takes, and under whose name `inspect` shows it.
    stands_for: str | None = None


@dataclass(frozen=True)
class Slot:
    """A tensor of state. It is stored as zeros until the first step."""

    # A "square" is never negative and has its root taken, and a "mean" is divided by that root.
    # A "direction" is orthogonalised.
    holds: Holds = "moment"
    # What the rule is given at the first step: a number, "param" or "identity".
    start: float | str = 0
    # It exists only while this setting is on.
    needs: str | None = None
    # Whether it may start from zeros at a late step.
    may_restart: bool = False
    # Whether 8 bits are sound for it: it is an average, in which unbiased errors fade.
    fits_a_byte: bool = False
    # Why even bfloat16 is too coarse for it, if it is.
    needs_float32: str = ""
    # Whether it is another copy of the weights, which `precision.moments` does not narrow.
    is_weight: bool = False
    # Of a matrix rule: its rows and columns as the rule sees them, and whether only the tensors
    # that it sees as matrices have it, or only the others.
    extent: Extent = ELEMENT
    only: Literal["matrices", "others"] | None = None
    # The number of tensors that it holds, if it is a memory buffer.
    rows: int = 0


@dataclass(frozen=True)
class Scalar:
    """State with one float64 for each tensor. It is stored as 0 until the first step."""

    # Whether it is one number for all of the rule's tensors instead.
    is_overall: bool = False
    # What the rule is given at the first step.
    start: float = 0


@dataclass(frozen=True)
class Mistaken:
    """A declaration that is wrong. `rule` reports it, since it knows the argument and its line."""

    problem: str


def state(
    shape: Sequence[int | str] | None = None,
    start: float | str = 0,
    holds: str | None = None,
    *,
    overall: bool = False,
    needs: str | None = None,
    only: Literal["matrices", "others"] | None = None,
    fits_a_byte: bool | None = None,
    needs_float32: str = "",
    may_restart: bool = False,
) -> Any:
    """Declare an argument of a rule as a state, which the rule returns under the same name.

    Args:
        shape: By default the parameter's. `()` is one float64 for each tensor. A matrix rule may
            give a pair of "rows", "columns" and whole numbers, such as `("rows", 1)`.
        start: Its value at the first step: a number, "param" for a copy of the parameter, or
            "identity" for a matrix with ones on its diagonal.
        holds: "mean" or "square" if it is a moving average of values or of their squares. 8 bits
            may then store it. "direction" is a mean that the rule orthogonalizes, and "weight" a
            copy of the weights, which is never narrowed.
        overall: With the shape `()`, whether it is one number for all of the rule's tensors.
        needs: A setting without which the state is not kept, and is None to the rule.
        only: Under `flat_vectors`, the tensors that have this state: "matrices" or "others".
        fits_a_byte: Whether 8 bits may store it, where that does not follow from `holds`.
        needs_float32: The reason why no narrower type may store it, if there is one.
        may_restart: Whether a loaded run may go on with zeros, if the state is missing.
    """
    try:
        first = _read_start(start)
        if holds not in (None, "mean", "square", "direction", "weight"):
            raise DeclarationError(f'holds must be "mean" or "square", and is {brief(holds)}')
        given_shape = tuple(shape) if isinstance(shape, list | tuple) else shape
        if given_shape == ():
            if isinstance(first, str) or needs or only:
                raise DeclarationError(
                    "a state of the shape () always exists and starts as a number"
                )
            return Scalar(bool(overall), first)
        if overall:
            raise DeclarationError("a state of all tensors is one number; add shape=()")
        extent = ELEMENT if given_shape is None else _read_extent(given_shape)
        if first == "param" and extent != ELEMENT:
            raise DeclarationError('start="param" needs the parameter\'s shape; leave out `shape`')
    except DeclarationError as error:
        return Mistaken(str(error))
    content: Any = "moment" if holds in (None, "weight") else holds
    return Slot(
        holds=content,
        start=first,
        needs=needs,
        may_restart=may_restart,
        fits_a_byte=content != "moment" if fits_a_byte is None else fits_a_byte,
        needs_float32=needs_float32,
        is_weight=holds == "weight" or first == "param",
        extent=extent,
        only=only,
    )


def _read_extent(shape: object) -> Extent:
    def is_length(x: object) -> bool:
        return x in (ROWS, COLUMNS) or (type(x) is int and 0 < x < 2**31)

    if not (isinstance(shape, tuple) and len(shape) == 2 and all(map(is_length, shape))):
        raise DeclarationError(
            f"the shape {shape!r} is not supported; a state has the parameter's shape, (), or a "
            'pair of "rows", "columns" and whole numbers above 0'
        )
    return str(shape[0]), str(shape[1])


def _read_start(start: object) -> float | str:
    if isinstance(start, str) and start in ("param", "identity"):
        return start
    if not is_real(start):
        raise DeclarationError(
            f'start must be a finite number, "param" or "identity", and is {brief(start)}'
        )
    return values.number(start)


def is_real(value: object) -> bool:
    """Whether a value is a finite Python number, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(
    default: float | tuple[Any, ...] | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    whole: bool = False,
    parts: Sequence[str] = (),
    needs: str | None = None,
) -> Any:
    """Declare a hyperparameter with a range, which is checked wherever its value is set.

    Args:
        default: A number, or a tuple of numbers. With None the rule is given None until it is set.
        at_least: The lowest value.
        above: A lower bound that is itself excluded.
        at_most: The highest value.
        below: An upper bound that is itself excluded.
        whole: Whether it must be a whole number.
        parts: The names of a tuple's numbers. By default `betas` has `beta1` and `beta2`.
        needs: A setting without which the number is not kept, and is None to the rule.
    """
    allowed = None
    if whole or any(bound is not None for bound in (at_least, above, at_most, below)):
        low = next((x for x in (above, at_least) if x is not None), -math.inf)
        high = next((x for x in (below, at_most) if x is not None), 2**53 if whole else math.inf)
        allowed = Range(low, high, above is not None, below is not None, whole)
    # A tuple may hold declarations, so that each of its numbers has a range of its own.
    items = default if isinstance(default, tuple) else (default,)
    each = [x if isinstance(x, Number) else Number(x, (allowed,)) for x in items]
    defaults = tuple(x.default for x in each)
    if not defaults or not all(is_real(x) or is_off(x) for x in defaults):
        return Mistaken(f"expected a number or a tuple of numbers, got {brief(default)}")
    if parts and len(parts) != len(defaults):
        return Mistaken("`parts` must have a name for each number")
    value = defaults if isinstance(default, tuple) else defaults[0]
    return Number(value, tuple(x.ranges[0] for x in each), tuple(parts), needs)


def fixed(
    default: SwitchValue,
    *others: SwitchValue,
    allowed: Range | None = None,
    read: Callable[[object], SwitchValue] | None = None,
) -> Any:
    """Declare a switch: a plain Python value while the rule is traced, such as a loop's count.

    Args:
        default: A bool, a string, a number, or a tuple of numbers.
        *others: Its other values. If any are given, no further one is accepted.
        allowed: The range of a number.
        read: Reads a manifest's value and raises `ValueError`, if the switch has own spellings.
    """
    for value in (default, *others):
        if not (isinstance(value, bool | str) or _is_numbers(value)):
            return Mistaken(
                f"a switch is a bool, a string, a number or a tuple of numbers, not {brief(value)}"
            )
    options = (default, *others) if others else ()
    if isinstance(default, bool):
        options = (default, not default)
    return Switch(default, options, allowed, read)


def _is_numbers(value: object) -> bool:
    """Whether a value is a number, a tuple of numbers, or a tuple of such tuples."""
    if not isinstance(value, tuple):
        return is_real(value)
    rows = value if all(isinstance(x, tuple) for x in value) else (value,)
    return bool(value) and all(row and all(map(is_real, row)) for row in rows)


def derived(default: SwitchValue, stands_for: str | None = None) -> Any:
    """Declare a switch that no manifest sets. It has this value unless `settle` adds one."""
    return Derived(default, stands_for)


def _read_split(value: object) -> SwitchValue:
    """A value of `split_rows`: a count of equal pieces, or the rows of each. 0 is no split."""
    if value is None:
        return 0
    if not isinstance(value, list | tuple):
        count = int(Range(0, _MOST_PIECES, whole=True)(value))
        return count if count > 1 else 0
    if not 0 < len(value) <= _MOST_PIECES:
        raise ValueError(f"expected the rows of 1 to {_MOST_PIECES} matrices, got {brief(value)}")
    return tuple(int(values.POSITIVE_COUNT(rows)) for rows in value)


# What a rule has if it does not declare a rate.
LR = Number(1e-3).under_name("lr")
# The settings of every rule on [first axis, the rest]. They say where a tensor's matrices are, and
# the rule itself never sees them.
LAYOUT_SETTINGS = {
    "batch_axes": Switch(0, allowed=Range(0, limits.MAX_RANK, whole=True)),
    "split_rows": Switch(0, reader=_read_split),
}
