"""Keeps backward from reading a weight that has stepped.

Autograd calls a weight's hook after the last use that it can see. It does not see all of them:

    (a @ w.data).tanh() @ w

Here the gradient of `a` is computed from `w` after the gradient of `w` is complete. Such a use has
usually saved an alias of the weight, so a weight with an alias waits for `step()`. A checkpoint
saves nothing and runs its forward again. That shows only when it happens, so it is an error.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch import private
from optgraph.torch.memory.tensors import PLAIN_CLASSES

_STALE = (
    "backward uses a weight that has stepped already, in a way that in_backward could not foresee. "
    "If a checkpoint uses it detached or under no_grad, detach it outside and pass that in. A "
    "checkpoint of a shared weight needs use_reentrant=False, and an autograd.Function must keep "
    "a detached weight. Or turn in_backward off"
)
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
# Weights, each with the class that it had before.
_Guarded: TypeAlias = list[tuple[torch.Tensor, type[torch.Tensor]]]


class SteppedWeights:
    """The weights that have stepped in this backward. To read their values is an error."""

    def __init__(self) -> None:
        self._guarded: _Guarded = []

    def add(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            self._guarded.append((weight, type(weight)))
            private.check_each_use(weight, _refuse_reading_values)

    def for_collector(self) -> tuple[_Guarded, dict[type, type]]:
        """What C needs to `add` plain weights: the list, and each class's guarding one."""
        guarding = (private.checking_subclass(x, _refuse_reading_values) for x in PLAIN_CLASSES)
        return self._guarded, dict(zip(PLAIN_CLASSES, guarding, strict=True))

    def release(self) -> None:
        """Makes all of them readable again."""
        while self._guarded:
            private.stop_checking(*self._guarded.pop())


def _refuse_reading_values(function: Callable[..., object]) -> None:
    # A parameter's hook may look at the step's progress.
    if _reads_values(function) and not private.is_accumulating_gradient():
        raise OptgraphError(_STALE)


def _reads_values(function: Callable[..., object]) -> bool:
    """Whether a function of torch needs a tensor's elements, and not only its metadata."""
    if function.__name__ in ("__get__", "__set__"):
        tensor_property = getattr(function, "__self__", None)
        return getattr(tensor_property, "__name__", "") in _PROPERTIES_WITH_VALUES
    return function.__name__ not in _METHODS_WITHOUT_VALUES
