"""The part of a step that is taken during backward."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.signals import uninterrupted
from optgraph.format.spec import Spec
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.open_step import OpenStep, refuse_needing_all_gradients
from optgraph.torch.aliases import States
from optgraph.torch.backward.hooks import (
    BackwardPass,
    Hooks,
    after_queued_callbacks,
    is_in_backward,
)
from optgraph.torch.backward.stale_reads import SteppedWeights, has_alias
from optgraph.torch.backward.streams import GradientStreams
from optgraph.torch.backward.used_gradients import placeholder_for
from optgraph.torch.distributed.fsdp import ids_of_shards
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.stepping.binding import Binding

# In elements. Below this the work of a call would be short beside its overhead.
_BUCKET = 1 << 19
# A larger model's bucket is this share of it, so long as that may still be in the cache.
_SHARE, _LARGEST_BUCKET = 1 / 32, 1 << 22
_WAYS_OUT = "call step() to finish with the gradients so far, or load the model and optimizer again"
SCALED = (
    "GradScaler needs all gradients first, so it cannot go with in_backward, and this backward "
    "has used the scaled ones; use bfloat16, which needs no scaler, with skip_nonfinite='tensor'"
)
ZEROED_LATE = (
    "zero_grad() came between backward and step(), and with in_backward that backward has stepped "
    "already; call step() to finish it, and run a backward that should not step inside "
    "optimizer.accumulating()"
)
_SECOND_BACKWARD = (
    "a second backward came before step(), and with in_backward the first has stepped "
    "already; run all that should not step inside optimizer.accumulating(), and if "
    "another optimizer has replaced this one, set this one's in_backward to False"
)
CHANGED_LATE = (
    "a setting changed between backward and step(), and with in_backward that backward has used "
    "the old value; set it back to finish this step, and change settings before backward"
)


def refuse_in_backward(spec: Spec) -> None:
    refuse_needing_all_gradients(spec)
    if spec.reads_loss:
        raise OptgraphError(
            "the rule reads the loss, which backward is not given, so it cannot go with in_backward"
        )


class EarlyStep:
    """Between steps it holds nothing but its hooks and placeholders."""

    def __init__(
        self,
        lock: AbstractContextManager[Any],
        begin: Callable[[], tuple[Binding, list[Any]] | None],
    ) -> None:
        """`begin` readies a step, and gives its binding and that one's tensors."""
        self._lock, self._begin, self.hooks = lock, begin, Hooks(self)
        self.open: _Open | None = None
        # For each binding, by their parameters' numbers. To make them anew would slow each step.
        self._placeholders = weakref.WeakKeyDictionary[Binding, dict[int, torch.Tensor]]()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        before, self.hooks.is_accumulating = self.hooks.is_accumulating, True
        try:
            yield
        finally:
            self.hooks.is_accumulating = before

    def receive(self, parameter: Any, gradient: Any) -> None:
        with self._lock:
            if self.open is None:
                if (bound := self._begin()) is None:
                    return
                self.open = _Open(
                    *bound,
                    BackwardPass(self._end_backward),
                    self._placeholders.setdefault(bound[0], {}),
                    functools.partial(_explain_addition, weakref.ref(self)),
                )
            self.open.backward.watch()
            self.open.take(parameter, gradient)

    def refuse_another_backward(self, parameter: Any) -> None:
        if self.open:
            self.open.refuse_addition(parameter)

    def refuse(self, action: str) -> None:
        if self.open:
            raise OptgraphError(
                f"cannot {action} between backward and step(), since {self.open.describe()}; "
                + _WAYS_OUT
            )

    def last_tensors(
        self, members: list[Any], states: States, shared: dict[str, Any]
    ) -> tuple[Binding, list[Any]]:
        """The open step's binding, and its tensors as they are now."""
        assert self.open
        self.open.give_back()
        if not (tensors := self.open.binding.follow(members, states, shared)):
            raise OptgraphError(
                "a parameter was unfrozen, cast or replaced, or its state was, between backward "
                "and step(); undo that and call step(), or load the model and optimizer again"
            )
        return self.open.binding, tensors

    def finish(self, tensors: list[Any], stats: Any, loss: Any) -> StepReport:
        step = self.open
        assert step
        step.refuse_replaced_gradients()
        try:
            step.remove_placeholders()
            grads = step.binding.gradients(tensors)
            step.streams.prepare_to_read(zip(tensors, grads.values(), strict=False))
            with uninterrupted():
                report = step.binding.step(tensors, grads, 1.0, stats, loss, step.inner)
                step.backward.forget()
                self.open = None
        finally:
            if self.open:
                step.put_placeholders()
        return report

    def close(self) -> None:
        if self.open:
            self.open.backward.forget()
            self.open.stepped_weights.release()
            self.open.remove_placeholders()
        self.open = None

    def _end_backward(self, is_whole: bool) -> None:
        with self._lock:
            step = self.open
            assert step
            try:
                step.stepped_weights.release()
                if is_whole:
                    step.flush()
                    if step.is_replicated:
                        after_queued_callbacks(step.put_placeholders)
                    step.has_ended = True
            finally:
                if not step.has_ended:
                    self._fail(step)

    def _fail(self, step: "_Open") -> None:
        step.give_back()
        step.put_placeholders()
        step.has_failed = True
        if step.inner.stepped.any():
            warn(f"backward raised an error after {step.describe()}; {_WAYS_OUT}")
        else:
            self.close()


def _explain_addition(early: weakref.ref[EarlyStep], name: str) -> str:
    step = (alive := early()) and alive.open
    return step.explain_addition(name) if step else _SECOND_BACKWARD


class _Open:
    def __init__(
        self,
        binding: Binding,
        tensors: list[Any],
        backward: BackwardPass,
        placeholders: dict[int, torch.Tensor],
        explain_addition: Callable[[str], str],
    ) -> None:
        """New `placeholders` are added to those given, and call `explain_addition`."""
        self.binding, self.tensors, self.backward = binding, tensors, backward
        self.inner: OpenStep = binding.begin()
        self.has_ended = self.has_failed = self.is_replicated = False
        self._numbers = binding.early_places(tensors)
        self._limit = min(max(_BUCKET, _SHARE * binding.trained_elements), _LARGEST_BUCKET)
        self.streams, self.stepped_weights = GradientStreams(), SteppedWeights()
        self._placeholders, self._explain_addition = placeholders, explain_addition
        # The numbers of the parameters whose gradients have left `.grad`.
        self._taken = set[int]()
        # The `id`s of those whose gradients stay there until `step()`.
        self._waiting = set[int]()
        # The gradients in the bucket, by their parameters' numbers, and their count of elements.
        self._bucket, self._size = dict[int, Any](), 0

    def describe(self) -> str:
        return self.inner.describe()

    def explain_addition(self, name: str) -> str:
        """Why a tensor whose gradient has been taken cannot get another."""
        if self.has_failed:
            return f"the last backward raised an error after {self.describe()}; {_WAYS_OUT}"
        if self.has_ended:
            return _SECOND_BACKWARD
        return (
            f"{name!r} got a second gradient in one backward, after the first was used; with "
            "in_backward, a checkpoint of a shared weight needs use_reentrant=False, and "
            "modules that share one must be in one call of fully_shard"
        )

    def refuse_addition(self, parameter: Any) -> None:
        """For a gradient that has met no placeholder on its way into `.grad`."""
        if id(parameter) in self._waiting:
            return
        if (number := self._numbers.get(id(parameter), -1)) in self._taken:
            parameter.grad = self._placeholders[number]
            raise OptgraphError(self.explain_addition(self._name(number)))
        if self.has_ended or self.has_failed:
            parameter.grad = None
            raise OptgraphError(self.explain_addition(""))

    def take(self, parameter: Any, gradient: Any) -> None:
        self.streams.note(parameter, gradient)
        number = self._numbers.get(id(parameter))
        if number is None or id(parameter) in self._waiting or self._may_be_read(parameter):
            self._waiting.add(id(parameter))
            return
        if number not in self._placeholders:
            name = self._name(number)
            self._placeholders[number] = placeholder_for(gradient, name, self._explain_addition)
        self._taken.add(number)
        is_replicated = gradient is not parameter.grad
        self.is_replicated |= is_replicated
        self._bucket[number] = gradient
        # DDP has yet to write to `.grad`, so there the placeholders come when backward ends.
        parameter.grad = None if is_replicated else self._placeholders[number]
        # A sharded tensor's whole size, so that all ranks fill the same buckets.
        self._size += parameter.numel()
        if self._size >= self._limit:
            weights = [self.tensors[n] for n in self._bucket]
            self.flush()
            if is_in_backward():
                # A backward reads FSDP2's gathered copies, and never its shards.
                self.stepped_weights.add(x for x in weights if not is_sharded(x))

    def flush(self) -> None:
        if self._bucket:
            self.streams.prepare_to_read((self.tensors[n], x) for n, x in self._bucket.items())
            self.binding.apply(self.inner, self.tensors, self._bucket)
            self._bucket, self._size = {}, 0

    def give_back(self) -> None:
        """The gradients that have not been used, as if they had never been taken."""
        for number, gradient in self._bucket.items():
            if not self.inner.stepped[number]:
                tensor = self.tensors[number]
                if self.is_replicated or tensor.grad is self._placeholders[number]:
                    tensor.grad = gradient
                self._taken.remove(number)
        self._bucket, self._size = {}, 0

    def put_placeholders(self) -> None:
        for number in self._taken:
            self.tensors[number].grad = self._placeholders[number]

    def remove_placeholders(self) -> None:
        for number in self._taken:
            self.tensors[number].grad = None

    def refuse_replaced_gradients(self) -> None:
        """An assignment to `.grad` passes the placeholder by, so it is found only afterwards."""
        replaced = [n for n in self._taken if self.tensors[n].grad is not self._placeholders[n]]
        if replaced:
            self.put_placeholders()
            raise OptgraphError(
                f"the gradients of {listing([*map(self._name, sorted(replaced))])} were set or "
                "cleared after backward had stepped with them; change a gradient in its "
                "parameter's register_hook instead. Another step() finishes this one as it was"
            )

    def _may_be_read(self, parameter: Any) -> bool:
        """Whether the rest of this backward, or a later one, may need the weight as it is."""
        if is_sharded(parameter):
            # All ranks must take the same tensors, so an alias on one of them cannot decide.
            return id(parameter) not in self._fsdp_shards
        return has_alias(parameter)

    @functools.cached_property
    def _fsdp_shards(self) -> set[int]:
        return ids_of_shards()

    def _name(self, number: int) -> str:
        return self.binding.spec.parameters[number].name
