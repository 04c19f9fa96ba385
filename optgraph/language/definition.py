"""The definition of an optimizer, which is the same kind of object for ours and for a user's.

`custom.rule` makes one from a Python function. A *registered* definition can be imported by name,
so the compiler's process calls its function. Any other is traced where it is used, and its `Rule`
carries the traced graph. So a definition can also be read from a file, a pickle or a spec, and it
then has graphs and no function.
"""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract, values
from optgraph.format.matrices import COLUMNS, ELEMENT, ONE, ROWS, Matrices, Pieces, of_transpose
from optgraph.format.spec import Parameter, Rule, SwitchValue
from optgraph.format.traits import Modes, Traits
from optgraph.language.declarations import (
    LAYOUT_SETTINGS,
    Derived,
    Number,
    Scalar,
    SettingError,
    Slot,
    Switch,
    is_on,
)
from optgraph.language.function import IS_TALL, WITHOUT, RuleFunction
from optgraph.language.symbolic import Symbol

# The settings that keep a rule from magnifying a subnormal state, which is stored as 0 while none
# of them is tiny. None if nothing does, so that such a state is always kept.
Guards: TypeAlias = tuple[str, ...] | None
# Some settings by their keys. Their values are numbers, tuples of them, or those of switches.
Settings: TypeAlias = dict[str, Any]
# A rule in float64 NumPy: from the rule, the parameter, its gradient, its states and the numbers
# with "step" among them, to the next parameter. It replaces each state by its next value. A rule
# with sums over all tensors runs twice: what it leaves as "term.0" is then among the numbers,
# summed, as "overall.0".
Reference: TypeAlias = Callable[[Rule, Array, Array, dict[str, Any], dict[str, float]], Array]
Update: TypeAlias = Callable[..., dict[str, Symbol]]


@dataclass(frozen=True)
class Checks:
    """What `verify` needs to check a rule's kernels."""

    # With None, the rule's graph is evaluated in float64.
    reference: Reference | None = None
    # Whether it jumps, as a sign does, so that a gradient's last place may decide which way.
    may_jump: bool = True
    # Whether its weight decay can join the gradient. It then has `maximize` too.
    has_l2_decay: bool = False
    # A switch, and the slot whose sign decides the update while that switch is on.
    deciding_slot: tuple[str, str] | None = None


@dataclass(frozen=True)
class Form:
    """A rule as it was traced with one choice of the settings that shape its graph."""

    switches: dict[str, SwitchValue]
    # The names of the hyperparameters and the slots that it has.
    numbers: tuple[str, ...]
    slots: tuple[str, ...]
    # ONNX models in base64. The first is for any view that has none of its own.
    graphs: dict[str, str]


@dataclass(eq=False, repr=False)
class Definition:
    """One optimizer: its settings, its states and its equations.

    It can be called as the function that it was made of, so that rules compose.
    """

    name: str
    settings: dict[str, Number | Switch]
    slots: dict[str, Slot] = field(default_factory=dict)
    scalars: dict[str, Scalar] = field(default_factory=dict)
    function: RuleFunction | None = None
    # The forms that have been traced or loaded, by `form_key`.
    forms: dict[str, Form] = field(default_factory=dict)
    # These are the options of `custom.rule`, which explains them.
    matrix: bool | str = False
    flat_vectors: bool | str = False
    longest_square: str | None = None
    conventions: dict[str, Settings] = field(default_factory=lambda: {"torch": {}})
    only_in: dict[str, str] = field(default_factory=dict)
    settler: Callable[[Settings, Mapping[str, Any]], Settings] | None = None
    modes: Modes | None = None
    guard_names: dict[str, tuple[str, ...]] | None = None
    products_fit_16_bits: bool = False
    steps_all_rows_with: str | None = None
    starts_at_least: dict[str, str] = field(default_factory=dict)
    sums_tensors: bool | str = False
    sums_all: bool = False
    common: tuple[str, ...] = ()
    checks: Checks = field(default_factory=Checks)
    is_registered: bool = False
    # Whether it is a graph that declares nothing of itself, as one from another tool.
    is_bare: bool = False
    # The formula, where it is neither the name nor derived from the graphs.
    given_formula: str | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.function is None:
            raise OptgraphError(f"{self.name} was loaded as a graph, so it cannot be called")
        return self.function.compose(self.defaults(), arguments, options)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __deepcopy__(self, memo: object) -> "Definition":
        return self

    def __reduce__(self) -> str | tuple[object, ...]:
        if self.is_registered:
            return self.name
        from optgraph.language.graphs import saving  # needs ONNX

        return saving.unpickled, (saving.as_model(self).SerializeToString(),)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rule as an ONNX file, for a manifest's `{kind: custom, graph: PATH}`.

        The file has the rule's states, its hyperparameters with their defaults, and a graph for
        each choice of its switches.

        Args:
            path: The file. It is replaced once the new one is whole.
        """
        from optgraph.language.graphs import saving  # needs ONNX

        saving.save(self, path)

    def checked_by(
        self,
        *,
        may_jump: bool = False,
        has_l2_decay: bool = False,
        deciding_slot: tuple[str, str] | None = None,
    ) -> Callable[[Reference], Reference]:
        """A decorator for the rule's float64 reference. `Checks` explains the arguments."""

        def attach(reference: Reference) -> Reference:
            self.checks = Checks(reference, may_jump, has_l2_decay, deciding_slot)
            return reference

        return attach

    def with_conventions(self, name: str, conventions: dict[str, Settings]) -> "Definition":
        """The same equations under another name and with other defaults, as AdamW is to Adam."""
        other = replace(self, name=name, conventions=conventions, forms={}, given_formula=self.name)
        other.__module__ = self.__module__
        return other

    @property
    def kind(self) -> str:
        """Its name in a spec. That of a traced rule is its formula."""
        return self.name if self.is_registered else self.formula

    @property
    def formula(self) -> str:
        """The identity of its equations. Rules with the same formula can load each other's state.

        That of a traced rule is its name and a digest, such as "signum@5d41402abc4b".
        """
        if self.is_registered:
            return self.given_formula or self.name
        if self.given_formula and self.function is None:
            return self.given_formula
        return self._digested_formula

    @functools.cached_property
    def _digested_formula(self) -> str:
        from optgraph.language.graphs import forms  # needs ONNX

        return f"{self.name}@{forms.digest(self)}"

    @property
    def has_modes(self) -> bool:
        """Whether its weights are others for evaluation than for training."""
        return self.modes is not None

    def sums_in(self, rule: Rule) -> bool:
        """Whether it takes a sum or a product of a tensor with this rule's switches."""
        return (
            bool(rule[self.sums_tensors])
            if isinstance(self.sums_tensors, str)
            else self.sums_tensors
        )

    def steps_all_rows(self, rule: Rule) -> bool:
        """Whether the rows that a sparse gradient does not name step too, with a gradient of 0."""
        word = self.steps_all_rows_with
        return word is not None and self.key_of(word) in rule.slots

    def read(self, key: str, value: object) -> Any:
        """A manifest's value of a setting. Raises `ValueError`."""
        if key != "convention":
            return self.settings[key].read(value)
        if len(self.conventions) == 1 and str(value).strip().lower() != "torch":
            raise ValueError(f"{self.name} has only the torch convention")
        return values.choice(value, list(self.conventions))

    def defaults(self, convention: str = "torch") -> Settings:
        """The default of each setting that a convention has."""
        own = (key for key in self.settings if self.only_in.get(key, convention) == convention)
        return {key: self.settings[key].default for key in own} | self.conventions[convention]

    def settle(self, settings: Settings, given: Mapping[str, Any]) -> Settings:
        """Refuse settings that conflict, and leave out numbers that the rule will not read.

        `settings` has every key, and `given` just those that the user has set.
        """
        settled = self.settler(dict(settings), given) if self.settler else settings
        unread = {
            key
            for key, setting in self.settings.items()
            if isinstance(setting, Number)
            and setting.needs
            and not is_on(settled.get(setting.needs))
        }
        # Stored rules without a split do not mention it.
        if not settled.get("split_rows"):
            unread.add("split_rows")
        return {key: value for key, value in settled.items() if key not in unread}

    def resolve(self, given: Mapping[str, Any]) -> tuple[Rule, dict[str, float]]:
        """The rule and the hyperparameters of a group with these settings."""
        self.require_same_equations()
        form, numbers = self.form_for(given)
        if self.is_registered:
            rule = self.declared_rule(form)
        else:
            from optgraph.language.graphs import forms  # needs ONNX

            rule = forms.rule_of(self, form)
        layout = [key for key in LAYOUT_SETTINGS if rule.switches.get(key)]
        if layout and rule.is_split:
            problem = (
                "cannot go with scalar states or sums over all tensors, which are not by matrix"
            )
            raise SettingError(layout[0], problem)
        if len(layout) > 1:
            raise SettingError("split_rows", "cannot go with batch_axes")
        return replace(rule, traits=self.traits(rule, numbers)), numbers

    def require_same_equations(self) -> None:
        """Refuse a function that has changed since it was traced, as by a global that it reads."""
        if self.function and self.forms and not self.is_registered:
            from optgraph.language.graphs import forms  # needs ONNX

            forms.require_same_equations(self)

    def form_for(self, given: Mapping[str, Any]) -> tuple[Form, dict[str, float]]:
        """The form and the hyperparameters of these settings. It traces the rule if need be."""
        convention = given.get("convention", "torch")
        own = {key: x for key, x in given.items() if key != "convention"}
        defaults = self.defaults(convention)
        for key in own:
            if key in self.only_in and key not in defaults:
                raise SettingError(key, f"is a setting of `convention: {self.only_in[key]}`")
        settled = self.settle(defaults | own, given)
        switches, numbers = dict[str, SwitchValue](), dict[str, float]()
        for key, value in settled.items():
            if isinstance(setting := self.settings.get(key), Number):
                numbers |= {name: float(x) for name, x in setting.named(key, value).items()}
            else:
                switches[key] = value
        slots = (
            word for word, x in self.slots.items() if not x.needs or is_on(settled.get(x.needs))
        )
        form = Form(switches, tuple(numbers), tuple(slots), {})
        if self.is_registered:
            return form, numbers

        from optgraph.language.graphs import forms  # needs ONNX

        key = self.form_key(convention, defaults | own)
        if key not in self.forms:
            unsplit = {k: x for k, x in switches.items() if k != "split_rows"}
            self.forms[key] = forms.traced(self, replace(form, switches=unsplit), defaults | own)
        form = self.forms[key]
        layout = {key: switches[key] for key in LAYOUT_SETTINGS if key in switches}
        form = replace(form, switches=form.switches | layout)
        return form, {name: numbers[name] for name in form.numbers}

    def form_key(self, convention: str, settings: Mapping[str, Any]) -> str:
        """A text that is the same for all settings that give the same graphs."""
        shaping: Settings = {}
        for key in self.choices(convention):
            setting = self.settings[key]
            if isinstance(setting, Number):
                shaping[key] = [list(setting.named(key, settings[key])), is_on(settings[key])]
            elif key not in LAYOUT_SETTINGS:
                shaping[key] = settings[key]
        return json.dumps([convention, shaping])

    def declared_rule(self, form: Form) -> Rule:
        """The part of a form's `Rule` that follows from the declarations alone."""
        return Rule(
            self.formula,
            tuple(map(self.key_of, form.slots)),
            form.switches,
            reads_loss=bool(self.function and self.function.reads_loss),
            scalars=tuple(word for word, x in self.scalars.items() if not x.is_overall),
            overall=tuple(word for word, x in self.scalars.items() if x.is_overall),
            sums_all=self.sums_all,
            common=self.common,
        )

    def traits(self, rule: Rule, numbers: Collection[str]) -> Traits:
        """What the runtime must know of a group with this rule and these hyperparameters."""
        modes = self.modes and replace(self.modes, towards=self.key_of(self.modes.towards))
        return Traits(
            ranges={key: self.range_of(key) for key in numbers},
            tuples=self.tuples(numbers),
            restartable=tuple(key for key in rule.slots if self.slot(key).may_restart),
            modes=modes,
        )

    def key_of(self, word: str) -> str:
        """A slot's key in `Parameter.slots`."""
        return contract.slot_name(word) if self.is_registered else contract.CUSTOM_SLOT + word

    def slot(self, name: str) -> Slot:
        """A slot, by its name in the graph or in a rule. An unknown one is a plain moment."""
        return self.slots.get(name.removeprefix(contract.CUSTOM_SLOT)) or Slot()

    def tuples(self, numbers: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The settings, such as `betas`, that hold several of a group's numbers, with the parts."""
        settings = ((key, x) for key, x in self.settings.items() if isinstance(x, Number))
        found = {key: x.parts for key, x in settings if any(part in numbers for part in x.parts)}
        # A bare graph cannot declare a tuple, and schedulers cycle this one.
        if self.is_bare and "beta1" in numbers and "beta2" in numbers:
            found["betas"] = ("beta1", "beta2")
        return found

    def range_of(self, key: str) -> values.Range:
        """The range of a number, by its name in the graph."""
        setting = self.settings.get(next(iter(self.tuples([key])), key))
        return setting.range_of(key) if isinstance(setting, Number) else values.ANY

    def choices(self, convention: str = "torch") -> dict[str, list[Any]]:
        """The settings that shape the graph, and a value for each form."""
        return self._choices[convention]

    @functools.cached_property
    def _choices(self) -> dict[str, dict[str, list[Any]]]:
        needed = {x.needs for x in self.slots.values()}
        needed |= {x.needs for x in self.settings.values() if isinstance(x, Number)}
        choices: dict[str, list[Any]] = {}
        for key, setting in self.settings.items():
            if isinstance(setting, Switch):
                choices[key] = list(setting.options or [setting.default])
            elif setting.may_be_off or key in needed:
                choices[key] = [setting.default if setting.may_be_off else 0, setting.turned_on()]
        return {
            name: {key: x for key, x in choices.items() if self.only_in.get(key, name) == name}
            for name in self.conventions
        }

    def variants(self) -> Iterator[tuple[Rule, dict[str, float]]]:
        """Every form of the rule that its switches allow, each with example numbers."""
        choices = self.choices()
        for chosen in itertools.product(*choices.values()):
            try:
                yield self.resolve(dict(zip(choices, chosen, strict=True)))
            except SettingError:
                continue

    def describe(self, rule: Rule) -> list[str]:
        """Words for `inspect`: the flags that are not at their defaults, then other switches."""
        flags, others = [], []
        for key, setting in self.settings.items():
            if not isinstance(setting, Switch) or key not in rule.switches:
                continue
            if not isinstance(setting.default, bool):
                if rule[key] not in ("off", 0):
                    others.append(f"{key} {rule[key]}")
            elif rule[key] != setting.default:
                flags.append(key if rule[key] else f"no {key}")
        for key, declared in self.function.declared.items() if self.function else ():
            if isinstance(declared, Derived) and declared.stands_for and key in rule.switches:
                others.append(f"{declared.stands_for} {rule[key]}")
        return flags + others

    def batch_axes(self, rule: Rule, rank: int) -> int | None:
        """How many of a tensor's axes count matrices. None if the rule sees it flat."""
        if not self.matrix:
            return None
        count = max(rank - 2, 0) if self.matrix == "last_two" else int(rule["batch_axes"])
        if rank < count + 2 and self.sees_vectors_flat(rule.switches):
            return None
        return min(count, max(rank - 1, 0))

    def sees_vectors_flat(self, switches: Mapping[str, SwitchValue]) -> bool:
        flat = self.flat_vectors
        return not switches[flat] if isinstance(flat, str) else flat

    def depends_on_lengths(self, rule: Rule) -> bool:
        """Whether a tensor's lengths, and not only its rank, decide the extents of its states."""
        return self.matrix == "wide" or bool(self.longest_square) or "split_rows" in rule.switches

    def squares_in(self, axes: Collection[str]) -> list[str]:
        """The states that are square in any of these axes, as the rule sees them."""
        squares = [(axis, axis) for axis in axes]
        return [word for word, slot in self.slots.items() if slot.extent in squares]

    def settings_that_keep(self, word: str) -> list[str]:
        """The settings that decide whether a tensor has this state, unless it has its shape."""
        slot = self.slots[word]
        if slot.extent == ELEMENT:
            return []
        limit = self.longest_square if word in self.squares_in((ROWS, COLUMNS)) else None
        return [key for key in (slot.needs, limit, self.flat_vectors) if isinstance(key, str)]

    def slots_for(self, rule: Rule, shape: tuple[int, ...]) -> dict[str, Slot]:
        """The slots of a tensor with this shape, by their keys in `Parameter.slots`."""
        batch_axes = self.batch_axes(rule, len(shape))
        absent = "matrices" if batch_axes is None else "others"
        slots = {key: x for key in rule.slots if (x := self.slot(key)).only != absent}
        if batch_axes is None or not self.longest_square:
            return slots
        long_axes = set[str]()
        for piece in rule.pieces(shape) or [Matrices(batch_axes).seen(shape)[-2:]]:
            seen = sorted(piece) if self.matrix == "wide" else piece
            pairs = zip((ROWS, COLUMNS), seen, strict=True)
            long_axes |= {axis for axis, length in pairs if length > rule[self.longest_square]}
        dropped = set(map(self.key_of, self.squares_in(long_axes)))
        return {key: x for key, x in slots.items() if key not in dropped}

    def matrices(self, rule: Rule, shape: tuple[int, ...]) -> Matrices | None:
        """How a tensor of this shape divides into matrices. None if the rule sees it flat.

        It raises `ValueError` if `split_rows` does not fit the shape.
        """
        batch_axes = self.batch_axes(rule, len(shape))
        if batch_axes is None:
            return None
        slots, pieces = self.slots_for(rule, shape), rule.pieces(shape)
        return self._split(slots, pieces) if pieces else self._unsplit(slots, batch_axes, shape)

    def with_pieces(self, rule: Rule, parameter: Parameter, pieces: Pieces) -> Parameter:
        """A split parameter with the same slots and rank, whose matrices have these shapes."""
        slots = {key: self.slot(key) for key in parameter.moments(rule)}
        rank, (_, columns) = len(parameter.shape), pieces[0]
        shape = (sum(rows for rows, _ in pieces), columns, *[1] * rank)[:rank]
        return replace(parameter, shape=shape, matrices=self._split(slots, pieces))

    def idle_layout(self, rule: Rule, shape: tuple[int, ...]) -> tuple[list[str], Matrices | None]:
        """The fewest slots that a matrix rule's tensor can have, if it never steps, and its view.

        A buffer that is only averaged is such a tensor.
        """
        switches = rule.switches | dict.fromkeys(LAYOUT_SETTINGS, 0)
        if self.longest_square:
            switches[self.longest_square] = 0
        plain = replace(rule, switches=switches)
        seen = () if self.sees_vectors_flat(switches) else shape
        return list(self.slots_for(plain, seen)), self.matrices(plain, seen)

    def _split(self, slots: Mapping[str, Slot], pieces: Pieces) -> Matrices:
        views = [(self._unsplit(slots, 0, piece), piece) for piece in pieces]
        extents = {
            key: (str(sum(math.prod(view.shape_of(key, piece)) for view, piece in views)), ONE)
            for key, slot in slots.items()
            if slot.extent != ELEMENT
        }
        return Matrices.with_states(0, extents, pieces)

    def _unsplit(
        self, slots: Mapping[str, Slot], batch_axes: int, shape: tuple[int, ...]
    ) -> Matrices:
        extents = {key: slot.extent for key, slot in slots.items()}
        if self.matrix == "wide" and Matrices(batch_axes).is_tall(shape):
            extents = {key: of_transpose(extent) for key, extent in extents.items()}
        return Matrices.with_states(batch_axes, extents)

    def pieces_of(self, rule: Rule, parameter: Parameter) -> list[Parameter]:
        """Each matrix that `split_rows` makes of a parameter, as if it were a parameter itself."""
        slots = {key: self.slot(key) for key in parameter.moments(rule)}
        return [
            replace(parameter, shape=piece, matrices=self._unsplit(slots, 0, piece), shards=None)
            for piece in (parameter.matrices.pieces if parameter.matrices else ())
        ]

    def rule_for(self, rule: Rule, parameter: Parameter) -> Rule:
        """The rule of one parameter. For a matrix it has further switches, which give its view."""
        matrices = parameter.matrices
        if matrices is None:
            return rule
        is_tall = matrices.is_tall(parameter.shape)
        if self.matrix == "wide":
            # A shard or a placeholder may have another shape than the tensor that it stands for.
            for key in parameter.moments(rule):
                seen = self.slot(key).extent
                if of_transpose(seen) != seen:
                    is_tall = matrices.extent_of(key) != seen
        added: dict[str, SwitchValue] = {IS_TALL: is_tall}
        squares = self.squares_in((ROWS, COLUMNS))
        lacking = rule.slots - parameter.slots.keys()
        if without := [word for word in squares if self.key_of(word) in lacking]:
            added[WITHOUT] = " ".join(without)
        return replace(rule, switches=rule.switches | added)

    @functools.cached_property
    def update(self) -> Update:
        """The equations on symbols, as the compiler calls them.

        The function takes a rule from `rule_for`, and by name the parameter `p`, the gradient `g`,
        the step number `t` and each state and number. It returns the next `p` and states.
        """

        def update(rule: Rule, **given: Symbol) -> dict[str, Symbol]:
            if rule.graph:
                from optgraph.language.graphs import forms  # needs ONNX

                return forms.update(self, rule, given)
            assert self.function
            return self.function.update(self, rule, given)

        # It names a function of the step graph.
        update.__name__ = self.formula if self.is_registered else "custom"
        return update

    def reference(
        self, rule: Rule, p: Array, g: Array, slots: dict[str, Any], numbers: dict[str, float]
    ) -> Array:
        """The equations in float64, for a rule from `rule_for`. See `Reference`."""
        if self.checks.reference and not rule.graph:
            return self.checks.reference(rule, p, g, slots, numbers)
        from optgraph.language.graphs import forms  # needs ONNX

        return forms.reference(self, rule, p, g, slots, numbers)

    def guards(self, rule: Rule, numbers: Collection[str]) -> Guards:
        """The hyperparameters that hide a subnormal state, among a group's `numbers`."""
        # What cannot bear a narrow type cannot bear a 0 for a subnormal number either.
        if any(self.slot(key).needs_float32 for key in rule.slots):
            return None
        if self.guard_names is not None:
            convention = str(rule.switches.get("convention", "torch"))
            return tuple(key for key in self.guard_names.get(convention, ()) if key in numbers)
        from optgraph.language.graphs import forms  # needs ONNX

        return forms.guards(self, rule, tuple(numbers))
