"""Hooks that hand an optimizer each gradient during backward, as soon as it is whole."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch.backward import ddp as _ddp
from optgraph.torch.memory.tensors import has_values

# By a parameter's `id`, the hook that takes its gradient. An optimizer that has been replaced may
# wait long for the garbage collector, so the newer one removes the older one's.
_takers: dict[int, Any] = {}


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_in_parameters_hook() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def after_queued_callbacks(function: Callable[[], None]) -> None:
    """Runs it at the very end of this backward, after DDP has written the gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(torch.compiler.disable(function))


class Receiver(Protocol):
    def receive(self, parameter: Any, gradient: Any) -> None: ...

    def refuse_another_backward(self, parameter: Any) -> None: ...


class Hooks:
    """They do not keep the receiver alive, and go when this object does."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = weakref.ref(receiver)
        # By `id` and by the tensor behind it, which `swap_tensors` replaces.
        self._handles: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._replicas = _ddp.Replicas(functools.partial(_reduced, weakref.ref(self)))
        self.is_accumulating = False
        weakref.finalize(self, _remove, self._handles)

    def follow(self, parameters: Sequence[Any]) -> None:
        """One that lacks a hook keeps its gradient until `step`, which is never wrong."""
        wanted = {(id(p), p._cdata): p for p in parameters if p.requires_grad}
        if wanted.keys() == self._handles.keys():
            return
        _remove({key: self._handles.pop(key) for key in self._handles.keys() - wanted.keys()})
        hook = functools.partial(_accumulated, weakref.ref(self))
        for key, p in wanted.items():
            if key not in self._handles and p.is_leaf and has_values(p):
                if id(p) in _takers:
                    _takers[id(p)].remove()
                _takers[id(p)] = p.register_post_accumulate_grad_hook(hook)
                self._handles[key] = p, _takers[id(p)]
                # After a swap, only this assignment gives the new tensor the hooks.
                p._post_accumulate_grad_hooks = p._post_accumulate_grad_hooks

    def accumulated(self, parameter: Any) -> None:
        if (receiver := self._receiver()) is None or parameter.grad is None:
            return
        receiver.refuse_another_backward(parameter)
        is_replicated = self._replicas.will_reduce(parameter)
        if self.is_accumulating:
            return
        if torch.is_grad_enabled() and parameter.grad.requires_grad:
            raise OptgraphError(
                "a backward with create_graph=True needs the weights as they are, so it cannot "
                "step them; run it inside optimizer.accumulating()"
            )
        if not is_replicated:
            receiver.receive(parameter, parameter.grad)

    def reduced(self, parameter: Any, gradient: Any) -> None:
        if not self.is_accumulating and (receiver := self._receiver()):
            receiver.receive(parameter, gradient)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _accumulated(hooks: weakref.ref[Hooks], parameter: Any) -> None:
    if alive := hooks():
        alive.accumulated(parameter)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reduced(hooks: weakref.ref[Hooks], parameter: Any, gradient: Any) -> None:
    if alive := hooks():
        alive.reduced(parameter, gradient)


def _remove(handles: dict[tuple[int, int], tuple[Any, Any]]) -> None:
    for parameter, handle in handles.values():
        handle.remove()
        if _takers.get(id(parameter)) is handle:
            del _takers[id(parameter)]


class BackwardPass:
    """Tells how one backward ends. Those that reentrant checkpoints run inside it count as it."""

    def __init__(self, on_end: Callable[[bool], None]) -> None:
        """The method `on_end` is told whether it came to its end without an error."""
        self._on_end: weakref.WeakMethod[Any] | None = weakref.WeakMethod(on_end)
        self._tasks = {-1}  # outside any backward, where a pipeline may call FSDP2's hooks

    def watch(self) -> None:
        """Call from within it."""
        if self._on_end and (task := torch._C._current_graph_task_id()) not in self._tasks:
            self._tasks.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(_LastCall(self))

    def end(self, is_whole: bool) -> None:
        on_end = self._on_end() if self._on_end else None
        self.forget()
        if on_end:
            on_end(is_whole)

    def forget(self) -> None:
        self._on_end = None


class _LastCall:
    """The engine calls it at the end of a backward, and just drops it after an error."""

    def __init__(self, backward: BackwardPass) -> None:
        self._backward, self._was_called = backward, False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self) -> None:
        self._was_called, backward = True, self._backward
        if (checkpoint := torch._C._current_autograd_node()) is None:
            backward.end(is_whole=True)
        else:
            checkpoint.register_hook(lambda *_: backward.watch())

    def __del__(self) -> None:
        if not self._was_called:
            self._backward.end(is_whole=False)
