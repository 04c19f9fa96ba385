"""Keeps backward from reading a weight that has stepped.

Autograd calls a weight's hook after the last use that it can see. It does not see all of them:

    (a @ w.data).tanh() @ w

Here the gradient of `a` is computed from `w` after the gradient of `w` is whole. Such a use has
usually saved an alias of the weight, so a weight with an alias waits for `step()`. A checkpoint
saves nothing and runs its forward again. That shows only when it happens, so it is an error.
"""

import functools
from collections.abc import Callable, Iterable

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch.backward.hooks import is_in_parameters_hook

_STALE = (
    "backward uses a weight that has stepped already, in a way that in_backward could not foresee. "
    "If a checkpoint uses it detached or under no_grad, detach it outside and pass that in. A "
    "checkpoint of a shared weight needs use_reentrant=False, and an autograd.Function must keep "
    "a detached weight. Or turn in_backward off"
)
# The weight itself, and the storage object through which they are counted.
_OWN_REFERENCES = 2
_METHODS_WITHOUT_VALUES = frozenset(
    {
        "__hash__",
        "__len__",
        "data_ptr",
        "dim",
        "element_size",
        "get_device",
        "is_complex",
        "is_contiguous",
        "is_floating_point",
        "numel",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        "size",
        "stride",
    }
)
_PROPERTIES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


def has_alias(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > _OWN_REFERENCES)


class SteppedWeights:
    """Until `release`, each is of a subclass of its own class that refuses to give its values."""

    def __init__(self) -> None:
        self._classes: list[tuple[torch.Tensor, type]] = []

    def add(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            own: type = type(weight)
            self._classes.append((weight, own))
            weight.__class__ = _unreadable(own)

    def release(self) -> None:
        while self._classes:
            weight, own = self._classes.pop()
            weight.__class__ = own


@functools.cache
def _unreadable(own: type) -> type:
    return type(own.__name__, (own,), {"__torch_function__": classmethod(_only_metadata)})


def _only_metadata(
    cls: type,
    function: Callable[..., object],
    types: tuple[type, ...],
    arguments: tuple[object, ...] = (),
    options: dict[str, object] | None = None,
) -> object:
    # A parameter's hook may look at the step's progress.
    if _uses_values(function) and not is_in_parameters_hook():
        raise OptgraphError(_STALE)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **(options or {}))


def _uses_values(function: Callable[..., object]) -> bool:
    if function.__name__ in ("__get__", "__set__"):
        descriptor = getattr(function, "__self__", None)
        return getattr(descriptor, "__name__", "") in _PROPERTIES_WITH_VALUES
    return function.__name__ not in _METHODS_WITHOUT_VALUES
