"""A class with torch's arguments for each algorithm, such as `optgraph.torch.AdamW`."""

import functools
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from optgraph.base import dtypes
from optgraph.base.errors import warn
from optgraph.manifest.precision import idle_master
from optgraph.optimizers import OPTIMIZERS
from optgraph.torch.aliases import Algorithm
from optgraph.torch.groups import hyperparameters, kinds
from optgraph.torch.groups.description import merged_precision
from optgraph.torch.groups.from_arguments import ArgumentsRecipe, overall_settings
from optgraph.torch.groups.recipe import Recipe
from optgraph.torch.optimizer import FusedOptimizer

_DOCSTRING = """{} as one fused step, with the arguments of `{}`.

`foreach` and `fused` are ignored. A parameter group may have a `kind` of its own, such as "sgd".

Args:
    max_grad_norm: Clip to this global norm, without writing to the gradients.
    ema_decay: Keep an average of the weights, as `.ema`.
    skip_nonfinite: Skip a step whose gradients are not finite. By default only with a clip.
        With "tensor", skip just the tensors whose gradients are not.
    in_backward: Step each tensor during backward and free its gradient. `step` ends that step.
    norm_group: A process group whose ranks hold other parts of the model, as a pipeline's stages
        do. The norm and the skip span them all.
    precision: As in a manifest, such as `{{"moments": "8bit"}}`. A group may have its own.
"""


class DropIn(FusedOptimizer):
    """What the classes that `class_of` makes have in common."""

    _ALGORITHM: ClassVar[Algorithm]

    def __init__(self, params: ParamsT, arguments: dict[str, Any]) -> None:
        """`arguments` has all the other arguments of the class's constructor, by their names."""
        algorithm = self._ALGORITHM
        defaults = algorithm.torch_defaults | arguments
        own = {key: defaults.pop(key) for key in kinds.OPTIMIZER_ARGUMENTS}
        # Only if it is given, so that the groups have just the keys that torch's have.
        if (precision := defaults.pop("precision")) is not None:
            defaults["precision"] = merged_precision(precision)
        kinds.refuse_conflicts(algorithm, defaults)
        settings = overall_settings(
            algorithm, own["max_grad_norm"], own["ema_decay"], own["skip_nonfinite"]
        )
        hyperparameters.make_plain(defaults, algorithm)
        algorithm.settle_group(defaults)
        recipe = ArgumentsRecipe(algorithm, settings)
        super().__init__(params, defaults, recipe, own["in_backward"], own["norm_group"])

        precisions = [merged_precision(group.get("precision")) for group in self.param_groups]
        if problem := idle_master(precisions, set(map(dtypes.name_of, self._core.parameters()))):
            warn(problem)

    def _unpickled_recipe(self, settings: dict[str, Any]) -> Recipe:
        return ArgumentsRecipe.unpickled(self._ALGORITHM, settings)


@functools.cache
def class_of(algorithm: Algorithm) -> type[DropIn]:
    """An algorithm's class. AdamW's is a subclass of Adam's, as its algorithm is of Adam's."""
    signature = kinds.constructor_signature(algorithm)

    def __init__(self: DropIn, *arguments: object, **options: object) -> None:
        bound = signature.bind(self, *arguments, **options)
        bound.apply_defaults()
        named = {key: value for key, value in bound.arguments.items() if key != "self"}
        DropIn.__init__(self, named.pop("params"), named)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__init__": __init__,
        "__module__": "optgraph.torch",
        "__doc__": _DOCSTRING.format(algorithm.torch_name, algorithm.oracle or algorithm.kind),
        "_ALGORITHM": algorithm,
    }
    if algorithm.kind == "adagrad":
        members["share_memory"] = _share_memory
    parent = next((x for x in OPTIMIZERS.values() if type(x) is type(algorithm).__base__), None)
    return type(algorithm.torch_name, (class_of(parent) if parent else DropIn,), members)


def class_named(name: str) -> type[DropIn]:
    """The class of this name. It raises `AttributeError`, as a module's `__getattr__` must."""
    for algorithm in OPTIMIZERS.values():
        if algorithm.torch_name == name:
            return class_of(algorithm)
    raise AttributeError(f"module 'optgraph.torch' has no attribute {name!r}")


def _share_memory(self: DropIn) -> None:
    """Move the sums to shared memory, for processes that train one model together."""
    for state in self.state.values():
        if "sum" in state:
            state["sum"].share_memory_()
