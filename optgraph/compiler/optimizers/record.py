"""What an optimizer's file says. Nothing else knows its settings, its state or its equations."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.compiler.ir.symbolic import Symbol
from optgraph.format import contract, values
from optgraph.format.spec import Rule


class SettingError(OptgraphError):
    """Its arguments are a setting's key, and why the other settings rule its value out."""


@dataclass(frozen=True)
class Number:
    """An input of the graph, so it can change while training. `betas` is beta1, beta2, ..."""

    default: Any
    allowed: values.Range
    # Ordinary values, for tests and probes.
    examples: tuple[Any, ...]

    def read(self, value: Any) -> Any:
        if isinstance(self.default, tuple):
            return values.betas(value, self.default)
        return self.allowed(value)


@dataclass(frozen=True)
class Switch:
    """A choice that shapes the graph."""

    # Its values, the default first, each with what `verify` says of a step that has it.
    phrases: dict[Any, str]
    reader: Callable[[Any], Any] | None = None

    @property
    def default(self) -> Any:
        return next(iter(self.phrases))

    def read(self, value: Any) -> Any:
        if self.reader or isinstance(self.default, bool):
            return (self.reader or values.flag)(value)
        return values.choice(value, list(self.phrases))


@dataclass(frozen=True)
class Slot:
    """A tensor of state that starts as zeros."""

    torch_name: str
    # A "square" is never negative and has its root taken, and a "mean" is divided by that root.
    holds: Literal["moment", "mean", "square"] = "moment"
    # It exists only while this setting is not 0 or "off".
    needs: str | None = None
    # Whether it may start from zeros at a late step.
    may_restart: bool = False
    # Whether 8 bits are sound for it: it is an average, in which unbiased errors fade.
    fits_a_byte: bool = False
    # Why even bfloat16 is too coarse for it, if it is.
    needs_float32: str = ""
    # Whether it is another copy of the weights, which `precision.moments` does not narrow.
    is_weight: bool = False
    # The number from which torch starts it. The rule takes zeros for that at its first step.
    torch_start: str | None = None


@dataclass(frozen=True)
class Scalar:
    """State with one float64 for each tensor. It starts as 0, and has this name in torch too."""

    # The number from which torch starts it. The rule takes 0 for that at its first step.
    torch_start: float = 0


def rate(default: float) -> Number:
    return Number(default, values.RANGES["lr"], (0.1, 0.01))


def betas(*default: float) -> Number:
    count = len(default)
    return Number(default, values.BETA, ((0.5, 0.6, 0.8)[:count], (0, 0.9, 0.7)[:count]))


def eps(default: float) -> Number:
    return Number(default, values.NOT_NEGATIVE, (1e-3, 0.1))


LR = rate(1e-3)
WEIGHT_DECAY = Number(0, values.NOT_NEGATIVE, (0.1,))
MAXIMIZE = Switch({False: "the loss is minimised", True: "the loss is maximised"})
DECOUPLED = Switch(
    {
        False: "the weight decay is added to the gradient",
        True: "the weight decay comes before the update",
    }
)
ADAM_MOMENTS = {
    "m": Slot("exp_avg", "mean", fits_a_byte=True),
    "v": Slot("exp_avg_sq", "square", fits_a_byte=True),
}


class Optimizer:
    kind: ClassVar[str]
    # `Rule.kind`. A subclass that only changes defaults inherits it, and shares its records.
    formula: ClassVar[str]
    settings: ClassVar[dict[str, Number | Switch]]
    slots: ClassVar[dict[str, Slot]] = {}
    scalars: ClassVar[dict[str, Scalar]] = {}
    # Each library's defaults, where they are not those of `settings`.
    conventions: ClassVar[dict[str, dict[str, Any]]] = {"torch": {}}
    # Whether it jumps, as a sign does, so that a gradient's last place may decide which way.
    may_jump: ClassVar[bool] = False
    # Whether its weight decay can join the gradient. It then has `maximize` too.
    has_l2_decay: ClassVar[bool] = False
    # Whether it takes a sum, a mean or a norm of a whole tensor.
    sums_tensors: ClassVar[bool] = False
    # Whether its weights are others for evaluation than for training. See `change_of_mode`.
    has_modes: ClassVar[bool] = False
    # What it follows in its results, its settings and their defaults.
    oracle: ClassVar[str] = ""

    # Its class in `optgraph.torch`, and the order of its arguments if not that of `settings`.
    torch_name: ClassVar[str] = ""
    torch_arguments: ClassVar[str] = ""
    # The oracle's arguments that are refused unless they are off, each with what to do instead.
    torch_refused: ClassVar[dict[str, str]] = {}
    # False if the rule does not read `t`, so that a state without a "step" is whole.
    torch_needs_step: ClassVar[bool] = True
    # Of a parameter group, where they are not settings' defaults. One that is no argument is fixed.
    torch_defaults: ClassVar[dict[str, Any]] = {}
    # Where torch allows more than a manifest does.
    torch_ranges: ClassVar[dict[str, Callable[[Any], float]]] = {}
    # Settings without which a loaded group is another kind of optimizer's.
    torch_marks: ClassVar[tuple[str, ...]] = ()
    # Where torch counts no steps: the key of state that its first step makes, however late, and
    # the setting that makes that step unlike the others.
    torch_first_step: ClassVar[tuple[str, str] | None] = None

    # From the rule and, by name, the parameter `p`, the gradient `g`, the step number `t` and each
    # slot and number that the group has, to the next `p` and the next value of each slot.
    update: Callable[..., dict[str, Symbol]]
    # With `scalars`: from the rule and, by name, `t`, each of them and each number, to their next
    # values. It comes first, so `update` is given those.
    advance: Callable[..., dict[str, Symbol]]
    # Both in float64 NumPy, with no code in common: from the rule, `p`, `g`, the slots and scalars,
    # and the numbers with "step" among them, to the next `p`. It replaces each state by its next.
    reference: Callable[[Rule, Array, Array, dict[str, Array], dict[str, float]], Array]

    @property
    def is_in_torch(self) -> bool:
        return self.oracle.startswith("torch.optim.")

    @property
    def saves_kind(self) -> bool:
        """In a `state_dict`, since torch's own rules use the same keys for other things."""
        return bool(self.oracle) and not self.is_in_torch

    def settle(self, settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse settings that conflict, and leave out numbers that the rule will not read."""
        return settings

    def read(self, key: str, value: Any) -> Any:
        """A manifest's value of a setting. Raises `ValueError`."""
        if key != "convention":
            return self.settings[key].read(value)
        if len(self.conventions) == 1 and str(value).strip().lower() != "torch":
            raise ValueError(f"{self.kind} has only the torch convention")
        return values.choice(value, list(self.conventions))

    def defaults(self, convention: str = "torch") -> dict[str, Any]:
        return {key: x.default for key, x in self.settings.items()} | self.conventions[convention]

    def resolve(self, given: Mapping[str, Any]) -> tuple[Rule, dict[str, float]]:
        """A group's rule and its numbers."""
        own = {key: x for key, x in given.items() if key != "convention"}
        settings = self.settle(self.defaults(given.get("convention", "torch")) | own, given)
        slots = tuple(
            contract.slot_name(name)
            for name, slot in self.slots.items()
            if not slot.needs or settings.get(slot.needs, 0) not in (0, "off")
        )
        switches, numbers = dict[str, Any](), dict[str, float]()
        for key, value in settings.items():
            if not isinstance(self.settings.get(key), Number):
                switches[key] = value
            elif isinstance(value, tuple):
                numbers |= {f"{key[:-1]}{n}": float(x) for n, x in enumerate(value, 1)}
            else:
                numbers[key] = float(value)
        return Rule(self.formula, slots, switches, scalars=tuple(self.scalars)), numbers

    def slot(self, name: str) -> Slot:
        """By its name in the graph or in a rule. A user's rule has none but plain ones."""
        word = name.removeprefix(contract.CUSTOM_SLOT)
        return self.slots.get(word) or Slot(word)

    def range_of(self, key: str) -> Callable[[Any], float]:
        """The check of a number, by its name in the graph."""
        setting = self.settings.get(key) or self.settings.get(f"{key[:-1]}s")
        return setting.allowed if isinstance(setting, Number) else values.number

    def choices(self) -> dict[str, list[Any]]:
        """The settings that shape the graph, and a value for each form."""
        needed = {slot.needs for slot in self.slots.values()}
        return {
            key: list(x.phrases) if isinstance(x, Switch) else [0, x.examples[0]]
            for key, x in self.settings.items()
            if isinstance(x, Switch) or key in needed
        }

    def variants(self) -> Iterator[tuple[Rule, dict[str, float]]]:
        choices = self.choices()
        for chosen in itertools.product(*choices.values()):
            try:
                yield self.resolve(dict(zip(choices, chosen, strict=True)))
            except SettingError:
                continue

    def describe(self, rule: Mapping[str, Any]) -> list[str]:
        """Its flags that are not as usual, and then its other switches."""
        usual = {key: x.default for key, x in self.settings.items() if isinstance(x, Switch)}
        flags = [key for key, x in usual.items() if isinstance(x, bool) and rule[key] != x]
        words = [key for key, x in usual.items() if isinstance(x, str) and rule[key] != "off"]
        return [key if rule[key] else f"no {key}" for key in flags] + [
            f"{x} {rule[x]}" for x in words
        ]

    def change_of_mode(self, numbers: Mapping[str, float], is_training: bool) -> tuple[str, float]:
        """To enter that mode, a stepped weight moves towards this slot, by this share."""
        raise NotImplementedError

    def leaning(self, rule: Rule) -> int:
        """For `verify`: the sign of g p with which a decay that joins g cannot cancel it, or 0."""
        return (-1 if rule["maximize"] else 1) if self.has_l2_decay else 0

    def deciding_slot(self, rule: Rule) -> str | None:
        """For `verify`: a slot by whose sign the rule goes."""
        return None

    def from_torch(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A parameter group's choices. Its true numbers are sent with each step."""
        chosen = {key: group.get(key, self.settings[key].default) for key in self.choices()}
        for key, value in chosen.items():
            if isinstance(setting := self.settings[key], Number):
                chosen[key] = setting.examples[0] if value else 0
            elif isinstance(setting.default, bool):
                chosen[key] = bool(value)
        return chosen

    def to_torch(self, rule: Rule) -> dict[str, Any]:
        return {key: rule[key] for key, x in self.settings.items() if isinstance(x, Switch)}
