"""`optimizer_class`, which gives a user's rule a class like `optgraph.torch.AdamW`."""

import functools
from inspect import Parameter, Signature

from optgraph.language.definition import Definition
from optgraph.torch.algorithm import algorithm_for
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.kinds import OPTIMIZER_ARGUMENTS


@functools.cache
def optimizer_class(definition: Definition) -> type[DropIn]:
    """A class whose arguments are a rule's settings, and then those that every class has."""
    algorithm = algorithm_for(definition)
    ours = dict.fromkeys([*OPTIMIZER_ARGUMENTS, "precision"]) | {"in_backward": False}
    either = Parameter.POSITIONAL_OR_KEYWORD
    signature = Signature(
        [
            *(Parameter(key, either) for key in ("self", "params")),
            *(Parameter(key, either, default=x) for key, x in algorithm.arguments.items()),
            *(Parameter(key, Parameter.KEYWORD_ONLY, default=x) for key, x in ours.items()),
        ]
    )

    def __init__(self: DropIn, *arguments: object, **options: object) -> None:
        bound = signature.bind(self, *arguments, **options)
        bound.apply_defaults()
        self._set_up(bound.arguments)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return type(algorithm.name, (DropIn,), {"__init__": __init__, "_ALGORITHM": algorithm})
