"""`optimizer_class`, which gives a user's rule a class like `optgraph.torch.AdamW`."""

import copyreg
import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, cast

from torch.optim.optimizer import ParamsT

from optgraph.base.errors import OptgraphError, brief
from optgraph.language.definition import Definition
from optgraph.torch.algorithm import Algorithm, algorithm_for
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.kinds import SECTIONS, optimizer_arguments

_DOCSTRING = """The rule `{}` as one fused step.

Its arguments are the rule's hyperparameters and switches, and then those that every class has. See
`help(optgraph.torch)` for those.
"""
_OFF_BY_DEFAULT = ("in_backward", "norms", "skip_spikes")


class _RuleClass(type):
    """The type of a rule's class. No module holds such a class, so a pickle holds its rule."""


class RuleOptimizer(DropIn, metaclass=_RuleClass):
    """The base of the classes that `optimizer_class` makes."""

    if TYPE_CHECKING:
        # Only the rule knows the arguments.
        def __init__(self, params: ParamsT, *arguments: object, **options: object) -> None: ...


def optimizer_class(rule: Definition) -> type[RuleOptimizer]:
    """Make a class like `optgraph.torch.AdamW` of a rule.

    Args:
        rule: A function that is decorated with `@optgraph.custom.rule`.

    Returns:
        The class, which is the same for each call with this rule. Its arguments are `params`, the
        rule's hyperparameters and switches in their order, and by name those that every class has.
    """
    if not isinstance(rule, Definition):
        raise OptgraphError(
            f"optimizer_class takes a function that is decorated with @optgraph.custom.rule, and "
            f"got {brief(rule)}"
        )
    return _class_of(algorithm_for(rule))


# Pickles then name the public module, which stays where it is.
optimizer_class.__module__ = "optgraph.torch"


@functools.cache
def _class_of(algorithm: Algorithm) -> type[RuleOptimizer]:
    signature = _constructor_signature(algorithm)

    def __init__(self: RuleOptimizer, /, *arguments: object, **options: object) -> None:
        try:
            bound = signature.bind(self, *arguments, **options)
        except TypeError as error:
            raise TypeError(f"{algorithm.name}() {error}") from None
        bound.apply_defaults()
        self._set_up(bound.arguments)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__init__": __init__,
        "__module__": "optgraph.torch",
        "__doc__": _DOCSTRING.format(algorithm.name),
        "_ALGORITHM": algorithm,
    }
    return cast(type[RuleOptimizer], _RuleClass(algorithm.name, (RuleOptimizer,), members))


def _constructor_signature(algorithm: Algorithm) -> Signature:
    keys = sorted([*optimizer_arguments(algorithm), "precision"], key=SECTIONS.__contains__)
    common = {key: False if key in _OFF_BY_DEFAULT else None for key in keys}
    either = Parameter.POSITIONAL_OR_KEYWORD
    arguments = [Parameter("self", either), Parameter("params", either)]
    arguments += [Parameter(key, either, default=x) for key, x in algorithm.arguments.items()]
    arguments += [Parameter(key, Parameter.KEYWORD_ONLY, default=x) for key, x in common.items()]
    return Signature(arguments)


def _reduce_class(cls: _RuleClass) -> str | tuple[Callable[..., Any], tuple[Definition]]:
    """How a rule's class is pickled. A user's subclass of it goes by its name, as usual."""
    algorithm = vars(cls).get("_ALGORITHM")
    return (optimizer_class, (algorithm.definition,)) if algorithm else cls.__qualname__


copyreg.pickle(_RuleClass, _reduce_class)
