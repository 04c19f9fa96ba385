"""`custom.rule`, which reads a function's signature as the definition of an optimizer."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

from optgraph.base.errors import OptgraphError, brief
from optgraph.format.matrices import ELEMENT
from optgraph.format.traits import Modes
from optgraph.language import declarations, mistakes, names
from optgraph.language.declarations import (
    LAYOUT_SETTINGS,
    DeclarationError,
    Derived,
    Mistaken,
    Number,
    Scalar,
    Slot,
    Switch,
)
from optgraph.language.definition import Definition, Settings
from optgraph.language.function import GIVEN, Declaration, RuleFunction, started_flag

_Function = Callable[..., Mapping[str, Any]]


class _Options(TypedDict, total=False):
    """The options of `rule`. Few rules need any but the first."""

    # With "last_two" the last two axes are the matrix, and a whole tensor's sum takes in all.
    matrix: bool | Literal["wide", "last_two"]
    # Whether a tensor with too few axes for a matrix is seen flat. See `only` of `state`. The name
    # of a flag says that it is, unless that flag is on.
    flat_vectors: bool | str
    # The name of a switch that holds a length. A tensor with a longer axis keeps no state that is
    # square in that axis, and the rule is given None for it.
    longest_square: str
    # For each library that is followed, its defaults where they are not the signature's.
    conventions: dict[str, Settings]
    # The settings that only one of those conventions has.
    only_in: dict[str, str]
    # From all settings and those that the user gave, to the settled ones. It raises
    # `SettingError` where they conflict.
    settle: Callable[[Settings, Mapping[str, Any]], Settings]
    # For a rule that trains at one point and is evaluated at another.
    modes: Modes
    # The hyperparameters that hide a subnormal state, perhaps for each convention, if the graph
    # does not show them plainly. See `graphs/guards.py`.
    guards: Sequence[str] | Mapping[str, Sequence[str]]
    # Whether float16 serves for its matrix products. A GPU then uses it by default.
    products_fit_16_bits: bool
    # The next two say what becomes of the rows that a sparse gradient does not name. A state with
    # which they step too, as if their gradient were 0.
    steps_all_rows_with: str
    # For a state that the rule raises to a hyperparameter at its first step, that one's name.
    starts_at_least: dict[str, str]
    # A traced rule's graph shows the last three, and a registered rule must declare them, since it
    # is not traced in a training process: whether it takes a sum or a product of a tensor, whether
    # it takes a sum over all tensors, and the numbers from which its overall states are computed.
    # For the first, the name of a flag says that it does so only while that flag is on.
    sums_tensors: bool | str
    sums_all: bool
    common: tuple[str, ...]


@overload
def rule(function: _Function, /, **options: Unpack[_Options]) -> Definition: ...
@overload
def rule(**options: Unpack[_Options]) -> Callable[[_Function], Definition]: ...
def rule(
    function: _Function | None = None, /, **options: Unpack[_Options]
) -> Definition | Callable[[_Function], Definition]:
    """Make an optimizer of a function that updates one tensor. Use it as a decorator.

    The function's signature declares everything. `param`, `grad`, `step` and `loss` are given by
    the step. An argument whose default is a number, a tuple of numbers or `number(...)` is a
    hyperparameter. One with a bool, a string or `fixed(...)` is a switch, and one with `state(...)`
    is a state. The function returns a dict with the next `param` and the next value of each state.

    Args:
        function: The rule.
        **options: `matrix=True` shows the rule each tensor as [first axis, the rest], and not flat.
            With `matrix="wide"`, a matrix with more rows than columns is seen transposed.

    Returns:
        The optimizer. It serves as a manifest's `kind`, and in `optgraph.torch.optimizer_class`.
        It can be saved with `.save(path)`, and called from another rule.
    """
    if function is None:
        return lambda decorated: rule(decorated, **options)
    if isinstance(function, Definition) and function.function:
        if function.matrix and "matrix" not in options:
            options["matrix"] = function.matrix  # type: ignore[typeddict-item]
        function = function.function.function
    if not callable(function) or isinstance(function, Definition):
        raise OptgraphError(f"custom.rule takes a function, and got {brief(function)}")
    try:
        definition = _define(_read_signature(function), options)
    except DeclarationError as error:
        mistakes.fail(function, str(error))
    definition.__module__, definition.__doc__ = function.__module__, function.__doc__
    return definition


def _read_signature(function: _Function) -> RuleFunction:
    given, declared = [], dict[str, Declaration]()
    for key, argument in inspect.signature(function).parameters.items():
        if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
            raise DeclarationError(f"{key!r} cannot be given by name; list each argument plainly")
        if key not in GIVEN:
            declared[key] = _declaration(key, argument.default)
        elif argument.default is argument.empty or argument.default is None:
            given.append(key)
        else:
            raise DeclarationError(
                f"{key!r} is given by the step; remove its default, or choose another name"
            )
    states = [key for key, x in declared.items() if isinstance(x, Slot | Scalar)]
    stored_as = {key: names.stored_name(key, declared) for key in states}
    return RuleFunction(function, tuple(given), declared, stored_as)


def _declaration(key: str, default: object) -> Declaration:
    """What an argument's default declares."""
    if default is inspect.Parameter.empty:
        raise DeclarationError(
            f"{key!r} has no default; write {key}=custom.state() if it is a state, or give it a "
            "number if it is a hyperparameter. The step gives only param, grad, step and loss"
        )
    if default is declarations.state:
        raise DeclarationError(f"{key!r} lacks the call's brackets; write {key}=custom.state()")
    if isinstance(default, float) and default == math.inf:
        raise DeclarationError(
            f"{key!r} has an infinite default; give a large number, or write "
            f"{key}=custom.number(None) and test `{key} is None` in the rule"
        )
    if isinstance(default, bool | str):
        default = declarations.fixed(default)
    elif isinstance(default, int | float | tuple):
        default = declarations.number(default)
    if isinstance(default, Mistaken):
        raise DeclarationError(f"{key!r}: {default.problem}")
    if isinstance(default, Number):
        number = default.under_name(key)
        try:
            number.read(number.default)
        except ValueError as error:
            raise DeclarationError(f"the default of {key!r} {error}") from None
        return number
    if isinstance(default, Switch | Derived | Slot | Scalar):
        return default
    if default is None:
        raise DeclarationError(
            f"{key!r} has the default None; write {key}=custom.state() for a state, or "
            f"{key}=custom.number(None) for a hyperparameter that may be left out"
        )
    raise DeclarationError(
        f"the default of {key!r} is a {type(default).__name__}, which no step can change; "
        f"write {key}=custom.state() for a state, or a number or a tuple for a hyperparameter"
    )


def _define(function: RuleFunction, options: _Options) -> Definition:
    unknown = sorted(options.keys() - _Options.__annotations__.keys())
    if unknown:
        raise DeclarationError(
            f"custom.rule has no option {unknown[0]!r}; the signature says it all"
        )
    matrix = options.get("matrix", False)
    if matrix not in (False, True, "wide", "last_two"):
        raise DeclarationError(f'matrix must be True, False or "wide", and is {brief(matrix)}')

    settings = {k: x for k, x in function.declared.items() if isinstance(x, Number | Switch)}
    names.check_settings(settings, function.stored_as.values())
    if "lr" not in settings:
        raise DeclarationError(
            "it has no argument `lr`, so schedulers and schedules would have no effect; call the "
            "rate lr, or add lr=1.0 and multiply the update by it"
        )
    if matrix in (True, "wide"):
        settings |= LAYOUT_SETTINGS
    slots, scalars = dict[str, Slot](), dict[str, Scalar]()
    for key, word in function.stored_as.items():
        declared = function.declared[key]
        if isinstance(declared, Slot):
            is_matrix = declared.extent != ELEMENT or declared.start == "identity"
            if is_matrix and not matrix:
                raise DeclarationError(
                    f"{key!r} has rows or columns; write @custom.rule(matrix=True)"
                )
            is_factored = is_matrix and options.get("flat_vectors")
            slots[word] = replace(declared, only="matrices") if is_factored else declared
        elif isinstance(declared, Scalar):
            scalars[word] = declared
            if declared.is_overall and declared.start:
                scalars[started_flag(word)] = Scalar(is_overall=True)
    for key, declared in function.declared.items():
        if isinstance(declared, Slot | Number) and declared.needs not in (None, *settings):
            raise DeclarationError(f"{key!r} needs {declared.needs!r}, which is no setting")
    for option in ("flat_vectors", "longest_square"):
        named = options.get(option)
        if isinstance(named, str) and not isinstance(settings.get(named), Switch):
            raise DeclarationError(f"{option} names {named!r}, which is no switch")

    name = getattr(function.function, "__name__", "")
    conventions = options.get("conventions") or {"torch": {}}
    return Definition(
        name if re.fullmatch(r"\w+", name) else "rule",
        settings,
        slots,
        scalars,
        function,
        matrix=matrix,
        flat_vectors=options.get("flat_vectors", False),
        longest_square=options.get("longest_square"),
        conventions=conventions,
        only_in=options.get("only_in", {}),
        settler=options.get("settle"),
        modes=options.get("modes"),
        guard_names=_by_convention(options.get("guards"), conventions),
        products_fit_16_bits=options.get("products_fit_16_bits", False),
        steps_all_rows_with=options.get("steps_all_rows_with"),
        starts_at_least=options.get("starts_at_least", {}),
        sums_tensors=options.get("sums_tensors", False) or bool(matrix),
        sums_all=options.get("sums_all", False),
        common=options.get("common", ()),
    )


def _by_convention(
    guards: Sequence[str] | Mapping[str, Sequence[str]] | None, conventions: Mapping[str, object]
) -> dict[str, tuple[str, ...]] | None:
    if guards is None:
        return None
    if isinstance(guards, Mapping):
        return {name: tuple(guards[name]) for name in conventions}
    return dict.fromkeys(conventions, tuple(guards))
