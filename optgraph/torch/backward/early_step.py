"""The part of a step that is taken during backward.

The first gradient of a backward opens a step. Gradients then gather in a bucket, and each time it
is full its tensors step and their gradients are freed. `optimizer.step()` closes the step: it steps
the tensors that had to wait, and advances the counters.

    loss.backward()     # receive() for each gradient, and a flush of the bucket now and then
    optimizer.step()    # last_tensors(), then finish()

In between, the model is partly stepped, so whatever would read or save it as a whole is refused.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from optgraph.base.errors import OptgraphError, listing, warn
from optgraph.base.signals import uninterrupted
from optgraph.format.spec import Spec
from optgraph.native.runtime import Collector
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.open_step import OpenStep, refuse_needing_all_gradients
from optgraph.torch import private
from optgraph.torch.aliases import States
from optgraph.torch.backward.backward_pass import (
    BackwardPass,
    after_queued_callbacks,
    is_in_backward,
)
from optgraph.torch.backward.hooks import GradientHooks
from optgraph.torch.backward.stale_reads import SteppedWeights
from optgraph.torch.backward.streams import GradientStreams
from optgraph.torch.backward.used_gradients import placeholder_for
from optgraph.torch.distributed.fsdp import ids_of_shards
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.stepping.binding import Binding
from optgraph.torch.stepping.finder import Members

# The least size of a bucket, in elements. Below this a call's overhead would outweigh its work.
_BUCKET = 1 << 19
# A larger model's bucket is this share of it, so long as that may still be in the cache.
_BUCKET_SHARE = 1 / 32
_LARGEST_BUCKET = 1 << 22
_WAYS_OUT = "call step() to finish with the gradients so far, or load the model and optimizer again"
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
    """Raises an error if this step cannot be taken one tensor at a time."""
    refuse_needing_all_gradients(spec)
    if spec.reads_loss:
        raise OptgraphError(
            "the rule reads the loss, which backward is not given, so it cannot go with in_backward"
        )


class EarlyStep:
    """Steps an optimizer's tensors during backward.

    Between steps it holds nothing but its hooks and its placeholders.

    Args:
        lock: The optimizer's lock.
        begin: Readies a step. It returns the binding and its tensors, or None if there are none.
    """

    def __init__(
        self,
        lock: AbstractContextManager[object],
        begin: Callable[[], tuple[Binding, list[torch.Tensor]] | None],
    ) -> None:
        self._lock = lock
        self._begin = begin
        self.hooks = GradientHooks(self)
        #: The step that a backward has begun and `step()` has yet to finish.
        self.open: _StepInProgress | None = None
        # For each binding, by their parameters' indices. To make them anew would slow each step.
        self._placeholders = weakref.WeakKeyDictionary[Binding, dict[int, torch.Tensor]]()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Inside this block, a backward leaves its gradients in `.grad` and steps nothing."""
        was_accumulating = self.hooks.is_accumulating
        self.hooks.is_accumulating = True
        self.hooks.collector.disarm()
        try:
            yield
        finally:
            self.hooks.is_accumulating = was_accumulating

    def receive(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Takes a complete gradient from the hooks, and opens the step if it is the first."""
        with self._lock:
            if self.open is None:
                bound = self._begin()
                if bound is None:
                    return
                binding, tensors = bound
                self.open = _StepInProgress(
                    binding,
                    tensors,
                    BackwardPass(self._on_end_of_backward),
                    self.hooks.collector,
                    self._placeholders.setdefault(binding, {}),
                    functools.partial(_explain_addition, weakref.ref(self)),
                )
            self.open.backward.watch()
            self.open.take(parameter, gradient)

    def arm_collector(self) -> None:
        with self._lock:
            if self.open and is_in_backward():
                self.open.arm_collector(self._lock)

    def step_bucket(self) -> None:
        with self._lock:
            if self.open:
                self.open.step_bucket()

    def refuse_another_backward(self, parameter: torch.Tensor) -> None:
        """Raises an error if it is too late in this step for the parameter to get a gradient."""
        if self.open:
            self.open.refuse_addition(parameter)

    def refuse(self, action: str) -> None:
        """Raises an error that names the action if a step is open."""
        if self.open:
            raise OptgraphError(
                f"cannot {action} between backward and step(), since {self.open.describe()}; "
                + _WAYS_OUT
            )

    def last_tensors(
        self, members: Members, states: States, shared: dict[str, Any]
    ) -> tuple[Binding, list[torch.Tensor]]:
        """Returns the open step's binding, and its tensors as they are now, for `finish`."""
        assert self.open
        self.hooks.collector.disarm()
        self.open.give_back_unused_gradients()
        tensors = self.open.binding.follow(members, states, shared)
        if not tensors:
            raise OptgraphError(
                "a parameter was unfrozen, cast or replaced, or its state was, between backward "
                "and step(); undo that and call step(), or load the model and optimizer again"
            )
        return self.open.binding, tensors

    def finish(
        self, tensors: list[torch.Tensor], stats: Mapping[str, object] | None, loss: object
    ) -> StepReport:
        """Steps the tensors that still have gradients, and closes the step."""
        step = self.open
        assert step
        step.refuse_replaced_gradients()
        try:
            step.remove_placeholders()
            grads = step.binding.gradients(tensors)
            step.streams.prepare_to_read(zip(tensors, grads.values(), strict=False))
            with uninterrupted():
                report = step.binding.step(tensors, grads, 1.0, stats, loss, step.runtime_step)
                step.backward.cancel()
                self.open = None
        finally:
            if self.open:
                step.put_placeholders()
        return report

    def close(self) -> None:
        """Abandons the open step, as when a load replaces the state."""
        self.hooks.collector.disarm()
        if self.open:
            self.open.backward.cancel()
            self.open.stepped_weights.release()
            self.open.remove_placeholders()
        self.open = None

    def _on_end_of_backward(self, has_succeeded: bool) -> None:
        with self._lock:
            step = self.open
            assert step
            try:
                self.hooks.collector.disarm()
                step.stepped_weights.release()
                if has_succeeded:
                    step.flush()
                    if step.is_under_ddp:
                        after_queued_callbacks(step.put_placeholders)
                    step.backward_has_ended = True
            finally:
                if not step.backward_has_ended:
                    self._on_failure(step)

    def _on_failure(self, step: "_StepInProgress") -> None:
        """Keeps the step open if any tensor has stepped, and otherwise forgets it."""
        step.give_back_unused_gradients()
        step.put_placeholders()
        step.backward_has_failed = True
        if step.runtime_step.stepped.any():
            warn(f"backward raised an error after {step.describe()}; {_WAYS_OUT}")
        else:
            self.close()


def _bucket_limit(binding: Binding) -> int:
    """How many elements fill a bucket."""
    wanted = int(_BUCKET_SHARE * binding.trained_elements)
    # Smaller buckets would be a little faster, but they fragment glibc's heap and raise the peak.
    return min(max(_BUCKET, wanted), _LARGEST_BUCKET)


def _explain_addition(reference: weakref.ref[EarlyStep], name: str) -> str:
    """Words the error of a placeholder, which must not keep the optimizer alive."""
    early_step = reference()
    if early_step and early_step.open:
        return early_step.open.explain_addition(name)
    return _SECOND_BACKWARD


class _StepInProgress:
    """One step, from its first gradient until `step()`. Parameters go by their index in `tensors`.

    Args:
        binding: What runs the kernels.
        tensors: The binding's tensors.
        backward: Reports the end of the backward.
        collector: The parameters' hook. It counts the bucket's elements, and may add to the bucket.
        placeholders: Those of earlier steps. New ones are added to this dict.
        explain_addition: Words the error when a further gradient meets a new placeholder.
    """

    def __init__(
        self,
        binding: Binding,
        tensors: list[torch.Tensor],
        backward: BackwardPass,
        collector: Collector,
        placeholders: dict[int, torch.Tensor],
        explain_addition: Callable[[str], str],
    ) -> None:
        self.binding = binding
        self.tensors = tensors
        self.backward = backward
        self.runtime_step: OpenStep = binding.begin()
        self.streams = GradientStreams()
        self.stepped_weights = SteppedWeights()
        self.backward_has_ended = False
        self.backward_has_failed = False
        self.is_under_ddp = False
        self._placeholders = placeholders
        self._explain_addition = explain_addition
        # By `id`, for the parameters that the binding can step alone.
        self._indices = binding.early_places(tensors)
        # The indices of the parameters whose gradients have left `.grad`.
        self._taken: set[int] = set()
        # The `id`s of the parameters whose gradients stay there until `step()`.
        self._waiting_ids: set[int] = set()
        self._bucket: dict[int, torch.Tensor] = {}
        self._collector = collector
        collector.elements = 0
        self._bucket_limit = _bucket_limit(binding)

    def describe(self) -> str:
        """Says which tensors have stepped, for a message."""
        return self.runtime_step.describe()

    def explain_addition(self, name: str) -> str:
        """Says why a parameter whose gradient has been taken cannot get another."""
        if self.backward_has_failed:
            return f"the last backward raised an error after {self.describe()}; {_WAYS_OUT}"
        if self.backward_has_ended:
            return _SECOND_BACKWARD
        return (
            f"{name!r} got a second gradient in one backward, after the first was used; with "
            "in_backward, a checkpoint of a shared weight needs use_reentrant=False, and "
            "modules that share one must be in one call of fully_shard"
        )

    def refuse_addition(self, parameter: torch.Tensor) -> None:
        """Drops and refuses a late gradient that has met no placeholder on its way into `.grad`."""
        if id(parameter) in self._waiting_ids:
            return
        index = self._indices.get(id(parameter))
        if index is not None and index in self._taken:
            parameter.grad = self._placeholders[index]
            raise OptgraphError(self.explain_addition(self._name(index)))
        if self.backward_has_ended or self.backward_has_failed:
            parameter.grad = None
            raise OptgraphError(self.explain_addition(""))

    def take(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Moves a gradient into the bucket, unless its parameter must wait for `step()`."""
        self.streams.note(parameter, gradient)
        index = self._indices.get(id(parameter))
        if index is None or id(parameter) in self._waiting_ids or self._may_be_read(parameter):
            self._waiting_ids.add(id(parameter))
            return
        if index not in self._placeholders:
            name = self._name(index)
            self._placeholders[index] = placeholder_for(gradient, name, self._explain_addition)
        self._taken.add(index)
        self._bucket[index] = gradient
        if gradient is parameter.grad:
            parameter.grad = self._placeholders[index]
        else:
            # DDP has yet to write to `.grad`, so the placeholder comes when backward ends.
            self.is_under_ddp = True
            parameter.grad = None
        # This counts a sharded tensor's whole size, so that all ranks fill the same buckets.
        self._collector.elements += parameter.numel()
        if self._collector.elements >= self._bucket_limit:
            self.step_bucket()

    def arm_collector(self, lock: object) -> None:
        """Has the collector do what `take` does, for the ordinary gradients of this backward."""
        if self.backward_has_ended or self.backward_has_failed:
            return  # A weight that waits may get a further gradient, but the others must not.
        books = self._indices, self._placeholders, self._waiting_ids, self._taken, self._bucket
        replay = self.binding.replay
        self._collector.arm(
            private.current_backward_id(),
            self._bucket_limit,
            books,
            lock,
            self.tensors,
            (replay.native, replay.known_parts()) if replay else (None, {}),
            self.stepped_weights.for_collector(),
            self.binding,
        )

    def step_bucket(self) -> None:
        """As `flush`, and keeps the rest of the backward from reading those tensors."""
        weights = [self.tensors[n] for n in self._bucket]
        self.flush()
        if is_in_backward():
            # A backward reads FSDP2's gathered copies, and never its shards.
            self.stepped_weights.add(x for x in weights if not is_sharded(x))

    def flush(self) -> None:
        """Steps the tensors whose gradients are in the bucket, and frees those gradients."""
        if self._bucket:
            self.streams.prepare_to_read((self.tensors[n], x) for n, x in self._bucket.items())
            replay = self.binding.replay
            self.binding.apply(self.runtime_step, self.tensors, self._bucket)
            if self.binding.replay is not replay:  # A sparse gradient has brought a new back end.
                self._collector.disarm()
            self._empty_bucket()

    def give_back_unused_gradients(self) -> None:
        """Returns the bucket's gradients to `.grad`, as if they had never been taken."""
        for index, gradient in self._bucket.items():
            if not self.runtime_step.stepped[index]:
                parameter = self.tensors[index]
                if self.is_under_ddp or parameter.grad is self._placeholders[index]:
                    parameter.grad = gradient
                self._taken.remove(index)
        self._empty_bucket()

    def put_placeholders(self) -> None:
        for index in self._taken:
            self.tensors[index].grad = self._placeholders[index]

    def remove_placeholders(self) -> None:
        for index in self._taken:
            self.tensors[index].grad = None

    def refuse_replaced_gradients(self) -> None:
        """Raises an error if a used `.grad` has been assigned to, which no placeholder notices."""
        replaced = [n for n in self._taken if self.tensors[n].grad is not self._placeholders[n]]
        if replaced:
            self.put_placeholders()
            names = [self._name(index) for index in sorted(replaced)]
            raise OptgraphError(
                f"the gradients of {listing(names)} were set or "
                "cleared after backward had stepped with them; change a gradient in its "
                "parameter's register_hook instead. Another step() finishes this one as it was"
            )

    def _empty_bucket(self) -> None:
        self._bucket.clear()
        self._collector.elements = 0

    def _may_be_read(self, parameter: torch.Tensor) -> bool:
        """Whether the rest of this backward, or a later one, may need the weight as it is."""
        if is_sharded(parameter):
            # All ranks must take the same tensors, so an alias on one of them cannot decide.
            return id(parameter) not in self._fsdp_shard_ids
        return private.has_alias(parameter)

    @functools.cached_property
    def _fsdp_shard_ids(self) -> set[int]:
        return ids_of_shards()

    def _name(self, index: int) -> str:
        return self.binding.spec.parameters[index].name
