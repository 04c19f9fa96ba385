"""The base class of the optimizers, and the kinds of setting and state that one can declare.

Only an optimizer's own file knows its settings, its state and its equations.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.format import contract, limits, values
from optgraph.format.matrices import COLUMN, ELEMENT, ROW, Extent, Matrices
from optgraph.format.spec import Rule
from optgraph.language.symbolic import Symbol

# The settings that keep a rule from magnifying a subnormal state, which is stored as 0 while none
# of them is tiny. None if nothing does, so that such a state is always kept.
Guards = tuple[str, ...] | None
# A number on the host, or in the graph.
Real = TypeVar("Real", float, Symbol)


class SettingError(OptgraphError):
    """A conflict between settings. Its arguments are one setting's key, and the reason."""


@dataclass(frozen=True)
class Number:
    """An input of the graph, so it can change while training.

    A default of None or infinity means that it is off, and the rule is then not given it.
    """

    default: Any
    allowed: values.Range
    # Ordinary values, for tests and probes.
    examples: tuple[Any, ...]
    # Of a tuple, such as `betas`: the name of each of its numbers.
    parts: tuple[str, ...] = ()

    @property
    def may_be_off(self) -> bool:
        return any(map(_is_off, self.default if self.parts else [self.default]))

    def read(self, value: Any) -> Any:
        """A manifest's value of this setting. Raises `ValueError`."""

        def one(x: Any, default: Any) -> Any:
            return default if stays_off(x, default) else self.allowed(x)

        if not self.parts:
            return one(value, self.default)
        if not isinstance(value, list | tuple) or len(value) != len(self.parts):
            count, usual = values.IN_WORDS[len(self.parts)], json.dumps(self.default)
            raise ValueError(f"expected {count} numbers such as {usual}, got {brief(value)}")
        return tuple(map(one, value, self.default))

    def named(self, key: str, value: Any) -> dict[str, Any]:
        """The numbers of a value that are not off, by their names in the graph."""
        pairs = zip(self.parts, value, strict=True) if self.parts else [(key, value)]
        return {name: x for name, x in pairs if not _is_off(x)}

    def example_like(self, value: Any) -> Any:
        """An ordinary value that gives the same graph as `value`."""
        if not self.may_be_off:
            return self.examples[0] if value else 0
        if not self.parts:
            return self.default if _is_off(value) else self.examples[0]
        return tuple(x if _is_off(x) else y for x, y in zip(value, self.examples[0], strict=False))


def stays_off(value: Any, default: Any) -> bool:
    """Whether `value` leaves off a number that is off by default."""
    return _is_off(default) and (value is None or (_is_off(value) and value == default))


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value == math.inf)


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
    # A "direction" is orthogonalised.
    holds: Literal["moment", "mean", "square", "direction"] = "moment"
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
    # Of a matrix rule: whether it has a value for each element, each row or each column; and
    # whether only the tensors that it sees as matrices have it, or only the others.
    extent: Extent = ELEMENT
    only: Literal["matrices", "others"] | None = None


@dataclass(frozen=True)
class Scalar:
    """State with one float64 for each tensor. It starts as 0, and has this name in torch too."""

    # The number from which torch starts it. The rule takes 0 for that at its first step.
    torch_start: float = 0
    # Whether it is one number for all of the rule's tensors instead.
    is_overall: bool = False
    # The number that it starts from, if torch's groups are to show it for users' logs.
    torch_shown: str | None = None


def rate(default: float) -> Number:
    return Number(default, values.RANGES["lr"], (0.1, 0.01))


def betas(*default: float) -> Number:
    count = len(default)
    examples = (0.5, 0.6, 0.8)[:count], (0, 0.9, 0.7)[:count]
    return Number(default, values.BETA, examples, ("beta1", "beta2", "beta3")[:count])


def eps(default: float) -> Number:
    return Number(default, values.NOT_NEGATIVE, (1e-3, 0.1))


def count(default: int, most: int, phrase: str, *examples: int) -> Switch:
    """A whole number that shapes the graph."""
    allowed = values.Range(0, most, whole=True)
    return Switch({n: phrase.format(n) for n in (default, *examples)}, lambda x: int(allowed(x)))


LR = rate(1e-3)
BATCH_AXES = count(0, limits.MAX_RANK, "{} axes count matrices")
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
    """The definition of one kind of optimizer. Each has a subclass, and one instance of that."""

    kind: ClassVar[str]
    # `Rule.kind`. A subclass that only changes defaults inherits it, and can load its state.
    formula: ClassVar[str]
    settings: ClassVar[dict[str, Number | Switch]]
    slots: ClassVar[dict[str, Slot]] = {}
    scalars: ClassVar[dict[str, Scalar]] = {}
    # Each library's defaults, where they are not those of `settings`.
    conventions: ClassVar[dict[str, dict[str, Any]]] = {"torch": {}}
    # The settings that only one of them has.
    only_in: ClassVar[dict[str, str]] = {}
    # Whether it jumps, as a sign does, so that a gradient's last place may decide which way.
    may_jump: ClassVar[bool] = False
    # Whether its weight decay can join the gradient. It then has `maximize` too.
    has_l2_decay: ClassVar[bool] = False
    # Whether it takes a sum, a mean, a norm or a product of a tensor; and one over all tensors.
    sums_tensors: ClassVar[bool] = False
    sums_all: ClassVar[bool] = False
    # Whether float16 serves for its matrix products. A GPU then uses it by default.
    products_fit_16_bits: ClassVar[bool] = False
    # The numbers from which its overall states are computed, so that all groups must share them.
    common: ClassVar[tuple[str, ...]] = ()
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
    # state and number that the tensor has, to the next `p` and the next value of each state.
    update: Callable[..., dict[str, Symbol]]
    # The same in float64 NumPy, with no code in common: from the rule, `p`, `g`, the states and
    # the numbers with "step" among them, to the next `p`. It replaces each state by its next.
    # With `sums_all` it runs twice: what it leaves as "term.0" is then among the numbers, summed,
    # as "overall.0".
    reference: Callable[[Rule, Array, Array, dict[str, Array], dict[str, float]], Array]

    @property
    def is_in_torch(self) -> bool:
        return self.oracle.startswith("torch.optim.")

    @property
    def saves_kind(self) -> bool:
        """Whether its `state_dict` names it. torch's own rules use the same keys for
        other things.
        """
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
        own = (key for key in self.settings if self.only_in.get(key, convention) == convention)
        return {key: self.settings[key].default for key in own} | self.conventions[convention]

    def resolve(self, given: Mapping[str, Any]) -> tuple[Rule, dict[str, float]]:
        """The rule and the hyperparameters of a group with these settings."""
        own = {key: x for key, x in given.items() if key != "convention"}
        defaults = self.defaults(given.get("convention", "torch"))
        for key in own:
            if key in self.only_in and key not in defaults:
                raise SettingError(key, f"is a setting of `convention: {self.only_in[key]}`")
        settings = self.settle(defaults | own, given)
        slots = tuple(
            contract.slot_name(name)
            for name, slot in self.slots.items()
            if not slot.needs or settings.get(slot.needs, 0) not in (0, "off", None)
        )
        switches, numbers = dict[str, Any](), dict[str, float]()
        for key, value in settings.items():
            if isinstance(setting := self.settings.get(key), Number):
                numbers |= {name: float(x) for name, x in setting.named(key, value).items()}
            else:
                switches[key] = value
        overall = tuple(word for word, x in self.scalars.items() if x.is_overall)
        scalars = tuple(word for word in self.scalars if word not in overall)
        rule = Rule(self.formula, slots, switches, scalars=scalars, overall=overall)
        return replace(rule, sums_all=self.sums_all, common=self.common), numbers

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        """The hyperparameters that hide a subnormal state, among a group's `numbers`.

        See `Guards`.
        """
        return tuple(key for key in ("eps", "epsilon") if key in numbers)

    def batch_axes(self, rule: Rule, rank: int) -> int | None:
        """How many of a tensor's axes count matrices. None if the rule sees it flat."""
        return None

    def slots_for(self, rule: Rule, rank: int) -> dict[str, Slot]:
        """The slots of a tensor with this many axes, by their keys in `Parameter.slots`."""
        absent = "matrices" if self.batch_axes(rule, rank) is None else "others"
        return {key: x for key in rule.slots if (x := self.slot(key)).only != absent}

    def matrices(self, rule: Rule, rank: int) -> Matrices | None:
        if (batch_axes := self.batch_axes(rule, rank)) is None:
            return None
        slots = self.slots_for(rule, rank).items()
        rows, columns = (tuple(key for key, x in slots if x.extent == y) for y in (ROW, COLUMN))
        return Matrices(batch_axes, rows, columns)

    def tuples(self, numbers: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The settings, such as `betas`, that hold several of a group's numbers, with
        their parts.
        """
        settings = ((key, x) for key, x in self.settings.items() if isinstance(x, Number))
        return {key: x.parts for key, x in settings if any(part in numbers for part in x.parts)}

    def slot(self, name: str) -> Slot:
        """A slot, by its name in the graph or in a rule. An unknown one is a plain moment."""
        word = name.removeprefix(contract.CUSTOM_SLOT)
        return self.slots.get(word) or Slot(word)

    def range_of(self, key: str) -> Callable[[Any], float]:
        """The check of a number, by its name in the graph."""
        setting = self.settings.get(next(iter(self.tuples([key])), key))
        return setting.allowed if isinstance(setting, Number) else values.number

    @functools.cache  # noqa: B019 (each optimizer has one instance, for good)
    def choices(self, convention: str = "torch") -> dict[str, list[Any]]:
        """The settings that shape the graph, and a value for each form."""
        needed, choices = {slot.needs for slot in self.slots.values()}, {}
        for key, x in self.settings.items():
            if self.only_in.get(key, convention) != convention:
                continue
            if isinstance(x, Switch):
                choices[key] = list(x.phrases)
            elif x.may_be_off or key in needed:
                choices[key] = [x.default if x.may_be_off else 0, x.examples[0]]
        return choices

    def variants(self) -> Iterator[tuple[Rule, dict[str, float]]]:
        """Every form of the rule that its switches allow, each with example numbers."""
        choices = self.choices()
        for chosen in itertools.product(*choices.values()):
            try:
                yield self.resolve(dict(zip(choices, chosen, strict=True)))
            except SettingError:
                continue

    def describe(self, rule: Mapping[str, Any]) -> list[str]:
        """Words for `inspect`: the flags that are not at their defaults, then the other
        switches.
        """
        usual = {
            k: x.default for k, x in self.settings.items() if isinstance(x, Switch) and k in rule
        }
        flags = [key for key, x in usual.items() if isinstance(x, bool) and rule[key] != x]
        words = [
            k for k, x in usual.items() if not isinstance(x, bool) and rule[k] not in ("off", 0)
        ]
        return [key if rule[key] else f"no {key}" for key in flags] + [
            f"{x} {rule[x]}" for x in words
        ]

    def change_of_mode(self, numbers: Mapping[str, Real], is_training: bool) -> tuple[str, Real]:
        """The slot that a weight moves towards on entering a mode, and the share of the way."""
        raise NotImplementedError

    def decay_sign(self, rule: Rule) -> int:
        """The sign of gradient times weight at which an L2 decay cannot cancel the gradient.

        It is 0 for a rule without such a decay. `verify` draws its gradients with this sign.
        """
        return (-1 if rule["maximize"] else 1) if self.has_l2_decay else 0

    def deciding_slot(self, rule: Rule) -> str | None:
        """The slot whose sign decides the update, if any. `verify` excuses it near 0."""
        return None

    def from_torch(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of a PyTorch group that shape the graph.

        Numbers are replaced by examples, since their true values are sent with each step.
        """
        chosen = {key: group.get(key, self.settings[key].default) for key in self.choices()}
        for key, value in chosen.items():
            if isinstance(setting := self.settings[key], Number):
                chosen[key] = setting.example_like(value)
            elif isinstance(setting.default, bool):
                chosen[key] = bool(value)
        return chosen

    def settle_group(self, group: dict[str, Any]) -> None:
        """Fill in what the oracle's constructor derives from its other arguments."""

    def decay_divisor(self, group: Mapping[str, Any]) -> str | None:
        """The key of the rate by which a parameter group's weight decay is divided, if any."""
        return None

    def sampling(self, group: Mapping[str, Any]) -> int:
        """How many elements a PyTorch group has for each one that its overall sums take."""
        return 1

    def to_torch(self, rule: Rule) -> dict[str, Any]:
        """A rule's switches, as the keys of a PyTorch group."""
        switches = (key for key, x in self.settings.items() if isinstance(x, Switch))
        return {key: rule[key] for key in switches if key in rule.switches}
