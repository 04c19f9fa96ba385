"""Finds the matrices of a model's hidden layers, by the types of its modules and how they nest.

Most models are a stack of *blocks*, with layers for the input before it and heads after it:

    embedding, stem      AdamW
    ModuleList(blocks)   their layers are hidden, and their norms and tables are not
    pooler, head         AdamW

In a model without such a stack, as in a plain MLP, every layer is hidden but the heads at its end.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from optgraph.api.torch_models import require_module
from optgraph.base.errors import warn
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.memory.tensors import refuse_lazy

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LAYERS = (
    *(nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# The attributes under which PEFT keeps a module that it adapts, or that it trains a copy of.
_WRAPPED_BY_PEFT = ("base_layer", "original_module")


class _Layer(NamedTuple):
    module: nn.Module
    weights: list[nn.Parameter]
    is_in_block: bool
    # 1 if each weight is a stack of matrices, as that of a mixture of experts is.
    batch_axes: int = 0


def matrix_groups(model: nn.Module, *, lr: float, **settings: object) -> list[ParamGroup]:
    """Splits a model into parameter groups for a matrix rule, such as `Muon` or `SOAP`.

    The hidden layers' matrices take the optimizer's own rule and settings. Embeddings, heads and
    vectors take AdamW, and the vectors have no weight decay.

    Args:
        model: Any module.
        lr: AdamW's learning rate.
        **settings: AdamW's other settings, such as `betas` and `weight_decay`.

    Returns:
        Groups with named parameters, for the optimizer's first argument. None is empty.
    """
    require_module(model)
    hidden = hidden_matrices(model)
    adamw = {"kind": "adamw", "lr": lr, **settings}
    matrices: ParamGroup = {"params": []}
    stacks: ParamGroup = {"params": [], "batch_axes": 1}
    tables: ParamGroup = {"params": [], **adamw}
    vectors: ParamGroup = {"params": [], **adamw, "weight_decay": 0.0}
    for name, parameter in model.named_parameters():
        if id(parameter) in hidden:
            group = stacks if hidden[id(parameter)] else matrices
        else:
            group = vectors if parameter.ndim < 2 else tables
        group["params"].append((name, parameter))
    return [group for group in (matrices, stacks, tables, vectors) if group["params"]]


# Its help then names the public module.
matrix_groups.__module__ = "optgraph.torch"


def hidden_matrices(model: nn.Module) -> dict[int, int]:
    """Returns the `batch_axes` of each hidden matrix, by its `id`. Warns if none is trained."""
    for name, parameter in model.named_parameters():
        refuse_lazy(name, parameter)
    layers = list(_layers_of(model, is_in_block=False))
    inner = [layer for layer in layers if layer.is_in_block]
    # A few blocks beside many other layers are not the model's body. They may be its heads.
    if 2 * len(inner) >= len(layers):
        hidden, others = inner, [layer for layer in layers if not layer.is_in_block]
    else:
        first_head = _first_head(layers)
        hidden, others = layers[:first_head], layers[first_head:]

    # A weight that is tied to an embedding or a head counts as one.
    excluded = {id(weight) for layer in others for weight in layer.weights}
    for module in model.modules():
        if isinstance(module, _EMBEDDINGS):
            excluded.update(map(id, module.parameters()))
    found = {
        id(weight): layer.batch_axes
        for layer in hidden
        for weight in layer.weights
        if _is_matrix(weight) and id(weight) not in excluded
    }
    if not any(id(p) in found for p in model.parameters() if p.requires_grad):
        warn("no hidden layer of the model is trained, so AdamW takes all of its parameters")
    return found


def _layers_of(module: nn.Module, is_in_block: bool) -> Iterator[_Layer]:
    """Yields the layers in the order of their registration, which is usually that of their use."""
    original = _without_adapters(module)
    if isinstance(original, _EMBEDDINGS):
        return
    if isinstance(module, _LAYERS):
        yield _Layer(module, list(module.parameters()), is_in_block)
        return
    parts = _parts_of(module)
    if is_in_block and not parts:
        yield from _layer_of_other_type(module)
    blocks = _block_types(module, parts)
    if original is not module:
        parts = _versions_in(parts)
    layers = [
        layer
        for part in parts
        for layer in _layers_of(part, is_in_block or type(_without_adapters(part)) in blocks)
    ]
    if isinstance(original, _LAYERS):
        # A layer and its adapters are one layer, so that a head's adapters are a head too.
        weights = [weight for layer in layers if not layer.batch_axes for weight in layer.weights]
        yield _Layer(original, weights, is_in_block)
    else:
        yield from layers


def _without_adapters(module: nn.Module) -> nn.Module:
    """Returns the module that PEFT has wrapped in this one, or else the module itself."""
    for name, child in module.named_children():
        if name in _WRAPPED_BY_PEFT:
            return _without_adapters(child)
    return module


def _versions_in(parts: list[nn.Module]) -> list[nn.Module]:
    """Opens the dicts in which PEFT keeps a module for each adapter. Those are no blocks."""
    versions = []
    for part in parts:
        versions += _parts_of(part) if isinstance(part, nn.ModuleDict) else [part]
    return versions


def _layer_of_other_type(module: nn.Module) -> Iterator[_Layer]:
    """Yields the module if it looks like a layer, as GPT-2's `Conv1D` and stacked experts do."""
    if "Norm" in type(module).__name__:
        return
    weight = getattr(module, "weight", None)
    if stacks := [p for p in module.parameters() if p.ndim == 3 and min(p.shape) > 1]:
        yield _Layer(module, stacks, is_in_block=True, batch_axes=1)
    elif isinstance(weight, nn.Parameter) and _is_matrix(weight):
        yield _Layer(module, [weight], is_in_block=True)


def _parts_of(module: nn.Module) -> list[nn.Module]:
    """Returns the children that have parameters."""
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _block_types(container: nn.Module, parts: list[nn.Module]) -> set[type]:
    """Returns the types of those of a container's parts that are blocks of several modules."""
    originals = map(_without_adapters, parts)
    counts = collections.Counter(
        type(part) for part in originals if _parts_of(part) and not isinstance(part, _LAYERS)
    )
    if isinstance(container, nn.ModuleList):
        return set(counts)
    if isinstance(container, nn.Sequential | nn.ModuleDict):
        # These two also hold unlike stages of a model, such as its body and its head.
        return {kind for kind, count in counts.items() if count > 1} - {nn.Sequential}
    return set()


def _first_head(layers: list[_Layer]) -> int:
    """Returns where the heads begin: the last layer, and those that read the same features."""
    place, last = len(layers) - 1, layers[-1].module
    while place > 0 and isinstance(last, nn.Linear):
        before = layers[place - 1].module
        if not isinstance(before, nn.Linear) or before.in_features != last.in_features:
            break
        if before.out_features == last.in_features:
            break  # It can feed the last layer.
        place -= 1
    return place


def _is_matrix(weight: torch.Tensor) -> bool:
    """A single row is no matrix, and neither are the filters of a depthwise convolution."""
    return weight.ndim >= 2 and min(weight.shape[:2]) > 1
