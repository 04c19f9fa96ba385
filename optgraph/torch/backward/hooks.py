"""Hooks that hand an optimizer each gradient during backward, as soon as it is complete."""

import functools
import weakref
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch
from torch.utils.hooks import RemovableHandle

from optgraph.base.errors import OptgraphError
from optgraph.native import runtime
from optgraph.runtime.arrays.locator import torch_access
from optgraph.torch import private
from optgraph.torch.backward.ddp import DdpGradients, has_process_group
from optgraph.torch.memory.tensors import has_values

# A parameter's `id`, and that of the tensor behind it, which `swap_tensors` replaces.
_Key: TypeAlias = tuple[int, int]
_Handles: TypeAlias = dict[_Key, tuple[torch.Tensor, RemovableHandle]]

# The names of the attributes that the collector uses: a tensor's, and a lock's.
_OF_TENSOR = "grad", "requires_grad", "is_sparse", "is_cpu", "numel", "untyped_storage", "__class__"
_OF_LOCK = "acquire", "release"

# By a parameter's `id`, the one hook that takes its gradient. An optimizer that has been replaced
# may wait long for the garbage collector, so the newer one removes the older one's hooks.
_active_hooks: dict[int, RemovableHandle] = {}


class Receiver(Protocol):
    """What the hooks give the gradients to."""

    def receive(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Takes a gradient that is complete, and reduced over the ranks."""

    def arm_collector(self) -> None:
        """Lets the collector take the further gradients of the backward that is running."""

    def step_bucket(self) -> None:
        """Steps the tensors whose gradients have filled the bucket."""

    def refuse_another_backward(self, parameter: torch.Tensor) -> None:
        """Raises an error if it is too late in this step for the parameter to get a gradient."""


class GradientHooks:
    """One optimizer's hooks. They do not keep the receiver alive, and go when this object does."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = weakref.ref(receiver)
        self._handles: _Handles = {}
        self._ddp = DdpGradients(functools.partial(_on_reduced, weakref.ref(self)))
        #: The hook of every parameter. While it is armed, it takes ordinary gradients itself.
        self.collector = runtime.Collector(
            torch_access(),
            _OF_TENSOR + _OF_LOCK,
            private.FOR_NATIVE_HOOK,
            functools.partial(_on_accumulated, weakref.ref(self)),
            functools.partial(_on_full, self._receiver),
        )
        #: While this is true, gradients stay in `.grad` to be added to.
        self.is_accumulating = False
        weakref.finalize(self, _remove_hooks, self._handles)

    def follow(self, parameters: Sequence[torch.Tensor]) -> None:
        """Hooks those of the parameters that require a gradient, and unhooks all others.

        A parameter that lacks a hook keeps its gradient until `step()`, which is never wrong.
        """
        wanted = {(id(p), private.implementation_id(p)): p for p in parameters if p.requires_grad}
        if wanted.keys() == self._handles.keys():
            return
        unwanted = self._handles.keys() - wanted.keys()
        _remove_hooks({key: self._handles.pop(key) for key in unwanted})
        new = {
            key: parameter
            for key, parameter in wanted.items()
            if key not in self._handles and parameter.is_leaf and has_values(parameter)
        }
        for key, parameter in new.items():
            self._handles[key] = parameter, self._add_hook(parameter)
        if new:
            self._ddp.watch_for_wrapper(next(iter(new.values())))

    def on_accumulated(self, parameter: torch.Tensor) -> None:
        """Hands over the gradient that autograd has put in `.grad`, unless DDP must reduce it."""
        receiver = self._receiver()
        if receiver is None or parameter.grad is None:
            return
        receiver.refuse_another_backward(parameter)
        awaits_ddp = self._ddp.will_reduce(parameter)
        if self.is_accumulating:
            return
        if torch.is_grad_enabled() and parameter.grad.requires_grad:
            raise OptgraphError(
                "a backward with create_graph=True needs the weights as they are, so it cannot "
                "step them; run it inside optimizer.accumulating()"
            )
        if not awaits_ddp:
            receiver.receive(parameter, parameter.grad)
            if not has_process_group():  # Otherwise each gradient may have to wait for DDP.
                receiver.arm_collector()

    def on_reduced(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Hands over a gradient that DDP has reduced."""
        receiver = self._receiver()
        if receiver is not None and not self.is_accumulating:
            receiver.receive(parameter, gradient)

    def _add_hook(self, parameter: torch.Tensor) -> RemovableHandle:
        if id(parameter) in _active_hooks:
            _active_hooks[id(parameter)].remove()
        _active_hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self.collector)
        private.reattach_gradient_hooks(parameter)
        return _active_hooks[id(parameter)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_accumulated(reference: weakref.ref[GradientHooks], parameter: torch.Tensor) -> None:
    if hooks := reference():
        hooks.on_accumulated(parameter)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_reduced(
    reference: weakref.ref[GradientHooks], parameter: torch.Tensor, gradient: torch.Tensor
) -> None:
    if hooks := reference():
        hooks.on_reduced(parameter, gradient)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_full(reference: weakref.ref[Receiver]) -> None:
    if receiver := reference():
        receiver.step_bucket()


def _remove_hooks(handles: _Handles) -> None:
    for parameter, handle in handles.values():
        handle.remove()
        if _active_hooks.get(id(parameter)) is handle:
            del _active_hooks[id(parameter)]
