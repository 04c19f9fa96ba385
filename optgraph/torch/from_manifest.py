"""`optgraph.torch.Optimizer`, which takes its settings from a manifest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from optgraph.api.torch_models import require_module
from optgraph.base.errors import OptgraphError
from optgraph.manifest.resolve import ManifestSource, read_document
from optgraph.torch.groups.description import merged_precision
from optgraph.torch.groups.from_manifest import ManifestRecipe, resolve_for_model
from optgraph.torch.groups.recipe import Recipe
from optgraph.torch.optimizer import FusedOptimizer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Optimizer(FusedOptimizer):
    """An optimizer with all that a manifest can say. It has a group for each of the manifest's.

    It takes one of torch's schedulers only if the manifest has no schedule.

    Args:
        model: The module to train.
        manifest: A path or a dict. It may leave the tensors to the model.
        precision: Its keys override those of the manifest's `precision`.
        in_backward: Step each tensor during backward and free its gradient. `step` ends that step.
        norm_group: A process group whose ranks hold other parts of the model, as a pipeline's
            stages do. The norm and the skip span them all.
    """

    # Pickles then name the public module, which stays where it is.
    __module__ = "optgraph.torch"

    def __init__(
        self,
        model: torch.nn.Module,
        manifest: ManifestSource,
        *,
        precision: Mapping[str, object] | None = None,
        in_backward: bool = False,
        norm_group: "ProcessGroup | None" = None,
    ) -> None:
        require_module(model)
        # The file is read once, though a cast of the model resolves it again.
        document = read_document(manifest)
        if precision is not None and isinstance(document.content, dict):
            merged = merged_precision(document.content.get("precision"), precision)
            document = replace(document, content=document.content | {"precision": merged})
        spec = resolve_for_model(model, document, first_names={})
        if not spec.optimizer:
            raise OptgraphError("the manifest has no `optimizer`")
        recipe = ManifestRecipe(model, document, spec)
        groups = recipe.first_groups()
        defaults = {key: x for key, x in groups[-1].items() if key not in ("params", "name")}
        super().__init__(groups, defaults, recipe, in_backward, norm_group, model)

    def _unpickled_recipe(self, settings: dict[str, Any]) -> Recipe:
        return ManifestRecipe.unpickled(settings)
