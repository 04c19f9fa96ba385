"""The base of the classes that take torch's arguments, such as `optgraph.torch.AdamW`."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

from optgraph.base import dtypes
from optgraph.base.errors import warn
from optgraph.manifest.precision import idle_master
from optgraph.torch.algorithm import BUILT_IN, Algorithm
from optgraph.torch.groups import hyperparameters, kinds
from optgraph.torch.groups.description import merged_precision
from optgraph.torch.groups.from_arguments import ArgumentsRecipe
from optgraph.torch.groups.recipe import Recipe
from optgraph.torch.optimizer import FusedOptimizer

# The arguments that every class has, and that are no settings of its rule.
COMMON_ARGUMENTS = ("self", "params", *kinds.OPTIMIZER_ARGUMENTS, "precision")


class DropIn(FusedOptimizer):
    """An optimizer whose groups hold all of their own settings.

    A subclass sets `_ALGORITHM`, and has a constructor that gives its arguments to `_set_up`.
    """

    _ALGORITHM: ClassVar[Algorithm]

    def __init_subclass__(cls, **options: object) -> None:
        """Register a class of `optgraph.torch.classes`, so that a group can name its kind."""
        if cls.__module__.startswith("optgraph.torch.classes."):
            # Pickles then name the public module, which stays where it is.
            cls.__module__ = "optgraph.torch"
            arguments = inspect.signature(cls.__init__).parameters.values()
            own = {x.name: x.default for x in arguments if x.name not in COMMON_ARGUMENTS}
            cls._ALGORITHM.arguments = own
            BUILT_IN[cls._ALGORITHM.kind] = cls._ALGORITHM
        super().__init_subclass__(**options)

    def _set_up(self, arguments: Mapping[str, Any]) -> None:
        """Make the optimizer from all the arguments of its constructor, by their names."""
        algorithm = self._ALGORITHM
        defaults = algorithm.fixed | {key: arguments[key] for key in algorithm.arguments}
        # Only if it is given, so that the groups have just the keys that torch's have.
        if arguments["precision"] is not None:
            defaults["precision"] = merged_precision(arguments["precision"])
        kinds.refuse_conflicts(algorithm, defaults)
        recipe = ArgumentsRecipe.of_arguments(algorithm, arguments)
        hyperparameters.make_plain(defaults, algorithm)
        algorithm.settle_group(defaults)
        super().__init__(
            arguments["params"], defaults, recipe, arguments["in_backward"], arguments["norm_group"]
        )

        precisions = [merged_precision(group.get("precision")) for group in self.param_groups]
        if problem := idle_master(precisions, set(map(dtypes.name_of, self._core.parameters()))):
            warn(problem)

    def _unpickled_recipe(self, settings: dict[str, Any]) -> Recipe:
        return ArgumentsRecipe.unpickled(self._ALGORITHM, settings)
