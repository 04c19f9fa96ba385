"""Call a rule's Python function on symbols, and check what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from optgraph.base import dtypes
from optgraph.base.errors import brief, listing, suggestion
from optgraph.format.matrices import broadcast, shown
from optgraph.format.spec import Rule, SwitchValue
from optgraph.language import mistakes, symbolic
from optgraph.language.declarations import Derived, Number, Scalar, Slot, Switch, is_off, is_on
from optgraph.language.linear_algebra import identity_like
from optgraph.language.symbolic import Symbol, Tracing, equal, where

if TYPE_CHECKING:
    from optgraph.language.definition import Definition

Declaration: TypeAlias = Number | Switch | Derived | Slot | Scalar

# The arguments that the step gives to any rule that asks for them.
GIVEN = ("param", "grad", "step", "loss", "machine_epsilon")
# The switches that the compiler adds for a matrix. The second lists the states that it lacks.
IS_TALL, WITHOUT = "is_tall", "without"


class View(NamedTuple):
    """How a rule sees one tensor. A matrix is "tall" if it has more rows than columns."""

    shape: Literal["flat", "matrix", "tall"]
    # The square states that the tensor is too long for.
    without: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The key of its graph in a `Form`."""
        return f"{self.shape} without {' '.join(self.without)}" if self.without else self.shape

    def keeps(self, word: str, slot: Slot) -> bool:
        """Whether such a tensor has this state."""
        absent = "matrices" if self.shape == "flat" else "others"
        return slot.only != absent and word not in self.without


def view_of(rule: Rule) -> View:
    """How a rule from `Definition.rule_for` sees its tensor."""
    if IS_TALL not in rule.switches:
        return View("flat")
    without = str(rule.switches.get(WITHOUT, "")).split()
    return View("tall" if rule[IS_TALL] else "matrix", tuple(without))


def started_flag(word: str) -> str:
    """The hidden state that tells whether a state of all tensors has had its first step."""
    return f"{word}_has_started"


@dataclass(frozen=True)
class RuleFunction:
    """A rule's function, with what its signature declares."""

    function: Callable[..., Mapping[str, Any]]
    # Those of `GIVEN` that it takes, and each of its other arguments.
    given: tuple[str, ...]
    declared: dict[str, Declaration]
    # For each argument that is a state, the name under which that state is stored.
    stored_as: dict[str, str]

    @property
    def reads_loss(self) -> bool:
        return "loss" in self.given

    def compose(
        self, defaults: Mapping[str, Any], arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        """Call the function as another rule does. Hyperparameters left out take `defaults`."""
        bound = dict(inspect.signature(self.function).bind(*arguments, **options).arguments)
        settings = dict(defaults) | bound
        like = next((x for x in bound.values() if isinstance(x, Symbol)), None)
        for key, declared in self.declared.items():
            if isinstance(declared, Derived | Switch):
                bound.setdefault(key, settings.get(key, declared.default))
            elif isinstance(declared, Number):
                bound[key] = _as_symbols(settings.get(key), like)
            elif key not in bound:
                if isinstance(declared, Slot) and (
                    declared.only or (declared.needs and not _is_wanted(settings[declared.needs]))
                ):
                    bound[key] = None
                else:
                    raise TypeError(f"{self.function.__name__} must be given its state {key!r}")
        return self.function(**bound)

    def update(
        self, definition: Definition, rule: Rule, given: Mapping[str, Symbol]
    ) -> dict[str, Symbol]:
        """Add the rule to a step's graph. See `Definition.update`."""
        inputs = dict(given)
        p, g, t = (inputs.pop(key) for key in ("p", "g", "t"))
        inputs |= {"param": p, "grad": g, "step": t}
        if "machine_epsilon" in self.given:
            inputs["machine_epsilon"] = t.constant(dtypes.LIMITS[p.dtype].eps)
        tracing = Tracing(counts_by_sums=rule.is_split)
        results = self.run(definition, rule.switches, view_of(rule), inputs, tracing)
        return {"p": results.pop("param")} | results

    def run(
        self,
        definition: Definition,
        switches: Mapping[str, SwitchValue],
        view: View,
        inputs: Mapping[str, Symbol],
        tracing: Tracing,
    ) -> dict[str, Symbol]:
        """The next value of the parameter and of each state among `inputs`, by its stored name."""
        is_tall = view.shape == "tall"
        is_transposed = is_tall and definition.matrix == "wide"
        replace(tracing, is_tall=is_tall, is_transposed=is_transposed).begin(inputs["param"].graph)
        arguments: dict[str, object] = {key: inputs[key] for key in self.given}
        for key, declared in self.declared.items():
            if isinstance(declared, Derived | Switch):
                arguments[key] = switches.get(key, declared.default)
            elif isinstance(declared, Number):
                parts = tuple(map(inputs.get, declared.parts))
                arguments[key] = parts or inputs.get(key)
            else:
                arguments[key] = _started(declared, self.stored_as[key], inputs)
        with mistakes.explained():
            returned = self.function(**arguments)
        return self._results(returned, inputs)

    def _results(self, returned: object, inputs: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """What the function returned, with each value in the shape and the type of its input."""
        states = {"param": "param"} | self.stored_as
        wanted = {key: word for key, word in states.items() if word in inputs}
        example = ", ".join(f'"{key}": ...' for key in wanted)
        if not isinstance(returned, Mapping):
            got = "a symbol" if isinstance(returned, Symbol) else f"a {type(returned).__name__}"
            got = "nothing" if returned is None else got
            mistakes.fail(self.function, f"it returns {got}; write return {{{example}}}")
        for key, value in returned.items():
            # A rule that this one has called gives None for a state that it did not need.
            if key not in states and value is not None:
                remedy = suggestion(key, states) or f"; declare it, as {key}=custom.state()"
                mistakes.fail(self.function, f"its result {brief(key)} is no state{remedy}")
        missing = [key for key in wanted if key not in returned]
        if missing:
            problem = f"it does not return {listing(missing)}; write return {{{example}}}"
            mistakes.fail(self.function, problem)

        results = {}
        for key, word in wanted.items():
            like = inputs[word]
            try:
                fit = as_tensor if like.is_tensor else as_scalar
                results[word] = fit(returned[key], like if like.extent else inputs["param"])
            except (TypeError, ValueError) as error:
                mistakes.fail(self.function, f"its result {key!r}: {error}")
            if started_flag(word) in inputs and started_flag(word) not in states.values():
                results[started_flag(word)] = like.constant(1)
        return results


def _is_wanted(setting: object) -> bool:
    return isinstance(setting, Symbol) or is_on(setting)


def _as_symbols(value: Any, like: Symbol | None) -> Any:
    """A hyperparameter's value as a rule expects it: a scalar symbol, None, or a tuple of those."""
    if isinstance(value, tuple | list):
        return tuple(_as_symbols(x, like) for x in value)
    if isinstance(value, Symbol) or like is None:
        return value
    return None if is_off(value) else like.constant(value, "float64")


def _started(state: Slot | Scalar, word: str, inputs: Mapping[str, Symbol]) -> Symbol | None:
    """A state as the rule is given it, which at the first step is its `start`."""
    if word not in inputs or state.start == 0:
        return inputs.get(word)
    if isinstance(state, Scalar) and state.is_overall:
        is_first = equal(inputs[started_flag(word)], 0)
    else:
        is_first = equal(inputs["step"], 1)
    if state.start == "identity":
        return where(is_first, identity_like(inputs[word]), inputs[word])
    start = inputs["param"] if isinstance(state.start, str) else state.start
    return where(is_first, start, inputs[word])


def _as_symbol(x: Symbol | float, like: Symbol) -> Symbol:
    if not isinstance(x, Symbol):
        symbolic.require_number(x)
        return like.constant(x, "float64")
    if x.graph is not like.graph:
        raise ValueError("it is a symbol of an earlier call; keep it in a custom.state()")
    return x


def as_scalar(x: Symbol | float, like: Symbol) -> Symbol:
    """A result as a float64 scalar in the graph of `like`."""
    scalar = _as_symbol(x, like).astype("float64")
    if scalar.is_tensor:
        raise ValueError("expected a scalar, such as total(x), and got a tensor")
    return scalar


def as_tensor(x: Symbol | float, like: Symbol) -> Symbol:
    """A result as a tensor with the shape and the type of `like`. A scalar or a number fills it."""
    value = _as_symbol(x, like).astype(like.dtype)
    if value.extent and like.extent and broadcast(value.extent, like.extent) != like.extent:
        raise ValueError(f"it has the shape {shown(value.extent)}, expected {shown(like.extent)}")
    if value.is_tensor and value.extent == like.extent:
        return value
    if Tracing.of(like).purpose == "step":
        return symbolic.filled(like, value)
    return symbolic.apply("Expand", value, symbolic.apply("Shape", like, dtype="int64"))
